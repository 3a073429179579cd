//! One task's loop, and the random ways in which it waits for a lock and lets go of it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dlock::{Acquire, Error, Guard, Held, Reason, Result, TryAcquire};
use futures::FutureExt;

use super::Worker;
use super::span::{Span, promise};
use crate::clock::{Time, some_millis};
use crate::history::{Origin, Record};
use crate::locks::Lock;

const LONGEST_LEASE_OUTLASTED: Duration = Duration::from_secs(30);

pub struct Task {
    pub worker: Arc<Worker>,
    pub lock: Lock,
    pub random: fastrand::Rng,
}

/// Whether a round got what it asked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    Served,
    GaveUp,
}

/// The rests leave the processors some room, so that faults are not drowned in timeouts.
fn rounds_between_rests(lock: Lock) -> u32 {
    match lock {
        Lock::HotMutex => 16,
        Lock::SpreadMutex(_) => 2,
        _ => 1,
    }
}

impl Task {
    pub fn new(worker: Arc<Worker>, lock: Lock, random: fastrand::Rng) -> Self {
        Self { worker, lock, random }
    }

    pub async fn run(mut self) {
        loop {
            let is_last = self.worker.is_finishing.load(SeqCst);
            let round = self.round().await;
            match &round {
                Ok(Round::Served) if is_last => break,
                Ok(_) | Err(Error::TimedOut(_) | Error::Lost(_) | Error::NoLatch(_)) => {}
                Err(error) if error.is_transient() => {}
                // More permits than the limit that another task has stored.
                Err(error)
                    if self.lock == Lock::Semaphore && error.reason() == Some(Reason::Limit) => {}
                Err(error) => {
                    let cause = format!("{}: {error}", self.lock);
                    self.worker.record(Record::Failed { at: self.worker.now(), cause });
                }
            }
            if round.is_err() || self.one_in(rounds_between_rests(self.lock)) {
                self.rest(0..300).await;
            }
        }
        self.worker.record(Record::Served(self.lock));
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub async fn rest(&mut self, millis: Range<u64>) {
        self.worker.sleep(some_millis(&mut self.random, millis) * self.worker.slowness).await;
    }

    /// Now and then drops `future` part of the way through, and gives `None`.
    pub async fn maybe_cancel<T>(
        &mut self,
        future: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        if !self.one_in(8) {
            return future.await.map(Some);
        }
        // Spread over magnitudes, to strike within a round trip as well as within a wait.
        let limit = Duration::from_micros(1 << self.random.u32(..17));
        futures::select_biased! {
            outcome = future.fuse() => outcome.map(Some),
            () = self.worker.sleep(limit).fuse() => Ok(None),
        }
    }

    /// Takes the lock by one of the two futures, with random options.
    pub async fn take(
        &mut self,
        (wait, attempt): (Acquire, TryAcquire),
    ) -> Result<Option<(Guard, Origin)>> {
        // These break up the turns that the hot mutex is there for.
        let rarity = if self.lock == Lock::HotMutex { 200 } else { 10 };
        let (guard, origin) = match self.random.u32(..rarity) {
            0 => (self.maybe_cancel(attempt).await?.flatten(), Origin::Granted),
            1 => {
                let timeout = some_millis(&mut self.random, 0..100);
                (self.maybe_cancel(wait.timeout(timeout)).await?, Origin::Granted)
            }
            2 => {
                let lease = some_millis(&mut self.random, 100..300) * self.worker.slowness;
                let lease = lease.min(self.worker.client.lease());
                (self.maybe_cancel(wait.fixed_lease(lease)).await?, Origin::GrantedFixed)
            }
            3 => {
                let most = some_millis(&mut self.random, 100..300) * self.worker.slowness;
                let lease = self.worker.client.lease() / self.random.u32(1..=2);
                (self.maybe_cancel(wait.lease(lease).max_hold(most)).await?, Origin::GrantedFixed)
            }
            _ => (self.maybe_cancel(wait).await?, Origin::Granted),
        };
        if let Some(guard) =
            guard.as_ref().filter(|_| origin == Origin::GrantedFixed && self.one_in(3))
        {
            let longer = some_millis(&mut self.random, 100..500) * self.worker.slowness;
            self.maybe_cancel(guard.extend(longer)).await?;
        }
        Ok(guard.map(|guard| (guard, origin)))
    }

    /// Mostly brief, and sometimes longer than the lease.
    pub fn hold_time(&mut self) -> Duration {
        let is_hurried = self.lock.is_hurried();
        let is_last = self.worker.is_finishing.load(SeqCst);
        if !is_last
            && self.one_in((if is_hurried { 10_000 } else { 50 } / self.worker.slowness).max(8))
        {
            self.worker.client.lease().min(LONGEST_LEASE_OUTLASTED).mul_f64(1.5 * self.random.f64())
        } else if is_hurried && !self.one_in(500) {
            Duration::ZERO
        } else {
            some_millis(&mut self.random, 0..80) * self.worker.slowness
        }
    }

    /// Holds the task's own lock for a while, on record.
    pub async fn hold(&mut self, held: &Held, how: (Origin, u8)) {
        self.hold_all(held, &[self.lock], how, None).await;
    }

    pub async fn hold_all(
        &mut self,
        held: &Held,
        locks: &[Lock],
        how: (Origin, u8),
        since: Option<Time>,
    ) {
        let duration = self.hold_time();
        if let Some(mut span) = Span::begin(&self.worker, held, locks, how, since) {
            span.stay(duration).await;
        }
    }

    pub async fn let_go(&mut self, guard: Guard) -> Result<Round> {
        let (lock, held) = (self.lock, guard.held());
        if self.one_in(3) {
            let (_, until) = promise(&self.worker, &guard);
            let released = self.maybe_cancel(guard.release()).await;
            if let Ok(Some(())) | Err(Error::Lost(_)) = released {
                let (at, was_lost) = (self.worker.now(), released.is_err());
                self.worker.record(Record::Released { lock, until, at, was_lost });
            }
            released?;
        } else {
            drop(guard);
        }
        if held.is_held() {
            self.worker.record(Record::Revived { lock, at: self.worker.now() });
        }
        Ok(Round::Served)
    }
}
