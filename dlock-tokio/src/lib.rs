//! Timers and spawning on tokio, for dlock.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dlock_core::Runtime;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use tokio::runtime::{Builder, Handle, RuntimeFlavor};

/// A tokio runtime, which must have its I/O and its timers enabled.
#[derive(Debug)]
pub struct Tokio {
    handle: Handle,
    /// Dropping it stops a runtime that we started.
    stop: Option<oneshot::Sender<()>>,
}

impl Tokio {
    /// The runtime that the caller is inside, if any.
    pub fn current() -> Option<Self> {
        Handle::try_current().ok().map(|handle| Self { handle, stop: None })
    }

    /// A new runtime on a thread of its own, which ends when this is dropped.
    pub fn on_new_thread() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::Builder::new()
            .name("dlock".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self { handle, stop: Some(stop) })
    }
}

impl Runtime for Tokio {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.handle.spawn(task);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let _inside = self.handle.enter();
        Box::pin(tokio::time::sleep(duration))
    }

    fn may_stand_still(&self) -> bool {
        self.stop.is_none() && self.handle.runtime_flavor() == RuntimeFlavor::CurrentThread
    }

    fn is_current(&self) -> bool {
        Handle::try_current().is_ok_and(|current| current.id() == self.handle.id())
    }

    fn spawn_for_caller(&self, task: BoxFuture<'static, ()>) {
        Handle::try_current().as_ref().unwrap_or(&self.handle).spawn(task);
    }

    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>> {
        Ok(Arc::new(Self::on_new_thread()?))
    }
}
