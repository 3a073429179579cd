//! What only the replicas of the server behind a plain URL can say: whether one that has left was
//! promoted by hand, and whether one that is linked is the old primary.

use super::timing::TRUST;
use super::{Info, Topology};
use crate::backend::Value;
use crate::clock::Instant;
use crate::protocol::term::{Predecessor, StoredRecord};
use crate::target::Address;

impl Topology {
    /// The replicas that have left a server behind a plain URL, if it is time to ask them for their
    /// records. One that was promoted by hand looks just like a dead one to its old primary.
    pub(crate) fn poll_missing_replicas(
        &mut self,
        now: Instant,
        address: &Address,
    ) -> Vec<Address> {
        let Some(server) =
            self.servers.get_mut(address).filter(|it| it.missing_asked_at < now - TRUST / 2)
        else {
            return Vec::new();
        };
        let missing =
            server.copies.values().filter_map(|it| it.record.as_ref()).flat_map(|it| &it.missing);
        let missing: Vec<_> = missing.filter_map(|it| Address::parse(it)).collect();
        (server.missing_asked_at, server.successor) = match missing.is_empty() {
            true => (Instant::ZERO, None),
            false => (now, server.successor.take()),
        };
        missing
    }

    /// `answers` are the records of those missing replicas that could be asked.
    pub(crate) fn handle_missing_replicas(
        &mut self,
        now: Instant,
        address: &Address,
        answers: Vec<(Address, StoredRecord)>,
    ) {
        let Some(server) = self.servers.get_mut(address) else { return };
        let own = server.copies.values().find_map(|it| it.record.as_ref()).map(|it| it.id);
        let succeeds = |copy: &StoredRecord| {
            copy.record
                .as_ref()
                .and_then(|it| it.previous.as_ref())
                .is_some_and(|it| Some(it.id) == own)
        };
        server.successor =
            answers.into_iter().find(|(_, copy)| succeeds(copy)).map(|(replica, _)| replica);
        self.review(now, address);
    }

    /// The replicas to ask for their `INFO`, if the pause would be shorter with the old primary
    /// among them.
    pub(crate) fn poll_linked_replicas(
        &self,
        now: Instant,
        address: &Address,
    ) -> Option<(Predecessor, Vec<Address>)> {
        let record = self.wanted_record(now, address, 0)?;
        self.evidence(now, address)?.opens_without_lag_ms(&record)?;
        let replicas = record.replicas.iter().filter_map(|it| Address::parse(it)).collect();
        Some((record.previous?, replicas))
    }

    pub(crate) fn handle_linked_replicas(&mut self, previous: &Predecessor, infos: Vec<Value>) {
        let mut infos = infos.into_iter().filter_map(|it| Info::read(it).ok()?.ok());
        let old = infos.find(|it| it.is_replica && !it.run.is_empty() && it.run == previous.run);
        if let Some(replication) = old.and_then(|it| it.replication) {
            self.stepped_down = Some((previous.id, replication.syncs));
        }
    }
}
