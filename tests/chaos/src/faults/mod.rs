//! The seeded schedule of faults.
//!
//! Faults on workers and faults on the deployment run side by side. Each of the latter is undone,
//! and the deployment has settled, before the next begins. They stay within what dlock promises
//! to withstand:
//!
//! | Topology | Besides faults on workers and links, paused servers and flushed scripts |
//! |---|---|
//! | single | restarts, of a server that syncs every write to disk |
//! | replicated | restarts of a replica; crash and forced failovers, with replication cut first |
//! | sentinel | restarts of a replica or a Sentinel; crash and forced failovers |
//! | cluster | restarts of a replica; crash, forced and graceful failovers; resharding |
//! | quorum | restarts with no data, of one server at a time and a lease apart |
//!
//! A long pause or outage also makes Sentinel and Cluster fail over by themselves. A primary with
//! replicas never comes back empty before it has been replaced, and a failover is only started once
//! clients have had time to notice the replicas that came back from the fault before.

mod failover;
mod links;
mod servers;

use std::ops::Range;
use std::thread;

use anyhow::Context;
use dlock_testkit::Topology;
use fastrand::Rng;
use strum::{Display, VariantArray};

use crate::clock::now;
use crate::crew::Crew;
use crate::stage::Stage;
use dlock_workload::clock::{Time, some_millis};
use dlock_workload::locks::WORKERS;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray, clap::ValueEnum,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    KillWorker,
    PauseWorker,
    CutLinks,
    RefuseLinks,
    BlackholeLinks,
    DelayLinks,
    DropWakeUps,
    /// Single requests and replies are lost, held up, repeated or delivered late.
    MangleRequests,
    FlushScripts,
    PauseServer,
    RestartServer,
    CrashFailover,
    /// The old primary stays up, and is not told at first.
    ForcedFailover,
    GracefulFailover,
    Reshard,
}

/// A fault, from when it struck until it was undone.
#[derive(Clone, Copy, Debug)]
pub struct Strike {
    pub fault: Fault,
    pub during: (Time, Time),
}

impl Fault {
    pub fn strikes_workers(self) -> bool {
        matches!(self, Self::KillWorker | Self::PauseWorker)
    }

    fn suits(self, topology: Topology) -> bool {
        match self {
            Self::CrashFailover | Self::ForcedFailover => {
                !matches!(topology, Topology::Single | Topology::Quorum)
            }
            Self::GracefulFailover | Self::Reshard => topology == Topology::Cluster,
            _ => true,
        }
    }
}

/// Injects those of `faults` that suit the stage until `end`, and leaves everything healthy.
pub fn inject(
    faults: &[Fault],
    stage: &Stage,
    crew: &mut Crew,
    end: Time,
    random: &mut Rng,
) -> anyhow::Result<Vec<Strike>> {
    let suitable = faults.iter().filter(|fault| fault.suits(stage.deployment.topology()));
    let (on_workers, on_stage) = suitable.partition(|fault| fault.strikes_workers());
    let (for_workers, for_stage) = (random.fork(), random.fork());
    thread::scope(|scope| {
        let stage_strikes = scope.spawn(|| {
            let mut injector = Injector { stage, random: Rng::new(), settled_at: now() };
            schedule(on_stage, 300..2000, end, for_stage, |fault, random| {
                injector.random = random;
                injector.strike(fault)
            })
        });
        let strikes = schedule(on_workers, 2000..7000, end, for_workers, |fault, random| {
            strike_worker(crew, fault, random)
        });
        Ok([strikes?, stage_strikes.join().expect("the injector does not panic")?].concat())
    })
}

/// Deals the faults like a deck of cards, so that a short run has as many kinds as it can. Each
/// gets random numbers of its own, so that timing cannot change the ones after it.
fn schedule(
    mut deck: Vec<Fault>,
    gap_millis: Range<u64>,
    end: Time,
    mut random: Rng,
    mut strike: impl FnMut(Fault, Rng) -> anyhow::Result<Time>,
) -> anyhow::Result<Vec<Strike>> {
    let mut strikes = Vec::new();
    while !deck.is_empty() {
        random.shuffle(&mut deck);
        for &fault in &deck {
            thread::sleep(some_millis(&mut random, gap_millis.clone()));
            if now() >= end {
                return Ok(strikes);
            }
            let start = strike(fault, random.fork()).with_context(|| format!("during {fault}"))?;
            strikes.push(Strike { fault, during: (start, now()) });
        }
    }
    thread::sleep(end - now());
    Ok(strikes)
}

/// Returns when it struck.
fn strike_worker(crew: &mut Crew, fault: Fault, mut random: Rng) -> anyhow::Result<Time> {
    let (seat, start) = (random.usize(..WORKERS), now());
    if fault == Fault::KillWorker {
        crew.replace(seat)?;
    } else {
        crew.worker(seat).pause()?;
        thread::sleep(some_millis(&mut random, 100..2000));
        crew.worker(seat).resume()?;
    }
    Ok(start)
}

/// Strikes the servers and the links to them.
struct Injector<'a> {
    stage: &'a Stage,
    random: Rng,
    /// When the deployment had last got over a fault that may have changed its replicas.
    settled_at: Time,
}

impl Injector<'_> {
    /// Returns when it struck.
    fn strike(&mut self, fault: Fault) -> anyhow::Result<Time> {
        self.wait_for_turn_of(fault);
        let start = now();
        match fault {
            Fault::KillWorker | Fault::PauseWorker => unreachable!("these have their own schedule"),
            Fault::CutLinks => self.cut_links(),
            Fault::RefuseLinks => self.refuse_links(),
            Fault::BlackholeLinks => self.blackhole_links(),
            Fault::DelayLinks => self.delay_links(),
            Fault::DropWakeUps => self.drop_wake_ups(),
            Fault::MangleRequests => self.mangle_requests(),
            Fault::FlushScripts => self.flush_scripts()?,
            Fault::PauseServer => self.pause_server()?,
            Fault::RestartServer => self.restart_server()?,
            Fault::CrashFailover | Fault::ForcedFailover | Fault::GracefulFailover => {
                self.fail_over(fault)?;
            }
            Fault::Reshard => self.reshard()?,
        }
        self.settle()?;
        if !matches!(fault, Fault::DropWakeUps | Fault::MangleRequests | Fault::FlushScripts) {
            self.settled_at = now();
        }
        Ok(start)
    }

    fn linger(&mut self, millis: Range<u64>) {
        thread::sleep(some_millis(&mut self.random, millis));
    }
}
