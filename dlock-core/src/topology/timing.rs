//! The lengths of time on which terms rest. `docs/protocol.md` says how they fit together.

use std::time::Duration;

use crate::clock::{Instant, drift_allowance};

const SECOND: Duration = Duration::from_secs(1);

/// How long a write that replicas have not confirmed is trusted, and so how long a replica that was
/// in step waits before it grants.
pub(super) const TRUST: Duration = SECOND.saturating_mul(4);
/// No grant comes later than this after the arbiter's word.
pub(super) const VOUCH: Duration = SECOND.saturating_mul(10);
/// For this long after its last stamp, a copy counts as recent.
pub(super) const DOUBT: Duration = SECOND.saturating_mul(60);
/// Once an address leads one client to a new primary, it may lead others to the old for this long.
pub(super) const ADDRESS_LAG: Duration = SECOND.saturating_mul(10);
/// On a server that shows no recent use, a client that knows better has this long to say so.
pub(super) const FIRST_PAUSE: Duration = SECOND.saturating_mul(3);
/// A term that finds no record is dated this far ahead, which is the time that it has to be written.
pub(super) const TIME_TO_BEGIN: Duration = Duration::from_millis(100);
/// How far the clocks of two servers may differ, with room to spare.
pub(super) const CLOCK_SLACK: Duration = SECOND;

/// The slots in a record change no more often, or in a resharding each client's heartbeat would find
/// that another's had come first.
pub(super) const RELIST_EVERY: Duration = Duration::from_millis(500);

pub(super) const HEARTBEAT_EVERY: Duration = SECOND;
pub(super) const IDLE_HEARTBEAT_EVERY: Duration = SECOND.saturating_mul(12);
/// A client counts as idle once it has held and asked nothing for this long.
pub(super) const IDLE_AFTER: Duration = SECOND.saturating_mul(10);

/// When a holder stops trusting what lasts for `length` from `start`.
pub(super) fn valid_until(start: Instant, length: Duration) -> Instant {
    if start == Instant::ZERO { start } else { start + length - drift_allowance(length) }
}

pub(super) fn ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// A reading of a server's clock, made at some moment between two on ours.
#[derive(Clone, Copy, Debug)]
pub(super) struct ServerClock {
    pub(super) ms: u64,
    pub(super) sent: Instant,
    pub(super) received: Instant,
}

impl ServerClock {
    /// The least that the server's clock read, or will read, at `time`.
    pub(super) fn at_least(self, time: Instant) -> u64 {
        (self.ms + ms(time - self.received)).saturating_sub(ms(self.received - time) + 1)
    }

    pub(super) fn at_most(self, time: Instant) -> u64 {
        self.ms + ms(time - self.sent) + 2
    }

    /// A moment by which the server's clock is sure to have reached `server_ms`.
    pub(super) fn reaches(self, server_ms: u64) -> Instant {
        match server_ms.checked_sub(self.ms).map(Duration::from_millis) {
            Some(ahead) => self.received + ahead + ahead / 100,
            None => self.received - Duration::from_millis(self.ms - server_ms).mul_f32(0.99),
        }
    }
}
