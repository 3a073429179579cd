//! What the core needs from an async runtime.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};

use crate::clock::Instant;

/// Time, randomness and spawning. All must work when called from any thread.
pub trait Runtime: Send + Sync + 'static {
    /// Runs a task in the background. A runtime that has stopped drops it.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// A future that is ready after `duration`.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Starts a runtime of the same kind on a new thread, which ends when its last handle is dropped.
    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>>;

    /// Whether its tasks run only while some caller blocks on it, as on tokio's `current_thread`.
    fn may_stand_still(&self) -> bool {
        false
    }

    /// Whether the calling thread is inside it. Is only asked of one that may stand still.
    fn is_current(&self) -> bool {
        true
    }

    /// Runs the user's own future, which may need the runtime that the caller is inside.
    fn spawn_for_caller(&self, task: BoxFuture<'static, ()>) {
        self.spawn(task);
    }

    /// The time since any fixed start, by which leases are counted. It must never go back, and
    /// must go on while the process is paused or the machine is suspended.
    fn now(&self) -> Duration {
        crate::clock::since_boot()
    }

    /// Random bits, for ids and for jitter. Two clients must not draw the same.
    fn random(&self) -> u64 {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        high ^ low
    }
}

/// Which thread and connections carry a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// The application's runtime: the fastest, but it may be blocked or gone.
    Foreground,
    /// The watchdog's own thread: everything that a timer starts.
    Watchdog,
}

/// The runtime of each lane.
pub(crate) struct Lanes([Arc<dyn Runtime>; 2]);

impl Lanes {
    pub(crate) fn start(foreground: Arc<dyn Runtime>) -> io::Result<Self> {
        let watchdog = foreground.dedicated()?;
        Ok(Self([foreground, watchdog]))
    }

    pub(crate) fn runtime(&self, lane: Lane) -> &Arc<dyn Runtime> {
        &self.0[lane as usize]
    }

    /// The watchdog stands in for a foreground that the caller cannot count on.
    pub(crate) fn usable(&self, lane: Lane) -> Lane {
        if self.0[0].may_stand_still() && !self.0[0].is_current() { Lane::Watchdog } else { lane }
    }

    /// A subscription outlasts the caller that began it, and serves callers anywhere.
    pub(crate) fn for_listening(&self) -> Lane {
        if self.0[0].may_stand_still() { Lane::Watchdog } else { Lane::Foreground }
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::now(&*self.0[0])
    }

    pub(crate) fn random(&self) -> u64 {
        self.0[0].random()
    }
}

/// The output of `work`, or `None` if `limit` is ready first.
pub(crate) async fn until<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
