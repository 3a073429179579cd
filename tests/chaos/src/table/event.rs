//! The events of the table, and what each may cost.

use std::time::Duration;

use dlock_testkit::Topology;
use strum::{Display, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray, clap::ValueEnum)]
pub enum Event {
    #[strum(to_string = "A backup")]
    Backup,
    #[strum(to_string = "A replica joins and loads slowly")]
    ReplicaJoins,
    #[strum(to_string = "A replica or member dies")]
    ReplicaDies,
    #[strum(to_string = "A replica or member hangs")]
    ReplicaHangs,
    #[strum(to_string = "A replica is cut off")]
    ReplicaIsCutOff,
    #[strum(to_string = "A replica restarts")]
    ReplicaRestarts,
    #[strum(to_string = "A replica is replaced")]
    ReplicaIsReplaced,
    #[strum(to_string = "A failed zone returns")]
    ZoneReturns,
    #[strum(to_string = "All Sentinels are away")]
    SentinelsAreAway,
    #[strum(to_string = "A planned failover")]
    PlannedFailover,
    #[strum(to_string = "A failover after a crash")]
    CrashFailover,
    #[strum(to_string = "A slow failover after a crash")]
    SlowCrashFailover,
    #[strum(to_string = "A primary restarts empty")]
    PrimaryRestarts,
    #[strum(to_string = "`FLUSHALL`")]
    FlushAll,
    #[strum(to_string = "A stale replica is promoted")]
    StaleReplicaIsPromoted,
    #[strum(to_string = "The first lock ever")]
    FirstLock,
    #[strum(to_string = "The primary is cut off with the holder")]
    PrimaryIsCutOff,
}

impl Event {
    pub fn suits(self, topology: Topology) -> bool {
        use {Event::*, Topology::*};
        match self {
            Backup | PrimaryRestarts | FlushAll | FirstLock => true,
            ReplicaDies | ReplicaHangs | ZoneReturns | PrimaryIsCutOff => topology != Single,
            SentinelsAreAway => topology == Sentinel,
            // Elsewhere, Redis's timeouts say how long a failover takes.
            SlowCrashFailover => topology == Replicated,
            _ => !matches!(topology, Single | Quorum),
        }
    }

    /// The longest that new locks may pause, beyond the time that the servers take.
    pub fn longest_pause(self, topology: Topology) -> Option<Duration> {
        use Event::*;
        let address_lag = if topology == Topology::Replicated { 10 } else { 0 };
        Some(Duration::from_secs(match self {
            Backup | ReplicaJoins | SentinelsAreAway => 0,
            ReplicaDies | ReplicaHangs | ReplicaIsCutOff | ReplicaRestarts | ReplicaIsReplaced
            | ZoneReturns | FirstLock => 3,
            PlannedFailover => 5,
            CrashFailover | SlowCrashFailover => 5 + address_lag,
            PrimaryRestarts | FlushAll | StaleReplicaIsPromoted => 30 + address_lag,
            PrimaryIsCutOff => return None,
        }))
    }

    /// Holders keep their locks if the servers take less than this.
    pub fn keeps_holders_for(self, topology: Topology) -> Duration {
        match self {
            Self::PrimaryIsCutOff => Duration::ZERO,
            // A hold must also outlast the time for which the address may lead to the old primary.
            Self::CrashFailover | Self::SlowCrashFailover if topology == Topology::Replicated => {
                Duration::from_secs(11)
            }
            Self::PlannedFailover | Self::CrashFailover => Duration::from_secs(23),
            _ => Duration::MAX,
        }
    }
}
