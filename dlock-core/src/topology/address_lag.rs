//! After a failover on a plain URL, the address may still lead some clients to another server. A term
//! need not wait for that to end once every server with a recent copy follows its own.

use super::succession::Evidence;
use super::timing::{CLOCK_SLACK, TRUST, ms};
use crate::protocol::term::{PauseCause, Predecessor, Record};

impl Evidence<'_> {
    pub(super) fn end_address_lag(&self, record: &mut Record) {
        // A sync that this server's copy has missed may be that of a replica which was promoted too.
        let has_stepped_down =
            record.previous.as_ref().is_some_and(|it| Some((it.id, it.syncs)) == self.stepped_down);
        if let Some(opens_ms) = self.opens_without_lag_ms(record).filter(|_| has_stepped_down) {
            (record.opens_ms, record.old_grants_until_ms) = (opens_ms, opens_ms);
        }
    }

    /// When the term could open if the old primary is known to be a replica, unless that gains
    /// nothing.
    pub(super) fn opens_without_lag_ms(&self, record: &Record) -> Option<u64> {
        let previous = record.previous.as_ref().filter(|_| record.cause == PauseCause::Failover)?;
        // P follows R, and is promoted back before it has loaded R's data. It did step down, but the
        // address may still lead to R, of whose term it knows nothing.
        if previous.run == record.run || !have_all_followed(previous, record) {
            return None;
        }
        let opens_ms = (self.now_ms + ms(TRUST)).max(previous.opens_ms);
        (opens_ms + ms(CLOCK_SLACK) < record.opens_ms).then_some(opens_ms)
    }
}

/// R is promoted and gets the address. Then this server does instead, and a new replica makes up the
/// number. So only one of the old replicas, this server, may be missing, and none may have left lately.
fn have_all_followed(previous: &Predecessor, record: &Record) -> bool {
    let missing = previous.replicas.iter().filter(|it| !record.replicas.contains(it)).count();
    !previous.was_in_doubt && missing <= 1 && record.replicas.len() as u64 >= previous.links
}
