//! Receipts are two keys that heartbeats write in turn. A replica keeps a key's idle time by its own
//! clock, so they show when it received them, which nothing in its copy of the data can.

use std::time::Duration;

use super::batch::millis;
use super::script;
use crate::backend::{Command, Value};

/// The least time between two receipts.
pub(crate) const RECEIPT_EVERY: Duration = Duration::from_secs(4);

/// What a server that has been promoted shows of them. Times are in ms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Receipts {
    /// When each was written, on the old primary's clock.
    pub(crate) older_ms: u64,
    pub(crate) newer_ms: u64,
    /// When the older arrived, to within about a second, on the server's own.
    pub(crate) received_ms: u64,
}

impl Receipts {
    fn keys(record_key: &str) -> [String; 2] {
        [1, 2].map(|number| format!("{record_key}:receipt{number}"))
    }

    /// Brings its script along, since it is sent seldom and its reply is not read.
    pub(crate) fn write(record_key: &str) -> Command {
        let call = script::RECEIPT.call(3, 3 * record_key.len()).arg(record_key);
        let call = Self::keys(record_key).into_iter().fold(call, Command::arg);
        script::RECEIPT.with_source(&call.number(millis(RECEIPT_EVERY)))
    }

    pub(crate) fn read(record_key: &str) -> [Command; 3] {
        let [one, two] =
            Self::keys(record_key).map(|key| Command::new("OBJECT").arg("IDLETIME").arg(key));
        [Command::new("HMGET").arg(record_key).arg("1").arg("2"), one, two]
    }

    /// `None` if one is missing, or the server keeps no idle times, as under an LFU policy.
    pub(crate) fn decode([written, idle @ ..]: [Value; 3], now_ms: u64) -> Option<Self> {
        let time = |it: &Value| it.as_str()?.parse::<u64>().ok().filter(|ms| *ms <= now_ms);
        let [one, two] = written.as_array()? else { return None };
        let (one, two) = (time(one)?, time(two)?);
        let idle_ms = idle[usize::from(two < one)].as_count()?.checked_mul(1000)?;
        let received_ms = now_ms.checked_sub(idle_ms)?;
        Some(Self { older_ms: one.min(two), newer_ms: one.max(two), received_ms })
    }
}
