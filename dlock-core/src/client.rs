//! The client, from which every lock is had.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::clock::Instant;
use crate::driver::{Driver, Servers};
use crate::error::{Cause, Reason};
use crate::flights::Flights;
use crate::inspect::{Extent, Snapshot};
use crate::locks::Reading;
use crate::protocol::keys::{Deployment, Keyspace};
use crate::target::Discovery;
use crate::{Error, Result};

const TIME_TO_FINISH: Duration = Duration::from_secs(30);

/// A connection to a deployment. Cheap to clone; one is enough for a whole process.
///
/// It closes when it, its clones, and all locks and guards made from it have been dropped.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let guard = locks.mutex("stock:42").lock().await?;
/// guard.release().await?;
/// locks.shutdown().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    driver: Arc<Driver>,
    latch_watches: LatchWatches,
    snapshots: Snapshots,
    /// Work that is to be finished anyway has a clone.
    unfinished: Arc<()>,
}

/// By the latch's key, and the id of the call that set it.
type LatchWatches = Flights<(Box<str>, Option<Vec<u8>>), Result<Reading>>;
/// By the lock's key.
type Snapshots = Flights<(Box<str>, Extent), Result<Snapshot>>;

impl Drop for Shared {
    fn drop(&mut self) {
        self.driver.close();
    }
}

/// The client itself.
impl Client {
    pub(crate) fn new(driver: Arc<Driver>) -> Self {
        Self(Arc::new(Shared {
            driver,
            latch_watches: Flights::default(),
            snapshots: Flights::default(),
            unfinished: Arc::default(),
        }))
    }

    /// First gives the work of a [`once`](Self::once) that has begun up to 30 s, or a lease if that is
    /// less, to finish and be recorded.
    ///
    /// Then marks every guard as lost, fails every wait with [`Error::ShutDown`], and then releases
    /// the locks. It waits for that for the response timeout at most, and for twice as long if an
    /// acquire has gone unanswered and could still arrive, but never for more than 10 s.
    ///
    /// # Cancel safety
    ///
    /// Once the work of any `once` has finished, the releases go on in the background.
    pub async fn shutdown(&self) {
        let (driver, asked) = (self.driver(), self.now());
        while Arc::strong_count(&self.0.unfinished) > 1
            && !driver.is_inherited()
            && self.now() - asked < self.lease().min(TIME_TO_FINISH)
        {
            driver.sleep(Duration::from_millis(5)).await;
        }
        let started = self.now();
        driver.close();
        while driver.is_still_releasing(self.now() - started) {
            driver.sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits until a client that was [started](crate::Connector::start) has found its servers, and
    /// fails if they are out of reach or unsafe.
    #[doc(hidden)]
    pub async fn connected(self) -> Result<Self> {
        self.driver().await_servers().await.map(|()| self.clone())
    }

    /// The lease that this client's holds have unless they ask for a fixed one.
    pub fn lease(&self) -> Duration {
        self.driver().settings.lease
    }

    /// Whether this client is on a quorum, which offers only the mutex and the multi-lock.
    pub fn is_quorum(&self) -> bool {
        self.keyspace().deployment == Deployment::Quorum
    }

    pub(crate) fn refuse_on_quorum(&self, what: &str) -> Result<()> {
        if self.is_quorum() {
            let offered = "a quorum offers the mutex and the multi-lock only";
            return Err(Error::BadInput(Cause::new(
                Reason::NotOnQuorum,
                format!("{offered}: a majority cannot make {what} safe"),
            )));
        }
        Ok(())
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.driver
    }

    pub(crate) fn now(&self) -> Instant {
        self.driver().now()
    }

    pub(crate) fn keyspace(&self) -> &Keyspace {
        self.driver().keyspace()
    }

    pub(crate) fn latch_watches(&self) -> &LatchWatches {
        &self.0.latch_watches
    }

    pub(crate) fn snapshots(&self) -> &Snapshots {
        &self.0.snapshots
    }

    /// Runs `work` in the caller's task, and to its end in the background if the caller is dropped.
    pub(crate) async fn finish_anyway<T: 'static>(&self, work: BoxFuture<'static, T>) -> T {
        struct Unfinished<'a, T: 'static>(&'a Client, Option<BoxFuture<'static, T>>);
        impl<T> Drop for Unfinished<'_, T> {
            fn drop(&mut self) {
                if let Some(work) = self.1.take().filter(|_| !self.0.driver().is_inherited()) {
                    self.0.driver().spawn_for_caller(work.map(drop));
                }
            }
        }
        let counted = self.0.unfinished.clone();
        let mut unfinished = Unfinished(self, Some(work.inspect(|_| drop(counted)).boxed()));
        poll_fn(|context| {
            // Taken out meanwhile, so that work which panics is not polled again.
            let Some(mut work) = unfinished.1.take() else { return Poll::Pending };
            let polled = work.poll_unpin(context);
            unfinished.1 = polled.is_pending().then_some(work);
            polled
        })
        .await
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Names the deployment, with no password, alike for all clients that spell its URL alike.
    pub(crate) fn deployment(&self) -> String {
        match &self.driver().servers {
            Servers::One(target) => {
                let (address, database) = (&target.endpoint.address, target.endpoint.database);
                match &target.discovery {
                    Discovery::Sentinel { service, .. } => {
                        format!("{service}@{address}/{database}")
                    }
                    _ => format!("{address}/{database}"),
                }
            }
            Servers::Quorum(members) => {
                let mut addresses: Vec<_> =
                    members.iter().map(|it| it.address.to_string()).collect();
                addresses.sort();
                addresses.join(" ")
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.deployment()).finish()
    }
}
