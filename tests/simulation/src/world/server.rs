//! One data server: its life, and what it says of itself.

use std::collections::HashMap;
use std::fmt::Write;
use std::time::Duration;

use dlock::Value;
use dlock_memory::engine::{Change, Engine, Snapshot};
use dlock_workload::check::Data;
use dlock_workload::clock::Time;

use super::cluster::{Member, WARM_UP};
use super::replication::{Link, Stream, Uplink};
use super::{Host, State, World, ip_of};
use crate::plan::{Deployment, Topology};

/// The servers' clocks start here, since the Unix epoch.
const FIRST_MOMENT: Duration = Duration::from_secs(1_800_000_000);
/// The servers have been up for this long when the simulation starts.
const HEAD_START: Duration = Duration::from_secs(100);

pub struct Server {
    pub engine: Engine,
    /// The server that it is set to follow, also across a restart.
    pub upstream: Option<Host>,
    /// False is `replica-announced no`.
    pub is_announced: bool,
    /// Its replicas reach it through a tunnel, so they all seem to be on its own host.
    pub has_tunnel: bool,
    /// It has been taken out of the deployment for good.
    pub is_retired: bool,
    /// How long it takes to receive a full copy, and then to load it.
    pub sync_times: (Duration, Duration),
    pub(super) stream: Stream,
    pub(super) uplink: Option<Uplink>,
    /// The server that it last had a link to.
    pub(super) synced_from: Option<Host>,
    pub(super) links: Vec<Link>,
    pub(super) full_syncs: u64,
    pub(super) partial_syncs: u64,
    /// How many of the full ones were backups.
    pub(super) backups: u64,
    /// How often it was promoted by `REPLICAOF NO ONE`.
    pub(super) promotions: u64,
    pub(super) is_loading: bool,
    /// When it last loaded a snapshot, and when it has written each key since. Reads are left out.
    loaded_at: Time,
    written_at: HashMap<Vec<u8>, Time>,
    pub(super) cluster: Option<Member>,
    /// Its latest snapshot on disk, and the replication id and offset in it.
    pub saved: (Snapshot, u64, u64),
    pub clock_ahead: Duration,
}

/// What a server has after a restart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restored {
    Nothing,
    OldSnapshot,
    Everything,
}

impl Server {
    pub(super) fn clock(&self, now: Time) -> Duration {
        FIRST_MOMENT + self.clock_ahead + Duration::from_micros(now.0)
    }

    pub(super) fn load(&mut self, snapshot: &Snapshot, now: Time) {
        self.engine.restore(snapshot);
        (self.loaded_at, self.written_at) = (now, HashMap::new());
    }

    pub(super) fn note_writes(&mut self, changes: &[Change], now: Time) {
        self.written_at.extend(changes.iter().map(|it| (it.key().into(), now)));
    }

    /// `OBJECT IDLETIME`
    pub(super) fn idle_time(&self, key: &[u8], now: Time) -> Value {
        let since = self.written_at.get(key).copied().unwrap_or(self.loaded_at);
        let seconds = self.clock(now).as_secs().saturating_sub(self.clock(since).as_secs());
        if self.engine.has_key(key) { Value::Int(seconds as i64) } else { Value::Nil }
    }

    /// `CONFIG RESETSTAT`
    pub fn reset_statistics(&mut self) {
        (self.full_syncs, self.partial_syncs, self.backups, self.promotions) = (0, 0, 0, 0);
    }

    pub fn save(&mut self) {
        self.saved = (self.engine.snapshot(), self.stream.id, self.stream.offset);
    }
}

impl World {
    pub fn server(&mut self, host: Host) -> &mut Server {
        self.servers.get_mut(&host).expect("the host is a data server")
    }

    pub fn add_server(&mut self, upstream: Option<Host>) -> Host {
        let host = self.add_host();
        let server = Server {
            engine: Engine::default(),
            upstream,
            is_announced: true,
            has_tunnel: false,
            is_retired: false,
            sync_times: self.usual_sync_times(),
            stream: Stream::new(self.fresh_number()),
            uplink: None,
            synced_from: None,
            links: Vec::new(),
            full_syncs: 0,
            partial_syncs: 0,
            backups: 0,
            promotions: 0,
            is_loading: false,
            loaded_at: self.now,
            written_at: HashMap::new(),
            cluster: upstream.and_then(|it| self.servers[&it].cluster.clone()),
            saved: Default::default(),
            clock_ahead: self.some_time(0..4),
        };
        self.servers.insert(host, server);
        self.boot(host);
        self.every_second(host, |world, host| {
            if world.random.u8(..30) == 0 && !world.servers[&host].is_loading {
                world.server(host).save();
            }
            if world.deployment.evicts && world.servers[&host].upstream.is_none() {
                world.evict(host);
            }
            world.tend_replication(host);
            world.gossip(host);
        });
        host
    }

    pub fn usual_sync_times(&mut self) -> (Duration, Duration) {
        let size = self.deployment.data_size;
        (self.some_time(10..300) * size, self.some_time(1..50) * size)
    }

    pub fn restart_server(&mut self, host: Host, restored: Restored) {
        if self.servers[&host].is_retired {
            return;
        }
        self.start(host);
        let (id, now) = (self.fresh_number(), self.now);
        let server = self.server(host);
        if restored == Restored::Everything && !server.is_loading {
            server.save();
        } else if restored == Restored::Nothing {
            server.saved = Default::default();
        }
        let (snapshot, saved_id, offset) = &server.saved.clone();
        server.engine = Engine::default();
        server.load(snapshot, now);
        server.stream = Stream::new(id);
        if *offset > 0 {
            // A snapshot remembers its place in the stream, so that a partial sync can follow.
            server.stream.resume(*saved_id, *offset);
            if server.upstream.is_none() {
                server.stream.fork(id);
            }
        }
        (server.uplink, server.links, server.is_loading) = (None, Vec::new(), false);
        server.reset_statistics();
        server.cluster.iter_mut().for_each(|member| member.restart(now));
        if server.upstream.is_none() && restored != Restored::Everything {
            self.data = Data::PartlyLost;
        }
        self.boot(host);
        let is_cluster = self.servers[&host].cluster.is_some();
        self.recoveries.push(if is_cluster { now + WARM_UP } else { now });
        self.note(format!("server {host} starts, and restores: {restored:?}"));
    }

    fn boot(&mut self, host: Host) {
        let server = self.server(host);
        server.engine.set_read_only(server.upstream.is_some());
        server.engine.take_changes();
    }

    pub fn flush(&mut self, host: Host) {
        self.run_in_engine(host, &[b"FLUSHALL"]);
        self.data = Data::PartlyLost;
    }

    /// Removes every key that has a TTL.
    fn evict(&mut self, host: Host) {
        let keys: Vec<Vec<u8>> = self.servers[&host].engine.keys().map(Into::into).collect();
        for key in keys {
            if matches!(self.run_in_engine(host, &[b"PTTL", &key]), Value::Int(0..)) {
                self.run_in_engine(host, &[b"DEL", &key]);
            }
        }
    }

    pub fn retire(&mut self, host: Host) {
        self.stop(host, State::Crashed);
        self.server(host).is_retired = true;
    }

    /// Whether no other of a Cluster's first nodes is left. Without it, a client that is cut off while
    /// all the nodes that it knows are replaced would have no way to find the Cluster again.
    pub fn is_last_in_url(&self, host: Host) -> bool {
        let Deployment { topology, primaries, replicas, .. } = self.deployment;
        let first_nodes = self.servers.iter().take(primaries * (1 + replicas));
        topology == Topology::Cluster
            && first_nodes.filter(|(_, it)| !it.is_retired).map(|(it, _)| *it).eq([host])
    }

    /// Gives the address to an empty server that has long been up.
    pub fn swap_for_spare(&mut self, host: Host) {
        self.stop(host, State::Crashed);
        self.restart_server(host, Restored::Nothing);
        self.processes[host].started = Time(0);
    }

    /// Every key on the primaries. One that a broken-off migration has left on a node without its slot
    /// is beyond any client's reach, and does not count.
    pub fn keys(&mut self) -> Vec<String> {
        let (mut keys, now) = (Vec::new(), self.now);
        for host in self.primaries() {
            let server = self.server(host);
            server.engine.advance(server.clock(now));
            let server = &self.servers[&host];
            let is_served = |key: &&[u8]| {
                server.cluster.is_none() || self.owner_of(super::cluster::range_of(key)) == host
            };
            keys.extend(
                server
                    .engine
                    .keys()
                    .filter(is_served)
                    .map(|key| String::from_utf8_lossy(key).into_owned()),
            );
        }
        keys
    }

    pub(super) fn info(&self, host: Host) -> String {
        let (server, process) = (&self.servers[&host], &self.processes[host]);
        let head_start = if process.started == Time(0) { HEAD_START } else { Duration::ZERO };
        let uptime = server.clock(self.now).as_secs()
            - (server.clock(process.started) - head_start).as_secs();
        let mut info = format!(
            "redis_version:7.0.15\r\nrun_id:{:040x}\r\nuptime_in_seconds:{uptime}\r\nmaxmemory:{}\r\n\
             maxmemory_policy:{}\r\nloading:{}\r\nsync_full:{}\r\nsync_partial_ok:{}\r\n\
             tcp_port:6379\r\ncluster_enabled:{}\r\nrole:{}\r\nconnected_slaves:{}\r\n",
            process.run,
            if self.deployment.evicts { 1024 } else { 0 },
            if self.deployment.evicts { "volatile-lru" } else { "noeviction" },
            u8::from(server.is_loading),
            server.full_syncs,
            server.partial_syncs,
            u8::from(server.cluster.is_some()),
            if server.upstream.is_some() { "slave" } else { "master" },
            server.links.len(),
        );
        for (number, link) in server.links.iter().enumerate() {
            let (ip, port) = link.replica.map_or((ip_of(0), 0), |host| (ip_of(host), 6379));
            let ip = if server.has_tunnel { "127.0.0.1".into() } else { ip };
            let state = if link.is_online { "online" } else { "wait_bgsave" };
            let (offset, lag) = (link.acked, (self.now - link.acked_at).as_secs());
            let _ = write!(
                info,
                "slave{number}:ip={ip},port={port},state={state},offset={offset},lag={lag}\r\n"
            );
        }
        let Stream { id, earlier, offset, has_backlog, .. } = server.stream;
        let (earlier_id, earlier_end) = earlier.map_or((0, -1), |(id, end)| (id, end as i64 + 1));
        let _ = write!(
            info,
            "master_replid:{id:040x}\r\nmaster_replid2:{earlier_id:040x}\r\nmaster_repl_offset:{offset}\r\n\
             second_repl_offset:{earlier_end}\r\nrepl_backlog_active:{}\r\n",
            u8::from(has_backlog)
        );
        info
    }

    /// A command that was never called has no line.
    pub(super) fn command_statistics(&self, host: Host) -> String {
        let Server { full_syncs, partial_syncs, backups, promotions, .. } = self.servers[&host];
        let psyncs = full_syncs + partial_syncs - backups;
        let calls = [("sync", backups), ("psync", psyncs), ("replicaof", promotions)];
        let lines = calls.into_iter().filter(|(_, calls)| *calls > 0);
        lines.map(|(name, calls)| format!("cmdstat_{name}:calls={calls},usec=0\r\n")).collect()
    }
}
