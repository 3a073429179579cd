//! Entries that nobody wants any more, kept until the server is known to agree.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::queue::Phase;
use super::terms::UnconfirmedRelease;
use super::timers::{Alarm, Timer};
use super::validity::Validity;
use super::{Claim, Lane, Machine, QueueId, TAKE_OVER_AFTER};
use crate::clock::{Instant, back_off, drift_allowance};
use crate::protocol::{Action, Answer, Failure, Lock, Op, Outcome, Release, WAITER_LEASE};

/// The lock's digest, so that one lock's releases can be found, and the entry's number.
pub(super) type ReleaseKey = (u64, u64);

/// Where a caller awaits the outcome of its release.
pub(crate) type Receipt = oneshot::Sender<crate::Result<()>>;

pub(super) enum Ending {
    Release(Lane),
    /// At that time, or as soon as the claims with these numbers have been let go of.
    ReleaseAt(Instant, BTreeSet<u64>),
    Detach(Action),
}

pub(super) struct PendingRelease {
    lock: Arc<Lock>,
    action: Action,
    receipt: Option<Receipt>,
    /// That of the hold as it ended. Only in its term does "no such entry" mean a loss.
    validity: Option<Validity>,
    /// Until the server has done it once.
    is_pending: bool,
    /// While a copy is unanswered or may have run, "no such entry" may be that copy's doing.
    unanswered: u32,
    may_have_run: bool,
    failures: u32,
    /// When the caller is told of a failure that goes on.
    receipt_due: Instant,
    /// Until this, an acquire may still arrive and make the entry again.
    in_doubt_until: Instant,
    /// Whether such an acquire is still unanswered, so that a process must not end before then.
    is_in_doubt: bool,
    /// Until this, the holder may still be at work, or its claim on its way.
    not_before: Instant,
    still_at_work: BTreeSet<u64>,
    /// By then the entry has expired anyway.
    pointless_from: Instant,
    due: Instant,
    alarm: Alarm,
}

impl PendingRelease {
    fn new(now: Instant, lock: Arc<Lock>, action: Action, lease: Duration) -> Self {
        Self {
            lock,
            action,
            receipt: None,
            validity: None,
            is_pending: true,
            unanswered: 0,
            may_have_run: false,
            failures: 0,
            receipt_due: Instant::NEVER,
            in_doubt_until: Instant::ZERO,
            is_in_doubt: false,
            not_before: Instant::ZERO,
            still_at_work: BTreeSet::new(),
            // A waiter's entry can outlive a shorter lease.
            pointless_from: now + lease + WAITER_LEASE,
            due: now,
            alarm: Alarm::default(),
        }
    }
}

impl Machine {
    /// Takes a queue's hold off the server, or detaches it.
    pub(super) fn end_on_server(
        &mut self,
        now: Instant,
        id: QueueId,
        how: Ending,
        receipt: Option<Receipt>,
    ) {
        self.note_end_of_hold(now, id);
        let queue = &self.queues[id];
        let leave = Action::Leave(Release::First);
        let (action, lane, not_before, still_at_work) = match how {
            Ending::Release(lane) => (leave, lane, Instant::ZERO, BTreeSet::new()),
            Ending::ReleaseAt(at, claims) => (leave, Lane::Watchdog, at, claims),
            // A's claim is delayed, A detaches, and B resumes the ticket. The claim then finds its own
            // token under another id, and would displace B as stale.
            Ending::Detach(action @ Action::Detach(_)) => {
                let not_before = queue.claim_expires.max(queue.in_doubt_until);
                (action, Lane::Foreground, not_before, BTreeSet::new())
            }
            Ending::Detach(record) => (record, Lane::Foreground, Instant::ZERO, BTreeSet::new()),
        };
        let (key, lease) = ((queue.lock.digest, queue.entry), queue.spec.lease);
        let is_detach = action.detaches();
        if is_detach && queue.unanswered_copies > 0 {
            self.spare_copies.insert(queue.entry, queue.unanswered_copies);
        }
        let validity = if let Phase::Held(turn) = queue.phase { Some(turn.validity) } else { None };
        let in_doubt_until = if is_detach { Instant::ZERO } else { queue.in_doubt_until };
        let release = PendingRelease {
            receipt,
            validity,
            in_doubt_until,
            is_in_doubt: now < in_doubt_until,
            not_before,
            still_at_work,
            ..PendingRelease::new(now, queue.lock.clone(), action, lease)
        };
        self.releases.insert(key, release);
        if now >= not_before {
            return self.send_release(now, key, lane);
        }
        self.set_release_due(key, not_before);
        if is_detach {
            self.keep_until_detached(now, id, not_before - now);
        }
    }

    /// Nothing renews a hold whose detach is held back for `wait`, so a short lease has to cover that.
    fn keep_until_detached(&mut self, now: Instant, id: QueueId, wait: Duration) {
        let Phase::Held(turn) = self.queues[id].phase else { return };
        let Op { lock, entry, mut action } = self.keep_op(now, id);
        if let Action::Keep { spec, .. } = &mut action {
            let needed = wait + spec.lease.min(self.settings.response_timeout);
            if turn.validity.lease_left(now) < needed {
                (spec.lease, spec.is_fixed) = (needed, false);
                self.send(Lane::Watchdog, lock, entry.number, action);
            }
        }
    }

    /// Sends a release that was left until its holders had stopped, if this was the last of them.
    pub(super) fn holder_has_stopped(
        &mut self,
        now: Instant,
        claim: &Claim,
        mut receipt: Option<Receipt>,
    ) {
        if let Some(key) = claim.release_key()
            && let Some(release) = self.releases.get_mut(&key).filter(|it| now < it.not_before)
            && release.still_at_work.remove(&claim.number)
            && release.still_at_work.is_empty()
        {
            (release.not_before, release.receipt) = (now, receipt.take());
            self.send_release(now, key, Lane::Foreground);
        }
        self.acknowledge(receipt, Ok(()));
    }

    /// Takes off the server an entry that was never a hold.
    pub(super) fn withdraw(
        &mut self,
        now: Instant,
        lane: Lane,
        lock: Arc<Lock>,
        entry: u64,
        lease: Duration,
        is_in_doubt: bool,
    ) {
        let key = (lock.digest, entry);
        let mut release = PendingRelease::new(now, lock, Action::Leave(Release::First), lease);
        if is_in_doubt {
            release.is_in_doubt = true;
            release.in_doubt_until = self.end_of_doubt(now);
            release.pointless_from = release.pointless_from + self.settings.response_timeout;
        }
        if let Some(earlier) = self.releases.remove(&key) {
            release.in_doubt_until = release.in_doubt_until.max(earlier.in_doubt_until);
            release.is_in_doubt |= earlier.is_in_doubt;
            release.validity = earlier.validity;
            release.alarm = earlier.alarm;
            release.receipt = earlier.receipt;
            release.receipt_due = earlier.receipt_due;
            release.unanswered = earlier.unanswered;
            release.may_have_run = earlier.may_have_run;
        }
        self.releases.insert(key, release);
        self.send_release(now, key, lane);
    }

    /// After this, the server refuses any request that has been sent by `now`.
    pub(super) fn end_of_doubt(&self, now: Instant) -> Instant {
        now + self.settings.response_timeout + drift_allowance(self.settings.response_timeout)
    }

    pub(crate) fn wants_entry(&self, entry: u64) -> bool {
        self.queues_by_entry.contains_key(&entry)
    }

    /// Some member of a quorum may still have the entry, after a release or a failed attempt.
    pub(crate) fn handle_unfinished_release(&mut self, now: Instant, op: &Op, is_refused: bool) {
        if is_refused {
            return self.withdraw(
                now,
                Lane::Watchdog,
                op.lock.clone(),
                op.entry.number,
                self.settings.lease,
                true,
            );
        }
        self.repeat_release(now, op.lock.clone(), op.entry.number, self.end_of_doubt(now));
        if let Action::Acquire { .. } = op.action {
            // The slow member has answered, so it need not keep the entry until the doubt is over.
            self.repeat_release(now, op.lock.clone(), op.entry.number, now);
        }
    }

    /// Makes sure that an entry which has been released is so again, at `at` or later.
    pub(super) fn repeat_release(
        &mut self,
        now: Instant,
        lock: Arc<Lock>,
        entry: u64,
        at: Instant,
    ) {
        let key = (lock.digest, entry);
        if let Some(release) = self.releases.get_mut(&key) {
            release.in_doubt_until = release.in_doubt_until.max(at);
            if !release.is_pending && at < release.due {
                self.set_release_due(key, at);
            }
            return;
        }
        let release =
            PendingRelease::new(now, lock, Action::Leave(Release::Repeat), self.settings.lease);
        self.releases
            .insert(key, PendingRelease { is_pending: false, in_doubt_until: at, ..release });
        self.set_release_due(key, at);
    }

    /// An answer has come for an entry that was given up while the request was on its way.
    pub(super) fn clean_up_after(&mut self, now: Instant, op: &Op, answer: &Answer) {
        if let Action::Acquire { .. } | Action::TakeForeign { .. } = op.action {
            self.note_acquire_answered((op.lock.digest, op.entry.number));
        }
        let spec = match &op.action {
            Action::Resume { .. } | Action::Reclaim { .. }
                if self.takes_spare_copy(op.entry.number) =>
            {
                return;
            }
            // A release that is still to be sent covers these, and must not be brought forward after
            // a lapse.
            Action::Keep { .. } | Action::Reclaim { .. } if self.is_yet_to_be_sent(op) => return,
            Action::Acquire { spec, .. }
            | Action::TakeForeign { spec, .. }
            | Action::Reclaim { spec, .. }
            | Action::Resume { spec, .. } => spec,
            // A quorum's renewal installs the hold on members that lack it.
            Action::Keep { spec, .. } if op.lock.is_on_quorum() => spec,
            _ => return,
        };
        let is_in_doubt = match &answer.outcome {
            Outcome::Granted(_) | Outcome::Queued { .. } => false,
            Outcome::Failed(failure) if failure.may_have_run => {
                !matches!(op.action, Action::Keep { .. })
            }
            _ if answer.is_partial => false,
            _ => return,
        };
        self.withdraw(
            now,
            Lane::Watchdog,
            op.lock.clone(),
            op.entry.number,
            spec.lease,
            is_in_doubt,
        );
    }

    /// A process need not stay until the server would refuse it.
    pub(super) fn note_acquire_answered(&mut self, key: ReleaseKey) {
        if let Some(release) = self.releases.get_mut(&key) {
            release.is_in_doubt = false;
        }
    }

    fn takes_spare_copy(&mut self, entry: u64) -> bool {
        let Some(copies) = self.spare_copies.remove(&entry) else { return false };
        self.spare_copies.extend((copies > 1).then_some((entry, copies - 1)));
        true
    }

    fn is_yet_to_be_sent(&self, op: &Op) -> bool {
        let release = self.releases.get(&(op.lock.digest, op.entry.number));
        release.is_some_and(|it| it.is_pending && it.unanswered == 0)
    }

    /// Puts this client's unfinished releases ahead of its attempt, which could otherwise overtake
    /// them on another connection and find the lock busy.
    pub(super) fn repeat_releases_of(&mut self, now: Instant, lock: &Arc<Lock>, lane: Lane) {
        let unfinished: Vec<u64> = (self.releases)
            .range_mut((lock.digest, 0)..=(lock.digest, u64::MAX))
            .rev()
            .filter(|(_, it)| it.is_pending && it.not_before <= now && it.lock == *lock)
            .filter(|(_, it)| it.receipt.as_ref().is_none_or(Receipt::is_canceled))
            .filter(|(_, it)| matches!(it.action, Action::Leave(_)))
            .take(8)
            .map(|(key, release)| {
                release.unanswered += 1;
                key.1
            })
            .collect();
        for entry in unfinished {
            self.send(lane, lock.clone(), entry, Action::Leave(Release::BeforeAttempt));
        }
    }

    /// The foreground may never run again: the watchdog takes over at once.
    pub(crate) fn handle_exit(&mut self, now: Instant) {
        self.close_spares(now, Lane::Watchdog);
        let pending = self.releases.iter().filter(|(_, release)| release.is_pending);
        for key in pending.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.set_release_due(key, now);
        }
    }

    /// Whether a release has yet to reach the server.
    pub(crate) fn has_pending_releases(&self) -> bool {
        !self.spares.is_empty() || self.releases.values().any(|release| release.is_pending)
    }

    /// Whether an acquire that has been given up may yet reach a server that is there, and make an entry.
    pub(crate) fn has_acquires_in_doubt(&self) -> bool {
        self.releases.values().any(|release| release.is_in_doubt && !release.is_pending)
    }

    /// Whether the release of an entry of this lock, numbered up to `last`, is on its way.
    pub(crate) fn is_releasing(&self, now: Instant, lock: &Lock, last: u64) -> bool {
        let mut releases = self.releases.range((lock.digest, 0)..=(lock.digest, last));
        releases.any(|(_, it)| (it.is_pending || it.is_in_doubt) && it.not_before <= now)
    }

    fn send_release(&mut self, now: Instant, key: ReleaseKey, lane: Lane) {
        let Some(release) = self.releases.get_mut(&key) else { return };
        release.unanswered += 1;
        let (lock, action) = (release.lock.clone(), release.action.clone());
        self.send(lane, lock, key.1, action);
        let due = if lane == Lane::Foreground { now + TAKE_OVER_AFTER } else { Instant::NEVER };
        self.set_release_due(key, due);
    }

    fn set_release_due(&mut self, key: ReleaseKey, due: Instant) {
        if let Some(release) = self.releases.get_mut(&key) {
            release.due = due;
            self.timers.arm(&mut release.alarm, Timer::PendingRelease(key), due);
        }
    }

    pub(super) fn release_alarm(&mut self, now: Instant, key: ReleaseKey) {
        let Some(release) = self.releases.get_mut(&key) else { return };
        release.alarm = Alarm::default();
        match release.due {
            due if now < due => self.set_release_due(key, due),
            _ => self.send_release(now, key, Lane::Watchdog),
        }
    }

    pub(super) fn release_answered(&mut self, now: Instant, op: &Op, answer: Answer) {
        let key = (op.lock.digest, op.entry.number);
        let Some(release) = self.releases.get_mut(&key) else { return };
        release.unanswered = release.unanswered.saturating_sub(1);
        let is_release = matches!(op.action, Action::Leave(_));
        if !is_release && matches!(release.action, Action::Leave(_)) {
            // The detach that this answers is being undone.
            return;
        }
        // On a quorum, two copies of a release can each take the hold off one member of its majority.
        // Each then finds it on a minority, which without this would be reported as a loss. A copy's
        // answer need not show its own part, since it is given before the last member's.
        release.may_have_run |= is_release && op.lock.is_on_quorum() && release.unanswered > 0;
        let failure = match answer.outcome.clone() {
            Outcome::Failed(failure) => Some(failure),
            other => other.into_error(now).map(Failure::not_run),
        };
        if let Some(failure) = failure {
            release.may_have_run |= failure.may_have_run;
            release.failures += 1;
            release.receipt_due = release.receipt_due.min(now + self.settings.connect_timeout);
            // A closed client must not keep its thread for a whole lease.
            let is_hopeless = !failure.error.is_transient()
                || now >= release.pointless_from
                || (self.is_closed && now >= release.receipt_due);
            let receipt = release.receipt.take_if(|_| is_hopeless || now >= release.receipt_due);
            let retry_at = now + back_off(release.failures, &mut self.random);
            self.acknowledge(receipt, Err(failure.error));
            return if is_hopeless {
                self.remove_release(key);
            } else {
                self.set_release_due(key, retry_at);
            };
        }

        let term = answer.trust.map(|trust| trust.term);
        let is_same_term = term.is_some() && term == release.validity.map(|it| it.term);
        let may_be_own_doing = is_release && (release.may_have_run || !is_same_term);
        // A detaches on the new primary, its hold runs out on the old one, and that grants it to B.
        let is_left_behind = !is_release
            && release.validity.zip(answer.trust).is_some_and(|(it, to)| !it.carries_over_to(&to));
        let was_lost = answer.outcome == Outcome::Gone && !may_be_own_doing || is_left_behind;
        if was_lost && release.receipt.is_some() && release.unanswered > 0 {
            return;
        }
        let (receipt, in_doubt_until) = (release.receipt.take(), release.in_doubt_until);
        release.is_pending = false;
        if answer.sent < in_doubt_until {
            release.action = Action::Leave(Release::Repeat);
            self.set_release_due(key, in_doubt_until);
        } else {
            self.remove_release(key);
        }
        // A failover could bring the hold back, and with it a wait of a whole lease.
        if is_release && answer.trust.is_none_or(|trust| trust.can_fail_over) {
            self.keep_until_confirmed(UnconfirmedRelease {
                lock: op.lock.clone(),
                entry: key.1,
                answered: now,
                term,
            });
        }
        self.acknowledge(receipt, if was_lost { Err(op.lock.lost()) } else { Ok(()) });
    }

    pub(super) fn remove_release(&mut self, key: ReleaseKey) {
        if let Some(release) = self.releases.remove(&key) {
            self.timers.cancel(&release.alarm, Timer::PendingRelease(key));
        }
    }
}
