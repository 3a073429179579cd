//! The command never outlives its lock.

use std::thread::sleep;
use std::time::Duration;

use dlock_testkit::{Deployment, Topology};
use nix::sys::signal::Signal::*;

use crate::site::{Process, Running, Site, eventually};

/// Short, yet long enough for a renewal on a busy machine.
const SHORT_LEASE: &str = "--lease 3s";
/// A command that notes TERM and carries on, with a grandchild that ignores it.
const STUBBORN: &str = "(trap '' TERM HUP; sh -c 'echo $$ >grandchild; exec sleep 600' & wait) &
    trap 'echo >termed' TERM; echo $$ >child; while :; do wait; sleep 0.05; done";

struct Family(Process, Process);

impl Family {
    fn start(site: &Site, options: &str) -> (Running, Self) {
        std::fs::write(site.path("script"), STUBBORN).unwrap();
        let wrapper = site.start(&format!("exec dlock run {options} x sh script"));
        (wrapper, Self(site.process("child"), site.process("grandchild")))
    }

    fn is_gone(&self) -> bool {
        !self.0.is_alive() && !self.1.is_alive()
    }
}

/// Takes the lock at the first moment it can, and checks that the family is dead by then.
fn assert_successor_is_alone(site: &Site, url: &str) {
    let states = "ps -o stat= -p $(cat child) -p $(cat grandchild) | grep -v Z; echo alone";
    site.sh(&format!("dlock run --url {url} x -c '{states}'")).exits(0).prints("alone\n");
}

#[test]
fn a_lost_lock_ends_the_whole_process_group() {
    let site = Site::single();
    let (wrapper, family) = Family::start(&site, SHORT_LEASE);
    site.sh("dlock unlock --force x").exits(0);
    wrapper.finish().exits(75).mentions("lost");
    assert!(family.is_gone() && site.path("termed").exists());
}

#[test]
fn a_loss_that_shows_only_at_the_release_is_reported() {
    Site::single().sh("dlock run x dlock unlock --force x").exits(75).mentions("lost");
}

#[test]
fn with_no_renewals_the_command_ends_inside_the_lease() {
    let site = Site::of(Deployment::start_proxied(Topology::Single).unwrap());
    let (wrapper, _) = Family::start(&site, "--lease 3s --grace 1s");
    site.deployment().proxies()[0].blackhole();
    assert_successor_is_alone(&site, &site.server().url());
    assert!(site.path("termed").exists());
    wrapper.finish().exits(75).mentions("not renewed");
}

#[test]
fn a_signal_ends_the_group_before_the_release() {
    for signal in [SIGTERM, SIGINT, SIGUSR1] {
        let site = Site::single();
        let (wrapper, _) = Family::start(&site, "--lease 10m --grace 0.5");
        wrapper.signal(signal);
        assert_successor_is_alone(&site, &site.urls[0]);
        assert!(site.path("termed").exists());
        wrapper.finish().exits(128 + signal as i32);
    }
}

#[test]
fn killing_the_wrapper_ends_the_grandchildren_too() {
    let site = Site::single();
    let (wrapper, family) = Family::start(&site, "--lease 10m --grace 0.5");
    wrapper.signal(SIGKILL);
    eventually("the end of the group", || family.is_gone());
    assert!(site.path("termed").exists());
}

#[test]
fn a_stopped_wrapper_does_not_let_the_command_run_on() {
    let site = Site::single();
    let (wrapper, _) = Family::start(&site, SHORT_LEASE);
    wrapper.signal(SIGSTOP);
    assert_successor_is_alone(&site, &site.urls[0]);
    wrapper.signal(SIGCONT);
    wrapper.finish().exits(75);
}

#[test]
fn what_the_command_leaves_running_is_ended() {
    let site = Site::single();
    site.sh("dlock run x -c 'sleep 600 & echo $! >left; exit 3'").exits(3).prints("");
    assert!(!site.process("left").is_alive());
}

#[test]
fn a_command_runs_for_longer_than_its_lease() {
    Site::single().sh(&format!("dlock run {SHORT_LEASE} x sleep 4")).exits(0).prints("");
}

#[test]
fn a_hold_that_was_waited_for_has_its_full_lease() {
    let site = Site::single();
    let holder = site.hold("x");
    let waiter = site.start("exec dlock run --lease 10m x sleep 0.2");
    site.await_waiters("x", 1);
    holder.stop();
    waiter.finish().exits(0).prints("");
}

#[test]
fn a_signal_while_waiting_leaves_the_queue_at_once() {
    let site = Site::single();
    let _holder = site.hold("x");
    for signal in [SIGINT, SIGTERM] {
        let waiter = site.queue("x");
        site.await_waiters("x", 1);
        waiter.signal(signal);
        waiter.finish().exits(128 + signal as i32).prints("");
        assert_eq!(site.count("x", "waiters"), 0);
    }
}

#[test]
fn a_signal_that_was_ignored_stays_ignored() {
    let site = Site::single();
    let wrapper =
        site.start("trap '' HUP; exec dlock run x -c 'kill -HUP $$; echo started; exec sleep 600'");
    wrapper.await_start();
    wrapper.signal(SIGHUP);
    sleep(Duration::from_millis(200));
    wrapper.stop();
}
