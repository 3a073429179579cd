//! Leaving a lock in another library's format to that library, whose waiters are in no queue of ours.
//! `lua/unqueued.lua` decides; this tells it whether the hold before was dlock's.

use std::time::Duration;

use super::Machine;
use super::queue::{LocalQueue, Phase};
use crate::clock::Instant;
use crate::protocol::{Kind, Lock};

/// Long enough for a Java waiter on a local network to hear of a release and take the lock.
const TO_JAVA_MS: u16 = 10;
/// A plain lock that is asked for this soon after its release has been no more free than a contended one.
const BACK_TO_BACK: Duration = Duration::from_millis(25);

/// A hold on a plain lock that this client has just ended.
pub(super) struct RecentHold {
    digest: u64,
    since: Instant,
    ended: Instant,
}

impl Machine {
    pub(super) fn note_end_of_hold(&mut self, now: Instant, id: super::QueueId) {
        let queue = &self.queues[id];
        if let (Kind::Plain, Phase::Held(turn)) = (queue.lock.kind, queue.phase) {
            let stale = self.recent_holds.partition_point(|it| it.ended + BACK_TO_BACK < now);
            self.recent_holds.drain(..stale);
            let hold = RecentHold { digest: queue.lock.digest, since: turn.since, ended: now };
            self.recent_holds.push_back(hold);
        }
    }

    /// Since when dlock may have had the lock, for a new request.
    pub(super) fn ours_since(&self, now: Instant, lock: &Lock) -> Option<Instant> {
        let mut recent = self.recent_holds.iter().rev();
        match lock.kind {
            Kind::Redisson => Some(now),
            Kind::Plain => recent
                .find(|it| it.digest == lock.digest && now <= it.ended + BACK_TO_BACK)
                .map(|it| it.since),
            _ => None,
        }
    }
}

impl LocalQueue {
    /// For Redisson's key, how long to leave it to Java. For a plain one, how long dlock has had it.
    pub(super) fn courtesy_ms(&self, now: Instant) -> u16 {
        match (self.ours_since.filter(|_| self.mode.waits()), self.lock.kind) {
            (None, _) => 0,
            (Some(_), Kind::Redisson) => TO_JAVA_MS,
            (Some(since), _) => (now - since).as_millis().try_into().unwrap_or(u16::MAX),
        }
    }

    /// An attempt that was sent at `sent` has found dlock's holders to weigh `used`.
    pub(super) fn note_busy(&mut self, sent: Instant, used: u64) {
        self.ours_since = (used > 0).then(|| self.ours_since.unwrap_or(sent));
    }

    /// Only dlock announces the release of a plain lock, so a hint could only cut the others' turn short.
    pub(super) fn heeds_hints(&self) -> bool {
        self.lock.kind != Kind::Plain || self.ours_since.is_some()
    }
}
