//! Events and metrics. Names appear in events only: as labels they would be unbounded.

use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Loss};
use crate::protocol::Lock;
use crate::protocol::term::{PauseCause, TermId};

/// Something that the machine or the topology has noticed. It is reported once their mutex is free.
#[derive(Debug)]
pub(crate) enum Event {
    RenewalFailed(Arc<Lock>, Error),
    Lost(Arc<Lock>, Loss),
    Reclaimed(Arc<Lock>),
    WakeUpsDown(Error),
    SweepRefused(Error),
    OutOfReach {
        server: String,
        error: Error,
    },
    BackInReach {
        server: String,
        after: Duration,
    },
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

/// Records a metric, with the labels of a lock and any more.
macro_rules! measure {
    ($kind:ident $name:literal . $method:ident($value:expr) $(, $lock:expr $(, $label:literal => $text:expr)*)?) => {
        #[cfg(feature = "metrics")]
        {
            #[allow(unused_mut)]
            let mut labels = Vec::<metrics::Label>::new();
            $(
                labels.push(metrics::Label::new("kind", $lock.kind.as_str()));
                labels.extend($lock.group.get().map(|group| metrics::Label::new("group", group.to_string())));
                $(labels.push(metrics::Label::new($label, $text));)*
            )?
            metrics::$kind!($name, labels).$method($value);
        }
    };
}

/// Gives the recorder that is installed a description of each metric.
pub(crate) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit::Seconds, describe_counter, describe_gauge, describe_histogram};
        describe_counter!("dlock_acquires_total", "Attempts to take a lock, by outcome");
        describe_histogram!("dlock_wait_seconds", Seconds, "How long an attempt took, by outcome");
        describe_histogram!("dlock_hold_seconds", Seconds, "How long a lock was held");
        describe_gauge!("dlock_held", "Locks that this process holds");
        describe_gauge!("dlock_waiting", "Tasks of this process that wait for a lock");
        describe_counter!(
            "dlock_renewal_failures_total",
            "Renewals that failed, and were tried again"
        );
        describe_counter!("dlock_losses_total", "Holds that ended against their holder's will");
        describe_counter!(
            "dlock_reclaims_total",
            "Holds that were put back on a server that had lost them"
        );
        describe_counter!("dlock_outages_total", "Times that a server went out of reach");
        describe_counter!("dlock_terms_total", "Terms that this client has found or begun");
        describe_counter!(
            "dlock_pauses_total",
            "Pauses of new locks after a failover or a loss of data"
        );
        describe_counter!(
            "dlock_doubts_total",
            "Times that a replica left, so that holds became short"
        );
    }
}

impl Event {
    pub(crate) fn report(self) {
        match self {
            Self::RenewalFailed(lock, error) => {
                tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, %error, "renewal failed");
                measure!(counter "dlock_renewal_failures_total".increment(1), lock);
            }
            Self::Lost(lock, loss) => {
                let cause = loss.why();
                tracing::warn!(target: "dlock", name = ?lock.name(), kind = %lock.kind, cause, "lost");
                measure!(counter "dlock_losses_total".increment(1), lock);
            }
            Self::Reclaimed(lock) => {
                tracing::info!(target: "dlock", name = ?lock.name(), kind = %lock.kind, "claimed back");
                measure!(counter "dlock_reclaims_total".increment(1), lock);
            }
            Self::WakeUpsDown(error) => {
                tracing::warn!(target: "dlock", %error, "wake-ups are down; waiters poll meanwhile")
            }
            Self::SweepRefused(error) => {
                tracing::warn!(target: "dlock", %error, "cannot clear the keys that have run out")
            }
            Self::OutOfReach { server, error } => {
                tracing::warn!(target: "dlock", server, %error, "the server is out of reach");
                measure!(counter "dlock_outages_total".increment(1));
            }
            Self::BackInReach { server, after } => {
                tracing::info!(target: "dlock", server, ?after, "the server is back")
            }
            Self::Term { server, term } => {
                tracing::info!(target: "dlock", server, term = format!("{term:016x}"), "term");
                measure!(counter "dlock_terms_total".increment(1));
            }
            Self::Paused { server, cause, remaining } => {
                tracing::warn!(target: "dlock", server, %cause, ?remaining, "new locks are paused");
                measure!(counter "dlock_pauses_total".increment(1));
            }
            Self::Doubt { server, remaining } => {
                tracing::warn!(target: "dlock", server, ?remaining, "in doubt: a replica has left, so holds are trusted for seconds at a time");
                measure!(counter "dlock_doubts_total".increment(1));
            }
        }
    }
}

/// How an attempt to take a lock has ended.
pub(crate) enum Attempt<'a> {
    Acquired { token: u64 },
    Busy,
    Cancelled,
    Failed(&'a Error),
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn waiting(lock: &Lock) {
    measure!(gauge "dlock_waiting".increment(1), lock);
}

/// Follows each [`waiting`].
pub(crate) fn waited(lock: &Lock, attempt: &Attempt<'_>, waited: Duration) {
    let outcome = match attempt {
        Attempt::Acquired { .. } => "acquired",
        Attempt::Busy => "busy",
        Attempt::Cancelled => "cancelled",
        Attempt::Failed(Error::TimedOut(_)) => "timed_out",
        Attempt::Failed(Error::Paused { .. }) => "paused",
        Attempt::Failed(error) if error.is_transient() => "unreachable",
        Attempt::Failed(_) => "refused",
    };
    match attempt {
        Attempt::Acquired { token } => {
            tracing::debug!(target: "dlock", name = ?lock.name(), kind = %lock.kind, token, ?waited, "acquired");
            measure!(gauge "dlock_held".increment(1), lock);
        }
        Attempt::Failed(error) => {
            tracing::info!(target: "dlock", name = ?lock.name(), kind = %lock.kind, outcome, ?waited, %error, "not acquired")
        }
        Attempt::Busy | Attempt::Cancelled => {
            tracing::debug!(target: "dlock", name = ?lock.name(), kind = %lock.kind, outcome, ?waited, "not acquired")
        }
    }
    measure!(gauge "dlock_waiting".decrement(1), lock);
    measure!(counter "dlock_acquires_total".increment(1), lock, "outcome" => outcome);
    measure!(histogram "dlock_wait_seconds".record(waited), lock, "outcome" => outcome);
}

pub(crate) fn released(lock: &Lock, held: Duration) {
    tracing::debug!(target: "dlock", name = ?lock.name(), kind = %lock.kind, ?held, "released");
    measure!(gauge "dlock_held".decrement(1), lock);
    measure!(histogram "dlock_hold_seconds".record(held), lock);
}
