//! Turns the replies to a flight into answers for its jobs.

use std::sync::Arc;
use std::time::Duration;

use super::health::Health;
use super::info::Incarnation;
use super::job::{Answers, Job, Parcel, Work};
use super::listener::{Interest, Listener};
use super::session::Session;
use crate::Error;
use crate::backend::Value;
use crate::clock::Instant;
use crate::machine::Lane;
use crate::protocol::script::Script;
use crate::protocol::{Answer, Failure, Op, Outcome, reply};

/// How often a server that may have been deposed has its address looked up again.
const RECONNECT_EVERY: Duration = Duration::from_secs(1);

/// One command, for this many jobs in a row.
pub(super) struct Leg {
    pub(super) jobs: usize,
    pub(super) nonce: u64,
    pub(super) script: Option<Arc<Script>>,
    pub(super) asking: bool,
}

/// What holds for every answer of one flight.
pub(super) struct Landing<'a> {
    pub(super) health: &'a Health,
    pub(super) listener: &'a Listener,
    pub(super) lane: Lane,
    pub(super) session: &'a Session,
    pub(super) sent: Instant,
    pub(super) incarnation: Option<Incarnation>,
    pub(super) is_durable: bool,
    pub(super) unconfirmed: Option<Error>,
    pub(super) objection: Option<Error>,
}

impl Landing<'_> {
    /// Answers or redirects each job by the reply to its leg.
    pub(super) fn land(&self, parcel: &mut Parcel, legs: &[Leg], mut replies: Vec<Value>) {
        if self.unconfirmed.is_some() || self.objection.is_some() {
            self.doubt();
            // On a plain URL, only a new connection can find that the address has moved.
            if !self.health.is_listed()
                && self.health.context.now() - self.session.opened_at > RECONNECT_EVERY
            {
                self.session.close();
            }
        }
        let context = &self.health.context;
        let mut answers = Answers::with_capacity(parcel.jobs.len());
        let mut waiting = Vec::new();
        let mut jobs = std::mem::take(&mut parcel.jobs).into_iter();
        for (leg, at) in reply_positions(legs) {
            let reply = std::mem::replace(&mut replies[at], Value::Nil);
            let decoded = reply::decode(&ops_of(&jobs.as_slice()[..leg.jobs]), leg.nonce, &reply);
            let (server_ms, mut outcomes) =
                decoded.map_or((0, None), |(ms, all)| (ms, Some(all.into_iter())));
            for job in jobs.by_ref().take(leg.jobs) {
                if let Value::Error(text) = &reply {
                    self.turned_away(job, text, &mut answers);
                    continue;
                }
                match (job.work, outcomes.as_mut().and_then(Iterator::next)) {
                    (Work::Call(call, sender), _) => {
                        let unconfirmed = self.unconfirmed.clone().filter(|_| call.writes);
                        let result = unconfirmed.map_or_else(|| Ok(reply.clone()), Err);
                        drop(sender.send(result.map_err(Failure::unknown)));
                    }
                    (Work::Op(op, sender), Some(outcome)) => {
                        let outcome = self.vet(&op, outcome);
                        match &outcome {
                            Outcome::Failed(failure) if failure.error.is_transient() => {
                                self.doubt()
                            }
                            outcome if sender.is_none() && op.waits_after(outcome) => {
                                waiting.push((op.lock.clone(), op.entry.number));
                            }
                            _ => {}
                        }
                        let Landing { sent, is_durable, .. } = *self;
                        let answer = Answer { server_ms, is_durable, ..Answer::new(outcome, sent) };
                        answers.add(op, sender, (answer, self.incarnation));
                    }
                    (work, None) => {
                        self.session.close();
                        let error = Error::Unreachable("a reply did not match its request".into());
                        answers.fail(work, Failure::unknown(self.session.named(error)));
                    }
                }
            }
        }
        answers.deliver(context);
        for (lock, entry) in waiting {
            self.listener.listen(&lock, self.sent, Interest::Entry(entry));
        }
    }

    /// The server has answered a whole call with an error.
    fn turned_away(&self, job: Job, text: &str, answers: &mut Answers) {
        let Some(driver) = self.health.context.driver.upgrade() else { return };
        if let Some(job) = driver.router.redirect(self.lane, job, text, &self.session.address) {
            let error = self.session.named(Error::from_server(text));
            // A script of ours that was turned away for a passing reason has written nothing.
            let may_have_run = !error.is_transient();
            self.doubt();
            answers.fail(job.work, Failure { error, may_have_run });
        }
    }

    fn doubt(&self) {
        self.health.doubt();
        self.health.context.with_driver(|driver| driver.router.doubt());
    }

    /// A primary whose replicas are silent may have been deposed, so nothing it says counts.
    fn vet(&self, op: &Op, outcome: Outcome) -> Outcome {
        let objection = self.objection.as_ref().filter(|_| op.action.may_grant());
        match objection.or(self.unconfirmed.as_ref()) {
            Some(error) if !matches!(outcome, Outcome::Failed(_)) => {
                Outcome::Failed(Failure::unknown(error.clone()))
            }
            _ => outcome,
        }
    }
}

pub(super) fn ops_of(jobs: &[Job]) -> smallvec::SmallVec<[&Op; 4]> {
    jobs.iter().filter_map(Job::as_op).collect()
}

/// Each leg, and where its command is in the pipeline.
pub(super) fn reply_positions(legs: &[Leg]) -> impl Iterator<Item = (&Leg, usize)> {
    legs.iter().scan(0, |next, leg| {
        *next += 1 + usize::from(leg.asking);
        Some((leg, *next - 1))
    })
}
