//! Reads that go ahead of their grant, and writes that end a hold.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::channel::oneshot;

use super::claim::EarlyRead;
use super::queue::{LocalQueue, Phase};
use super::terms::UnconfirmedRelease;
use super::{Claim, Lane, Machine, Mode, Output, QueueId};
use crate::backend::Value;
use crate::clock::Instant;
use crate::error::LossReason;
use crate::protocol::fence::{Body, Fence, FencedCall, Purpose};
use crate::protocol::{Failure, Kind};

pub(crate) type FencedReply = oneshot::Receiver<Result<Value, Failure>>;

impl Machine {
    /// Sends the first waiter's read, for the hold that the queue's entry gives after `passes` others.
    pub(super) fn read_ahead(&mut self, id: QueueId, lane: Lane, passes: u64, purpose: Purpose) {
        let Some(next) = self.first_waiter(id).filter(|it| it.first_read.is_some()).cloned() else {
            return;
        };
        let (queue, entry) = (&self.queues[id], self.entry_id(self.queues[id].entry));
        if let Some(read) = &next.first_read {
            let hold = Fence { lock: &queue.lock, entry, weight: queue.spec.weight, token: None };
            let call = read.body.call(&[hold], purpose);
            *read.early.lock() =
                Some(EarlyRead { entry, passes, reply: self.send_fenced(lane, call) });
        }
    }

    /// The acquire was queued, and its read ran just after the grant. That grant is lost in a failover,
    /// and B writes before the new primary grants the same entry again.
    pub(super) fn forget_read_ahead(&self, id: QueueId) {
        if let Some(read) = self.first_waiter(id).and_then(|it| it.first_read.as_ref()) {
            *read.early.lock() = None;
        }
    }

    /// Sends the holder's last write. If a task is next in the turn, its read goes along. Otherwise the
    /// script may release a mutex, so that is over for whoever watches it, and `claim` is replaced
    /// by one that only the commit knows.
    pub(crate) fn handle_commit(
        &mut self,
        now: Instant,
        claim: &mut Arc<Claim>,
        write: &Body,
    ) -> Option<(FencedCall, FencedReply)> {
        let id = self.queue_held_by(claim).filter(|_| claim.valid_until(now).is_some())?;
        let (number, queue) = (self.next_number(), &self.queues[id]);
        let Phase::Held(turn) = queue.phase else { return None };
        let is_last = queue.lock.kind == Kind::Mutex && self.first_waiter(id).is_none();
        let has_next = queue.mode == Mode::TakeTurns && !turn.is_over(now);
        let hold = Fence {
            lock: &queue.lock,
            entry: self.entry_id(queue.entry),
            weight: claim.weight.load(SeqCst),
            token: Some(turn.token()),
        };
        let call = write.call(
            &[hold],
            if is_last { Purpose::LastWrite(number) } else { Purpose::Write(number) },
        );
        let reply = self.send_fenced(Lane::Foreground, call.clone());
        if is_last {
            *claim = claim.for_last_write(number);
            let watched =
                std::mem::replace(&mut self.queues[id].holders[claim.place()], claim.clone());
            self.end(watched, LossReason::Released);
        } else if has_next {
            self.read_ahead(id, Lane::Foreground, turn.passes, Purpose::ReadAfter(number));
        }
        Some((call, reply))
    }

    /// The script of a last write has released the hold.
    pub(crate) fn handle_committed(&mut self, now: Instant, claim: &Claim) {
        let Some(id) = self.queue_held_by(claim) else { return };
        let LocalQueue { lock, entry, phase, unanswered_copies, in_doubt_until, .. } =
            &self.queues[id];
        // A claim that is still on its way may make the entry again, and calls for a real release.
        let (Phase::Held(turn), 0, true) = (phase, unanswered_copies, *in_doubt_until <= now)
        else {
            return self.handle_release(now, claim, None);
        };
        let (lock, entry, term) = (lock.clone(), *entry, Some(turn.validity.term));
        self.keep_until_confirmed(UnconfirmedRelease { lock, entry, answered: now, term });
        self.end_hold(id, claim);
        self.note_end_of_hold(now, id);
        self.carry_on(now, id, Lane::Foreground);
    }

    fn send_fenced(&mut self, lane: Lane, call: FencedCall) -> FencedReply {
        let (sender, reply) = oneshot::channel();
        self.outputs.push(Output::Fenced(lane, Box::new(call), sender));
        reply
    }
}
