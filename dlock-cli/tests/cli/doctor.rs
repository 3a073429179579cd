//! `dlock doctor`

use dlock_testkit::{Deployment, Topology};

use crate::site::{Outcome, Site};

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
    examine_with_acl(&["-wait"]).exits(78).mentions("--replicas 0");
}

#[test]
fn an_acl_that_forbids_wake_ups_or_scans_is_noticed() {
    examine_with_acl(&["-subscribe"]).mentions("warn  wake-ups");
    examine_with_acl(&["-scan"]).exits(0).mentions("allow SCAN");
}

#[test]
fn replicas_that_need_not_confirm_are_a_warning() {
    let site = Site::of(Deployment::start(Topology::Replicated).unwrap());
    site.sh("dlock doctor").exits(0).mentions("ok    replicas");
    site.sh("dlock doctor --replicas 0").exits(0).mentions("two holders");
}
