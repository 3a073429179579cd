//! A request on its way, and who gets its answer.

use std::sync::Arc;

use futures::channel::oneshot;

use super::Context;
use super::info::Incarnation;
use crate::Error;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::protocol::script::Script;
use crate::protocol::{Action, Answer, Failure, Op, Outcome, Urgency};

/// A command that is not part of a batch of lock operations.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) command: Command,
    /// A script gets two more arguments: the command that publishes there, and a "not after".
    pub(crate) script: Option<Arc<Script>>,
    pub(crate) slot: u16,
    /// Whether it writes, and so counts only once the replicas have it.
    pub(crate) writes: bool,
}

impl Call {
    pub(crate) fn read(command: Command) -> Self {
        Self { command, script: None, slot: 0, writes: false }
    }
}

/// An answer, and which run of the server gave it.
pub(crate) type Ballot = (Answer, Option<Incarnation>);

pub(super) enum Work {
    /// With no sender, the answer goes to the machine.
    Op(Op, Option<oneshot::Sender<Ballot>>),
    Call(Box<Call>, oneshot::Sender<Result<Value, Failure>>),
}

/// How a job has been redirected in Cluster.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Detour {
    pub(super) asking: bool,
    /// In a call of its own with no other key, which a moving slot cannot hold up.
    pub(super) alone: bool,
    pub(super) hops: u8,
}

/// Whether a job travels on the connection on which replicas are waited for.
pub(super) enum Confirmation {
    Required,
    /// Unless that would delay it by much.
    Optional,
    Unwanted,
}

pub(crate) struct Job {
    pub(super) work: Work,
    pub(super) detour: Detour,
}

impl Job {
    fn new(work: Work) -> Self {
        Self { work, detour: Detour::default() }
    }

    pub(crate) fn for_machine(op: Op) -> Self {
        Self::new(Work::Op(op, None))
    }

    pub(crate) fn op(op: Op) -> (Self, impl Future<Output = Ballot>) {
        let (sender, receiver) = oneshot::channel();
        let unanswered = |_| (Answer::new(Outcome::Failed(dropped()), Instant::ZERO), None);
        (
            Self::new(Work::Op(op, Some(sender))),
            async move { receiver.await.unwrap_or_else(unanswered) },
        )
    }

    pub(crate) fn call(call: Call) -> (Self, impl Future<Output = Result<Value, Failure>>) {
        let (sender, receiver) = oneshot::channel();
        let reply = async { receiver.await.unwrap_or_else(|_| Err(dropped())) };
        (Self::new(Work::Call(Box::new(call), sender)), reply)
    }

    pub(super) fn slot(&self) -> u16 {
        match &self.work {
            Work::Op(op, _) => op.lock.slot,
            Work::Call(call, _) => call.slot,
        }
    }

    pub(super) fn as_op(&self) -> Option<&Op> {
        match &self.work {
            Work::Op(op, _) => Some(op),
            Work::Call(..) => None,
        }
    }

    pub(super) fn confirmation(&self) -> Confirmation {
        match &self.work {
            Work::Op(op, _) => match op.action {
                Action::Leave(Urgency::Awaited) | Action::Peek(_) => Confirmation::Unwanted,
                Action::Leave(Urgency::Dropped) => Confirmation::Optional,
                _ => Confirmation::Required,
            },
            Work::Call(call, _) if call.writes => Confirmation::Required,
            Work::Call(..) => Confirmation::Unwanted,
        }
    }
}

fn dropped() -> Failure {
    Failure::unknown(Error::Unreachable("the connection was given up".into()))
}

/// Jobs that are sure to be answered: dropping them, as a stopping runtime does, fails them.
pub(super) struct Parcel {
    pub(super) jobs: Vec<Job>,
    context: Arc<Context>,
}

impl Parcel {
    pub(super) fn new(context: &Arc<Context>, jobs: Vec<Job>) -> Self {
        Self { jobs, context: context.clone() }
    }

    pub(super) fn fail(&mut self, failure: &Failure) {
        let mut answers = Answers::default();
        self.jobs.drain(..).for_each(|job| answers.fail(job.work, failure.clone()));
        answers.deliver(&self.context);
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if !self.jobs.is_empty() {
            self.fail(&dropped());
        }
    }
}

/// Collects the answers for the machine, to give them under one lock.
#[derive(Default)]
pub(super) struct Answers(Vec<(Op, Answer)>);

impl Answers {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    pub(super) fn add(&mut self, op: Op, sender: Option<oneshot::Sender<Ballot>>, ballot: Ballot) {
        match sender {
            Some(sender) => drop(sender.send(ballot)),
            None => self.0.push((op, ballot.0)),
        }
    }

    pub(super) fn fail(&mut self, work: Work, failure: Failure) {
        match work {
            Work::Op(op, sender) => {
                self.add(op, sender, (Answer::new(Outcome::Failed(failure), Instant::ZERO), None));
            }
            Work::Call(_, sender) => drop(sender.send(Err(failure))),
        }
    }

    pub(super) fn deliver(self, context: &Context) {
        if self.0.is_empty() {
            return;
        }
        context.with_driver(|driver| {
            driver.update(|machine, now| {
                for (op, answer) in self.0 {
                    machine.handle_answer(now, &op, answer);
                }
            });
        });
    }
}
