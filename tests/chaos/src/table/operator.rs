//! Brings about each event of the table.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, ensure};
use dlock_testkit::{Proxy, Sentinel, Server, ServerBuilder, Topology, wait_until};
use dlock_workload::clock::Time;

use super::Event;
use super::measure::{HOLDER, RIVAL};
use crate::backup::back_up;
use crate::clock::now;
use crate::network::Partition;
use crate::stage::{Shard, Stage};

const SECOND: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(90);
/// Past the timeouts of both Sentinel and Cluster.
const OUTAGE: Duration = Duration::from_secs(35);
/// The bounds are for events a minute apart.
const BETWEEN_EVENTS: Duration = Duration::from_secs(80);
/// For each key, in microseconds, so that the holds take some 10 s to save or load.
const KEY_DELAY: &str = "80000";
/// How long an operator takes to promote a replica, on a plain URL.
const PROMPT: Duration = Duration::from_secs(10);
const SLOW: Duration = Duration::from_secs(20);

pub struct Operator<'a> {
    stage: &'a Stage,
    shard: Shard<'a>,
    settings: &'a ServerBuilder,
    /// These last until the measurement ends.
    newcomers: Vec<Server>,
    partition: Option<Partition>,
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub began: Time,
    /// When the servers had a primary again, if they were without.
    pub recovered: Option<Time>,
}

impl<'a> Operator<'a> {
    pub fn new(stage: &'a Stage, shard: Shard<'a>, settings: &'a ServerBuilder) -> Self {
        Self { stage, shard, settings, newcomers: Vec::new(), partition: None }
    }

    /// Does what comes before the event and is not measured.
    fn prepare(&mut self, event: Event) -> anyhow::Result<()> {
        let primary = self.shard.primary;
        match event {
            Event::ZoneReturns => {
                self.stage.sentinels().iter().take(1).try_for_each(Server::kill)?;
                primary.kill()?;
                self.await_successor(Duration::ZERO)?;
            }
            Event::StaleReplicaIsPromoted => {
                self.cut_off_replica()?;
                primary.query::<()>(&["CLIENT", "KILL", "TYPE", "replica"])?;
            }
            _ => return Ok(()),
        }
        sleep(BETWEEN_EVENTS);
        Ok(())
    }

    pub fn bring_about(&mut self, event: Event) -> anyhow::Result<Timing> {
        self.prepare(event)?;
        let (began, primary) = (now(), self.shard.primary);
        let mut recovered = None;
        match event {
            Event::Backup => {
                primary.query::<()>(&["CONFIG", "SET", "rdb-key-save-delay", KEY_DELAY])?;
                ensure!(back_up(primary, 20 * SECOND)?, "the server sent no snapshot");
            }
            Event::ReplicaJoins => self.add_replica(KEY_DELAY)?,
            Event::ReplicaDies => self.replica().kill()?,
            Event::ReplicaHangs => {
                self.replica().pause()?;
                sleep(OUTAGE);
                self.replica().resume()?;
            }
            Event::ReplicaIsCutOff => {
                self.cut_off_replica()?;
                sleep(OUTAGE);
                self.heal();
            }
            Event::ReplicaRestarts => self.replica().restart()?,
            Event::ReplicaIsReplaced => {
                self.replica().kill()?;
                self.add_replica("0")?;
            }
            Event::ZoneReturns => {
                self.stage.sentinels().iter().take(1).try_for_each(Server::restart)?;
                primary.restart()?;
                self.stage.deployment.as_replicated().map_or(Ok(()), |it| it.rejoin(primary))?;
            }
            Event::SentinelsAreAway => {
                self.stage.sentinels().iter().try_for_each(Server::kill)?;
                sleep(OUTAGE);
                self.stage.sentinels().iter().try_for_each(Server::restart)?;
            }
            Event::PlannedFailover => recovered = Some(self.hand_over()?),
            Event::CrashFailover | Event::SlowCrashFailover => {
                primary.kill()?;
                let delay = if event == Event::CrashFailover { PROMPT } else { SLOW };
                recovered = Some(self.await_successor(delay)?);
            }
            Event::PrimaryRestarts => {
                primary.restart_empty()?;
                if self.topology() == Topology::Cluster {
                    wait_until("the node to serve", PATIENCE, || {
                        Ok(primary.query::<String>(&["CLUSTER", "INFO"])?.contains("state:ok"))
                    })?;
                }
                recovered = Some(now());
            }
            Event::FlushAll => primary.query(&["FLUSHALL"])?,
            Event::StaleReplicaIsPromoted => {
                self.ask_for_failover(&["CLUSTER", "FAILOVER", "FORCE"])?;
                recovered = Some(self.await_successor(Duration::ZERO)?);
                self.heal();
            }
            // The testkit spares a server its first pause unless it has been flushed.
            Event::FirstLock => {
                let primaries = self.stage.deployment.primaries()?;
                primaries.iter().try_for_each(|it| it.query::<()>(&["FLUSHALL"]))?;
            }
            Event::PrimaryIsCutOff => recovered = self.cut_off_primary()?,
        }
        Ok(Timing { began, recovered })
    }

    /// The replica, or else a member of the quorum.
    fn replica(&self) -> &'a Server {
        self.shard.replicas.first().copied().unwrap_or(self.shard.primary)
    }

    fn topology(&self) -> Topology {
        self.stage.deployment.topology()
    }

    fn add_replica(&mut self, key_delay: &str) -> anyhow::Result<()> {
        let (primary, port) = (self.shard.primary, self.shard.primary.port().to_string());
        let settings = (self.settings.clone())
            .config("key-load-delay", key_delay)
            // It answers while it loads, as it would with much data.
            .config("loading-process-events-interval-bytes", 1024);
        let replica = if self.topology() == Topology::Cluster {
            let replica = settings.config("cluster-enabled", "yes").start()?;
            let id: String = primary.query(&["CLUSTER", "MYID"])?;
            replica.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port])?;
            let follows = || replica.query(&["CLUSTER", "REPLICATE", &id]).map(|()| true);
            wait_until("the new node to meet its primary", PATIENCE, follows)?;
            replica
        } else {
            settings.config("replicaof", format!("127.0.0.1 {port}")).start()?
        };
        let has_synced = || Ok(replica.info("master_link_status")? == "up");
        wait_until("the new replica to sync", PATIENCE, has_synced)?;
        self.newcomers.push(replica);
        Ok(())
    }

    fn cut_off_replica(&mut self) -> anyhow::Result<()> {
        match self.topology() {
            Topology::Replicated => {
                self.stage.replication_links().into_iter().for_each(Proxy::blackhole)
            }
            _ => self.partition = Some(self.stage.separate(self.shard.primary, self.replica())?),
        }
        Ok(())
    }

    fn heal(&mut self) {
        self.stage.replication_links().into_iter().for_each(Proxy::heal);
        self.partition = None;
    }

    /// Leaves the holder with the old primary, or with a minority of a quorum.
    fn cut_off_primary(&mut self) -> anyhow::Result<Option<Time>> {
        let doors = &self.stage.doors;
        if self.topology() == Topology::Quorum {
            doors[HOLDER][1..].iter().chain(&doors[RIVAL][..1]).for_each(Proxy::blackhole);
            return Ok(None);
        }
        let Some(replicated) = self.stage.deployment.as_replicated() else {
            let mut servers = vec![self.shard.primary];
            servers.extend(self.stage.sentinels().first());
            self.partition = Some(self.stage.isolate(&servers, &[HOLDER])?);
            return self.await_successor(Duration::ZERO).map(Some);
        };
        self.cut_off_replica()?;
        doors[RIVAL][0].blackhole();
        sleep(PROMPT);
        replicated.promote(self.replica())?;
        doors[RIVAL][0].redirect(self.replica().port());
        doors[RIVAL][0].heal();
        // The holder keeps its connections, and its new ones go where nothing answers.
        let nowhere = self.settings.start()?;
        nowhere.pause()?;
        doors[HOLDER][0].redirect_new(nowhere.port());
        self.newcomers.push(nowhere);
        Ok(Some(now()))
    }

    fn hand_over(&self) -> anyhow::Result<Time> {
        if self.topology() != Topology::Replicated {
            self.ask_for_failover(&["CLUSTER", "FAILOVER"])?;
            return self.await_successor(Duration::ZERO);
        }
        self.shard.primary.query::<()>(&["FAILOVER"])?;
        wait_until("a new primary", PATIENCE, || Ok(self.replica().info("role")? == "master"))?;
        Ok(self.move_address())
    }

    fn ask_for_failover(&self, in_cluster: &[&str]) -> anyhow::Result<()> {
        match self.topology() {
            Topology::Cluster => self.replica().query(in_cluster)?,
            Topology::Sentinel => {
                let leader = self.stage.sentinels().first().context("there is no Sentinel")?;
                leader.query(&["SENTINEL", "FAILOVER", Sentinel::SERVICE])?
            }
            _ => {}
        }
        Ok(())
    }

    /// On a plain URL nobody else will, so this promotes the replica after `delay`.
    fn await_successor(&self, delay: Duration) -> anyhow::Result<Time> {
        if let Some(replicated) = self.stage.deployment.as_replicated() {
            sleep(delay);
            replicated.promote(self.replica())?;
            return Ok(self.move_address());
        }
        if self.topology() != Topology::Quorum {
            self.stage.wait_until_deposed(self.shard.primary, PATIENCE)?;
        }
        Ok(now())
    }

    fn move_address(&self) -> Time {
        self.stage.doors.iter().flatten().for_each(|door| door.redirect(self.replica().port()));
        now()
    }
}
