//! What follows when slots move between Cluster nodes, where no node has succeeded another.

use std::time::Duration;

use super::Topology;
use super::facts::Facts;
use super::server::{FormerTerm, Server};
use super::timing::{CLOCK_SLACK, VOUCH, ms};
use crate::clock::Instant;
use crate::protocol::keys::Deployment;
use crate::protocol::term::{PauseCause, Record, StoredRecord, Trust};
use crate::target::Address;

/// A node is asked as soon as another gains slots. If they were moved, it has said so by then.
const GIVEN_UP_WITHIN: Duration = Duration::from_secs(1);

impl Topology {
    /// Whether this is the record of another node, which has come along with a slot. That node may have
    /// been drained since, and is then no peer any more.
    pub(super) fn has_come_by_a_move(&self, address: &Address, copy: &StoredRecord) -> bool {
        let Some(record) = copy.record.as_ref() else { return false };
        let peers = || self.cluster.peers_of(address).filter_map(|it| self.servers.get(it));
        // The peer rules out a whole Cluster that was copied key by key.
        let has_arrived_since_start = |facts: &Facts| {
            let stood_then = |peer: &Server| {
                let mut records = peer.copies.values().filter_map(|it| it.record.as_ref());
                records.any(|it| peer.run() == Some(&it.run) && it.began_ms < copy.stamp_ms)
            };
            is_anothers_since_start(copy, facts) && peers().any(stood_then)
        };
        let mut seen = self.former_terms.iter().filter(|it| it.record.id == record.id);
        peers().any(|peer| peer.run() == Some(&record.run))
            || seen.any(|former| self.has_run_beside(address, former))
            || self.facts_if_never_promoted(address).is_some_and(has_arrived_since_start)
    }

    /// Whether this node can have that term's slots only by a move: it was never a replica, and the two
    /// processes have run at the same time.
    pub(super) fn has_run_beside(&self, address: &Address, former: &FormerTerm) -> bool {
        let Some(facts) = self.facts_if_never_promoted(address) else { return false };
        // R takes over before its first sync, and so has no backlog. The old primary syncs from it,
        // which clears its `master_replid2`.
        let may_have_taken_over = facts.has_served_a_sync()
            && self.servers[address].slots == former.record.slots
            && !self.shows_a_move(address);
        // R takes over and restarts empty, while the old primary still answers.
        let had_them_before =
            self.servers[address].slots_before_restart.overlaps(&former.record.slots);
        former.address != *address
            && facts.started_by < former.heard
            && !may_have_taken_over
            && !had_them_before
    }

    /// Whether a node that shows no promotion has, or began with, a record that only a migration can
    /// have brought. Before Redis 7, a replica drops its backlog for a full sync while it still has data.
    pub(super) fn shows_a_move(&self, address: &Address) -> bool {
        let Some(facts) = self.facts_if_never_promoted(address) else { return false };
        self.servers[address].copies.values().any(|copy| {
            copy.record.as_ref().is_some_and(|it| it.run == facts.info.run && it.began_by_move)
                || facts.info.major_version >= 7 && is_anothers_since_start(copy, facts)
        })
    }

    /// The term of another node that has not given up slots which this one has, so they did not move.
    ///
    /// N restarts empty at a new address. Its term at the old one stands for as long as any node lists
    /// that address, which can be past the first pause of the new process.
    pub(super) fn displaced_term(&self, now: Instant, address: &Address) -> Option<&Record> {
        let server =
            self.servers.get(address).filter(|_| self.deployment() == Deployment::Cluster)?;
        let others = self.servers.iter().filter(|(it, _)| *it != address).map(|(_, it)| it);
        others.filter(|it| it.slots.overlaps(&server.slots)).find_map(|other| {
            let contested = server.slots_since(now - GIVEN_UP_WITHIN).intersection(&other.slots);
            other.record().filter(|it| it.slots.overlaps(&contested))
        })
    }

    fn facts_if_never_promoted(&self, address: &Address) -> Option<&Facts> {
        let facts = self.servers.get(address)?.facts.as_ref()?;
        let was_never_promoted = facts.info.replication.is_some() && facts.info.followed.is_empty();
        (self.deployment() == Deployment::Cluster && was_never_promoted).then_some(facts)
    }

    /// Whether some node has just taken over, or has yet to show whether it has.
    pub(super) fn may_be_failing_over(&self, now: Instant) -> bool {
        let is_unknown = |node: &Server| !node.slots.is_empty() && node.term.is_none();
        self.servers.values().any(is_unknown) || self.has_failover_pause(now)
    }

    pub(super) fn has_failover_pause(&self, now: Instant) -> bool {
        self.servers.values().any(|node| {
            let mut records = node.copies.values().filter_map(|it| it.record.as_ref());
            let now_ms = node.facts.as_ref().map_or(u64::MAX, |it| it.clock.at_least(now));
            records.any(|it| it.cause == PauseCause::Failover && now_ms < it.opens_ms)
        })
    }

    /// The trust in a renewal in a slot that the node's record does not list, if that counts yet.
    /// `is_sent_on` if the slot's owner has just sent it here.
    ///
    /// A replica takes over the slot, and at once gives it to this node. A renews here, its hold runs
    /// out on the old primary, and that grants it to B. So no old primary may still be granting.
    pub(crate) fn trust_in_new_slot(
        &self,
        now: Instant,
        address: &Address,
        slot: u16,
        is_sent_on: bool,
    ) -> Option<Trust> {
        let server = self.servers.get(address)?;
        let has_old_grants = |node: &Server| {
            let known = node.record_and_clock();
            known.is_some_and(|(record, clock)| now < clock.reaches(record.old_grants_until_ms))
        };
        let contact = |peer| self.servers.get(peer).map_or(Instant::ZERO, |it| it.times.contact);
        let all_seen_at = self.cluster.peers_of(address).map(contact).min().unwrap_or(now);
        let knows_of_any_failover =
            is_sent_on || server.slots_since(all_seen_at.max(now - VOUCH)).contains(slot);
        if !knows_of_any_failover || self.servers.values().any(has_old_grants) {
            return None;
        }
        // A node with no slots has no term, so the hold stays in that of the slot's owner.
        let owner =
            self.servers.iter().find(|(_, it)| it.slots.contains(slot)).map(|(node, _)| node);
        self.conditions(now, if server.slots.is_empty() { owner? } else { address }).trust()
    }
}

/// Whether another process has stamped this copy since the server started. A snapshot is older than the
/// process that loads it.
fn is_anothers_since_start(copy: &StoredRecord, facts: &Facts) -> bool {
    let age_ms = copy.read_at_ms.saturating_sub(copy.stamp_ms);
    copy.record.as_ref().is_some_and(|it| it.run != facts.info.run)
        && age_ms + ms(CLOCK_SLACK) < ms(facts.info.least_uptime)
}
