//! Whether a Cluster node has lately restarted, where no term shows that.
//!
//! A's key migrates to a node with no slots, which restarts. It had no term, so it would begin a first
//! one, and grant A's lock after 3 s. Pausing every young node would make each scale-out an outage.

use std::time::Duration;

use super::Topology;
use super::server::Server;
use super::timing::{FIRST_PAUSE, ms};
use crate::clock::Instant;
use crate::target::Address;

const MOST_SIGHTINGS: usize = 256;

/// A process that was a Cluster node, as a client saw it before it knew a term of it.
pub(super) struct Sighting {
    /// It outlasts a restart at any address, unless the node loses its `nodes.conf`.
    id: Option<String>,
    address: Address,
    run: String,
    at: Instant,
}

impl Topology {
    pub(super) fn note_sighting(&mut self, now: Instant, address: &Address, id: Option<String>) {
        let Some(run) = self.run_of(address) else { return };
        self.sightings.retain(|it| it.run != run);
        self.sightings.insert(0, Sighting { id, address: address.clone(), run, at: now });
        self.sightings.truncate(MOST_SIGHTINGS);
    }

    /// Whether holds that an earlier process of this node had can still be valid.
    pub(super) fn has_lately_restarted(&self, now: Instant, address: &Address) -> bool {
        let Some(facts) = &self.servers[address].facts else { return false };
        let uptime = facts.info.least_uptime + (now - facts.clock.received);
        let was_in_use_before = |peer: &Server| {
            peer.record_and_clock().is_some_and(|(record, clock)| {
                record.began_ms + ms(uptime + FIRST_PAUSE) < clock.at_least(now)
                    && uptime < Duration::from_millis(record.horizon_ms)
            })
        };
        let mut peers = self.cluster.peers_of(address).filter_map(|it| self.servers.get(it));
        // Some operators repeat the `MEET` after a restart, so it takes a witness to see through that.
        peers.any(was_in_use_before)
            && (!facts.has_met || self.has_seen_before(now, address, &facts.info.run))
    }

    /// Whether this client has seen the node as a process other than `run`.
    fn has_seen_before(&self, now: Instant, address: &Address, run: &str) -> bool {
        let id = self.sightings.iter().find(|it| it.run == run).and_then(|it| it.id.as_ref());
        // Much later, an address is more likely to have gone to another node.
        let is_same_node = |it: &Sighting| {
            id.is_some() && it.id.as_ref() == id
                || it.address == *address && now < it.at + 2 * self.settings.horizon
        };
        self.sightings.iter().any(|it| it.run != run && is_same_node(it))
    }
}
