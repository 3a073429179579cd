//! Who holds a lock and who waits for it.

use std::time::Duration;

use super::snapshot::{Extent, Role};
use crate::locks::Handle;
use crate::{Client, ForceUnlock, Kind, Result};

/// A name's state at one moment. A lock with hundreds of holders and waiters is read in steps, and
/// may change meanwhile.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(stock: dlock::Mutex) -> dlock::Result<()> {
/// for holder in stock.status().await?.holders {
///     println!("{} has had it for {:?}", holder.host, holder.age);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// The name.
    pub name: String,
    /// What it is used as; `None` if it is not in use.
    pub kind: Option<Kind>,
    /// Its holders, the oldest first.
    pub holders: Vec<Participant>,
    /// Its waiters, in order. Tasks that take turns at a plain mutex appear as one. A quorum keeps
    /// no waiters, and neither does a latch or another library.
    pub waiters: Vec<Participant>,
    /// A latch's count.
    pub count: Option<u32>,
    /// The limit that a semaphore has [stored](crate::Semaphore::set_limit).
    pub limit: Option<u32>,
}

impl Status {
    /// Whether anyone holds it.
    pub fn is_locked(&self) -> bool {
        !self.holders.is_empty()
    }
}

/// A holder or a waiter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Participant {
    /// Its host name; `java` for a Redisson client, and `other` for another library's plain lock.
    pub host: String,
    /// Its process id, if it is a dlock client.
    pub pid: Option<u32>,
    /// Its label. For Java, Redisson's `client id:thread id`; for a plain lock, the key's value.
    pub label: String,
    /// What it has, or asks for.
    pub access: Access,
    /// How long it has held or waited, by the server's clock. Zero for other libraries.
    pub age: Duration,
    /// How long until the server forgets it, if it is not heard from.
    pub lease_left: Duration,
    /// A holder's fencing token. Where tasks take turns, it is that of the first for 50 ms. On a
    /// quorum there is none until a majority has agreed on it.
    pub token: Option<u64>,
    /// Whether the hold was [detached](crate::Guard::detach), as a ticket or a finished `once`.
    pub is_detached: bool,
    /// Whether the hold has been [unlocked by force](crate::ForceUnlock), and has yet to pass on.
    pub is_revoked: bool,
    pub(crate) role: Role,
    pub(crate) id: Vec<u8>,
}

/// How much of a lock a participant has, or asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// A mutex, or a read-write lock for writing.
    Exclusive,
    /// A read-write lock for reading, or a [share of a mutex](crate::Mutex::lock_shared).
    Shared,
    /// This many permits of a semaphore.
    Permits(u32),
}

/// Looking at one name, and unlocking it.
impl Client {
    /// The state of this name, whatever it is used as.
    pub async fn status(&self, name: impl AsRef<str>) -> Result<Status> {
        self.mutex(name).status().await
    }

    /// Takes a lock of any kind from its present holders, with no moment at which there are two. It
    /// is for a holder that is stuck; see [`ForceUnlock`].
    pub fn force_unlock(&self, name: impl AsRef<str>) -> ForceUnlock {
        self.mutex(name).force_unlock()
    }
}

impl Handle {
    pub(crate) async fn status(&self) -> Result<Status> {
        let mut status = self.snapshot(Extent::All).await?.status;
        if self.lock.kind.is_foreign() {
            let queue = self.foreign_queue().snapshot(Extent::All).await?.status;
            let has_passed =
                |it: &Participant| status.holders.iter().any(|holder| holder.token == it.token);
            let next_to_take = queue.holders.into_iter().filter(|it| !has_passed(it));
            status.waiters = next_to_take
                .map(|it| Participant { token: None, ..it })
                .chain(queue.waiters)
                .collect();
            status.kind = status.is_locked().then_some(self.lock.kind);
        }
        Ok(status)
    }
}
