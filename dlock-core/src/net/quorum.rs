//! RedLock: puts each operation to all servers at once, and answers it as a majority did.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Fuse, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};

use super::job::{Answers, Ballot, Job, Parcel, Work};
use super::mailbox::Mailbox;
use super::roster::{Roster, STRAGGLER_GRACE};
use super::{Context, Interest, Node};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::protocol::{Action, Answer, Failure, Grant, Op, Outcome, Terms, Urgency};
use crate::target::Endpoint;
use crate::{Error, Result};

/// Contenders that split the vote try again at a random time within this, or within a few votes.
const LEAST_JITTER: Duration = Duration::from_millis(8);

pub(super) struct Quorum {
    context: Arc<Context>,
    pub(super) members: Vec<Arc<Node>>,
    roster: Roster,
    task: Mailbox<(Arc<Quorum>, Parcel)>,
}

/// One operation's answers so far, by member.
struct Poll {
    pending: FuturesUnordered<BoxFuture<'static, (usize, Ballot)>>,
    ballots: Vec<(usize, Ballot)>,
}

impl Poll {
    /// A server that two URLs have come to share still has one vote.
    fn add(&mut self, ballot: (usize, Ballot)) {
        let run = |(_, (_, run)): &(usize, Ballot)| run.map(|run| run.id);
        if run(&ballot).is_none() || self.ballots.iter().all(|other| run(other) != run(&ballot)) {
            self.ballots.push(ballot);
        }
    }

    fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.ballots.iter().map(|(_, (answer, _))| &answer.outcome)
    }

    fn count(&self, test: impl Fn(&Outcome) -> bool) -> usize {
        self.outcomes().filter(|outcome| test(outcome)).count()
    }

    fn members_that(&self, test: impl Fn(&Outcome) -> bool) -> Vec<usize> {
        let matching = self.ballots.iter().filter(|(_, (answer, _))| test(&answer.outcome));
        matching.map(|(member, _)| *member).collect()
    }

    /// What all the grants have in common.
    fn common_grant(&self) -> Option<Grant> {
        let grants = self
            .outcomes()
            .filter_map(|it| if let Outcome::Granted(it) = it { Some(*it) } else { None });
        grants.reduce(|a, b| Grant {
            token: a.token.max(b.token),
            reserved: a.reserved.min(b.reserved),
            lease_left: a.lease_left.min(b.lease_left),
        })
    }

    /// Why there is no majority: a lasting cause if there is one.
    fn failure(&self) -> Outcome {
        let errors = self
            .outcomes()
            .filter_map(|it| if let Outcome::Failed(it) = it { Some(&it.error) } else { None });
        let error = errors.min_by_key(|error| error.is_transient()).cloned();
        let error = error.unwrap_or_else(|| Error::Unreachable("its servers disagree".into()));
        Outcome::Failed(Failure::unknown(error.map_cause(|cause| format!("no majority: {cause}"))))
    }
}

fn is_granted(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Granted(_))
}

fn is_busy(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Busy { .. })
}

fn is_answer(outcome: &Outcome) -> bool {
    !matches!(outcome, Outcome::Failed(_))
}

impl Quorum {
    pub(super) async fn connect(context: &Arc<Context>, members: &[Endpoint]) -> Result<Arc<Self>> {
        let members: Vec<_> = members.iter().map(|it| Node::new(context, it.clone())).collect();
        let roster = Roster::default();
        roster.survey(context, &members, Lane::Foreground, None).await?;
        Ok(Arc::new(Self { context: context.clone(), members, roster, task: Mailbox::default() }))
    }

    fn majority(&self) -> usize {
        self.members.len() / 2 + 1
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
        let sent = Instant::now();
        let mut poll = self.ask(lane, &op, 0..self.members.len());
        let outcome = match &op.action {
            Action::Acquire { terms, .. } => self.acquire(lane, &op, terms, sent, &mut poll).await,
            Action::Keep { .. } => self.keep(lane, &mut poll).await,
            _ => self.leave(lane, &mut poll).await,
        };
        let is_durable = poll.ballots.iter().all(|(_, (answer, _))| answer.is_durable);
        let answer = Answer { is_durable, ..Answer::new(outcome, sent) };
        let deliver = |sender| {
            let mut answers = Answers::default();
            answers.add(op.clone(), sender, (answer.clone(), None));
            answers.deliver(&self.context);
        };
        if let Some(Job { work: Work::Op(_, sender), .. }) = parcel.jobs.pop() {
            deliver(sender);
        }

        if op.waits_after(&answer.outcome) {
            for member in poll.members_that(is_busy) {
                self.members[member].listener.listen(
                    &op.lock,
                    sent,
                    Interest::Entry(op.entry.number),
                );
            }
        } else if let (Action::Keep { terms, token }, Outcome::Granted(_)) =
            (&op.action, &answer.outcome)
            && !terms.is_fixed
        {
            // Servers that restart one by one would otherwise wear the majority away.
            while let Some(ballot) = poll.pending.next().await {
                poll.add(ballot);
            }
            self.meet_newcomers(lane, &poll.ballots).await;
            let lacking = poll.members_that(|outcome| *outcome == Outcome::Gone);
            if !lacking.is_empty() {
                let action = Action::Plant { terms: terms.clone(), token: *token, reserve: 1 };
                self.ask(lane, &Op { action, ..op.clone() }, lacking).pending.count().await;
                // If the hold was released meanwhile, this makes the machine release it again.
                deliver(None);
            }
        }
        // Keeps the connections open for the slowest server, even if the client has closed.
        poll.pending.count().await;
    }

    fn ask(&self, lane: Lane, op: &Op, members: impl IntoIterator<Item = usize>) -> Poll {
        let ask_one = |member: usize| {
            let (job, ballot) = Job::op(op.clone());
            self.members[member].send(lane, vec![job]);
            ballot.map(move |ballot| (member, ballot)).boxed()
        };
        Poll { pending: members.into_iter().map(ask_one).collect(), ballots: Vec::new() }
    }

    /// Collects ballots until `votes` is a majority or cannot become one. A server that is frozen
    /// gets only a short grace once a majority has answered.
    async fn count(&self, lane: Lane, poll: &mut Poll, votes: impl Fn(&Poll) -> usize) -> bool {
        let mut grace = Fuse::terminated();
        while votes(poll) < self.majority() && !poll.pending.is_empty() {
            if poll.count(is_answer) >= self.majority() {
                if votes(poll) + poll.pending.len() < self.majority() {
                    break;
                } else if grace.is_terminated() {
                    grace = self.context.runtime(lane).sleep(STRAGGLER_GRACE).fuse();
                }
            }
            select_biased! {
                ballot = poll.pending.select_next_some() => poll.add(ballot),
                () = grace => break,
            }
        }
        votes(poll) >= self.majority()
    }

    async fn acquire(
        &self,
        lane: Lane,
        op: &Op,
        terms: &Terms,
        sent: Instant,
        poll: &mut Poll,
    ) -> Outcome {
        let votes = |poll: &Poll| {
            let granted =
                poll.ballots.iter().filter(|(_, (answer, _))| is_granted(&answer.outcome));
            let runs = granted.filter_map(|(_, (_, run))| *run);
            let runs = runs.filter(|run| self.roster.has_surveyed(*run));
            runs.filter(|run| self.roster.quarantine(*run, sent).is_zero()).count()
        };
        self.count(lane, poll, votes).await;
        self.meet_newcomers(lane, &poll.ballots).await;
        if let Some(grant) = poll.common_grant().filter(|_| votes(poll) >= self.majority()) {
            // Only once a majority knows the token is every later one sure to be higher.
            let (token, reserve) = (grant.token, grant.reserved as u16);
            let action = Action::Plant { terms: terms.clone(), token, reserve };
            let mut planted = self.ask(lane, &Op { action, ..op.clone() }, 0..self.members.len());
            let is_known = self.count(lane, &mut planted, |poll| poll.count(is_granted)).await;
            return if is_known { Outcome::Granted(grant) } else { planted.failure() };
        }

        let refusers = poll.members_that(is_busy);
        let others = (0..self.members.len()).filter(|member| !refusers.contains(member));
        // Not awaited here: it follows the request that it undoes on each connection.
        let undo = Op { action: Action::Leave(Urgency::Confirmed), ..op.clone() };
        poll.pending.extend(self.ask(lane, &undo, others).pending);
        let retry_in = |it: &Outcome| {
            if let Outcome::Busy { retry_in, .. } = it { Some(*retry_in) } else { None }
        };
        match poll.outcomes().filter_map(retry_in).min() {
            _ if poll.count(is_answer) < self.majority() => poll.failure(),
            Some(retry_in) if refusers.len() >= self.majority() || votes(poll) == 0 => {
                Outcome::Busy { retry_in, used: 1 }
            }
            Some(_) => {
                let retry_in = LEAST_JITTER.max(sent.elapsed() * 4).mul_f32(fastrand::f32());
                Outcome::Busy { retry_in, used: 1 }
            }
            None => {
                let runs = poll.ballots.iter().filter_map(|(_, (_, run))| *run);
                let wait =
                    runs.map(|run| self.roster.quarantine(run, sent)).max().unwrap_or_default();
                Outcome::Failed(Failure::not_run(Error::Unreachable(format!(
                    "no majority: a server that has restarted votes again in {wait:.1?}"
                ))))
            }
        }
    }

    async fn keep(&self, lane: Lane, poll: &mut Poll) -> Outcome {
        if self.count(lane, poll, |poll| poll.count(is_granted)).await {
            return poll.common_grant().map_or_else(|| poll.failure(), Outcome::Granted);
        }
        if self.members.len() - poll.count(|outcome| *outcome == Outcome::Gone) >= self.majority() {
            return poll.failure();
        }
        // What the minority has is left to expire: it may be all that keeps the next holder out
        // while this one stops.
        Outcome::Gone
    }

    async fn leave(&self, lane: Lane, poll: &mut Poll) -> Outcome {
        if !self.count(lane, poll, |poll| poll.count(is_answer)).await {
            poll.failure()
        } else if poll.count(|outcome| *outcome == Outcome::Done) > 0 {
            Outcome::Done
        } else {
            Outcome::Gone
        }
    }

    async fn meet_newcomers(&self, lane: Lane, ballots: &[(usize, Ballot)]) {
        let mut runs = ballots.iter().filter_map(|(_, (_, run))| *run);
        if let Some(newcomer) = runs.find(|run| !self.roster.has_surveyed(*run))
            && let Err(error) =
                self.roster.survey(&self.context, &self.members, lane, Some(newcomer)).await
        {
            tracing::debug!(target: "dlock", %error, "cannot read the quorum's roster");
        }
    }
}
