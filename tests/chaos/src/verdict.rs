//! Which of the checker's findings count, given the faults that struck.

use std::time::Duration;

use dlock_testkit::Topology;
use dlock_workload::check::{self, Data, Hold, Violation};
use dlock_workload::clock::Time;
use dlock_workload::history::{Log, Record};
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
        let (from, to) = span_of(violation, logs, &holds);
        let mut losses = strikes.iter().filter(|strike| strike.fault.may_lose_data(topology));
        losses.any(|Strike { during, .. }| during.0 <= to && from < during.1 + LOSS_SHOWS_WITHIN)
    };
    let mut strict = check::violations(logs, &check::holds_in(logs, Data::Kept), keys, Data::Kept);
    strict.retain(|violation| !found.contains(violation) && !is_excused(violation));
    found.extend(strict);
    if topology == Topology::Cluster && strikes.iter().any(|it| it.fault.may_lose_data(topology)) {
        found.retain(|it| !is_left_with_no_ttl(it));
    }
    found
}

/// Such a key stays if the Cluster node that lists it is out of reach or loses its data.
fn is_left_with_no_ttl(violation: &Violation) -> bool {
    let Violation::KeyLeft(key) = violation else { return false };
    [Lock::Latch, Lock::Ticket, Lock::Once].iter().any(|lock| key.contains(&*lock.name()))
}

/// When it went wrong. An update was lost at some time between its own hold and the next writer's.
fn span_of(violation: &Violation, logs: &[Log], holds: &[Hold]) -> (Time, Time) {
    let (first, last) = (Time(0), Time(u64::MAX));
    let Violation::LostUpdate { token: later, .. } = *violation else {
        return violation.time().map_or((first, last), |time| (time, time));
    };
    let earlier_token = |record: &Record| match *record {
        Record::Counted { token, .. } if token < later => Some(token),
        _ => None,
    };
    let earlier = logs.iter().flat_map(|log| &log.records).filter_map(earlier_token).max();
    let hold = |token| holds.iter().find(|it| it.lock == Lock::Counter && it.token == token);
    (earlier.and_then(hold).map_or(first, |it| it.start), hold(later).map_or(last, |it| it.end))
}
