//! Records the time for which a guard is trusted.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dlock::Held;
use futures::FutureExt;

use super::Worker;
use crate::clock::Time;
use crate::history::{Origin, Record, SpanId};
use crate::locks::Lock;

/// How often a holder looks whether its lease has been renewed.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// For how long a holder goes on looking after a loss, in case a late renewal undoes it.
const LOOK_AFTER_LOSS: Duration = Duration::from_secs(1);
/// Two readings of one deadline differ a little, since each reads the clock twice.
const READING_NOISE: Duration = Duration::from_millis(1);

/// A hold in the history, which ends when this is dropped. It borrows the guard, so the end is
/// always on record before the lock is let go.
pub struct Span<'a> {
    pub id: SpanId,
    worker: &'a Worker,
    held: &'a Held,
    lock: Lock,
    until: Time,
    lost_at: Option<Time>,
}

/// The clock is read first, so that a pause in between can only understate the promise.
pub fn promise(worker: &Worker, held: &Held) -> (Time, Option<Time>) {
    let (now, left) = (worker.now(), worker.environment.true_length(held.valid_for()));
    (now, (!left.is_zero()).then(|| now + left))
}

impl<'a> Span<'a> {
    /// Starts a span, now or at an earlier time `since` which the guard has been had.
    /// `None` if the hold is already over.
    pub fn begin(
        worker: &'a Worker,
        held: &'a Held,
        locks: &[Lock],
        (origin, weight): (Origin, u8),
        since: Option<Time>,
    ) -> Option<Self> {
        let (now, until) = promise(worker, held);
        let (id, until) = (worker.last_span.fetch_add(1, Relaxed), until?);
        let token = |lock: Lock| held.token_of(&lock.name()).unwrap_or(held.token());
        let tokens = locks.iter().map(|&lock| (lock, token(lock))).collect();
        let at = since.unwrap_or(now);
        worker.record(Record::Began { span: id, origin, weight, tokens, at, until });
        Some(Self { id, worker, held, lock: locks[0], until, lost_at: None })
    }

    /// Holds on for `duration`, or until a little after the hold is lost.
    pub async fn stay(&mut self, duration: Duration) {
        let leave_at = self.worker.now() + duration;
        while let (now, true) = self.look()
            && now < leave_at
        {
            futures::select_biased! {
                () = self.held.lost().fuse() => {}
                () = self.worker.sleep((LOOK_EVERY * self.worker.slowness).min(leave_at - now)).fuse() => {}
            }
        }
        if let Some(lost_at) = self.lost_at {
            self.worker.sleep(LOOK_AFTER_LOSS.min(leave_at - lost_at)).await;
        }
    }

    /// Records a renewal if there was one. Returns the time, and whether the hold stood then.
    fn look(&mut self) -> (Time, bool) {
        let (now, promised) = promise(self.worker, self.held);
        match (promised, self.lost_at) {
            // The clock is read again, so that a pause cannot make the loss seem early.
            (None, None) => self.lost_at = Some(self.worker.now()),
            (Some(_), Some(_)) => self.worker.record(Record::Revived { lock: self.lock, at: now }),
            (Some(until), None) if until - self.until > READING_NOISE => {
                self.worker.record(Record::Renewed { span: self.id, until });
                self.until = until;
            }
            _ => {}
        }
        (now, self.lost_at.is_none())
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        let (now, stands) = self.look();
        let at = self.lost_at.unwrap_or(now);
        self.worker.record(Record::Ended { span: self.id, at, was_lost: !stands });
    }
}
