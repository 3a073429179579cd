//! Tasks that lock, work and release until the time is up.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
// Unlike tokio's, this timer does not round up to a millisecond, and nor do those of Go and Java.
use async_std::task::sleep;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::try_join_all;

use super::store::Store;
use super::{Locks, or_exit};
use crate::executor::Executor;
use crate::protocol::{Cycle, Naming, Release, Section, Stamps, Target};

pub struct Run {
    request: Cycle,
    executor: Executor,
    start: Instant,
    duration: Duration,
    tasks: Vec<Mutex<Stamps>>,
}

pub async fn start<L: Locks>(
    clients: &[L],
    store: SocketAddr,
    request: Cycle,
    executor: Executor,
) -> Result<Arc<Run>> {
    let stores = try_join_all(clients.iter().map(|_| Store::connect(store))).await?;
    // The clock starts once every task exists: making many threads takes a while.
    let (begin, begun) = oneshot::channel::<Arc<Run>>();
    let begun = begun.shared();
    let tasks = clients.len() * request.tasks;
    for (task, (client, store)) in (0..tasks).zip(clients.iter().zip(&stores).cycle()) {
        let (begun, client, store) = (begun.clone(), client.clone(), store.clone());
        let turns = async move { begun.await?.take_turns(task, client, store).await };
        executor.spawn(turns.map(or_exit)).forget();
    }
    let run = Arc::new(Run {
        executor,
        start: Instant::now(),
        duration: Duration::from_millis(request.duration_ms),
        tasks: (0..tasks).map(|_| Mutex::default()).collect(),
        request,
    });
    let _ = begin.send(run.clone());
    Ok(run)
}

impl Run {
    /// Waits for the end of the run, and for the sections that are then under way.
    pub async fn timeline(&self) -> Vec<Stamps> {
        sleep(self.duration.saturating_sub(self.start.elapsed())).await;
        let mut timeline = Vec::new();
        for task in 0..self.tasks.len() {
            while self.stamps(task).len() % 3 == 2 {
                sleep(Duration::from_millis(1)).await;
            }
            timeline.push(std::mem::take(&mut *self.stamps(task)));
        }
        timeline
    }

    async fn take_turns<L: Locks>(&self, task: usize, client: L, mut store: Store) -> Result<()> {
        let request = &self.request;
        let base = match request.naming {
            Naming::Shared => request.target.clone(),
            Naming::PerTask | Naming::PerCycle => request.target.child(task),
        };
        for turn in (0..).take_while(|_| self.mark_before(task, self.duration)) {
            let fresh = (request.naming == Naming::PerCycle).then(|| base.child(turn));
            let target = fresh.as_ref().unwrap_or(&base);
            if request.section == Section::Sale {
                self.sell(task, &client, target).await?;
                continue;
            }
            let guard = client.acquire(target, request.writes(task, turn)).await?;
            if self.mark_before(task, self.duration) {
                self.work(&mut store).await?;
                self.mark_before(task, Duration::MAX);
            }
            match request.release {
                Release::Dropped => drop(guard),
                Release::Awaited => client.release(guard).await?,
            }
        }
        Ok(())
    }

    async fn sell<L: Locks>(&self, task: usize, client: &L, target: &Target) -> Result<()> {
        let (guard, left) = client.acquire_reading(target, &self.request.stock_key).await?;
        if self.mark_before(task, self.duration) {
            // The commit releases, so the hold ends before it. The run waits for this stamp.
            let ended = self.start.elapsed();
            client.commit(guard, &self.request.stock_key, left - 1).await?;
            self.stamps(task).push(ended.as_nanos() as u64);
        }
        Ok(())
    }

    async fn work(&self, store: &mut Store) -> Result<()> {
        match self.request.section {
            Section::Empty | Section::Sale => {}
            Section::Yield => self.executor.yield_now().await,
            Section::Stock => store.sell_one(&self.request.stock_key).await?,
        }
        if self.request.pause_us > 0 {
            sleep(Duration::from_micros(self.request.pause_us)).await;
        }
        Ok(())
    }

    /// Records the time, unless it is past `limit`.
    fn mark_before(&self, task: usize, limit: Duration) -> bool {
        let mut stamps = self.stamps(task);
        let now = self.start.elapsed();
        if now < limit {
            stamps.push(now.as_nanos() as u64);
        }
        now < limit
    }

    fn stamps(&self, task: usize) -> MutexGuard<'_, Stamps> {
        self.tasks[task].lock().expect("nothing panics while it has the stamps")
    }
}
