//! A line is one entry on the server and the tasks that wait behind it. This is its life up to
//! the grant.

use std::sync::Arc;
use std::time::Duration;

use super::holding::{TURN_PASSES, Turn};
use super::timers::{Alarm, Timer};
use super::{Claim, Lane, Machine, Manner, Request, TAKE_OVER_AFTER};
use crate::clock::{Instant, back_off};
use crate::protocol::{Action, Answer, Failure, Grant, Lock, Op, Outcome, Push, Terms};
use crate::{Error, telemetry};

pub(super) type LineId = usize;

/// How often a waiter refreshes its place, which is also its poll for a lost wake-up.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
/// A pushed grant with less than this left is extended before anyone is told of it.
const LEAST_PUSHED_LEASE: Duration = Duration::from_secs(1);
/// Long enough for a Java waiter on a local network to hear of a release and take the lock.
const COURTESY_TO_JAVA_MS: u16 = 10;

pub(super) struct Line {
    pub(super) lock: Arc<Lock>,
    pub(super) terms: Terms,
    pub(super) manner: Manner,
    pub(super) entry: u64,
    pub(super) phase: Phase,
    pub(super) holder: Option<Arc<Claim>>,
    /// When the watchdog next sends what the phase calls for.
    pub(super) due: Instant,
    pub(super) alarm: Alarm,
    pub(super) trouble: Option<Box<Trouble>>,
    /// Waiters numbered up to this know that the lock is taken, and so ride out an outage.
    pub(super) patient_up_to: u64,
    /// At a gate: whether the last holder may have been dlock's, which makes it Java's turn.
    owes_courtesy: bool,
    /// On a quorum: since when this client has had turn after turn.
    pub(super) streak_since: Option<Instant>,
    pub(super) unanswered_resumes: u16,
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
    },
    Held(Turn),
}

/// Failures in a row.
pub(super) struct Trouble {
    pub(super) since: Instant,
    pub(super) error: Error,
    count: u32,
}

impl Line {
    pub(super) fn is_known_to_server(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. } | Phase::Held(_))
    }
}

impl Machine {
    pub(crate) fn handle_request(&mut self, now: Instant, request: Request) -> Arc<Claim> {
        let Request { lock, terms, manner, deadline } = request;
        let number = self.next_number();
        let id = match manner {
            Manner::TakeTurns => *self
                .turn_taking_lines
                .entry((lock.clone(), terms.clone()))
                .or_insert(self.lines.vacant_key()),
            _ => self.lines.vacant_key(),
        };
        let claim = Claim::new(lock.clone(), number, id, now);
        let is_new = !self.lines.contains(id);
        if is_new {
            self.lines.insert(Line {
                lock,
                terms,
                manner,
                entry: 0,
                phase: Phase::Resting,
                holder: None,
                due: Instant::NEVER,
                alarm: Alarm::default(),
                trouble: None,
                patient_up_to: 0,
                owes_courtesy: true,
                streak_since: None,
                unanswered_resumes: 0,
            });
        }
        self.add_waiter(now, claim.clone(), deadline);
        if self.is_closed {
            self.fail_line(now, id, &Error::ShutDown);
        } else if is_new {
            self.join(now, id, Lane::Foreground);
        }
        claim
    }

    /// The server has granted a waiter the lock. `is_final` unless replicas must confirm that.
    pub(crate) fn handle_push(&mut self, now: Instant, push: Push, is_final: bool) {
        let Some(&id) = self.lines_by_entry.get(&push.entry.number) else { return };
        let line = &mut self.lines[id];
        match &mut line.phase {
            Phase::Joining { early_push } => {
                // With no deadline it is too short to use, and so gets confirmed.
                *early_push = Some(if is_final { push } else { Push { deadline_ms: 0, ..push } });
            }
            &mut Phase::Waiting { sent, server_ms } => {
                let lease_left = Duration::from_millis(push.deadline_ms.saturating_sub(server_ms));
                let least = LEAST_PUSHED_LEASE.min(line.terms.lease / 2);
                // A server clock that jumped ahead must not stretch the lease.
                let lease_left = lease_left.min(now - sent + line.terms.lease);
                let grant = Grant { token: push.token, reserved: push.reserved, lease_left };
                if !(is_final
                    && sent + lease_left > now + least
                    && self.start_turn(now, id, sent, grant))
                {
                    self.keep(now, id, Lane::Foreground);
                }
            }
            Phase::Resting | Phase::Held(_) => {}
        }
    }

    /// Something suggests that this entry's lock is free, or that a push to it was missed.
    pub(crate) fn handle_hint(&mut self, now: Instant, entry: u64) {
        let Some(&id) = self.lines_by_entry.get(&entry) else { return };
        match self.lines[id].phase {
            Phase::Resting => self.join(now, id, Lane::Foreground),
            Phase::Waiting { .. } => self.keep(now, id, Lane::Foreground),
            Phase::Joining { .. } | Phase::Held(_) => {}
        }
    }

    /// Asks for the lock under a new entry. An acquire is never sent twice, so that a late copy
    /// of it cannot be mistaken for the hold that came of another.
    pub(super) fn join(&mut self, now: Instant, id: LineId, lane: Lane) {
        let others_wait = self.waiters_of(id).nth(1).is_some();
        let fresh = self.next_number();
        let line = &mut self.lines[id];
        // Only the id that a ticket was moved to can find its hold again.
        if line.entry == 0 || !matches!(line.manner, Manner::Resume { .. }) {
            self.lines_by_entry.remove(&line.entry);
            self.lines_by_entry.insert(fresh, id);
            line.entry = fresh;
        }
        let follows_a_turn = matches!(line.phase, Phase::Held(_));
        line.phase = Phase::Joining { early_push: None };
        let terms = line.terms.clone();
        let action = match line.manner.clone() {
            Manner::Resume { from, token } => {
                line.unanswered_resumes = line.unanswered_resumes.saturating_add(1);
                Action::Resume { terms, from, token }
            }
            Manner::PassGate { token, waits } => {
                let courtesy_ms = if waits && line.owes_courtesy { COURTESY_TO_JAVA_MS } else { 0 };
                Action::PassGate { terms, waits, token, courtesy_ms }
            }
            manner => {
                let reserve = if others_wait || follows_a_turn { TURN_PASSES } else { 1 };
                Action::Acquire { terms, waits: manner.waits(), reserve }
            }
        };
        let (lock, entry) = (line.lock.clone(), line.entry);
        if !line.manner.waits() {
            self.repeat_releases_of(&lock, lane);
        }
        self.send(lane, lock, entry, action);
        let patience = self.settings.connect_timeout + self.settings.response_timeout;
        self.expect_answer(now, id, lane, patience);
    }

    pub(super) fn keep(&mut self, now: Instant, id: LineId, lane: Lane) {
        let Op { lock, entry, action } = self.keep_op(id);
        self.send(lane, lock, entry.number, action);
        self.expect_answer(now, id, lane, TAKE_OVER_AFTER);
    }

    pub(super) fn keep_op(&self, id: LineId) -> Op {
        let line = &self.lines[id];
        let token = if let Phase::Held(turn) = line.phase { turn.last_token } else { 0 };
        let action = Action::Keep { terms: line.terms.clone(), token };
        Op { lock: line.lock.clone(), entry: self.entry_id(line.entry), action }
    }

    /// The watchdog's requests are always answered, if only by a failure. The foreground's may not be.
    fn expect_answer(&mut self, now: Instant, id: LineId, lane: Lane, patience: Duration) {
        self.set_due(id, if lane == Lane::Foreground { now + patience } else { Instant::NEVER });
    }

    pub(super) fn set_due(&mut self, id: LineId, due: Instant) {
        let line = &mut self.lines[id];
        line.due = due;
        let at = if let Phase::Held(turn) = line.phase { due.min(turn.valid_until) } else { due };
        self.timers.arm(&mut line.alarm, Timer::Line(id), at);
    }

    pub(super) fn line_alarm(&mut self, now: Instant, id: LineId) {
        let line = &mut self.lines[id];
        line.alarm = Alarm::default();
        let due = line.due;
        match line.phase {
            Phase::Held(turn) if turn.valid_until <= now => self.lapse(now, id),
            _ if now < due => self.set_due(id, due),
            Phase::Held(_) | Phase::Waiting { .. } => self.keep(now, id, Lane::Watchdog),
            Phase::Resting => self.join(now, id, Lane::Watchdog),
            Phase::Joining { .. } => {
                if !matches!(line.manner, Manner::Resume { .. }) {
                    self.abandon_entry(now, id, Lane::Watchdog);
                }
                self.join(now, id, Lane::Watchdog);
            }
        }
    }

    pub(super) fn line_answered(&mut self, now: Instant, id: LineId, op: &Op, answer: Answer) {
        let Answer { outcome, sent, server_ms, .. } = answer;
        let line = &mut self.lines[id];
        let phase = line.phase;
        if matches!(op.action, Action::Resume { .. }) {
            line.unanswered_resumes = line.unanswered_resumes.saturating_sub(1);
        }
        // Anything else answers a question that has been settled since.
        let is_current = match phase {
            Phase::Resting => matches!(op.action, Action::Resume { .. }),
            Phase::Joining { .. } => op.action.creates(),
            Phase::Waiting { .. } | Phase::Held(_) => !op.action.creates(),
        };
        match (outcome, phase) {
            _ if !is_current => {}
            (Outcome::Failed(failure), _) => self.line_failed(now, id, failure),
            (Outcome::Granted(grant), Phase::Held(_)) => self.renewed(now, id, sent, grant),
            (Outcome::Granted(grant), _) => {
                if !self.start_turn(now, id, sent, grant) {
                    let error = Error::Unreachable("its reply took longer than the lease".into());
                    self.line_failed(now, id, Failure::unknown(error));
                }
            }
            (Outcome::Gone, Phase::Held(_)) => self.vanished(now, id),
            (Outcome::Gone, _) if matches!(line.manner, Manner::Resume { .. }) => {
                let error = line.lock.lost();
                self.fail_line(now, id, &error);
            }
            (Outcome::Gone, _) => self.join(now, id, Lane::Watchdog),
            (_, Phase::Held(_)) => self.set_due(id, now + TAKE_OVER_AFTER),
            (Outcome::Queued { retry_in }, _) => {
                line.phase = Phase::Waiting { sent, server_ms };
                self.note_contact(now, id);
                // Rounded, so that the refreshes of many waiters travel together.
                let refresh_at = (sent + REFRESH_EVERY).round_down(REFRESH_EVERY / 16);
                self.set_due(id, refresh_at.min(now + retry_in.max(back_off(2))));
                if let Phase::Joining { early_push: Some(push) } = phase {
                    self.handle_push(now, push, true);
                }
            }
            (Outcome::Busy { retry_in, used }, _) if line.manner.waits() => {
                (line.phase, line.owes_courtesy) = (Phase::Resting, used > 0);
                self.note_contact(now, id);
                self.set_due(id, now + retry_in.clamp(Duration::from_millis(1), REFRESH_EVERY));
            }
            (Outcome::Busy { .. } | Outcome::Done, _) => {
                line.phase = Phase::Resting;
                self.refuse_waiters(id, &Ok(None));
                self.remove_line(id);
            }
        }
    }

    fn line_failed(&mut self, now: Instant, id: LineId, failure: Failure) {
        let Failure { error, may_have_run } = failure;
        let line = &mut self.lines[id];
        let is_resume = matches!(line.manner, Manner::Resume { .. });
        match line.phase {
            // A holder retries whatever the cause, for as long as its lease lasts.
            Phase::Held(_) => telemetry::renewal_failed(&line.lock, &error),
            Phase::Waiting { .. } => {}
            Phase::Resting | Phase::Joining { .. } => {
                if may_have_run && !is_resume {
                    self.abandon_entry(now, id, Lane::Watchdog);
                }
                self.lines[id].phase = Phase::Resting;
            }
        }
        let line = &mut self.lines[id];
        if !error.is_transient() && line.holder.is_none() {
            return self.fail_line(now, id, &error);
        }
        let (since, count) = line.trouble.take().map_or((now, 1), |old| (old.since, old.count + 1));
        line.trouble = Some(Box::new(Trouble { since, error, count }));
        self.set_due(id, now + back_off(count));
        if count == 1 {
            self.review_waiters(now, id);
        }
    }

    pub(super) fn fail_line(&mut self, now: Instant, id: LineId, error: &Error) {
        self.refuse_waiters(id, &Err(error.clone()));
        self.abandon_entry(now, id, Lane::Foreground);
        self.remove_line(id);
    }

    /// Makes sure that the line's entry does not stay on the server.
    pub(super) fn abandon_entry(&mut self, now: Instant, id: LineId, lane: Lane) {
        let line = &self.lines[id];
        let is_resume = matches!(line.manner, Manner::Resume { .. });
        if !matches!(line.phase, Phase::Resting) || (is_resume && line.entry != 0) {
            let (lock, entry, lease) = (line.lock.clone(), line.entry, line.terms.lease);
            let is_in_doubt = !line.is_known_to_server();
            self.withdraw(now, lane, lock, entry, lease, is_in_doubt);
        }
    }

    pub(super) fn remove_line(&mut self, id: LineId) {
        let line = self.lines.remove(id);
        self.timers.cancel(&line.alarm, Timer::Line(id));
        self.lines_by_entry.remove(&line.entry);
        if line.manner == Manner::TakeTurns {
            self.turn_taking_lines.remove(&(line.lock, line.terms));
        }
    }
}
