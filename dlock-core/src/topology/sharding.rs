//! A proxy that shards has one record, on one shard. A loss of data on any other shows in the
//! incarnation of a slot, and ends the term as a flush of the whole server would.

use std::collections::{BTreeMap, BTreeSet};

use super::Topology;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::protocol::incarnation::Incarnation;
use crate::protocol::keys::slot_of;
use crate::protocol::term::TermId;
use crate::target::Address;

/// Slots whose incarnations the client has yet to compare with those that a term lists.
pub(crate) struct Enlistment {
    term: TermId,
    slots: Vec<u16>,
    found: Vec<(u16, Incarnation)>,
}

impl Enlistment {
    pub(crate) fn slots(&self) -> &[u16] {
        &self.slots
    }
}

impl Topology {
    /// The server has refused keys of two slots. If it has only just started to shard, the record
    /// names no incarnation, and so its term ends.
    pub(crate) fn handle_sharding(&mut self, address: &Address) {
        self.keyspace = self.keyspace.behind_proxy();
        self.handle_suspicion(address);
    }

    /// What has to come before a request in any of `slots` can count.
    pub(crate) fn poll_enlistment(
        &self,
        address: &Address,
        slots: &BTreeSet<u16>,
    ) -> Option<Enlistment> {
        let server = self.servers.get(address)?;
        let slots: Vec<_> =
            slots.iter().copied().filter(|it| !server.incarnations.contains_key(it)).collect();
        let term = server.record().filter(|_| !slots.is_empty())?.id;
        Some(Enlistment { term, slots, found: Vec::new() })
    }

    /// Takes the incarnation of each slot, and returns the commands that list them.
    pub(crate) fn enlist(&self, enlistment: &mut Enlistment, replies: Vec<Value>) -> Vec<Command> {
        let found = enlistment.slots.iter().zip(replies);
        enlistment.found =
            found.filter_map(|(slot, it)| Some((*slot, Incarnation::decode(it).ok()?))).collect();
        let calls = Incarnation::enlist(&self.keyspace.term(0), enlistment.term, &enlistment.found);
        // The record's own shard goes back to a snapshot from before A's slot was listed, and B
        // lists that slot anew. Only the incarnation of the record's slot shows it.
        calls.into_iter().chain([self.read_own_incarnation()]).collect()
    }

    pub(super) fn read_own_incarnation(&self) -> Command {
        Incarnation::read(&self.keyspace, slot_of(&self.keyspace.term(0)))
    }

    pub(crate) fn handle_enlistment(
        &mut self,
        now: Instant,
        address: &Address,
        enlistment: Enlistment,
        mut replies: Vec<Value>,
    ) {
        let own = replies.pop().and_then(|it| Incarnation::decode(it).ok());
        let Some(server) = self.servers.get_mut(address) else { return };
        let record = server.record().filter(|it| it.id == enlistment.term);
        let Some((record, own)) = record.zip(own) else { return };
        let mut has_lost_data = own.number != record.incarnation;
        for ((slot, found), reply) in enlistment.found.into_iter().zip(replies) {
            if let Some(listed) = reply.as_count() {
                has_lost_data |= listed != found.number;
                server.incarnations.insert(slot, listed);
            }
        }
        if has_lost_data {
            server.schedule.is_suspect = true;
            self.void_term(enlistment.term);
            self.end_term(address);
            self.review(now, address);
        }
    }

    /// The incarnations that the present term is known to list, for these of its slots.
    pub(crate) fn incarnations(
        &self,
        address: &Address,
        slots: &BTreeSet<u16>,
    ) -> BTreeMap<u16, u64> {
        let Some(server) = self.servers.get(address) else { return BTreeMap::new() };
        slots.iter().filter_map(|it| Some((*it, *server.incarnations.get(it)?))).collect()
    }

    /// Takes what these slots have answered after a pipeline, and returns those that are unchanged.
    /// The others are compared with the record again before their next request.
    pub(crate) fn handle_incarnations(
        &mut self,
        address: &Address,
        mut expected: BTreeMap<u16, u64>,
        replies: impl Iterator<Item = Value>,
    ) -> BTreeMap<u16, u64> {
        let mut found = replies.map(|it| Incarnation::decode(it).ok().map(|it| it.number));
        expected.retain(|slot, number| {
            let is_unchanged = found.next().flatten() == Some(*number);
            if let Some(server) = self.servers.get_mut(address).filter(|_| !is_unchanged) {
                server.incarnations.remove(slot);
            }
            is_unchanged
        });
        expected
    }
}
