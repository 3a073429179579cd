//! Servers that evict, hide things, shard, or are not up yet.

use std::time::{Duration, Instant};

use dlock_testkit::{Deployment, Options, Proxy, Server, Topology};

use crate::site::{Site, eventually};

fn evicting(topology: Topology, policy: &str) -> Site {
    let server = Server::builder().config("maxmemory", "1gb").config("maxmemory-policy", policy);
    Site::of(Deployment::start_with(topology, &Options::default().server(server)).unwrap())
}

/// Runs `test` on a primary with one replica, behind a proxy that `disguise` has set up.
fn behind(disguise: impl FnOnce(&Proxy), test: impl FnOnce(Site)) {
    let deployment = Deployment::start(Topology::Replicated).unwrap();
    let proxy = Proxy::start(deployment.servers()[0].port()).unwrap();
    disguise(&proxy);
    test(Site::at(&proxy.url()));
}

#[test]
fn looking_is_never_refused() {
    for topology in [Topology::Single, Topology::Sentinel, Topology::Cluster, Topology::Quorum] {
        let site = evicting(topology, "noeviction");
        let _holder = site.hold("--lease 10m --label first x");
        for server in site.deployment().servers() {
            server.set_config("maxmemory-policy", "allkeys-lru").unwrap();
        }
        site.sh("dlock run -n y true").exits(78).mentions("allkeys-lru");
        site.sh("dlock ls").exits(0).mentions("first");
        site.sh("dlock show x").exits(0).mentions("first");
    }
}

#[test]
fn the_doctor_passes_a_server_that_evicts_only_keys_with_a_ttl() {
    let site = evicting(Topology::Single, "volatile-lru");
    site.sh("dlock doctor").exits(0).mentions("ok    eviction").mentions("volatile-lru");
}

#[test]
fn the_doctor_says_what_hidden_replicas_cost() {
    let is_warned = |site: Site| {
        site.sh("dlock doctor").exits(0).mentions("warn  replicas").mentions("any failover pauses");
    };
    behind(|proxy| proxy.hide_info_fields(&["connected_slaves", "slave0"]), is_warned);
    behind(|proxy| proxy.hide_command("WAIT"), is_warned);
}

#[test]
fn the_doctor_names_the_setting_that_a_hidden_field_needs() {
    behind(
        |proxy| proxy.hide_info_fields(&["run_id"]),
        |site| {
            site.sh("dlock doctor").exits(78).mentions("run_id").mentions("--replicas N");
            site.sh("dlock doctor --replicas 1").exits(0);
        },
    );
    behind(
        |proxy| proxy.hide_info_fields(&["maxmemory", "maxmemory_policy"]),
        |site| {
            site.sh("dlock doctor")
                .exits(78)
                .mentions("does not say")
                .mentions("--assume-no-eviction");
            site.sh("dlock doctor --assume-no-eviction").exits(0);
        },
    );
}

#[test]
fn the_doctor_passes_a_proxy_that_shards() {
    behind(Proxy::refuse_cross_slot, |site| {
        site.sh("dlock doctor").exits(0).mentions("ok    ACL");
    });
}

#[test]
fn a_run_with_a_timeout_waits_for_a_server_that_is_not_up_yet() {
    let server = Server::start().unwrap();
    let proxy = Proxy::start(server.port()).unwrap();
    proxy.refuse();
    let site = Site::at(&proxy.url());
    let waiter = site.queue("--connect-timeout .5 -w 60 x");
    // One that starts later and waits for longer than the connect timeout gives up meanwhile.
    site.sh("dlock run --connect-timeout .5 -w 2 -E 0 x true").exits(69);
    assert!(!waiter.has_started());
    proxy.heal();
    eventually("the command starts", || waiter.has_started());
}

#[test]
fn the_message_for_a_lost_lock_gives_the_cause() {
    let site = Site::single();
    let holder = site.hold("--lease 6s x");
    site.server().query::<()>(&["ACL", "SETUSER", "default", "-eval", "-evalsha"]).unwrap();
    holder.finish().mentions("was lost").mentions("NOPERM");
}

#[test]
fn a_timeout_is_kept_whatever_hangs() {
    let site = Site::of(Deployment::start(Topology::Replicated).unwrap());
    let [primary, replica] = site.deployment().servers() else { panic!("there are two servers") };
    // Any one wait for an answer that is not cut short takes 2 s.
    let assert_prompt = |line: &str, code| {
        let attempt = |_| {
            let started = Instant::now();
            site.sh(line).exits(code);
            started.elapsed()
        };
        assert!((0..3).map(attempt).any(|took| took < Duration::from_millis(1900)), "{line}");
    };
    let _holder = site.hold("x");
    replica.pause().unwrap();
    assert_prompt("dlock run -w 0.5 x true", 1);
    assert_prompt("dlock run --replicas 1 --lease 10m -w 0.5 y true", 69);
    assert_eq!(site.count("y", "holders"), 0);
    primary.pause().unwrap();
    assert_prompt("dlock run -w 0.5 y true", 69);
    assert_prompt("dlock latch wait -w 0.5 z", 69);
}
