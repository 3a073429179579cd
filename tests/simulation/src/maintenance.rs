//! The events of the table in `docs/deployment.md`, and what each may cost.

use std::time::Duration;

use dlock_workload::clock::some_millis;
use fastrand::Rng;
use strum::VariantArray;

use crate::faults::{Fault, Striker};
use crate::plan::{Deployment, Topology};
use crate::world::{Restored, World};

const SECOND: Duration = Duration::from_secs(1);
/// The round trips of one lock, which are no pause.
const NO_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Maintenance {
    Backup,
    ReplicaJoins,
    ReplicaCrashes,
    ReplicaHangs,
    ReplicaIsCutOff,
    ReplicaIsReplaced,
    SentinelsAreAway,
    SentinelIsReplaced,
    PlannedFailover,
    /// The old primary returns half a minute after its successor has taken over.
    CrashFailover,
    PrimaryRestarts,
    FlushAll,
    StaleReplicaIsPromoted,
    Resharding,
}

/// What users are promised through an event.
#[derive(Clone, Copy, Debug)]
pub struct Promise {
    /// Beyond the time that the servers themselves take.
    pub longest_pause: Duration,
    /// Holders keep their locks if the servers take no longer than this.
    pub keeps_holders_for: Duration,
}

impl Maintenance {
    /// An event is over within half of this, which leaves more than a minute to the next.
    pub const PERIOD: Duration = Duration::from_secs(200);

    pub fn suits(self, deployment: &Deployment) -> bool {
        match self {
            Self::Backup | Self::PrimaryRestarts | Self::FlushAll => true,
            Self::ReplicaJoins => deployment.topology != Topology::Quorum,
            Self::SentinelsAreAway | Self::SentinelIsReplaced => {
                deployment.topology == Topology::Sentinel
            }
            Self::Resharding => deployment.topology == Topology::Cluster,
            _ => deployment.replicas > 0,
        }
    }

    pub fn promise(self, deployment: &Deployment) -> Promise {
        // A backup or a new replica may have given a lone server copies by now.
        let is_plain = deployment.topology == Topology::Plain;
        let address_lag = if is_plain { 10 * SECOND } else { Duration::ZERO };
        let longest_pause = match self {
            Self::Backup
            | Self::ReplicaJoins
            | Self::SentinelsAreAway
            | Self::SentinelIsReplaced => Duration::ZERO,
            Self::ReplicaCrashes
            | Self::ReplicaHangs
            | Self::ReplicaIsCutOff
            | Self::ReplicaIsReplaced
            | Self::Resharding => 3 * SECOND,
            Self::PlannedFailover | Self::CrashFailover => 5 * SECOND + address_lag,
            Self::PrimaryRestarts | Self::FlushAll if deployment.topology == Topology::Quorum => {
                SECOND
            }
            // The pause starts when a client notices, which takes up to a heartbeat.
            Self::PrimaryRestarts | Self::FlushAll | Self::StaleReplicaIsPromoted => {
                31 * SECOND + address_lag
            }
        };
        let keeps_holders_for = match self {
            // There a hold's horizon counts from a new connection, which is some seconds old.
            Self::CrashFailover if is_plain => 12 * SECOND,
            Self::CrashFailover => 23 * SECOND,
            _ => Duration::MAX,
        };
        Promise { longest_pause: longest_pause + NO_PAUSE, keeps_holders_for }
    }

    pub fn begin(self, world: &mut World, mut random: Rng) {
        world.faults += 1;
        world.note(format!("{self:?}"));
        let duration = some_millis(&mut random, 100..25_000);
        self.apply(&mut Striker { world, random, duration });
    }

    fn apply(self, strike: &mut Striker<'_>) -> Option<()> {
        let primary = strike.primary()?;
        match self {
            Self::Backup => strike.world.back_up(primary, strike.duration),
            Self::ReplicaJoins => {
                let replica = strike.world.add_server(Some(primary));
                let slow = (strike.duration / 2, strike.duration / 2);
                let usual = std::mem::replace(&mut strike.world.server(replica).sync_times, slow);
                strike.world.after(strike.duration * 2, move |world| {
                    world.server(replica).sync_times = usual
                });
            }
            Self::ReplicaCrashes => _ = strike.strike_replica(Fault::CrashReplica),
            Self::ReplicaHangs => _ = strike.replica().map(|replica| strike.freeze(replica)),
            Self::ReplicaIsCutOff => _ = strike.strike_replica(Fault::CutOffReplica),
            Self::ReplicaIsReplaced => _ = strike.strike_replica(Fault::ReplaceReplica),
            Self::SentinelsAreAway => {
                // That is only promised while every replica that they list confirms.
                strike.world.servers.values().all(|it| !it.is_retired).then_some(())?;
                strike.duration *= 3;
                for sentinel in strike.world.sentinels.keys().copied().collect::<Vec<_>>() {
                    strike.crash(sentinel, World::restart_sentinel);
                }
            }
            Self::SentinelIsReplaced => _ = strike.replace_sentinel(0),
            Self::PlannedFailover => _ = strike.replica().map(|heir| strike.promote(heir, SECOND)),
            Self::CrashFailover => fail_over_after_crash(strike)?,
            Self::PrimaryRestarts => {
                strike.duration = some_millis(&mut strike.random, 100..1500);
                let restored = strike.one_of(vec![
                    Restored::Nothing,
                    Restored::OldSnapshot,
                    Restored::Everything,
                ])?;
                strike.crash_server(primary, restored);
            }
            Self::FlushAll => strike.world.flush(primary),
            Self::StaleReplicaIsPromoted => {
                let (heir, random) = (strike.replica()?, strike.random.fork());
                let old = strike.world.servers[&heir].upstream?;
                strike.duration = 81 * SECOND;
                strike.world.kill_link(old, heir);
                strike.cut_between(&[heir], &[old]);
                strike.world.after(80 * SECOND, move |world| {
                    Striker { world, random, duration: 2 * SECOND }.promote(heir, SECOND);
                });
            }
            Self::Resharding => {
                Fault::Reshard.strike(strike.world, strike.random.fork(), Duration::ZERO)
            }
        }
        Some(())
    }
}

fn fail_over_after_crash(strike: &mut Striker<'_>) -> Option<()> {
    let (heir, random) = (strike.replica()?, strike.random.fork());
    let old = strike.world.servers[&heir].upstream?;
    let operator_takes = strike.duration;
    strike.duration = strike.world.deployment.failure_timeout.max(operator_takes) + 30 * SECOND;
    strike.crash_server(old, Restored::OldSnapshot)?;
    if strike.world.deployment.topology == Topology::Plain {
        strike.world.after(operator_takes, move |world| {
            Striker { world, random, duration: Duration::ZERO }.promote(heir, SECOND);
        });
    }
    Some(())
}
