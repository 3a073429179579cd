//! Runs all clients' tasks on one thread, in an order that the seed picks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_task::{Runnable, Task};
use dlock::extend::Runtime;
use dlock_workload::clock::Time;
use fastrand::Rng;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::world::{Host, World};

/// More polls than this with no time passing are a loop that would never end.
const MOST_POLLS_AT_ONCE: usize = 200_000;

/// One thread of one run of a client's process.
#[derive(Clone, Copy)]
pub struct Thread {
    pub host: Host,
    pub run: u64,
    pub is_watchdog: bool,
}

pub struct Executor {
    pub world: Mutex<World>,
    /// The world's time, which is read far too often to take its lock for.
    now: AtomicU64,
    ready: Arc<Mutex<Vec<(Thread, Runnable)>>>,
    /// Dropping a handle drops its task.
    tasks: Mutex<Vec<(Thread, Task<()>)>>,
    random: Mutex<Rng>,
}

/// A client's tasks have kept each other busy with no time passing.
pub struct Livelock;

impl Executor {
    pub fn new(world: World, random: Rng) -> Arc<Self> {
        let (now, ready, tasks) = Default::default();
        Arc::new(Self { world: world.into(), now, ready, tasks, random: random.into() })
    }

    pub fn now(&self) -> Time {
        Time(self.now.load(Relaxed))
    }

    pub fn fork_random(&self) -> Rng {
        self.random.lock().fork()
    }

    pub fn spawn(&self, thread: Thread, task: BoxFuture<'static, ()>) {
        let ready = self.ready.clone();
        let (runnable, task) = async_task::spawn(task, move |it| ready.lock().push((thread, it)));
        let mut tasks = self.tasks.lock();
        if tasks.len() == tasks.capacity() {
            tasks.retain(|(_, task)| !task.is_finished());
        }
        tasks.push((thread, task));
        runnable.schedule();
    }

    pub fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        let (sender, receiver) = oneshot::channel();
        // A timer never fires early, and the world counts in microseconds.
        let duration = duration.min(Duration::from_secs(1 << 30)) + Duration::from_micros(1);
        self.world.lock().after(duration, |_| _ = sender.send(()));
        receiver.map(drop).boxed()
    }

    /// Runs every task that can run, and then lets the world take one step.
    pub fn step(&self) -> Result<(), Livelock> {
        let mut polls = 0;
        while let Some(runnable) = self.next_runnable() {
            runnable.run();
            polls += 1;
            if polls > MOST_POLLS_AT_ONCE {
                return Err(Livelock);
            }
        }
        let mut world = self.world.lock();
        world.step();
        self.now.store(world.now.0, Relaxed);
        Ok(())
    }

    fn next_runnable(&self) -> Option<Runnable> {
        let (world, mut ready) = (self.world.lock(), self.ready.lock());
        let length = ready.len();
        let first = self.random.lock().usize(..length.max(1));
        let at = (first..length).chain(0..first).find(|&at| world.can_run(ready[at].0))?;
        Some(ready.swap_remove(at).1)
    }

    /// Drops the tasks of the threads that `has_ended` picks, and any that they spawn as they go.
    pub fn drop_tasks(&self, has_ended: impl Fn(Thread) -> bool) {
        loop {
            let tasks: Vec<_> = self.tasks.lock().extract_if(.., |it| has_ended(it.0)).collect();
            let had_tasks = !tasks.is_empty();
            drop(tasks);
            let ready: Vec<_> = self.ready.lock().extract_if(.., |it| has_ended(it.0)).collect();
            if ready.is_empty() && !had_tasks {
                return;
            }
        }
    }
}

/// A thread as dlock sees it.
#[derive(Clone)]
pub struct SimulatedRuntime {
    pub executor: Arc<Executor>,
    pub thread: Thread,
    /// How fast its clock runs, where true time is 1.
    pub clock_rate: f64,
}

impl Runtime for SimulatedRuntime {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.executor.spawn(self.thread, task);
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.executor.sleep(duration.min(Duration::from_secs(1 << 30)).div_f64(self.clock_rate))
    }

    fn dedicated(&self) -> io::Result<Arc<dyn Runtime>> {
        Ok(Arc::new(Self { thread: Thread { is_watchdog: true, ..self.thread }, ..self.clone() }))
    }

    fn now(&self) -> Duration {
        let since_start = self.executor.now().0 as f64 * 1000.0 * self.clock_rate;
        Duration::from_secs(1000 * (1 + self.thread.host as u64))
            + Duration::from_nanos(since_start as u64)
    }

    fn random(&self) -> u64 {
        self.executor.random.lock().u64(..)
    }
}
