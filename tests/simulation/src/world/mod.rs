//! Hosts, the network between them, and virtual time.
//!
//! The servers' behaviour is taken from Redis 7. `tests/quirks.rs` holds a real server to each
//! point of it that safety rests on.

mod address;
mod cluster;
mod commands;
mod network;
mod replication;
mod sentinel;
mod server;
mod trace;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use dlock_workload::check::Data;
use dlock_workload::clock::{Time, some_millis};
use dlock_workload::locks::WORKERS;
use fastrand::Rng;

pub use self::address::{ADDRESS, MovingAddress};

pub use self::cluster::RANGES;
pub use self::cluster::range_of;
use self::network::Network;
pub use self::network::{ConnectionId, Impairment, Inbound, Request};
pub use self::sentinel::SERVICE;
use self::sentinel::Sentinel;
pub use self::server::Restored;
use self::server::Server;
use crate::executor::Thread;
use crate::plan::{Deployment, Topology};

/// The last number of an IP address. Workers come first, then the bystander, then all servers.
pub type Host = usize;

/// The client that no fault strikes.
pub const BYSTANDER: Host = WORKERS;

type Action = Box<dyn FnOnce(&mut World) + Send>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Up,
    /// The process is gone, and its host refuses connections.
    Crashed,
    /// The host is gone too, and says nothing.
    Off,
}

pub struct Process {
    pub state: State,
    /// Is new after every start.
    pub run: u64,
    pub started: Time,
    /// How many faults are stopping the whole process, and only the application's thread.
    pub pauses: u32,
    pub blocks: u32,
}

pub struct World {
    pub now: Time,
    pub random: Rng,
    pub deployment: Deployment,
    pub processes: Vec<Process>,
    pub servers: BTreeMap<Host, Server>,
    pub sentinels: BTreeMap<Host, Sentinel>,
    pub address: MovingAddress,
    pub network: Network,
    /// What has happened to the deployment, for the timeline.
    pub notes: Vec<(Time, String)>,
    /// Each moment at which a server started, was promoted, or became known as the primary.
    pub recoveries: Vec<Time>,
    pub data: Data,
    /// How many have found something to strike.
    pub faults: usize,
    pub is_traced: bool,
    /// The highest that Sentinel or Cluster has used.
    epoch: u64,
    agenda: BTreeMap<(Time, u64), Action>,
    last_number: u64,
}

impl World {
    pub fn new(deployment: Deployment, random: Rng) -> Self {
        let mut world = Self {
            now: Time(0),
            random,
            deployment,
            processes: Vec::new(),
            servers: BTreeMap::new(),
            sentinels: BTreeMap::new(),
            address: MovingAddress::default(),
            network: Network::default(),
            notes: Vec::new(),
            recoveries: Vec::new(),
            data: Data::Kept,
            faults: 0,
            is_traced: false,
            epoch: 0,
            agenda: BTreeMap::new(),
            last_number: 0,
        };
        (0..=BYSTANDER).for_each(|_| _ = world.add_host());
        let primaries: Vec<_> = (0..deployment.primaries).map(|_| world.add_server(None)).collect();
        for &primary in &primaries {
            (0..deployment.replicas).for_each(|_| _ = world.add_server(Some(primary)));
        }
        match deployment.topology {
            Topology::Plain => world.address = MovingAddress::to(primaries[0]),
            Topology::Sentinel => (0..3).for_each(|_| _ = world.add_sentinel(primaries[0])),
            Topology::Cluster => world.form_cluster(&primaries),
            Topology::Quorum => {}
        }
        world
    }

    pub fn after(&mut self, delay: Duration, action: impl FnOnce(&mut Self) + Send + 'static) {
        let key = (self.now + delay, self.fresh_number());
        self.agenda.insert(key, Box::new(action));
    }

    pub fn after_some(
        &mut self,
        millis: Range<u64>,
        action: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let delay = some_millis(&mut self.random, millis);
        self.after(delay, action);
    }

    /// Moves on to the next thing that happens.
    pub fn step(&mut self) {
        if let Some(((time, _), action)) = self.agenda.pop_first() {
            self.now = time;
            action(self);
        }
    }

    pub fn note(&mut self, what: String) {
        if self.is_traced {
            println!("{:.4} {what}", self.now.0 as f64 / 1e6);
        }
        self.notes.push((self.now, what));
    }

    pub fn can_run(&self, thread: Thread) -> bool {
        let process = &self.processes[thread.host];
        self.is_running(thread.host)
            && process.run == thread.run
            && (thread.is_watchdog || process.blocks == 0)
    }

    pub fn is_up(&self, host: Host) -> bool {
        self.processes[host].state == State::Up
    }

    pub fn is_running(&self, host: Host) -> bool {
        self.is_up(host) && self.processes[host].pauses == 0
    }

    pub fn stop(&mut self, host: Host, state: State) {
        self.processes[host].state = state;
        if state == State::Crashed {
            self.reset_connections(host);
        }
    }

    pub fn start(&mut self, host: Host) {
        let run = self.fresh_number();
        let process = &mut self.processes[host];
        (process.state, process.run, process.started) = (State::Up, run, self.now);
    }

    /// The servers that clients should be using: one, or one for each shard or member.
    pub fn primaries(&self) -> Vec<Host> {
        match self.deployment.topology {
            Topology::Plain => vec![self.address.primary],
            Topology::Sentinel => vec![self.primary_by_sentinels()],
            Topology::Cluster => self.primaries_of_cluster(),
            Topology::Quorum => self.servers.keys().copied().collect(),
        }
    }

    /// The servers that are set to follow another.
    pub fn replicas(&self) -> Vec<Host> {
        let replicas =
            self.servers.iter().filter(|(_, it)| it.upstream.is_some() && !it.is_retired);
        replicas.map(|(host, _)| *host).collect()
    }

    pub fn name(&self, host: Host) -> String {
        let kind = if host <= BYSTANDER {
            "worker"
        } else if self.sentinels.contains_key(&host) {
            "Sentinel"
        } else {
            "server"
        };
        format!("{kind} {host}")
    }

    fn add_host(&mut self) -> Host {
        let run = self.fresh_number();
        self.processes.push(Process {
            state: State::Up,
            run,
            started: self.now,
            pauses: 0,
            blocks: 0,
        });
        self.processes.len() - 1
    }

    /// Calls `tick` about once a second, whenever the host is running.
    fn every_second(&mut self, host: Host, tick: fn(&mut Self, Host)) {
        self.after_some(950..1050, move |world| {
            if world.is_running(host) {
                tick(world, host);
            }
            world.every_second(host, tick);
        });
    }

    fn fresh_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

pub fn ip_of(host: Host) -> String {
    format!("10.0.0.{host}")
}
