//! Which servers there are and which slots go to each, from what the Sentinels or a Cluster's nodes say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::cluster_view::{self, Shard};
use super::server::Server;
use super::timing::{IDLE_HEARTBEAT_EVERY, TRUST, VOUCH};
use super::{Output, Topology, no_longer_primary, sentinel};
use crate::backend::Value;
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::keys::{Deployment, Keyspace, SLOTS};
use crate::protocol::slots::Slots;
use crate::target::Address;
use crate::{Error, Result};

impl Topology {
    /// The server behind a plain URL has turned out to be a node of a Cluster.
    pub(super) fn start_on_cluster(&mut self) {
        self.keyspace = Keyspace::new(&self.keyspace.prefix, Deployment::Cluster);
        self.set_layout(&[], BTreeSet::new());
    }

    pub(crate) fn handle_sentinel(
        &mut self,
        now: Instant,
        sentinel: Address,
        view: sentinel::View,
    ) {
        // A Sentinel dies, and its address goes to one of another deployment, whose peers are a majority.
        let may_be_replaced = self.seeds.contains(&sentinel) && self.sentinels.are_all_silent();
        if self.sentinels.is_stranger(&view) && !may_be_replaced {
            let cause = format!("{sentinel} is a Sentinel of another deployment now");
            return self
                .handle_arbiter_failure(sentinel, Error::unreachable(Reason::NotReady, cause));
        }
        let known = self.sentinels();
        self.sentinels.add(sentinel.clone(), view);
        if let Some(primary) = self.sentinels.primary(now - TRUST).cloned() {
            self.set_primary(&primary);
        }
        self.outputs.extend((self.sentinels() != known).then_some(Output::LayoutChanged));
        self.review(now, &sentinel);
    }

    /// From a node's reply to `CLUSTER SLOTS`. `is_through_url` is as for [`Self::handle_slots`].
    pub(crate) fn read_view(
        &mut self,
        reply: Value,
        node: &Address,
        asked_at: Instant,
        is_through_url: bool,
    ) -> Result<cluster_view::View> {
        let oldest = asked_at - 2 * IDLE_HEARTBEAT_EVERY;
        let id = self.cluster.id_at(node, oldest);
        let locate = |id: &str| self.cluster.address_of(id, oldest).cloned();
        let view = cluster_view::View::read(reply, node, id, locate, asked_at)?;
        // A node dies, and its address goes to one of another Cluster, whose primaries all name each other.
        if self.cluster.is_stranger(&view) && !(is_through_url && self.may_be_replaced()) {
            // With no copy in hand, no heartbeat writes a record there.
            self.servers.entry(node.clone()).and_modify(|it| it.copies.clear());
            let cause = format!("{node} is a node of another Cluster now");
            return Err(Error::unreachable(Reason::NotReady, cause));
        }
        Ok(view)
    }

    /// Whether to follow the URL to another Cluster. One of its addresses may have gone to a stranger too.
    fn may_be_replaced(&self) -> bool {
        self.has_one_primary() || self.has_lost_all_primaries()
    }

    /// The URL is then the arbiter of a Cluster.
    pub(super) fn has_one_primary(&self) -> bool {
        self.shards
            .first()
            .is_some_and(|one| self.shards.iter().all(|it| it.primary == one.primary))
    }

    /// Heartbeats also fail on `CLUSTERDOWN`, as in a failover, but those still bring the node's view.
    fn has_lost_all_primaries(&self) -> bool {
        self.shards.iter().all(|Shard { primary, .. }| {
            self.servers.get(primary).is_none_or(|Server { schedule, .. }| {
                schedule.error.is_some()
                    && !self.cluster.has_answered_since(primary, schedule.heartbeat_at)
            })
        })
    }

    /// Takes a node's replies to `CLUSTER SLOTS` and `CLUSTER NODES` in its heartbeat.
    pub(super) fn take_own_view(
        &mut self,
        now: Instant,
        address: &Address,
        asked_at: Instant,
        slots: Value,
        nodes: &Value,
    ) -> Result<()> {
        let server = self.servers.get_mut(address).ok_or_else(|| no_longer_primary(address))?;
        // `redis-cli --cluster del-node` resets the node that it has drained. One that has restarted with
        // nothing says the same, and has no term.
        if server.term.is_some() && slots.as_array().is_some_and(<[_]>::is_empty) {
            server.set_slots(Slots::default(), now);
        }
        let view = self.read_view(slots, address, asked_at, false)?;
        let server = self.servers.get_mut(address).ok_or_else(|| no_longer_primary(address))?;
        server.set_slots(view.slots_of(address), now);
        server.importing = cluster_view::read_imports(nodes);
        let has_term = server.term.is_some();
        if !server.importing.is_empty() {
            // The node that has taken over must be reviewed, though nothing of its own has changed.
            self.reviewed.clear();
        }
        if !has_term {
            self.note_sighting(now, address, cluster_view::read_own_id(nodes));
        }
        // One that is importing its first slot is in no view, and has to be asked too.
        if self.has_failover_pause(now) {
            let empty = cluster_view::read_empty_primaries(nodes, address);
            empty.iter().for_each(|node| self.handle_redirect(now, node));
        }
        self.handle_slots(now, address, view, false);
        Ok(())
    }

    /// `is_through_url` if a new connection to an address in the URL has given the view.
    pub(crate) fn handle_slots(
        &mut self,
        now: Instant,
        node: &Address,
        view: cluster_view::View,
        is_through_url: bool,
    ) {
        self.cluster.add(node.clone(), view, is_through_url);
        self.cluster.forget(now - 2 * IDLE_HEARTBEAT_EVERY, |it| self.servers.contains_key(it));
        let fresh_from = now - TRUST;
        if let Some(shards) = self.cluster.shards(fresh_from).map(<[_]>::to_vec) {
            // A node is asked before it is dropped, to tell one that was drained from a dead one.
            let is_unasked = |it: &Server| {
                !it.presumed_slots().is_empty()
                    && it.schedule.error.is_none()
                    && it.schedule.heartbeat_at < fresh_from
            };
            let mut kept = self.cluster.primaries(fresh_from);
            // One that is importing its first slot is in no node's view.
            let is_wanted = |it: &Server| is_unasked(it) || now < it.kept_until;
            kept.extend(self.servers.iter().filter(|(_, it)| is_wanted(it)).map(|(node, _)| node));
            self.abandoned.retain(|(_, until)| now < *until);
            for (_, dropped) in self.servers.iter().filter(|(node, _)| !kept.contains(node)) {
                let horizon_ms = dropped.record().map_or(0, |it| it.horizon_ms);
                let horizon = self.settings.horizon.max(Duration::from_millis(horizon_ms));
                // An address that never answered may only be the old one of a node that has kept its slots.
                let id = dropped.listed_id.as_ref().filter(|_| dropped.facts.is_none());
                let address = id.and_then(|id| self.cluster.address_of(id, fresh_from));
                let moved =
                    address.map(|it| cluster_view::slots_of(&shards, it)).unwrap_or_default();
                self.abandoned.push((dropped.presumed_slots().without(&moved), now + horizon));
            }
            self.set_layout(&shards, kept.into_iter().cloned().collect());
        }
        self.review(now, node);
    }

    /// A Cluster node has sent a request on to `address`, or may have sent keys there.
    pub(crate) fn handle_redirect(&mut self, now: Instant, address: &Address) {
        if self.deployment() == Deployment::Plain {
            self.start_on_cluster();
        } else if self.deployment() == Deployment::Cluster && !self.servers.contains_key(address) {
            let node = Server { kept_until: now + VOUCH, ..Server::new(Slots::default()) };
            self.servers.insert(address.clone(), node);
            self.outputs.push(Output::LayoutChanged);
        }
    }

    pub(super) fn set_primary(&mut self, primary: &Address) {
        let whole = Shard { first_slot: 0, last_slot: SLOTS as u16 - 1, primary: primary.clone() };
        self.set_layout(&[whole], [primary.clone()].into());
    }

    pub(super) fn set_layout(&mut self, shards: &[Shard], addresses: BTreeSet<Address>) {
        if *self.shards == *shards && self.servers.keys().eq(&addresses) {
            return;
        }
        for deposed in
            self.servers.keys().filter(|it| !addresses.contains(it)).cloned().collect::<Vec<_>>()
        {
            self.end_term(&deposed);
            self.servers.remove(&deposed);
        }
        let is_cluster = self.deployment() == Deployment::Cluster;
        for address in addresses {
            self.servers.entry(address).or_insert_with_key(|address| match is_cluster {
                true => Server {
                    listed_slots: Some(cluster_view::slots_of(shards, address)),
                    listed_id: self.cluster.id_at(address, Instant::ZERO).map(str::to_owned),
                    ..Server::new(Slots::default())
                },
                false => Server::new(Slots::all()),
            });
        }
        self.shards = shards.into();
        self.reviewed.clear();
        self.outputs.push(Output::LayoutChanged);
    }

    pub(crate) fn servers(&self) -> impl Iterator<Item = &Address> {
        self.servers.keys()
    }

    pub(crate) fn shards(&self) -> Arc<[Shard]> {
        self.shards.clone()
    }

    pub(crate) fn sentinels(&self) -> BTreeSet<Address> {
        match self.deployment() {
            Deployment::Sentinel => self.sentinels.addresses(&self.seeds),
            _ => BTreeSet::new(),
        }
    }

    /// Which nodes to ask for the slots on a new connection.
    pub(crate) fn poll_nodes_to_ask(&mut self) -> Vec<Address> {
        if self.has_one_primary() && self.seed_errors.remove(&self.seeds[0]).is_none() {
            return self.seeds[..1].into();
        }
        let known: BTreeSet<_> =
            self.cluster.nodes().into_iter().chain(&self.seeds).cloned().collect();
        let count = if self.shards.is_empty() { known.len() } else { 2 };
        let mut nodes = self.random.choose_multiple(known, count);
        // A Cluster that was built anew has to be found within its first pause.
        if self.has_lost_all_primaries() {
            nodes.retain(|it| !self.seeds.contains(it));
            nodes.extend_from_slice(&self.seeds);
        }
        nodes
    }
}
