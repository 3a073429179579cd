//! Turns the replies of one pipeline into answers, as far as they can be believed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Driver;
use super::node::{Link, Node};
use crate::Error;
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::term::Trust;
use crate::protocol::{Answer, Failure, Outcome, fence};
use crate::runtime::Lane;
use crate::topology::{Conditions, slot_is_moving};
use crate::transport::{Answers, Batch, Interest, Reply, Request, Work};

/// What holds for every reply of one pipeline.
pub(super) struct Verdict {
    pub(super) sent: Instant,
    pub(super) conditions: Conditions,
    /// Why what had to wait for replicas does not count.
    pub(super) unconfirmed: Option<Error>,
    /// Behind a proxy that shards, the slots that are not shown to have kept their data.
    pub(super) void_slots: BTreeSet<u16>,
    /// Whether its calls were made for a plain URL that does not shard.
    pub(super) is_for_one_server: bool,
    pub(super) was_resent: bool,
}

impl Driver {
    pub(super) fn answer(
        self: &Arc<Self>,
        node: &Arc<Node>,
        link: &Link,
        lane: Lane,
        batch: &mut Batch,
        replies: Vec<Reply>,
        verdict: &Verdict,
    ) {
        let Verdict { sent, conditions, unconfirmed, void_slots, is_for_one_server, was_resent } =
            verdict;
        let (mut answers, mut waiting) = (Answers::with_capacity(replies.len()), Vec::new());
        let (trust, now, mut is_suspect) = (conditions.trust(), self.now(), false);
        for (request, reply) in std::mem::take(&mut batch.requests).into_iter().zip(replies) {
            if let Reply::Error(text) = &reply {
                let error = if *is_for_one_server
                    && text.contains("CROSSSLOT")
                    && request.as_op().is_some()
                {
                    self.update_topology(|topology, _| topology.handle_sharding(node.address()));
                    Error::unreachable(Reason::NotReady, "it has started to shard")
                } else {
                    crate::backend::server_error(text)
                };
                let error = link.connection.named(error);
                is_suspect |= error.is_transient();
                // A script of ours that was turned away for a passing reason has written nothing.
                let failure = Failure { may_have_run: !error.is_transient(), error };
                if let Some(request) = self.redirect(lane, request, text, node.address()) {
                    answers.fail(request.work, failure);
                }
                continue;
            }
            if void_slots.contains(&request.slot()) && is_bound_to_term(&request) {
                let error = Error::unreachable(Reason::NotReady, "a shard may have lost its data");
                answers.fail(request.work, Failure::unknown(link.connection.named(error)));
                continue;
            }
            let unconfirmed = unconfirmed.as_ref().filter(|_| {
                !request.is_read() && conditions.durability.applies_to(request.as_op())
            });
            match (request.work, reply, unconfirmed) {
                // Nothing was written, so neither the term nor the replicas leave any doubt.
                (Work::Call(call, sender), Reply::Value(value), _)
                    if call.is_fenced && fence::has_not_run(&value) =>
                {
                    drop(sender.send(Ok(value)));
                }
                (work, Reply::Outcome(..) | Reply::Value(_), Some(error)) => {
                    answers.fail(work, Failure::unknown(error.clone()))
                }
                (Work::Call(call, sender), Reply::Value(value), _) => {
                    let doubt = conditions.term.as_ref().err().filter(|_| call.writes).cloned();
                    drop(sender.send(doubt.map(Failure::unknown).map_or(Ok(value), Err)));
                }
                (Work::Op(op, sender), Reply::Outcome(outcome, server_ms), _) => {
                    let (outcome, trust) = if conditions.is_renewal_in_new_slot(&op) {
                        is_suspect = true;
                        self.vet_in_new_slot(
                            node,
                            op.lock.slot,
                            request.route.asking,
                            outcome,
                            trust,
                        )
                    } else {
                        (conditions.vet(&op, outcome, *sent, now), trust)
                    };
                    if sender.is_none() && op.waits_after(&outcome) {
                        waiting.push((op.lock.clone(), op.entry.number));
                    }
                    answers.add(
                        op,
                        sender,
                        Answer {
                            server_ms,
                            trust,
                            was_resent: *was_resent,
                            ..Answer::new(outcome, *sent)
                        },
                    );
                }
                (work, ..) => {
                    link.connection.close();
                    let error =
                        Error::unreachable(Reason::Protocol, "a reply did not match its request");
                    answers.fail(work, Failure::unknown(link.connection.named(error)));
                }
            }
        }
        batch.deliver(answers);
        for (lock, entry) in waiting {
            self.listen(
                node,
                &lock,
                conditions.has_sharded_channels,
                *sent,
                Interest::Entry(entry),
            );
        }
        if is_suspect {
            self.suspect(node);
        }
    }

    /// With no `own_trust` the node has no term, and so cannot be believed that a hold is gone.
    fn vet_in_new_slot(
        &self,
        node: &Node,
        slot: u16,
        is_sent_on: bool,
        outcome: Outcome,
        own_trust: Option<Trust>,
    ) -> (Outcome, Option<Trust>) {
        let trust =
            self.topology.lock().trust_in_new_slot(self.now(), node.address(), slot, is_sent_on);
        let counts =
            trust.is_some() && (own_trust.is_some() || matches!(outcome, Outcome::Granted(_)));
        (if counts { outcome } else { slot_is_moving(slot) }, own_trust.or(trust))
    }
}

pub(super) fn is_bound_to_term(request: &Request) -> bool {
    !request.is_read() && !request.is_chore()
}
