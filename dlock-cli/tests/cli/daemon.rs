//! `dlock run` under systemd or Kubernetes.

use std::fs;

use nix::sys::signal::Signal::*;

use crate::site::{Running, Site, eventually};

/// Notes a HUP, and after a TERM goes on until it finds the file `drained`.
const DAEMON: &str = "trap 'echo >reloaded' HUP; trap 'echo >termed' TERM
    echo started; until [ -e termed ] && [ -e drained ]; do sleep 0.05; done";

fn start(site: &Site, options: &str) -> Running {
    fs::write(site.path("daemon"), DAEMON).unwrap();
    site.start(&format!("exec dlock run {options} x sh daemon"))
}

#[test]
fn a_forwarded_hup_reloads_and_a_clean_end_gives_zero() {
    let site = Site::single();
    let daemon = start(&site, "--forward-signals --grace 0");
    daemon.await_start();
    for (signal, file) in [(SIGHUP, "reloaded"), (SIGTERM, "termed")] {
        daemon.signal(signal);
        eventually(file, || site.path(file).exists());
        site.sh("dlock run -n x true").exits(1);
    }
    site.sh("touch drained");
    daemon.finish().exits(0);
    site.sh("dlock run -n x true").exits(0);
}

#[test]
fn a_standby_outlasts_a_reload_and_stops_cleanly() {
    let site = Site::single();
    let active = site.hold("--forward-signals x");
    let [standby, spare] = [1, 2].map(|place| {
        let waiter = site.queue("--forward-signals x");
        site.await_waiters("x", place);
        waiter
    });
    standby.signal(SIGHUP);
    for stopped in [spare, active] {
        stopped.signal(SIGTERM);
        assert!(stopped.finish().exits(143).is_by_signal);
    }
    standby.await_start();
}

#[test]
fn a_drain_may_be_longer_than_the_lease() {
    let site = Site::single();
    let daemon = start(&site, "--lease 3s --grace 10m");
    daemon.await_start();
    daemon.signal(SIGTERM);
    site.sh("dlock run -w 4 x true").exits(1);
    site.sh("touch drained");
    daemon.finish().exits(143);
}

#[test]
fn a_drain_ends_with_its_lock() {
    let site = Site::single();
    let daemon = start(&site, "--lease 3s --grace 10m");
    daemon.await_start();
    daemon.signal(SIGTERM);
    eventually("the TERM", || site.path("termed").exists());
    site.server().pause().unwrap();
    daemon.finish().exits(143);
}

#[test]
fn a_job_that_was_told_to_stop_is_not_recorded_as_done() {
    let site = Site::single();
    site.sh("touch drained");
    let job = start(&site, "--forward-signals --once-per 1h");
    job.await_start();
    job.signal(SIGTERM);
    job.finish().exits(0);
    site.sh("dlock run --once-per 1h x echo ran").exits(0).prints("ran\n");
}
