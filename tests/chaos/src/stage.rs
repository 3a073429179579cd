//! The servers of one topology, and the ways to them that can be broken.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use dlock_testkit::{Deployment, Options, Proxy, Server, ServerBuilder, Topology, wait_until};
use dlock_workload::locks::WORKERS;

use crate::network::{Host, Network, Partition};

/// The seat, after those of the workers, of the client that no fault is aimed at.
pub const BYSTANDER: usize = WORKERS;
/// Below any server's group, which is its port.
const FIRST_CLIENT_GROUP: u32 = 10_000;

pub struct Stage {
    pub deployment: Deployment,
    /// For each seat, its own way to each URL. Empty under Sentinel and in a Cluster, where
    /// clients are told the addresses.
    pub doors: Vec<Vec<Proxy>>,
    /// Keeps a quorum's counter.
    store: Option<Server>,
    network: Option<Network>,
}

/// A primary and its replicas, at one moment.
pub struct Shard<'a> {
    pub primary: &'a Server,
    pub replicas: Vec<&'a Server>,
}

impl Stage {
    pub fn start(
        topology: Topology,
        options: Options,
        server: ServerBuilder,
        network: Option<Network>,
    ) -> anyhow::Result<Self> {
        let is_discovered = matches!(topology, Topology::Sentinel | Topology::Cluster);
        let network = network.filter(|_| is_discovered);
        let store = (topology == Topology::Quorum).then(|| server.start()).transpose()?;
        let server = if network.is_some() { server.own_group() } else { server };
        let deployment = Deployment::start_with(topology, &options.server(server))?;
        let mut doors = Vec::new();
        for _ in (0..=BYSTANDER).filter(|_| !is_discovered) {
            let primaries = deployment.primaries()?.into_iter();
            doors.push(primaries.map(|it| Proxy::start(it.port())).collect::<Result<_, _>>()?);
        }
        Ok(Self { deployment, doors, store, network })
    }

    pub fn urls_for(&self, seat: usize) -> Vec<String> {
        match self.doors.get(seat) {
            Some(doors) => doors.iter().map(Proxy::url).collect(),
            None => self.deployment.urls(),
        }
    }

    /// This program again, as the client in this seat.
    pub fn command_for(&self, seat: usize) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        if self.network.is_some() {
            command.gid(client(seat).group);
        }
        Ok(command)
    }

    pub fn store_url(&self) -> Option<String> {
        self.store.as_ref().map(Server::url)
    }

    pub fn sentinels(&self) -> &[Server] {
        self.deployment.as_sentinel().map_or(&[], |it| it.sentinels())
    }

    /// The servers that keep `key`. Of a quorum, that is one member.
    pub fn shard_of(&self, key: &str) -> dlock_testkit::Result<Shard<'_>> {
        let deployment = &self.deployment;
        let (primary, replicas) =
            match (deployment.as_replicated(), deployment.as_sentinel(), deployment.as_cluster()) {
                (Some(replicated), ..) => (replicated.primary(), replicated.replicas()),
                (_, Some(sentinel), _) => (sentinel.primary()?, sentinel.replicas()?),
                (.., Some(cluster)) => {
                    let slot = cluster.slot_of(key);
                    (cluster.primary_of(slot)?, cluster.replicas_of(slot)?)
                }
                _ => {
                    let servers = deployment.servers();
                    (&servers[key.bytes().map(usize::from).sum::<usize>() % servers.len()], vec![])
                }
            };
        Ok(Shard { primary, replicas })
    }

    /// Waits until most Sentinels or Cluster nodes no longer name `old` as a primary.
    pub fn wait_until_deposed(&self, old: &Server, limit: Duration) -> dlock_testkit::Result<()> {
        wait_until("a new primary", limit, || Ok(!self.deployment.primaries()?.contains(&old)))
    }

    /// The links for one fault to strike: that of one server if they are shared, and otherwise
    /// any of the workers' and the replicas' own.
    pub fn some_links(&self, random: &mut fastrand::Rng) -> Vec<&Proxy> {
        if let Some(shared) = random.choice(self.deployment.proxies()) {
            return vec![shared];
        }
        let mut links: Vec<_> = self.doors[..WORKERS].iter().flatten().collect();
        links.extend(self.replication_links());
        random.shuffle(&mut links);
        links.truncate(random.usize(1..=links.len()));
        links
    }

    /// The links that carry replication and nothing else.
    pub fn replication_links(&self) -> Vec<&Proxy> {
        let Some(replicated) = self.deployment.as_replicated() else { return Vec::new() };
        replicated.replicas().into_iter().flat_map(|replica| replicated.link(replica)).collect()
    }

    /// Cuts these servers and the clients in these seats off from all others.
    pub fn isolate(&self, servers: &[&Server], seats: &[usize]) -> anyhow::Result<Partition> {
        let all_servers = self.deployment.servers().iter().chain(self.sentinels());
        let (inside, outside): (Vec<_>, Vec<_>) = all_servers.partition(|it| servers.contains(it));
        let other_seats: Vec<_> = (0..=BYSTANDER).filter(|seat| !seats.contains(seat)).collect();
        self.partition(&self.hosts(&inside, seats), &self.hosts(&outside, &other_seats))
    }

    /// Cuts two servers off from each other, and from nobody else.
    pub fn separate(&self, one: &Server, other: &Server) -> anyhow::Result<Partition> {
        self.partition(&self.hosts(&[one], &[]), &self.hosts(&[other], &[]))
    }

    fn partition(&self, left: &[Host], right: &[Host]) -> anyhow::Result<Partition> {
        self.network.context("this stage has no network of its own")?.partition(left, right)
    }

    fn hosts(&self, servers: &[&Server], seats: &[usize]) -> Vec<Host> {
        let host = |server: &&Server| {
            let mut ports = vec![server.port(), server.bus_port()];
            ports.extend(self.deployment.proxy_of(server).map(Proxy::port));
            Host { group: server.port().into(), ports }
        };
        servers.iter().map(host).chain(seats.iter().copied().map(client)).collect()
    }
}

fn client(seat: usize) -> Host {
    Host { group: FIRST_CLIENT_GROUP + seat as u32, ports: Vec::new() }
}
