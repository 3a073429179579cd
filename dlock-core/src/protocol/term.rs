//! A term is one server process's spell as the primary. This is its record on that server, and what
//! a client concludes from it. `topology` draws the conclusions.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::script;
use super::slots::Slots;
use crate::Error;
use crate::backend::{Command, Value};
use crate::clock::Instant;

const MOST_MS: u64 = 1 << 48;
/// The state of a copy that has no record yet, and that a flush would change.
const RESERVED: &str = "-";

/// Drawn at random by the client that begins the term.
pub(crate) type TermId = u64;

/// Why a server grants nothing new for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PauseCause {
    /// The server shows no recent use, so a client that was using it gets a moment to say so.
    FirstUse,
    /// A replica that was in step has taken over.
    Failover,
    /// The server has restarted or was flushed, or a replica that was not in step has taken over.
    DataLoss,
}

impl fmt::Display for PauseCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::FirstUse => "the server is new to dlock",
            Self::Failover => "a replica has taken over",
            Self::DataLoss => "the server may have lost data, in a restart, a flush or a failover",
        })
    }
}

/// What is stored of a term, as JSON. Times are in ms on the server's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: TermId,
    /// Tells the latest of the copies that a Cluster node keeps.
    pub(crate) revision: u64,
    /// The process's `run_id`, its `master_replid2` and Sentinel's epoch together name the spell.
    pub(crate) run: String,
    pub(crate) followed: String,
    pub(crate) epoch: u64,
    /// Behind a proxy that shards, so does the incarnation of the record's own slot.
    #[serde(default)]
    pub(crate) incarnation: u64,
    /// Its `master_replid`, which a promoted replica shows as `master_replid2`.
    pub(crate) history: String,
    pub(crate) cause: PauseCause,
    pub(crate) began_ms: u64,
    pub(crate) opens_ms: u64,
    /// The last moment at which the server of an earlier term can grant.
    pub(crate) old_grants_until_ms: u64,
    pub(crate) doubt_until_ms: u64,
    /// The longest horizon of any client in this term.
    pub(crate) horizon_ms: u64,
    /// How many replication links the process has ever accepted, and how many it has now.
    pub(crate) syncs: u64,
    pub(crate) links: u64,
    /// Whether any server that is not linked now may have a copy, however old.
    pub(crate) has_strays: bool,
    /// Whether some client trusts its holds with no replica having confirmed them.
    pub(crate) is_unconfirmed: bool,
    /// Until when a held lock may have a TTL; `None` for as long as the server has no `maxmemory`.
    pub(crate) ttls_until_ms: Option<u64>,
    /// How many keys the server had evicted before. One more until then ends the term.
    pub(crate) evictions: u64,
    /// The addresses of the linked replicas, and of those that have left lately.
    pub(crate) replicas: Vec<String>,
    pub(crate) missing: Vec<String>,
    pub(crate) missing_until_ms: u64,
    /// The slots in which it may grant.
    pub(crate) slots: Slots,
    /// Until then it takes on no others, since another node has a pause.
    pub(crate) adopts_after_ms: u64,
    /// Whether it began on a Cluster node to which another's record had migrated.
    pub(crate) began_by_move: bool,
    pub(crate) previous: Option<Predecessor>,
}

/// What a term's record keeps of the one that it has replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Predecessor {
    pub(crate) id: TermId,
    pub(crate) run: String,
    pub(crate) syncs: u64,
    pub(crate) links: u64,
    pub(crate) replicas: Vec<String>,
    pub(crate) opens_ms: u64,
    pub(crate) was_in_doubt: bool,
}

impl Record {
    /// No replica has ever had a copy.
    pub(crate) fn is_lone(&self) -> bool {
        self.links == 0 && !self.has_strays
    }

    /// The earliest that it may take on more slots. A node that took over may lack keys that were
    /// on their way to its old primary.
    pub(crate) fn new_slots_open_ms(&self) -> u64 {
        let has_taken_over = self.cause != PauseCause::FirstUse;
        self.adopts_after_ms.max(if has_taken_over { self.began_ms + self.horizon_ms } else { 0 })
    }

    /// Whether its numbers are small enough to add up.
    fn is_in_range(&self) -> bool {
        let Self { began_ms, opens_ms, old_grants_until_ms, doubt_until_ms, .. } = *self;
        let inherited = self.previous.as_ref().map_or(0, |it| it.opens_ms);
        [began_ms, opens_ms, old_grants_until_ms, doubt_until_ms, self.adopts_after_ms, inherited]
            .into_iter()
            .chain([self.revision, self.horizon_ms])
            .all(|number| number < MOST_MS)
    }

    /// The part that a grant depends on. Every pipeline reads it after its last operation.
    pub(crate) fn head(&self) -> String {
        format!("{:x} {} {}", self.id, self.opens_ms, u8::from(self.is_lone()))
    }

    pub(crate) fn read_head(key: &str) -> Command {
        Command::new("HGET").arg(key).arg("head")
    }
}

/// One copy of a record, as a server has it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredRecord {
    state: Vec<u8>,
    pub(crate) record: Option<Record>,
    /// The latest time at which the arbiter was known to name the term's server.
    pub(crate) stamp_ms: u64,
    pub(crate) read_at_ms: u64,
    pub(crate) was_written: bool,
}

impl StoredRecord {
    pub(crate) fn read(key: &str) -> Command {
        script::TERM.call(1, key.len()).arg(key)
    }

    /// Stamps `record` in place of this copy, unless that has changed.
    pub(crate) fn replace(
        &self,
        key: &str,
        record: &Record,
        stamp_ms: u64,
        not_after_ms: Option<u64>,
    ) -> Command {
        // What is read is written back as it is, so that a later release's fields are kept.
        let state = match &self.record {
            Some(stored) if stored == record => self.state.clone(),
            _ => serde_json::to_vec(record).unwrap_or_default(),
        };
        let call = Self::read(key).arg(&self.state).arg(state).arg(record.head());
        call.number(stamp_ms).number(not_after_ms.unwrap_or(MOST_MS))
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.state.is_empty()
    }

    /// Marks the place of a copy that is absent.
    pub(crate) fn reserve(key: &str) -> Command {
        Self::read(key).arg("").arg(RESERVED).arg("").number(0u64).number(MOST_MS)
    }

    pub(crate) fn decode(reply: Value) -> crate::Result<Self> {
        let reply = reply.into_result()?;
        let read = || {
            let [now, state, stamp, wrote] = reply.as_array()? else { return None };
            let millis = |value: &Value| value.as_count().filter(|ms| *ms < MOST_MS);
            Some(Self {
                state: state.as_bytes()?.into(),
                record: serde_json::from_slice(state.as_bytes()?).ok().filter(Record::is_in_range),
                stamp_ms: millis(stamp)?,
                read_at_ms: millis(now)?,
                was_written: wrote.as_int()? == 1,
            })
        };
        match read() {
            Some(copy)
                if copy.record.is_none()
                    && !copy.is_absent()
                    && copy.state != RESERVED.as_bytes() =>
            {
                Err(Error::newer_format())
            }
            copy => copy.ok_or_else(|| Error::unexpected_reply("a heartbeat")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pause {
    pub(crate) cause: PauseCause,
    pub(crate) until: Instant,
}

impl Pause {
    pub(crate) fn error(self, now: Instant) -> Error {
        Error::Paused { cause: self.cause, remaining: self.until - now }
    }
}

/// How far what a server has just said can be relied on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Trust {
    pub(crate) term: TermId,
    /// No hold is valid past this on the strength of a write that replicas have yet to confirm.
    pub(crate) until: Instant,
    /// A hold from another term carries on in this one only if it is valid past this.
    pub(crate) old_grants_until: Instant,
    pub(crate) pause: Option<Pause>,
    /// Whether another server could take over with a recent copy.
    pub(crate) can_fail_over: bool,
    /// Whether the next term may have to allow for an old primary that still grants.
    pub(crate) may_seem_deposed: bool,
}

/// What heartbeats have shown of the server that has these slots.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TermUpdate {
    pub(crate) slots: Slots,
    pub(crate) trust: Trust,
    pub(crate) can_grant: bool,
    /// Every replica has what the server answered before this.
    pub(crate) confirmed_before: Instant,
    /// No hold is valid past this even so.
    pub(crate) horizon: Instant,
    /// A release that was answered before this will not have to be sent again.
    pub(crate) settled_before: Instant,
}
