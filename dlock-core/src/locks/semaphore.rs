//! The semaphore.

use super::attempt::Subject;
use super::handle::{Handle, Options};
use crate::limits::{self, check};
use crate::protocol::{Action, EntryId, Op, Outcome};
use crate::{Acquire, Client, Error, Kind, Result, Status, TryAcquire};

/// A limited number of permits, given out in order of arrival. Permits are leased and renewed like
/// any lock, so a crash returns them.
///
/// The server stores no limit: each request is admitted against the limit of its own handle. To
/// change the limit, deploy the new number.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let exports = locks.semaphore("exports", 10);
/// let permits = exports.acquire_many(3).await?;
/// assert_eq!(exports.available().await?, 7);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Semaphore {
    handle: Handle,
    limit: u32,
}

impl Client {
    /// The semaphore of this name, with at most `limit` permits out at a time.
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Semaphore {
        Semaphore { handle: Handle::new(self, name.as_ref(), Kind::Semaphore), limit }
    }
}

impl Semaphore {
    /// Its name.
    pub fn name(&self) -> &str {
        self.handle.lock.name()
    }

    /// Waits for one permit. See [`Acquire`] for options and cancel safety.
    pub fn acquire(&self) -> Acquire {
        self.acquire_many(1)
    }

    /// Waits for several permits at once. More than the limit is an immediate error.
    pub fn acquire_many(&self, permits: u32) -> Acquire {
        Acquire::new(self.subject(permits), self.options(permits))
    }

    /// Takes one permit if one is free and nobody is waiting.
    pub fn try_acquire(&self) -> TryAcquire {
        self.try_acquire_many(1)
    }

    /// Takes several permits if they are free and nobody is waiting.
    pub fn try_acquire_many(&self, permits: u32) -> TryAcquire {
        TryAcquire::new(self.subject(permits), self.options(permits))
    }

    /// How many permits nobody holds.
    pub async fn available(&self) -> Result<u32> {
        let (Handle { client, lock, .. }, options) = (&self.handle, self.options(1));
        self.check(1).and(self.handle.check(&options))?;
        let entry = EntryId { client: client.driver().client, number: 0 };
        let op = Op { lock: lock.clone(), entry, action: Action::Peek(options.spec(client)) };
        match client.driver().run_op(&op).await?.outcome {
            Outcome::Busy { used, .. } => Ok(u64::from(self.limit).saturating_sub(used) as u32),
            _ => Err(Error::unexpected_reply("the lock script")),
        }
    }

    /// Who holds permits and who waits for some.
    pub async fn status(&self) -> Result<Status> {
        self.handle.status().await
    }

    /// Takes all permits from their holders; see [`Client::force_unlock`].
    pub async fn force_unlock(&self) -> Result<bool> {
        self.handle.force_unlock().await
    }

    fn check(&self, permits: u32) -> Result<()> {
        check("a semaphore's limit", self.limit, limits::PERMITS)?;
        check("the number of permits, given the semaphore's limit,", permits, 1..=self.limit)
    }

    fn subject(&self, permits: u32) -> Subject {
        self.check(permits).map_or_else(Subject::Invalid, |()| Subject::One(self.handle.clone()))
    }

    fn options(&self, permits: u32) -> Options {
        Options::weighing(permits.into(), self.limit.into())
    }
}
