//! RedLock: puts each operation to all servers at once, and answers it as a majority did.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{Fuse, FusedFuture};
use futures::{FutureExt, StreamExt, select_biased};

use super::job::{Answers, Ballot, Job, Parcel, Work};
use super::mailbox::Mailbox;
use super::overtaking::Races;
use super::roster::{Roster, STRAGGLER_GRACE};
use super::tally::{Tally, is_answer, is_busy, is_granted, majority_of};
use super::{Context, Interest, Node};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::protocol::{Action, Answer, Failure, Op, Outcome, Terms, Urgency};
use crate::runtime::until;
use crate::target::Endpoint;
use crate::{Error, Result};

/// Contenders that split the vote try again at a random time within this, or within a few votes.
const LEAST_JITTER: Duration = Duration::from_millis(8);

pub(super) struct Quorum {
    context: Arc<Context>,
    pub(super) members: Vec<Arc<Node>>,
    roster: Roster,
    task: Mailbox<(Arc<Quorum>, Parcel)>,
    races: Races,
}

impl Quorum {
    pub(super) async fn connect(context: &Arc<Context>, members: &[Endpoint]) -> Result<Arc<Self>> {
        let members: Vec<_> = members.iter().map(|it| Node::new(context, it.clone())).collect();
        let roster = Roster::default();
        roster.survey(context, &members, Lane::Foreground, None).await?;
        let (context, task, races) = (context.clone(), Mailbox::default(), Races::default());
        Ok(Arc::new(Self { context, members, roster, task, races }))
    }

    fn majority(&self) -> usize {
        majority_of(self.members.len())
    }

    /// One task runs all of a lane's operations, so that they reach each server in order.
    pub(super) fn send(self: &Arc<Self>, lane: Lane, jobs: Vec<Job>) {
        let message = (self.clone(), Parcel::new(&self.context, jobs));
        self.task.send(&self.context, lane, message, |lane, messages| {
            let run_parcel = move |(quorum, mut parcel): (Arc<Self>, Parcel)| {
                let alone = move |job| (quorum.clone(), Parcel::new(&quorum.context, vec![job]));
                futures::stream::iter(
                    std::mem::take(&mut parcel.jobs).into_iter().map(alone).collect::<Vec<_>>(),
                )
            };
            let run = move |(quorum, job): (Arc<Self>, Parcel)| async move {
                quorum.run(lane, job).await
            };
            messages.flat_map(run_parcel).for_each_concurrent(None, run).boxed()
        });
    }

    async fn run(&self, lane: Lane, mut parcel: Parcel) {
        let Some(op) = parcel.jobs.first().and_then(Job::as_op).cloned() else {
            return parcel.fail(&Failure::not_run(Error::bad_input("a quorum cannot run this")));
        };
        let is_in_race = self.races.enter(&op, lane, self.script_loads());
        let sent = self.context.now();
        let mut tally = self.ask(lane, &op, 0..self.members.len());
        let outcome = match &op.action {
            Action::Acquire { terms, .. } => self.acquire(lane, &op, terms, sent, &mut tally).await,
            Action::Keep { .. } => self.keep(lane, &mut tally).await,
            _ => self.leave(lane, &mut tally).await,
        };
        let is_durable = tally.ballots.iter().all(|(_, (answer, _))| answer.is_durable);
        let is_partial = outcome == Outcome::Gone && tally.count(|it| *it == Outcome::Done) > 0;
        let answer = Answer { is_durable, is_partial, ..Answer::new(outcome, sent) };
        let is_given_up = !matches!(op.action, Action::Keep { .. }) && !is_granted(&answer.outcome);
        if is_given_up && op.action.creates() {
            // The caller may exit next, and nothing would send the undo then.
            until(self.context.runtime(lane).sleep(STRAGGLER_GRACE), tally.finish()).await;
        }
        let deliver = |sender| {
            let mut answers = Answers::default();
            answers.add(op.clone(), sender, (answer.clone(), None));
            answers.deliver(&self.context);
        };
        if let Some(Job { work: Work::Op(_, sender), .. }) = parcel.jobs.pop() {
            deliver(sender);
        }

        if op.waits_after(&answer.outcome) {
            for member in tally.members_that(is_busy) {
                self.members[member].listener.listen(
                    &op.lock,
                    sent,
                    Interest::Entry(op.entry.number),
                );
            }
        } else if is_granted(&answer.outcome) && self.replant(lane, &op, &mut tally).await {
            // If the hold was released meanwhile, this makes the machine release it again.
            deliver(None);
        }
        // Keeps the connections open for the slowest server, even if the client has closed.
        tally.finish().await;
        if is_in_race && self.races.finish(op.entry, is_given_up, self.script_loads()) {
            self.ask(lane, &undo(&op), 0..self.members.len()).finish().await;
        } else if is_given_up {
            // A connection that broke may well open again.
            self.ask(lane, &undo(&op), tally.members_that(|it| !is_answer(it))).finish().await;
        }
    }

    fn script_loads(&self) -> u64 {
        self.members.iter().map(|member| member.health.script_loads.load(Relaxed)).sum()
    }

    /// After a renewal, gives the hold to the servers that lack it, and returns whether any did.
    /// Servers that restart one by one would otherwise wear the majority away.
    async fn replant(&self, lane: Lane, op: &Op, tally: &mut Tally) -> bool {
        let action = match &op.action {
            Action::Keep { terms, token } if !terms.is_fixed => {
                Action::Plant { terms: terms.clone(), token: *token, reserve: 1 }
            }
            _ => return false,
        };
        tally.finish().await;
        while self.meet_a_newcomer(lane, &tally.ballots).await {}
        let lacking = tally.members_that(|outcome| *outcome == Outcome::Gone);
        self.ask(lane, &Op { action, ..op.clone() }, lacking).pending.count().await > 0
    }

    fn ask(&self, lane: Lane, op: &Op, members: impl IntoIterator<Item = usize>) -> Tally {
        let ask_one = |member: usize| {
            let (job, ballot) = Job::op(op.clone());
            self.members[member].send(lane, vec![job]);
            ballot.map(move |ballot| (member, ballot)).boxed()
        };
        Tally { pending: members.into_iter().map(ask_one).collect(), ballots: Vec::new() }
    }

    /// Collects ballots until `votes` is a majority or cannot become one. Where votes and
    /// `refusals` make a majority, a server that may be frozen gets only a short grace.
    async fn count(
        &self,
        lane: Lane,
        tally: &mut Tally,
        votes: impl Fn(&Tally) -> usize,
        refusals: fn(&Outcome) -> bool,
    ) -> bool {
        let mut grace = Fuse::terminated();
        while votes(tally) < self.majority() && !tally.pending.is_empty() {
            if tally.count(is_answer) >= self.majority() {
                if votes(tally) + tally.pending.len() < self.majority() {
                    break;
                } else if grace.is_terminated()
                    && votes(tally) + tally.count(refusals) >= self.majority()
                {
                    grace = self.context.runtime(lane).sleep(STRAGGLER_GRACE).fuse();
                }
            }
            select_biased! {
                ballot = tally.pending.select_next_some() => tally.add(ballot),
                () = grace => break,
            }
        }
        votes(tally) >= self.majority()
    }

    /// Waits for the deciding server however far away it is, since the hold depends on it.
    async fn is_granted_by_most(&self, lane: Lane, tally: &mut Tally) -> bool {
        self.count(lane, tally, |tally| tally.count(is_granted), |_| false).await
    }

    async fn acquire(
        &self,
        lane: Lane,
        op: &Op,
        terms: &Terms,
        sent: Instant,
        tally: &mut Tally,
    ) -> Outcome {
        let may_vote = |run| self.roster.quarantine(run, sent).is_zero();
        let votes = |tally: &Tally| {
            tally
                .granting_runs()
                .filter(|&run| self.roster.has_surveyed(run) && may_vote(run))
                .count()
        };
        // Whether a newcomer votes is only known after a survey.
        let hopes = |tally: &Tally| {
            tally
                .granting_runs()
                .filter(|&run| !self.roster.has_surveyed(run) || may_vote(run))
                .count()
        };
        self.count(lane, tally, hopes, is_busy).await;
        while self.meet_a_newcomer(lane, &tally.ballots).await {
            self.count(lane, tally, hopes, is_busy).await;
        }
        if let Some(grant) = tally.common_grant().filter(|_| votes(tally) >= self.majority()) {
            // Only once a majority knows the token is every later one sure to be higher.
            let (token, reserve) = (grant.token, grant.reserved as u16);
            let action = Action::Plant { terms: terms.clone(), token, reserve };
            let mut planted = self.ask(lane, &Op { action, ..op.clone() }, 0..self.members.len());
            let is_known = self.is_granted_by_most(lane, &mut planted).await;
            let outcome = if is_known { Outcome::Granted(grant) } else { planted.failure() };
            tally.pending.extend(planted.pending);
            return outcome;
        }

        let refusers = tally.members_that(is_busy);
        let others = (0..self.members.len()).filter(|member| !refusers.contains(member));
        // Not awaited here: it follows the request that it undoes on each connection.
        tally.pending.extend(self.ask(lane, &undo(op), others).pending);
        let retry_in = |it: &Outcome| {
            if let Outcome::Busy { retry_in, .. } = it { Some(*retry_in) } else { None }
        };
        match tally.outcomes().filter_map(retry_in).min() {
            _ if tally.count(is_answer) < self.majority() => tally.failure(),
            Some(retry_in) if refusers.len() >= self.majority() || votes(tally) == 0 => {
                Outcome::Busy { retry_in, used: 1 }
            }
            Some(_) => {
                let retry_in = LEAST_JITTER
                    .max((self.context.now() - sent) * 4)
                    .mul_f32(fastrand::Rng::with_seed(self.context.watchdog.random()).f32());
                Outcome::Busy { retry_in, used: 1 }
            }
            None => {
                let runs = tally.ballots.iter().filter_map(|(_, (_, run))| *run);
                let wait =
                    runs.map(|run| self.roster.quarantine(run, sent)).max().unwrap_or_default();
                // In doubt, so that the next attempt cannot overtake the undoing and find it busy.
                Outcome::Failed(Failure::unknown(Error::Unreachable(format!(
                    "no majority: a server that has restarted votes again in {wait:.1?}"
                ))))
            }
        }
    }

    async fn keep(&self, lane: Lane, tally: &mut Tally) -> Outcome {
        if self.is_granted_by_most(lane, tally).await {
            return tally.common_grant().map_or_else(|| tally.failure(), Outcome::Granted);
        }
        // What the minority has is left to expire: it may be all that keeps the next holder out
        // while this one stops.
        if tally.is_gone(self.members.len()) { Outcome::Gone } else { tally.failure() }
    }

    async fn leave(&self, lane: Lane, tally: &mut Tally) -> Outcome {
        let votes = |tally: &Tally| tally.count(|outcome| *outcome == Outcome::Done);
        self.count(lane, tally, votes, |outcome| *outcome == Outcome::Gone).await;
        tally.release_outcome(self.members.len())
    }

    /// Returns whether there was one, and it is known now.
    async fn meet_a_newcomer(&self, lane: Lane, ballots: &[(usize, Ballot)]) -> bool {
        let mut runs = ballots.iter().filter_map(|(_, (_, run))| *run);
        let Some(newcomer) = runs.find(|run| !self.roster.has_surveyed(*run)) else { return false };
        let survey = self.roster.survey(&self.context, &self.members, lane, Some(newcomer)).await;
        if let Err(error) = &survey {
            tracing::debug!(target: "dlock", %error, "cannot read the quorum's roster");
        }
        survey.is_ok()
    }
}

fn undo(op: &Op) -> Op {
    Op { action: Action::Leave(Urgency::Confirmed), ..op.clone() }
}
