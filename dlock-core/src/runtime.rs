//! What the core needs from an async runtime.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};

/// Time, randomness and spawning. All must work when called from any thread.
pub trait Runtime: Send + Sync + 'static {
    /// Runs a task in the background. A runtime that has stopped drops it.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// A future that is ready after `duration`.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Starts a runtime of the same kind on a new thread, which ends when its last handle is dropped.
    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>>;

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

/// The output of `work`, or `None` if `limit` is ready first.
pub(crate) async fn until<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
