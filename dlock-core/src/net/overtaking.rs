//! Notices when a slow server of a quorum may have run a release before the acquire that it ends,
//! and so would keep the hold for a lease.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::machine::Lane;
use crate::protocol::{Action, EntryId, Op};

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
    /// Returns whether the operation has started or joined a race, and so must [`Self::finish`].
    pub(super) fn enter(&self, op: &Op, lane: Lane, script_loads: u64) -> bool {
        match (&op.action, self.0.lock().entry(op.entry)) {
            (Action::Acquire { .. }, Entry::Vacant(place)) => {
                let (is_given_up, has_crossed_lanes) = (false, false);
                place.insert(Race {
                    lane,
                    script_loads,
                    unfinished: 1,
                    is_given_up,
                    has_crossed_lanes,
                });
            }
            (Action::Leave(_), Entry::Occupied(race)) => {
                let race = race.into_mut();
                race.unfinished += 1;
                race.has_crossed_lanes |= race.lane != lane;
            }
            _ => return false,
        }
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
