//! The machine's timers.

use std::collections::BTreeSet;

use super::{QueueId, ReleaseKey, WaiterKey};
use crate::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    LocalQueue(QueueId),
    Waiter(WaiterKey),
    PendingRelease(ReleaseKey),
}

/// When its owner's timer is set for. The owner resets it when the timer fires.
#[derive(Debug)]
pub(super) struct Alarm(Instant);

impl Default for Alarm {
    fn default() -> Self {
        Self(Instant::NEVER)
    }
}

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Instant, Timer)>);

impl Timers {
    /// Makes the timer fire at `at` or before. Most work ends before its timer, so putting one
    /// off would be wasted: an owner that is woken early sets it again.
    pub(super) fn arm(&mut self, alarm: &mut Alarm, timer: Timer, at: Instant) {
        if at < alarm.0 {
            self.cancel(alarm, timer);
            self.0.insert((at, timer));
            alarm.0 = at;
        }
    }

    pub(super) fn cancel(&mut self, alarm: &Alarm, timer: Timer) {
        if alarm.0 != Instant::NEVER {
            self.0.remove(&(alarm.0, timer));
        }
    }

    pub(super) fn next(&self) -> Instant {
        self.0.first().map_or(Instant::NEVER, |(at, _)| *at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        if self.next() > now {
            return None;
        }
        self.0.pop_first().map(|(_, timer)| timer)
    }
}
