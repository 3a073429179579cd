//! Collects the answers of a quorum's members to one operation.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};

use super::Driver;
use super::node::Node;
use crate::protocol::{Action, Answer, HoldSpec, Op, Outcome};
use crate::runtime::{Lane, until};
use crate::topology::quorum::{
    Progress, Tally, first_to_ask, is_answer, is_busy, is_deferred, is_granted, may_have_run,
};
use crate::transport::Request;

/// How long the slower members get once the refusals are an answer.
pub(super) const STRAGGLER_GRACE: Duration = Duration::from_millis(50);
/// The same for a waiter's later attempts, which ask the members in two steps.
const RETRY_GRACE: Duration = Duration::from_millis(400);
/// How soon a member that could not be asked yet is asked again.
const ASK_DEFERRED_AFTER: Duration = Duration::from_millis(20);

/// One operation, while the members answer.
pub(super) struct Vote<'a> {
    driver: &'a Arc<Driver>,
    members: &'a [Arc<Node>],
    lane: Lane,
    /// The entry that the operation may make or extend.
    entry: Option<u64>,
    pending: FuturesUnordered<BoxFuture<'static, (usize, Answer)>>,
    grace: Duration,
    pub(super) tally: Tally,
    /// Whether a request that was answered after the decision had to be sent again.
    pub(super) was_resent: bool,
}

/// A client that has closed keeps its connections until the slowest member has answered.
impl Drop for Vote<'_> {
    fn drop(&mut self) {
        if self.driver.open_votes.fetch_sub(1, SeqCst) == 1
            && self.driver.state.lock().machine.is_closed()
        {
            self.driver.wake_watchdog.notify(1);
        }
    }
}

impl<'a> Vote<'a> {
    pub(super) fn new(
        driver: &'a Arc<Driver>,
        members: &'a [Arc<Node>],
        lane: Lane,
        op: &Op,
    ) -> Self {
        driver.open_votes.fetch_add(1, SeqCst);
        Self {
            driver,
            members,
            lane,
            entry: (!matches!(op.action, Action::Leave(_))).then_some(op.entry.number),
            pending: FuturesUnordered::new(),
            grace: STRAGGLER_GRACE,
            tally: Tally::new(members.len()),
            was_resent: false,
        }
    }

    pub(super) fn ask(&mut self, op: &Op, members: impl IntoIterator<Item = usize>) {
        for member in members {
            let mut op = op.clone();
            // A member would count a fixed lease from its own install, which may be long after the grant.
            if let Action::Keep { spec, held_for, .. } = &mut op.action
                && spec.is_fixed
            {
                (spec.lease, spec.is_fixed) = (spec.lease.saturating_sub(*held_for), false);
            }
            let (request, answer) = Request::op(op);
            self.members[member].send(self.driver, self.lane, vec![request]);
            self.pending.push(answer.map(move |answer| (member, answer)).boxed());
        }
    }

    /// Asks just enough members to be refused, and returns that refusal. Otherwise it asks the rest.
    ///
    /// If all waiters asked all members, a member that the holder lacks would never be free for it, and
    /// with one member away the other two would seldom go to the same waiter.
    pub(super) async fn ask_in_steps(&mut self, op: &Op, spared: &[usize]) -> Option<Outcome> {
        let first = first_to_ask(self.members.len(), self.voters(), spared);
        self.grace = RETRY_GRACE;
        self.ask(op, first.iter().copied());
        let timeout = self.driver.lanes.runtime(self.lane).sleep(RETRY_GRACE);
        let hear_refusals =
            async { while self.tally.count(|it| !is_busy(it)) == 0 && self.hear_one().await {} };
        until(timeout, hear_refusals).await;
        let refusal = self.tally.busy().filter(|_| self.tally.count(is_busy) == first.len());
        if refusal.is_none() {
            self.ask(op, (0..self.members.len()).filter(|it| !first.contains(it)));
        }
        refusal
    }

    /// The members that are neither silent nor in a pause.
    fn voters(&self) -> Vec<usize> {
        let (now, topology) = (self.driver.now(), self.driver.topology.lock());
        let can_vote = |member: &usize| {
            let address = self.members[*member].address();
            !topology.is_silent(now, address)
                && topology.conditions(now, address).bar_to_grant(None).is_none()
        };
        (0..self.members.len()).filter(can_vote).collect()
    }

    async fn count(
        &mut self,
        op: &Op,
        is_vote: fn(&Outcome) -> bool,
        is_refusal: fn(&Outcome) -> bool,
    ) {
        let (mut grace, mut ask_again) = (Fuse::terminated(), Fuse::terminated());
        loop {
            match self.tally.progress(self.pending.len(), is_vote, is_refusal) {
                Progress::Decided => return,
                Progress::Doubtful if self.awaits_only_the_silent() => return,
                Progress::Doubtful if grace.is_terminated() => {
                    grace = self.driver.lanes.runtime(self.lane).sleep(self.grace).fuse()
                }
                Progress::Doubtful | Progress::Open => {}
            }
            if ask_again.is_terminated() && self.tally.count(is_deferred) > 0 {
                ask_again = self.driver.lanes.runtime(self.lane).sleep(ASK_DEFERRED_AFTER).fuse();
            }
            select_biased! {
                (member, answer) = self.pending.select_next_some() => self.add(member, answer),
                () = grace => return,
                () = ask_again => self.ask_deferred(op),
            }
        }
    }

    /// A split vote keeps its members from all other contenders for as long as it waits.
    fn awaits_only_the_silent(&self) -> bool {
        let (answered, now) = (self.tally.members_that(|_| true), self.driver.now());
        let topology = self.driver.topology.lock();
        let unheard = self.members.iter().enumerate().filter(|(it, _)| !answered.contains(it));
        self.pending.len()
            <= unheard.filter(|(_, it)| topology.is_silent(now, it.address())).count()
    }

    pub(super) async fn hear_the_living(&mut self) {
        while !self.awaits_only_the_silent() && self.hear_one().await {}
    }

    pub(super) async fn finish(&mut self) {
        while self.hear_one().await {}
    }

    pub(super) fn has_stragglers(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns false if all have answered.
    async fn hear_one(&mut self) -> bool {
        let Some((member, answer)) = self.pending.next().await else { return false };
        self.was_resent |= answer.was_resent;
        self.add(member, answer);
        true
    }

    fn add(&mut self, member: usize, answer: Answer) {
        // One that was not sent has no trust. Any other has run, and is only no vote yet.
        let is_early = is_deferred(&answer.outcome) && answer.trust.is_some();
        if let Some(entry) = self.entry.filter(|_| is_early || may_have_run(&answer.outcome)) {
            let mut latest = self.members[member].latest_entry.lock();
            *latest = (entry.max(latest.0), answer.sent.max(latest.1));
        }
        self.tally.add(member, answer);
    }

    /// Whether a release has missed a member that may have its entry. One that has been dead since
    /// before the entry was made does not count, or every release would be repeated.
    pub(super) fn has_missed_holder_of(&self, entry: u64) -> bool {
        let (now, lease) = (self.driver.now(), self.driver.settings.lease);
        self.tally.members_that(|it| !is_answer(&it.outcome)).into_iter().any(|member| {
            let (latest, at) = *self.members[member].latest_entry.lock();
            entry <= latest && now < at + lease
        })
    }

    /// A member's term may be known a moment later. With no second request, a silent one would decide.
    fn ask_deferred(&mut self, op: &Op) {
        let deferred = self.tally.members_that(|it| is_deferred(&it.outcome));
        deferred.iter().for_each(|member| self.tally.remove(*member));
        self.ask(op, deferred);
    }

    pub(super) async fn take(&mut self, op: &Op) -> Outcome {
        self.count(op, is_granted, is_busy).await;
        self.tally.grant().map_or_else(|| self.tally.refusal(), Outcome::Granted)
    }

    pub(super) async fn acquire(&mut self, op: &Op, spec: &HoldSpec) -> Outcome {
        let grant = match self.take(op).await {
            Outcome::Granted(grant) => grant,
            refusal => return refusal,
        };
        // Only once a majority knows the token is every later one sure to be higher.
        let action = Action::Install {
            spec: spec.clone(),
            token: grant.token,
            reserve: grant.reserved as u16,
        };
        let mut second = Self::new(self.driver, self.members, self.lane, op);
        let install = Op { action, ..op.clone() };
        second.ask(&install, 0..self.members.len());
        second.count(&install, is_granted, |_| false).await;
        self.pending.extend(std::mem::take(&mut second.pending));
        second.tally.grant().map_or_else(|| second.tally.failure(), |_| Outcome::Granted(grant))
    }

    pub(super) async fn renew(&mut self, op: &Op) -> Outcome {
        self.count(op, is_granted, |it| *it == Outcome::Gone).await;
        if self.tally.grant().is_none() && self.tally.renewal_outcome() != Outcome::Gone {
            self.install_where_gone(op);
            self.count(op, is_granted, |_| false).await;
        }
        self.tally.renewal_outcome()
    }

    /// Claims a hold back on the members that lack it, and returns whether there are any.
    pub(super) fn install_where_gone(&mut self, renewal: &Op) -> bool {
        let Action::Keep { spec, token, held_for, .. } = &renewal.action else { return false };
        // A member restarts from a snapshot that shows an earlier holder, and an install would yield
        // to that. Outside a pause a lower token may be a later attempt's, which is not final yet.
        let is_paused = |it: &Answer| it.trust.is_some_and(|it| it.pause.is_some());
        let paused = self.tally.members_that(|it| it.outcome == Outcome::Gone && is_paused(it));
        let action = Action::Reclaim { spec: spec.clone(), token: *token, held_for: *held_for };
        self.ask(&Op { action, ..renewal.clone() }, paused);
        let lease = if spec.is_fixed { spec.lease.saturating_sub(*held_for) } else { spec.lease };
        let action =
            Action::Install { spec: HoldSpec { lease, ..spec.clone() }, token: *token, reserve: 1 };
        let lacking = self.tally.members_that(|it| it.outcome == Outcome::Gone);
        self.ask(&Op { action, ..renewal.clone() }, lacking.iter().copied());
        !lacking.is_empty()
    }

    pub(super) async fn release(&mut self, op: &Op) -> Outcome {
        self.count(op, |it| *it == Outcome::Done, |it| *it == Outcome::Gone).await;
        self.tally.release_outcome()
    }
}
