//! One run of one contender: carried out, checked and turned into figures.

use std::cell::Cell;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Setting;
use super::contender::Contender;
use super::options::Options;
use super::workers::Workers;
use super::workload::{Load, Workload};
use crate::process::Worker;
use crate::protocol::{Connect, Cycle, Hold, Primitive, Request, Section, Stamps, Target};
use crate::servers::{Servers, Usage};
use crate::timeline::{Summary, Timeline};

/// Not measured: connections open, scripts load and queues form.
pub const LEAD_IN: Duration = Duration::from_millis(200);
const LEASES_HELD: u32 = 3;
/// The crowd of the scaling workload is dealt among this many clients.
const CROWD_CLIENTS: usize = 10;
/// Long enough for a crowd of threads to arrive before the measuring starts.
const CROWD_LEAD_IN_EACH: Duration = Duration::from_micros(400);

#[derive(Debug, Clone)]
pub struct Sample {
    pub summary: Summary,
    /// For one cycle, on all servers together.
    pub server: Usage,
    pub resident_bytes: u64,
}

pub struct HoldSample {
    pub lost: usize,
    pub bytes_per_lock: f64,
    pub calls_per_round: f64,
    /// The share of one core.
    pub server_cpu: f64,
}

pub struct Bench<'a> {
    pub options: &'a Options,
    pub workers: &'a Workers,
    pub setting: Setting,
    pub servers: Servers,
    pub names_used: Cell<usize>,
}

impl Bench<'_> {
    pub fn cycles(
        &self,
        workload: Workload,
        contender: Contender,
        duration: Duration,
    ) -> Result<Sample> {
        let Load { clients, cycle } =
            workload.load(contender, self.unused_name(), &self.options.sizes);
        self.workers.with_warm(contender.host(), self.setting.threads, |worker| {
            worker.connect(self.connection(contender, clients))?;
            self.sample(worker, cycle, LEAD_IN, duration)
        })
    }

    pub fn hold(&self, contender: Contender) -> Result<HoldSample> {
        // A new process, whose heap has no room to spare from earlier runs.
        let worker = self.workers.fresh(contender.host(), self.setting.threads)?;
        let sample = self.hold_in(&worker, contender);
        worker.kill()?;
        self.servers.flush()?;
        sample
    }

    /// The time in scripts for one operation, among `crowd` holders or waiters.
    pub fn scaling(
        &self,
        contender: Contender,
        primitive: Primitive,
        crowd: usize,
    ) -> Result<Sample> {
        let crowd_stays =
            matches!(primitive, Primitive::ReadWrite | Primitive::Semaphore | Primitive::Latch);
        let tasks = if crowd_stays { 1 } else { crowd.div_ceil(CROWD_CLIENTS) };
        let permits = (crowd + CROWD_CLIENTS).try_into()?;
        let target = Target { primitive, name: self.unused_name(), permits };

        let worker = self.workers.fresh(contender.host(), self.setting.threads)?;
        worker.connect(self.connection(contender, CROWD_CLIENTS))?;
        if crowd_stays {
            worker.ask::<()>(&Request::Crowd { target: target.clone(), size: crowd })?;
        }
        let lead_in = LEAD_IN + CROWD_LEAD_IN_EACH * crowd.try_into()?;
        let sample =
            self.sample(&worker, Cycle::new(target, tasks), lead_in, self.options.duration);
        drop(worker);
        self.servers.flush()?;
        sample
    }

    fn sample(
        &self,
        worker: &Worker,
        mut cycle: Cycle,
        lead_in: Duration,
        duration: Duration,
    ) -> Result<Sample> {
        cycle.duration_ms = (lead_in + duration).as_millis().try_into()?;
        self.servers.restock()?;
        worker.ask::<()>(&Request::Cycle(cycle.clone()))?;
        thread::sleep(lead_in);
        let resident_bytes = worker.resident_bytes();
        // A little short, so that a late wake-up does not take in the quiet after the run.
        let usage = self.servers.usage_per_second(duration.mul_f64(0.9))?;
        let timeline = Timeline::new(&worker.receive::<Vec<Stamps>>()?);

        let intrusions = timeline.intrusions(&cycle);
        ensure!(intrusions == 0, "exclusion was broken {intrusions} times");
        if matches!(cycle.section, Section::Stock | Section::Sale) {
            self.servers.check_sold(timeline.sections())?;
        }
        let summary = timeline.summarize(lead_in..lead_in + duration);
        ensure!(summary.cycles_per_second > 0.0, "no task got the lock");
        Ok(Sample { server: usage / summary.cycles_per_second, summary, resident_bytes })
    }

    fn hold_in(&self, worker: &Worker, contender: Contender) -> Result<HoldSample> {
        let sizes = &self.options.sizes;
        let (locks, name) = (sizes.locks.get(), self.unused_name());
        let lease_ms = Some(sizes.lease.as_millis().try_into()?);
        worker.connect(Connect { lease_ms, ..self.connection(contender, 1) })?;
        let (_, tasks) = Workload::Hold.size(sizes);
        let target = Target::new(Primitive::Mutex, &name);
        let bytes: u64 = worker.ask(&Request::Hold(Hold { target, locks, tasks }))?;

        let usage = self.servers.usage_per_second(sizes.lease * LEASES_HELD)?;
        let known_lost: usize = worker.ask(&Request::CountLost)?;
        let gone = locks.saturating_sub(self.servers.count_keys_containing(&name)?);
        let round = sizes.lease / contender.renewals_per_lease().unwrap_or(1);
        Ok(HoldSample {
            lost: known_lost.max(gone),
            bytes_per_lock: bytes as f64 / locks as f64,
            calls_per_round: usage.script_calls * round.as_secs_f64(),
            server_cpu: usage.cpu_seconds,
        })
    }

    fn connection(&self, contender: Contender, clients: usize) -> Connect {
        let defaults = self.servers.connection(contender.library(), clients);
        let retry_ms = contender.is_eager().then_some(self.options.eager_retry_ms.get());
        Connect { retry_ms, ..defaults }
    }

    /// So that no run meets a hold or a waiter that the end of another left behind.
    fn unused_name(&self) -> String {
        let number = self.names_used.replace(self.names_used.get() + 1);
        format!("{:-<length$}", format!("run{number}-"), length = self.options.sizes.name_length)
    }
}
