//! For how long a hold can be trusted: no longer than the server keeps it, and no longer than the
//! server's term allows.

use std::time::Duration;

use crate::clock::{Instant, drift_allowance};
use crate::protocol::Grant;
use crate::protocol::term::{TermId, TermUpdate, Trust};

#[derive(Clone, Copy, Debug)]
pub(super) struct Validity {
    /// It never moves back.
    pub(super) until: Instant,
    pub(super) term: TermId,
    /// When the server of that term first answered that it had the hold.
    pub(super) in_term_since: Instant,
    latest: Extension,
    /// A renewal may be answered while a heartbeat is on its way, every time, and that heartbeat
    /// then confirms the one before.
    earlier: Extension,
}

/// The server had the hold up to `expires` when its answer came at `answered`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extension {
    pub(super) expires: Instant,
    /// The key moves to another node, which loses it. The old node's heartbeats show nothing of that,
    /// so they confirm a hold for no more than the horizon after its own renewal.
    horizon: Instant,
    answered: Instant,
}

impl Extension {
    /// For a holder who asked at `sent`, and got `grant` at `now`.
    pub(super) fn new(now: Instant, sent: Instant, grant: Grant, horizon: Duration) -> Self {
        let end_of = |length| sent + length - drift_allowance(length);
        Self { expires: end_of(grant.lease_left), horizon: end_of(horizon), answered: now }
    }

    fn end(self) -> Instant {
        self.expires.min(self.horizon)
    }
}

impl Validity {
    pub(super) fn new(latest: Extension, trust: &Trust) -> Self {
        let until = latest.end().min(trust.until);
        Self { until, term: trust.term, in_term_since: latest.answered, latest, earlier: latest }
    }

    /// Whether the hold may go on in the term that `trust` is about.
    ///
    /// A's hold runs out on the old primary, since A now renews on the new one, and the old one
    /// grants it to B. That cannot happen while A's validity from before lasts, so that has to
    /// outlast every grant of the old one.
    pub(super) fn carries_over_to(&self, trust: &Trust) -> bool {
        trust.term == self.term || self.until > trust.old_grants_until
    }

    pub(super) fn extend(&mut self, renewal: Extension, trust: &Trust) {
        let renewed = Self::new(renewal, trust);
        let Self { latest: earlier, in_term_since, .. } =
            if trust.term == self.term { *self } else { renewed };
        *self = Self { until: self.until.max(renewed.until), earlier, in_term_since, ..renewed };
    }

    /// Heartbeats extend a hold with no renewal, as far as the server already keeps it.
    pub(super) fn confirm(&mut self, update: &TermUpdate) {
        let confirmed = [self.latest, self.earlier]
            .into_iter()
            .filter(|it| it.answered < update.confirmed_before);
        let confirmed = confirmed.map(|it| it.end().min(update.horizon)).max().unwrap_or_default();
        self.until = self.until.max(confirmed).max(self.latest.end().min(update.trust.until));
    }

    /// How much longer the server keeps the hold.
    pub(super) fn lease_left(&self, now: Instant) -> Duration {
        self.latest.expires - now
    }
}
