//! One backend on one runtime.

use std::fmt;

use anyhow::Result;
use dlock::{Backend, Runtime};
use futures::FutureExt;
use futures::future::RemoteHandle;

/// async-std has one executor for the whole process, which all tests on it have to share.
pub const ASYNC_STD_THREADS: usize = 24;

#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub backend: Backend,
    pub runtime: Runtime,
    /// The server is inside the process, and `backend` has no part.
    pub is_in_memory: bool,
}

impl Cell {
    pub fn all() -> impl Iterator<Item = Self> {
        let on_each = |(backend, is_in_memory)| {
            Runtime::ALL.iter().map(move |&runtime| Self { backend, runtime, is_in_memory })
        };
        let clients = Backend::ALL.iter().map(|&backend| (backend, false));
        clients.chain([(Backend::ALL[0], true)]).flat_map(on_each)
    }

    /// The cell for tests that run in only one.
    pub fn is_first(self) -> bool {
        (self.backend, self.runtime) == (Backend::RedisRs, Runtime::Tokio) && !self.is_in_memory
    }

    /// Runs `main` as an application would. Tasks have other threads, so `main` may block.
    pub fn block_on<T>(self, main: impl Future<Output = Result<T>>) -> Result<T> {
        if self.runtime == Runtime::Tokio {
            let mut runtime = tokio::runtime::Builder::new_multi_thread();
            return runtime.worker_threads(2).enable_all().build()?.block_on(main);
        }
        async_std::task::block_on(async {
            assert!(tokio::runtime::Handle::try_current().is_err(), "async-std is inside tokio");
            main.await
        })
    }

    pub fn spawn<T: Send + 'static>(
        self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (task, handle) = task.remote_handle();
        match self.runtime {
            Runtime::Tokio => drop(tokio::spawn(task)),
            _ => drop(async_std::task::spawn(task)),
        }
        handle
    }
}

pub(super) fn widen_async_std() {
    let threads = async_global_executor::GlobalExecutorConfig::default();
    let threads = threads.with_min_threads(ASYNC_STD_THREADS).with_max_threads(ASYNC_STD_THREADS);
    async_global_executor::init_with_config(threads);
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let backend = if self.is_in_memory { "memory" } else { self.backend.name() };
        write!(f, "{backend}::{}", self.runtime)
    }
}
