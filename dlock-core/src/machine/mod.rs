//! Everything one client knows about its locks, as a state machine with no I/O and no clock.
//!
//! Inputs are `handle_*(now, ..)`. Outputs are [`Machine::poll_outputs`] and
//! [`Machine::poll_timeout`].

mod claim;
#[cfg(test)]
mod departure_tests;
mod departures;
mod holding;
mod line;
#[cfg(test)]
mod simulation;
mod timers;
mod waiters;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;

pub(crate) use self::claim::{Claim, Hold};
pub(crate) use self::departures::Receipt;
use self::departures::{Departure, DepartureKey};
use self::line::{Line, LineId};
use self::timers::{Timer, Timers};
pub(crate) use self::waiters::FIRST_ANSWER_GRACE;
use self::waiters::{Waiter, WaiterKey};
use crate::clock::Instant;
use crate::protocol::{Action, Answer, ClientId, EntryId, Lock, Op, Terms};
use crate::{Error, Settings};

/// Which thread and connection carry a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// The application's runtime: the fastest, but it may be blocked or gone.
    Foreground,
    /// The watchdog's own thread: everything that a timer starts.
    Watchdog,
}

/// How long work may sit on the foreground before the watchdog sends it too.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(250);
/// Bounds how long one call of [`Machine::handle_timeout`] keeps others from the machine.
const TIMERS_AT_ONCE: usize = 1000;

#[derive(Debug)]
pub(crate) enum Output {
    Send(Lane, Op),
    /// The claim has its verdict.
    Decided(Arc<Claim>),
    /// The claim's hold is over.
    Ended(Arc<Claim>),
    Receipt(Receipt, crate::Result<()>),
}

/// One caller's wish for one key.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) lock: Arc<Lock>,
    pub(crate) terms: Terms,
    pub(crate) manner: Manner,
    pub(crate) deadline: Instant,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Manner {
    /// One attempt.
    Try,
    /// A place of its own in the server's queue.
    Queue,
    /// Shares a place, and a turn, with other tasks of this client.
    TakeTurns,
    /// Takes Redisson's key, with the token of the turn that was had in dlock's own queue.
    PassGate { token: u64, waits: bool },
    /// Takes over a detached hold.
    Resume { from: Box<EntryId>, token: u64 },
}

impl Manner {
    fn waits(&self) -> bool {
        !matches!(self, Self::Try | Self::PassGate { waits: false, .. })
    }
}

pub(crate) struct Machine {
    client: ClientId,
    settings: Settings,
    lines: Slab<Line>,
    /// By the number of their present entry.
    lines_by_entry: HashMap<u64, LineId>,
    turn_taking_lines: HashMap<(Arc<Lock>, Terms), LineId>,
    waiters: BTreeMap<WaiterKey, Waiter>,
    departures: BTreeMap<DepartureKey, Departure>,
    /// By entry, the copies of a resume that were still on their way when its hold ended. They
    /// can make nothing, and a clean-up would delete a hold that was detached again.
    spare_resumes: HashMap<u64, u16>,
    timers: Timers,
    outputs: Vec<Output>,
    last_number: u64,
    is_closed: bool,
}

impl Machine {
    pub(crate) fn new(client: ClientId, settings: Settings) -> Self {
        Self {
            client,
            settings,
            lines: Slab::new(),
            lines_by_entry: HashMap::default(),
            turn_taking_lines: HashMap::default(),
            waiters: BTreeMap::new(),
            departures: BTreeMap::new(),
            spare_resumes: HashMap::default(),
            timers: Timers::default(),
            outputs: Vec::new(),
            last_number: 0,
            is_closed: false,
        }
    }

    pub(crate) fn handle_answer(&mut self, now: Instant, op: &Op, answer: Answer) {
        if matches!(op.action, Action::Leave(_) | Action::Detach(_)) {
            self.departure_answered(now, op, answer);
        } else if let Some(&line) = self.lines_by_entry.get(&op.entry.number) {
            self.line_answered(now, line, op, answer);
        } else {
            self.clean_up_after(now, op, &answer.outcome);
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        for _ in 0..TIMERS_AT_ONCE {
            match self.timers.pop_due(now) {
                Some(Timer::Line(line)) => self.line_alarm(now, line),
                Some(Timer::Waiter(key)) => self.waiter_alarm(now, key),
                Some(Timer::Departure(key)) => self.departure_alarm(now, key),
                None => return,
            }
        }
    }

    /// A connection has ended or the primary has changed: check everything now.
    pub(crate) fn handle_reconnect(&mut self, now: Instant) {
        for (id, line) in &mut self.lines {
            // One in trouble is backing off, and must not spin on a connection that keeps closing.
            if line.is_known_to_server() && line.trouble.is_none() {
                line.due = now;
                self.timers.arm(&mut line.alarm, Timer::Line(id), now);
            }
        }
    }

    /// Fails every waiter, and ends and releases every hold.
    pub(crate) fn handle_shutdown(&mut self, now: Instant) {
        self.is_closed = true;
        let lines: Vec<_> = self.lines.iter().map(|(id, _)| id).collect();
        for line in lines {
            if let Some(holder) = self.lines[line].holder.take() {
                self.end(holder);
            }
            self.fail_line(now, line, &Error::ShutDown);
        }
    }

    pub(crate) fn poll_outputs(&mut self) -> impl Iterator<Item = Output> {
        self.outputs.drain(..)
    }

    pub(crate) fn poll_timeout(&self) -> Instant {
        self.timers.next()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether it is shut down and has nothing left to do.
    pub(crate) fn is_finished(&self) -> bool {
        self.is_closed && self.departures.is_empty()
    }

    /// An id that no client has used for anything.
    pub(crate) fn fresh_id(&mut self) -> EntryId {
        let number = self.next_number();
        self.entry_id(number)
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn entry_id(&self, number: u64) -> EntryId {
        EntryId { client: self.client, number }
    }

    fn send(&mut self, lane: Lane, lock: Arc<Lock>, number: u64, action: Action) {
        let entry = self.entry_id(number);
        self.outputs.push(Output::Send(lane, Op { lock, entry, action }));
    }

    fn end(&mut self, claim: Arc<Claim>) {
        claim.end();
        self.outputs.push(Output::Ended(claim));
    }
}
