//! What workers record.

use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::locks::Lock;

/// Numbers the spans of one process.
pub type SpanId = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// A guard was valid at `at`, and promised to stay so up to `until`.
    Began {
        span: SpanId,
        origin: Origin,
        weight: u8,
        tokens: Vec<(Lock, u64)>,
        at: Time,
        until: Time,
    },
    Renewed {
        span: SpanId,
        until: Time,
    },
    /// Written before the guard is let go.
    Ended {
        span: SpanId,
        at: Time,
        was_lost: bool,
    },
    /// `release` returned at `at`, for a guard that had promised to be valid up to `until`.
    Released {
        lock: Lock,
        until: Option<Time>,
        at: Time,
        was_lost: bool,
    },
    /// A hold that had been lost or let go said that it was valid.
    Revived {
        lock: Lock,
        at: Time,
    },
    /// A once has recorded its run, which keeps others out up to `until`.
    Remembered {
        span: SpanId,
        until: Time,
    },
    /// The store acknowledged a write of the counter.
    Counted {
        token: u64,
        value: u64,
    },
    /// Written before the call.
    CountingDown {
        round: u64,
        at: Time,
    },
    LatchOpened {
        round: u64,
        at: Time,
    },
    /// The faults have stopped, and a task wants this lock once more.
    Waiting(Lock),
    Served(Lock),
    /// An error that no fault excuses, or a panic.
    Failed {
        at: Time,
        cause: String,
    },
}

impl Record {
    /// Whether the server, or a task before in the same turn, granted a lock anew.
    pub fn is_acquisition(&self) -> bool {
        matches!(self, Self::Began { origin: Origin::Granted | Origin::GrantedFixed, .. })
    }
}

/// How a span came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Granted,
    /// With a fixed lease, whose end is no loss.
    GrantedFixed,
    /// From a ticket, with the token of the hold that was detached.
    Resumed,
    /// The reading that follows a writing.
    Downgraded,
}

/// All that one process recorded.
#[derive(Debug)]
pub struct Log {
    /// Its place among the workers, which the next process takes when it is killed.
    pub seat: usize,
    pub records: Vec<Record>,
}
