//! The kinds of fault, and where each applies.

use std::time::Duration;

use dlock_testkit::Topology;
use strum::{Display, VariantArray};

use crate::worker::HORIZON;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray, clap::ValueEnum)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    KillWorker,
    PauseWorker,
    /// A worker that knows nothing starts in the middle of a fault on a primary.
    LateClient,
    CutLinks,
    RefuseLinks,
    BlackholeLinks,
    DelayLinks,
    DropWakeUps,
    /// Single requests and replies are lost, held up, repeated or delivered late.
    MangleRequests,
    FlushScripts,
    Backup,
    PauseServer,
    /// A replica or a Sentinel restarts.
    RestartServer,
    /// A lone server restarts with all its data.
    RestartPrimary,
    /// A primary restarts empty, before any failover.
    WipePrimary,
    FlushAll,
    CrashFailover,
    /// The old primary stays up, and is not told at first.
    ForcedFailover,
    GracefulFailover,
    /// The primary crashes, and its replicas restart from an older snapshot.
    StaleFailover,
    /// A primary and some workers are cut off from most servers and the other workers.
    Partition,
    Reshard,
}

/// The faults of one schedule come one after another. The schedules run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Schedule {
    Primaries,
    Servers,
    Links,
    Workers,
}

impl Fault {
    pub fn schedule(self) -> Schedule {
        use Fault::*;
        match self {
            KillWorker | PauseWorker | LateClient => Schedule::Workers,
            CutLinks | RefuseLinks | BlackholeLinks | DelayLinks | DropWakeUps | MangleRequests => {
                Schedule::Links
            }
            FlushScripts | Backup | PauseServer | RestartServer => Schedule::Servers,
            RestartPrimary | WipePrimary | FlushAll | CrashFailover | ForcedFailover
            | GracefulFailover | StaleFailover | Partition | Reshard => Schedule::Primaries,
        }
    }

    pub fn suits(self, topology: Topology) -> bool {
        use {Fault::*, Topology::*};
        match self {
            RestartServer | CrashFailover | ForcedFailover | StaleFailover => {
                !matches!(topology, Single | Quorum)
            }
            RestartPrimary => topology == Single,
            Partition => matches!(topology, Sentinel | Cluster),
            GracefulFailover | Reshard => topology == Cluster,
            _ => true,
        }
    }

    /// Whether the servers may forget a write that they have acknowledged.
    pub fn may_lose_data(self, topology: Topology) -> bool {
        use Fault::*;
        match self {
            // A quorum's counter is kept elsewhere, and it has no tickets.
            _ if topology == Topology::Quorum => false,
            WipePrimary | FlushAll | CrashFailover | ForcedFailover | StaleFailover | Partition => {
                true
            }
            // These can set off a failover, to a replica that another fault has held back.
            PauseServer => matches!(topology, Topology::Sentinel | Topology::Cluster),
            RefuseLinks | BlackholeLinks => topology == Topology::Sentinel,
            _ => false,
        }
    }

    /// Whether it begins only once the faults on links and servers have ended, and keeps them off.
    /// A wiped server must be reached by a client that knew it, and Redis itself loses the keys of
    /// a slot that is half moved in a failover.
    pub(super) fn strikes_alone(self) -> bool {
        matches!(self, Self::WipePrimary | Self::FlushAll | Self::Reshard)
    }

    /// About how long new locks pause after it.
    pub(super) fn pause(self, topology: Topology) -> Duration {
        use Fault::*;
        // To a lone server, a backup looks like a replica.
        let is_plain = matches!(topology, Topology::Single | Topology::Replicated);
        let address_lag = Duration::from_secs(if is_plain { 10 } else { 0 });
        match self {
            RestartPrimary | WipePrimary | FlushAll | StaleFailover => HORIZON + address_lag,
            CrashFailover => Duration::from_secs(4) + address_lag,
            ForcedFailover | GracefulFailover | Partition => Duration::from_secs(4),
            _ => Duration::ZERO,
        }
    }
}
