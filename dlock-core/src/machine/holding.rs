//! A line's life from the grant on: renewal, hand-off between tasks, and the end of the hold.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::departures::Parting;
use super::line::Phase;
use super::{Claim, Hold, Lane, LineId, Machine, Manner, Output, Receipt};
use crate::clock::{Instant, drift_allowance};
use crate::protocol::{Grant, Op};
use crate::telemetry;

/// The most tasks that get the lock in one turn of their client.
pub(super) const TURN_PASSES: u16 = 256;
/// No task is handed the lock later than this into a turn.
const TURN_LENGTH: Duration = Duration::from_millis(5);
/// On a quorum, a client that has had the lock for this long leaves it to others for a moment.
const QUORUM_STREAK: Duration = Duration::from_millis(20);
const QUORUM_PAUSE: Duration = Duration::from_millis(2);
/// A pushed grant is short. Most holds are shorter still, and end before this with no renewal.
const EXTEND_PUSHED_AFTER: Duration = Duration::from_millis(50);
/// A fixed lease is never extended, but is still checked for at least this often.
const CHECK_FIXED_EVERY: Duration = Duration::from_secs(10);

/// One grant by the server, which tasks of this client hold one after another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub(super) valid_until: Instant,
    next_token: u64,
    pub(super) last_token: u64,
    passes_until: Instant,
}

fn validity(sent: Instant, grant: Grant) -> Instant {
    sent + grant.lease_left - drift_allowance(grant.lease_left)
}

impl Machine {
    /// Hands a grant to the first waiter. Returns false if the grant is already over.
    pub(super) fn start_turn(
        &mut self,
        now: Instant,
        id: LineId,
        sent: Instant,
        grant: Grant,
    ) -> bool {
        let valid_until = validity(sent, grant);
        if valid_until <= now {
            return false;
        }
        let line = &mut self.lines[id];
        let is_pushed = sent + grant.lease_left + EXTEND_PUSHED_AFTER < now + line.terms.lease;
        line.phase = Phase::Held(Turn {
            valid_until,
            next_token: grant.token,
            last_token: grant.token + grant.reserved.saturating_sub(1),
            passes_until: now + TURN_LENGTH,
        });
        self.hand_on(now, id);
        self.note_contact(now, id);
        let soon = now + EXTEND_PUSHED_AFTER.min((valid_until - now) / 3);
        self.set_due(id, if is_pushed { soon } else { self.next_renewal(id, sent) });
        true
    }

    pub(super) fn renewed(&mut self, now: Instant, id: LineId, sent: Instant, grant: Grant) {
        let line = &mut self.lines[id];
        let (Phase::Held(turn), Some(holder)) = (&mut line.phase, &line.holder) else { return };
        let valid_until = turn.valid_until.max(validity(sent, grant));
        if !holder.extend(now, valid_until) {
            return self.lapse(now, id);
        }
        turn.valid_until = valid_until;
        self.note_contact(now, id);
        self.set_due(id, self.next_renewal(id, sent));
    }

    /// Rounded to a grid, so that the renewals of many holds travel together.
    fn next_renewal(&self, id: LineId, sent: Instant) -> Instant {
        let terms = &self.lines[id].terms;
        let every = terms.lease / 3;
        let every = if terms.is_fixed { every.min(CHECK_FIXED_EVERY) } else { every };
        (sent + every).round_down(every / 8)
    }

    /// Gives the hold to the next task, if there is one and the turn allows it.
    fn hand_on(&mut self, now: Instant, id: LineId) -> bool {
        let Phase::Held(turn) = self.lines[id].phase else { return false };
        if turn.next_token > turn.last_token || now > turn.passes_until || now >= turn.valid_until {
            return false;
        }
        let Some(claim) = self.take_first_waiter(id) else { return false };
        let entry = self.entry_id(self.lines[id].entry);
        let line = &mut self.lines[id];
        line.phase = Phase::Held(Turn { next_token: turn.next_token + 1, ..turn });
        line.holder = Some(claim.clone());
        let hold = Hold { entry, token: turn.next_token, since: now };
        self.decide(claim, Ok(Some(hold)), turn.valid_until);
        true
    }

    fn line_held_by(&self, claim: &Claim) -> Option<LineId> {
        let holder = self.lines.get(claim.line)?.holder.as_ref()?;
        (holder.number == claim.number).then_some(claim.line)
    }

    /// The caller is done with its claim, whether that is waiting, holding or over.
    pub(crate) fn handle_release(&mut self, now: Instant, claim: &Claim, receipt: Option<Receipt>) {
        let Some(id) = self.line_held_by(claim) else {
            self.remove_waiter(now, (claim.line, claim.number));
            return self.acknowledge(receipt, Err(claim.lock.lost()));
        };
        if claim.valid_until(now).is_none() {
            self.acknowledge(receipt, Err(claim.lock.lost()));
            return self.lapse(now, id);
        }
        self.end_hold(id);
        // The server cannot tell the tasks of one turn apart, so a write that is still on its way
        // would land in the next one's hold.
        if claim.writes_in_doubt.load(SeqCst) == 0 && self.hand_on(now, id) {
            return self.acknowledge(receipt, Ok(()));
        }
        self.part(now, id, Parting::Release, receipt);
        self.carry_on(now, id, Lane::Foreground);
    }

    /// Ends the caller's hold but leaves it on the server for `duration`, or else for what its
    /// lease allows.
    pub(crate) fn handle_detach(
        &mut self,
        now: Instant,
        claim: &Claim,
        duration: Option<Duration>,
        receipt: Receipt,
    ) {
        let (Some(id), Some(until)) = (self.line_held_by(claim), claim.valid_until(now)) else {
            return self.handle_release(now, claim, Some(receipt));
        };
        let terms = &self.lines[id].terms;
        let duration = duration.unwrap_or(match claim.verdict() {
            // A pushed grant is valid for less than is left of its lease, until it is extended.
            Some(Ok(Some(hold))) if terms.is_fixed => until.max(hold.since + terms.lease) - now,
            _ => terms.lease,
        });
        self.end_hold(id);
        self.part(now, id, Parting::Detach(duration), Some(receipt));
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

    /// From now on the hold is checked, and no longer renewed.
    pub(crate) fn handle_fix_lease(&mut self, claim: &Claim) {
        // A line that tasks share is found by its terms, and was never taken for a fixed lease.
        if let Some(id) = self.line_held_by(claim)
            && self.lines[id].manner != Manner::TakeTurns
        {
            self.lines[id].terms.is_fixed = true;
        }
    }

    /// From now on the hold weighs what a reader does. Every renewal says so, until one arrives.
    pub(crate) fn handle_downgrade(&mut self, now: Instant, claim: &Claim) {
        if let Some(id) = self.line_held_by(claim) {
            self.lines[id].terms.weight = 1;
            self.keep(now, id, Lane::Foreground);
        }
    }

    /// A renewal for the caller to send itself, and to bring the answer of.
    pub(crate) fn renewal(&self, claim: &Claim) -> Option<Op> {
        self.line_held_by(claim).map(|id| self.keep_op(id))
    }

    /// No renewal was confirmed in time.
    pub(super) fn lapse(&mut self, now: Instant, id: LineId) {
        telemetry::lost(&self.lines[id].lock, "its lease ran out");
        self.end_hold(id);
        self.part(now, id, Parting::Lapse, None);
        self.carry_on(now, id, Lane::Watchdog);
    }

    /// The server does not have the hold.
    pub(super) fn vanished(&mut self, now: Instant, id: LineId) {
        telemetry::lost(&self.lines[id].lock, "it is gone from the server");
        self.end_hold(id);
        self.carry_on(now, id, Lane::Watchdog);
    }

    fn end_hold(&mut self, id: LineId) {
        if let Some(holder) = self.lines[id].holder.take() {
            self.end(holder);
        }
    }

    /// After a turn, the tasks that still wait go to the back of the server's queue.
    fn carry_on(&mut self, now: Instant, id: LineId, lane: Lane) {
        if self.waiters_of(id).next().is_none() {
            return self.remove_line(id);
        }
        let line = &mut self.lines[id];
        // A quorum has no queue, and whoever releases would always be the first to ask again.
        if line.lock.is_on_quorum() && now - *line.streak_since.get_or_insert(now) > QUORUM_STREAK {
            (line.phase, line.streak_since) = (Phase::Resting, None);
            return self.set_due(id, now + QUORUM_PAUSE);
        }
        self.join(now, id, lane);
    }

    pub(super) fn acknowledge(&mut self, receipt: Option<Receipt>, result: crate::Result<()>) {
        self.outputs.extend(receipt.map(|receipt| Output::Receipt(receipt, result)));
    }
}
