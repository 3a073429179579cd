//! Whether a replica that has been promoted was in step, and so needs only a short pause.

use std::time::Duration;

use super::succession::Evidence;
use super::timing::{CLOCK_SLACK, DOUBT, ms};
use crate::protocol::keys::Deployment;
use crate::protocol::term::{PauseCause, Record, StoredRecord};
use crate::target::Address;

/// Redis counts idle times in whole seconds.
const IDLE_TIME_STEP: Duration = Duration::from_secs(1);

impl Evidence<'_> {
    /// Whether this server has every write that the old primary's clients took for confirmed. They
    /// stop taking any for confirmed for `DOUBT` once a replica leaves, so a younger stamp is enough.
    pub(super) fn was_in_step(&self, copy: &StoredRecord) -> bool {
        let Some(previous) = &copy.record else { return false };
        let age = Duration::from_millis(self.now_ms.saturating_sub(copy.stamp_ms));
        let is_recent = age < DOUBT && copy.stamp_ms < self.now_ms + ms(CLOCK_SLACK);
        // R confirms a write, restarts from an older snapshot, and is promoted: its stamp is recent,
        // but the write is gone. Only a stamp from after its start shows that it has caught up.
        let has_lost_nothing = age < self.info.least_uptime;
        let is_same_history =
            !previous.history.is_empty() && self.info.followed == previous.history;
        // B begins a term on an empty server, R's link breaks, and C then lengthens the pause. R's
        // copy still has the short one.
        let has_final_pause =
            previous.cause == PauseCause::Failover || copy.stamp_ms >= previous.opens_ms;
        is_recent
            && has_final_pause
            && has_lost_nothing
            && is_same_history
            && self.was_waited_for(previous)
    }

    /// Whether the heartbeats that stamped this record waited for this server.
    fn was_waited_for(&self, record: &Record) -> bool {
        let is_own = |it: Address| it == *self.address || Some(&it) == self.local_address;
        let is_listed = record.replicas.iter().filter_map(|it| Address::parse(it)).any(is_own);
        // R leaves at 0, and a hold is confirmed without it at 80. It returns at 81, and is promoted
        // when it has replayed the backlog up to a stamp from 79. That record does not list it.
        let was_linked = is_listed || self.has_lately_kept_up();
        let counted = match self.deployment {
            // Sentinel also promotes a replica of a replica, which gets stamps and confirms nothing.
            Deployment::Sentinel => is_listed,
            Deployment::Cluster => {
                was_linked && self.slots.intersection(&record.slots) == *self.slots
            }
            Deployment::Plain => was_linked,
            Deployment::Quorum => false,
        };
        counted && record.links > 0 && !record.is_unconfirmed
    }

    /// For a server whose address NAT hides. It was linked when the older receipt arrived, and has all
    /// that was written until then. From then on it was waited for, or else the term was in doubt.
    fn has_lately_kept_up(&self) -> bool {
        self.receipts.is_some_and(|it| {
            let age = Duration::from_millis(self.now_ms.saturating_sub(it.older_ms));
            // One from before its start came with a snapshot, and not over a link.
            age + CLOCK_SLACK < DOUBT.min(self.info.least_uptime)
                && it.received_ms + ms(IDLE_TIME_STEP + CLOCK_SLACK) <= it.newer_ms
        })
    }
}
