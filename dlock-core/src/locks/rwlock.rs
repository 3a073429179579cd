//! The read-write lock.

use super::attempt::Subject;
use super::handle::{Handle, Options};
use crate::protocol::WRITE_WEIGHT;
use crate::{Acquire, Client, ForceUnlock, Kind, Result, Status, TryAcquire};

/// A lock for many readers or one writer, served in order of arrival so that neither side starves.
///
/// An [`Owner`](crate::Owner) that writes may also read. One that reads and asks to write gets an
/// error, since two of them would wait for each other for ever.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let prices = locks.rwlock("prices");
/// let (first, second) = (prices.read().await?, prices.read().await?);
/// assert!(prices.try_write().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RwLock(pub(crate) Handle);

impl RwLock {
    pub(crate) fn new(client: &Client, name: impl AsRef<str>) -> Self {
        Self(Handle::new(client, name.as_ref(), Kind::RwLock))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.0.lock.name()
    }

    /// Waits to read. See [`Acquire`] for options and cancel safety.
    pub fn read(&self) -> Acquire {
        Acquire::new(Subject::One(self.0.clone()), Options::weighing(1, WRITE_WEIGHT))
    }

    /// Waits to write. The guard can be [downgraded](crate::Guard::downgrade).
    pub fn write(&self) -> Acquire {
        Acquire::new(Subject::One(self.0.clone()), Options::weighing(WRITE_WEIGHT, WRITE_WEIGHT))
    }

    /// Reads, unless a writer holds the lock or anyone is waiting for it.
    pub fn try_read(&self) -> TryAcquire {
        TryAcquire::new(Subject::One(self.0.clone()), Options::weighing(1, WRITE_WEIGHT))
    }

    /// Writes, if the lock is free.
    pub fn try_write(&self) -> TryAcquire {
        TryAcquire::new(Subject::One(self.0.clone()), Options::weighing(WRITE_WEIGHT, WRITE_WEIGHT))
    }

    /// Who holds it and who waits for it.
    pub async fn status(&self) -> Result<Status> {
        self.0.status().await
    }

    /// Takes the lock from all its holders; see [`Client::force_unlock`].
    pub fn force_unlock(&self) -> ForceUnlock {
        ForceUnlock::new(self.0.clone())
    }
}
