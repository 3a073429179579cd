//! A local queue's life from the grant on: renewal, hand-off between tasks, and the end of the hold.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::queue::Phase;
use super::releases::Ending;
use super::validity::{Validity, expiry};
use super::{Claim, Hold, Lane, Machine, Output, QueueId, Receipt, TAKE_OVER_AFTER};
use crate::Error;
use crate::clock::{Instant, drift_allowance};
use crate::error::{LossReason, Reason};
use crate::protocol::term::Trust;
use crate::protocol::{Action, Failure, Grant, Op, Outcome};
use crate::telemetry::Event;

/// The most tasks that get the lock in one turn of their client.
pub(super) const TURN_PASSES: u16 = 256;
/// No task is handed the lock later than this into a turn.
const TURN_LENGTH: Duration = Duration::from_millis(5);
/// On a quorum, a client that has had the lock for this long leaves it to others for a moment.
const QUORUM_STREAK: Duration = Duration::from_millis(20);
const QUORUM_PAUSE: Duration = Duration::from_millis(2);
/// A pushed grant is short, and is extended at once. Where turns have been ending sooner than this,
/// that would double the server's work, and waits for so long.
const BRIEF_TURN: Duration = Duration::from_millis(10);
/// A grant that is this much short of a lease was pushed.
const PUSHED_SHORTFALL: Duration = Duration::from_millis(50);
/// The server lists a turn under its first token. A later task that holds on for this long has its
/// own listed, so that a forced unlock can name it.
const LIST_TOKEN_AFTER: Duration = Duration::from_millis(50);
/// For a holder that is told of a loss, to notice that before the next one is let in.
const TIME_TO_STOP: Duration = Duration::from_millis(10);
/// Where a failover may come, holds are renewed this often, or as often as a hundred a second allows.
const EAGER_RENEWAL_EVERY: Duration = Duration::from_secs(1);
const EAGER_RENEWAL_COST: Duration = Duration::from_millis(10);
/// A fixed lease is never extended, but is still checked for at least this often.
const CHECK_FIXED_EVERY: Duration = Duration::from_secs(10);

/// One grant by the server, which tasks of this client hold one after another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub(super) validity: Validity,
    pub(super) since: Instant,
    next_token: u64,
    pub(super) last_token: u64,
    /// The token under which the server lists the hold.
    listed_token: u64,
}

impl Turn {
    /// Whether no further task gets the hold.
    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.next_token > self.last_token || now > self.since + TURN_LENGTH
    }

    /// The holder's token, if the server lists another.
    pub(super) fn unlisted_token(&self) -> Option<u64> {
        Some(self.next_token - 1).filter(|token| *token != self.listed_token)
    }
}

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
        let validity = Validity::new(now, expiry(sent, grant), trust);
        if validity.until <= now {
            return false;
        }
        let queue = &mut self.queues[id];
        let is_pushed = sent + grant.lease_left + PUSHED_SHORTFALL < now + queue.spec.lease;
        queue.phase = Phase::Held(Turn {
            validity,
            since: now,
            next_token: grant.token,
            last_token: grant.token + grant.reserved.saturating_sub(1),
            listed_token: grant.token,
        });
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
        match *outcome {
            // It keeps what validity it has, and then lapses.
            _ if !turn.validity.carries_over_to(trust) => self.set_due(id, Instant::NEVER),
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
            Outcome::Gone | Outcome::Busy { .. } => self.take_back(now, id, LossReason::Gone),
            _ => self.set_due(id, now + TAKE_OVER_AFTER),
        }
    }

    fn reclaim(&mut self, now: Instant, id: QueueId, turn: Turn) {
        let queue = &mut self.queues[id];
        queue.unanswered_copies = queue.unanswered_copies.saturating_add(1);
        let action = Action::Reclaim {
            spec: queue.spec.clone(),
            token: turn.next_token - 1,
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
        validity.extend(
            now,
            expiry(sent, grant).min(if spec.is_fixed { fixed_end } else { Instant::NEVER }),
            trust,
        );
        if self.set_validity(now, id, validity) {
            self.note_contact(now, id);
            self.set_due(id, self.next_renewal(id, sent, trust));
        }
    }

    /// Returns false if it comes too late, and the hold is over.
    pub(super) fn set_validity(&mut self, now: Instant, id: QueueId, validity: Validity) -> bool {
        let queue = &mut self.queues[id];
        let (Phase::Held(turn), Some(holder)) = (&mut queue.phase, &queue.holder) else {
            return false;
        };
        turn.validity = validity;
        let stands = holder.extend(now, validity.until);
        if !stands {
            self.lapse(now, id);
        }
        stands
    }

    /// Rounded to a grid, so that the renewals of many holds travel together.
    fn next_renewal(&self, id: QueueId, sent: Instant, trust: &Trust) -> Instant {
        let (queue, horizon) = (&self.queues[id], self.settings.horizon);
        let third = queue.spec.lease / 3;
        let every = if queue.lock.is_on_quorum() {
            third.min(horizon / 3)
        } else if !trust.is_lone && third * 2 < horizon && !queue.spec.is_fixed {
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

    /// Gives the hold to the next task, if there is one and the turn allows it.
    fn hand_on(&mut self, now: Instant, id: QueueId) -> bool {
        let Phase::Held(turn) = self.queues[id].phase else { return false };
        if turn.is_over(now) || now >= turn.validity.until {
            return false;
        }
        let Some(claim) = self.take_first_waiter(id) else { return false };
        let entry = self.entry_id(self.queues[id].entry);
        let queue = &mut self.queues[id];
        queue.phase = Phase::Held(Turn { next_token: turn.next_token + 1, ..turn });
        queue.holder = Some(claim.clone());
        let hold = Hold { entry, token: turn.next_token, since: now };
        self.decide(claim, Ok(Some(hold)), turn.validity.until);
        if turn.next_token == turn.listed_token + 1 {
            self.set_due(id, self.queues[id].due.min(turn.since + LIST_TOKEN_AFTER));
        }
        true
    }

    pub(super) fn queue_held_by(&self, claim: &Claim) -> Option<QueueId> {
        let holder = self.queues.get(claim.queue)?.holder.as_ref()?;
        (holder.number == claim.number).then_some(claim.queue)
    }

    /// The caller is done with its claim, whether that is waiting, holding or over.
    pub(crate) fn handle_release(&mut self, now: Instant, claim: &Claim, receipt: Option<Receipt>) {
        if let Some(id) = self.queue_held_by(claim).filter(|_| claim.valid_until(now).is_none()) {
            self.lapse(now, id);
        }
        let Some(id) = self.queue_held_by(claim) else {
            self.remove_waiter(now, (claim.queue, claim.number));
            if let (Some(Ok(Some(hold))), true) = (claim.verdict(), claim.winds_down.load(SeqCst)) {
                self.release_now(now, (claim.lock.digest, hold.entry.number));
            }
            return self.acknowledge(receipt, Err(claim.lost()));
        };
        self.end_hold(id);
        // The server cannot tell the tasks of one turn apart, so a write that is still on its way
        // would land in the next one's hold.
        if claim.writes_in_doubt.load(SeqCst) == 0 && self.hand_on(now, id) {
            return self.acknowledge(receipt, Ok(()));
        }
        self.turns_are_brief =
            matches!(self.queues[id].phase, Phase::Held(it) if now < it.since + BRIEF_TURN);
        self.end_on_server(now, id, Ending::Release, receipt);
        self.carry_on(now, id, Lane::Foreground);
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
        self.end_hold(id);
        self.end_on_server(now, id, Ending::Detach(action), Some(receipt));
        self.carry_on(now, id, Lane::Foreground);
    }

    /// Nobody has the ticket to a hold that was detached for `duration`.
    pub(crate) fn handle_lost_ticket(
        &mut self,
        now: Instant,
        claim: &Claim,
        duration: Option<Duration>,
    ) {
        if let Some(Ok(Some(hold))) = claim.verdict() {
            let (lock, lease) = (claim.lock.clone(), duration.unwrap_or(self.settings.lease));
            self.withdraw(now, Lane::Foreground, lock, hold.entry.number, lease, false);
        }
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

    /// Tells the holder that its hold is over, and releases that once the holder has had time to stop.
    pub(super) fn take_back(&mut self, now: Instant, id: QueueId, reason: LossReason) {
        let queue = &mut self.queues[id];
        let (Phase::Held(turn), Some(holder)) = (queue.phase, queue.holder.take()) else { return };
        let release_at = if reason == LossReason::Expired || holder.winds_down.load(SeqCst) {
            turn.validity.until.max(now) + drift_allowance(queue.spec.lease)
        } else {
            now + TIME_TO_STOP
        };
        self.end(holder.clone(), reason);
        self.outputs.push(Output::Event(Event::Lost(holder.lock.clone(), holder.loss())));
        self.end_on_server(now, id, Ending::ReleaseAt(release_at), None);
        self.carry_on(now, id, Lane::Watchdog);
    }

    pub(super) fn note_trouble(&self, id: QueueId, trouble: Option<&Error>) {
        if let Some(holder) = &self.queues[id].holder {
            *holder.trouble.lock() = trouble.cloned().map(Box::new);
        }
    }

    fn end_hold(&mut self, id: QueueId) {
        if let Some(holder) = self.queues[id].holder.take() {
            self.end(holder, LossReason::Released);
        }
    }

    /// After a turn, the tasks that still wait go to the back of the server's queue.
    fn carry_on(&mut self, now: Instant, id: QueueId, lane: Lane) {
        if self.waiters_of(id).next().is_none() {
            return self.remove_queue(id);
        }
        let queue = &mut self.queues[id];
        // A quorum has no queue, and whoever releases would always be the first to ask again.
        if queue.lock.is_on_quorum() && now - *queue.streak_since.get_or_insert(now) > QUORUM_STREAK
        {
            (queue.phase, queue.streak_since) = (Phase::Resting, None);
            return self.set_due(id, now + QUORUM_PAUSE);
        }
        self.join(now, id, lane);
    }

    pub(super) fn acknowledge(&mut self, receipt: Option<Receipt>, result: crate::Result<()>) {
        self.outputs.extend(receipt.map(|receipt| Output::Receipt(receipt, result)));
    }
}
