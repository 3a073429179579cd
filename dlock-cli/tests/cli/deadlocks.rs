//! Finding who waits, and who waits for each other.

use std::fs;

use crate::site::{Running, Site, eventually};
use crate::terminal::Shell;

/// Holds the first lock, and asks for the second once the file `go` is there.
fn take_in_turn(site: &Site, first: &str, second: &str) -> Running {
    let script =
        format!("echo started; until [ -e go ]; do sleep 0.05; done; dlock run {second} sleep 600");
    let running = site.start(&format!("exec dlock run {first} -c '{script}'"));
    running.await_start();
    running
}

/// Cycles count from a second on.
fn await_long_wait(site: &Site, name: &str) {
    eventually("a long wait", || site.status(name)["waiters"][0]["age_ms"].as_u64() > Some(1100));
}

#[test]
fn ls_can_show_only_what_is_waited_for() {
    let site = Site::single();
    let _runs = [site.hold("idle"), site.hold("wanted"), site.queue("wanted")];
    site.await_waiters("wanted", 1);
    site.sh("dlock ls --waiting").mentions("wanted").omits("idle");
    site.sh("dlock ls --waiting --json").mentions("wanted").omits("idle");
}

#[test]
fn a_cycle_is_pointed_out_and_a_chain_is_not() {
    let site = Site::single();
    let pairs = [("a", "b"), ("b", "c"), ("c", "a"), ("behind", "a"), ("d", "e")];
    let (runs, _end) =
        (pairs.map(|(first, second)| take_in_turn(&site, first, second)), site.hold("e"));
    fs::write(site.path("go"), "").unwrap();
    ["a", "b", "c", "e"].iter().for_each(|name| await_long_wait(&site, name));
    eventually("the cycle", || site.sh("dlock ls").err.contains("deadlock"));

    let listed = site.sh("dlock ls").exits(0);
    assert_eq!((listed.err.lines().count(), listed.err.matches("waits for").count()), (1, 3));
    for (run, (name, _)) in runs.iter().zip(pairs).take(3) {
        let host = site.status(name)["holders"][0]["host"].as_str().unwrap().to_owned();
        assert!(
            listed.err.contains(&format!("{name:?}, held by {host}:{}", run.pid())),
            "{listed:?}"
        );
    }
    site.sh("dlock doctor").exits(0).mentions("warn  deadlocks");
    Shell::start(&site).enter("dlock top").expect("deadlock:").press("q").expect_exit(0);
}

#[test]
fn a_semaphore_with_a_holder_that_can_go_on_is_in_no_cycle() {
    let site = Site::single();
    let busy = site.hold("--permits 2 pool");
    let _runs = [
        take_in_turn(&site, "--permits 2 pool", "x"),
        take_in_turn(&site, "x", "--permits 2 pool"),
    ];
    fs::write(site.path("go"), "").unwrap();
    ["pool", "x"].iter().for_each(|name| await_long_wait(&site, name));
    site.sh("dlock ls").exits(0).omits("deadlock");
    busy.stop();
}
