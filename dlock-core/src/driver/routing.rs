//! Which server gets which request.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};

use super::node::Node;
use super::{Driver, arbiter, heartbeat};
use crate::machine::Machine;
use crate::protocol::keys::Deployment;
use crate::protocol::{Action, Failure};
use crate::runtime::Lane;
use crate::target::{Address, Discovery, Endpoint, Target};
use crate::topology::cluster_view::{Redirect, Shard};
use crate::transport::{Batch, Mailbox, Request, Route};
use crate::{Error, Result};

const MAX_REDIRECTS: u8 = 8;

/// What a client is connected to.
#[derive(Clone, Debug)]
pub(crate) enum Servers {
    One(Target),
    Quorum(Vec<Endpoint>),
}

impl Servers {
    pub(super) fn deployment(&self) -> Deployment {
        match self {
            Self::One(Target { discovery: Discovery::Direct, .. }) => Deployment::Plain,
            Self::One(Target { discovery: Discovery::Sentinel { .. }, .. }) => Deployment::Sentinel,
            Self::One(Target { discovery: Discovery::Cluster, .. }) => Deployment::Cluster,
            Self::Quorum(_) => Deployment::Quorum,
        }
    }

    pub(super) fn seeds(&self) -> Vec<Address> {
        match self {
            Self::One(target) => target.seeds(),
            Self::Quorum(members) => members.iter().map(|member| member.address.clone()).collect(),
        }
    }

    /// How to log in to the data server at `address`.
    pub(super) fn endpoint(&self, address: &Address) -> Endpoint {
        match self {
            Self::One(target) => target.endpoint.at(address.clone()),
            Self::Quorum(members) => {
                members.iter().find(|it| it.address == *address).unwrap_or(&members[0]).clone()
            }
        }
    }
}

/// The topology's layout, with the means to reach each server in it.
#[derive(Default)]
pub(super) struct Routes {
    nodes: BTreeMap<Address, Arc<Node>>,
    shards: Vec<(Shard, Arc<Node>)>,
    /// The task that follows each.
    sentinels: BTreeMap<Address, AbortHandle>,
    pub(super) quorum: Arc<Mailbox<Batch>>,
    pub(super) is_closed: bool,
}

impl Driver {
    /// Starts the tasks for servers and Sentinels that are new, and ends those of any that have gone.
    /// A task must not end by itself when the topology drops its server: another thread may add that
    /// again before this runs, and would leave it with no task.
    pub(super) fn follow_layout(self: &Arc<Self>) {
        let (topology, mut routes) = (self.topology.lock(), self.routes.write());
        if routes.is_closed {
            return;
        }
        let (mut deposed, mut new_nodes) = (std::mem::take(&mut routes.nodes), Vec::new());
        for address in topology.servers() {
            let node = deposed.remove(address).unwrap_or_else(|| {
                new_nodes.push(Node::new(self.servers.endpoint(address)));
                new_nodes[new_nodes.len() - 1].clone()
            });
            routes.nodes.insert(address.clone(), node);
        }
        let with_node =
            |shard: &Shard| Some((shard.clone(), routes.nodes.get(&shard.primary)?.clone()));
        routes.shards = topology.shards().iter().filter_map(with_node).collect();
        let (mut forgotten, mut new_sentinels) =
            (std::mem::take(&mut routes.sentinels), Vec::new());
        for address in topology.sentinels() {
            let task = forgotten.remove(&address).unwrap_or_else(|| {
                let (task, handle) =
                    abortable(arbiter::follow_sentinel(self.clone(), address.clone()));
                new_sentinels.push(task.map(drop));
                handle
            });
            routes.sentinels.insert(address, task);
        }
        drop((topology, routes));

        new_nodes.into_iter().for_each(|node| self.spawn(heartbeat::run(self.clone(), node)));
        new_sentinels.into_iter().for_each(|task| self.spawn(task));
        forgotten.values().for_each(AbortHandle::abort);
        if !deposed.is_empty() {
            deposed.values().for_each(|node| node.close());
            self.update(Machine::handle_reconnect);
        }
    }

    /// Ends every task and connection.
    pub(super) fn disconnect(&self) {
        let closed = Routes { is_closed: true, ..Routes::default() };
        let routes = std::mem::replace(&mut *self.routes.write(), closed);
        routes.nodes.values().for_each(|node| node.close());
        self.topology_changed.notify(usize::MAX);
    }

    /// Every server that has locks, once.
    pub(super) fn primaries(&self) -> Vec<Arc<Node>> {
        let routes = self.routes.read();
        let has_slots =
            |node: &&Arc<Node>| routes.shards.iter().any(|(_, it)| Arc::ptr_eq(it, node));
        routes
            .nodes
            .values()
            .filter(|it| self.keyspace().deployment == Deployment::Quorum || has_slots(it))
            .cloned()
            .collect()
    }

    pub(super) fn node_at(&self, address: &Address) -> Result<Arc<Node>> {
        self.routes
            .read()
            .nodes
            .get(address)
            .cloned()
            .ok_or_else(|| crate::topology::no_longer_primary(address))
    }

    pub(super) fn primary_of(&self, slot: u16) -> Result<Arc<Node>> {
        let routes = self.routes.read();
        let at = routes.shards.partition_point(|(shard, _)| shard.last_slot < slot);
        match routes
            .shards
            .get(at)
            .filter(|(shard, _)| shard.first_slot <= slot)
            .map(|it| it.1.clone())
        {
            Some(node) => Ok(node),
            None if routes.is_closed => Err(Error::ShutDown),
            None => {
                drop(routes);
                Err(self.topology.lock().why_unserved(slot))
            }
        }
    }

    pub(super) fn send(self: &Arc<Self>, lane: Lane, mut requests: Vec<Request>) {
        if self.keyspace().deployment == Deployment::Quorum {
            return self.send_to_quorum(lane, requests);
        }
        let Some(first) = requests.first().map(Request::slot) else { return };
        if self.keyspace().deployment != Deployment::Cluster
            || requests.iter().all(|request| request.slot() == first)
        {
            return self.send_to(self.primary_of(first), lane, requests);
        }
        requests.sort_by_key(Request::slot);
        let mut requests = requests.into_iter();
        while let Some(slot) = requests.as_slice().first().map(Request::slot) {
            let count = requests.as_slice().partition_point(|request| request.slot() == slot);
            self.send_to(self.primary_of(slot), lane, requests.by_ref().take(count).collect());
        }
    }

    pub(super) fn send_to(
        self: &Arc<Self>,
        node: Result<Arc<Node>>,
        lane: Lane,
        requests: Vec<Request>,
    ) {
        match node {
            Ok(node) => node.send(self, lane, requests),
            Err(error) => self.batch(requests).fail(&Failure::not_run(error)),
        }
    }

    /// Follows a Cluster node's error reply, or gives the request back if that is not one to follow.
    pub(super) fn redirect(
        self: &Arc<Self>,
        lane: Lane,
        mut request: Request,
        error: &str,
        from: &Address,
    ) -> Option<Request> {
        let Route { alone, hops, .. } = request.route;
        let needs_mark =
            request.as_op().is_none_or(|op| matches!(op.action, Action::Acquire { .. }));
        let redirect = Redirect::read(error, from).filter(|_| hops < MAX_REDIRECTS);
        let (node, alone) = match &redirect {
            Some(Redirect::Moved(address) | Redirect::Ask(address)) => {
                let node = self.node_at(address).or_else(|_| {
                    self.update_topology(|topology, now| topology.handle_redirect(now, address));
                    self.node_at(address)
                });
                (node, alone)
            }
            Some(Redirect::TryAgain) if !alone && !needs_mark => {
                (self.primary_of(request.slot()), true)
            }
            _ => return Some(request),
        };
        request.route =
            Route { asking: matches!(redirect, Some(Redirect::Ask(_))), alone, hops: hops + 1 };
        self.send_to(node, lane, vec![request]);
        None
    }
}
