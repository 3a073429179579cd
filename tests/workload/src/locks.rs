//! The locks that workers fight over, and what each of them allows.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoEnumIterator};

/// The number of workers at a time. In chaos, that is one for each backend and runtime.
pub const WORKERS: usize = 4;
/// A latch opens once every worker has counted down.
pub const LATCH_COUNT: usize = WORKERS;
pub const SPREAD_NAMES: u8 = 100;
pub const SHARED_OUT: u8 = 3;
pub const PERMITS: u8 = 3;
pub const PREFIX: &str = "test:";
/// In the Cluster slot of [`Lock::Counter`].
pub const COUNTER_KEY: &str = "{counter}:value";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumIter,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Lock {
    /// Held so briefly that the tasks of one process hand it to each other.
    HotMutex,
    /// One of [`SPREAD_NAMES`], which is mostly free. The server stores a free mutex's holder in
    /// another form, and requests for many names travel together.
    SpreadMutex(u8),
    FairMutex,
    /// Taken alone, and as a multi-lock with the next.
    MultiLeft,
    MultiRight,
    Rwlock,
    Semaphore,
    Ticket,
    Once,
    Election,
    Redisson,
    Plain,
    /// A mutex whose holders are unlocked by force, and so may end before their deadline.
    Forced,
    /// One of the [`SHARED_OUT`] resources of a pool.
    Resource(u8),
    /// One of [`SHARED_OUT`] partitions.
    Partition(u8),
    /// Guards a counter that is read and written back.
    Counter,
    /// A new latch for each round.
    Latch,
}

impl Lock {
    /// One lock of each family that a quorum, or any other topology, offers.
    pub fn all(is_quorum: bool) -> impl Iterator<Item = Self> {
        use Lock::*;
        Self::iter().filter(move |lock| {
            !is_quorum
                || matches!(
                    lock,
                    HotMutex
                        | SpreadMutex(_)
                        | MultiLeft
                        | MultiRight
                        | Election
                        | Counter
                        | Plain
                        | Forced
                )
        })
    }

    /// The weight that may be held at once. A hold of all of it is exclusive.
    pub fn capacity(self) -> u8 {
        match self {
            Self::Rwlock => u8::MAX,
            Self::Semaphore => PERMITS,
            _ => 1,
        }
    }

    /// Its name for dlock, whose hash tag is its family.
    pub fn name(self) -> String {
        match self {
            Self::SpreadMutex(number) | Self::Resource(number) => format!("{{{self}}}:{number}"),
            _ => format!("{{{self}}}"),
        }
    }

    /// Whether it is in another library's format, which needs a TTL.
    pub fn is_foreign(self) -> bool {
        matches!(self, Self::Redisson | Self::Plain)
    }

    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }

    /// Whether it is taken over and over, and mostly for no time.
    pub fn is_hurried(self) -> bool {
        matches!(self, Self::HotMutex | Self::SpreadMutex(_))
    }
}

/// Whether a key is one of dlock's that must be gone once nobody holds or wants a lock.
pub fn must_go(key: &str) -> bool {
    match key.strip_prefix(PREFIX) {
        Some(own) => !own.starts_with("token") && !own.starts_with("term"),
        None => [Lock::Redisson, Lock::Plain].iter().any(|lock| lock.name() == key),
    }
}
