//! Counting what the members of a quorum have said of one operation.

use std::time::Duration;

use super::majority_of;
use crate::Error;
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::term::{Pause, Trust};
use crate::protocol::{Answer, Failure, Grant, Outcome};

/// One operation's answers so far, with the members that gave them.
pub(crate) struct Tally {
    members: usize,
    ballots: Vec<(usize, Answer)>,
    /// Those that lacked the hold, with no loss of data to explain it, whatever they said to an install.
    lacking: Vec<usize>,
}

/// What to do about the members that have yet to answer.
#[derive(Debug, PartialEq)]
pub(crate) enum Progress {
    Decided,
    /// They decide, however far away they are.
    Open,
    /// They could still make a majority, but the refusals are an answer too, so a member that may be
    /// frozen gets only a moment.
    Doubtful,
}

impl Tally {
    pub(crate) fn new(members: usize) -> Self {
        Self { members, ballots: Vec::with_capacity(members), lacking: Vec::new() }
    }

    /// Replaces the member's earlier answer. A server that two URLs have come to share has one vote.
    pub(crate) fn add(&mut self, member: usize, answer: Answer) {
        self.remove(member);
        let term = |answer: &Answer| answer.trust.map(|trust| trust.term);
        if term(&answer).is_none()
            || self.ballots.iter().all(|(_, other)| term(other) != term(&answer))
        {
            let lacks_it = answer.outcome == Outcome::Gone
                && answer.trust.is_some_and(|it| it.pause.is_none());
            self.lacking.extend((lacks_it && !self.lacking.contains(&member)).then_some(member));
            self.ballots.push((member, answer));
        }
    }

    pub(crate) fn remove(&mut self, member: usize) {
        self.ballots.retain(|(other, _)| *other != member);
    }

    fn majority(&self) -> usize {
        majority_of(self.members)
    }

    fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.ballots.iter().map(|(_, answer)| &answer.outcome)
    }

    pub(crate) fn count(&self, test: impl Fn(&Outcome) -> bool) -> usize {
        self.outcomes().filter(|outcome| test(outcome)).count()
    }

    pub(crate) fn members_that(&self, test: impl Fn(&Answer) -> bool) -> Vec<usize> {
        self.ballots.iter().filter(|(_, answer)| test(answer)).map(|(member, _)| *member).collect()
    }

    pub(crate) fn progress(
        &self,
        pending: usize,
        is_vote: fn(&Outcome) -> bool,
        is_refusal: fn(&Outcome) -> bool,
    ) -> Progress {
        let (votes, most_have_answered) =
            (self.count(is_vote), self.count(is_answer) >= self.majority());
        let deferred = self.count(is_deferred);
        if votes >= self.majority()
            || self.members - deferred < self.majority()
            || pending == 0
            || most_have_answered && votes + pending < self.majority()
        {
            Progress::Decided
        } else if votes + self.count(is_refusal) >= self.majority() {
            Progress::Doubtful
        } else {
            Progress::Open
        }
    }

    /// What the grants have in common, if a majority has granted.
    pub(crate) fn grant(&self) -> Option<Grant> {
        let grants = self
            .outcomes()
            .filter_map(|it| if let Outcome::Granted(it) = it { Some(*it) } else { None });
        let common = grants.reduce(|a, b| Grant {
            token: a.token.max(b.token),
            reserved: a.reserved.min(b.reserved),
            lease_left: a.lease_left.min(b.lease_left),
            limit: None,
        });
        common.filter(|_| self.count(is_granted) >= self.majority())
    }

    /// What the busy members have in common, if there are any.
    pub(crate) fn busy(&self) -> Option<Outcome> {
        let retry_in = |it: &Outcome| {
            if let Outcome::Busy { retry_in, .. } = it { Some(*retry_in) } else { None }
        };
        let is_ours = |it: &Outcome| matches!(it, Outcome::Busy { used: 1.., .. });
        let used = (self.count(is_ours) > 0).into();
        let is_taken = self.count(is_busy) >= self.majority() || self.count(is_granted) == 0;
        let retry_in = self.outcomes().filter_map(retry_in).min()?;
        Some(Outcome::Busy { retry_in: if is_taken { retry_in } else { Duration::ZERO }, used })
    }

    /// Of an attempt that found no majority.
    pub(crate) fn refusal(&self) -> Outcome {
        let busy = self.busy().filter(|_| self.count(is_answer) >= self.majority());
        busy.or_else(|| self.pause().map(Outcome::Paused)).unwrap_or_else(|| self.failure())
    }

    /// The members that were free though a majority was busy, after those that were found so `earlier`.
    /// The holder has yet to get them.
    pub(crate) fn lacked_by_holder(&self, earlier: &[usize]) -> Vec<usize> {
        let free = self.members_that(|it| is_granted(&it.outcome));
        if free.is_empty() || self.count(is_busy) < self.majority() {
            return Vec::new();
        }
        earlier.iter().filter(|it| !free.contains(it)).chain(&free).copied().collect()
    }

    /// The pause after which a majority can vote, if that is all that is missing.
    fn pause(&self) -> Option<Pause> {
        let mut pauses: Vec<_> = self
            .outcomes()
            .filter_map(|it| if let Outcome::Paused(it) = it { Some(*it) } else { None })
            .collect();
        pauses.sort_by_key(|pause| pause.until);
        pauses.get(self.majority().checked_sub(self.count(is_answer) + 1)?).copied()
    }

    /// Whether so many members lack the hold, with no loss of data to explain it, that it has no majority.
    pub(crate) fn is_gone(&self) -> bool {
        self.members - self.lacking.len() < self.majority()
    }

    pub(crate) fn renewal_outcome(&self) -> Outcome {
        // What the minority has is left to expire: it may be all that keeps the next holder out
        // while this one stops.
        self.grant().map_or_else(
            || if self.is_gone() { Outcome::Gone } else { self.failure() },
            Outcome::Granted,
        )
    }

    pub(crate) fn release_outcome(&self) -> Outcome {
        if self.count(is_answer) < self.majority() {
            self.failure()
        } else if self.is_gone() {
            Outcome::Gone
        } else {
            Outcome::Done
        }
    }

    /// Why there is no majority: a lasting cause if one is in the way.
    pub(crate) fn failure(&self) -> Outcome {
        let mut errors: Vec<_> =
            self.outcomes().filter_map(|it| it.clone().into_error(Instant::NEVER)).collect();
        errors.sort_by_key(|error| (error.is_transient(), matches!(error, Error::Paused { .. })));
        let lasting = errors.iter().filter(|error| !error.is_transient()).count();
        let passable = if self.members - lasting >= self.majority() { lasting } else { 0 };
        let error =
            errors.get(passable).filter(|error| !matches!(error, Error::Paused { .. })).cloned();
        let error =
            error.unwrap_or_else(|| Error::unreachable(Reason::NotReady, "its servers disagree"));
        Outcome::Failed(Failure {
            error: error.map_cause(|cause| format!("no majority: {cause}")),
            may_have_run: self.may_have_run(),
        })
    }

    /// Whether the operation has, or may have, changed anything on a member that has answered.
    pub(crate) fn may_have_run(&self) -> bool {
        self.outcomes().any(may_have_run)
    }
}

/// The trust in a majority. A member that has lost its data does not vote for `horizon`.
pub(crate) fn trust(sent: Instant, horizon: Duration) -> Trust {
    let until = super::timing::valid_until(sent, horizon);
    Trust {
        term: 0,
        until,
        old_grants_until: Instant::ZERO,
        pause: None,
        can_fail_over: false,
        may_seem_deposed: false,
    }
}

/// The fewest `voters` whose refusal rules out a majority. They are the same for all waiters, but that
/// each leaves its `spared` ones for last. There are none if no majority can vote.
pub(crate) fn first_to_ask(members: usize, mut voters: Vec<usize>, spared: &[usize]) -> Vec<usize> {
    voters.sort_by_key(|member| spared.iter().position(|it| it == member));
    voters.truncate((voters.len() + 1).saturating_sub(majority_of(members)));
    voters
}

pub(crate) fn is_granted(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Granted(_))
}

pub(crate) fn is_busy(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Busy { .. })
}

pub(crate) fn is_deferred(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Deferred(_))
}

pub(crate) fn is_answer(outcome: &Outcome) -> bool {
    !matches!(outcome, Outcome::Failed(_) | Outcome::Deferred(_) | Outcome::Paused(_))
}

pub(crate) fn may_have_run(outcome: &Outcome) -> bool {
    matches!(
        outcome,
        Outcome::Granted(_) | Outcome::Done | Outcome::Failed(Failure { may_have_run: true, .. })
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Outcome::{Done, Gone};

    fn tally_of(members: usize, outcomes: &[Outcome]) -> Tally {
        let mut tally = Tally::new(members);
        for (member, outcome) in outcomes.iter().enumerate() {
            let trust = Trust { term: member as u64, ..trust(Instant::ZERO, Duration::ZERO) };
            tally.add(
                member,
                Answer { trust: Some(trust), ..Answer::new(outcome.clone(), Instant::ZERO) },
            );
        }
        tally
    }

    fn release_of_three(outcomes: &[Outcome]) -> Outcome {
        tally_of(3, outcomes).release_outcome()
    }

    #[test]
    fn a_waiter_leaves_alone_all_members_that_the_holder_lacks() {
        let attempt_that_wins = |member: usize| {
            let mut outcomes = vec![Outcome::Busy { retry_in: Duration::MAX, used: 1 }; 5];
            outcomes[member] = Outcome::Granted(Grant {
                token: 1,
                reserved: 1,
                lease_left: Duration::MAX,
                limit: None,
            });
            tally_of(5, &outcomes)
        };
        let spared = attempt_that_wins(0).lacked_by_holder(&[]);
        let spared = attempt_that_wins(1).lacked_by_holder(&spared);
        assert_eq!(first_to_ask(5, (0..5).collect(), &spared), [2, 3, 4]);
    }

    #[test]
    fn a_release_finds_a_loss_if_the_hold_had_no_majority() {
        assert_eq!(release_of_three(&[Done, Gone, Gone]), Gone);
        assert_eq!(release_of_three(&[Done, Gone, Done]), Done);
        assert_eq!(release_of_three(&[Done, Gone]), Done);
        assert!(matches!(release_of_three(&[Done]), Outcome::Failed(_)));
    }
}
