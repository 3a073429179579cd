//! One hold across the steps of a pipeline.

use dlock_testkit::{Deployment, Topology};

use crate::site::{Site, eventually};

fn acquire(site: &Site, arguments: &str) -> String {
    site.sh(&format!("dlock acquire {arguments}")).exits(0).out.trim().into()
}

fn minutes_left(site: &Site, name: &str) -> u64 {
    let holder = &site.status(name)["holders"][0];
    assert_eq!(holder["detached"], true);
    holder["lease_left_ms"].as_u64().unwrap().div_ceil(60_000)
}

#[test]
fn one_ticket_serves_every_step() {
    let site = Site::single();
    let ticket = acquire(&site, "x --and y --for 10m --label 'release 7'");
    let token = site.status("x")["holders"][0]["token"].to_string();
    let waiter = site.queue("x");
    for code in [0, 3] {
        site.sh(&format!(
            "dlock run --ticket {ticket} -c 'echo $DLOCK_NAME $DLOCK_TOKEN; exit {code}'"
        ))
        .exits(code)
        .prints(&format!("x {token}\n"));
        assert_eq!([minutes_left(&site, "x"), minutes_left(&site, "y")], [10, 10]);
    }
    site.hold(&format!("--ticket {ticket}")).stop();
    for minutes in [60, 5] {
        site.sh(&format!("dlock extend {ticket} --for {minutes}m")).exits(0).prints("");
        assert_eq!(minutes_left(&site, "y"), minutes);
    }
    site.sh(&format!("dlock run --ticket {ticket} dlock release {ticket}"))
        .exits(64)
        .mentions("itself");
    assert_eq!(site.status("x")["holders"][0]["label"], "release 7");
    assert!(!waiter.has_started());
    site.sh(&format!("DLOCK_TICKET={ticket} dlock release")).exits(0).prints("");
    waiter.await_start();
    site.sh(&format!("dlock release {ticket}")).exits(75).mentions("lost");
    assert_eq!([site.count("x", "holders"), site.count("y", "holders")], [1, 0]);
}

#[test]
fn acquire_takes_the_options_of_run() {
    let site = Site::single();
    for (options, name) in
        [("-s", "a"), ("--permits 1", "b"), ("--plain", "c"), ("--redisson", "d")]
    {
        let ticket = acquire(&site, &format!("{options} {name} --for 1m"));
        let rival = format!(
            "dlock acquire -n -E 9 {} {name} --for 1m",
            options.strip_prefix("-s").unwrap_or(options)
        );
        site.sh(&rival).exits(9).prints("");
        site.sh(&format!("dlock run --ticket {ticket} dlock run -n {options} {name} true"))
            .exits(0);
        site.sh(&format!("dlock release {ticket}")).exits(0);
        site.sh(&rival).exits(0);
    }
}

#[test]
fn steps_take_turns_at_a_ticket() {
    let site = Site::single();
    let ticket = acquire(&site, "x --for 10m");
    let step = site.hold(&format!("--ticket {ticket}"));
    let next = site.queue(&format!("--ticket {ticket}"));
    site.sh(&format!("dlock release -w 0.2 {ticket}")).exits(1).mentions(&step.pid().to_string());
    assert!(!next.has_started());
    step.stop();
    next.await_start();
}

#[test]
fn a_step_waits_while_a_semaphore_is_overdrawn() {
    let site = Site::single();
    let tickets = [(); 2].map(|()| acquire(&site, "--permits 2 seats --for 10m"));
    // What a claim under a limit of 1 leaves behind.
    let overdraw = "redis.call('HSET', KEYS[1], 'overdrawn', struct.pack('<dd', 1, 2 ^ 52))";
    site.server().query::<()>(&["EVAL", overdraw, "1", "dlock:lock:seats"]).unwrap();
    site.sh(&format!("dlock release -w 0.2 {}", tickets[0])).exits(1).mentions("over its limit");
    assert_eq!(site.count("seats", "holders"), 2);
}

#[test]
fn a_step_does_not_run_once_the_hold_has_run_out() {
    let site = Site::single();
    let ticket = acquire(&site, "x --for 100ms");
    eventually("the end of the hold", || site.count("x", "holders") == 0);
    site.sh(&format!("dlock run --ticket {ticket} echo ran")).exits(75).omits("ran\n");
    site.sh(&format!("dlock extend {ticket} --for 1h")).exits(75);
}

#[test]
fn no_lock_is_left_with_no_ticket() {
    let site = Site::single();
    site.sh("dlock acquire x --for 1h >/dev/full").exits(74).mentions("released");
    site.sh("dlock acquire x --for 1ms").exits(64).mentions("--for");
    site.sh("dlock acquire x").exits(64).mentions("--for");
    site.sh("dlock run x dlock acquire x --for 1h").exits(64).mentions("inside");
    assert_eq!(site.count("x", "holders"), 0);
    Site::of(Deployment::start(Topology::Quorum).unwrap())
        .sh("dlock acquire x --for 1h")
        .exits(64)
        .mentions("quorum");
}
