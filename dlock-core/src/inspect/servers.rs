//! What the servers say about themselves.

use std::time::{Duration, SystemTime};

use futures::future::join_all;

use crate::backend::Command;
use crate::machine::Lane;
use crate::net::{Call, Info, Node, parse_time};
use crate::{Client, Result};

/// One primary, or one member of a quorum, as [`Client::servers`] found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerReport {
    /// Where it listens.
    pub address: String,
    /// How many replicas must confirm each grant.
    pub required_replicas: u32,
    /// The fastest of a few round trips, and the server's clock just after the last.
    pub timing: Result<(Duration, SystemTime)>,
    /// What its `INFO` says.
    pub facts: Result<ServerFacts>,
}

/// What matters to locks in a server's `INFO`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerFacts {
    /// `Redis` or `Valkey`, a space, and its version.
    pub product: String,
    /// Whether it is a node of a Cluster.
    pub is_cluster: bool,
    /// Its `maxmemory-policy`, if it may evict keys.
    pub eviction: Option<String>,
    /// Whether it keeps an append-only file.
    pub appends_to_file: bool,
    /// How many replicas are online.
    pub replicas: u32,
}

impl Client {
    /// Asks every server that has locks about itself.
    pub async fn servers(&self) -> Vec<ServerReport> {
        join_all(self.driver().router.primaries().iter().map(|node| report(node))).await
    }
}

async fn report(node: &Node) -> ServerReport {
    let facts = node.call(Lane::Foreground, Call::read(Command::new("INFO"))).await.map(|text| {
        let info = Info::parse(text.as_str().unwrap_or_default(), node.now());
        let Info { product, is_cluster, eviction, appends_to_file, online_replicas, .. } = info;
        ServerFacts { product, is_cluster, eviction, appends_to_file, replicas: online_replicas }
    });
    let (address, required_replicas) = (node.address().to_string(), node.required_replicas());
    ServerReport { address, required_replicas, timing: time(node).await, facts }
}

async fn time(node: &Node) -> Result<(Duration, SystemTime)> {
    let (mut fastest, mut clock) = (Duration::MAX, Duration::ZERO);
    for _ in 0..5 {
        let sent = node.now();
        clock = parse_time(&node.call(Lane::Foreground, Call::read(Command::new("TIME"))).await?)?;
        fastest = fastest.min(node.now() - sent);
    }
    Ok((fastest, SystemTime::UNIX_EPOCH + clock))
}
