//! Timers and spawning on async-std, for dlock. It serves smol applications too, since the two
//! share their reactor.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_executor::Executor;
use dlock_core::Runtime;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;

/// async-std's global executor.
#[derive(Clone, Copy, Debug, Default)]
pub struct AsyncStd;

/// An executor on a thread of its own, which ends when this is dropped.
struct Dedicated {
    executor: Arc<Executor<'static>>,
    _stop: oneshot::Sender<()>,
}

impl Runtime for AsyncStd {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        async_std::task::spawn(task);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        async_io::Timer::after(duration).map(drop).boxed()
    }

    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>> {
        let (executor, (stop, stopped)) = (Arc::new(Executor::new()), oneshot::channel());
        let running = Arc::clone(&executor);
        // Plain parking, so that this thread never takes the reactor from the application's own.
        let run = move || futures::executor::block_on(running.run(stopped));
        std::thread::Builder::new().name("dlock".into()).spawn(run)?;
        Ok(Arc::new(Dedicated { executor, _stop: stop }))
    }
}

impl Runtime for Dedicated {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.executor.spawn(task).detach();
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        AsyncStd.sleep(duration)
    }

    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>> {
        AsyncStd.dedicated()
    }
}
