//! The tasks that wait in a line, and when each of them gives up.

use std::sync::Arc;
use std::time::Duration;

use super::timers::{Alarm, Timer};
use super::{Claim, Hold, Lane, LineId, Machine, Output};
use crate::clock::Instant;
use crate::{Error, Result};

/// The line, and the claim's number, which is its order of arrival.
pub(super) type WaiterKey = (LineId, u64);

/// How long past its timeout a caller waits for the server's first answer. Without one, it could
/// not be told whether the lock is busy or the server is down.
pub(crate) const FIRST_ANSWER_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Waiter {
    claim: Arc<Claim>,
    deadline: Instant,
    alarm: Alarm,
}

impl Machine {
    pub(super) fn add_waiter(&mut self, now: Instant, claim: Arc<Claim>, deadline: Instant) {
        let key = (claim.line, claim.number);
        let line = &mut self.lines[claim.line];
        if line.patient_up_to > 0 && line.trouble.is_none() {
            line.patient_up_to = claim.number;
        }
        let may_give_up = deadline != Instant::NEVER || line.trouble.is_some();
        self.waiters.insert(key, Waiter { claim, deadline, alarm: Alarm::default() });
        if may_give_up {
            self.review_waiter(now, key);
        }
    }

    pub(super) fn waiters_of(&self, line: LineId) -> impl Iterator<Item = WaiterKey> {
        self.waiters.range((line, 0)..=(line, u64::MAX)).map(|(key, _)| *key)
    }

    pub(super) fn take_first_waiter(&mut self, line: LineId) -> Option<Arc<Claim>> {
        let first = self.waiters_of(line).next()?;
        self.take_waiter(first)
    }

    fn take_waiter(&mut self, key: WaiterKey) -> Option<Arc<Claim>> {
        let waiter = self.waiters.remove(&key)?;
        self.timers.cancel(&waiter.alarm, Timer::Waiter(key));
        Some(waiter.claim)
    }

    /// Takes a waiter out of its line, and the line off the server if nobody else needs it.
    pub(super) fn remove_waiter(&mut self, now: Instant, key: WaiterKey) -> Option<Arc<Claim>> {
        let claim = self.take_waiter(key)?;
        if self.lines[claim.line].holder.is_none() && self.waiters_of(claim.line).next().is_none() {
            self.abandon_entry(now, claim.line, Lane::Foreground);
            self.remove_line(claim.line);
        }
        Some(claim)
    }

    pub(super) fn refuse_waiters(&mut self, line: LineId, verdict: &Result<Option<Hold>>) {
        while let Some(claim) = self.take_first_waiter(line) {
            self.decide(claim, verdict.clone(), Instant::ZERO);
        }
    }

    pub(super) fn decide(
        &mut self,
        claim: Arc<Claim>,
        verdict: Result<Option<Hold>>,
        until: Instant,
    ) {
        claim.decide(verdict, until);
        self.outputs.push(Output::Decided(claim));
    }

    /// The server has answered, so all who wait now know that it is the lock they are waiting for.
    pub(super) fn note_contact(&mut self, now: Instant, id: LineId) {
        let line = &mut self.lines[id];
        let is_first = line.patient_up_to == 0;
        line.trouble = None;
        line.patient_up_to = self.last_number;
        if is_first {
            self.review_waiters(now, id);
        }
    }

    pub(super) fn review_waiters(&mut self, now: Instant, line: LineId) {
        let keys: smallvec::SmallVec<[_; 4]> = self.waiters_of(line).collect();
        keys.into_iter().for_each(|key| self.review_waiter(now, key));
    }

    fn review_waiter(&mut self, now: Instant, key: WaiterKey) {
        let at = self.gives_up_at(key).max(now);
        if let Some(waiter) = self.waiters.get_mut(&key) {
            self.timers.arm(&mut waiter.alarm, Timer::Waiter(key), at);
        }
    }

    fn gives_up_at(&self, key: WaiterKey) -> Instant {
        let (line, waiter) = (&self.lines[key.0], &self.waiters[&key]);
        let is_patient = key.1 <= line.patient_up_to;
        match &line.trouble {
            Some(trouble) => {
                let settings = &self.settings;
                let bears =
                    if is_patient { settings.outage_tolerance } else { settings.connect_timeout };
                waiter.deadline.min(trouble.since.max(waiter.claim.asked_at) + bears)
            }
            None if is_patient => waiter.deadline,
            None => waiter.deadline + FIRST_ANSWER_GRACE,
        }
    }

    pub(super) fn waiter_alarm(&mut self, now: Instant, key: WaiterKey) {
        let Some(waiter) = self.waiters.get_mut(&key) else { return };
        waiter.alarm = Alarm::default();
        if now < self.gives_up_at(key) {
            return self.review_waiter(now, key);
        }
        let line = &self.lines[key.0];
        let error = match &line.trouble {
            Some(trouble) => trouble.error.clone(),
            None if key.1 <= line.patient_up_to => line.lock.timed_out(),
            None => Error::Unreachable("no answer within the caller's timeout".into()),
        };
        if let Some(claim) = self.remove_waiter(now, key) {
            self.decide(claim, Err(error), Instant::ZERO);
        }
    }
}
