//! A request on its way, and who gets its answer.

use std::sync::Arc;

use futures::channel::oneshot;

use crate::Error;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::fence::{FencedCall, Purpose};
use crate::protocol::script::Script;
use crate::protocol::{Answer, Failure, Op, Outcome};

/// A command that is not part of a batch of lock operations.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) command: Command,
    /// A script gets two more arguments: the command that publishes there, and a "not after".
    pub(crate) script: Option<Arc<Script>>,
    pub(crate) slot: u16,
    /// Whether it writes something that must outlive its writer.
    pub(crate) writes: bool,
    /// A key that it can make, with its end in the field `until` and no TTL.
    pub(crate) creates: Option<Box<str>>,
    /// Whether it is the client's own housekeeping, which does not count as using the client.
    pub(crate) is_chore: bool,
    /// Whether it runs after the lock operations of its pipeline, and not before.
    pub(crate) follows_ops: bool,
    /// Whether its reply tells if its body has run.
    pub(crate) is_fenced: bool,
}

impl Call {
    pub(crate) fn read(command: Command) -> Self {
        Self {
            command,
            script: None,
            slot: 0,
            writes: false,
            creates: None,
            is_chore: false,
            follows_ops: false,
            is_fenced: false,
        }
    }
}

impl From<FencedCall> for Call {
    fn from(FencedCall { command, script, slot, purpose }: FencedCall) -> Self {
        // A first read takes the connection of its acquire, and any other that of the writes.
        let is_first = purpose == Purpose::FirstRead;
        Self {
            script: Some(script),
            slot,
            writes: !is_first,
            follows_ops: is_first,
            is_fenced: true,
            ..Self::read(command)
        }
    }
}

pub(crate) enum Work {
    /// With no sender, the answer goes to the batch's recipient.
    Op(Op, Option<oneshot::Sender<Answer>>),
    Call(Box<Call>, oneshot::Sender<Result<Value, Failure>>),
}

/// How a request has been redirected in Cluster.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(crate) asking: bool,
    /// In a call of its own with no other key, which a moving slot cannot hold up.
    pub(crate) alone: bool,
    pub(crate) hops: u8,
}

pub(crate) struct Request {
    pub(crate) work: Work,
    pub(crate) route: Route,
}

impl Request {
    pub(crate) fn new(work: Work) -> Self {
        Self { work, route: Route::default() }
    }

    pub(crate) fn for_recipient(op: Op) -> Self {
        Self::new(Work::Op(op, None))
    }

    pub(crate) fn op(op: Op) -> (Self, impl Future<Output = Answer>) {
        let (sender, receiver) = oneshot::channel();
        let unanswered = |_| Answer::new(Outcome::Failed(dropped()), Instant::ZERO);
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

    pub(crate) fn slot(&self) -> u16 {
        match &self.work {
            Work::Op(op, _) => op.lock.slot,
            Work::Call(call, _) => call.slot,
        }
    }

    pub(crate) fn as_op(&self) -> Option<&Op> {
        match &self.work {
            Work::Op(op, _) => Some(op),
            Work::Call(..) => None,
        }
    }

    pub(crate) fn is_chore(&self) -> bool {
        matches!(&self.work, Work::Call(call, _) if call.is_chore)
    }

    /// Whether it is a call that needs neither a term nor a replica.
    pub(crate) fn is_read(&self) -> bool {
        matches!(&self.work, Work::Call(call, _) if !call.writes)
    }
}

fn dropped() -> Failure {
    Failure::unknown(Error::unreachable(Reason::Connection, "the connection was given up"))
}

/// Takes the answers that no caller awaits itself.
pub(crate) trait Recipient: Send + Sync {
    fn take_answers(self: Arc<Self>, answers: Vec<(Op, Answer)>);
}

/// Requests that are sure to be answered: dropping them, as a stopping runtime does, fails them.
pub(crate) struct Batch {
    pub(crate) requests: Vec<Request>,
    pub(super) recipient: Arc<dyn Recipient>,
}

impl Batch {
    pub(crate) fn new(recipient: Arc<dyn Recipient>, requests: Vec<Request>) -> Self {
        Self { requests, recipient }
    }

    pub(crate) fn fail(&mut self, failure: &Failure) {
        let mut answers = Answers::default();
        self.requests.drain(..).for_each(|request| answers.fail(request.work, failure.clone()));
        self.deliver(answers);
    }

    pub(crate) fn deliver(&self, answers: Answers) {
        if !answers.0.is_empty() {
            self.recipient.clone().take_answers(answers.0);
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.requests.is_empty() {
            self.fail(&dropped());
        }
    }
}

/// Collects the answers for a recipient, to give them all at once.
#[derive(Default)]
pub(crate) struct Answers(Vec<(Op, Answer)>);

impl Answers {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    pub(crate) fn add(&mut self, op: Op, sender: Option<oneshot::Sender<Answer>>, answer: Answer) {
        match sender {
            Some(sender) => drop(sender.send(answer)),
            None => self.0.push((op, answer)),
        }
    }

    pub(crate) fn fail(&mut self, work: Work, failure: Failure) {
        match work {
            Work::Op(op, sender) => {
                self.add(op, sender, Answer::new(Outcome::Failed(failure), Instant::ZERO))
            }
            Work::Call(_, sender) => drop(sender.send(Err(failure))),
        }
    }
}
