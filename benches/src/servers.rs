//! The servers of one setting: where they are, the stock they keep, and the work they do.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Div;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dlock_testkit::{Binary, Deployment, Options, Proxy, Server};
use itertools::Itertools;
use redis::InfoDict;

use crate::protocol::{Connect, Endpoints, Library, NO_WAIT_USER, STOCK_KEY, Topology};

/// More than any run can sell, so that every turn both reads and writes.
const FULL_STOCK: usize = 1_000_000_000;
/// Long, so that a busy machine causes no failover.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Servers {
    deployment: Deployment,
    endpoints: Endpoints,
}

/// Work done by all the servers together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    /// With those that scripts run.
    pub commands: f64,
    pub script_calls: f64,
    pub script_seconds: f64,
}

pub fn server_version() -> Result<String> {
    let binary = Binary::find()?;
    Ok(format!("{} {}", if binary.is_valkey() { "Valkey" } else { "Redis" }, binary.version()))
}

impl Servers {
    pub fn start(topology: Topology, latency: Duration) -> Result<Self> {
        let (shape, replicas) = match topology {
            Topology::Single => (dlock_testkit::Topology::Single, 0),
            Topology::Replica => (dlock_testkit::Topology::Replicated, 1),
            Topology::Sentinel => (dlock_testkit::Topology::Sentinel, 1),
            Topology::Cluster => (dlock_testkit::Topology::Cluster, 0),
            Topology::Quorum => (dlock_testkit::Topology::Quorum, 0),
        };
        let options = Options::default().replicas(replicas).failure_timeout(FAILURE_TIMEOUT);
        let options = if latency.is_zero() { options } else { options.proxied() };
        let deployment = Deployment::start_with(shape, &options)?;
        deployment.proxies().iter().for_each(|proxy| proxy.set_latency(latency));
        let rights = ["on", "nopass", "~*", "&*", "+@all", "-wait"];
        for server in deployment.servers() {
            server.query::<()>(&[&["ACL", "SETUSER", NO_WAIT_USER][..], &rights].concat())?;
        }

        let address = |server: &Server| {
            let port = deployment.proxy_of(server).map_or(server.port(), Proxy::port);
            SocketAddr::from((Ipv4Addr::LOCALHOST, port))
        };
        let primaries_first = deployment.primaries()?.into_iter().chain(deployment.servers());
        let endpoints = Endpoints {
            topology,
            urls: deployment.urls(),
            addresses: primaries_first.map(address).unique().collect(),
            store: address(owner(&deployment, STOCK_KEY)?),
        };
        Ok(Self { deployment, endpoints })
    }

    /// Sets a `volatile-*` policy, with a limit that no run reaches.
    pub fn allow_eviction(&self) -> Result<()> {
        for server in self.deployment.servers() {
            server.set_config("maxmemory", "4gb")?;
            server.set_config("maxmemory-policy", "volatile-lru")?;
        }
        Ok(())
    }

    /// A request for `library`'s own defaults.
    pub fn connection(&self, library: Library, clients: usize) -> Connect {
        let endpoints = self.endpoints.clone();
        Connect { library, endpoints, clients, lease_ms: None, retry_ms: None }
    }

    pub fn restock(&self) -> Result<()> {
        let store = owner(&self.deployment, STOCK_KEY)?;
        Ok(store.query(&["SET", STOCK_KEY, &FULL_STOCK.to_string()])?)
    }

    /// Fails unless the stock is exactly `sold` less than at the last restock.
    pub fn check_sold(&self, sold: usize) -> Result<()> {
        let left: usize = owner(&self.deployment, STOCK_KEY)?.query(&["GET", STOCK_KEY])?;
        ensure!(
            left + sold == FULL_STOCK,
            "{sold} were sold, but the stock fell by {}",
            FULL_STOCK - left
        );
        Ok(())
    }

    pub fn hash_fields(&self, key: &str) -> Result<Vec<String>> {
        Ok(owner(&self.deployment, key)?.query(&["HKEYS", key])?)
    }

    pub fn count_keys_containing(&self, text: &str) -> Result<usize> {
        Ok(self.deployment.keys(&format!("*{text}*"))?.len())
    }

    /// Spares later runs the cost of many keys expiring. With the record of its term gone too, dlock
    /// would pause.
    pub fn flush(&self) -> Result<()> {
        for primary in self.deployment.primaries()? {
            let mut deletions = redis::pipe();
            for key in primary.keys("*")?.iter().filter(|key| !key.contains(":term")) {
                deletions.cmd("UNLINK").arg(key);
            }
            deletions.cmd("PING").exec(&mut primary.connection()?)?;
        }
        Ok(())
    }

    /// Watches the servers for `time`.
    pub fn usage_per_second(&self, time: Duration) -> Result<Usage> {
        let before = self.usage_so_far()?;
        let start = Instant::now();
        thread::sleep(time);
        let after = self.usage_so_far()?;
        Ok(after.combine(before, |after, before| after - before) / start.elapsed().as_secs_f64())
    }

    fn usage_so_far(&self) -> Result<Usage> {
        self.deployment.servers().iter().try_fold(Usage::default(), |total, server| {
            Ok(total.combine(Usage::of(server)?, |total, one| total + one))
        })
    }
}

fn owner<'a>(deployment: &'a Deployment, key: &str) -> Result<&'a Server> {
    Ok(match deployment.as_cluster() {
        Some(cluster) => cluster.primary_of(cluster.slot_of(key))?,
        None => deployment.primaries()?[0],
    })
}

impl Usage {
    fn of(server: &Server) -> Result<Self> {
        let info: InfoDict = server.query(&["INFO", "all"])?;
        let number = |field| info.get::<f64>(field).with_context(|| format!("INFO lacks {field}"));
        // Each line reads `calls=3,usec=45,...`, and is absent until the first call.
        let scripts = ["cmdstat_eval", "cmdstat_evalsha"].map(|line| info.get::<String>(line));
        let total = |prefix| {
            let parts = scripts.iter().flatten().flat_map(|line| line.split(','));
            parts.filter_map(|part| part.strip_prefix(prefix)?.parse::<f64>().ok()).sum::<f64>()
        };
        Ok(Self {
            cpu_seconds: number("used_cpu_user")? + number("used_cpu_sys")?,
            commands: number("total_commands_processed")?,
            script_calls: total("calls="),
            script_seconds: total("usec=") / 1e6,
        })
    }

    fn combine(self, other: Self, operation: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            cpu_seconds: operation(self.cpu_seconds, other.cpu_seconds),
            commands: operation(self.commands, other.commands),
            script_calls: operation(self.script_calls, other.script_calls),
            script_seconds: operation(self.script_seconds, other.script_seconds),
        }
    }
}

impl Div<f64> for Usage {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        self.combine(self, |amount, _| amount / divisor)
    }
}
