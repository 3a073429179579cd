//! Events and metrics. Names appear in events only: as labels they would be unbounded.

use std::time::Duration;

use crate::Error;
use crate::protocol::Lock;

pub(crate) fn acquired(lock: &Lock, token: u64, waited: Duration) {
    tracing::debug!(target: "dlock", name = ?lock.name(), kind = %lock.kind, token, ?waited, "acquired");
    #[cfg(feature = "metrics")]
    metrics::histogram!("dlock_wait_seconds", "kind" => lock.kind.as_str()).record(waited);
}

pub(crate) fn released(lock: &Lock, held: Duration) {
    tracing::debug!(target: "dlock", name = ?lock.name(), kind = %lock.kind, ?held, "released");
    #[cfg(feature = "metrics")]
    metrics::histogram!("dlock_hold_seconds", "kind" => lock.kind.as_str()).record(held);
}

pub(crate) fn renewal_failed(lock: &Lock, error: &Error) {
    tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, %error, "renewal failed");
    #[cfg(feature = "metrics")]
    metrics::counter!("dlock_renewal_failures_total", "kind" => lock.kind.as_str()).increment(1);
}

pub(crate) fn lost(lock: &Lock, cause: &'static str) {
    tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, cause, "lost");
    #[cfg(feature = "metrics")]
    metrics::counter!("dlock_losses_total", "kind" => lock.kind.as_str()).increment(1);
}
