//! Taking the kind of lock that the options ask for, and giving it back.

use std::time::{Duration, Instant};

use dlock::{Acquire, Client, Error, Guard, Held, Kind, OnceRun, OnceStart, Result};
use tokio::time::sleep;

use super::{Run, Timing};
use crate::exit;

/// How often `-s` looks whether a mutex of its name has become free.
const READER_POLLS_EVERY: Duration = Duration::from_millis(100);

const RETRY_AFTER: Duration = Duration::from_millis(100);

pub enum Hold {
    Lock(Guard),
    Once(OnceRun),
}

impl Hold {
    pub fn held(&self) -> &Held {
        match self {
            Self::Lock(guard) => guard,
            Self::Once(run) => run,
        }
    }

    /// A server that is out of reach by now is only worth a warning: the work had its lock.
    pub async fn end(self, has_succeeded: bool) -> Result<()> {
        let (ended, risk) = match self {
            Self::Once(run) if has_succeeded => (run.finish().await, "the job may run again"),
            Self::Once(run) => (run.give_up().await, "a retry may be skipped for a lease"),
            Self::Lock(guard) => (guard.release().await, "the lock may stay taken for a lease"),
        };
        match ended {
            Err(error) if error.is_transient() => exit::warn(format!("{risk}: {error}")),
            ended => ended?,
        }
        Ok(())
    }
}

impl Run {
    /// Gives a hold with time enough left to start a command under it, or `None` for "busy".
    pub(super) async fn take(&self, locks: &Client, timing: Timing) -> Result<Option<Hold>> {
        let started = Instant::now();
        loop {
            let has_time =
                || self.patience.limit().is_some() && self.patience_left(started) > RETRY_AFTER;
            let hold = match self.take_any(locks, started).await {
                Err(Error::Unreachable(_)) if has_time() => {
                    sleep(RETRY_AFTER).await;
                    continue;
                }
                taken => taken?,
            };
            let Some(hold) = hold else { return Ok(None) };
            if timing.is_fresh(hold.held()) {
                return Ok(Some(hold));
            }
            match hold.held().renew().await {
                // It came while this process was stopped. Nothing has run, so it can ask again.
                Err(Error::Lost(_)) if self.patience_left(started) != Duration::ZERO => {}
                renewed => return renewed.map(|()| Some(hold)),
            }
        }
    }

    async fn take_any(&self, locks: &Client, started: Instant) -> Result<Option<Hold>> {
        let Some(period) = self.once_per else {
            return match self.take_lock(locks, started).await {
                Err(Error::TimedOut(_)) => Ok(None),
                taken => taken.map(Hold::Lock).map(Some),
            };
        };
        let once = locks.once(&self.lock.name, period).scheduled().label(self.label());
        loop {
            match once.start().await {
                Ok(OnceStart::Yours(run)) => return Ok(Some(Hold::Once(run))),
                Ok(OnceStart::DoneBefore | OnceStart::RunningElsewhere) => return Ok(None),
                Err(Error::Paused { remaining, .. }) if remaining < self.patience_left(started) => {
                    sleep(remaining / 2).await
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// A name is a mutex or a read-write lock, never both at once. So that `-s` and `-x` still
    /// exclude each other, `-x` queues as a writer while there are readers, and `-s` waits until
    /// there is no mutex.
    async fn take_lock(&self, locks: &Client, started: Instant) -> Result<Guard> {
        let (name, mut joins_readers) = (&self.lock.name, false);
        loop {
            let left = self.patience_left(started);
            let acquire = match joins_readers {
                true => locks.rwlock(name).write(),
                false => self.acquire(locks),
            };
            match acquire.label(self.label()).timeout(left).await {
                Err(Error::WrongKind { found: Kind::Mutex, asked: Kind::RwLock, .. })
                    if self.shared =>
                {
                    if left.is_zero() {
                        return Err(Error::TimedOut(name.into()));
                    }
                    sleep(left.min(READER_POLLS_EVERY)).await;
                }
                Err(Error::WrongKind {
                    found: found @ (Kind::Mutex | Kind::RwLock),
                    asked: Kind::Mutex | Kind::RwLock,
                    ..
                }) => joins_readers = found == Kind::RwLock,
                taken => return taken,
            }
        }
    }

    fn acquire(&self, locks: &Client) -> Acquire {
        let name = &self.lock.name;
        match self.permits {
            Some(limit) => locks.semaphore(name, limit).acquire(),
            None if self.shared => locks.rwlock(name).read(),
            None if self.fair => locks.fair_mutex(name).lock(),
            None => self.lock.on(locks).lock(),
        }
    }

    fn patience_left(&self, started: Instant) -> Duration {
        self.patience.limit().map_or(Duration::MAX, |it| it.saturating_sub(started.elapsed()))
    }
}
