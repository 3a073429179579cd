//! The mutex: ordinary, fair, or shared with another library.

use super::attempt::Subject;
use super::handle::{Handle, Options};
use crate::protocol::MUTEX_SHARES;
use crate::{Acquire, Error, ForceUnlock, Result, Status, TryAcquire};

/// A lock that one holder has at a time. Making one does no I/O.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let stock = locks.mutex("stock:42");
/// let guard = stock.lock().await?;
/// assert!(stock.try_lock().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Mutex(pub(crate) Handle);

impl Mutex {
    /// Its name.
    pub fn name(&self) -> &str {
        self.0.lock.name()
    }

    /// Waits for the lock. See [`Acquire`] for options and cancel safety.
    pub fn lock(&self) -> Acquire {
        Acquire::new(Subject::One(self.0.clone()), Options::weighing(1, 1))
    }

    /// Takes the lock if it is free and nobody is waiting for it.
    pub fn try_lock(&self) -> TryAcquire {
        TryAcquire::new(Subject::One(self.0.clone()), Options::weighing(1, 1))
    }

    /// Waits in the same line as [`Self::lock`], and then holds the mutex together with the others that
    /// have asked this way. It is for a reader of a name that other programs take as a mutex, as
    /// `dlock run -s` is. Where you choose for all of them, use a [read-write lock](crate::Client::rwlock).
    ///
    /// It is not offered on a quorum, or for a lock that is shared with another library.
    pub fn lock_shared(&self) -> Acquire {
        let subject = match self.0.lock.kind.is_foreign() || self.0.client.is_quorum() {
            true => Subject::Invalid(Error::bad_input(
                "a quorum, or a lock in another library's format, has no shared holds",
            )),
            false => Subject::One(self.0.clone().fair()),
        };
        Acquire::new(subject, Options::weighing(1, MUTEX_SHARES))
    }

    /// Who holds it and who waits for it.
    pub async fn status(&self) -> Result<Status> {
        self.0.status().await
    }

    /// Takes the lock from its holder; see [`ForceUnlock`].
    pub fn force_unlock(&self) -> ForceUnlock {
        ForceUnlock::new(self.0.clone())
    }
}
