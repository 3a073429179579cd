//! Entries that nobody wants any more, kept until the server is known to agree.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::timers::{Alarm, Timer};
use super::{Lane, LineId, Machine, TAKE_OVER_AFTER};
use crate::clock::{Instant, back_off, drift_allowance};
use crate::protocol::{Action, Answer, Lock, Op, Outcome, Urgency, WAITER_LEASE};

/// The lock's digest, so that one lock's departures can be found, and the entry's number.
pub(super) type DepartureKey = (u64, u64);

/// Where a caller awaits the outcome of its release.
pub(crate) type Receipt = oneshot::Sender<crate::Result<()>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parting {
    Release,
    /// The holder has just been told of the loss, and gets the drift allowance to stop.
    Lapse,
    Detach(Duration),
}

pub(super) struct Departure {
    lock: Arc<Lock>,
    action: Action,
    receipt: Option<Receipt>,
    /// Until the server has done it once.
    is_pending: bool,
    /// While a copy is unanswered or may have run, "no such entry" may be that copy's doing.
    unanswered: u32,
    may_have_run: bool,
    failures: u32,
    /// When the caller is told of a failure that goes on.
    receipt_due: Instant,
    /// Until this, an acquire may still arrive and make the entry again.
    in_doubt_until: Instant,
    /// By then the entry has expired anyway.
    pointless_from: Instant,
    due: Instant,
    alarm: Alarm,
}

impl Departure {
    fn new(now: Instant, lock: Arc<Lock>, action: Action, lease: Duration) -> Self {
        Self {
            lock,
            action,
            receipt: None,
            is_pending: true,
            unanswered: 0,
            may_have_run: false,
            failures: 0,
            receipt_due: Instant::NEVER,
            in_doubt_until: Instant::ZERO,
            // A waiter's entry can outlive a shorter lease.
            pointless_from: now + lease + WAITER_LEASE,
            due: now,
            alarm: Alarm::default(),
        }
    }
}

impl Machine {
    /// Takes a line's hold off the server, or detaches it.
    pub(super) fn part(
        &mut self,
        now: Instant,
        id: LineId,
        how: Parting,
        receipt: Option<Receipt>,
    ) {
        let line = &self.lines[id];
        let action = match how {
            Parting::Detach(duration) => Action::Detach(duration),
            _ if receipt.is_some() => Action::Leave(Urgency::Awaited),
            _ => Action::Leave(Urgency::Dropped),
        };
        let (key, lease) = ((line.lock.digest, line.entry), line.terms.lease);
        if line.unanswered_resumes > 0 {
            self.spare_resumes.insert(line.entry, line.unanswered_resumes);
        }
        let departure =
            Departure { receipt, ..Departure::new(now, line.lock.clone(), action, lease) };
        self.departures.insert(key, departure);
        if how == Parting::Lapse {
            self.set_departure_due(key, now + drift_allowance(lease));
        } else {
            self.send_departure(now, key, Lane::Foreground);
        }
    }

    /// Takes off the server an entry that was never a hold.
    pub(super) fn withdraw(
        &mut self,
        now: Instant,
        lane: Lane,
        lock: Arc<Lock>,
        entry: u64,
        lease: Duration,
        is_in_doubt: bool,
    ) {
        let key = (lock.digest, entry);
        let mut departure = Departure::new(now, lock, Action::Leave(Urgency::Dropped), lease);
        if is_in_doubt {
            let timeout = self.settings.response_timeout;
            departure.in_doubt_until = now + timeout + drift_allowance(timeout);
            departure.pointless_from = departure.pointless_from + timeout;
        }
        if let Some(earlier) = self.departures.remove(&key) {
            departure.alarm = earlier.alarm;
            departure.receipt = earlier.receipt;
            departure.receipt_due = earlier.receipt_due;
            departure.unanswered = earlier.unanswered;
            departure.may_have_run = earlier.may_have_run;
        }
        self.departures.insert(key, departure);
        self.send_departure(now, key, lane);
    }

    /// An answer has come for an entry that was given up while the request was on its way.
    pub(super) fn clean_up_after(&mut self, now: Instant, op: &Op, outcome: &Outcome) {
        let terms = match &op.action {
            Action::Resume { .. } if self.takes_spare_resume(op.entry.number) => return,
            Action::Acquire { terms, .. }
            | Action::PassGate { terms, .. }
            | Action::Resume { terms, .. } => terms,
            // A quorum's renewal plants the hold on servers that lack it. A release that is still
            // to be sent covers that, and must not be brought forward after a lapse.
            Action::Keep { terms, .. } if op.lock.is_on_quorum() && !self.is_yet_to_depart(op) => {
                terms
            }
            _ => return,
        };
        let is_in_doubt = match outcome {
            Outcome::Granted(_) | Outcome::Queued { .. } => false,
            Outcome::Failed(failure) if failure.may_have_run => op.action.creates(),
            _ => return,
        };
        self.withdraw(
            now,
            Lane::Watchdog,
            op.lock.clone(),
            op.entry.number,
            terms.lease,
            is_in_doubt,
        );
    }

    fn takes_spare_resume(&mut self, entry: u64) -> bool {
        let Some(copies) = self.spare_resumes.remove(&entry) else { return false };
        self.spare_resumes.extend((copies > 1).then_some((entry, copies - 1)));
        true
    }

    fn is_yet_to_depart(&self, op: &Op) -> bool {
        let departure = self.departures.get(&(op.lock.digest, op.entry.number));
        departure.is_some_and(|it| it.is_pending && it.unanswered == 0)
    }

    /// Puts this client's unfinished releases ahead of its attempt, which could otherwise overtake
    /// them on another connection and find the lock busy.
    pub(super) fn repeat_releases_of(&mut self, lock: &Arc<Lock>, lane: Lane) {
        let unfinished: Vec<u64> = (self.departures)
            .range_mut((lock.digest, 0)..=(lock.digest, u64::MAX))
            .rev()
            .filter(|(_, it)| it.is_pending && it.lock == *lock)
            .filter(|(_, it)| it.receipt.as_ref().is_none_or(Receipt::is_canceled))
            .filter(|(_, it)| matches!(it.action, Action::Leave(_)))
            .take(8)
            .map(|(key, departure)| {
                departure.unanswered += 1;
                key.1
            })
            .collect();
        for entry in unfinished {
            self.send(lane, lock.clone(), entry, Action::Leave(Urgency::Confirmed));
        }
    }

    /// The foreground may never run again: the watchdog takes over at once.
    pub(crate) fn handle_exit(&mut self, now: Instant) {
        let pending = self.departures.iter().filter(|(_, departure)| departure.is_pending);
        for key in pending.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.set_departure_due(key, now);
        }
    }

    /// Whether a release has yet to reach the server.
    pub(crate) fn has_pending_departures(&self) -> bool {
        self.departures.values().any(|departure| departure.is_pending)
    }

    fn send_departure(&mut self, now: Instant, key: DepartureKey, lane: Lane) {
        let Some(departure) = self.departures.get_mut(&key) else { return };
        departure.unanswered += 1;
        let (lock, action) = (departure.lock.clone(), departure.action.clone());
        self.send(lane, lock, key.1, action);
        let due = if lane == Lane::Foreground { now + TAKE_OVER_AFTER } else { Instant::NEVER };
        self.set_departure_due(key, due);
    }

    fn set_departure_due(&mut self, key: DepartureKey, due: Instant) {
        if let Some(departure) = self.departures.get_mut(&key) {
            departure.due = due;
            self.timers.arm(&mut departure.alarm, Timer::Departure(key), due);
        }
    }

    pub(super) fn departure_alarm(&mut self, now: Instant, key: DepartureKey) {
        let Some(departure) = self.departures.get_mut(&key) else { return };
        departure.alarm = Alarm::default();
        match departure.due {
            due if now < due => self.set_departure_due(key, due),
            _ => self.send_departure(now, key, Lane::Watchdog),
        }
    }

    pub(super) fn departure_answered(&mut self, now: Instant, op: &Op, answer: Answer) {
        let key = (op.lock.digest, op.entry.number);
        let Some(departure) = self.departures.get_mut(&key) else { return };
        departure.unanswered = departure.unanswered.saturating_sub(1);
        let is_release = matches!(op.action, Action::Leave(_));
        if !is_release && matches!(departure.action, Action::Leave(_)) {
            // The detach that this answers is being undone.
            return;
        }
        // Another copy may have taken the hold off the rest of a majority.
        departure.may_have_run |= answer.is_partial && departure.unanswered > 0;
        if let Outcome::Failed(failure) = answer.outcome {
            departure.may_have_run |= failure.may_have_run;
            departure.failures += 1;
            departure.receipt_due = departure.receipt_due.min(now + self.settings.connect_timeout);
            // A closed client must not keep its thread for a whole lease.
            let is_hopeless = !failure.error.is_transient()
                || now >= departure.pointless_from
                || (self.is_closed && now >= departure.receipt_due);
            let receipt =
                departure.receipt.take_if(|_| is_hopeless || now >= departure.receipt_due);
            let retry_at = now + back_off(departure.failures);
            self.acknowledge(receipt, Err(failure.error));
            return if is_hopeless {
                self.remove_departure(key);
            } else {
                self.set_departure_due(key, retry_at);
            };
        }

        let was_lost = answer.outcome == Outcome::Gone && !(is_release && departure.may_have_run);
        if was_lost && departure.receipt.is_some() && departure.unanswered > 0 {
            return;
        }
        let (receipt, in_doubt_until) = (departure.receipt.take(), departure.in_doubt_until);
        let needs_confirming =
            !answer.is_durable && !matches!(departure.action, Action::Leave(Urgency::Confirmed));
        departure.is_pending = !answer.is_durable;
        if needs_confirming {
            // A failover could bring the hold back, and with it a wait of a whole lease.
            departure.action = Action::Leave(Urgency::Confirmed);
            self.send_departure(now, key, Lane::Foreground);
        } else if answer.is_durable && answer.sent < in_doubt_until {
            self.set_departure_due(key, in_doubt_until);
        } else if answer.is_durable {
            self.remove_departure(key);
        }
        self.acknowledge(receipt, if was_lost { Err(op.lock.lost()) } else { Ok(()) });
    }

    fn remove_departure(&mut self, key: DepartureKey) {
        if let Some(departure) = self.departures.remove(&key) {
            self.timers.cancel(&departure.alarm, Timer::Departure(key));
        }
    }
}
