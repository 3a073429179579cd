//! Notices when a slow server of a quorum may have run a release before the acquire that it ends,
//! and so would keep the hold for a lease.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::machine::Lane;
use crate::protocol::EntryId;

/// The acquires that some server has yet to answer, and the releases that are sent meanwhile.
#[derive(Default)]
pub(super) struct Races(Mutex<HashMap<EntryId, Race>>);

struct Race {
    lane: Lane,
    script_loads: u64,
    unfinished: u32,
    is_given_up: bool,
    has_crossed_lanes: bool,
}

impl Races {
    pub(super) fn start_acquire(&self, entry: EntryId, lane: Lane, script_loads: u64) {
        let race = Race {
            lane,
            script_loads,
            unfinished: 1,
            is_given_up: false,
            has_crossed_lanes: false,
        };
        self.0.lock().insert(entry, race);
    }

    /// Returns whether the release has joined a race, and so must [`Self::finish`].
    pub(super) fn start_release(&self, entry: EntryId, lane: Lane) -> bool {
        let mut races = self.0.lock();
        let Some(race) = races.get_mut(&entry) else { return false };
        race.unfinished += 1;
        race.has_crossed_lanes |= race.lane != lane;
        true
    }

    /// Returns whether to release again. That is left to the last to finish, since a release that
    /// came second would take the hold for lost.
    pub(super) fn finish(&self, entry: EntryId, is_given_up: bool, script_loads: u64) -> bool {
        let mut races = self.0.lock();
        let Entry::Occupied(mut race) = races.entry(entry) else { return false };
        race.get_mut().unfinished -= 1;
        race.get_mut().is_given_up |= is_given_up;
        if race.get().unfinished > 0 {
            return false;
        }
        let race = race.remove();
        // One lane keeps its order, but for a call that has to be repeated with its script.
        race.has_crossed_lanes || (race.is_given_up && script_loads > race.script_loads)
    }
}
