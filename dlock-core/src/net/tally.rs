//! Counting what the servers of a quorum have said of one operation.

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;

use super::info::Incarnation;
use super::job::Ballot;
use crate::Error;
use crate::protocol::{Failure, Grant, Outcome};

/// One operation's answers so far, by member.
pub(super) struct Tally {
    pub(super) pending: FuturesUnordered<BoxFuture<'static, (usize, Ballot)>>,
    pub(super) ballots: Vec<(usize, Ballot)>,
}

impl Tally {
    /// A server that two URLs have come to share still has one vote.
    pub(super) fn add(&mut self, ballot: (usize, Ballot)) {
        let run = |(_, (_, run)): &(usize, Ballot)| run.map(|run| run.id);
        if run(&ballot).is_none() || self.ballots.iter().all(|other| run(other) != run(&ballot)) {
            self.ballots.push(ballot);
        }
    }

    /// Takes in the rest, once the outcome is settled.
    pub(super) async fn finish(&mut self) {
        while let Some(ballot) = self.pending.next().await {
            self.add(ballot);
        }
    }

    pub(super) fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.ballots.iter().map(|(_, (answer, _))| &answer.outcome)
    }

    pub(super) fn count(&self, test: impl Fn(&Outcome) -> bool) -> usize {
        self.outcomes().filter(|outcome| test(outcome)).count()
    }

    pub(super) fn members_that(&self, test: impl Fn(&Outcome) -> bool) -> Vec<usize> {
        let matching = self.ballots.iter().filter(|(_, (answer, _))| test(&answer.outcome));
        matching.map(|(member, _)| *member).collect()
    }

    pub(super) fn granting_runs(&self) -> impl Iterator<Item = Incarnation> {
        let grants = self.ballots.iter().filter(|(_, (answer, _))| is_granted(&answer.outcome));
        grants.filter_map(|(_, (_, run))| *run)
    }

    /// What all the grants have in common.
    pub(super) fn common_grant(&self) -> Option<Grant> {
        let grants = self
            .outcomes()
            .filter_map(|it| if let Outcome::Granted(it) = it { Some(*it) } else { None });
        grants.reduce(|a, b| Grant {
            token: a.token.max(b.token),
            reserved: a.reserved.min(b.reserved),
            lease_left: a.lease_left.min(b.lease_left),
        })
    }

    /// Whether so many of the members lack the hold that it has no majority.
    pub(super) fn is_gone(&self, members: usize) -> bool {
        members - self.count(|outcome| *outcome == Outcome::Gone) < majority_of(members)
    }

    pub(super) fn release_outcome(&self, members: usize) -> Outcome {
        if self.count(is_answer) < majority_of(members) {
            self.failure()
        } else if self.is_gone(members) {
            Outcome::Gone
        } else {
            Outcome::Done
        }
    }

    /// Why there is no majority: a lasting cause if there is one.
    pub(super) fn failure(&self) -> Outcome {
        let errors = self
            .outcomes()
            .filter_map(|it| if let Outcome::Failed(it) = it { Some(&it.error) } else { None });
        let error = errors.min_by_key(|error| error.is_transient()).cloned();
        let error = error.unwrap_or_else(|| Error::Unreachable("its servers disagree".into()));
        Outcome::Failed(Failure::unknown(error.map_cause(|cause| format!("no majority: {cause}"))))
    }
}

pub(super) fn majority_of(members: usize) -> usize {
    members / 2 + 1
}

pub(super) fn is_granted(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Granted(_))
}

pub(super) fn is_busy(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Busy { .. })
}

pub(super) fn is_answer(outcome: &Outcome) -> bool {
    !matches!(outcome, Outcome::Failed(_))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::Instant;
    use crate::protocol::Answer;
    use crate::protocol::Outcome::{Done, Gone};

    fn release_of_three(outcomes: &[Outcome]) -> Outcome {
        let ballot = |outcome: &Outcome| (Answer::new(outcome.clone(), Instant::ZERO), None);
        let ballots = outcomes.iter().map(ballot).enumerate().collect();
        Tally { pending: FuturesUnordered::new(), ballots }.release_outcome(3)
    }

    #[test]
    fn a_release_finds_a_loss_if_the_hold_had_no_majority() {
        assert_eq!(release_of_three(&[Done, Gone, Gone]), Gone);
        assert_eq!(release_of_three(&[Done, Gone, Done]), Done);
        assert_eq!(release_of_three(&[Done, Gone]), Done);
        assert!(matches!(release_of_three(&[Done]), Outcome::Failed(_)));
    }
}
