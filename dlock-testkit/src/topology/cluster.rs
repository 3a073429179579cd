use std::time::{Duration, Instant};

use super::{
    Migration, Options,
    nodes::{Nodes, all_running, node_parameters, prevailing, running},
    replication::{are_confirming, is_primary},
    slots::{self, SLOTS, SlotRange, slot_map},
};
use crate::{
    Error, Result, Server,
    wait::{PATIENCE, wait_for},
    wait_until,
};

const PRIMARIES: usize = 3;
/// A node gives up a manual failover after 5 s, and tells nobody.
const MANUAL_FAILOVER_RETRY: Duration = Duration::from_secs(6);

/// A Cluster of three primaries, which start with a third of the slots each.
#[derive(Debug)]
pub struct Cluster {
    pub(super) nodes: Nodes,
    /// The node id of each server.
    ids: Vec<String>,
}

impl Cluster {
    /// Starts a Cluster with this many replicas for each primary, and returns once it is
    /// [settled](Self::wait_until_settled). That takes 2 s or more: a new node refuses writes so long.
    pub fn start(replicas: usize) -> Result<Self> {
        Self::start_with(&Options::default().replicas(replicas))
    }

    /// Starts a Cluster of another shape.
    pub fn start_with(options: &Options) -> Result<Self> {
        let stock = (options.server.clone())
            .config("cluster-enabled", "yes")
            .config("cluster-allow-replica-migration", "no");
        let hurried = (stock.clone())
            .config("cluster-node-timeout", options.failure_timeout.as_millis())
            // With a short timeout, replicas would soon count as too stale to take over.
            .config("cluster-replica-validity-factor", 0)
            // CLUSTER SLOTS hides a replica until something has been replicated to it.
            .config("repl-ping-replica-period", 1);
        let settings = if options.stock_timeouts { stock } else { hurried };
        let count = PRIMARIES * (1 + options.replicas);
        let nodes = Nodes::start(count, &options.clone().server(settings))?;
        let ids = nodes.servers.iter().map(|server| server.query(&["CLUSTER", "MYID"]));
        let cluster = Self { ids: ids.collect::<Result<_>>()?, nodes };
        cluster.announce_proxies()?;
        cluster.deal_slots()?;
        cluster.introduce_nodes()?;
        cluster.attach_replicas()?;
        cluster.wait_until_settled()?;
        Ok(cluster)
    }

    fn announce_proxies(&self) -> Result<()> {
        let setting = match self.nodes.settings.has_tls() {
            true => "cluster-announce-tls-port",
            false => "cluster-announce-port",
        };
        for (server, proxy) in self.servers().iter().zip(&self.nodes.proxies) {
            server.set_config("cluster-announce-bus-port", server.bus_port())?;
            server.set_config(setting, proxy.port())?;
            // Before version 7, a node goes on calling itself by the port that it started with.
            if server.version().major < 7 {
                server.restart()?;
            }
        }
        Ok(())
    }

    fn deal_slots(&self) -> Result<()> {
        let slots: Vec<u16> = (0..SLOTS).collect();
        for (primary, share) in
            self.servers().iter().zip(slots.chunks(slots.len().div_ceil(PRIMARIES)))
        {
            redis::cmd("CLUSTER").arg("ADDSLOTS").arg(share).exec(&mut primary.connection()?)?;
        }
        Ok(())
    }

    /// Every pair meets directly, with epochs that differ: gossip is slow to work out either.
    fn introduce_nodes(&self) -> Result<()> {
        for (epoch, server) in (1..).zip(self.servers()) {
            server.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &u32::to_string(&epoch)])?;
        }
        wait_until("the nodes to meet", PATIENCE, || {
            let mut all_met = true;
            for server in self.servers() {
                let known: String = server.query(&["CLUSTER", "NODES"])?;
                for (other, id) in self.servers().iter().zip(&self.ids) {
                    // Asking again is harmless, and a handshake can time out on a busy machine.
                    if !known.lines().any(|line| line.starts_with(id)) {
                        let port = self.nodes.public_port(other).to_string();
                        let bus = other.bus_port().to_string();
                        server.query::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus])?;
                        all_met = false;
                    }
                }
            }
            Ok(all_met)
        })
    }

    fn attach_replicas(&self) -> Result<()> {
        let primaries = self.ids[..PRIMARIES].iter().cycle();
        let mut pairs = self.servers()[PRIMARIES..].iter().zip(primaries);
        pairs.try_for_each(|(replica, primary)| replica.query(&["CLUSTER", "REPLICATE", primary]))
    }

    /// A `redis-cluster://` URL that names every node.
    pub fn url(&self) -> String {
        let ports: Vec<u16> = self.servers().iter().map(|it| self.nodes.public_port(it)).collect();
        format!(
            "{}?{}",
            self.nodes.settings.url("-cluster", ports[0]),
            node_parameters(&ports[1..])
        )
    }

    /// All nodes, the first three primaries first.
    pub fn servers(&self) -> &[Server] {
        &self.nodes.servers
    }

    /// The slot of `key`, minding its hash tag.
    pub fn slot_of(&self, key: impl AsRef<[u8]>) -> u16 {
        slots::slot_of(key.as_ref())
    }

    /// The nodes that serve slots, according to most running nodes.
    pub fn primaries(&self) -> Result<Vec<&Server>> {
        let map = prevailing(self.servers(), slot_map)?;
        Ok(self.servers_whose_id(|id| map.iter().any(|range| range.primary == *id)))
    }

    /// The node that serves `slot`, according to most running nodes.
    pub fn primary_of(&self, slot: u16) -> Result<&Server> {
        self.with_id(&self.range_of(slot)?.primary)
    }

    /// The replicas of that node, but for those known to have failed.
    pub fn replicas_of(&self, slot: u16) -> Result<Vec<&Server>> {
        let range = self.range_of(slot)?;
        Ok(self.servers_whose_id(|id| range.replicas.contains(id)))
    }

    /// Has a replica take over `slot`'s primary with `CLUSTER FAILOVER`, which loses no write, and
    /// returns it once the Cluster has settled.
    pub fn failover(&self, slot: u16) -> Result<&Server> {
        self.have_heir_take_over(slot, &["CLUSTER", "FAILOVER"])
    }

    /// Like [`failover`](Self::failover), with `FORCE`: the replica does not wait for the primary's
    /// last writes, and the primary takes more of them until it hears of the election.
    pub fn force_failover(&self, slot: u16) -> Result<&Server> {
        self.have_heir_take_over(slot, &["CLUSTER", "FAILOVER", "FORCE"])
    }

    fn have_heir_take_over(&self, slot: u16, command: &[&str]) -> Result<&Server> {
        let heir = self.heir_of(slot)?;
        let mut asked: Option<Instant> = None;
        wait_until("the replica to take over", PATIENCE, || {
            if asked.is_none_or(|asked| asked.elapsed() > MANUAL_FAILOVER_RETRY) {
                asked = Some(Instant::now());
                heir.query::<()>(command)?;
            }
            is_primary(heir)
        })?;
        self.wait_until_settled()?;
        Ok(heir)
    }

    /// Kills `slot`'s primary, and returns the new one once the Cluster is up again.
    /// The old one stays dead until it is [restarted](Server::restart).
    pub fn crash_failover(&self, slot: u16) -> Result<&Server> {
        self.heir_of(slot)?;
        let old = self.primary_of(slot)?;
        old.kill()?;
        self.wait_for_successor(slot, old)
    }

    /// Waits until the running nodes are up and agree that a node other than `old` serves `slot`,
    /// and returns that node.
    pub fn wait_for_successor(&self, slot: u16, old: &Server) -> Result<&Server> {
        wait_for("the slot to get a new primary", PATIENCE, || {
            let primary = self.primary_of(slot)?;
            Ok((primary != old && self.agreed_map()?.is_some()).then_some(primary))
        })
    }

    /// Moves `slot` and its keys to `target`, and returns once every running node knows.
    pub fn migrate(&self, slot: u16, target: &Server) -> Result<()> {
        self.begin_migration(slot, target)?.finish()
    }

    /// Marks `slot` as on its way to `target`, another primary, and moves no key yet.
    pub fn begin_migration<'a>(&'a self, slot: u16, target: &'a Server) -> Result<Migration<'a>> {
        Migration::begin(self, slot, target)
    }

    /// Waits until the running nodes are up and agree on who serves each slot, and every running
    /// replica is listed in `CLUSTER SLOTS` and confirms writes.
    pub fn wait_until_settled(&self) -> Result<()> {
        wait_until("the Cluster to settle", PATIENCE, || {
            let Some(map) = self.agreed_map()? else { return Ok(false) };
            let listed = self.servers_whose_id(|id| map.iter().any(|it| it.replicas.contains(id)));
            if !all_running(self.servers(), |it| Ok(listed.contains(&it) != is_primary(it)?))? {
                return Ok(false);
            }
            all_running(self.servers(), |server| {
                let id = self.id_of(server)?;
                let Some(range) = map.iter().find(|it| it.primary == id) else { return Ok(true) };
                let replicas = self.servers_whose_id(|id| range.replicas.contains(id));
                are_confirming(server, &running(replicas))
            })
        })
    }

    /// The slot map, if every running node is up and has it, and its primaries are running.
    pub(super) fn agreed_map(&self) -> Result<Option<Vec<SlotRange>>> {
        let map = prevailing(self.servers(), slot_map)?;
        let is_served =
            map.iter().all(|it| self.with_id(&it.primary).is_ok_and(Server::is_running));
        let is_agreed = all_running(self.servers(), |server| {
            let info: String = server.query(&["CLUSTER", "INFO"])?;
            Ok(info.contains("cluster_state:ok") && slot_map(server)? == map)
        })?;
        Ok((is_served && is_agreed).then_some(map))
    }

    fn range_of(&self, slot: u16) -> Result<SlotRange> {
        let map = prevailing(self.servers(), slot_map)?;
        let range = map.into_iter().find(|range| range.slots.contains(&slot));
        range.ok_or_else(|| Error::invalid(format!("no node serves slot {slot}")))
    }

    fn heir_of(&self, slot: u16) -> Result<&Server> {
        let heir = running(self.replicas_of(slot)?).pop();
        heir.ok_or_else(|| Error::invalid("no replica is running that could take over"))
    }

    pub(super) fn id_of(&self, server: &Server) -> Result<&str> {
        Ok(&self.ids[self.nodes.index_of(server)?])
    }

    fn with_id(&self, id: &str) -> Result<&Server> {
        let server = self.servers_whose_id(|ours| ours == id).pop();
        server.ok_or_else(|| Error::invalid(format!("node {id} was not started here")))
    }

    fn servers_whose_id(&self, matches: impl Fn(&String) -> bool) -> Vec<&Server> {
        let pairs = self.servers().iter().zip(&self.ids);
        pairs.filter(|(_, id)| matches(id)).map(|(server, _)| server).collect()
    }
}
