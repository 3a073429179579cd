use super::{Cluster, Options, Quorum, Replicated, Sentinel, Topology, nodes::Nodes};
use crate::{Proxy, Result, Server};

/// Running servers in any [`Topology`], for tests that are the same on all of them.
///
/// ```
/// use dlock_testkit::{Deployment, Topology};
///
/// let deployment = Deployment::start(Topology::Quorum)?;
/// assert_eq!(deployment.urls().len(), 3);
/// assert!(deployment.keys("*")?.is_empty());
/// # Ok::<(), dlock_testkit::Error>(())
/// ```
#[derive(Debug)]
pub struct Deployment(Shape);

#[derive(Debug)]
enum Shape {
    Single(Nodes),
    Replicated(Replicated),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
    Quorum(Quorum),
}

impl Deployment {
    /// Starts `topology` with the default [`Options`], and returns once it has settled.
    pub fn start(topology: Topology) -> Result<Self> {
        Self::start_with(topology, &Options::default())
    }

    /// Like [`start`](Self::start), with [a proxy](Options::proxied) before each data server.
    pub fn start_proxied(topology: Topology) -> Result<Self> {
        Self::start_with(topology, &Options::default().proxied())
    }

    /// Starts `topology` in another shape.
    pub fn start_with(topology: Topology, options: &Options) -> Result<Self> {
        Ok(Self(match topology {
            Topology::Single => Shape::Single(Nodes::start(1, options)?),
            Topology::Replicated => Shape::Replicated(Replicated::start_with(options)?),
            Topology::Sentinel => Shape::Sentinel(Sentinel::start_with(options)?.into()),
            Topology::Cluster => Shape::Cluster(Cluster::start_with(options)?),
            Topology::Quorum => Shape::Quorum(Quorum::start_with(options)?),
        }))
    }

    /// Which topology this is.
    pub fn topology(&self) -> Topology {
        match self.0 {
            Shape::Single(_) => Topology::Single,
            Shape::Replicated(_) => Topology::Replicated,
            Shape::Sentinel(_) => Topology::Sentinel,
            Shape::Cluster(_) => Topology::Cluster,
            Shape::Quorum(_) => Topology::Quorum,
        }
    }

    /// What clients connect to: a URL for each server of a quorum, and otherwise exactly one.
    pub fn urls(&self) -> Vec<String> {
        match &self.0 {
            Shape::Single(nodes) => vec![nodes.url_of(&nodes.servers[0])],
            Shape::Replicated(replicated) => vec![replicated.url()],
            Shape::Sentinel(sentinel) => vec![sentinel.url()],
            Shape::Cluster(cluster) => vec![cluster.url()],
            Shape::Quorum(quorum) => quorum.urls(),
        }
    }

    /// The data servers, which leaves out Sentinels.
    pub fn servers(&self) -> &[Server] {
        &self.nodes().servers
    }

    /// The proxy of each of the [`servers`](Self::servers), or none if it was started without.
    pub fn proxies(&self) -> &[Proxy] {
        &self.nodes().proxies
    }

    /// The proxy in front of `server`, if it has one.
    pub fn proxy_of(&self, server: &Server) -> Option<&Proxy> {
        self.nodes().proxy_of(server)
    }

    /// The servers whose part it is to take writes, dead or alive.
    pub fn primaries(&self) -> Result<Vec<&Server>> {
        match &self.0 {
            Shape::Single(_) | Shape::Quorum(_) => Ok(self.servers().iter().collect()),
            Shape::Replicated(replicated) => Ok(vec![replicated.primary()]),
            Shape::Sentinel(sentinel) => Ok(vec![sentinel.primary()?]),
            Shape::Cluster(cluster) => cluster.primaries(),
        }
    }

    /// The keys on any primary that match a glob pattern, sorted and each named once.
    /// It fails if a primary is down, rather than miss its keys.
    pub fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        let lists = self.primaries()?.into_iter().map(|primary| primary.keys(pattern));
        let mut keys = lists.collect::<Result<Vec<_>>>()?.concat();
        keys.sort();
        keys.dedup();
        Ok(keys)
    }

    /// Waits until the running servers agree on their roles, and the replicas confirm writes.
    pub fn wait_until_settled(&self) -> Result<()> {
        match &self.0 {
            Shape::Single(_) | Shape::Quorum(_) => Ok(()),
            Shape::Replicated(replicated) => replicated.wait_until_settled(),
            Shape::Sentinel(sentinel) => sentinel.wait_until_settled(),
            Shape::Cluster(cluster) => cluster.wait_until_settled(),
        }
    }

    /// The one server, if that is the topology.
    pub fn as_single(&self) -> Option<&Server> {
        if let Shape::Single(nodes) = &self.0 { nodes.servers.first() } else { None }
    }

    /// The primary and its replicas, if that is the topology.
    pub fn as_replicated(&self) -> Option<&Replicated> {
        if let Shape::Replicated(replicated) = &self.0 { Some(replicated) } else { None }
    }

    /// The Sentinel deployment, if that is the topology.
    pub fn as_sentinel(&self) -> Option<&Sentinel> {
        if let Shape::Sentinel(sentinel) = &self.0 { Some(sentinel) } else { None }
    }

    /// The Cluster, if that is the topology.
    pub fn as_cluster(&self) -> Option<&Cluster> {
        if let Shape::Cluster(cluster) = &self.0 { Some(cluster) } else { None }
    }

    fn nodes(&self) -> &Nodes {
        match &self.0 {
            Shape::Single(nodes) => nodes,
            Shape::Replicated(replicated) => &replicated.nodes,
            Shape::Sentinel(sentinel) => &sentinel.nodes,
            Shape::Cluster(cluster) => &cluster.nodes,
            Shape::Quorum(quorum) => &quorum.nodes,
        }
    }
}
