//! Turns the options into a list of what to run where.

use std::fmt;
use std::num::NonZeroUsize;
use std::thread;
use std::time::Duration;

use clap::ValueEnum;
use itertools::iproduct;

use super::contender::{Contender, Host, Role};
use super::options::{Options, Selection};
use super::workload::Workload;
use crate::protocol::Topology;

const REPEATS: usize = 3;
const SURVEY_REPEATS: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Policy {
    Noeviction,
    VolatileLru,
}

/// The conditions that the contenders of one comparison share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Setting {
    pub topology: Topology,
    pub policy: Policy,
    pub latency: Duration,
    pub threads: usize,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ", self.topology)?;
        if self.policy == Policy::VolatileLru {
            write!(f, "volatile-lru, ")?;
        }
        match self.latency {
            Duration::ZERO => write!(f, "loopback")?,
            latency => write!(f, "+{latency:?}")?,
        }
        write!(f, ", {} thread{}", self.threads, if self.threads == 1 { "" } else { "s" })
    }
}

/// The runs that share one set of servers.
pub struct Stage {
    pub setting: Setting,
    pub entries: Vec<(Workload, Contender)>,
    pub repeats: usize,
}

pub fn stages(options: &Options) -> Vec<Stage> {
    let selection = &options.selection;
    let repeats = |default| options.repeats.map_or(default, usize::from);
    let cores = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let settings = iproduct!(
        or_default(&selection.topologies, &[Topology::Single]),
        or_default(&selection.policies, &[Policy::Noeviction]),
        or_default(&selection.latencies, &[Duration::ZERO]),
        or_default(&selection.threads, &[cores])
    );
    let mut stages: Vec<_> = settings
        .map(|(topology, policy, latency, threads)| Setting {
            topology,
            policy,
            latency,
            threads: threads.get(),
        })
        .map(|setting| Stage::new(setting, selected(options), repeats(REPEATS)))
        .collect();
    if *selection == Selection::default() {
        let base = stages[0].setting;
        let topologies =
            [Topology::Replica, Topology::Sentinel, Topology::Cluster, Topology::Quorum];
        let distant = Setting { latency: Duration::from_millis(1), ..base };
        let others = [
            Setting { topology: Topology::Replica, ..distant },
            distant,
            Setting { threads: 1, ..base },
        ];
        let others =
            others.into_iter().chain(topologies.map(|topology| Setting { topology, ..base }));
        for setting in others.filter(|setting| *setting != base) {
            let entries = selected(options).filter(|entry| in_survey(*entry, setting));
            stages.push(Stage::new(setting, entries, repeats(SURVEY_REPEATS)));
        }
    }
    stages
}

impl Stage {
    fn new(
        setting: Setting,
        entries: impl Iterator<Item = (Workload, Contender)>,
        repeats: usize,
    ) -> Self {
        let possible = |&(workload, contender): &(Workload, Contender)| {
            contender.runs(workload)
                && contender.supports(setting)
                && workload.fits(setting.topology)
        };
        Self { setting, entries: entries.filter(possible).collect(), repeats }
    }
}

pub fn or_default<T: Clone>(chosen: &[T], default: &[T]) -> Vec<T> {
    if chosen.is_empty() { default } else { chosen }.to_vec()
}

fn selected(options: &Options) -> impl Iterator<Item = (Workload, Contender)> {
    let Selection { workloads, contenders, .. } = &options.selection;
    let workloads = or_default(workloads, Workload::value_variants());
    iproduct!(workloads, Contender::value_variants().iter().copied()).filter(
        |&(workload, contender)| match contenders.is_empty() {
            true => runs_unnamed(workload, contender, options.peers),
            false => contenders.contains(&contender),
        },
    )
}

fn runs_unnamed(workload: Workload, contender: Contender, peers: bool) -> bool {
    match (workload, contender) {
        (_, Contender::Dlock) => true,
        (Workload::Scaling, _) => contender == Contender::DlockBlocking,
        (_, Contender::DlockBlocking) => false,
        (_, Contender::DlockUnconfirmed) => true,
        // These would tell the cells apart no better than the others do, and time is short.
        _ if contender.role() == Role::Dlock
            && !matches!(
                workload,
                Workload::Orders | Workload::SoloAwaited | Workload::Hot | Workload::Stock
            ) =>
        {
            false
        }
        _ => peers || matches!(contender.host(), Host::Rust(_)),
    }
}

/// Away from the base setting: a workload of each kind, and a peer of each language.
fn in_survey((workload, contender): (Workload, Contender), setting: Setting) -> bool {
    let go_peer = match setting.topology {
        Topology::Quorum => Contender::Redsync,
        _ => Contender::Rueidislock,
    };
    let field = [
        Contender::Dlock,
        Contender::DlockUnconfirmed,
        Contender::Rslock,
        Contender::Redisson,
        go_peer,
    ];
    match workload {
        Workload::Solo => matches!(contender, Contender::Dlock | Contender::RoundTrip),
        Workload::Orders | Workload::SoloAwaited => field.contains(&contender),
        Workload::Stock => field.contains(&contender) || contender == Contender::NoLock,
        Workload::Sale | Workload::SaleSolo | Workload::Semaphore | Workload::Relay => {
            let is_compared = field.contains(&contender) || contender == Contender::NoLock;
            is_compared && !setting.latency.is_zero()
        }
        _ => false,
    }
}
