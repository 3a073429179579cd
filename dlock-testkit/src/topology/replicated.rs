use parking_lot::Mutex;

use super::{
    Options,
    nodes::{Nodes, running},
    replication::{are_confirming, follow},
};
use crate::{Proxy, Result, Server, wait::PATIENCE, wait_until};

/// A primary and its replicas, each replicating through a [`Proxy`] of its own.
///
/// ```
/// let deployment = dlock_testkit::Replicated::start(1)?;
/// let (primary, replica) = (deployment.primary(), deployment.replicas()[0]);
/// deployment.link(replica)?.blackhole();
/// primary.query::<()>(&["SET", "doomed", "1"])?;
/// primary.kill()?;
/// deployment.promote(replica)?;
/// assert!(deployment.primary().keys("*")?.is_empty());
/// # Ok::<(), dlock_testkit::Error>(())
/// ```
#[derive(Debug)]
pub struct Replicated {
    pub(super) nodes: Nodes,
    /// For each server, its way to the primary.
    links: Vec<Proxy>,
    roles: Mutex<Roles>,
}

/// Indices of servers. One that is in neither role is a deposed primary.
#[derive(Debug)]
struct Roles {
    primary: usize,
    replicas: Vec<usize>,
}

impl Replicated {
    /// Starts a primary with this many replicas, and returns once they confirm its writes.
    pub fn start(replicas: usize) -> Result<Self> {
        Self::start_with(&Options::default().replicas(replicas))
    }

    /// Starts a deployment of another shape.
    pub fn start_with(options: &Options) -> Result<Self> {
        let nodes = Nodes::start(1 + options.replicas, options)?;
        let port = nodes.servers[0].port();
        let links = nodes.servers.iter().map(|_| Proxy::start(port)).collect::<Result<_>>()?;
        let roles = Roles { primary: 0, replicas: Vec::new() }.into();
        let deployment = Self { nodes, links, roles };
        deployment.servers()[1..].iter().try_for_each(|server| deployment.rejoin(server))?;
        deployment.wait_until_settled()?;
        Ok(deployment)
    }

    /// The URL of the present primary.
    pub fn url(&self) -> String {
        self.nodes.url_of(self.primary())
    }

    /// All servers, the first primary first.
    pub fn servers(&self) -> &[Server] {
        &self.nodes.servers
    }

    /// The first primary, or the server last promoted.
    pub fn primary(&self) -> &Server {
        &self.servers()[self.roles.lock().primary]
    }

    /// The servers that are set to follow the primary, dead or alive.
    pub fn replicas(&self) -> Vec<&Server> {
        self.roles.lock().replicas.iter().map(|&index| &self.servers()[index]).collect()
    }

    /// The proxy through which `replica` replicates, to cut or delay.
    pub fn link(&self, replica: &Server) -> Result<&Proxy> {
        Ok(&self.links[self.nodes.index_of(replica)?])
    }

    /// Makes `replica` the primary, with whatever data it has, and points the other replicas at it.
    ///
    /// The old primary is not told: if alive, it takes writes until it [rejoins](Self::rejoin).
    pub fn promote(&self, replica: &Server) -> Result<()> {
        let promoted = self.nodes.index_of(replica)?;
        replica.query::<()>(&["REPLICAOF", "NO", "ONE"])?;
        replica.query::<()>(&["CONFIG", "REWRITE"])?;
        let mut roles = self.roles.lock();
        roles.primary = promoted;
        roles.replicas.retain(|&index| index != promoted);
        self.links.iter().for_each(|link| link.redirect(replica.port()));
        Ok(())
    }

    /// Makes a deposed primary a replica of the present one. It does nothing to the primary itself.
    pub fn rejoin(&self, server: &Server) -> Result<()> {
        let index = self.nodes.index_of(server)?;
        let mut roles = self.roles.lock();
        if index != roles.primary && !roles.replicas.contains(&index) {
            follow(server, self.links[index].port())?;
            roles.replicas.push(index);
        }
        Ok(())
    }

    /// Waits until every running replica confirms the primary's writes.
    pub fn wait_until_settled(&self) -> Result<()> {
        wait_until("the replicas to confirm writes", PATIENCE, || {
            are_confirming(self.primary(), &running(self.replicas()))
        })
    }
}
