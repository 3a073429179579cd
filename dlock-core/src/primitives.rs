//! Where each primitive is had from a client, in the order in which its documentation shows them.

use std::time::Duration;

use crate::locks::Handle;
use crate::{
    Client, Election, Kind, Latch, MultiLock, Mutex, Once, Owner, Partitions, Pool, RwLock,
    Semaphore,
};

/// Locks and synchronizers. Making one does no I/O.
impl Client {
    /// The mutex of this name. Clients are served in order of arrival, and the tasks of one client
    /// hand it to each other for a few milliseconds before the next client gets its turn.
    pub fn mutex(&self, name: impl AsRef<str>) -> Mutex {
        Mutex(Handle::new(self, name.as_ref(), Kind::Mutex))
    }

    /// The same lock as [`Self::mutex`], with every task served in strict order of arrival across
    /// all processes. Each hand-off goes through the server.
    pub fn fair_mutex(&self, name: impl AsRef<str>) -> Mutex {
        Mutex(self.mutex(name).0.fair())
    }

    /// The read-write lock of this name.
    pub fn rwlock(&self, name: impl AsRef<str>) -> RwLock {
        RwLock::new(self, name)
    }

    /// The semaphore of this name, with at most `limit` permits out at a time.
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Semaphore {
        Semaphore::new(self, name, limit)
    }

    /// The multi-lock over the mutexes of these names.
    pub fn multi(&self, names: impl IntoIterator<Item: AsRef<str>>) -> MultiLock {
        MultiLock::new(names.into_iter().map(|name| self.mutex(name)))
    }

    /// The pool of this name. The order of the resources does not matter, and neither do duplicates.
    pub fn pool(
        &self,
        name: impl AsRef<str>,
        resources: impl IntoIterator<Item: AsRef<str>>,
    ) -> Pool {
        Pool::new(self, name, resources)
    }

    /// The countdown latch of this name.
    pub fn latch(&self, name: impl AsRef<str>) -> Latch {
        Latch::new(self, name)
    }

    /// Work that must not run again for `period` after it has succeeded.
    pub fn once(&self, key: impl Into<String>, period: Duration) -> Once {
        Once::new(self, key, period)
    }

    /// The election of this name, which is the name of a mutex.
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election::new(self, name)
    }

    /// The partitions of this name, numbered from zero. The name is that of a read-write lock, and
    /// each partition is the mutex `name:number`.
    pub fn partitions(&self, name: impl AsRef<str>, count: u32) -> Partitions {
        Partitions::new(self, name, count)
    }

    /// The `SET name value NX PX` lock of redis-py, node-redlock, redsync and rslock, on one server
    /// or a quorum. Its key is `name` itself, with no prefix, and it has nothing to do with
    /// [`Self::mutex`] of the same name.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
    /// // In Python: with redis.lock("stock:42", timeout=30): ...
    /// let guard = locks.plain_lock("stock:42").lock().await?;
    /// # Ok(()) }
    /// ```
    pub fn plain_lock(&self, name: impl AsRef<str>) -> Mutex {
        Mutex(Handle::new(self, name.as_ref(), Kind::Plain))
    }

    /// The mutex that Java's Redisson calls `getLock(name)`. Its key is `name` itself, with no
    /// prefix, and it has nothing to do with [`Self::mutex`] of the same name.
    pub fn redisson_lock(&self, name: impl AsRef<str>) -> Mutex {
        Mutex(Handle::new(self, name.as_ref(), Kind::Redisson))
    }

    /// A new identity for re-entry.
    pub fn owner(&self) -> Owner {
        Owner::new()
    }
}
