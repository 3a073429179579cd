//! Gathers what the client knows of all servers into the evidence for one server's record.

use super::Topology;
use super::facts::Facts;
use super::server::{FormerTerm, Server};
use super::succession::Evidence;
use super::timing::{CLOCK_SLACK, RELIST_EVERY, TRUST, VOUCH, ms};
use crate::clock::Instant;
use crate::protocol::keys::Deployment;
use crate::protocol::slots::Slots;
use crate::protocol::term::{PauseCause, Record};
use crate::target::Address;

impl Topology {
    /// What the server's record should be, if that is known and the client may write it.
    pub(super) fn wanted_record(
        &self,
        now: Instant,
        address: &Address,
        new_id: u64,
    ) -> Option<Record> {
        let (evidence, server) = (self.evidence(now, address)?, &self.servers[address]);
        // With no `run_id` it would take a live record for another spell's, and pause everybody.
        let is_blind = evidence.info.run.is_empty()
            && server.facts.as_ref().is_some_and(|it| self.objection(address, it).is_some());
        if server.copies.is_empty()
            || evidence.info.is_replica
            || server.slots.is_empty()
            || is_blind
            || server.facts.as_ref().is_some_and(Facts::has_unexplained_sync)
        {
            return None;
        } else if let Some(record) = own_record(server, &evidence) {
            return Some(evidence.revise(record));
        }
        let has_looked_everywhere = server.was_searched
            || server.slots.ends().take(2).all(|it| server.copies.contains_key(&it));
        let is_looking = self.deployment() == Deployment::Cluster && !has_looked_everywhere;
        if server.term.is_some() || is_looking || self.word_for(address).majority < now - TRUST {
            return None;
        }
        let found = (server.copies.values())
            .filter(|it| it.record.is_some() && !self.has_come_by_a_move(address, it));
        Some(evidence.begin(
            new_id,
            found.max_by_key(|it| (it.stamp_ms, it.record.as_ref().map(|it| it.revision))),
        ))
    }

    pub(super) fn evidence<'a>(
        &'a self,
        now: Instant,
        address: &'a Address,
    ) -> Option<Evidence<'a>> {
        let server = self.servers.get(address)?;
        let facts = server.facts.as_ref()?;
        let is_quorum = self.deployment() == Deployment::Quorum;
        let was_here = |former: &&FormerTerm| match self.deployment() {
            Deployment::Quorum => server.former == Some(former.record.id),
            Deployment::Cluster => {
                former.record.slots.overlaps(&server.slots) && !self.has_run_beside(address, former)
            }
            Deployment::Plain | Deployment::Sentinel => true,
        };
        let is_standing = |former: &&Record| {
            self.servers.values().any(|it| it.record().is_some_and(|it| it.id == former.id))
        };
        let age_of = |peer: &Server| {
            let began_ms = peer.copies.values().find_map(|it| it.record.as_ref())?.began_ms;
            Some(peer.facts.as_ref()?.clock.at_least(now).saturating_sub(began_ms))
        };
        let peers = self.servers.iter().filter(|(other, _)| is_quorum && *other != address);
        let cluster_peers = || self.cluster.peers_of(address).map(|peer| self.servers.get(peer));
        let seen_with_its_data = |peer: Option<&Server>| {
            let is_open = |it: &&Server| {
                it.times.contact >= it.first_pause_ends() && pause_left_ms(now, it) == Some(0)
            };
            peer.filter(is_open).map_or(Instant::ZERO, |it| it.times.contact)
        };
        let longest_pause_ms = cluster_peers().filter_map(|it| pause_left_ms(now, it?)).max();
        let moved = server.copies.values().filter(|it| self.has_come_by_a_move(address, it));
        let moved_open_ms = moved.filter_map(|it| it.record.as_ref().map(slots_open_ms));
        let others = || self.servers.iter().filter(|(it, _)| *it != address).map(|(_, it)| it);
        let adoptable = || {
            let seen = cluster_peers().map(seen_with_its_data).min().unwrap_or(Instant::NEVER);
            let listed = others().filter_map(Server::record).map(|it| &it.slots);
            let theirs = others().map(Server::presumed_slots).chain(listed);
            theirs.fold(server.slots_since(seen), |own, theirs| own.without(theirs))
        };
        let word = self.word_for(address);
        Some(Evidence {
            deployment: self.deployment(),
            address,
            local_address: facts.local_address.as_ref(),
            receipts: facts.receipts,
            may_hide_a_promotion: self.is_named_by_address(address) && facts.may_hide_a_promotion(),
            info: &facts.info,
            replication: &facts.replication,
            now_ms: facts.clock.at_most(now),
            horizon: self.settings.horizon,
            lag: self.lag(address),
            named_for: self.sentinels.have_named_for(address, now - TRUST),
            epoch: word.epoch,
            epoch_heard_ms: (self.deployment() == Deployment::Sentinel
                && word.majority > Instant::ZERO)
                .then(|| facts.clock.at_least(word.majority)),
            has_unlinked_replica: self.sentinels.list_others(address, &facts.replication.addresses),
            incarnation: facts.incarnation.as_ref().map(|it| it.number),
            slots: &server.slots,
            cannot_confirm: facts.cannot_confirm(),
            assumes_fsync: self.settings.assume_fsync_always,
            former: self
                .former_terms
                .iter()
                .rev()
                .filter(was_here)
                .map(|it| &it.record)
                .find(|it| !is_standing(it))
                .or_else(|| self.displaced_term(now, address)),
            oldest_peer_ms: peers
                .filter_map(|(_, peer)| age_of(peer))
                .max()
                .map(|age| facts.clock.at_most(now).saturating_sub(age)),
            adoptable: match self.deployment() {
                Deployment::Cluster => adoptable(),
                _ => Slots::all(),
            },
            shows_a_move: self.shows_a_move(address),
            has_lately_restarted: self.has_lately_restarted(now, address),
            may_relist: server.relisted_at <= now - RELIST_EVERY,
            has_peer_in_doubt: cluster_peers().flatten().any(|it| may_have_lost_a_replica(now, it)),
            imported_elsewhere: (self.servers.values().map(|it| &it.importing))
                .filter(|it| !it.is_empty())
                .collect(),
            abandoned: (self.abandoned.iter())
                .filter(|(_, until)| now < *until)
                .map(|(slots, until)| (slots, facts.clock.at_least(*until)))
                .collect(),
            peers_open_ms: moved_open_ms.fold(
                longest_pause_ms.map_or(0, |left| facts.clock.at_least(now) + left),
                u64::max,
            ),
            void_terms: &self.void_terms,
            stepped_down: self.stepped_down,
            is_superseded: server.successor.is_some(),
        })
    }
}

/// For how much longer a slot that comes from this Cluster node may have holders that it has lost.
fn pause_left_ms(now: Instant, node: &Server) -> Option<u64> {
    let (record, clock) = node.record_and_clock()?;
    Some(slots_open_ms(record).saturating_sub(clock.at_least(now)))
}

/// In a new term, replicas that do not answer are still making their first copy.
fn may_have_lost_a_replica(now: Instant, node: &Server) -> bool {
    node.record_and_clock().is_some_and(|(record, clock)| {
        let now_ms = clock.at_least(now);
        now_ms < record.doubt_until_ms
            || node.answering < record.links && record.began_ms + ms(VOUCH) < now_ms
    })
}

fn slots_open_ms(record: &Record) -> u64 {
    let own_ms = if record.cause == PauseCause::FirstUse { 0 } else { record.opens_ms };
    // Without the slack that it has added, or two nodes would extend each other for ever.
    own_ms.max(record.adopts_after_ms.saturating_sub(ms(CLOCK_SLACK)))
}

pub(super) fn own_record<'a>(server: &'a Server, evidence: &Evidence<'_>) -> Option<&'a Record> {
    let records = server.copies.values().filter_map(|copy| copy.record.as_ref());
    records.filter(|it| evidence.is_spell_of(it)).max_by_key(|it| (it.began_ms, it.id, it.revision))
}
