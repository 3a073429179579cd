//! Events and metrics. Names appear in events only: as labels they would be unbounded.

use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::protocol::Lock;
use crate::protocol::term::{PauseCause, TermId};

/// Something that the machine or the topology has noticed. It is reported once their mutex is free.
#[derive(Debug)]
pub(crate) enum Event {
    RenewalFailed(Arc<Lock>, Error),
    Lost(Arc<Lock>, &'static str),
    Reclaimed(Arc<Lock>),
    WakeUpsDown(Error),
    /// The first that this client has seen of a term.
    Term {
        server: String,
        term: TermId,
    },
    Paused {
        server: String,
        cause: PauseCause,
        remaining: Duration,
    },
    Doubt {
        server: String,
        remaining: Duration,
    },
}

macro_rules! count {
    ($name:literal $(, $label:literal => $value:expr)*) => {
        #[cfg(feature = "metrics")]
        metrics::counter!($name $(, $label => $value)*).increment(1);
    };
}

impl Event {
    pub(crate) fn report(self) {
        match self {
            Self::RenewalFailed(lock, error) => {
                tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, %error, "renewal failed");
                count!("dlock_renewal_failures_total", "kind" => lock.kind.as_str());
            }
            Self::Lost(lock, cause) => {
                tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, cause, "lost");
                count!("dlock_losses_total", "kind" => lock.kind.as_str());
            }
            Self::Reclaimed(lock) => {
                tracing::info!(target: "dlock", name = ?lock.name(), kind = %lock.kind, "claimed back");
                count!("dlock_reclaims_total", "kind" => lock.kind.as_str());
            }
            Self::WakeUpsDown(error) => {
                tracing::warn!(target: "dlock", %error, "wake-ups are down; waiters poll meanwhile")
            }
            Self::Term { server, term } => {
                tracing::info!(target: "dlock", server, term = format!("{term:016x}"), "term");
                count!("dlock_terms_total");
            }
            Self::Paused { server, cause, remaining } => {
                tracing::warn!(target: "dlock", server, %cause, ?remaining, "new locks are paused");
                count!("dlock_pauses_total");
            }
            Self::Doubt { server, remaining } => {
                tracing::warn!(target: "dlock", server, ?remaining, "in doubt: a replica has left, so holds are trusted for seconds at a time");
                count!("dlock_doubts_total");
            }
        }
    }
}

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
