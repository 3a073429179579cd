//! The speed targets, and whether the default cell met them.

use std::fmt;

use clap::ValueEnum;

use super::units;
use crate::bench::Setting;
use crate::bench::contender::{Contender, Host, Role};
use crate::bench::results::{Figure, SERVER_CPU, StageResults, THROUGHPUT, WORST_WAIT};
use crate::bench::workload::Workload;
use crate::protocol::Topology;

pub struct Verdict {
    pub workload: Workload,
    pub subject: String,
    pub bound: Bound,
    pub measured: f64,
    pub unit: fn(f64) -> String,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Verdict {
    pub fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtLeast(least) => self.measured >= least,
            Bound::AtMost(most) => self.measured <= most,
        }
    }

    pub fn target(&self) -> String {
        match self.bound {
            Bound::AtLeast(least) => format!("≥ {}", (self.unit)(least)),
            Bound::AtMost(most) => format!("≤ {}", (self.unit)(most)),
        }
    }
}

/// Whom dlock is held against: the best of them counts.
#[derive(Clone, Copy)]
enum Rivals {
    Peers,
    /// rslock as it runs hot, since it has no read lock.
    RslockMutex,
    PollingPeers,
    Redisson,
    NoLock,
    Unconfirmed,
}

impl Rivals {
    fn include(self, contender: Contender) -> bool {
        match self {
            Self::Peers => contender.role() == Role::Peer,
            Self::RslockMutex => contender == Contender::Rslock,
            Self::PollingPeers => contender.polls(),
            Self::Redisson => contender.host() == Host::Java,
            Self::NoLock => contender == Contender::NoLock,
            Self::Unconfirmed => contender == Contender::DlockUnconfirmed,
        }
    }
}

impl fmt::Display for Rivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Peers => "the best peer",
            Self::RslockMutex => "a mutex",
            Self::PollingPeers => "the best polling peer",
            Self::Redisson => "Redisson",
            Self::NoLock => "one task with no lock",
            Self::Unconfirmed => "dlock with no confirming",
        })
    }
}

/// The least ratio on loopback, and with latency added.
const THROUGHPUT_TARGETS: [(Workload, Rivals, [Option<f64>; 2]); 13] = [
    (Workload::Orders, Rivals::Peers, [Some(1.7), None]),
    (Workload::Sale, Rivals::NoLock, [None, Some(1.5)]),
    (Workload::SaleSolo, Rivals::Peers, [None, Some(1.9)]),
    (Workload::Solo, Rivals::Peers, [Some(1.0), None]),
    (Workload::SoloAwaited, Rivals::Peers, [Some(0.9), None]),
    (Workload::Loop, Rivals::Peers, [Some(10.0), None]),
    (Workload::Spread, Rivals::Peers, [Some(2.0), None]),
    (Workload::Hot, Rivals::Peers, [Some(50.0), None]),
    (Workload::Stock, Rivals::NoLock, [None, Some(0.95)]),
    (Workload::Pods, Rivals::Peers, [Some(2.0), None]),
    (Workload::Relay, Rivals::PollingPeers, [Some(0.9), Some(1.8)]),
    (Workload::Reads, Rivals::RslockMutex, [Some(50.0), None]),
    (Workload::Semaphore, Rivals::Redisson, [None, Some(20.0)]),
];
/// These take the place of those above where there is a replica.
const REPLICA_TARGETS: [(Workload, Rivals, f64); 3] = [
    (Workload::Orders, Rivals::Peers, 1.5),
    (Workload::SoloAwaited, Rivals::Peers, 0.75),
    (Workload::SoloAwaited, Rivals::Redisson, 3.0),
];
const COST_OF_CONFIRMING: Bound = Bound::AtLeast(0.85);
const PODS_WORST_WAIT: Bound = Bound::AtMost(0.2);
const STOCK_WORST_WAIT: Bound = Bound::AtMost(0.1);
const REDISSON_THROUGHPUT: Bound = Bound::AtLeast(2.0);
const REDISSON_SERVER_CPU: Bound = Bound::AtMost(1.0 / 3.0);
const OTHER_CELLS: Bound = Bound::AtLeast(0.8);
const HOLD_BYTES_PER_LOCK: Bound = Bound::AtMost(1024.0);
const HOLD_CALLS_PER_ROUND: Bound = Bound::AtMost(200.0);
const SCALING_GROWTH: Bound = Bound::AtMost(2.0);
const NONE: Bound = Bound::AtMost(0.0);

/// Leaves out each target that lacks a measurement.
pub fn judge(stage: &StageResults) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for &workload in Workload::value_variants() {
        let mut judge = Judge { stage, workload, verdicts: &mut verdicts };
        match workload {
            Workload::Hold => judge.hold(),
            Workload::Scaling => judge.scaling(),
            _ => judge.cycles(),
        }
    }
    verdicts
}

struct Judge<'a> {
    stage: &'a StageResults,
    workload: Workload,
    verdicts: &'a mut Vec<Verdict>,
}

impl Judge<'_> {
    fn cycles(&mut self) {
        let Some(ours) = self.stage.find(self.workload, Contender::Dlock) else { return };
        let Setting { topology, latency, .. } = self.stage.setting;
        let with_replica = REPLICA_TARGETS
            .iter()
            .filter(|it| topology == Topology::Replica && it.0 == ours.workload);
        let mut targets: Vec<_> =
            with_replica.map(|(_, rivals, least)| (*rivals, *least)).collect();
        if targets.is_empty() {
            let general = THROUGHPUT_TARGETS.iter().filter(|it| it.0 == ours.workload);
            targets.extend(general.filter_map(|(_, rivals, least)| {
                Some((*rivals, least[usize::from(!latency.is_zero())]?))
            }));
        }
        for (rivals, least) in targets {
            self.compare("cycles/s", THROUGHPUT, rivals, Bound::AtLeast(least));
        }
        self.compare("cycles/s", THROUGHPUT, Rivals::Unconfirmed, COST_OF_CONFIRMING);
        if self.workload == Workload::Pods {
            self.compare("worst wait", WORST_WAIT, Rivals::Peers, PODS_WORST_WAIT);
        }
        if self.workload == Workload::Stock {
            self.compare("worst wait", WORST_WAIT, Rivals::Peers, STOCK_WORST_WAIT);
        }
        if self.workload == Workload::Relay {
            let laps: usize = ours.samples.iter().map(|sample| sample.summary.laps).sum();
            self.add(
                "strict order: waiters passed twice by one task",
                NONE,
                laps as f64,
                units::number,
            );
        }
        self.compare("cycles/s", THROUGHPUT, Rivals::Redisson, REDISSON_THROUGHPUT);
        if self.workload.is_contended() {
            self.compare("server CPU a cycle", SERVER_CPU, Rivals::Redisson, REDISSON_SERVER_CPU);
        }
        let other_cells = self.stage.on(self.workload).filter(|series| {
            use Contender::{DlockAsyncStd, DlockFred, DlockFredAsyncStd};
            matches!(series.contender, DlockAsyncStd | DlockFred | DlockFredAsyncStd)
        });
        let speeds = other_cells.map(|series| (series.median(THROUGHPUT), series.contender));
        if let Some((speed, cell)) = speeds.min_by(|a, b| a.0.total_cmp(&b.0)) {
            let subject =
                format!("cycles/s of the slowest other cell ({cell}) against the default");
            self.add(subject, OTHER_CELLS, speed / ours.median(THROUGHPUT), units::ratio);
        }
    }

    fn compare(&mut self, what: &str, figure: Figure, rivals: Rivals, bound: Bound) -> Option<()> {
        let ours = self.stage.find(self.workload, Contender::Dlock)?.median(figure);
        let their_workload = match (self.workload, rivals) {
            (Workload::Solo, Rivals::Redisson) => Workload::SoloAwaited,
            (_, Rivals::RslockMutex) => Workload::Hot,
            (workload, _) => workload,
        };
        let theirs =
            self.stage.on(their_workload).filter(|series| rivals.include(series.contender));
        let ratios = theirs.map(|series| (ours / series.median(figure), series.contender));
        let (ratio, rival) = match bound {
            Bound::AtLeast(_) => ratios.min_by(|a, b| a.0.total_cmp(&b.0)),
            Bound::AtMost(_) => ratios.max_by(|a, b| a.0.total_cmp(&b.0)),
        }?;
        let subject = match (rivals, rival) {
            (Rivals::Redisson, Contender::Redisson) | (Rivals::NoLock | Rivals::Unconfirmed, _) => {
                format!("{what} against {rivals}")
            }
            _ => format!("{what} against {rivals} ({rival})"),
        };
        self.add(subject, bound, ratio, units::ratio);
        Some(())
    }

    fn hold(&mut self) {
        let mut holds = self.stage.holds.iter();
        if let Some((_, hold)) = holds.find(|(contender, _)| *contender == Contender::Dlock) {
            self.add("locks lost", NONE, hold.lost as f64, units::number);
            self.add(
                "client bytes a lock",
                HOLD_BYTES_PER_LOCK,
                hold.bytes_per_lock,
                units::number,
            );
            self.add(
                "calls a renewal round",
                HOLD_CALLS_PER_ROUND,
                hold.calls_per_round,
                units::number,
            );
        }
    }

    fn scaling(&mut self) {
        if let Some(worst) =
            self.stage.scalings.iter().max_by(|a, b| a.growth().total_cmp(&b.growth()))
        {
            let (primitive, contender) = (worst.primitive, worst.contender);
            let subject = format!("greatest growth in server time ({primitive}, {contender})");
            self.add(subject, SCALING_GROWTH, worst.growth(), units::ratio);
        }
    }

    fn add(
        &mut self,
        subject: impl Into<String>,
        bound: Bound,
        measured: f64,
        unit: fn(f64) -> String,
    ) {
        let (workload, subject) = (self.workload, subject.into());
        self.verdicts.push(Verdict { workload, subject, bound, measured, unit });
    }
}
