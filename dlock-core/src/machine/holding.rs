//! A local queue's life from the grant on: renewal, and the end of the hold.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::queue::Phase;
use super::releases::Ending;
use super::turns::{LIST_TOKEN_AFTER, Turn};
use super::validity::{Extension, Validity};
use super::{Claim, Lane, Machine, Output, QueueId, Receipt, TAKE_OVER_AFTER};
use crate::Error;
use crate::clock::{Instant, drift_allowance};
use crate::error::{LossReason, Reason};
use crate::protocol::term::Trust;
use crate::protocol::{Action, Failure, Grant, HoldSpec, Lock, Op, Outcome};
use crate::telemetry::Event;

/// A pushed grant is short, and is extended at once. Where turns have been ending sooner than this,
/// that would double the server's work, and waits for so long.
const BRIEF_TURN: Duration = Duration::from_millis(10);
/// A grant that is this much short of a lease was pushed.
const PUSHED_SHORTFALL: Duration = Duration::from_millis(50);
/// For a holder that is told of a loss, to notice that before the next one is let in.
const TIME_TO_STOP: Duration = Duration::from_millis(10);
/// Where a failover may come, holds are renewed this often, or as often as a thousand a second allows.
const EAGER_RENEWAL_EVERY: Duration = Duration::from_secs(1);
const EAGER_RENEWAL_COST: Duration = Duration::from_millis(1);
/// A fixed lease is never extended, but is still checked for at least this often.
const CHECK_FIXED_EVERY: Duration = Duration::from_secs(10);
/// The losers of a split vote have undone their attempts by then.
const COMPLETE_HOLD_AFTER: Duration = Duration::from_millis(500);

impl Machine {
    /// Hands a grant to the first waiter. Returns false if the grant is already over.
    pub(super) fn start_turn(
        &mut self,
        now: Instant,
        id: QueueId,
        sent: Instant,
        grant: Grant,
        trust: &Trust,
    ) -> bool {
        let validity =
            Validity::new(Extension::new(now, sent, grant, self.settings.horizon), trust);
        if validity.until <= now {
            return false;
        }
        let is_pushed =
            sent + grant.lease_left + PUSHED_SHORTFALL < now + self.queues[id].spec.lease;
        self.queues[id].phase = Phase::Held(self.new_turn(now, id, grant, validity));
        self.hand_on(now, id);
        self.note_contact(now, id);
        match (is_pushed, self.turns_are_brief) {
            (true, false) => self.keep(now, id, Lane::Foreground),
            (true, true) => self.set_due(id, now + BRIEF_TURN.min((validity.until - now) / 3)),
            (false, _) => self.set_due(id, self.next_renewal(id, sent, trust)),
        }
        if !std::mem::replace(&mut self.has_held, true) {
            self.outputs.push(Output::FirstHold);
        }
        true
    }

    pub(super) fn hold_answered(
        &mut self,
        now: Instant,
        id: QueueId,
        op: &Op,
        sent: Instant,
        outcome: &Outcome,
        trust: &Trust,
    ) {
        let Phase::Held(turn) = &mut self.queues[id].phase else { return };
        if let Action::Keep { token, replaces_token: true, .. } = op.action {
            turn.listed_token = token;
        }
        let turn = *turn;
        let (is_new_term, is_claim) =
            (turn.validity.term != trust.term, matches!(op.action, Action::Reclaim { .. }));
        let is_overtaken = sent < turn.validity.in_term_since;
        match *outcome {
            // The caller reads the answer to its own renewal after the hold has left that term. If the
            // hold went back to it, a loss in the present term would be taken for a cause to claim.
            _ if is_new_term && is_overtaken => self.set_due(id, now),
            // It keeps what validity it has, and then lapses, unless a heartbeat shortens the pause.
            _ if !turn.validity.carries_over_to(trust) => self.set_due(id, turn.validity.until),
            Outcome::Granted(grant) => {
                self.outputs
                    .extend(is_claim.then(|| Output::Event(Event::Reclaimed(op.lock.clone()))));
                self.renewed(now, id, turn, sent, grant, trust);
            }
            // The later holder may be a grant that is void, which its client is about to undo.
            Outcome::Busy { .. } if trust.pause.is_some() => {
                self.queue_failed(
                    now,
                    id,
                    Failure::not_run(Error::unreachable(
                        Reason::NotReady,
                        "a later holder is in the way",
                    )),
                );
            }
            Outcome::Gone | Outcome::Queued { .. } if is_new_term && !is_claim => {
                self.reclaim(now, id, turn)
            }
            // The caller's own renewal finds the hold gone, and the watchdog claims it back before that
            // answer is read.
            Outcome::Gone if is_overtaken => self.set_due(id, now),
            Outcome::Gone | Outcome::Busy { .. } => self.take_back(now, id, LossReason::Gone),
            _ => self.set_due(id, now + TAKE_OVER_AFTER),
        }
    }

    /// A member of a quorum may lack this hold. If a second one fell silent, waiters would keep the first
    /// so busy that no renewal could install the hold there. `was_busy` if it had another's attempt.
    pub(crate) fn handle_partial_hold(&mut self, now: Instant, entry: u64, was_busy: bool) {
        let Some(&id) = self.queues_by_entry.get(&entry) else { return };
        let queue = &mut self.queues[id];
        let Phase::Held(turn) = &mut queue.phase else { return };
        // One that has missed the install still has the token that it drew itself.
        turn.listed_token = 0;
        // One that did not answer may be dead, so the wait doubles each time.
        let wait = if was_busy { Duration::ZERO } else { now - turn.since };
        let due = queue.due;
        if due != Instant::NEVER {
            self.set_due(id, due.min(now + wait.max(COMPLETE_HOLD_AFTER)));
        }
    }

    /// Until when the answers so far let this entry's hold be trusted.
    pub(crate) fn valid_until(&self, entry: u64) -> Option<Instant> {
        let id = *self.queues_by_entry.get(&entry)?;
        let Phase::Held(turn) = self.queues[id].phase else { return None };
        Some(turn.validity.until)
    }

    fn reclaim(&mut self, now: Instant, id: QueueId, turn: Turn) {
        self.queues[id].claim_expires = self.end_of_doubt(now);
        let queue = &mut self.queues[id];
        queue.unanswered_copies = queue.unanswered_copies.saturating_add(1);
        let action = Action::Reclaim {
            spec: queue.spec.clone(),
            token: turn.token(),
            held_for: now - turn.since,
        };
        let (lock, entry) = (queue.lock.clone(), queue.entry);
        self.send(Lane::Watchdog, lock, entry, action);
        self.set_due(id, Instant::NEVER);
    }

    fn renewed(
        &mut self,
        now: Instant,
        id: QueueId,
        turn: Turn,
        sent: Instant,
        grant: Grant,
        trust: &Trust,
    ) {
        let (spec, mut validity) = (&self.queues[id].spec, turn.validity);
        // A server that got the hold back counts a fixed lease from a little later.
        let fixed_end = (turn.since + spec.lease).max(now + validity.lease_left(now));
        let mut renewal = Extension::new(now, sent, grant, self.settings.horizon);
        if spec.is_fixed {
            renewal.expires = renewal.expires.min(fixed_end);
        }
        validity.extend(renewal, trust);
        if self.set_validity(now, id, validity) {
            self.note_contact(now, id);
            self.set_due(id, self.next_renewal(id, sent, trust));
        }
    }

    /// Returns false if it comes too late, and the hold is over.
    pub(super) fn set_validity(&mut self, now: Instant, id: QueueId, validity: Validity) -> bool {
        let queue = &mut self.queues[id];
        let Phase::Held(turn) = &mut queue.phase else { return false };
        turn.validity = validity;
        let extended = queue.holders.iter().filter(|it| it.extend(now, validity.until)).count();
        let stands = extended > 0 || queue.is_spare && now < validity.until;
        if !stands {
            self.lapse(now, id);
        }
        stands
    }

    /// Rounded to a grid, so that the renewals of many holds travel together.
    fn next_renewal(&self, id: QueueId, sent: Instant, trust: &Trust) -> Instant {
        let (queue, horizon) = (&self.queues[id], self.settings.horizon);
        let third = queue.spec.lease.min(horizon) / 3;
        let gains_time = !queue.spec.is_fixed || queue.spec.lease > horizon;
        let every = if trust.may_seem_deposed && !queue.lock.is_on_quorum() && gains_time {
            // What is left of the lease when a primary dies is all the time that a failover has.
            third.min(EAGER_RENEWAL_EVERY.max(EAGER_RENEWAL_COST * self.queues.len() as u32))
        } else {
            third
        };
        let every = if queue.spec.is_fixed { every.min(CHECK_FIXED_EVERY) } else { every };
        match queue.phase {
            Phase::Held(turn) if turn.unlisted_token().is_some() => {
                sent + every.min(LIST_TOKEN_AFTER)
            }
            _ => (sent + every).round_down(every / 8),
        }
    }

    pub(super) fn queue_held_by(&self, claim: &Claim) -> Option<QueueId> {
        let holder = self.queues.get(claim.queue())?.holders.get(claim.place())?;
        (holder.number == claim.number).then_some(claim.queue())
    }

    /// The caller is done with its claim, whether that is waiting, holding or over.
    pub(crate) fn handle_release(&mut self, now: Instant, claim: &Claim, receipt: Option<Receipt>) {
        let is_valid = claim.valid_until(now).is_some();
        if let Some(id) =
            self.queue_held_by(claim).filter(|id| !is_valid && self.queues[*id].holders.len() == 1)
        {
            self.lapse(now, id);
        }
        let Some(id) = self.queue_held_by(claim) else {
            self.remove_waiter(now, (claim.queue(), claim.number));
            self.holder_has_stopped(now, claim, None);
            return self.acknowledge(receipt, Err(claim.lost()));
        };
        self.end_hold(id, claim);
        // The server cannot tell the tasks of one turn apart, so a write that is still on its way
        // would land in the next one's hold.
        let may_pass = claim.writes_in_doubt.load(SeqCst) == 0;
        if !self.queues[id].holders.is_empty() || may_pass && self.hand_on(now, id) {
            return self.acknowledge(receipt, Ok(()));
        }
        let Phase::Held(turn) = self.queues[id].phase else { return };
        self.turns_are_brief = now < turn.since + BRIEF_TURN;
        if may_pass && receipt.is_none() && !turn.is_over(now) && self.first_waiter(id).is_none() {
            return self.keep_as_spare(now, id);
        }
        self.end_turn(now, id, receipt);
    }

    /// Ends the caller's hold but leaves it on the server as `action` says, or else for what its
    /// lease allows.
    pub(crate) fn handle_detach(
        &mut self,
        now: Instant,
        claim: &Claim,
        action: Option<Action>,
        receipt: Receipt,
    ) {
        let (Some(id), Some(_)) = (self.queue_held_by(claim), claim.valid_until(now)) else {
            return self.handle_release(now, claim, Some(receipt));
        };
        let spec = &self.queues[id].spec;
        let action = action.unwrap_or(Action::Detach(match self.queues[id].phase {
            // The server keeps a pushed grant for less than is left of its lease, until it is extended.
            Phase::Held(turn) if spec.is_fixed => {
                turn.validity.lease_left(now).max(turn.since + spec.lease - now)
            }
            _ => spec.lease.min(claim.ends_at() - now),
        }));
        self.end_hold(id, claim);
        self.end_on_server(now, id, Ending::Detach(action), Some(receipt));
        self.carry_on(now, id, Lane::Foreground);
    }

    /// Nobody has the ticket to an entry that was detached for `duration`.
    pub(crate) fn handle_lost_ticket(
        &mut self,
        now: Instant,
        lock: Arc<Lock>,
        entry: u64,
        duration: Option<Duration>,
        is_in_doubt: bool,
    ) {
        self.withdraw(
            now,
            Lane::Foreground,
            lock,
            entry,
            duration.unwrap_or(self.settings.lease),
            is_in_doubt,
        );
    }

    pub(crate) fn spec_of(&self, claim: &Claim) -> Option<HoldSpec> {
        self.queue_held_by(claim).map(|id| self.queues[id].spec.clone())
    }

    /// Whether the hold may go on in the term that `trust` is about.
    pub(crate) fn carries_over_to(&self, claim: &Claim, trust: &Trust) -> bool {
        let phase = self.queue_held_by(claim).map(|id| self.queues[id].phase);
        matches!(phase, Some(Phase::Held(turn)) if turn.validity.carries_over_to(trust))
    }

    pub(crate) fn is_reclaiming(&self, claim: &Claim) -> bool {
        self.queue_held_by(claim).is_some_and(|id| self.queues[id].unanswered_copies > 0)
    }

    /// A renewal for the caller to send itself, and to bring the answer of.
    pub(crate) fn renewal(&self, now: Instant, claim: &Claim) -> Option<Op> {
        self.queue_held_by(claim).map(|id| self.keep_op(now, id))
    }

    /// The holder's time is up: nothing has extended the hold, or it has reached its limit.
    pub(super) fn lapse(&mut self, now: Instant, id: QueueId) {
        let has_run_out =
            matches!(self.queues[id].phase, Phase::Held(it) if it.validity.until <= now);
        self.take_back(
            now,
            id,
            if has_run_out { LossReason::Expired } else { LossReason::MaxHold },
        );
    }

    /// A guard is lost with any of its holds, and then has no use for the others.
    pub(super) fn take_back(&mut self, now: Instant, id: QueueId, reason: LossReason) {
        let holders = self.queues[id].holders.iter();
        let guards: Vec<_> = holders.filter_map(|it| it.siblings.get().cloned()).collect();
        self.take_back_alone(now, id, reason);
        for sibling in guards.iter().flat_map(|it| it.iter()).filter_map(Weak::upgrade) {
            if let Some(id) =
                self.queue_held_by(&sibling).filter(|id| self.queues[*id].holders.len() == 1)
            {
                sibling.ends_quietly.store(true, SeqCst);
                self.take_back_alone(now, id, reason);
            }
        }
    }

    /// Tells the holder that its hold is over, and releases that once the holder has had time to stop.
    pub(super) fn take_back_alone(&mut self, now: Instant, id: QueueId, reason: LossReason) {
        let queue = &mut self.queues[id];
        let Phase::Held(turn) = queue.phase else { return };
        let holders = std::mem::take(&mut queue.holders);
        let winding_down: BTreeSet<_> =
            holders.iter().filter(|it| it.winds_down.load(SeqCst)).map(|it| it.number).collect();
        let release_at = if reason == LossReason::Expired || !winding_down.is_empty() {
            turn.validity.until.max(now) + drift_allowance(queue.spec.lease)
        } else {
            now + TIME_TO_STOP
        };
        for holder in holders {
            self.end(holder.clone(), reason);
            if reason != LossReason::ShutDown && !holder.ends_quietly.load(SeqCst) {
                self.outputs.push(Output::Event(Event::Lost(holder.lock.clone(), holder.loss())));
            }
        }
        self.end_on_server(now, id, Ending::ReleaseAt(release_at, winding_down), None);
        self.carry_on(now, id, Lane::Watchdog);
    }

    pub(super) fn note_trouble(&self, id: QueueId, trouble: Option<&Error>) {
        for holder in &self.queues[id].holders {
            *holder.trouble.lock() = trouble.cloned().map(Box::new);
        }
    }

    pub(super) fn end_hold(&mut self, id: QueueId, claim: &Claim) {
        let holders = &mut self.queues[id].holders;
        let holder = holders.swap_remove(claim.place());
        holders.get(claim.place()).inspect(|moved| moved.move_to(id, claim.place()));
        self.end(holder, LossReason::Released);
    }

    pub(super) fn acknowledge(&mut self, receipt: Option<Receipt>, result: crate::Result<()>) {
        self.outputs.extend(receipt.map(|receipt| Output::Receipt(receipt, result)));
    }
}
