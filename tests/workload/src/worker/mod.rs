//! The tasks of one client.

mod counter;
mod jobs;
mod span;
mod task;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use dlock::Client;
use futures::future::BoxFuture;

pub use self::jobs::tasks_for;
use self::task::Task;
use crate::clock::Time;
use crate::history::Record;
use crate::locks::Lock;

/// The world around a worker: real in chaos, and virtual in the simulation.
pub trait Environment: Send + Sync + 'static {
    /// The time on the one clock of all workers.
    fn now(&self) -> Time;

    /// How long a duration on the client's own clock lasts on that one.
    fn true_length(&self, duration: Duration) -> Duration {
        duration
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    fn record(&self, record: Record);

    /// Shows a ticket to all workers, in place of the one before.
    fn post_ticket(&self, ticket: String);

    fn posted_ticket(&self) -> Option<String>;

    /// A counter outside the lock's servers, which refuses a token below the highest that it has
    /// seen. Otherwise it stores `new`, if that is given, and returns its value.
    fn pass_token_fence(&self, token: u64, new: Option<u64>) -> Option<u64>;
}

/// What the tasks of one client share.
pub struct Worker {
    client: Client,
    environment: Box<dyn Environment>,
    /// Multiplies rests and brief holds, so that a run can cover minutes with few requests.
    slowness: u32,
    last_span: AtomicU32,
    is_finishing: AtomicBool,
}

impl Worker {
    pub fn new(client: Client, environment: impl Environment, slowness: u32) -> Arc<Self> {
        let (last_span, is_finishing) = Default::default();
        Arc::new(Self {
            client,
            environment: Box::new(environment),
            slowness,
            last_span,
            is_finishing,
        })
    }

    /// Takes `lock` over and over, until it has been served once after [`Self::finish`].
    pub fn task(
        self: &Arc<Self>,
        lock: Lock,
        random: fastrand::Rng,
    ) -> impl Future<Output = ()> + use<> {
        Task::new(self.clone(), lock, random).run()
    }

    /// The faults have stopped, so each task is now owed its lock. `locks` are those of the tasks.
    pub fn finish(&self, locks: &[Lock]) {
        locks.iter().for_each(|&lock| self.record(Record::Waiting(lock)));
        self.is_finishing.store(true, SeqCst);
    }

    fn now(&self) -> Time {
        self.environment.now()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.environment.sleep(duration)
    }

    fn record(&self, record: Record) {
        self.environment.record(record);
    }
}
