//! Topologies, credentials and the errors of connecting.

use dlock_testkit::{Certificates, Deployment, Server, Topology};

use crate::site::Site;

fn works_on(topology: Topology) {
    let site = Site::of(Deployment::start(topology).unwrap());
    let holder = site.hold("--label first {x}");
    site.sh("dlock run -n {x} true").exits(1);
    site.sh("dlock ls").exits(0).mentions("first");
    assert_eq!(site.status("{x}")["holders"][0]["pid"], holder.pid());
    let waiter = site.queue("{x}");
    holder.stop();
    waiter.await_start();
    site.sh("dlock unlock --force {x}").exits(0);
    site.sh("dlock run -w 20 {x} true").exits(0);
    site.sh("dlock doctor").exits(0).mentions("Safe for locks");
}

#[test]
fn works_on_one_server() {
    works_on(Topology::Single);
}

#[test]
fn works_with_replicas() {
    works_on(Topology::Replicated);
}

#[test]
fn works_with_sentinel() {
    works_on(Topology::Sentinel);
}

#[test]
fn works_on_a_cluster() {
    works_on(Topology::Cluster);
}

#[test]
fn works_on_a_quorum() {
    works_on(Topology::Quorum);
}

#[test]
fn urls_before_and_after_the_subcommand_add_up() {
    let site = Site::of(Deployment::start(Topology::Quorum).unwrap());
    let [a, b, c] = &site.urls[..] else { panic!("a quorum has three URLs") };
    let dlock = format!("DLOCK_URL=bad:// dlock --url {a} --url {b} run --url {c}");
    let _holder = site.hold("x");
    site.sh(&format!("{dlock} -n x true")).exits(1);
    site.sh(&format!("{dlock} -s y true")).exits(64).mentions("quorum");
}

#[test]
fn a_prefix_keeps_locks_apart() {
    let site = Site::single();
    let _holder = site.hold("--prefix shop: x");
    site.sh("dlock run -n x true").exits(0);
    site.sh("dlock --prefix shop: run -n x true").exits(1);
    site.sh("DLOCK_PREFIX=shop: dlock run -n x true").exits(1);
}

#[test]
fn an_empty_url_is_no_way_to_the_default() {
    let site = Site::at("");
    site.sh("dlock ls").exits(64).mentions("DLOCK_URL is empty");
    site.sh("dlock ls --url ''").exits(64).mentions("--url is empty");
}

#[test]
fn an_empty_prefix_has_to_be_asked_for() {
    let site = Site::single();
    site.sh("DLOCK_PREFIX= dlock run x true").exits(64).mentions("DLOCK_PREFIX is empty");
    site.sh("dlock run --prefix '' x true").exits(0);
}

#[test]
fn a_server_that_is_down_is_not_busy() {
    let site = Site::single();
    site.server().kill().unwrap();
    site.sh("dlock run --connect-timeout .2 -n -E 0 x echo ran").exits(69).omits("ran\n");
}

#[test]
fn no_message_shows_a_password() {
    let server = Server::builder().password("p@ss/word").start().unwrap();
    let address = format!("127.0.0.1:{}", server.port());
    let site = Site::at(&format!("redis://:hunter2@{address}"));
    for (line, code) in [
        ("dlock --help; dlock run --help; dlock man", 0),
        ("DLOCK_PASSWORD=hunter2 dlock ls", 77),
        ("dlock doctor", 77),
        ("dlock $DLOCK_URL ls", 64),
        ("dlock ls x $DLOCK_URL", 64),
        ("dlock ls --uri=$DLOCK_URL", 64),
        ("dlock ls --json=$DLOCK_URL", 64),
        ("dlock run -w $DLOCK_URL x true", 64),
        ("dlock ls --url x$DLOCK_URL", 64),
        ("dlock ls --cacert $DLOCK_URL", 64),
        ("DLOCK_PASSWORD=p@ss/word dlock run x $DLOCK_URL", 127),
    ] {
        site.sh(line).exits(code).omits("hunter2");
    }
}

#[test]
fn a_refusal_names_the_options_that_vouch() {
    let site = Site::single();
    site.server().query::<()>(&["ACL", "SETUSER", "default", "-info"]).unwrap();
    site.sh("dlock run x true").exits(78).mentions("--assume-no-eviction and --replicas N");
    site.sh("dlock run --assume-no-eviction --replicas 0 x true").exits(0);
    site.sh("DLOCK_ASSUME_NO_EVICTION=1 DLOCK_REPLICAS=0 dlock run x true").exits(0);
}

#[test]
fn tls_takes_a_private_authority_and_a_client_certificate() {
    let certificates = Certificates::generate().unwrap();
    let server = Server::builder().mutual_tls(&certificates).start().unwrap();
    let site = Site::at(&server.url());
    let [ca, cert, key] = [&certificates.ca, &certificates.client_cert, &certificates.client_key]
        .map(|pem| pem.path().display());
    site.sh(&format!("dlock run --cacert {ca} --cert {cert} --key {key} x true")).exits(0);
    site.sh(&format!("dlock run --cert {cert} --key {key} x true")).exits(77).mentions("TLS");
    site.sh("dlock ls --cacert missing.pem").exits(64).mentions("missing.pem");
}
