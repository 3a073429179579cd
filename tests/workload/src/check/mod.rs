//! Judges a history. It knows nothing of the faults: the promises are the same under all of them.

mod holds;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::holds::{Hold, holds_in};
use crate::clock::Time;
use crate::history::{Log, Origin, Record};
use crate::locks::{LATCH_COUNT, Lock, must_go};

#[derive(Clone, Debug, PartialEq, thiserror::Error, strum::IntoStaticStr)]
pub enum Violation {
    #[error("two holders of {}: {intruder} began during {holder}", intruder.lock)]
    Overlap { holder: Hold, intruder: Hold },
    #[error("a token of {} is out of order: {later} after {earlier}", later.lock)]
    TokenOutOfOrder { earlier: Hold, later: Hold },
    #[error("{} was taken away before its deadline, from {_0}", _0.lock)]
    CutShort(Hold),
    #[error("lost update: token {token} wrote {value} after {overwritten} was acknowledged")]
    LostUpdate { token: u64, value: u64, overwritten: u64 },
    #[error("worker {seat} released {lock}, and was told that it was {}", if *was_lost { "lost, though it was valid" } else { "fine, though it was lost" })]
    WrongRelease { seat: usize, lock: Lock, at: Time, was_lost: bool },
    #[error("worker {seat}'s hold of {lock} was valid after it had ended")]
    Revived { seat: usize, lock: Lock, at: Time },
    #[error("a latch opened after {count_downs} of {LATCH_COUNT} count-downs")]
    EarlyLatch { at: Time, count_downs: usize },
    #[error("worker {seat} never got {lock} after the faults had stopped")]
    NeverServed { seat: usize, lock: Lock },
    #[error("the key {0:?} was left behind")]
    KeyLeft(String),
    #[error("worker {seat} failed: {cause}")]
    Failed { seat: usize, at: Time, cause: String },
}

impl Violation {
    /// When it happened, where that is one moment.
    pub fn time(&self) -> Option<Time> {
        match self {
            Self::Overlap { intruder: hold, .. } | Self::TokenOutOfOrder { later: hold, .. } => {
                Some(hold.start)
            }
            Self::CutShort(hold) => Some(hold.end),
            Self::WrongRelease { at, .. }
            | Self::Revived { at, .. }
            | Self::EarlyLatch { at, .. }
            | Self::Failed { at, .. } => Some(*at),
            Self::LostUpdate { .. } | Self::NeverServed { .. } | Self::KeyLeft(_) => None,
        }
    }
}

/// Whether the servers still have all that they have acknowledged. If not, they may forget or
/// revive tickets, `once` records and fenced writes, and that is no violation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    Kept,
    PartlyLost,
}

/// `holds` are those [in](holds_in) `logs`, and `keys` are what the servers had at the end.
pub fn violations(logs: &[Log], holds: &[Hold], keys: &[String], data: Data) -> Vec<Violation> {
    let mut found: Vec<_> = cut_short(holds).collect();
    for of_one_lock in holds.chunk_by(|a, b| a.lock == b.lock) {
        found.extend(overlaps(of_one_lock));
        if data == Data::Kept || of_one_lock[0].lock != Lock::Ticket {
            found.extend(tokens_out_of_order(of_one_lock));
        }
    }
    if data == Data::Kept {
        found.extend(lost_updates(logs));
    }
    found.extend(early_latches(logs));
    found.extend(logs.iter().flat_map(wrong_answers));
    found.extend(keys.iter().filter(|key| must_go(key)).cloned().map(Violation::KeyLeft));
    found
}

/// A server that has lost a confirmed hold shows here even if nobody else happened to get in.
pub fn cut_short(holds: &[Hold]) -> impl Iterator<Item = Violation> {
    holds.iter().filter(|hold| hold.was_cut_short).copied().map(Violation::CutShort)
}

fn records(logs: &[Log]) -> impl Iterator<Item = &Record> {
    logs.iter().flat_map(|log| &log.records)
}

fn overlaps(holds: &[Hold]) -> Vec<Violation> {
    let (mut found, mut standing) = (Vec::new(), Vec::<Hold>::new());
    for &intruder in holds {
        standing.retain(|holder| holder.end > intruder.start);
        standing.push(intruder);
        let weight: u32 = standing.iter().map(|hold| u32::from(hold.weight)).sum();
        if weight > intruder.lock.capacity().into() {
            found.push(Violation::Overlap { holder: standing[0], intruder });
        }
    }
    found
}

/// Each exclusive hold has a higher token than the one before, but for a ticket's one resumption.
fn tokens_out_of_order(holds: &[Hold]) -> Vec<Violation> {
    let exclusive = || holds.iter().copied().filter(|hold| hold.weight == hold.lock.capacity());
    let is_in_order = |earlier: &Hold, later: &Hold| match later.origin {
        Origin::Resumed => later.token == earlier.token && earlier.origin != Origin::Resumed,
        _ => later.token > earlier.token,
    };
    (exclusive().zip(exclusive().skip(1)))
        .filter(|(earlier, later)| !is_in_order(earlier, later))
        .map(|(earlier, later)| Violation::TokenOutOfOrder { earlier, later })
        .collect()
}

/// Each holder writes one more than it read, so acknowledged values rise with the tokens. They
/// may skip, since a write can land and not be acknowledged.
fn lost_updates(logs: &[Log]) -> Vec<Violation> {
    let update = |record: &Record| match *record {
        Record::Counted { token, value } => Some((token, value)),
        _ => None,
    };
    let mut updates: Vec<_> = records(logs).filter_map(update).collect();
    updates.sort_unstable();
    (updates.iter().zip(updates.iter().skip(1)))
        .filter(|((_, earlier), (_, later))| later <= earlier)
        .map(|(&(_, overwritten), &(token, value))| Violation::LostUpdate {
            token,
            value,
            overwritten,
        })
        .collect()
}

fn early_latches(logs: &[Log]) -> Vec<Violation> {
    let mut calls = BTreeMap::<u64, Vec<Time>>::new();
    for record in records(logs) {
        if let Record::CountingDown { round, at } = *record {
            calls.entry(round).or_default().push(at);
        }
    }
    let too_early = |record: &Record| {
        let Record::LatchOpened { round, at } = *record else { return None };
        let count_downs = calls.get(&round).into_iter().flatten().filter(|it| **it <= at).count();
        (count_downs < LATCH_COUNT).then_some(Violation::EarlyLatch { at, count_downs })
    };
    records(logs).filter_map(too_early).collect()
}

fn wrong_answers(log: &Log) -> Vec<Violation> {
    let (seat, mut found, mut waiting) = (log.seat, Vec::new(), BTreeMap::<Lock, i32>::new());
    for record in &log.records {
        match record {
            Record::Waiting(lock) => *waiting.entry(*lock).or_default() += 1,
            Record::Served(lock) => *waiting.entry(*lock).or_default() -= 1,
            &Record::Released { lock, until, at, was_lost } => {
                // One that ran out while it was being released may be told either.
                let is_wrong = until.map_or(!was_lost, |until| was_lost && at < until);
                found.extend(is_wrong.then_some(Violation::WrongRelease {
                    seat,
                    lock,
                    at,
                    was_lost,
                }));
            }
            &Record::Revived { lock, at } => found.push(Violation::Revived { seat, lock, at }),
            Record::Failed { at, cause } => {
                found.push(Violation::Failed { seat, at: *at, cause: cause.clone() });
            }
            _ => {}
        }
    }
    waiting.retain(|_, tasks| *tasks > 0);
    found.extend(waiting.into_keys().map(|lock| Violation::NeverServed { seat, lock }));
    found
}
