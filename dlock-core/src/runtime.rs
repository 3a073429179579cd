//! What the core needs from an async runtime.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};

/// Timers and spawning. Both must work when called from any thread.
pub trait Runtime: Send + Sync + 'static {
    /// Runs a task in the background. A runtime that has stopped drops it.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// A future that is ready after `duration`.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Starts a runtime of the same kind on a new thread, which ends when its last handle is dropped.
    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>>;
}

/// The output of `work`, or `None` if `limit` is ready first.
pub(crate) async fn until<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(limit)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
