//! What a holder, or whoever unlocks by force, can change about a hold that stands.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::queue::Phase;
use super::{Claim, Lane, Machine, Mode};
use crate::clock::Instant;
use crate::error::LossReason;

impl Machine {
    /// From now on the hold is checked, and no longer renewed.
    pub(crate) fn handle_fix_lease(&mut self, now: Instant, claim: &Claim) {
        // A queue that tasks share is found by its spec, and was never taken for a fixed lease.
        if let Some(id) = self.queue_held_by(claim)
            && let queue = &mut self.queues[id]
            && let (Phase::Held(turn), false) = (queue.phase, queue.mode == Mode::TakeTurns)
        {
            // A fixed lease counts from the grant, also on a server that is given the hold back.
            queue.spec.lease += now - turn.since;
            queue.spec.is_fixed = true;
        }
    }

    /// The hold ends at `end`, however well it is renewed.
    pub(crate) fn handle_limit(&mut self, now: Instant, claim: &Claim, end: Instant) {
        if let Some(id) = self.queue_held_by(claim)
            && let Phase::Held(turn) = self.queues[id].phase
        {
            claim.limit(end);
            if self.set_validity(now, id, turn.validity) {
                self.set_due(id, self.queues[id].due);
            }
        }
    }

    /// Moves a fixed lease and a limit to `duration` from now, unless they are later already. The
    /// server learns of it by the next renewal.
    pub(crate) fn handle_extend(&mut self, now: Instant, claim: &Claim, duration: Duration) {
        let Some(id) = self.queue_held_by(claim) else { return };
        let queue = &mut self.queues[id];
        if let (Phase::Held(turn), true) = (queue.phase, queue.spec.is_fixed) {
            queue.spec.lease = queue.spec.lease.max(now - turn.since + duration);
        }
        self.handle_limit(now, claim, claim.ends_at().max(now + duration));
    }

    /// From now on the hold weighs less. Every renewal says so, until one arrives.
    pub(crate) fn handle_lighten(&mut self, now: Instant, claim: &Claim, weight: u64) {
        if let Some(id) = self.queue_held_by(claim) {
            claim.weight.store(weight, SeqCst);
            self.queues[id].spec.weight = weight;
            self.keep(now, id, Lane::Foreground);
        }
    }

    /// The server says that this entry has been unlocked by force.
    pub(crate) fn handle_revocation(&mut self, now: Instant, entry: u64) {
        if let Some(&id) = self.queues_by_entry.get(&entry) {
            self.take_back(now, id, LossReason::Revoked);
        }
    }
}
