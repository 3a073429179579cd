//! Everything one client knows about its locks, as a state machine with no I/O and no clock.
//!
//! Inputs are `handle_*(now, ..)`. Outputs are [`Machine::poll_outputs`] and
//! [`Machine::poll_timeout`].

mod claim;
mod courtesy;
mod fenced;
mod hold_changes;
mod holding;
mod queue;
#[cfg(test)]
mod release_tests;
mod releases;
mod terms;
mod timers;
mod turns;
mod validity;
mod waiters;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use foldhash::HashMap;
use futures::channel::oneshot;
use slab::Slab;

pub(crate) use self::claim::{Claim, Hold};
use self::queue::{LocalQueue, QueueId};
pub(crate) use self::releases::Receipt;
use self::releases::{PendingRelease, ReleaseKey};
use self::terms::UnconfirmedRelease;
use self::timers::{Timer, Timers};
pub(crate) use self::waiters::FIRST_ANSWER_GRACE;
use self::waiters::{Waiter, WaiterKey};
use crate::backend::Value;
use crate::clock::Instant;
use crate::error::LossReason;
use crate::protocol::fence::{Body, FencedCall};
use crate::protocol::{Action, Answer, ClientId, EntryId, Failure, HoldSpec, Lock, Op};
use crate::runtime::Lane;
use crate::telemetry::Event;
use crate::{Error, Settings};

/// How long work may sit on the foreground before the watchdog sends it too.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(250);
/// Bounds how long one call of [`Machine::handle_timeout`] keeps others from the machine.
const TIMERS_AT_ONCE: usize = 1000;

#[derive(Debug)]
pub(crate) enum Output {
    Send(Lane, Op),
    Fenced(Lane, Box<FencedCall>, oneshot::Sender<Result<Value, Failure>>),
    /// [`Machine::handle_yield`] is due once the tasks that are ready have run.
    CloseSpares,
    /// The claim has its verdict.
    Decided(Arc<Claim>),
    /// The claim's hold is over.
    Ended(Arc<Claim>),
    Receipt(Receipt, crate::Result<()>),
    Event(Event),
    /// From now on the client has to hear of forced unlocks.
    FirstHold,
}

/// One caller's request for one key.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) lock: Arc<Lock>,
    pub(crate) spec: HoldSpec,
    pub(crate) mode: Mode,
    pub(crate) deadline: Instant,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) first_read: Option<Arc<Body>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mode {
    /// One attempt.
    Try,
    /// A place of its own in the server's queue.
    Queue,
    /// Shares a place, and a turn, with other tasks of this client.
    TakeTurns,
    /// A place of its own, and a turn that passes on to other tasks of this client that want as much.
    PassOn,
    /// Shares a place with other readers of this client, who then all hold it at once.
    Share,
    /// Takes another library's key, with the token of the turn that was had in dlock's own queue.
    TakeForeign { token: u64, waits: bool },
    /// Takes over a detached hold.
    Resume { from: Box<EntryId>, token: u64 },
}

impl Mode {
    fn waits(&self) -> bool {
        !matches!(self, Self::Try | Self::TakeForeign { waits: false, .. })
    }
}

pub(crate) struct Machine {
    client: ClientId,
    settings: Settings,
    queues: Slab<LocalQueue>,
    /// By the number of their present entry.
    queues_by_entry: HashMap<u64, QueueId>,
    /// Those that a new task can join, by a hash of their lock and spec.
    shared_queues: HashMap<u64, QueueId>,
    /// The queues of the tasks that a turn can pass on to, by the lock's digest and the claim's number.
    waiting_apart: BTreeMap<(u64, u64), QueueId>,
    /// Queues with no holder and no waiter, which are about to be closed.
    spares: Vec<QueueId>,
    is_closing_spares: bool,
    /// How long the server has lately taken to answer.
    round_trip: Duration,
    waiters: BTreeMap<WaiterKey, Waiter>,
    releases: BTreeMap<ReleaseKey, PendingRelease>,
    /// By entry, the resumes and claims that were still on their way when its hold was detached.
    /// A clean-up after them would delete the ticket's hold.
    spare_copies: HashMap<u64, u16>,
    /// The oldest first.
    unconfirmed_releases: VecDeque<UnconfirmedRelease>,
    recent_holds: VecDeque<courtesy::RecentHold>,
    random: fastrand::Rng,
    timers: Timers,
    outputs: Vec<Output>,
    last_number: u64,
    has_held: bool,
    /// Whether the last turn ended before a pushed grant is worth extending.
    turns_are_brief: bool,
    is_closed: bool,
}

impl Machine {
    pub(crate) fn new(client: ClientId, settings: Settings) -> Self {
        Self {
            client,
            settings,
            queues: Slab::new(),
            queues_by_entry: HashMap::default(),
            shared_queues: HashMap::default(),
            waiting_apart: BTreeMap::new(),
            spares: Vec::new(),
            is_closing_spares: false,
            round_trip: Duration::from_micros(200),
            waiters: BTreeMap::new(),
            releases: BTreeMap::new(),
            spare_copies: HashMap::default(),
            unconfirmed_releases: VecDeque::new(),
            recent_holds: VecDeque::new(),
            random: fastrand::Rng::with_seed(
                client.iter().fold(0, |seed, digit| seed << 4 ^ u64::from(*digit)),
            ),
            timers: Timers::default(),
            outputs: Vec::new(),
            last_number: 0,
            has_held: false,
            turns_are_brief: false,
            is_closed: false,
        }
    }

    pub(crate) fn handle_answer(&mut self, now: Instant, op: &Op, answer: Answer) {
        if matches!(op.action, Action::Leave(_)) || op.action.detaches() {
            self.release_answered(now, op, answer);
        } else if let Some(&queue) = self.queues_by_entry.get(&op.entry.number) {
            self.queue_answered(now, queue, op, answer);
        } else {
            self.clean_up_after(now, op, &answer);
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        for _ in 0..TIMERS_AT_ONCE {
            match self.timers.pop_due(now) {
                Some(Timer::LocalQueue(queue)) => self.queue_alarm(now, queue),
                Some(Timer::Waiter(key)) => self.waiter_alarm(now, key),
                Some(Timer::PendingRelease(key)) => self.release_alarm(now, key),
                None => return,
            }
        }
    }

    /// A connection has ended or the primary has changed: check everything now.
    pub(crate) fn handle_reconnect(&mut self, now: Instant) {
        for (id, queue) in &mut self.queues {
            // One in trouble is backing off, and must not spin on a connection that keeps closing.
            if queue.is_known_to_server() && queue.trouble.is_none() {
                queue.due = now;
                self.timers.arm(&mut queue.alarm, Timer::LocalQueue(id), now);
            }
        }
    }

    /// Fails every waiter, and ends and releases every hold.
    pub(crate) fn handle_shutdown(&mut self, now: Instant) {
        self.is_closed = true;
        let queues: Vec<_> = self.queues.iter().map(|(id, _)| id).collect();
        for queue in queues {
            if self.queues[queue].holders.iter().any(|it| it.winds_down.load(SeqCst)) {
                self.refuse_waiters(queue, &Err(Error::ShutDown));
                self.take_back_alone(now, queue, LossReason::ShutDown);
                continue;
            }
            for holder in std::mem::take(&mut self.queues[queue].holders) {
                self.end(holder, LossReason::ShutDown);
            }
            self.fail_queue(now, queue, &Error::ShutDown);
        }
    }

    pub(crate) fn poll_outputs(&mut self) -> impl Iterator<Item = Output> {
        self.outputs.drain(..)
    }

    pub(crate) fn poll_timeout(&self) -> Instant {
        self.timers.next()
    }

    /// Whether anything is held or waited for.
    pub(crate) fn is_in_use(&self) -> bool {
        !self.queues.is_empty()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether it is shut down and has nothing left to do.
    pub(crate) fn is_finished(&self) -> bool {
        self.is_closed && self.releases.is_empty()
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

    fn end(&mut self, claim: Arc<Claim>, reason: LossReason) {
        claim.end(reason);
        self.outputs.push(Output::Ended(claim));
    }
}
