//! `dlock run` through doubt, restarts and pauses.

use std::thread::sleep;
use std::time::{Duration, Instant};

use dlock_testkit::{Deployment, Topology};

use crate::site::{Site, eventually};

const HORIZON: Duration = Duration::from_secs(10);
const RUN: &str = "exec dlock run --horizon 10s";
const UNTIL_TOLD: &str = "-c 'echo started; until [ -e done ]; do sleep 0.1; done'";

#[test]
fn a_job_goes_on_in_doubt_and_another_can_start() {
    let site = Site::of(Deployment::start(Topology::Replicated).unwrap());
    let earlier = site.start(&format!("{RUN} x {UNTIL_TOLD}"));
    earlier.await_start();
    site.deployment().servers()[1].kill().unwrap();
    let later = site.start(&format!("{RUN} y {UNTIL_TOLD}"));
    later.await_start();

    // By then nothing is left of what the replica had confirmed.
    sleep(HORIZON + Duration::from_secs(2));
    site.sh(&format!("{RUN} -n x true")).exits(1);
    site.sh("touch done");
    for job in [earlier, later] {
        job.finish().exits(0).prints("started\n");
    }
}

#[test]
fn a_job_goes_on_through_a_restart() {
    let site = Site::single();
    let job = site.start(&format!("{RUN} x {UNTIL_TOLD}"));
    job.await_start();
    let token = site.status("--horizon 10s x")["holders"][0]["token"].take();
    site.server().restart().unwrap();
    eventually("the claim", || !site.server().keys("dlock:lock:x").unwrap().is_empty());

    site.sh(&format!("{RUN} y true")).exits(0);
    site.sh(&format!("{RUN} -n x true")).exits(1);
    assert_eq!(site.status("--horizon 10s x")["holders"][0]["token"], token);
    site.sh("touch done");
    job.finish().exits(0).prints("started\n");
}

/// The outage starts just before the library would renew, and is within the manual's 19 s.
#[test]
fn a_job_goes_on_through_a_slow_restart() {
    let site = Site::single();
    let job = site.start(&format!("exec dlock run x {UNTIL_TOLD}"));
    job.await_start();
    sleep(Duration::from_secs(8));
    site.server().kill().unwrap();
    sleep(Duration::from_millis(18_500));
    site.server().restart().unwrap();
    site.sh("touch done");
    job.finish().exits(0).prints("started\n");
}

#[test]
fn a_pause_is_waited_out() {
    let site = Site::single();
    site.pause_grants("10s");
    let started = Instant::now();
    let jobs = ["x", "--once-per 1h y"].map(|it| site.start(&format!("{RUN} {it} echo started")));
    eventually("a start", || jobs.iter().any(|job| job.has_started()));
    assert!(started.elapsed() >= HORIZON);
    for job in jobs {
        job.finish().exits(0).prints("started\n");
    }
}

#[test]
fn a_pause_that_outlasts_the_wait_is_neither_busy_nor_done() {
    let site = Site::single();
    site.pause_grants("1h");
    for options in ["-n", "-w 0.5", "-n --once-per 1h"] {
        let outcome = site.sh(&format!("dlock run {options} x echo started")).exits(69);
        outcome.mentions("new locks are paused").omits("started");
    }
}
