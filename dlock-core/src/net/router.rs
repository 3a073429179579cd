//! Which server gets which job.

use std::sync::Arc;

use event_listener::Event;
use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use std::collections::BTreeMap;

use super::job::{Detour, Job, Parcel};
use super::quorum::Quorum;
use super::{Context, Node, cluster, sentinel};
use crate::machine::Lane;
use crate::protocol::keys::SLOTS;
use crate::protocol::{Action, Failure};
use crate::target::{Address, Discovery, Endpoint, Target};
use crate::{Error, Result};

const MAX_REDIRECTS: u8 = 8;

/// What a client is connected to.
#[derive(Clone, Debug)]
pub(crate) enum Servers {
    One(Target),
    Quorum(Vec<Endpoint>),
}

/// Some slots, their primary, and its replicas.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shard {
    pub(super) first_slot: u16,
    pub(super) last_slot: u16,
    pub(super) primary: Address,
    pub(super) replicas: Replicas,
}

/// How many replicas Sentinel or Cluster knows a primary to have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Replicas {
    /// Up, and known to have its data.
    pub(super) in_sync: u32,
    /// Not known to be down.
    pub(super) up: u32,
}

impl Shard {
    pub(super) fn whole(primary: Address, replicas: Replicas) -> Self {
        Self { first_slot: 0, last_slot: SLOTS as u16 - 1, primary, replicas }
    }
}

enum Layout {
    /// In slot order. One primary is one shard with every slot.
    Shards(Vec<(Shard, Arc<Node>)>),
    Quorum(Arc<Quorum>),
    Closed,
}

pub(crate) struct Router {
    context: Arc<Context>,
    pub(crate) servers: Servers,
    layout: RwLock<Layout>,
    nodes: Mutex<BTreeMap<Address, Arc<Node>>>,
    /// Makes whoever watches the topology look now.
    pub(super) on_doubt: Event,
}

impl Router {
    pub(crate) fn new(context: Arc<Context>, servers: Servers) -> Self {
        let layout = RwLock::new(Layout::Shards(Vec::new()));
        Self { context, servers, layout, nodes: Mutex::default(), on_doubt: Event::new() }
    }

    /// Finds the servers and checks that they are safe.
    pub(crate) async fn start(&self) -> Result<()> {
        match &self.servers {
            Servers::Quorum(members) => {
                let quorum = Quorum::connect(&self.context, members).await?;
                *self.layout.write() = Layout::Quorum(quorum);
                return Ok(());
            }
            Servers::One(target) => match &target.discovery {
                Discovery::Direct => {
                    let shard = Shard::whole(target.endpoint.address.clone(), Replicas::default());
                    let node = self.node_at(shard.primary.clone());
                    *self.layout.write() =
                        Layout::Shards(node.map(|it| (shard, it)).into_iter().collect());
                }
                Discovery::Cluster => cluster::watch(&self.context, target).await?,
                Discovery::Sentinel { .. } => sentinel::watch(&self.context, target).await?,
            },
        }
        let primaries = self.primaries();
        let checks = join_all(primaries.iter().map(|node| node.check())).await;
        // One shard that is down leaves the others of use.
        let is_usable = checks.iter().any(Result::is_ok);
        let mut errors = checks.into_iter().filter_map(Result::err);
        errors.find(|error| !is_usable || !error.is_transient()).map_or(Ok(()), Err)
    }

    pub(crate) fn close(&self) {
        *self.layout.write() = Layout::Closed;
        self.nodes.lock().clear();
        self.on_doubt.notify(usize::MAX);
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(*self.layout.read(), Layout::Closed)
    }

    pub(crate) fn doubt(&self) {
        self.on_doubt.notify(usize::MAX);
    }

    /// Every server that has locks, once.
    pub(crate) fn primaries(&self) -> Vec<Arc<Node>> {
        match &*self.layout.read() {
            Layout::Shards(shards) => {
                let mut nodes: Vec<_> = shards.iter().map(|(_, node)| node.clone()).collect();
                nodes.sort_by_cached_key(|node| node.address().to_string());
                nodes.dedup_by(|a, b| Arc::ptr_eq(a, b));
                nodes
            }
            Layout::Quorum(quorum) => quorum.members.clone(),
            Layout::Closed => Vec::new(),
        }
    }

    pub(crate) fn primary_of(&self, slot: u16) -> Result<Arc<Node>> {
        match &*self.layout.read() {
            Layout::Shards(shards) => {
                let at = shards.partition_point(|(shard, _)| shard.last_slot < slot);
                let owner = shards.get(at).filter(|(shard, _)| shard.first_slot <= slot);
                let unserved = || Error::Unreachable(format!("no server has slot {slot}"));
                owner.map(|(_, node)| node.clone()).ok_or_else(unserved)
            }
            Layout::Quorum(_) => Err(Error::bad_input("a quorum has no one server for this")),
            Layout::Closed => Err(Error::ShutDown),
        }
    }

    pub(crate) fn send(&self, lane: Lane, mut jobs: Vec<Job>) {
        if let Servers::Quorum(_) = self.servers {
            let quorum = match &*self.layout.read() {
                Layout::Quorum(quorum) => Some(quorum.clone()),
                _ => None,
            };
            if let Some(quorum) = quorum {
                return quorum.send(lane, jobs);
            }
        }
        let Some(first) = jobs.first().map(Job::slot) else { return };
        if jobs.iter().all(|job| job.slot() == first) {
            return self.send_to(self.primary_of(first), lane, jobs);
        }
        jobs.sort_by_key(Job::slot);
        let mut jobs = jobs.into_iter();
        while let Some(slot) = jobs.as_slice().first().map(Job::slot) {
            let count = jobs.as_slice().partition_point(|job| job.slot() == slot);
            self.send_to(self.primary_of(slot), lane, jobs.by_ref().take(count).collect());
        }
    }

    fn send_to(&self, node: Result<Arc<Node>>, lane: Lane, jobs: Vec<Job>) {
        match node {
            Ok(node) => node.send(lane, jobs),
            Err(error) => {
                self.doubt();
                Parcel::new(&self.context, jobs).fail(&Failure::not_run(error));
            }
        }
    }

    /// Follows a Cluster node's error reply, or gives the job back if that is not one to follow.
    pub(super) fn redirect(
        &self,
        lane: Lane,
        mut job: Job,
        error: &str,
        from: &Address,
    ) -> Option<Job> {
        let Detour { alone, hops, .. } = job.detour;
        let needs_mark = job.as_op().is_none_or(|op| matches!(op.action, Action::Acquire { .. }));
        let mut words = error.split_whitespace();
        let (code, address) = (words.next(), words.nth(1).and_then(Address::parse));
        let (node, asking, alone) = match (code, address) {
            _ if hops >= MAX_REDIRECTS => return Some(job),
            (Some(code @ ("MOVED" | "ASK")), Some(address)) => {
                (self.node_at(address.or_host_of(from)), code == "ASK", alone)
            }
            (Some("TRYAGAIN"), _) if !alone && !needs_mark => {
                (self.primary_of(job.slot()), false, true)
            }
            _ => return Some(job),
        };
        if code == Some("MOVED") {
            self.doubt();
        }
        job.detour = Detour { asking, alone, hops: hops + 1 };
        self.send_to(node, lane, vec![job]);
        None
    }

    fn node_at(&self, address: Address) -> Result<Arc<Node>> {
        let Servers::One(target) = &self.servers else {
            return Err(Error::bad_input("a member of a quorum cannot be a Cluster node"));
        };
        let mut nodes = self.nodes.lock();
        let new_node =
            |address: &Address| Node::new(&self.context, target.endpoint.at(address.clone()));
        Ok(nodes.entry(address).or_insert_with_key(new_node).clone())
    }

    /// Takes on what Sentinel or Cluster says.
    pub(super) fn set_shards(&self, mut shards: Vec<Shard>) {
        shards.sort_by_key(|shard| shard.first_slot);
        let with_node = |shard: Shard| {
            let node = self.node_at(shard.primary.clone()).ok()?;
            node.health.set_listed(shard.replicas);
            Some((shard, node))
        };
        let shards: Vec<_> = shards.into_iter().filter_map(with_node).collect();
        let mut deposed = self.primaries();
        deposed.retain(|old| !shards.iter().any(|(_, node)| Arc::ptr_eq(old, node)));
        if let Layout::Shards(current) = &mut *self.layout.write() {
            *current = shards;
        }
        if !deposed.is_empty() {
            // Letting go of a node ends its connections, so that nothing waits on it any longer.
            self.nodes.lock().retain(|_, node| !deposed.iter().any(|old| Arc::ptr_eq(old, node)));
            self.context.with_driver(|driver| driver.reconnected());
        }
    }
}

/// Waits until a look at the topology is due. Returns whether a failure called for it, or `None`
/// once the client has closed.
pub(super) async fn next_look(context: &Context, period: std::time::Duration) -> Option<bool> {
    const LEAST_GAP: std::time::Duration = std::time::Duration::from_millis(100);
    let doubt = context.driver.upgrade()?.router.on_doubt.listen();
    context.watchdog.sleep(LEAST_GAP).await;
    let doubted = crate::runtime::until(context.watchdog.sleep(period - LEAST_GAP), doubt).await;
    (!context.driver.upgrade()?.router.is_closed()).then_some(doubted.is_some())
}
