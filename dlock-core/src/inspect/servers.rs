//! What the servers say about themselves.

use std::time::{Duration, SystemTime};

use futures::future::join_all;

use crate::backend::Command;
use crate::driver::{Call, ServerState, parse_time};
use crate::target::Address;
use crate::{Client, Error, Result};

/// One primary, or one member of a quorum, as [`Client::servers`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerReport {
    /// Where it listens.
    pub address: String,
    /// How many replicas each grant waits for: 0, unless the builder was given a number.
    pub required_replicas: u32,
    /// The fastest of a few round trips, and the server's clock just after the last.
    pub timing: Result<(Duration, SystemTime)>,
    /// What its `INFO` says.
    pub facts: Result<ServerFacts>,
    /// Its term, if one has begun.
    pub term: Option<TermReport>,
    /// `Ok` if it could grant a lock right now, and otherwise why not.
    pub grants: Result<()>,
    /// How long Sentinel or Cluster waits before it replaces a dead primary, where that can be read.
    pub failure_timeout: Option<Duration>,
}

/// What matters to locks in a server's `INFO`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerFacts {
    /// `Redis`, `Valkey` or `Kvrocks`, a space, and its version.
    pub product: String,
    /// Whether it is a node of a Cluster.
    pub is_cluster: bool,
    /// Its `maxmemory-policy`, if it may evict keys.
    pub eviction: Option<String>,
    /// Whether it keeps an append-only file.
    pub appends_to_file: bool,
    /// How many replicas confirm its writes.
    pub replicas: u32,
    /// Whether it hides its replicas or refuses to wait for them. Any failover then pauses new locks
    /// as a loss of data does.
    pub hides_replicas: bool,
}

/// A server's present spell as the primary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TermReport {
    /// A random number that names it.
    pub id: u64,
    /// How long ago it began.
    pub age: Duration,
    /// For how much longer holds are trusted for seconds at a time, since a replica has left.
    pub doubt_left: Duration,
}

/// Looking at the servers.
impl Client {
    /// Asks every server that has locks about itself.
    pub async fn servers(&self) -> Vec<ServerReport> {
        join_all(self.driver().addresses().iter().map(|address| self.report(address))).await
    }

    async fn report(&self, address: &Address) -> ServerReport {
        let driver = self.driver();
        let shows_info = driver.call_server(address, Call::read(Command::new("INFO"))).await;
        let ServerState {
            info,
            term,
            confirming_replicas,
            cannot_confirm,
            grants,
            failure_timeout,
        } = driver.server_state(address).await;
        let is_cluster = info.as_ref().is_some_and(|info| info.is_cluster);
        let node_timeout = if is_cluster { self.node_timeout(address).await } else { None };
        let facts =
            shows_info.and(info.ok_or_else(|| Error::unexpected_reply("INFO"))).map(|info| {
                ServerFacts {
                    product: info.product,
                    is_cluster: info.is_cluster,
                    eviction: info.eviction,
                    appends_to_file: info.appends_to_file,
                    replicas: confirming_replicas as u32,
                    hides_replicas: cannot_confirm,
                }
            });
        ServerReport {
            address: address.to_string(),
            required_replicas: driver.settings.replicas.unwrap_or(0),
            timing: self.time(address).await,
            facts,
            term: term.map(|(id, age, doubt_left)| TermReport { id, age, doubt_left }),
            grants,
            failure_timeout: failure_timeout.or(node_timeout),
        }
    }

    async fn node_timeout(&self, address: &Address) -> Option<Duration> {
        const SETTING: &str = "cluster-node-timeout";
        let reply = self
            .driver()
            .call_server(address, Call::read(Command::new("CONFIG").arg("GET").arg(SETTING)));
        reply.await.ok()?.field(SETTING)?.parse().ok().map(Duration::from_millis)
    }

    async fn time(&self, address: &Address) -> Result<(Duration, SystemTime)> {
        let (mut fastest, mut clock) = (Duration::MAX, Duration::ZERO);
        for _ in 0..5 {
            let sent = self.now();
            clock = parse_time(
                &self.driver().call_server(address, Call::read(Command::new("TIME"))).await?,
            )?;
            fastest = fastest.min(self.now() - sent);
        }
        Ok((fastest, SystemTime::UNIX_EPOCH + clock))
    }
}
