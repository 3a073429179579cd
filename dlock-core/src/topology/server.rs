//! What a client knows of one data server, from its connections and its heartbeats.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::facts::Facts;
use super::timing::ServerClock;
use crate::Error;
use crate::clock::Instant;
use crate::protocol::slots::Slots;
use crate::protocol::term::{PauseCause, Record, StoredRecord, TermId, TermUpdate};
use crate::target::Address;

const MOST_SLOT_GAINS: usize = 16;

pub(super) struct Server {
    /// `None` until it has answered.
    pub(super) facts: Option<Facts>,
    pub(super) slots: Slots,
    /// The slots that other nodes list for it, until it has said for itself.
    pub(super) listed_slots: Option<Slots>,
    /// The id that they listed at its address when it was added.
    pub(super) listed_id: Option<String>,
    pub(super) slots_changed_at: Instant,
    /// The slots that the process before this one had at its address.
    pub(super) slots_before_restart: Slots,
    /// The slots that it has gained lately and when, the latest last.
    pub(super) gains: VecDeque<(Slots, Instant)>,
    /// When the slots in its record were last seen to change.
    pub(super) relisted_at: Instant,
    /// The slots that it is importing. That is only asked for around a failover, or with no term.
    pub(super) importing: Slots,
    /// Until then it is kept even if no node lists it, since a request has been sent on to it.
    pub(super) kept_until: Instant,
    /// The copies of its record, by slot, as the latest heartbeat found them.
    pub(super) copies: BTreeMap<u16, StoredRecord>,
    /// Whether that heartbeat looked at the ends of the slots as they were a moment before. In a
    /// resharding they have moved on by the time it is answered.
    pub(super) was_searched: bool,
    /// Its term, once the record has been found to need no change.
    pub(super) term: Option<Arc<Term>>,
    /// The record has to change before the term can be relied on again.
    pub(super) is_outdated: bool,
    /// The last term that it had before.
    pub(super) former: Option<TermId>,
    /// Behind a proxy that shards, the incarnations that its term is known to list, by slot.
    pub(super) incarnations: BTreeMap<u16, u64>,
    pub(super) last_update: Option<TermUpdate>,
    pub(super) times: Times,
    /// How many replicas have been confirming.
    pub(super) answering: u64,
    /// When a missing replica was last asked for its record, and its address if that was a later one.
    pub(super) missing_asked_at: Instant,
    pub(super) successor: Option<Address>,
    pub(super) schedule: Schedule,
}

/// A term that this client has seen end.
pub(super) struct FormerTerm {
    pub(super) record: Record,
    pub(super) address: Address,
    /// When its process was last known to be running.
    pub(super) heard: Instant,
}

pub(crate) struct Term {
    pub(super) record: Record,
    /// Where a pipeline finds the record's head, and what that must be.
    pub(crate) key: String,
    pub(crate) head: String,
}

/// When each was last so in the present term, counted from when it was asked.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    /// The arbiter named this server, or nothing else could have been promoted.
    pub(super) word: Instant,
    /// The term's process answered a heartbeat, whatever it said.
    pub(super) heard: Instant,
    /// A heartbeat found the record standing.
    pub(super) contact: Instant,
    /// Every link confirmed a heartbeat, and no other server can have had a recent copy.
    pub(super) confirmed: Instant,
    /// The word that the client had then.
    pub(super) confirmed_word: Instant,
}

/// What decides when the next heartbeat is due.
#[derive(Default)]
pub(super) struct Schedule {
    pub(super) heartbeat_at: Instant,
    pub(super) probe_at: Instant,
    pub(super) receipt_at: Instant,
    /// Heartbeats in a row that failed, or left something to do.
    pub(super) unfinished: u32,
    pub(super) error: Option<Error>,
    /// Since when no heartbeat has got through, once that has been reported.
    pub(super) outage_since: Option<Instant>,
    /// The record is to be changed, or another node waits to hear of this one.
    pub(super) has_work: bool,
    /// The last heartbeat went before any word, and so left the stamp as it was.
    pub(super) had_no_word: bool,
    /// It has no term, and the client could begin one or take one on.
    pub(super) can_begin: bool,
    /// Something has happened that the next heartbeat may explain.
    pub(super) is_suspect: bool,
    /// A write counts only once the arbiter has named this server after this.
    pub(super) word_wanted_after: Instant,
}

impl Server {
    pub(super) fn new(slots: Slots) -> Self {
        Self {
            facts: None,
            slots,
            listed_slots: None,
            listed_id: None,
            slots_changed_at: Instant::ZERO,
            slots_before_restart: Slots::default(),
            gains: VecDeque::new(),
            relisted_at: Instant::ZERO,
            importing: Slots::default(),
            kept_until: Instant::ZERO,
            copies: BTreeMap::new(),
            was_searched: false,
            term: None,
            is_outdated: false,
            former: None,
            incarnations: BTreeMap::new(),
            last_update: None,
            times: Times::default(),
            answering: 0,
            missing_asked_at: Instant::ZERO,
            successor: None,
            schedule: Schedule::default(),
        }
    }

    /// Takes what a heartbeat has found of its record. Returns the term of a copy that has vanished.
    pub(super) fn take_copies(
        &mut self,
        copies: BTreeMap<u16, StoredRecord>,
        sent: Instant,
        now: Instant,
    ) -> Option<TermId> {
        let earlier = std::mem::replace(&mut self.copies, copies);
        let facts = self.facts.as_mut()?;
        let mut records = self.copies.values().filter_map(|copy| copy.record.as_ref());
        if records.any(|it| it.run == facts.info.run && it.syncs > 0) {
            facts.count_every_sync();
        }
        if let Some(copy) = self.copies.values().next() {
            facts.clock = ServerClock { ms: copy.read_at_ms, sent, received: now };
        }
        let mut pairs = earlier.iter().filter_map(|(slot, old)| {
            Some((old.record.as_ref()?, self.copies.get(slot)?.record.as_ref()))
        });
        if pairs.clone().any(|(old, new)| new.is_some_and(|new| old.slots != new.slots)) {
            self.relisted_at = now;
        }
        // A flush empties both copies of a Cluster node, but this very heartbeat may have written one
        // anew, in a slot that had none. The other still shows it.
        pairs.find(|(old, new)| new.is_none() && old.run == facts.info.run).map(|(old, _)| old.id)
    }

    pub(super) fn set_slots(&mut self, slots: Slots, now: Instant) {
        self.listed_slots = None;
        if self.slots != slots {
            if self.gains.len() == MOST_SLOT_GAINS {
                // The oldest left stands for all before it.
                self.gains.pop_front();
                self.gains[0].0 = Slots::all();
            }
            self.gains.push_back((slots.without(&self.slots), now));
            (self.slots, self.slots_changed_at) = (slots, now);
        }
    }

    /// The slots in which it may have holders.
    pub(super) fn presumed_slots(&self) -> &Slots {
        self.listed_slots.as_ref().unwrap_or(&self.slots)
    }

    /// The slots that it is known to have had ever since `time`.
    pub(super) fn slots_since(&self, time: Instant) -> Slots {
        let later = self.gains.iter().filter(|(_, at)| *at > time);
        later.fold(self.slots.clone(), |slots, (gained, _)| slots.without(gained))
    }

    pub(super) fn record(&self) -> Option<&Record> {
        self.term.as_ref().map(|term| &term.record)
    }

    /// With the clock that the record's times are on.
    pub(super) fn record_and_clock(&self) -> Option<(&Record, ServerClock)> {
        Some((self.record()?, self.facts.as_ref()?.clock))
    }

    /// Until then, a client that was using the server may yet show that it has lost data.
    pub(super) fn first_pause_ends(&self) -> Instant {
        let first_use = self.record_and_clock().filter(|(it, _)| it.cause == PauseCause::FirstUse);
        first_use.map_or(Instant::ZERO, |(record, clock)| clock.reaches(record.opens_ms))
    }

    pub(super) fn run(&self) -> Option<&str> {
        self.facts.as_ref().map(|facts| &*facts.info.run)
    }
}
