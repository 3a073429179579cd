//! The worker processes of one topology.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dlock_testkit::Worker;
use tempfile::TempDir;

use crate::recorder::read_log;
use crate::stage::Stage;
use crate::trial::Plan;
use crate::worker::{ORDERS_VARIABLE, Orders};
use dlock_workload::history::Log;
use dlock_workload::locks::WORKERS;

/// How long workers get to connect, or to be served, with no fault on. A pause may take 20 s of it.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Crew<'a> {
    // First, so that they stop before their directory goes.
    workers: Vec<Worker>,
    /// The seats whose worker has not been heard from yet.
    connecting: BTreeSet<usize>,
    stage: &'a Stage,
    plan: &'a Plan,
    random: fastrand::Rng,
    /// The seat and the history of every process so far.
    histories: Vec<(usize, PathBuf)>,
    directory: TempDir,
}

impl<'a> Crew<'a> {
    pub fn start(stage: &'a Stage, plan: &'a Plan, random: fastrand::Rng) -> anyhow::Result<Self> {
        let (workers, connecting, histories) = Default::default();
        let directory = TempDir::with_prefix("dlock-chaos-")?;
        let mut crew = Self { workers, connecting, stage, plan, random, histories, directory };
        crew.workers = (0..WORKERS).map(|seat| crew.spawn(seat)).collect::<Result<_, _>>()?;
        Ok(crew)
    }

    pub fn worker(&self, seat: usize) -> &Worker {
        &self.workers[seat]
    }

    /// Kills a worker, and starts another in its seat.
    pub fn replace(&mut self, seat: usize) -> anyhow::Result<()> {
        self.check_alive(seat)?;
        self.workers[seat].kill()?;
        self.workers[seat] = self.spawn(seat)?;
        Ok(())
    }

    pub fn wait_until_connected(&mut self) -> anyhow::Result<()> {
        for seat in std::mem::take(&mut self.connecting) {
            let heard = self.workers[seat].read_line(PATIENCE);
            heard.with_context(|| format!("worker {seat} did not connect"))?;
        }
        Ok(())
    }

    /// Has every task take its lock once more and stop. One that never does shows in the history.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        self.wait_until_connected()?;
        self.workers.iter().try_for_each(|worker| worker.write_line("finish"))?;
        let deadline = Instant::now() + PATIENCE;
        for (seat, worker) in self.workers.iter().enumerate() {
            let _ = worker.read_line(deadline.saturating_duration_since(Instant::now()));
            self.check_alive(seat)?;
        }
        Ok(())
    }

    pub fn into_logs(mut self) -> anyhow::Result<Vec<Log>> {
        self.workers.clear();
        self.histories.iter().map(|(seat, path)| read_log(*seat, path)).collect()
    }

    fn check_alive(&self, seat: usize) -> anyhow::Result<()> {
        let exit = self.workers[seat].wait(Duration::ZERO);
        ensure!(exit.is_err(), "worker {seat} ended by itself, with {}", exit?);
        Ok(())
    }

    fn spawn(&mut self, seat: usize) -> anyhow::Result<Worker> {
        let history = self.directory.path().join(format!("history-{}", self.histories.len()));
        File::create(&history)?;
        self.connecting.insert(seat);
        self.histories.push((seat, history.clone()));
        let orders = Orders {
            seat,
            seed: self.random.u64(..),
            urls: self.stage.urls_for(seat),
            store_url: self.stage.store_url(),
            lease: self.plan.lease,
            evicts: self.plan.evicts,
            replicas: self.plan.replicas,
            history,
            ticket: self.directory.path().join("ticket"),
        };
        let mut command = self.stage.command_for(seat)?;
        command.env(ORDERS_VARIABLE, serde_json::to_string(&orders)?);
        Ok(Worker::spawn(command.env("ASYNC_STD_THREAD_COUNT", "1"))?)
    }
}
