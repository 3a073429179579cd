//! What the lock script should do, written as plainly as possible. A test checks the real Lua
//! against it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::batch::millis;
use super::{Action, EntryId, Failure, Grant, HoldSpec, Kind, Op, Outcome, Push, WAITER_LEASE};
use crate::Error;
use crate::error::Reason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Waiting,
    Holding,
    Detached,
    Revoked,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) id: EntryId,
    pub(crate) role: Role,
    pub(crate) deadline: u64,
    kind: Kind,
    spec: HoldSpec,
    since: u64,
    token: u64,
    reserved: u64,
    /// The limit that a claim has taken the semaphore over since its grant.
    overdrawn: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Model {
    /// By key, in order of arrival.
    locks: BTreeMap<Box<str>, Vec<Entry>>,
    mark: u64,
    pub(crate) pushes: Vec<Push>,
    /// The channel of each release that is announced to waiters with no queue.
    pub(crate) hints: Vec<Box<str>>,
    /// By key, the field and the deadline of a holder that is another library's.
    pub(crate) foreign_holders: BTreeMap<Box<str>, (Box<str>, u64)>,
    pub(crate) is_java_waiting: bool,
}

impl Model {
    pub(crate) fn live(&self, key: &str, now: u64) -> impl Iterator<Item = &Entry> {
        self.locks.get(key).into_iter().flatten().filter(move |entry| entry.deadline > now)
    }

    pub(crate) fn run(&mut self, op: &Op, now: u64, not_after: u64) -> Outcome {
        let creates = op.action.admits()
            || matches!(op.action, Action::Install { .. } | Action::Reclaim { .. });
        if creates && now > not_after {
            return Outcome::Failed(Failure::not_run(Error::unreachable(Reason::NoAnswer, "late")));
        }
        let outcome =
            self.meet_other_library(op, now).unwrap_or_else(|| self.run_on_entries(op, now));
        if outcome == Outcome::Done && matches!(op.action, Action::Leave(_) | Action::Evict(_)) {
            self.hints.extend(op.lock.hint_channel.clone());
        }
        outcome
    }

    /// The outcome, if another library's holder or waiter decides it.
    fn meet_other_library(&mut self, op: &Op, now: u64) -> Option<Outcome> {
        self.foreign_holders.retain(|_, (_, deadline)| *deadline > now);
        let busy = |ms| Some(Outcome::Busy { retry_in: Duration::from_millis(ms), used: 0 });
        let is_free = self.live(&op.lock.key, now).next().is_none();
        let is_plain = op.lock.kind == Kind::Plain;
        match (&op.action, self.foreign_holders.get(&op.lock.key)) {
            (Action::TakeForeign { .. }, Some((_, deadline))) if is_plain => {
                busy((deadline - now).min(25))
            }
            (Action::TakeForeign { .. }, Some((_, deadline))) => busy(deadline - now),
            (Action::TakeForeign { courtesy_ms: ours_for, .. }, None) if is_plain => {
                let is_new_round = (now - u64::from(*ours_for)) / 1250 < now / 1250;
                busy(260).filter(|_| is_free && is_new_round)
            }
            (Action::TakeForeign { courtesy_ms: ms @ 1.., .. }, None)
                if is_free && self.is_java_waiting =>
            {
                busy((*ms).into())
            }
            (Action::Evict(field), Some((holder, _))) if field == holder => {
                self.foreign_holders.remove(&op.lock.key);
                Some(Outcome::Done)
            }
            _ => None,
        }
    }

    fn run_on_entries(&mut self, op: &Op, now: u64) -> Outcome {
        let entries = self.live(&op.lock.key, now).cloned().collect();
        let mut lock = Open { entries, now, mark: &mut self.mark, pushes: &mut self.pushes };
        lock.promote();
        let outcome = lock.run(op);
        lock.promote();
        let entries = lock.entries;
        self.locks.insert(op.lock.key.clone(), entries);
        outcome
    }
}

/// A hold's weight and limit. A mutex's limit is 1, and those that share it weigh a fraction.
fn scaled(kind: Kind, spec: &HoldSpec) -> (f64, f64) {
    let (weight, limit) = (spec.weight as f64, spec.limit as f64);
    if kind == Kind::Mutex { (weight / limit, 1.0) } else { (weight, limit) }
}

struct Open<'a> {
    entries: Vec<Entry>,
    now: u64,
    mark: &'a mut u64,
    pushes: &'a mut Vec<Push>,
}

impl Open<'_> {
    fn run(&mut self, op: &Op) -> Outcome {
        let (now, at) = (self.now, self.find(op.entry));
        let other_kind =
            self.entries.first().map(|it| it.kind).filter(|kind| *kind != op.lock.kind);
        match (&op.action, at, other_kind) {
            (Action::Acquire { .. } | Action::Peek(_), _, Some(other)) => {
                Outcome::Failed(Failure::not_run(op.lock.in_use_as(other.form())))
            }
            (Action::Acquire { .. }, Some(at), _) => self.report(at),
            (Action::Acquire { spec, waits, reserve }, None, _) => {
                self.acquire(op, spec, *waits && op.lock.hint_channel.is_none(), *reserve)
            }
            (Action::Install { .. }, None, _) if !self.entries.is_empty() => {
                Outcome::Busy { retry_in: Duration::MAX, used: 0 }
            }
            (Action::Install { .. }, Some(at), _) if self.entries[at].role == Role::Revoked => {
                Outcome::Gone
            }
            (Action::TakeForeign { .. }, None, _) if !self.entries.is_empty() => self.busy(),
            (Action::Install { spec, token, reserve }, ..) => {
                *self.mark = (*self.mark).max(token + u64::from(*reserve) - 1);
                self.install(op, spec, *token)
            }
            (Action::TakeForeign { spec, token, .. }, ..) => self.install(op, spec, *token),
            (Action::Peek(spec), ..) => {
                Outcome::Room((scaled(op.lock.kind, spec).1 - self.used()) as u64)
            }
            (Action::Revoke(_), Some(at), _) if self.entries[at].role != Role::Waiting => {
                match self.entries[at].role {
                    Role::Detached => drop(self.entries.remove(at)),
                    _ => self.entries[at].role = Role::Revoked,
                }
                Outcome::Done
            }
            (Action::Resume { spec, from, token }, ..) => {
                let mut outcome = match self.find(**from) {
                    Some(at) if self.can_be_resumed(&self.entries[at]) => {
                        let entry = &mut self.entries[at];
                        (entry.id, entry.role, entry.token) = (op.entry, Role::Holding, *token);
                        entry.deadline = now + millis(spec.lease);
                        self.report(at)
                    }
                    _ => at.map_or(Outcome::Gone, |at| self.keep(at, spec)),
                };
                if let (Outcome::Granted(grant), Some(at)) = (&mut outcome, self.find(op.entry)) {
                    let entry = &self.entries[at];
                    grant.limit = (entry.kind == Kind::Semaphore).then_some(entry.spec.limit);
                }
                outcome
            }
            (Action::Keep { spec, .. }, Some(at), _) => self.keep(at, spec),
            (Action::Reclaim { spec, .. }, Some(at), _)
                if self.entries[at].role != Role::Waiting =>
            {
                self.keep(at, spec)
            }
            (Action::Reclaim { spec, token, held_for }, ..) => {
                self.reclaim(op, spec, *token, millis(*held_for))
            }
            (Action::Leave(_), Some(at), _) => {
                self.entries.remove(at);
                Outcome::Done
            }
            (Action::Detach(duration), Some(at), _)
                if matches!(self.entries[at].role, Role::Holding | Role::Detached) =>
            {
                let entry = &mut self.entries[at];
                if std::mem::replace(&mut entry.role, Role::Detached) == Role::Holding {
                    entry.deadline = now + millis(*duration);
                }
                Outcome::Done
            }
            _ => Outcome::Gone,
        }
    }

    fn can_be_resumed(&self, entry: &Entry) -> bool {
        entry.role == Role::Detached && entry.overdrawn.is_none_or(|it| self.used() <= it as f64)
    }

    fn find(&self, id: EntryId) -> Option<usize> {
        self.entries.iter().position(|entry| entry.id == id)
    }

    fn holders(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.role != Role::Waiting)
    }

    fn used(&self) -> f64 {
        self.holders().map(|entry| scaled(entry.kind, &entry.spec).0).sum()
    }

    fn has_room(&self, kind: Kind, spec: &HoldSpec) -> bool {
        let (weight, limit) = scaled(kind, spec);
        self.used() + weight <= limit
    }

    fn first_waiter(&self) -> Option<usize> {
        self.entries.iter().position(|entry| entry.role == Role::Waiting)
    }

    fn until(&self, deadline: u64) -> Duration {
        Duration::from_millis(deadline - self.now)
    }

    fn next_expiry(&self) -> Duration {
        self.holders().map(|entry| self.until(entry.deadline)).min().unwrap_or(Duration::MAX)
    }

    fn busy(&self) -> Outcome {
        Outcome::Busy { retry_in: self.next_expiry(), used: self.used() as u64 }
    }

    fn report(&self, at: usize) -> Outcome {
        let Entry { role, token, reserved, deadline, .. } = self.entries[at];
        match role {
            Role::Waiting => Outcome::Queued { retry_in: self.next_expiry(), waiters: 0 },
            _ => Outcome::Granted(Grant {
                token,
                reserved,
                lease_left: self.until(deadline),
                limit: None,
            }),
        }
    }

    fn acquire(&mut self, op: &Op, spec: &HoldSpec, waits: bool, reserve: u16) -> Outcome {
        let is_free = self.first_waiter().is_none() && self.has_room(op.lock.kind, spec);
        if !is_free && !waits {
            return self.busy();
        }
        let at = self.entries.len();
        self.entries.push(Entry {
            id: op.entry,
            role: Role::Waiting,
            deadline: self.now + millis(WAITER_LEASE),
            kind: op.lock.kind,
            spec: spec.clone(),
            since: self.now,
            token: 0,
            reserved: reserve.into(),
            overdrawn: None,
        });
        if is_free {
            self.admit(at, u64::MAX);
        }
        self.report(at)
    }

    fn reclaim(&mut self, op: &Op, spec: &HoldSpec, token: u64, held_for: u64) -> Outcome {
        self.entries.retain(|entry| entry.id != op.entry);
        let (kind, (weight, limit)) = (op.lock.kind, scaled(op.lock.kind, spec));
        let is_in_the_way = |it: &Entry| {
            it.kind != kind
                || kind != Kind::Semaphore
                    && it.role != Role::Waiting
                    && scaled(kind, &it.spec).0 + weight > limit
        };
        if self.entries.iter().any(|entry| is_in_the_way(entry) && entry.token > token) {
            return Outcome::Busy { retry_in: Duration::MAX, used: 0 };
        }
        self.entries.retain(|entry| !is_in_the_way(entry));
        let since = self.now - held_for;
        let deadline = (if spec.is_fixed { since } else { self.now }) + millis(spec.lease);
        let (id, role, spec) = (op.entry, Role::Holding, spec.clone());
        self.entries.push(Entry {
            id,
            role,
            deadline,
            kind,
            spec,
            since,
            token,
            reserved: 1,
            overdrawn: None,
        });
        if kind == Kind::Semaphore && self.used() > limit {
            let earlier = |it: &&mut Entry| it.role != Role::Waiting && it.since < self.now;
            self.entries
                .iter_mut()
                .filter(earlier)
                .for_each(|it| it.overdrawn = Some(limit as u64));
        }
        self.report(self.entries.len() - 1)
    }

    /// Makes this the only entry, with a token that was drawn elsewhere.
    fn install(&mut self, op: &Op, spec: &HoldSpec, token: u64) -> Outcome {
        let earlier_deadline = self.find(op.entry).map_or(0, |at| self.entries[at].deadline);
        self.entries = vec![Entry {
            id: op.entry,
            role: Role::Holding,
            deadline: self.now + millis(spec.lease),
            kind: op.lock.kind,
            spec: spec.clone(),
            since: self.now,
            token,
            reserved: 1,
            overdrawn: None,
        }];
        let outcome = self.report(0);
        self.entries[0].deadline = self.entries[0].deadline.max(earlier_deadline);
        outcome
    }

    fn admit(&mut self, at: usize, latest_deadline: u64) {
        let entry = &mut self.entries[at];
        (entry.role, entry.since, entry.token) = (Role::Holding, self.now, *self.mark + 1);
        entry.deadline = latest_deadline.min(self.now + millis(entry.spec.lease));
        *self.mark += entry.reserved;
    }

    fn promote(&mut self) {
        while let Some(at) = self.first_waiter()
            && self.has_room(self.entries[at].kind, &self.entries[at].spec)
        {
            self.admit(at, self.entries[at].deadline);
            let Entry { id, token, reserved, deadline, .. } = self.entries[at];
            self.pushes.push(Push { entry: id, token, reserved, deadline_ms: deadline });
        }
    }

    fn keep(&mut self, at: usize, spec: &HoldSpec) -> Outcome {
        let entry = &mut self.entries[at];
        let extended = match entry.role {
            Role::Detached | Role::Revoked => return Outcome::Gone,
            Role::Waiting => self.now + millis(WAITER_LEASE),
            Role::Holding => {
                entry.spec.weight = entry.spec.weight.min(spec.weight);
                millis(spec.lease) + if spec.is_fixed { entry.since } else { self.now }
            }
        };
        entry.deadline = entry.deadline.max(extended);
        self.report(at)
    }
}
