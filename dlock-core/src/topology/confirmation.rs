//! What an answered heartbeat proves: that the term stands, and that no replica has taken over.

use std::sync::Arc;

use super::evidence::own_record;
use super::server::{Server, Term};
use super::timing::DOUBT;
use super::{Output, Topology};
use crate::clock::Instant;
use crate::protocol::keys::Deployment;
use crate::protocol::term::Record;
use crate::target::Address;
use crate::telemetry::Event;

impl Topology {
    /// Takes on the record that a heartbeat has found, if that needs no change.
    pub(super) fn take_record(
        &mut self,
        now: Instant,
        address: &Address,
        sent: Instant,
        acks: u64,
    ) {
        let Some(evidence) = self.evidence(now, address) else { return };
        let server = &self.servers[address];
        let found = own_record(server, &evidence).cloned();
        let is_standing =
            found.as_ref().is_some_and(|found| server.record().is_none_or(|it| it.id == found.id));
        if !is_standing && server.term.is_some() && !server.copies.is_empty() {
            // The term that has ended is evidence too, so the record is judged once it is on file.
            self.end_term(address);
            return self.take_record(now, address, sent, acks);
        }
        let has_it = |slot: &u16| {
            server.copies.get(slot).is_some_and(|it| it.was_written && it.record == found)
        };
        let home = self.homes(server).into_iter().find(has_it);
        let Some((record, home)) = found.filter(|it| evidence.accepts(it)).zip(home) else {
            return;
        };

        let events = events(address, server.record(), &record, evidence.now_ms);
        let is_open = record.opens_ms < evidence.now_ms;
        self.outputs.extend(events.into_iter().map(Output::Event));
        if is_open && self.deployment() == Deployment::Cluster {
            // This term answers for its slots now, also to a node that they move to later.
            let former = self.former_terms.iter_mut().map(|it| &mut it.record.slots);
            for slots in former.chain(self.abandoned.iter_mut().map(|(slots, _)| slots)) {
                *slots = slots.without(&record.slots);
            }
        }
        let is_acknowledged = acks >= record.links || record.is_unconfirmed;
        let could_promote_none = is_acknowledged && self.could_promote_only_links(address, &record);
        let (key, head, word) =
            (self.keyspace.term(home), record.head(), self.word_for(address).half);
        let Some(server @ Server { facts: Some(_), .. }) = self.servers.get_mut(address) else {
            return;
        };
        let doubt_ends = server
            .facts
            .as_ref()
            .map_or(Instant::NEVER, |it| it.clock.reaches(record.doubt_until_ms));
        let times = &mut server.times;
        times.word = times.word.max(if could_promote_none { sent } else { word });
        times.contact = sent;
        // Doubt ends only on a word from after its end. A replica leaves at 0, is promoted at 59 and
        // opens at 63: a word from 58 would make holds that it lacks valid until 88.
        if is_acknowledged && times.word > doubt_ends {
            (times.confirmed, times.confirmed_word) = (sent, times.word.min(sent));
        }
        server.term = Some(Arc::new(Term { record, key, head }));
    }

    /// Whether the arbiter could promote none but the replicas that are linked now. While they all
    /// confirm, none has been promoted, and that is as good as its word.
    fn could_promote_only_links(&self, address: &Address, record: &Record) -> bool {
        let Some(facts) = &self.servers[address].facts else { return false };
        match self.deployment() {
            Deployment::Plain | Deployment::Quorum => !record.has_strays,
            Deployment::Cluster => !record.has_strays && self.is_named_by_address(address),
            Deployment::Sentinel => {
                // A Sentinel may have learnt of a replica at any time until that one left.
                let last_left = facts.clock.reaches(record.doubt_until_ms) - DOUBT;
                self.sentinels.list_only(address, &record.replicas, last_left)
            }
        }
    }
}

fn events(address: &Address, old: Option<&Record>, new: &Record, now_ms: u64) -> Vec<Event> {
    let (server, left) = (address.to_string(), |until_ms: u64| {
        std::time::Duration::from_millis(until_ms.saturating_sub(now_ms))
    });
    let is_new_doubt =
        new.doubt_until_ms > now_ms && old.is_none_or(|old| old.doubt_until_ms <= now_ms);
    let is_new_pause = new.opens_ms > now_ms && old.is_none_or(|old| old.opens_ms != new.opens_ms);
    let term = Event::Term { server: server.clone(), term: new.id };
    let pause =
        Event::Paused { server: server.clone(), cause: new.cause, remaining: left(new.opens_ms) };
    let doubt = Event::Doubt { server, remaining: left(new.doubt_until_ms) };
    [(old.is_none(), term), (is_new_pause, pause), (is_new_doubt, doubt)]
        .into_iter()
        .filter_map(|(is_so, it)| is_so.then_some(it))
        .collect()
}
