//! Which of the checker's findings count, given the faults that struck.

use std::time::Duration;

use dlock_testkit::Topology;
use dlock_workload::check::{self, Data, Hold, Violation};
use dlock_workload::history::Log;
use dlock_workload::locks::Lock;

use crate::faults::Strike;

/// A loss of data shows once the pause after it has ended.
const LOSS_SHOWS_WITHIN: Duration = Duration::from_secs(30);

/// Exclusion and tokens are judged throughout. Tickets, `once` records and fenced writes are judged
/// except in the wake of a fault that may have lost data.
pub fn violations(
    topology: Topology,
    strikes: &[Strike],
    logs: &[Log],
    keys: &[String],
) -> Vec<Violation> {
    let holds = check::holds_in(logs, Data::PartlyLost);
    let mut found = check::violations(logs, &holds, keys, Data::PartlyLost);
    let is_excused = |violation: &Violation| {
        let time = violation.time().or_else(|| Some(writer_of(violation, &holds)?.start));
        let mut losses = strikes.iter().filter(|strike| strike.fault.may_lose_data(topology));
        losses.any(|Strike { during: (start, end), .. }| {
            time.is_none_or(|time| (*start..*end + LOSS_SHOWS_WITHIN).contains(&time))
        })
    };
    let mut strict = check::violations(logs, &check::holds_in(logs, Data::Kept), keys, Data::Kept);
    strict.retain(|violation| !found.contains(violation) && !is_excused(violation));
    found.extend(strict);
    found
}

fn writer_of<'a>(violation: &Violation, holds: &'a [Hold]) -> Option<&'a Hold> {
    let Violation::LostUpdate { token, .. } = violation else { return None };
    holds.iter().find(|hold| hold.lock == Lock::Counter && hold.token == *token)
}
