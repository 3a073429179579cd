//! What a heartbeat means for the holds, the waits and the releases on its server.

use std::sync::Arc;

use super::queue::Phase;
use super::{Lane, Machine, QueueId};
use crate::clock::Instant;
use crate::protocol::Lock;
use crate::protocol::term::{TermId, TermUpdate};

/// More than this would take tens of megabytes. One that is forgotten costs others a lease at worst.
const MOST_UNCONFIRMED_RELEASES: usize = 200_000;

/// A release that a replica may not have, so a failover could bring its hold back.
pub(super) struct UnconfirmedRelease {
    pub(super) lock: Arc<Lock>,
    pub(super) entry: u64,
    pub(super) answered: Instant,
    pub(super) term: Option<TermId>,
}

impl Machine {
    pub(crate) fn handle_term(&mut self, now: Instant, update: &TermUpdate) {
        let affected =
            self.queues.iter().filter(|(_, queue)| update.slots.contains(queue.lock.slot));
        let mut affected: Vec<_> = affected.map(|(id, queue)| (queue.entry, id)).collect();
        // Attempts that were deferred go in the order in which they were made.
        affected.sort_unstable();
        affected.into_iter().for_each(|(_, id)| self.follow_term(now, id, update));
        let mut again = Vec::new();
        self.unconfirmed_releases.retain(|release| {
            let is_here = update.slots.contains(release.lock.slot);
            let is_of_term = release.term == Some(update.trust.term);
            again.extend((is_here && !is_of_term).then(|| (release.lock.clone(), release.entry)));
            !is_here || is_of_term && release.answered >= update.settled_before
        });
        again.into_iter().for_each(|(lock, entry)| self.repeat_release(now, lock, entry, now));
    }

    fn follow_term(&mut self, now: Instant, id: QueueId, update: &TermUpdate) {
        // It may have ended with another hold of the same guard.
        let Some(queue) = self.queues.get(id) else { return };
        let is_asking = queue.due == Instant::NEVER;
        match queue.phase {
            // A quorum's members each have a term of their own, and its holds rest on renewals alone.
            Phase::Held(_) if queue.lock.is_on_quorum() => {}
            Phase::Held(turn) if turn.validity.term == update.trust.term => {
                let mut validity = turn.validity;
                validity.confirm(update);
                self.set_validity(now, id, validity);
            }
            Phase::Held(turn) if !is_asking && turn.validity.carries_over_to(&update.trust) => {
                self.keep(now, id, Lane::Watchdog)
            }
            Phase::Resting
                if queue.is_deferred && update.can_grant && update.trust.pause.is_none() =>
            {
                self.join(now, id, Lane::Foreground)
            }
            _ => {}
        }
    }

    pub(super) fn keep_until_confirmed(&mut self, release: UnconfirmedRelease) {
        if self.unconfirmed_releases.len() == MOST_UNCONFIRMED_RELEASES {
            self.unconfirmed_releases.pop_front();
        }
        self.unconfirmed_releases.push_back(release);
    }
}
