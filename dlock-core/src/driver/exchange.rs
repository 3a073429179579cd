//! One round trip to one server: what the topology allows is sent, and what it allows is believed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::OptionFuture;

use super::Driver;
use super::node::{ConnectionSlot, Link, Node};
use super::verdict::{Verdict, is_bound_to_term};
use crate::backend::Value;
use crate::clock::Instant;
use crate::error::{Cause, Reason};
use crate::protocol::incarnation::Incarnation;
use crate::protocol::keys::Deployment;
use crate::protocol::term::{Record, TermId};
use crate::protocol::{Answer, Failure, Outcome};
use crate::runtime::{Lane, until};
use crate::topology::{Conditions, address_has_moved};
use crate::transport::{Answers, Batch, CallContext, Pipeline, Replies, Request, Work};
use crate::{Error, Result};

impl Driver {
    /// Answers or redirects every request. Returns an error if the connection has failed.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        node: &Arc<Node>,
        slot: &ConnectionSlot,
        lane: Lane,
        mut batch: Batch,
    ) -> Result<()> {
        let attempt = async {
            let link = self.link(node, slot, lane).await.map_err(Failure::not_run)?;
            if self.keyspace().is_behind_proxy {
                Box::pin(self.enlist(node, &link, &batch)).await.map_err(Failure::not_run)?;
            }
            self.round_trip(node, &link, lane, &mut batch).await.map_err(Failure::unknown)
        };
        attempt.await.map_err(|failure| {
            self.suspect(node);
            batch.fail(&failure);
            failure.error
        })
    }

    /// The slots whose incarnations the replies to these requests depend on.
    fn slots_to_check(&self, batch: &Batch) -> BTreeSet<u16> {
        if !self.keyspace().is_behind_proxy {
            return BTreeSet::new();
        }
        batch.requests.iter().filter(|it| is_bound_to_term(it)).map(Request::slot).collect()
    }

    /// Learns what the term lists for the slots that this client has not used in it yet.
    async fn enlist(self: &Arc<Self>, node: &Node, link: &Link, batch: &Batch) -> Result<()> {
        let slots = self.slots_to_check(batch);
        let enlistment = self.topology.lock().poll_enlistment(node.address(), &slots);
        let Some(mut enlistment) = enlistment else { return Ok(()) };
        let read = |slot: &u16| Incarnation::read(self.keyspace(), *slot);
        let reads: Vec<_> = enlistment.slots().iter().map(read).collect();
        let found = link.connection.send(&reads).await?;
        let calls = self.topology.lock().enlist(&mut enlistment, found);
        let listed = link.connection.send(&calls).await?;
        self.update_topology(|topology, now| {
            topology.handle_enlistment(now, node.address(), enlistment, listed)
        });
        Ok(())
    }

    async fn round_trip(
        self: &Arc<Self>,
        node: &Arc<Node>,
        link: &Link,
        lane: Lane,
        batch: &mut Batch,
    ) -> Result<()> {
        let (sent, connection) = (self.now(), &link.connection);
        let before =
            self.conditions_for_use(node, sent, !batch.requests.iter().all(Request::is_chore));
        refuse_barred(batch, &before, sent);
        if batch.requests.is_empty() {
            return Ok(());
        }
        let is_durable = |it: &Request| !it.is_read() && before.durability.applies_to(it.as_op());
        let (waits, only_reads) =
            (batch.requests.iter().any(is_durable), batch.requests.iter().all(Request::is_read));
        let context = CallContext {
            keyspace: self.keyspace(),
            process: &self.process,
            server_ms: before.server_ms,
            may_grant: &|slot| before.is_open(slot),
            must_write: waits,
            sharded: before.has_sharded_channels,
            has_no_ttl: before.has_no_ttl,
        };
        let is_for_one_server =
            context.keyspace.deployment == Deployment::Plain && !context.keyspace.is_behind_proxy;
        let not_after_ms = context.not_after_ms(connection);
        let listed = self.list_expiries(node, lane, &mut batch.requests, &context, not_after_ms);
        // The server is flushed, and B's acquire then finds A's lock free. The record has gone too,
        // so reading its head after the acquire shows that the grant is void.
        let term = before.term.as_ref().ok().filter(|_| !only_reads).map(|(term, _)| term);
        let replicas = Some(before.durability.replicas_to_await()).filter(|it| waits && *it > 0);
        // The same goes for one shard behind a proxy, and the incarnations of its slots.
        let mut slots = if term.is_some() { self.slots_to_check(batch) } else { BTreeSet::new() };
        let expected = match slots.is_empty() {
            true => BTreeMap::new(),
            false => self.topology.lock().incarnations(node.address(), &slots),
        };
        let trailer = term
            .map(|it| Record::read_head(&it.key))
            .into_iter()
            .chain(expected.keys().map(|slot| Incarnation::read_again(self.keyspace(), *slot)))
            .chain(replicas.map(|it| connection.wait_for(it, false)));
        let pipeline = Pipeline::new(&mut batch.requests, connection, &context);
        let Replies { to_requests: replies, to_trailer: after, was_resent } =
            pipeline.send(connection, &batch.requests, trailer.collect()).await?;
        OptionFuture::from(listed).await;

        let mut unconfirmed = None;
        if let Some((_, trust)) = before.term.as_ref().ok().filter(|_| waits) {
            let confirmed = replicas.and(after.last()).and_then(Value::as_count).unwrap_or(0);
            unconfirmed = match before.durability.is_met_by(confirmed, node.address()) {
                Ok(false) => Box::pin(self.await_word(node, trust.term)).await.err(),
                met => met.err(),
            };
        }
        let mut topology = self.topology.lock();
        if !topology.is_current(node.address(), &link.run) {
            return Err(address_has_moved(node.address()));
        }
        let mut conditions = topology.conditions(self.now(), node.address());
        let intact =
            topology.handle_incarnations(node.address(), expected, after.iter().skip(1).cloned());
        slots.retain(|slot| !intact.contains_key(slot));
        drop(topology);
        let is_in_term = conditions.trust().map(|it| it.term) == before.trust().map(|it| it.term)
            && term.is_some_and(|term| after[0].as_bytes() == Some(term.head.as_bytes()));
        if !is_in_term && !only_reads {
            self.suspect(node);
            conditions = conditions.without_term(
                connection.named(Error::unreachable(Reason::NotReady, "its term has changed")),
            );
        }
        let verdict = Verdict {
            sent,
            conditions,
            unconfirmed,
            void_slots: slots,
            is_for_one_server,
            was_resent,
        };
        self.answer(node, link, lane, batch, replies, &verdict);
        Ok(())
    }

    fn conditions_for_use(&self, node: &Node, now: Instant, is_use: bool) -> Conditions {
        let mut topology = self.topology.lock();
        let (was_idle, conditions) =
            (is_use && topology.handle_use(now), topology.conditions(now, node.address()));
        drop(topology);
        if was_idle {
            self.topology_changed.notify(usize::MAX);
        }
        conditions
    }

    /// With no replica to confirm a write, only the arbiter can show that it was not made on a server
    /// that had been replaced.
    async fn await_word(&self, node: &Node, term: TermId) -> Result<()> {
        let (since, address) = (self.now(), node.address());
        self.topology.lock().poll_word(address, term, since);
        self.topology_changed.notify(usize::MAX);
        let word = self.wait_until(|topology, now| {
            Some(if topology.poll_word(address, term, since)? { now } else { Instant::NEVER })
        });
        let has_word = until(self.sleep(self.settings.response_timeout), word).await == Some(true);
        has_word.then_some(()).ok_or_else(|| {
            Error::Unconfirmed(Cause::new(Reason::Replicas, format!("no replica of {address} answered, and nothing has shown since that it is still the primary")))
        })
    }

    /// Brings the node's next heartbeat forward.
    pub(super) fn suspect(self: &Arc<Self>, node: &Node) {
        self.update_topology(|topology, _| topology.handle_suspicion(node.address()));
    }
}

/// Answers the requests that may not be sent now.
fn refuse_barred(batch: &mut Batch, conditions: &Conditions, now: Instant) {
    let bar = |request: &Request| match request.as_op() {
        Some(op) => conditions.bar_to_sending(op, request.route.hops > 0),
        None => conditions
            .term
            .as_ref()
            .err()
            .filter(|_| !request.is_read())
            .cloned()
            .map(Outcome::Deferred),
    };
    let mut answers = Answers::default();
    for request in batch.requests.extract_if(.., |request| bar(request).is_some()) {
        match (bar(&request), request.work) {
            (Some(outcome), Work::Op(op, sender)) => {
                answers.add(op, sender, Answer::new(outcome, now))
            }
            (outcome, work) => {
                let error = outcome.and_then(|it| it.into_error(now)).unwrap_or(Error::ShutDown);
                answers.fail(work, Failure::not_run(error));
            }
        }
    }
    batch.deliver(answers);
}
