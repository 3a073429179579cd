//! Late answers that meet a release, in orders too rare for the simulation.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::{Claim, Machine, Mode, Output, Request};
use crate::clock::{Instant, drift_allowance};
use crate::error::Reason;
use crate::protocol::keys::{Deployment, Keyspace};
use crate::protocol::term::Trust;
use crate::protocol::{Action, Answer, Failure, Grant, HoldSpec, Kind, Op, Outcome};
use crate::{Error, Settings};

const START: Instant = Instant(1);
const LEASE: Duration = Duration::from_secs(30);
const GRANTED: Outcome =
    Outcome::Granted(Grant { token: 1, reserved: 1, lease_left: LEASE, limit: None });

fn ask(machine: &mut Machine, deployment: Deployment, mode: Mode) -> Arc<Claim> {
    let lock = Keyspace::new("", deployment).lock(Keyspace::LOCKS, "a", Kind::Mutex);
    let spec = HoldSpec { weight: 1, limit: 1, lease: LEASE, is_fixed: false, label: None };
    machine.handle_request(
        START,
        Request { lock, spec, mode, deadline: Instant::NEVER, max_hold: None, first_read: None },
    )
}

fn answer(outcome: Outcome, sent: Instant) -> Answer {
    let trust = Trust {
        term: 1,
        until: Instant::NEVER,
        old_grants_until: START,
        pause: None,
        can_fail_over: false,
        may_seem_deposed: false,
    };
    Answer { trust: Some(trust), ..Answer::new(outcome, sent) }
}

fn sent(machine: &mut Machine) -> Vec<Op> {
    let op = |output| if let Output::Send(_, op) = output { Some(op) } else { None };
    machine.poll_outputs().filter_map(op).collect()
}

fn held(machine: &mut Machine, deployment: Deployment) -> Arc<Claim> {
    let claim = ask(machine, deployment, Mode::Try);
    let acquire = sent(machine).remove(0);
    machine.handle_answer(START, &acquire, answer(GRANTED, START));
    claim
}

/// A hold on a quorum, and its first renewal, which is sent halfway through the lease.
fn renewing() -> (Machine, Arc<Claim>, Op) {
    let mut machine = Machine::new([0; 16], Settings::default());
    let claim = held(&mut machine, Deployment::Quorum);
    machine.handle_timeout(START + LEASE / 2);
    let renewal = sent(&mut machine).remove(0);
    (machine, claim, renewal)
}

#[test]
fn a_renewal_that_is_answered_after_a_lapse_leaves_the_holder_its_time_to_stop() {
    let (mut machine, _, renewal) = renewing();
    let lapse = START + LEASE - drift_allowance(LEASE);
    machine.handle_timeout(lapse);
    machine.handle_answer(lapse, &renewal, answer(GRANTED, START + LEASE / 2));
    assert!(sent(&mut machine).is_empty());
    machine.handle_timeout(START + LEASE);
    assert!(matches!(sent(&mut machine)[..], [Op { action: Action::Leave(_), .. }]));
}

#[test]
fn a_renewal_that_is_handled_after_the_hold_ran_out_does_not_bring_it_back() {
    let (mut machine, claim, renewal) = renewing();
    machine.handle_answer(START + LEASE, &renewal, answer(GRANTED, START + LEASE / 2));
    assert_eq!(claim.valid_until(START + LEASE), None);
}

#[test]
fn a_late_renewal_does_not_make_a_release_that_may_have_run_a_loss() {
    let ((mut machine, claim, renewal), now) = (renewing(), START + LEASE / 2);
    machine.handle_release(now, &claim, Some(oneshot::channel().0));
    let release = sent(&mut machine).remove(0);
    let no_reply = Failure::unknown(Error::unreachable(Reason::NotReady, "no reply"));
    machine.handle_answer(now, &release, answer(Outcome::Failed(no_reply), now));
    let now = now + Duration::from_secs(1);
    machine.handle_timeout(now);
    machine.handle_answer(now, &renewal, answer(GRANTED, now));
    for copy in sent(&mut machine) {
        machine.handle_answer(now, &copy, answer(Outcome::Gone, now));
    }
    assert!(machine.poll_outputs().any(|output| matches!(output, Output::Receipt(_, Ok(())))));
}

#[test]
fn a_late_copy_of_a_resume_spares_the_hold_that_was_detached_again() {
    let settings = Settings::default();
    let now = START + settings.connect_timeout + settings.response_timeout;
    let mut machine = Machine::new([0; 16], settings);
    let from = Box::new(machine.fresh_id());
    let claim = ask(&mut machine, Deployment::Plain, Mode::Resume { from, token: 1 });
    let stuck = sent(&mut machine).remove(0);
    machine.handle_timeout(now);
    let taken_over = sent(&mut machine).remove(0);
    machine.handle_answer(now, &taken_over, answer(GRANTED, now));

    machine.handle_detach(now, &claim, None, oneshot::channel().0);
    machine.handle_answer(now, &stuck, answer(GRANTED, now));
    assert!(matches!(sent(&mut machine)[..], [Op { action: Action::Detach(_), .. }]));
}

#[test]
fn the_answer_to_a_detach_does_not_stand_for_the_release_that_undoes_it() {
    let mut machine = Machine::new([0; 16], Settings::default());
    let claim = held(&mut machine, Deployment::Plain);
    machine.handle_detach(START, &claim, None, oneshot::channel().0);
    let detach = sent(&mut machine).remove(0);
    machine.handle_lost_ticket(
        START,
        claim.lock.clone(),
        claim.release_key().unwrap().1,
        None,
        false,
    );
    machine.handle_answer(START, &detach, answer(Outcome::Done, START));
    assert!(machine.has_pending_releases());
}

#[test]
fn an_attempt_cannot_overtake_a_release_that_nobody_awaits_any_more() {
    let mut machine = Machine::new([0; 16], Settings::default());
    let claim = held(&mut machine, Deployment::Plain);
    machine.handle_release(START, &claim, Some(oneshot::channel().0));
    sent(&mut machine);
    ask(&mut machine, Deployment::Plain, Mode::Try);
    assert!(matches!(sent(&mut machine)[..], [Op { action: Action::Leave(_), .. }, _]));
}

#[test]
fn two_copies_of_a_release_that_share_a_bare_majority_find_no_loss() {
    let mut machine = Machine::new([0; 16], Settings::default());
    let (claim, now) = (held(&mut machine, Deployment::Quorum), START + Duration::from_secs(1));
    machine.handle_release(START, &claim, Some(oneshot::channel().0));
    machine.handle_timeout(now);
    let on_one_server = Answer { is_partial: true, ..answer(Outcome::Gone, now) };
    for copy in sent(&mut machine) {
        machine.handle_answer(now, &copy, on_one_server.clone());
    }
    assert!(machine.poll_outputs().any(|output| matches!(output, Output::Receipt(_, Ok(())))));
}

#[test]
fn two_copies_of_a_release_that_are_each_outvoted_early_find_no_loss() {
    let mut machine = Machine::new([0; 16], Settings::default());
    let (claim, now) = (held(&mut machine, Deployment::Quorum), START + Duration::from_secs(1));
    machine.handle_release(START, &claim, Some(oneshot::channel().0));
    machine.handle_timeout(now);
    for copy in sent(&mut machine) {
        machine.handle_answer(now, &copy, answer(Outcome::Gone, now));
    }
    assert!(machine.poll_outputs().any(|output| matches!(output, Output::Receipt(_, Ok(())))));
}

#[test]
fn a_hold_that_a_slow_member_installs_after_its_release_is_released_again_at_once() {
    let mut machine = Machine::new([0; 16], Settings::default());
    let claim = ask(&mut machine, Deployment::Quorum, Mode::Try);
    let acquire = sent(&mut machine).remove(0);
    machine.handle_answer(START, &acquire, answer(GRANTED, START));
    machine.handle_release(START, &claim, Some(oneshot::channel().0));
    let release = sent(&mut machine).remove(0);
    machine.handle_answer(START, &release, answer(Outcome::Done, START));

    machine.handle_unfinished_release(START, &acquire, false);
    machine.handle_timeout(START);
    assert!(matches!(sent(&mut machine)[..], [Op { action: Action::Leave(_), .. }]));
}

#[test]
fn a_detach_waits_until_no_copy_of_a_claim_can_arrive() {
    let (mut machine, now) = (Machine::new([0; 16], Settings::default()), START + LEASE / 2);
    let in_next_term = |outcome| {
        let answer = answer(outcome, now);
        Answer { trust: answer.trust.map(|it| Trust { term: 2, ..it }), ..answer }
    };
    let claim = held(&mut machine, Deployment::Plain);
    machine.handle_timeout(now);
    let renewal = sent(&mut machine).remove(0);
    machine.handle_answer(now, &renewal, in_next_term(Outcome::Gone));
    let reclaim = sent(&mut machine).remove(0);
    assert!(matches!(reclaim.action, Action::Reclaim { .. }));
    machine.handle_answer(now, &reclaim, in_next_term(GRANTED));

    machine.handle_detach(now, &claim, None, oneshot::channel().0);
    machine.handle_timeout(now + Settings::default().response_timeout);
    assert!(sent(&mut machine).is_empty());
    machine.handle_timeout(machine.end_of_doubt(now));
    assert!(matches!(sent(&mut machine)[..], [Op { action: Action::Detach(_), .. }]));
}
