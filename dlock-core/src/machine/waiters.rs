//! The tasks that wait in a queue, and when each of them gives up.

use std::sync::Arc;
use std::time::Duration;

use super::timers::{Alarm, Timer};
use super::{Claim, Hold, Lane, Machine, Mode, Output, QueueId};
use crate::clock::Instant;
use crate::error::Reason;
use crate::{Error, Result};

/// The queue, and the claim's number, which is its order of arrival.
pub(super) type WaiterKey = (QueueId, u64);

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
        let key = (claim.queue(), claim.number);
        let queue = &mut self.queues[claim.queue()];
        if queue.informed_up_to > 0 && queue.trouble.is_none() {
            queue.informed_up_to = claim.number;
        }
        if queue.mode == Mode::PassOn {
            self.waiting_apart.insert((queue.lock.digest, claim.number), claim.queue());
        }
        let may_give_up = deadline != Instant::NEVER || queue.trouble.is_some();
        self.waiters.insert(key, Waiter { claim, deadline, alarm: Alarm::default() });
        if may_give_up {
            self.review_waiter(now, key);
        }
    }

    pub(super) fn waiters_of(&self, queue: QueueId) -> impl Iterator<Item = WaiterKey> {
        self.waiters.range((queue, 0)..=(queue, u64::MAX)).map(|(key, _)| *key)
    }

    pub(super) fn first_waiter(&self, queue: QueueId) -> Option<&Arc<Claim>> {
        self.waiters.range((queue, 0)..=(queue, u64::MAX)).next().map(|(_, waiter)| &waiter.claim)
    }

    pub(super) fn take_first_waiter(&mut self, queue: QueueId) -> Option<Arc<Claim>> {
        let first = self.waiters_of(queue).next()?;
        self.take_waiter(first)
    }

    fn take_waiter(&mut self, key: WaiterKey) -> Option<Arc<Claim>> {
        let waiter = self.waiters.remove(&key)?;
        self.timers.cancel(&waiter.alarm, Timer::Waiter(key));
        self.waiting_apart.remove(&(waiter.claim.lock.digest, key.1));
        Some(waiter.claim)
    }

    /// Takes a waiter out of its queue, and the queue off the server if nobody else needs it.
    pub(super) fn remove_waiter(&mut self, now: Instant, key: WaiterKey) -> Option<Arc<Claim>> {
        let claim = self.take_waiter(key)?;
        if self.queues[claim.queue()].holders.is_empty()
            && self.waiters_of(claim.queue()).next().is_none()
        {
            self.abandon_entry(now, claim.queue(), Lane::Foreground);
            self.remove_queue(claim.queue());
        }
        Some(claim)
    }

    pub(super) fn refuse_waiters(&mut self, queue: QueueId, verdict: &Result<Option<Hold>>) {
        while let Some(claim) = self.take_first_waiter(queue) {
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
    pub(super) fn note_contact(&mut self, now: Instant, id: QueueId) {
        let queue = &mut self.queues[id];
        let is_first = queue.informed_up_to == 0;
        queue.informed_up_to = self.last_number;
        if queue.trouble.take().is_some() {
            self.note_trouble(id, None);
        }
        if is_first {
            self.review_waiters(now, id);
        }
    }

    pub(super) fn review_waiters(&mut self, now: Instant, queue: QueueId) {
        let keys: smallvec::SmallVec<[_; 4]> = self.waiters_of(queue).collect();
        keys.into_iter().for_each(|key| self.review_waiter(now, key));
    }

    fn review_waiter(&mut self, now: Instant, key: WaiterKey) {
        let at = self.gives_up_at(key).max(now);
        if let Some(waiter) = self.waiters.get_mut(&key) {
            self.timers.arm(&mut waiter.alarm, Timer::Waiter(key), at);
        }
    }

    fn gives_up_at(&self, key: WaiterKey) -> Instant {
        let (queue, waiter) = (&self.queues[key.0], &self.waiters[&key]);
        let is_informed = key.1 <= queue.informed_up_to;
        match &queue.trouble {
            Some(trouble) => {
                let settings = &self.settings;
                let bears =
                    if is_informed { settings.outage_tolerance } else { settings.connect_timeout };
                let grace = if queue.is_deferred && !is_informed {
                    FIRST_ANSWER_GRACE
                } else {
                    Duration::ZERO
                };
                (waiter.deadline + grace).min(trouble.since.max(waiter.claim.asked_at) + bears)
            }
            None if is_informed => waiter.deadline,
            None => waiter.deadline + FIRST_ANSWER_GRACE,
        }
    }

    pub(super) fn waiter_alarm(&mut self, now: Instant, key: WaiterKey) {
        let Some(waiter) = self.waiters.get_mut(&key) else { return };
        waiter.alarm = Alarm::default();
        if now < self.gives_up_at(key) {
            return self.review_waiter(now, key);
        }
        let queue = &self.queues[key.0];
        let error = match (&queue.trouble, queue.pause.filter(|pause| now < pause.until)) {
            (Some(trouble), _) => trouble.error.clone(),
            (_, Some(pause)) => pause.error(now),
            _ if key.1 <= queue.informed_up_to => queue.lock.timed_out(),
            _ => Error::unreachable(Reason::NoAnswer, "no answer within the caller's timeout"),
        };
        if let Some(claim) = self.remove_waiter(now, key) {
            self.decide(claim, Err(error), Instant::ZERO);
        }
    }
}
