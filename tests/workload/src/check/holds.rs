//! Turns records into holds with a start and an end.

use std::collections::HashMap;
use std::fmt;

use super::Data;
use crate::clock::Time;
use crate::history::{Log, Origin, Record};
use crate::locks::Lock;

/// The time for which a worker trusted one lock: from when it had the guard until it let go, or
/// else until the last deadline that the guard had promised. So the hold of a worker that was
/// killed or paused counts for as long as `is_held()` would have been true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hold {
    pub lock: Lock,
    pub seat: usize,
    pub origin: Origin,
    pub weight: u8,
    pub token: u64,
    pub start: Time,
    pub end: Time,
    /// Whether the worker saw it end against its will.
    pub was_lost: bool,
    /// Whether that was before the deadline that the guard had promised.
    pub was_cut_short: bool,
}

/// All holds, by lock and then by start.
pub fn holds_in(logs: &[Log], data: Data) -> Vec<Hold> {
    let mut holds = Vec::new();
    for Log { seat, records } in logs {
        // A multi-lock's span is a hold on each of its names.
        let mut places = HashMap::new();
        for record in records {
            match *record {
                Record::Began { span, origin, weight, ref tokens, at: start, until: end } => {
                    places.insert(span, holds.len()..holds.len() + tokens.len());
                    holds.extend(tokens.iter().map(|&(lock, token)| Hold {
                        lock,
                        seat: *seat,
                        origin,
                        weight,
                        token,
                        start,
                        end,
                        was_lost: false,
                        was_cut_short: false,
                    }));
                }
                Record::Remembered { .. } if data == Data::PartlyLost => {}
                Record::Renewed { span, until } | Record::Remembered { span, until } => {
                    for hold in &mut holds[places[&span].clone()] {
                        hold.end = hold.end.max(until);
                    }
                }
                Record::Ended { span, at, was_lost } => {
                    for hold in &mut holds[places[&span].clone()] {
                        hold.was_cut_short = was_lost && at < hold.end && hold.lock != Lock::Forced;
                        hold.end = hold.end.min(at);
                        hold.was_lost = was_lost && hold.origin != Origin::GrantedFixed;
                    }
                }
                _ => {}
            }
        }
    }
    // Stable, since one process can hand a lock on twice within a microsecond.
    holds.sort_by_key(|hold| (hold.lock, hold.start));
    holds
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seat, token, start, end, .. } = *self;
        write!(f, "worker {seat}'s hold of {:.1?} with token {token}", end - start)
    }
}
