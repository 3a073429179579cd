//! RedLock: puts each operation to all members at once, and answers it as a majority did.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};

use super::Driver;
use super::node::Node;
use super::vote::{STRAGGLER_GRACE, Vote};
use crate::Error;
use crate::protocol::{Action, Answer, Failure, Outcome, Release};
use crate::runtime::{Lane, until};
use crate::topology::quorum::{self, is_busy, is_granted};
use crate::transport::{Answers, Batch, Interest, Request, Work};

impl Driver {
    /// One task runs all of a lane's operations, so that they reach each member in order.
    pub(super) fn send_to_quorum(self: &Arc<Self>, lane: Lane, requests: Vec<Request>) {
        let mailbox =
            Some(self.routes.read()).filter(|it| !it.is_closed).map(|it| it.quorum.clone());
        let Some(mailbox) = mailbox else {
            return self.batch(requests).fail(&Failure::not_run(Error::ShutDown));
        };
        mailbox.send(&self.lanes, lane, self.batch(requests), |lane, batches| {
            let driver = self.clone();
            async move {
                let members = driver.primaries();
                let one_by_one = |mut batch: Batch| {
                    let alone: Vec<_> =
                        batch.requests.drain(..).map(|it| driver.batch(vec![it])).collect();
                    futures::stream::iter(alone)
                };
                let run = |batch| driver.put_to_vote(&members, lane, batch);
                batches.flat_map(one_by_one).for_each_concurrent(None, run).await;
            }
            .boxed()
        });
    }

    async fn put_to_vote(self: &Arc<Self>, members: &[Arc<Node>], lane: Lane, mut batch: Batch) {
        let Some(op) = batch.requests.first().and_then(Request::as_op).cloned() else {
            return batch.fail(&Failure::not_run(Error::bad_input("a quorum cannot run this")));
        };
        let (sent, mut vote) = (self.now(), Vote::new(self, members, lane, &op));
        let was_valid_until = matches!(op.action, Action::Keep { .. })
            .then(|| self.read(|machine, _| machine.valid_until(op.entry.number)))
            .flatten();
        let spared = (op.action.admits())
            .then(|| self.read(|machine, _| machine.spared_members(op.entry.number)))
            .flatten();
        let early_refusal = match &spared {
            Some(spared) => vote.ask_in_steps(&op, spared).await,
            None => {
                vote.ask(&op, 0..members.len());
                None
            }
        };
        let has_asked_all = early_refusal.is_none();
        let outcome = match (early_refusal, &op.action) {
            (Some(refusal), _) => refusal,
            (_, Action::Acquire { spec, .. }) => vote.acquire(&op, spec).await,
            (_, Action::TakeForeign { .. }) => vote.take(&op).await,
            (_, Action::Keep { .. }) => vote.renew(&op).await,
            _ => vote.release(&op).await,
        };
        let is_refused = op.action.admits() && !is_granted(&outcome);
        if is_refused {
            // The caller may exit next, and nothing would undo a slower member's grant then.
            until(self.lanes.runtime(lane).sleep(STRAGGLER_GRACE), vote.hear_the_living()).await;
        }
        if has_asked_all && op.waits_after(&outcome) {
            let spared = vote.tally.lacked_by_holder(&spared.unwrap_or_default());
            self.update(|machine, _| machine.spare_members(op.entry.number, spared));
        }
        let (is_partial, has_stragglers) = (vote.tally.may_have_run(), vote.has_stragglers());
        let trust = Some(quorum::trust(sent, self.settings.horizon));
        let answer = Answer { trust, is_partial, ..Answer::new(outcome, sent) };
        if let Some(Request { work: Work::Op(_, sender), .. }) = batch.requests.pop() {
            let mut answers = Answers::default();
            answers.add(op.clone(), sender, answer.clone());
            batch.deliver(answers);
        }

        if op.waits_after(&answer.outcome) {
            for member in vote.tally.members_that(|it| is_busy(&it.outcome)) {
                self.listen(
                    &members[member],
                    &op.lock,
                    false,
                    sent,
                    Interest::Entry(op.entry.number),
                );
            }
        }
        let answered = self.now();
        // Past that time the hold may just have run out on a slow member, with another in its place.
        if let Some(end) = was_valid_until.filter(|it| answered < *it && vote.has_stragglers()) {
            until(self.lanes.runtime(lane).sleep(end - answered), vote.finish()).await;
        }
        let was_gone = vote.tally.is_gone();
        vote.finish().await;
        let is_held = is_granted(&answer.outcome);
        let is_unfinished = match op.action {
            // The install on a near member has made a majority before a far one said that it lacks the
            // hold too. Another may have had the lock on those two.
            Action::Keep { .. } if is_held && was_gone => {
                let loss = Answer { outcome: Outcome::Gone, ..answer.clone() };
                self.update(|machine, now| {
                    // If the hold was released meanwhile, this has it released again.
                    machine.handle_answer(now, &op, answer);
                    machine.handle_answer(now, &op, loss);
                });
                false
            }
            // Members that restart one by one would otherwise wear the majority away.
            Action::Keep { .. } if is_held && vote.install_where_gone(&op) => {
                vote.finish().await;
                // If the hold was released meanwhile, this has it released again.
                self.update(|machine, now| machine.handle_answer(now, &op, answer));
                false
            }
            // A slow member installs the hold after its release, which went on the other lane or has
            // overtaken the loading of the script.
            Action::Acquire { .. } if !is_refused => {
                has_stragglers
                    && (lane == Lane::Watchdog
                        || vote.was_resent
                        || self.now() > answered + STRAGGLER_GRACE)
                    && !self.read(|machine, _| machine.wants_entry(op.entry.number))
            }
            Action::Leave(Release::Repeat) => {
                vote.tally.count(|it| matches!(it, Outcome::Failed(it) if it.may_have_run)) > 0
                    || vote.has_missed_holder_of(op.entry.number)
                        && !self.read(|machine, _| machine.is_closed())
            }
            // A slow member may have run it before the acquire that it ends.
            Action::Leave(_) => {
                op.entry.client == self.client
                    && vote.tally.count(|it| *it == Outcome::Done) < members.len()
            }
            _ => is_refused && has_stragglers && vote.tally.may_have_run(),
        };
        if is_held && vote.tally.count(is_granted) < members.len() {
            let was_busy = vote.tally.count(is_busy) > 0;
            self.update(|machine, now| machine.handle_partial_hold(now, op.entry.number, was_busy));
        }
        if is_unfinished {
            self.update(|machine, now| machine.handle_unfinished_release(now, &op, is_refused));
        }
    }
}
