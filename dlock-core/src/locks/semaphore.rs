//! The semaphore.

use super::attempt::Subject;
use super::handle::{Handle, Options};
use crate::limits::{self, check};
use crate::protocol::Action;
use crate::{Acquire, Client, ForceUnlock, Kind, Result, Status, TryAcquire};

/// A limited number of permits, given out in order of arrival. Permits are leased and renewed like
/// any lock, so a crash returns them.
///
/// Each request is admitted against the limit of its own handle, unless one is
/// [stored on the server](Self::set_limit).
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

impl Semaphore {
    pub(crate) fn new(client: &Client, name: impl AsRef<str>, limit: u32) -> Self {
        Self { handle: Handle::new(client, name.as_ref(), Kind::Semaphore), limit }
    }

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
        self.check(1).and(self.handle.check(&self.options(1)))?;
        Ok(self.handle.room(self.limit.into()).await?.try_into().unwrap_or(u32::MAX))
    }

    /// Stores a limit on the server, which overrides that of every handle until it is
    /// [cleared](Self::clear_limit). Zero stops new permits, and a higher limit wakes waiters. Permits
    /// that are out stay out.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped or fails, the limit may or may not have been stored.
    pub async fn set_limit(&self, limit: u32) -> Result<()> {
        check("a stored limit", limit, 0..=*limits::PERMITS.end())?;
        self.store_limit(Some(limit)).await
    }

    /// Removes the limit that [`Self::set_limit`] has stored, so that each handle's counts again.
    pub async fn clear_limit(&self) -> Result<()> {
        self.store_limit(None).await
    }

    async fn store_limit(&self, limit: Option<u32>) -> Result<()> {
        self.handle.check(&self.options(1))?;
        self.handle.run(Action::SetLimit(limit)).await.map(drop)
    }

    /// Who holds permits and who waits for some.
    pub async fn status(&self) -> Result<Status> {
        self.handle.status().await
    }

    /// Takes all permits from their holders; see [`Client::force_unlock`].
    pub fn force_unlock(&self) -> ForceUnlock {
        ForceUnlock::new(self.handle.clone())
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
