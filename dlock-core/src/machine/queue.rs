//! A local queue is one entry on the server and the tasks that wait behind it. This is its life up to
//! the grant.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::timers::{Alarm, Timer};
use super::turns::{Turn, sharing_key};
use super::{Claim, Lane, Machine, Mode, Output, Request, TAKE_OVER_AFTER};
use crate::Error;
use crate::clock::{Instant, back_off, longest_back_off};
use crate::error::Reason;
use crate::protocol::fence::Purpose;
use crate::protocol::term::{Pause, TermId, Trust};
use crate::protocol::{Action, Answer, Failure, Grant, HoldSpec, Lock, Op, Outcome, Push};
use crate::telemetry::Event;

pub(super) type QueueId = usize;

/// How often a waiter refreshes its place, which is also its poll for a lost wake-up.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
/// A client with many queues spares the server, where no dead waiter can be in the way.
const REFRESH_ALONE_EVERY: Duration = Duration::from_millis(1800);
const MANY_QUEUES: usize = 1000;
/// A pushed grant with less than this left is extended before anyone is told of it.
const LEAST_PUSHED_LEASE: Duration = Duration::from_secs(1);
/// Contenders that split a quorum's vote try again at a random time within this, or within a few votes.
const LEAST_JITTER: Duration = Duration::from_millis(8);
/// A single attempt waits out a pause that is no longer than this.
const SHORT_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct LocalQueue {
    pub(super) lock: Arc<Lock>,
    pub(super) spec: HoldSpec,
    pub(super) mode: Mode,
    pub(super) entry: u64,
    pub(super) phase: Phase,
    /// Only readers are ever more than one.
    pub(super) holders: SmallVec<[Arc<Claim>; 1]>,
    pub(super) is_spare: bool,
    /// How many were in the server's queue when it last said.
    pub(super) others_waiting: u32,
    /// When the watchdog next sends what the phase calls for.
    pub(super) due: Instant,
    pub(super) alarm: Alarm,
    pub(super) trouble: Option<Box<Trouble>>,
    /// Waiters numbered up to this know that the lock is taken, and so ride out an outage.
    pub(super) informed_up_to: u64,
    /// For another library's key: since when dlock may have had it, which makes it that library's turn.
    pub(super) ours_since: Option<Instant>,
    /// On a quorum: since when this client has had turn after turn.
    pub(super) streak_since: Option<Instant>,
    /// On a quorum: until when it stands back, after an attempt that won only some members.
    pub(super) backs_off_until: Instant,
    /// On a quorum, once it has been refused: the members that it asks last, since the holder lacks them.
    pub(super) spared_members: Option<Box<[usize]>>,
    /// Resumes and claims, which are the only requests for a hold that are ever sent twice.
    pub(super) unanswered_copies: u16,
    /// Until this, a claim that got no reply may still arrive and make the entry again.
    pub(super) in_doubt_until: Instant,
    /// Until this, the server would accept a copy of the last claim, answered or not.
    pub(super) claim_expires: Instant,
    /// Its last attempt was not sent, and is worth making again after a heartbeat.
    pub(super) is_deferred: bool,
    pub(super) pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    /// Nothing on the server: between attempts.
    Resting,
    /// The acquire is under way. A push can overtake its reply.
    Joining {
        early_push: Option<Push>,
    },
    /// In the server's queue. Its clock read `server_ms` no earlier than `sent` on ours.
    Waiting {
        sent: Instant,
        server_ms: u64,
        term: TermId,
    },
    Held(Turn),
}

/// Failures in a row.
pub(super) struct Trouble {
    pub(super) since: Instant,
    pub(super) error: Error,
    count: u32,
}

impl LocalQueue {
    pub(super) fn is_known_to_server(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. } | Phase::Held(_))
    }
}

impl Machine {
    pub(crate) fn handle_request(&mut self, now: Instant, request: Request) -> Arc<Claim> {
        let found = self.queue_for(now, &request);
        let (number, id) = (self.next_number(), found.unwrap_or(self.queues.vacant_key()));
        let claim = Claim::new(&request, number, id, now);
        let Request { lock, spec, mode, deadline, .. } = request;
        if found.is_none() {
            self.queues.insert(LocalQueue {
                ours_since: self.ours_since(now, &lock),
                lock,
                spec,
                mode,
                entry: 0,
                phase: Phase::Resting,
                holders: SmallVec::new(),
                is_spare: false,
                others_waiting: 0,
                due: Instant::NEVER,
                alarm: Alarm::default(),
                trouble: None,
                informed_up_to: 0,
                streak_since: None,
                backs_off_until: Instant::ZERO,
                spared_members: None,
                unanswered_copies: 0,
                in_doubt_until: Instant::ZERO,
                claim_expires: Instant::ZERO,
                is_deferred: false,
                pause: None,
            });
        }
        self.take_from_spares(id);
        self.add_waiter(now, claim.clone(), deadline);
        if self.is_closed {
            self.fail_queue(now, id, &Error::ShutDown);
        } else if found.is_none() {
            // One of them may be in this request's way.
            self.close_spares(now, Lane::Foreground);
            self.join(now, id, Lane::Foreground);
        } else if matches!(self.queues[id].phase, Phase::Held(_)) {
            self.join_turn(now, id);
        }
        claim
    }

    /// The server has granted a waiter the lock. With no `trust`, that has to be confirmed.
    pub(crate) fn handle_push(&mut self, now: Instant, push: Push, trust: Option<Trust>) {
        let Some(&id) = self.queues_by_entry.get(&push.entry.number) else { return };
        let queue = &mut self.queues[id];
        match &mut queue.phase {
            Phase::Joining { early_push } => {
                // With no deadline it is too short to use, and so gets confirmed.
                *early_push =
                    Some(if trust.is_some() { push } else { Push { deadline_ms: 0, ..push } });
            }
            &mut Phase::Waiting { sent, server_ms, term } => {
                let lease_left = Duration::from_millis(push.deadline_ms.saturating_sub(server_ms));
                let least = LEAST_PUSHED_LEASE.min(queue.spec.lease / 2);
                // A server clock that jumped ahead must not stretch the lease.
                let lease_left = lease_left.min(now - sent + queue.spec.lease);
                let grant =
                    Grant { token: push.token, reserved: push.reserved, lease_left, limit: None };
                let trust = trust.filter(|it| it.term == term && sent + lease_left > now + least);
                if !trust.is_some_and(|trust| self.start_turn(now, id, sent, grant, &trust)) {
                    self.keep(now, id, Lane::Foreground);
                }
            }
            Phase::Resting | Phase::Held(_) => {}
        }
    }

    /// Something suggests that this entry's lock is free, or that a push to it was missed.
    pub(crate) fn handle_hint(&mut self, now: Instant, entry: u64) {
        let Some(&id) = self.queues_by_entry.get(&entry) else { return };
        let queue = &self.queues[id];
        match queue.phase {
            Phase::Resting if queue.heeds_hints() && now < queue.backs_off_until => {
                self.set_due(id, queue.due.min(queue.backs_off_until))
            }
            Phase::Resting if queue.heeds_hints() => self.join(now, id, Lane::Foreground),
            Phase::Waiting { .. } => self.keep(now, id, Lane::Foreground),
            Phase::Resting | Phase::Joining { .. } | Phase::Held(_) => {}
        }
    }

    pub(crate) fn spared_members(&self, entry: u64) -> Option<Box<[usize]>> {
        self.queues[*self.queues_by_entry.get(&entry)?].spared_members.clone()
    }

    pub(crate) fn spare_members(&mut self, entry: u64, members: Vec<usize>) {
        if let Some(&id) = self.queues_by_entry.get(&entry) {
            self.queues[id].spared_members = Some(members.into());
        }
    }

    /// Asks for the lock under a new entry. An acquire is never sent twice, so that a late copy
    /// of it cannot be mistaken for the hold that came of another.
    pub(super) fn join(&mut self, now: Instant, id: QueueId, lane: Lane) {
        let reserve = self.tokens_wanted(id);
        let fresh = self.next_number();
        let queue = &mut self.queues[id];
        // Only the id that a ticket was moved to can find its hold again.
        if queue.entry == 0 || !matches!(queue.mode, Mode::Resume { .. }) {
            self.queues_by_entry.remove(&queue.entry);
            self.queues_by_entry.insert(fresh, id);
            (queue.entry, queue.unanswered_copies) = (fresh, 0);
        }
        queue.phase = Phase::Joining { early_push: None };
        let spec = queue.spec.clone();
        let action = match queue.mode.clone() {
            Mode::Resume { from, token } => {
                queue.unanswered_copies = queue.unanswered_copies.saturating_add(1);
                Action::Resume { spec, from, token }
            }
            Mode::TakeForeign { token, waits } => {
                Action::TakeForeign { spec, waits, token, courtesy_ms: queue.courtesy_ms(now) }
            }
            mode => Action::Acquire { spec, waits: mode.waits(), reserve },
        };
        let (lock, entry) = (queue.lock.clone(), queue.entry);
        if !queue.mode.waits() {
            self.repeat_releases_of(now, &lock, lane);
        }
        self.send(lane, lock, entry, action);
        self.read_ahead(id, lane, 0, Purpose::FirstRead);
        let limit = self.settings.connect_timeout + self.settings.response_timeout;
        self.expect_answer(now, id, lane, limit);
    }

    pub(super) fn keep(&mut self, now: Instant, id: QueueId, lane: Lane) {
        let Op { lock, entry, action } = self.keep_op(now, id);
        self.send(lane, lock, entry.number, action);
        self.expect_answer(now, id, lane, TAKE_OVER_AFTER);
    }

    pub(super) fn keep_op(&self, now: Instant, id: QueueId) -> Op {
        let queue = &self.queues[id];
        let (token, held_for, replaces_token) = match queue.phase {
            Phase::Held(turn) => {
                let is_unlisted = turn.unlisted_token().is_some() && turn.is_over(now);
                (turn.token(), now - turn.since, is_unlisted)
            }
            _ => (0, Duration::ZERO, false),
        };
        let action = Action::Keep { spec: queue.spec.clone(), token, held_for, replaces_token };
        Op { lock: queue.lock.clone(), entry: self.entry_id(queue.entry), action }
    }

    /// The watchdog's requests are always answered, if only by a failure. The foreground's may not be.
    pub(super) fn expect_answer(&mut self, now: Instant, id: QueueId, lane: Lane, limit: Duration) {
        self.set_due(id, if lane == Lane::Foreground { now + limit } else { Instant::NEVER });
    }

    pub(super) fn set_due(&mut self, id: QueueId, due: Instant) {
        let queue = &mut self.queues[id];
        queue.due = due;
        let at = match (queue.phase, &queue.holders[..]) {
            (Phase::Held(turn), [holder]) => due.min(turn.validity.until).min(holder.ends_at()),
            (Phase::Held(turn), _) => due.min(turn.validity.until),
            _ => due,
        };
        self.arm_queue(id, at);
    }

    pub(super) fn arm_queue(&mut self, id: QueueId, at: Instant) {
        self.timers.arm(&mut self.queues[id].alarm, Timer::LocalQueue(id), at);
    }

    pub(super) fn queue_alarm(&mut self, now: Instant, id: QueueId) {
        let queue = &mut self.queues[id];
        queue.alarm = Alarm::default();
        let due = queue.due;
        match queue.phase {
            _ if queue.is_spare => self.close_spares(now, Lane::Watchdog),
            Phase::Held(_) if queue.holders.iter().all(|it| it.valid_until(now).is_none()) => {
                self.lapse(now, id)
            }
            _ if now < due => self.set_due(id, due),
            Phase::Held(_) | Phase::Waiting { .. } => self.keep(now, id, Lane::Watchdog),
            Phase::Resting => self.join(now, id, Lane::Watchdog),
            Phase::Joining { .. } => {
                if !matches!(queue.mode, Mode::Resume { .. }) {
                    self.abandon_entry(now, id, Lane::Watchdog);
                }
                self.join(now, id, Lane::Watchdog);
            }
        }
    }

    pub(super) fn queue_answered(&mut self, now: Instant, id: QueueId, op: &Op, answer: Answer) {
        let queue = &mut self.queues[id];
        if matches!(op.action, Action::Resume { .. } | Action::Reclaim { .. }) {
            queue.unanswered_copies = queue.unanswered_copies.saturating_sub(1);
        }
        // Anything else answers a question that has been settled since.
        let is_current = match queue.phase {
            Phase::Resting => matches!(op.action, Action::Resume { .. }),
            Phase::Joining { .. } => op.action.admits(),
            Phase::Waiting { .. } | Phase::Held(_) => !op.action.admits(),
        };
        if !is_current {
            return;
        }
        queue.is_deferred = matches!(answer.outcome, Outcome::Deferred(_) | Outcome::Paused(_));
        if answer.is_partial
            && op.action.admits()
            && matches!(answer.outcome, Outcome::Busy { .. } | Outcome::Paused(_))
        {
            // Three waiters win a member each, undo that, and so wake each other for the same again.
            let jitter = LEAST_JITTER.max((now - answer.sent) * 4).min(REFRESH_EVERY);
            queue.backs_off_until = now + jitter.mul_f32(self.random.f32());
            let lease = queue.spec.lease;
            self.withdraw(now, Lane::Foreground, op.lock.clone(), op.entry.number, lease, false);
        }
        match (answer.outcome, answer.trust) {
            (Outcome::Failed(mut failure), _) => {
                failure.may_have_run |= answer.is_partial;
                if failure.may_have_run && matches!(op.action, Action::Reclaim { .. }) {
                    self.queues[id].in_doubt_until = self.end_of_doubt(now);
                }
                self.queue_failed(now, id, failure);
            }
            (Outcome::Deferred(error), _) => self.queue_failed(now, id, Failure::not_run(error)),
            (Outcome::Paused(pause), _) => self.wait_out(now, id, pause),
            (_, None) => self.queue_failed(
                now,
                id,
                Failure::unknown(Error::unreachable(Reason::NotReady, "its term is unknown")),
            ),
            (outcome, Some(trust)) => match self.queues[id].phase {
                Phase::Held(_) => self.hold_answered(now, id, op, answer.sent, &outcome, &trust),
                _ => self.wait_answered(now, id, (answer.sent, answer.server_ms), &outcome, &trust),
            },
        }
    }

    fn wait_answered(
        &mut self,
        now: Instant,
        id: QueueId,
        (sent, server_ms): (Instant, u64),
        outcome: &Outcome,
        trust: &Trust,
    ) {
        self.note_round_trip(now - sent);
        let queue = &mut self.queues[id];
        let phase = queue.phase;
        queue.pause = trust.pause;
        match *outcome {
            // The old primary granted it, and the push was lost. That grant ran out there, and B had
            // the lock with a higher token, which a stale replica knows nothing of.
            Outcome::Granted(_) if matches!(phase, Phase::Waiting { term, .. } if term != trust.term) =>
            {
                self.abandon_entry(now, id, Lane::Watchdog);
                self.join(now, id, Lane::Watchdog);
            }
            Outcome::Granted(grant) => {
                queue.spec.limit = grant.limit.unwrap_or(queue.spec.limit);
                if !self.start_turn(now, id, sent, grant, trust) {
                    let error = Error::unreachable(
                        Reason::NoAnswer,
                        "its reply took longer than the lease",
                    );
                    self.queue_failed(now, id, Failure::unknown(error));
                }
            }
            Outcome::Gone if matches!(queue.mode, Mode::Resume { .. }) => {
                let error = queue.lock.lost();
                self.fail_queue(now, id, &error);
            }
            Outcome::Gone => self.join(now, id, Lane::Watchdog),
            Outcome::Queued { retry_in, waiters } => {
                queue.others_waiting = waiters;
                queue.phase = Phase::Waiting { sent, server_ms, term: trust.term };
                self.forget_read_ahead(id);
                self.note_contact(now, id);
                // Rounded, so that the refreshes of many waiters travel together.
                let is_one_of_many = waiters == 1 && self.queues.len() > MANY_QUEUES;
                let every = if is_one_of_many { REFRESH_ALONE_EVERY } else { REFRESH_EVERY };
                let refresh_at = (sent + every).round_down(REFRESH_EVERY / 16);
                let may_be_free_at = trust.pause.map_or(now + retry_in, |pause| pause.until);
                self.set_due(id, refresh_at.min(may_be_free_at.max(now + longest_back_off(2))));
                if let Phase::Joining { early_push: Some(push) } = phase {
                    self.handle_push(now, push, Some(*trust));
                }
            }
            Outcome::Busy { retry_in, used } if queue.mode.waits() => {
                queue.phase = Phase::Resting;
                queue.note_busy(sent, used);
                let from = now.max(queue.backs_off_until);
                self.note_contact(now, id);
                self.set_due(id, from + retry_in.clamp(Duration::from_millis(1), REFRESH_EVERY));
            }
            _ => {
                queue.phase = Phase::Resting;
                self.refuse_waiters(id, &Ok(None));
                self.remove_queue(id);
            }
        }
    }

    fn wait_out(&mut self, now: Instant, id: QueueId, pause: Pause) {
        let queue = &mut self.queues[id];
        (queue.phase, queue.pause) = (Phase::Resting, Some(pause));
        if !queue.mode.waits() && pause.until - now > SHORT_PAUSE {
            return self.fail_queue(now, id, &pause.error(now));
        }
        self.note_contact(now, id);
        self.set_due(id, pause.until.min(now + REFRESH_EVERY));
    }

    pub(super) fn queue_failed(&mut self, now: Instant, id: QueueId, failure: Failure) {
        let Failure { error, may_have_run } = failure;
        let queue = &mut self.queues[id];
        let (since, count) =
            queue.trouble.take().map_or((now, 1), |old| (old.since, old.count + 1));
        match queue.phase {
            // One that waits a moment for a heartbeat has not failed yet.
            Phase::Held(_) if queue.is_deferred && count < 3 => {}
            // A holder retries whatever the cause, for as long as its lease lasts.
            Phase::Held(_) => self
                .outputs
                .push(Output::Event(Event::RenewalFailed(queue.lock.clone(), error.clone()))),
            Phase::Waiting { .. } => {}
            Phase::Resting | Phase::Joining { .. } => {
                if may_have_run && !matches!(queue.mode, Mode::Resume { .. }) {
                    let key = (queue.lock.digest, queue.entry);
                    self.abandon_entry(now, id, Lane::Watchdog);
                    if matches!(error, Error::Unconfirmed(_)) {
                        self.note_acquire_answered(key);
                    }
                }
                self.queues[id].phase = Phase::Resting;
            }
        }
        if !error.is_transient() && self.queues[id].holders.is_empty() {
            return self.fail_queue(now, id, &error);
        }
        self.note_trouble(id, Some(&error));
        let queue = &mut self.queues[id];
        queue.trouble = Some(Box::new(Trouble { since, error, count }));
        let retry_at = now + back_off(count + u32::from(queue.is_deferred), &mut self.random);
        self.set_due(id, retry_at);
        if count == 1 {
            self.review_waiters(now, id);
        }
    }

    pub(super) fn fail_queue(&mut self, now: Instant, id: QueueId, error: &Error) {
        self.refuse_waiters(id, &Err(error.clone()));
        self.abandon_entry(now, id, Lane::Foreground);
        self.remove_queue(id);
    }

    /// Makes sure that the queue's entry does not stay on the server.
    pub(super) fn abandon_entry(&mut self, now: Instant, id: QueueId, lane: Lane) {
        let queue = &self.queues[id];
        let is_resume = matches!(queue.mode, Mode::Resume { .. });
        if !matches!(queue.phase, Phase::Resting) || (is_resume && queue.entry != 0) {
            let (lock, entry, lease) = (queue.lock.clone(), queue.entry, queue.spec.lease);
            let is_in_doubt = !queue.is_known_to_server();
            self.withdraw(now, lane, lock, entry, lease, is_in_doubt);
        }
    }

    pub(super) fn remove_queue(&mut self, id: QueueId) {
        self.take_from_spares(id);
        let queue = self.queues.remove(id);
        self.timers.cancel(&queue.alarm, Timer::LocalQueue(id));
        self.queues_by_entry.remove(&queue.entry);
        if matches!(queue.mode, Mode::TakeTurns | Mode::Share)
            && let Entry::Occupied(shared) =
                self.shared_queues.entry(sharing_key(&queue.lock, &queue.spec))
            && *shared.get() == id
        {
            shared.remove();
        }
    }
}
