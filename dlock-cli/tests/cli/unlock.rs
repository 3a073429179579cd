//! `dlock unlock`

use nix::sys::signal::Signal::SIGSTOP;

use crate::site::Site;

#[test]
fn it_needs_force_and_serves_the_next_waiter() {
    let site = Site::single();
    site.sh("dlock unlock --force x").exits(1).mentions("nobody");
    let (holder, waiter) = (site.hold("x"), site.queue("x"));
    site.sh("dlock unlock x").exits(64).mentions("--force");
    site.sh("dlock unlock --force x").exits(0).mentions(&holder.pid().to_string());
    waiter.await_start();
    holder.finish().exits(75).mentions("unlocked by force");
}

#[test]
fn the_command_has_ended_before_the_next_one_starts() {
    let site = Site::single();
    let slow = "trap \"sleep 1; echo ended >>order; exit\" TERM; echo started; sleep 600 & wait";
    let holder = site.start(&format!("exec dlock run --lease 10m x -c '{slow}'"));
    holder.await_start();
    let next = site.start("exec dlock run x -c 'echo next >>order'");
    site.await_waiters("x", 1);
    site.sh("dlock unlock --force x").exits(0);
    next.finish().exits(0);
    site.sh("cat order").prints("ended\nnext\n");
}

#[test]
fn a_token_spares_a_later_holder() {
    let site = Site::single();
    let earlier = site.sh("dlock run x printenv DLOCK_TOKEN").out;
    let holder = site.hold("x");
    site.sh(&format!("dlock unlock --force x --token {earlier}")).exits(1).mentions("nobody");
    let token = &site.status("x")["holders"][0]["token"];
    site.sh(&format!("dlock unlock --force x --token {token}")).exits(0);
    holder.finish().exits(75);
}

#[test]
fn a_holder_that_cannot_hear_is_waited_for_unless_two_are_allowed() {
    let site = Site::single();
    let holder = site.hold("--lease 10m x");
    holder.signal(SIGSTOP);
    site.sh("dlock unlock --force -w 0.3 x").exits(1).mentions("being taken from");
    site.sh("dlock show x").mentions("revoked");
    site.sh("dlock run -n x true").exits(1);
    site.sh("dlock unlock --force --allow-two-holders x").exits(0);
    site.sh("dlock run -n x true").exits(0);
}
