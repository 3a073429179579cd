//! Processes that wait for each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use dlock::{Kind, Participant, Status};

/// A process with many tasks is in brief cycles all the time, and gets out of them.
const LEAST_AGE: Duration = Duration::from_secs(1);
/// What a nested `dlock run` adds to its label, before the id of the outermost one.
const INSIDE: &str = ", inside ";

/// A host and a process id.
type Process<'a> = (&'a str, u32);

pub fn label_inside(label: &str, outermost: u32) -> String {
    format!("{label}{INSIDE}{outermost}")
}

/// Nested runs count as one process. A ticket, or another library's hold, is nobody's.
fn process(participant: &Participant) -> Option<Process<'_>> {
    let Participant { host, pid, label, is_detached, age, .. } = participant;
    let outermost = label.rsplit_once(INSIDE).and_then(|(_, pid)| pid.parse().ok());
    Some((&**host, outermost.or(*pid)?)).filter(|_| !is_detached && *age >= LEAST_AGE)
}

/// A sentence for each cycle.
pub fn find(statuses: &[Status]) -> Vec<String> {
    let mut waits: BTreeMap<Process<'_>, Vec<&Status>> = BTreeMap::new();
    for status in statuses {
        for waiter in status.waiters.iter().filter_map(process) {
            waits.entry(waiter).or_default().push(status);
        }
    }
    // Whoever waits only for processes that can go on, can go on too.
    let mut stuck: BTreeSet<_> = waits.keys().copied().collect();
    let blockers = loop {
        let blocker = |waiter: &Process<'_>| {
            waits[waiter]
                .iter()
                .find_map(|lock| Some((&lock.name, stuck_holder(lock, *waiter, &stuck)?)))
        };
        let blockers: BTreeMap<_, _> =
            stuck.iter().filter_map(|it| Some((*it, blocker(it)?))).collect();
        if blockers.len() == stuck.len() {
            break blockers;
        }
        stuck = blockers.into_keys().collect();
    };

    let (mut cycles, mut seen) = (Vec::new(), BTreeSet::new());
    for mut next in stuck {
        let mut path = Vec::new();
        while seen.insert(next) {
            path.push(next);
            next = blockers[&next].1;
        }
        let step = |waiter: &Process<'_>| {
            let (name, (host, pid)) = blockers[waiter];
            format!("waits for {name:?}, held by {host}:{pid}")
        };
        let steps: Vec<_> = path.iter().skip_while(|it| **it != next).map(step).collect();
        if !steps.is_empty() {
            cycles.push(format!(
                "possible deadlock: {}:{} {}",
                next.0,
                next.1,
                steps.join(", which ")
            ));
        }
    }
    cycles
}

/// A semaphore's waiter can go on if any holder can, and another lock's only if all can.
fn stuck_holder<'a>(
    lock: &'a Status,
    waiter: Process<'_>,
    stuck: &BTreeSet<Process<'a>>,
) -> Option<Process<'a>> {
    let if_stuck = |holder| process(holder).filter(|it| stuck.contains(it));
    if lock.kind == Some(Kind::Semaphore) && lock.holders.iter().any(|it| if_stuck(it).is_none()) {
        return None;
    }
    lock.holders.iter().filter_map(if_stuck).find(|holder| *holder != waiter)
}
