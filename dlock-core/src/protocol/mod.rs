//! The operations that the lock script runs, and what comes of them. See `docs/protocol.md`.

pub(crate) mod batch;
mod codes;
#[cfg(test)]
mod differential_test;
pub(crate) mod expiry;
pub(crate) mod fence;
#[cfg(test)]
mod format_test;
pub(crate) mod incarnation;
pub(crate) mod keys;
#[cfg(test)]
pub(crate) mod model;
#[cfg(test)]
mod model_test;
pub(crate) mod receipts;
pub(crate) mod reply;
pub(crate) mod script;
pub(crate) mod slots;
pub(crate) mod term;
#[cfg(test)]
mod test_server;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::term::{Pause, Trust};
use crate::Error;
use crate::clock::Instant;

/// What a name is used as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A plain or a fair mutex.
    Mutex,
    /// A read-write lock.
    RwLock,
    /// A semaphore.
    Semaphore,
    /// A countdown latch.
    Latch,
    /// A mutex shared with Redisson.
    Redisson,
    /// A `SET NX PX` lock, shared with libraries in other languages.
    Plain,
    /// The record of a `once` that has run.
    Once,
}

impl Kind {
    /// A short name for people and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mutex => "mutex",
            Self::RwLock => "rwlock",
            Self::Semaphore => "semaphore",
            Self::Latch => "latch",
            Self::Redisson => "redisson",
            Self::Plain => "plain",
            Self::Once => "once",
        }
    }

    /// Whether its key is in another library's format.
    pub(crate) fn is_foreign(self) -> bool {
        matches!(self, Self::Redisson | Self::Plain)
    }

    /// How the stored state of this kind starts.
    pub(crate) fn form(self) -> &'static [u8; 2] {
        match self {
            Self::Mutex | Self::Redisson | Self::Plain => b"1M",
            Self::RwLock => b"1R",
            Self::Semaphore => b"1S",
            Self::Latch => b"1C",
            Self::Once => b"1O",
        }
    }

    pub(crate) fn from_form(form: &[u8]) -> Option<Self> {
        let kinds = [Self::Mutex, Self::RwLock, Self::Semaphore, Self::Latch, Self::Once];
        kinds.into_iter().find(|kind| kind.form() == form)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One key on the server. A lock of a foreign kind is the other library's own key.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Lock {
    pub(crate) digest: u64,
    pub(crate) key: Box<str>,
    pub(crate) name_at: usize,
    /// Before the name of its pool or its partitions, if it is one of those.
    full_name_at: usize,
    pub(crate) kind: Kind,
    /// Its Cluster slot, whether or not the server shards.
    pub(crate) slot: u16,
    /// The user's label for it in metrics.
    pub(crate) group: OnceLock<Box<str>>,
    /// Set where waiters have no queue, and listen here for a release.
    pub(crate) hint_channel: Option<Box<str>>,
    is_on_quorum: bool,
}

impl Hash for Lock {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest);
    }
}

impl Lock {
    pub(crate) fn name(&self) -> &str {
        &self.key[self.name_at..]
    }

    pub(crate) fn is_on_quorum(&self) -> bool {
        self.is_on_quorum
    }

    pub(crate) fn lost(&self) -> Error {
        Error::Lost(self.name().into())
    }

    pub(crate) fn timed_out(&self) -> Error {
        Error::TimedOut(self.name().into())
    }

    pub(crate) fn in_use_as(&self, form: &[u8]) -> Error {
        let clash = |found| Error::WrongKind {
            name: self.key[self.full_name_at..].into(),
            found,
            asked: self.kind,
        };
        Kind::from_form(form).map_or_else(Error::newer_format, clash)
    }
}

/// What a hold asks for. It is admitted while the weights of all holders fit its limit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HoldSpec {
    pub(crate) weight: u64,
    pub(crate) limit: u64,
    pub(crate) lease: Duration,
    pub(crate) is_fixed: bool,
    pub(crate) label: Option<Arc<str>>,
}

/// A writer's weight, and the limit of a read-write lock. A reader weighs 1.
pub(crate) const WRITE_WEIGHT: u64 = 1 << 40;

/// The limit of a hold that shares a mutex, and weighs 1. A mutex's is 1 on the server, so the weight is
/// a fraction there.
pub(crate) const MUTEX_SHARES: u64 = 1 << 30;

/// How long a waiter's entry lasts with no refresh. The model test holds the Lua to it.
pub(crate) const WAITER_LEASE: Duration = Duration::from_millis(3500);

/// 16 random hex digits, drawn for each client.
pub(crate) type ClientId = [u8; 16];

/// Names one attempt to take a lock, and the hold that comes of it. Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EntryId {
    pub(crate) client: ClientId,
    pub(crate) number: u64,
}

impl EntryId {
    pub(crate) fn to_bytes(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        bytes[..16].copy_from_slice(&self.client);
        bytes[16..].copy_from_slice(&self.number.to_le_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (client, number) = bytes.split_first_chunk()?;
        Some(Self { client: *client, number: u64::from_le_bytes(number.try_into().ok()?) })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub(crate) lock: Arc<Lock>,
    pub(crate) entry: EntryId,
    pub(crate) action: Action,
}

impl Op {
    /// Whether its sender goes on waiting after this outcome, and so needs wake-ups.
    pub(crate) fn waits_after(&self, outcome: &Outcome) -> bool {
        match outcome {
            Outcome::Queued { .. } => true,
            Outcome::Busy { .. } => matches!(
                self.action,
                Action::Acquire { waits: true, .. } | Action::TakeForeign { waits: true, .. }
            ),
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Takes the lock with `reserve` tokens, or joins its queue if `waits`.
    Acquire { spec: HoldSpec, waits: bool, reserve: u16 },
    /// Takes another library's key, unless `courtesy_ms` has a free one left to that library.
    TakeForeign { spec: HoldSpec, waits: bool, token: u64, courtesy_ms: u16 },
    /// Extends a hold or a place in the queue. Never creates one. With `replaces_token`, the server
    /// lists the hold under `token` from now on.
    Keep { spec: HoldSpec, token: u64, held_for: Duration, replaces_token: bool },
    /// Puts a valid hold back on a server that has lost it.
    Reclaim { spec: HoldSpec, token: u64, held_for: Duration },
    /// Ends a hold or gives up a place.
    Leave(Release),
    /// Leaves the hold standing for this long, with no holder.
    Detach(Duration),
    /// Takes over a detached hold.
    Resume { spec: HoldSpec, from: Box<EntryId>, token: u64 },
    /// Records on one server of a quorum what the majority has granted.
    Install { spec: HoldSpec, token: u64, reserve: u16 },
    /// Keeps a hold from being renewed, and tells its holder on this channel.
    Revoke(Box<str>),
    /// Remembers a run of a `once`.
    Record(Box<RunRecord>),
    /// Stores a semaphore's limit, or removes it.
    SetLimit(Option<u32>),
    /// Reads how much more weight fits.
    Peek(HoldSpec),
    /// Removes another library's holder, by the label that its status shows.
    Evict(Box<str>),
}

#[derive(Clone, Debug)]
pub(crate) struct RunRecord {
    /// Its lease is for how long the run is remembered.
    pub(crate) spec: HoldSpec,
    pub(crate) token: u64,
    pub(crate) result: Arc<[u8]>,
    /// Otherwise the record takes the place of the runner's hold.
    pub(crate) keeps_hold: bool,
}

impl Action {
    /// Whether it ends a hold for its holder, and leaves something on the server in its place.
    pub(crate) fn detaches(&self) -> bool {
        matches!(self, Self::Detach(_) | Self::Record(_))
    }

    /// Whether it asks for a new hold.
    pub(crate) fn admits(&self) -> bool {
        matches!(self, Self::Acquire { .. } | Self::TakeForeign { .. } | Self::Resume { .. })
    }

    /// Whether it can start a hold. A waiter's refresh can, and has no token yet.
    pub(crate) fn may_grant(&self) -> bool {
        self.admits() || matches!(self, Self::Keep { token: 0, .. })
    }
}

/// Why an entry is being taken off, which decides whether that waits for replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    First,
    /// A copy that goes wherever the attempt after it does, so that this cannot overtake it.
    BeforeAttempt,
    /// A server may have missed it, or have made the entry only after it.
    Repeat,
    /// Of another's hold, so no client would repeat it after a failover.
    Forced,
}

#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub(crate) outcome: Outcome,
    /// No later than when the request was sent.
    pub(crate) sent: Instant,
    /// The server's clock when it ran the request.
    pub(crate) server_ms: u64,
    /// `None` if the answer cannot be shown to come from a known term.
    pub(crate) trust: Option<Trust>,
    /// Whatever the outcome, some members of a quorum have done it, or may have.
    pub(crate) is_partial: bool,
    /// It may have run after requests that were sent later.
    pub(crate) was_resent: bool,
}

impl Answer {
    pub(crate) fn new(outcome: Outcome, sent: Instant) -> Self {
        Self { outcome, sent, server_ms: 0, trust: None, is_partial: false, was_resent: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Granted(Grant),
    /// In the queue. The first in line learns when a holder's lease may next run out.
    Queued {
        retry_in: Duration,
        /// How many wait, itself included.
        waiters: u32,
    },
    /// `used` is the weight that dlock's holders have.
    Busy {
        retry_in: Duration,
        used: u64,
    },
    /// This much more weight fits.
    Room(u64),
    /// There is no such entry.
    Gone,
    Done,
    Failed(Failure),
    /// It was not sent, since the server cannot be trusted just now.
    Deferred(Error),
    /// It was not sent, since the server's term has yet to open.
    Paused(Pause),
}

impl Outcome {
    /// `None` if it is an answer.
    pub(crate) fn into_error(self, now: Instant) -> Option<Error> {
        match self {
            Self::Failed(Failure { error, .. }) | Self::Deferred(error) => Some(error),
            Self::Paused(pause) => Some(pause.error(now)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Grant {
    pub(crate) token: u64,
    /// How many tokens from `token` on belong to this hold.
    pub(crate) reserved: u64,
    pub(crate) lease_left: Duration,
    /// For a permit that has been resumed, the limit under which it was granted.
    pub(crate) limit: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Whether the request may have taken effect, or still may.
    pub(crate) may_have_run: bool,
}

impl Failure {
    pub(crate) fn not_run(error: Error) -> Self {
        Self { error, may_have_run: false }
    }

    pub(crate) fn unknown(error: Error) -> Self {
        Self { error, may_have_run: true }
    }
}

/// The server's word that a waiter now has its lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Push {
    pub(crate) entry: EntryId,
    pub(crate) token: u64,
    pub(crate) reserved: u64,
    pub(crate) deadline_ms: u64,
}
