//! The faults. Each picks its victims when it strikes, and undoes itself, whatever else is going on.

use std::time::Duration;

use dlock_workload::clock::some_millis;
use dlock_workload::locks::WORKERS;
use fastrand::Rng;
use strum::VariantArray;

use crate::plan::{Deployment, Topology};
use crate::world::{BYSTANDER, Host, Impairment, RANGES, Restored, State, World};

/// dlock assumes that within this, an address leads nobody to the old primary any more.
const LONGEST_ADDRESS_LAG_MS: u64 = 9900;
/// For how long after a loss of data the bystander is sure to get through.
const FIRST_PAUSE: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Fault {
    /// Splits all hosts into two sides.
    Partition,
    /// Puts a primary on one side, with what shares its zone.
    CutOffPrimary,
    /// Between two hosts, in one direction or both.
    CutPair,
    CutOffWorker,
    DelayServer,
    LosePackets,
    DropWakeUps,
    RepeatRequests,
    ResetConnections,
    BreakAtReply,
    SilenceConnections,
    PauseWorker,
    BlockExecutor,
    /// The next one starts late, and remembers nothing.
    CrashWorker,
    FlushScripts,
    FreezeServer,
    /// It comes back with all its data.
    CrashPrimary,
    /// It comes back with no data or an old snapshot.
    WipePrimary,
    FlushAll,
    SwapForSpare,
    CrashReplica,
    CutOffReplica,
    LagReplica,
    /// It loses its link, and needs a slow full sync.
    ResyncReplica,
    ChainReplica,
    HideReplica,
    ReplaceReplica,
    Backup,
    /// Of any replica. The old primary is not told.
    Promote,
    CrashSentinel,
    ReplaceSentinel,
    Reshard,
}

impl Fault {
    pub fn suits(self, deployment: &Deployment) -> bool {
        use Fault::*;
        match (self, deployment.topology) {
            (CrashSentinel | ReplaceSentinel | HideReplica, topology) => {
                topology == Topology::Sentinel
            }
            (Reshard, topology) => topology == Topology::Cluster,
            (SwapForSpare, topology) => topology == Topology::Quorum,
            (ChainReplica, topology) => topology != Topology::Cluster && deployment.replicas > 1,
            (
                CrashReplica | CutOffReplica | LagReplica | ResyncReplica | ReplaceReplica
                | Promote,
                _,
            ) => deployment.replicas > 0,
            _ => true,
        }
    }

    pub fn is_mild(self) -> bool {
        use Fault::*;
        matches!(
            self,
            DelayServer
                | LosePackets
                | DropWakeUps
                | ResetConnections
                | BreakAtReply
                | BlockExecutor
                | FlushScripts
        )
    }

    pub fn can_depose(self) -> bool {
        matches!(self, Self::CutOffPrimary | Self::CrashPrimary | Self::Promote)
    }

    pub fn troubles_a_replica(self) -> bool {
        use Fault::*;
        matches!(
            self,
            CrashReplica
                | CutOffReplica
                | LagReplica
                | ResyncReplica
                | ChainReplica
                | HideReplica
                | ReplaceReplica
        )
    }

    pub fn loses_data(self) -> bool {
        matches!(self, Self::WipePrimary | Self::FlushAll | Self::SwapForSpare)
    }

    pub fn strike(self, world: &mut World, random: Rng, duration: Duration) {
        let mut strike = Striker { world, random, duration };
        if let Some(victims) = strike.apply(self) {
            let victims: Vec<_> = victims.into_iter().map(|host| world.name(host)).collect();
            world.faults += 1;
            world.note(format!("{self:?} for {duration:.1?}: {}", victims.join(", ")));
        }
    }
}

/// One strike's means. Its methods give `None` if there is nothing to strike.
pub struct Striker<'a> {
    pub world: &'a mut World,
    pub random: Rng,
    pub duration: Duration,
}

impl Striker<'_> {
    /// Returns the victims.
    fn apply(&mut self, fault: Fault) -> Option<Vec<Host>> {
        let worker = self.random.usize(..WORKERS);
        let hosts: Vec<_> = (0..self.world.processes.len()).filter(|&it| it != BYSTANDER).collect();
        let server = self.one_of(self.world.servers.keys().copied().collect())?;
        let victim = match fault {
            Fault::Partition | Fault::CutOffPrimary => {
                let side = if fault == Fault::Partition {
                    hosts.into_iter().filter(|_| self.random.bool()).collect()
                } else {
                    self.zone_of_a_primary()?
                };
                self.cut_off(&side);
                return Some(side);
            }
            Fault::CutPair => {
                let mut pair = [self.one_of(hosts)?, server];
                self.random.shuffle(&mut pair);
                self.impair(&pair[..1], &pair[1..], Impairment::Cut);
                if self.random.bool() {
                    self.impair(&pair[1..], &pair[..1], Impairment::Cut);
                }
                return Some(pair.into());
            }
            Fault::CutOffWorker => {
                let sentinels: Vec<_> = self.world.sentinels.keys().copied().collect();
                let others =
                    if sentinels.is_empty() || self.random.bool() { hosts } else { sentinels };
                self.cut_between(&[worker], &others);
                worker
            }
            Fault::DelayServer => {
                let delay = some_millis(&mut self.random, 1..300);
                self.impair_workers(server, Impairment::Delay(delay))
            }
            Fault::LosePackets => {
                self.impair_workers(server, Impairment::Loss(Duration::from_millis(600)))
            }
            Fault::DropWakeUps => self.impair_workers(server, Impairment::DropsMessages),
            Fault::BreakAtReply => self.impair_workers(server, Impairment::BreaksAtReply),
            Fault::RepeatRequests => self.impair_workers(server, Impairment::Repeats),
            Fault::ResetConnections => {
                self.world.reset_some_connections(worker);
                worker
            }
            Fault::SilenceConnections => {
                self.world.silence_some_connections(worker);
                worker
            }
            Fault::PauseWorker => self.freeze(worker),
            Fault::BlockExecutor => {
                self.world.processes[worker].blocks += 1;
                self.then(move |world| world.processes[worker].blocks -= 1);
                worker
            }
            Fault::CrashWorker => self.crash(worker, World::start)?,
            Fault::FlushScripts => {
                self.world.server(server).engine.flush_scripts();
                server
            }
            Fault::FreezeServer if self.has_just_recovered() => return None,
            Fault::FreezeServer => self.freeze(server),
            _ => self.strike_deployment(fault)?,
        };
        Some(vec![victim])
    }

    fn strike_deployment(&mut self, fault: Fault) -> Option<Host> {
        Some(match fault {
            Fault::CrashPrimary | Fault::WipePrimary => {
                let lost =
                    if self.random.bool() { Restored::Nothing } else { Restored::OldSnapshot };
                let primary = self.primary()?;
                self.crash_server(
                    primary,
                    if fault == Fault::WipePrimary { lost } else { Restored::Everything },
                )?
            }
            Fault::FlushAll | Fault::SwapForSpare | Fault::Backup => {
                let primary = self.primary().filter(|&it| {
                    self.world.is_running(it) && self.world.servers[&it].upstream.is_none()
                })?;
                match fault {
                    Fault::FlushAll => {
                        self.world.flush(primary);
                        self.world.recoveries.push(self.world.now);
                    }
                    Fault::SwapForSpare => self.world.swap_for_spare(primary),
                    _ => self.world.back_up(primary, self.duration),
                }
                primary
            }
            Fault::CrashSentinel => {
                let sentinel = self.one_of(self.world.sentinels.keys().copied().collect())?;
                self.crash(sentinel, World::restart_sentinel)?
            }
            // A client that is cut off while every Sentinel is replaced has no way to find the new ones.
            Fault::ReplaceSentinel => self.replace_sentinel(1)?,
            Fault::Reshard => {
                let (range, target) = (self.random.usize(..RANGES), self.primary()?);
                self.world.reshard(range, target).then_some(target)?
            }
            Fault::Promote => {
                let lag = some_millis(&mut self.random, 0..LONGEST_ADDRESS_LAG_MS);
                let heir = self.replica()?;
                self.promote(heir, lag)?
            }
            _ => self.strike_replica(fault)?,
        })
    }

    pub fn strike_replica(&mut self, fault: Fault) -> Option<Host> {
        let replica = self.replica()?;
        let upstream = self.world.servers[&replica].upstream?;
        match fault {
            Fault::CrashReplica => {
                let restored = self.one_of(vec![
                    Restored::Nothing,
                    Restored::OldSnapshot,
                    Restored::Everything,
                ])?;
                self.crash_server(replica, restored)?;
            }
            Fault::CutOffReplica => self.cut_between(&[replica], &[upstream]),
            Fault::LagReplica => {
                let delay = some_millis(&mut self.random, 10..3000);
                self.impair(&[upstream], &[replica], Impairment::Delay(delay));
            }
            Fault::ResyncReplica => {
                let transfer = self.duration.mul_f64(self.random.f64());
                self.world.server(replica).sync_times =
                    (transfer, self.duration.saturating_sub(transfer));
                self.world.break_uplink(replica, true);
                self.then(move |world| world.server(replica).sync_times = world.usual_sync_times());
            }
            Fault::ChainReplica => {
                let middle = self.replica().filter(|&it| {
                    it != replica && self.world.servers[&it].upstream == Some(upstream)
                })?;
                self.world.follow(replica, middle);
                self.then(move |world| {
                    if world.servers[&replica].upstream == Some(middle) {
                        world.follow(replica, world.primaries()[0]);
                    }
                });
            }
            Fault::HideReplica => self.world.server(replica).is_announced = false,
            // A careful operator adds the new one first.
            _ if self.world.primaries().contains(&upstream) && self.random.bool() => {
                self.world.add_server(Some(upstream));
                self.then(move |world| {
                    let is_needed =
                        world.primaries().contains(&replica) || world.is_last_in_url(replica);
                    if !is_needed && world.servers[&replica].upstream == Some(upstream) {
                        world.retire(replica);
                    }
                });
            }
            _ => {
                (self.world.is_up(replica) && !self.world.is_last_in_url(replica)).then_some(())?;
                self.world.retire(replica);
                self.then(move |world| {
                    let is_cluster = world.deployment.topology == Topology::Cluster;
                    let heir = if is_cluster {
                        world.servers[&upstream].upstream.unwrap_or(upstream)
                    } else {
                        world.primaries()[0]
                    };
                    world.add_server(Some(heir));
                });
            }
        }
        Some(replica)
    }

    pub fn promote(&mut self, heir: Host, lag: Duration) -> Option<Host> {
        match self.world.deployment.topology {
            Topology::Sentinel => {
                let sentinel = self.one_of(self.world.sentinels.keys().copied().collect());
                let sentinel = sentinel.filter(|&it| self.world.is_running(it))?;
                self.world.fail_over_by_sentinel(sentinel);
                return Some(sentinel);
            }
            Topology::Cluster => self.world.ask_for_votes(heir),
            _ => {
                let old = self.world.address.primary;
                self.world.is_direct_replica(heir).then_some(())?;
                self.world.move_address(heir, lag);
                self.then(move |world| world.follow(old, world.address.primary));
            }
        }
        Some(heir)
    }

    /// The new one is told the present primary, and the others are then reset.
    pub fn replace_sentinel(&mut self, spared: usize) -> Option<Host> {
        let old = self.one_of(
            self.world
                .sentinels
                .keys()
                .copied()
                .skip(spared)
                .filter(|&it| self.world.is_up(it) && self.world.can_spare_sentinel(it))
                .collect(),
        )?;
        self.world.stop(old, State::Crashed);
        self.then(|world| {
            world.add_sentinel(world.primaries()[0]);
            world.after(Duration::from_secs(20), World::forget_dead_sentinels);
        });
        self.world.sentinels.get_mut(&old)?.is_retired = true;
        Some(old)
    }

    /// Some workers, and at most one other server and one Sentinel.
    fn zone_of_a_primary(&mut self) -> Option<Vec<Host>> {
        let primary = self.primary()?;
        let mut zone: Vec<_> = (0..WORKERS).filter(|_| self.random.bool()).collect();
        let others = self.world.servers.keys().copied().filter(|&it| it != primary).collect();
        zone.extend(self.one_of(others).filter(|_| self.random.u8(..3) > 0));
        let sentinels = self.world.sentinels.keys().copied().collect();
        zone.extend(self.one_of(sentinels).filter(|_| self.random.bool()));
        zone.push(primary);
        Some(zone)
    }

    pub fn one_of<T>(&mut self, choices: Vec<T>) -> Option<T> {
        self.random.choice(choices)
    }

    pub fn primary(&mut self) -> Option<Host> {
        self.one_of(self.world.primaries())
    }

    pub fn replica(&mut self) -> Option<Host> {
        self.one_of(self.world.replicas())
    }

    pub fn then(&mut self, undo: impl FnOnce(&mut World) + Send + 'static) {
        self.world.after(self.duration, undo);
    }

    fn has_just_recovered(&self) -> bool {
        self.world.recoveries.last().is_some_and(|&at| self.world.now - at < FIRST_PAUSE)
    }

    pub fn freeze(&mut self, host: Host) -> Host {
        self.world.processes[host].pauses += 1;
        self.then(move |world| world.processes[host].pauses -= 1);
        host
    }

    pub fn crash(
        &mut self,
        host: Host,
        restart: impl FnOnce(&mut World, Host) + Send + 'static,
    ) -> Option<Host> {
        self.world.is_running(host).then_some(())?;
        self.world.stop(host, if self.random.bool() { State::Crashed } else { State::Off });
        self.then(move |world| restart(world, host));
        Some(host)
    }

    pub fn crash_server(&mut self, host: Host, restored: Restored) -> Option<Host> {
        self.crash(host, move |world, host| world.restart_server(host, restored))
    }

    pub fn cut_off(&mut self, side: &[Host]) {
        let others =
            (0..self.world.processes.len()).filter(|it| !side.contains(it) && *it != BYSTANDER);
        self.cut_between(side, &others.collect::<Vec<_>>());
    }

    pub fn cut_between(&mut self, some: &[Host], others: &[Host]) {
        self.impair(some, others, Impairment::Cut);
        self.impair(others, some, Impairment::Cut);
    }

    fn impair_workers(&mut self, server: Host, impairment: Impairment) -> Host {
        let workers: Vec<_> = (0..WORKERS).collect();
        self.impair(&workers, &[server], impairment);
        self.impair(&[server], &workers, impairment);
        server
    }

    fn impair(&mut self, from: &[Host], to: &[Host], impairment: Impairment) {
        let pairs = from.iter().flat_map(|&from| to.iter().map(move |&to| (from, to, impairment)));
        let added: Vec<_> = pairs.filter(|(from, to, _)| from != to).collect();
        self.world.network.impairments.extend(added.clone());
        self.then(move |world| {
            added.into_iter().for_each(|it| world.network.impairments.remove(it))
        });
    }
}
