use std::{collections::HashMap, time::Duration};

use super::{
    Options,
    nodes::{Nodes, all_running, node_parameters, prevailing, running},
    replication::{are_confirming, follow, is_primary},
};
use crate::{
    Error, Result, Server, ServerBuilder,
    server::quoted,
    wait::{PATIENCE, wait_for},
    wait_until,
};

const SENTINELS: usize = 3;
/// Long enough for a promotion on a busy machine. A split vote costs twice this.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// A Sentinel's description of one server.
type Report = HashMap<String, String>;

/// A primary and its replicas, watched by three Sentinels, of which two can start a failover.
#[derive(Debug)]
pub struct Sentinel {
    sentinels: Vec<Server>,
    settings: Box<ServerBuilder>,
    pub(super) nodes: Nodes,
}

impl Sentinel {
    /// The name under which the Sentinels know the primary.
    pub const SERVICE: &str = "dlock";

    /// Starts a primary with one replica, and returns once it is [settled](Self::wait_until_settled).
    pub fn start() -> Result<Self> {
        Self::start_with(&Options::default())
    }

    /// Starts a deployment of another shape.
    pub fn start_with(options: &Options) -> Result<Self> {
        let nodes = Nodes::start(1 + options.replicas, options)?;
        for (server, proxy) in nodes.servers.iter().zip(&nodes.proxies) {
            server.set_config("replica-announce-port", proxy.port())?;
        }
        let (primary, replicas) = (&nodes.servers[0], nodes.all_but(&nodes.servers[0]));
        let port = nodes.public_port(primary);
        replicas.iter().try_for_each(|replica| follow(replica, port))?;
        // Sentinels look for replicas as they start, and then only every 10 s.
        wait_until("the replicas to confirm writes", PATIENCE, || {
            are_confirming(primary, &replicas)
        })?;

        let mut directives = vec![("monitor", format!("127.0.0.1 {port} 2"))];
        let hurried = [
            ("down-after-milliseconds", options.failure_timeout.as_millis().to_string()),
            ("failover-timeout", FAILOVER_TIMEOUT.as_millis().to_string()),
            ("parallel-syncs", nodes.servers.len().to_string()),
        ];
        directives.extend(hurried.into_iter().filter(|_| !options.stock_timeouts));
        directives.extend(options.server.password.iter().map(|it| ("auth-pass", quoted(it))));
        let settings = directives.iter().fold(options.server.for_sentinel(), |it, (key, value)| {
            it.config("sentinel", format!("{key} {} {value}", Self::SERVICE))
        });
        let sentinels = (0..SENTINELS).map(|_| settings.start()).collect::<Result<Vec<_>>>()?;
        introduce(&sentinels, port)?;

        let deployment = Self { sentinels, settings: settings.into(), nodes };
        deployment.wait_until_settled()?;
        Ok(deployment)
    }

    /// A `redis-sentinel://` URL that names all the Sentinels and the service.
    pub fn url(&self) -> String {
        let ports: Vec<u16> = self.sentinels.iter().map(Server::port).collect();
        let first = self.nodes.settings.url("-sentinel", ports[0]);
        format!("{first}?sentinelServiceName={}&{}", Self::SERVICE, node_parameters(&ports[1..]))
    }

    /// The data servers, the first primary first.
    pub fn servers(&self) -> &[Server] {
        &self.nodes.servers
    }

    /// The Sentinels.
    pub fn sentinels(&self) -> &[Server] {
        &self.sentinels
    }

    /// Starts one more Sentinel, which is the caller's and not among [`sentinels`](Self::sentinels).
    /// It is told of the first primary, and meets the others there within seconds.
    pub fn start_sentinel(&self) -> Result<Server> {
        self.settings.start()
    }

    /// The server that most running Sentinels name as the primary.
    pub fn primary(&self) -> Result<&Server> {
        self.nodes.at_public_port(prevailing(&self.sentinels, named_port)?)
    }

    /// The data servers other than the primary, dead or alive.
    pub fn replicas(&self) -> Result<Vec<&Server>> {
        Ok(self.nodes.all_but(self.primary()?))
    }

    /// Forces a failover with `SENTINEL FAILOVER`, and returns the new primary once every running
    /// Sentinel names it.
    ///
    /// The old primary takes writes for some 10 s more, until the Sentinels demote it or
    /// [`demote_deposed`](Self::demote_deposed) does.
    pub fn failover(&self) -> Result<&Server> {
        let old = self.primary_with_heir()?;
        let leader = *running(&self.sentinels).first().ok_or(Error::invalid("no Sentinel runs"))?;
        wait_until("a Sentinel to promote a replica", PATIENCE, || {
            // Read in this order, a failover that ends in between is not taken for none at all.
            let is_busy = primary_report(leader)?["flags"].contains("failover_in_progress");
            let is_promoted = named_port(leader)? != self.nodes.public_port(old);
            if !is_busy && !is_promoted {
                leader.query::<()>(&["SENTINEL", "FAILOVER", Self::SERVICE])?;
            }
            Ok(is_promoted)
        })?;
        self.wait_for_successor(old)
    }

    /// Kills the primary, and returns the new one once every running Sentinel names it.
    /// The old one stays dead until it is [restarted](Server::restart).
    pub fn crash_failover(&self) -> Result<&Server> {
        let old = self.primary_with_heir()?;
        old.kill()?;
        self.wait_for_successor(old)
    }

    /// Waits until every running Sentinel names the same primary, other than `old`, and returns it.
    pub fn wait_for_successor(&self, old: &Server) -> Result<&Server> {
        wait_for("the Sentinels to name a new primary", PATIENCE, || {
            let primary = self.primary()?;
            let port = self.nodes.public_port(primary);
            let agreed = all_running(&self.sentinels, |it| Ok(named_port(it)? == port))?;
            Ok((agreed && primary != old).then_some(primary))
        })
    }

    /// Points the running servers at the primary now, which the Sentinels take 10 s or more to do
    /// for a deposed one. Call it between failovers, not during one.
    pub fn demote_deposed(&self) -> Result<()> {
        let primary = self.primary()?;
        let port = self.nodes.public_port(primary);
        running(self.nodes.all_but(primary)).into_iter().try_for_each(|it| follow(it, port))
    }

    /// Waits until the running servers replicate from one primary, and the running Sentinels know
    /// them and each other, so that a failover can begin.
    pub fn wait_until_settled(&self) -> Result<()> {
        wait_until("the Sentinel deployment to settle", PATIENCE, || self.is_settled())
    }

    /// Like [`wait_until_settled`](Self::wait_until_settled), but lets any failover end and then
    /// [demotes](Self::demote_deposed) the old primary. For after a fault that may have caused one.
    pub fn restore(&self) -> Result<()> {
        wait_until("the Sentinel deployment to recover", PATIENCE, || {
            let primary = self.primary()?;
            let port = self.nodes.public_port(primary);
            let is_calm = |it: &Server| Ok(healthy(&[primary_report(it)?], port).is_some());
            // In this order, a replica that is being promoted is not taken for a deposed primary.
            if !all_running(self.nodes.all_but(primary), |it| Ok(!is_primary(it)?))?
                && all_running(&self.sentinels, is_calm)?
            {
                self.demote_deposed()?;
            }
            self.is_settled()
        })
    }

    fn is_settled(&self) -> Result<bool> {
        let primary = self.primary()?;
        let replicas = running(self.nodes.all_but(primary));
        Ok(primary.is_running()
            && is_primary(primary)?
            && all_running(&self.sentinels, |it| self.is_informed(it, primary, &replicas))?
            && are_confirming(primary, &replicas)?)
    }

    fn is_informed(
        &self,
        sentinel: &Server,
        primary: &Server,
        replicas: &[&Server],
    ) -> Result<bool> {
        let list = |what| sentinel.query::<Vec<Report>>(&["SENTINEL", what, Self::SERVICE]);
        let (known_replicas, known_peers) = (list("REPLICAS")?, list("SENTINELS")?);
        let known_primary = [primary_report(sentinel)?];
        // A Sentinel promotes only a replica whose INFO it has read, which gives it the run id.
        let is_eligible = |replica: &&Server| {
            healthy(&known_replicas, self.nodes.public_port(replica))
                .is_some_and(|report| !report["runid"].is_empty())
        };
        let mut peers = running(&self.sentinels).into_iter().filter(|peer| *peer != sentinel);
        Ok(healthy(&known_primary, self.nodes.public_port(primary)).is_some()
            && replicas.iter().all(is_eligible)
            && peers.all(|peer| healthy(&known_peers, peer.port()).is_some()))
    }

    fn primary_with_heir(&self) -> Result<&Server> {
        if running(self.replicas()?).is_empty() {
            return Err(Error::invalid("no replica is running that could take over"));
        }
        self.primary()
    }
}

fn named_port(sentinel: &Server) -> Result<u16> {
    let (_host, port): (String, u16) =
        sentinel.query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Sentinel::SERVICE])?;
    Ok(port)
}

fn primary_report(sentinel: &Server) -> Result<Report> {
    sentinel.query(&["SENTINEL", "MASTER", Sentinel::SERVICE])
}

/// The report on the server at `port`, unless it is missing or shows trouble.
fn healthy(reports: &[Report], port: u16) -> Option<&Report> {
    let troubles = ["s_down", "disconnected", "failover_in_progress"];
    let report = reports.iter().find(|report| report["port"] == port.to_string())?;
    report["flags"].split(',').all(|flag| !troubles.contains(&flag)).then_some(report)
}

/// Hands each Sentinel the greetings of the others, which would otherwise take 2 s to come.
fn introduce(sentinels: &[Server], primary_port: u16) -> Result<()> {
    for sender in sentinels {
        let id: String = sender.query(&["SENTINEL", "MYID"])?;
        let (port, service) = (sender.port(), Sentinel::SERVICE);
        let hello = format!("127.0.0.1,{port},{id},0,{service},127.0.0.1,{primary_port},0");
        for receiver in sentinels.iter().filter(|receiver| *receiver != sender) {
            receiver.query::<()>(&["PUBLISH", "__sentinel__:hello", &hello])?;
        }
    }
    Ok(())
}
