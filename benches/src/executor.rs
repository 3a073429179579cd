//! The ways to run tasks that are compared.

use std::thread;

use futures::FutureExt;
use futures::future::RemoteHandle;

/// Small, so that ten thousand threads fit.
const THREAD_STACK_BYTES: usize = 512 * 1024;

/// What runs the tasks.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Executor {
    /// tokio: the current-thread runtime for one thread, else the multi-thread one.
    Tokio,
    /// async-std, which takes its number of threads from `ASYNC_STD_THREAD_COUNT`.
    AsyncStd,
    /// A thread for each task.
    Threads,
}

impl Executor {
    /// Runs `main` to its end, in a context where [`Executor::spawn`] works.
    pub fn block_on<T>(self, threads: usize, main: impl Future<Output = T>) -> T {
        match self {
            Self::Tokio => {
                let mut builder = match threads {
                    1 => tokio::runtime::Builder::new_current_thread(),
                    _ => tokio::runtime::Builder::new_multi_thread(),
                };
                let runtime = builder.worker_threads(threads).enable_all().build();
                runtime.expect("a tokio runtime starts").block_on(main)
            }
            Self::AsyncStd | Self::Threads => async_std::task::block_on(main),
        }
    }

    /// Starts a task, which ends early if its handle is dropped.
    pub fn spawn<T: Send + 'static>(
        self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (task, handle) = task.remote_handle();
        match self {
            Self::Tokio => drop(tokio::spawn(task)),
            Self::AsyncStd => drop(async_std::task::spawn(task)),
            Self::Threads => {
                let thread = thread::Builder::new().stack_size(THREAD_STACK_BYTES);
                thread.spawn(|| async_std::task::block_on(task)).expect("a thread starts");
            }
        }
        handle
    }

    /// The dlock adapter that goes with it.
    pub fn runtime(self) -> dlock::Runtime {
        match self {
            Self::Tokio => dlock::Runtime::Tokio,
            Self::AsyncStd | Self::Threads => dlock::Runtime::AsyncStd,
        }
    }

    /// Lets other tasks run, as threads do anyway.
    pub async fn yield_now(self) {
        match self {
            Self::Tokio => tokio::task::yield_now().await,
            Self::AsyncStd => async_std::task::yield_now().await,
            Self::Threads => {}
        }
    }
}
