//! `dlock doctor`

use std::time::Duration;

use dlock_testkit::{Deployment, Options, Topology};

use crate::site::{Outcome, Site, eventually};

fn examine_with_acl(rules: &[&str]) -> Outcome {
    let site = Site::single();
    site.server().query::<()>(&[&["ACL", "SETUSER", "default"], rules].concat()).unwrap();
    site.sh("dlock doctor")
}

#[test]
fn a_lone_server_is_safe_with_warnings_and_is_left_clean() {
    let site = Site::single();
    let outcome = site.sh("dlock doctor").exits(0).omits("FAIL");
    outcome.mentions("warn  persistence").mentions("warn  replicas").mentions("ok    ACL");
    assert!(site.server().keys("*doctor*").unwrap().is_empty());
}

#[test]
fn a_server_that_evicts_is_examined_in_full_and_fails() {
    let site = Site::single();
    site.server().set_config("maxmemory", "1gb").unwrap();
    site.server().set_config("maxmemory-policy", "allkeys-lru").unwrap();
    for line in ["dlock doctor", "dlock doctor --assume-no-eviction"] {
        site.sh(line)
            .exits(78)
            .mentions("FAIL  eviction")
            .mentions("noeviction")
            .mentions("ok    ACL");
    }
}

#[test]
fn an_acl_that_forbids_locking_fails() {
    examine_with_acl(&["resetkeys", "~other:*"]).exits(78).mentions("FAIL  ACL");
    examine_with_acl(&["-info"]).exits(78).mentions("--assume-no-eviction");
    examine_with_acl(&["-wait"]).exits(0).omits("FAIL");
}

#[test]
fn an_acl_that_forbids_wake_ups_or_scans_is_noticed() {
    examine_with_acl(&["-subscribe"]).mentions("warn  wake-ups");
    examine_with_acl(&["-scan"]).exits(0).mentions("allow SCAN");
}

#[test]
fn fewer_replicas_than_are_asked_for_fail() {
    let site = Site::of(Deployment::start(Topology::Replicated).unwrap());
    for line in ["dlock doctor", "dlock doctor --replicas 0", "dlock doctor --replicas 1"] {
        site.sh(line).exits(0).mentions("ok    replicas");
    }
    site.sh("dlock doctor --replicas 2").exits(78).mentions("FAIL  replicas");
}

#[test]
fn the_term_is_shown_and_so_is_doubt() {
    let site = Site::of(Deployment::start(Topology::Replicated).unwrap());
    let calm = site.sh("dlock doctor").exits(0).mentions("a lock could be granted now");
    let term = calm.out.split_once("ok    term").unwrap().1.trim().split_once(',').unwrap().0;
    let record: String = site.server().query(&["HGET", "dlock:term", "state"]).unwrap();
    assert!(record.contains(&u64::from_str_radix(term, 16).unwrap().to_string()), "{record}");

    site.deployment().servers()[1].kill().unwrap();
    eventually("the replica's end", || site.server().info("connected_slaves").unwrap() == "0");
    let in_doubt = site.sh("dlock doctor").exits(0).mentions("warn  term").mentions(term);
    in_doubt.mentions("in doubt").mentions("ok    grants");
}

#[test]
fn a_long_pause_is_reported_and_not_waited_out() {
    let site = Site::single();
    site.pause_grants("1h");
    let outcome = site.sh("dlock doctor").exits(0).mentions("warn  grants");
    outcome.mentions("may have lost data").mentions("run this again after the pause");
}

#[test]
fn a_paused_member_of_a_quorum_is_reported_while_the_others_grant() {
    let site = Site::of(Deployment::start(Topology::Quorum).unwrap());
    site.pause_grants("1h");
    let outcome = site.sh("dlock doctor").exits(0).mentions("ok    ACL");
    assert_eq!(outcome.out.matches("warn  grants").count(), 1, "{outcome:#?}");
}

#[test]
fn a_failover_that_is_too_slow_for_the_lease_is_a_warning() {
    let options = Options::default().failure_timeout(Duration::from_secs(30));
    for topology in [Topology::Sentinel, Topology::Cluster] {
        let site = Site::of(Deployment::start_with(topology, &options).unwrap());
        site.sh("dlock doctor").exits(0).mentions("warn  failover").mentions("39");
        site.sh("dlock doctor --lease 1m").exits(0).mentions("warn  failover");
        site.sh("dlock doctor --lease 1m --horizon 1m").exits(0).mentions("ok    failover");
    }
}
