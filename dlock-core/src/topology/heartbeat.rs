//! Heartbeats: each reads or stamps a server's record, sees which replicas confirm that, and then
//! looks at the server itself.

use super::facts::not_primary;
use super::info::parse_local_address;
use super::server::Server;
use super::timing::{DOUBT, TRUST};
use super::{Output, Topology, address_has_moved, cluster_view, no_longer_primary};
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::protocol::incarnation::Incarnation;
use crate::protocol::keys::Deployment;
use crate::protocol::receipts::{RECEIPT_EVERY, Receipts};
use crate::protocol::term::StoredRecord;
use crate::target::Address;
use crate::telemetry::Event;
use crate::{Error, Result};

/// In how many slots a Cluster node's record is looked for, when it is not where it should be.
const MOST_PLACES: usize = 16;

/// The commands of one heartbeat, in the order in which they are sent.
pub(crate) struct Heartbeat {
    /// A call of the term script for each copy of the record, with its slot.
    pub(crate) calls: Vec<(u16, Command)>,
    /// How many replicas to wait for, if a `WAIT` follows.
    pub(crate) replicas: Option<u64>,
    /// Whether that is only to count them, and so should not take long.
    pub(crate) is_census: bool,
    pub(crate) questions: Vec<Command>,
    pub(crate) server_ms: u64,
    asks_statistics: bool,
    asks_about_promotion: bool,
    asks_about_meeting: bool,
    asks_imports: bool,
    writes_receipt: bool,
    is_search: bool,
    sent: Instant,
}

impl Topology {
    /// The heartbeat to send to a server now.
    pub(crate) fn poll_heartbeat(
        &mut self,
        now: Instant,
        address: &Address,
        run: &str,
    ) -> Result<Heartbeat> {
        self.is_current(address, run).then_some(()).ok_or_else(|| address_has_moved(address))?;
        let id = self.random.u64(..);
        let wanted = self.wanted_record(now, address, id);
        let word = self.word_for(address).half;
        let server = self.servers.get_mut(address).ok_or_else(|| no_longer_primary(address))?;
        server.schedule.had_no_word = word.max(server.times.word) == Instant::ZERO;
        let server = &self.servers[address];
        let facts = server.facts.as_ref().ok_or_else(|| no_longer_primary(address))?;
        // The time of the arbiter's word, so that a deposed primary cannot keep its replicas fresh.
        let mut stamped = word.max(server.times.word);
        if self.deployment() == Deployment::Cluster {
            // D is away while a replica leaves and the record moves to other slots. The copy that D knows
            // is unchanged, and still lists that replica, so it is no fresher than D's last look.
            stamped = stamped.min(facts.clock.sent);
        }
        let stamp_ms = facts.clock.at_least(stamped);
        let (new, standing) =
            (wanted.as_ref().filter(|it| it.id == id), wanted.as_ref().filter(|it| it.id != id));
        // C finds no record, A claims its lock back in another's term, and a second flush ends that.
        // C's write then still finds what C read, and its pause must not count from before the claim.
        let not_after_ms = new.filter(|it| it.previous.is_none()).map(|it| it.began_ms);
        let call = |slot: u16| {
            let key = self.keyspace.term(slot);
            match (&wanted, server.copies.get(&slot)) {
                (Some(record), Some(copy)) if self.homes(server).contains(&slot) => {
                    // A flush leaves an absent copy as it was, so a late write would bring the term back.
                    if copy.is_absent() && not_after_ms.is_none() {
                        return (slot, StoredRecord::reserve(&key));
                    }
                    (slot, copy.replace(&key, record, stamp_ms, not_after_ms))
                }
                _ => (slot, StoredRecord::read(&key)),
            }
        };
        let mut places = self.homes(server);
        let is_search = server.term.is_none() && self.deployment() == Deployment::Cluster;
        if is_search {
            places.extend(
                server.slots.ends().filter(|it| !self.homes(server).contains(it)).take(MOST_PLACES),
            );
        }
        // Resharding can change both ends between two heartbeats, and leave the record inside.
        let has_record = |slot: &u16| server.copies.get(slot).is_some_and(|it| it.record.is_some());
        if !self.homes(server).iter().any(has_record) {
            let earlier = server.copies.keys().filter(|it| server.slots.contains(**it));
            places.extend(earlier.filter(|it| has_record(it)));
        }
        places.sort_unstable();
        places.dedup();
        let is_new = server.term.is_none() && facts.info.is_first_run;
        let info = if is_new { Command::new("INFO").arg("all") } else { Command::new("INFO") };
        let asks_statistics = facts.has_unexplained_sync()
            || server.term.is_none() && self.is_named_by_address(address);
        let statistics = asks_statistics.then(|| Command::new("INFO").arg("commandstats"));
        let may_be_promoted = facts.info.is_replica || !facts.info.followed.is_empty();
        let home = self.keyspace.term(self.homes(server).first().copied().unwrap_or(0));
        let asks_about_promotion = server.term.is_none() && may_be_promoted;
        let about_promotion = asks_about_promotion
            .then(|| Receipts::read(&home).into_iter().chain([Command::new("CLIENT").arg("INFO")]));
        let writes_receipt = standing.is_some_and(|it| it.links > 0 && !it.is_unconfirmed)
            && server.schedule.receipt_at + RECEIPT_EVERY < now;
        let slots = (self.deployment() == Deployment::Cluster).then(cluster_view::View::question);
        let asks_about_meeting = is_search && !facts.has_met;
        let asks_imports = is_search || slots.is_some() && self.may_be_failing_over(now);
        let incarnation = self.keyspace.is_behind_proxy.then(|| self.read_own_incarnation());
        let answering = match wanted {
            Some(_) if facts.refuses_wait() => 0,
            // Only a `WAIT` for one more than the last time shows the replicas that `INFO` hides.
            Some(_) if facts.cannot_confirm() => server.answering + 1,
            Some(_) => facts.replication.answering,
            None => 0,
        };
        Ok(Heartbeat {
            calls: places.into_iter().map(call).collect(),
            replicas: (answering > 0 || facts.refuses_wait()).then_some(answering),
            is_census: facts.cannot_confirm(),
            questions: [info]
                .into_iter()
                .chain(statistics)
                .chain(about_promotion.into_iter().flatten())
                .chain(asks_about_meeting.then(cluster_view::meeting_question))
                .chain(incarnation)
                .chain(slots)
                .chain(asks_imports.then(cluster_view::imports_question))
                .chain(writes_receipt.then(|| Receipts::write(&home)))
                .collect(),
            server_ms: facts.clock.at_least(now),
            asks_statistics,
            asks_about_promotion,
            asks_about_meeting,
            writes_receipt,
            asks_imports,
            is_search: is_search && now < server.times.heard + TRUST,
            sent: now,
        })
    }

    /// The slots in which a server keeps its record. A script sees one slot, and any slot of a Cluster
    /// node may move away, so it has a copy in its last and its first. Resharding takes from one end.
    pub(super) fn homes(&self, server: &Server) -> Vec<u16> {
        if self.deployment() != Deployment::Cluster {
            return vec![0];
        }
        let mut homes: Vec<_> =
            server.slots.ends().next_back().into_iter().chain(server.slots.ends().next()).collect();
        homes.dedup();
        homes
    }

    pub(crate) fn handle_heartbeat(
        &mut self,
        now: Instant,
        address: &Address,
        run: &str,
        heartbeat: &Heartbeat,
        replies: Vec<Value>,
    ) -> Result<()> {
        self.is_current(address, run).then_some(()).ok_or_else(|| address_has_moved(address))?;
        let (mut replies, sent) = (replies.into_iter(), heartbeat.sent);
        let mut next = || replies.next().unwrap_or(Value::Nil);
        let read: Vec<_> =
            heartbeat.calls.iter().map(|(slot, _)| (*slot, StoredRecord::decode(next()))).collect();
        let server = self.servers.get_mut(address).ok_or_else(|| no_longer_primary(address))?;
        let facts = server.facts.as_mut().ok_or_else(|| no_longer_primary(address))?;
        server.times.heard = sent;
        let acks = heartbeat.replicas.map_or(0, |_| facts.take_wait(&next()));
        let was_unlimited = facts.info.is_unlimited;
        facts.take_info(next(), heartbeat.asks_statistics.then(&mut next), &self.settings)?;
        if heartbeat.writes_receipt {
            server.schedule.receipt_at = now;
        }
        if heartbeat.asks_about_promotion {
            facts.receipts = Receipts::decode([next(), next(), next()], facts.clock.at_most(now));
            facts.local_address = parse_local_address(&next());
        }
        if heartbeat.asks_about_meeting {
            facts.has_met = cluster_view::read_meeting(&next());
        }
        self.outputs
            .extend((facts.info.is_unlimited != was_unlimited).then_some(Output::EvictionChanged));
        let incarnation = self.keyspace.is_behind_proxy.then(|| Incarnation::decode(next()));
        let has_fallen_short = heartbeat.replicas.is_some_and(|awaited| acks < awaited);
        server.answering = if has_fallen_short || facts.cannot_confirm() {
            acks
        } else {
            facts.replication.answering
        };

        // Where `INFO` is hidden, only this shows that the server is a node of a Cluster.
        let is_redirected = |(_, copy): &(u16, Result<_>)| match copy {
            Err(Error::Unreachable(text)) => cluster_view::Redirect::read(text, address).is_some(),
            _ => false,
        };
        if self.keyspace.deployment == Deployment::Plain && read.iter().any(is_redirected) {
            self.start_on_cluster();
            return Ok(());
        }
        if let Some(incarnation) = incarnation {
            facts.take_incarnation(incarnation?);
        }
        let error = read.iter().find_map(|(_, copy)| copy.as_ref().err()).cloned();
        // A slot that is moving away answers with a redirect, and the other copy stands in.
        let copies = read.into_iter().filter_map(|(slot, copy)| Some((slot, copy.ok()?))).collect();
        let mut void = server.take_copies(copies, sent, now);
        server.was_searched = heartbeat.is_search;
        let replica = server.facts.as_ref().map(|it| &it.info).filter(|it| it.is_replica).cloned();
        if let Some(info) = &replica {
            // It may come back with this record and without its holds, and show no promotion.
            if info.replication.is_none() && !info.run.is_empty() {
                void = server.record().map(|it| it.id).or(void);
            }
            server.copies.clear();
            self.end_term(address);
            // By its term, since the same process may be the primary again in a later one.
            let former = self.former_terms.iter().rfind(|it| it.record.run == info.run);
            self.stepped_down =
                former.map(|it| it.record.id).zip(info.replication.as_ref().map(|it| it.syncs));
        }
        void.into_iter().for_each(|term| self.void_term(term));
        if self.deployment() == Deployment::Cluster {
            let slots = next();
            let nodes = if heartbeat.asks_imports { next() } else { Value::Nil };
            self.take_own_view(now, address, sent, slots, &nodes)?;
        }
        match error.filter(|_| self.servers.get(address).is_some_and(|it| it.copies.is_empty())) {
            _ if replica.is_some() => Err(not_primary(address)),
            Some(error) => Err(error),
            None => {
                self.take_record(now, address, sent, acks);
                self.want_word_to_begin(now, address);
                self.review(now, address);
                Ok(())
            }
        }
    }

    /// Has the other primaries asked about a Cluster node that has no term. An idle client's heartbeats
    /// to them may be so far apart that most are never recent at once.
    fn want_word_to_begin(&mut self, now: Instant, address: &Address) {
        let needs_term = |it: &Server| it.term.is_none() && !it.slots.is_empty();
        if self.deployment() == Deployment::Cluster
            && self.servers.get(address).is_some_and(needs_term)
            && self.word_for(address).majority < now - TRUST
        {
            self.word_wanted_after = self.word_wanted_after.max(now - TRUST / 2);
        }
    }

    /// Ends every heartbeat, also one that got no reply.
    pub(crate) fn handle_heartbeat_end(
        &mut self,
        now: Instant,
        address: &Address,
        started: Instant,
        error: Option<Error>,
    ) {
        let Some(server) = self.servers.get_mut(address) else { return };
        // A Cluster node with no slots has no record to find.
        let is_finished = error.is_none()
            && (server.slots.is_empty()
                || server.times.contact >= started && !server.schedule.has_work);
        server.schedule.unfinished = if is_finished { 0 } else { server.schedule.unfinished + 1 };
        // The first failure is usually a connection that has closed, and the second attempt works.
        match (&error, &server.schedule.error, server.schedule.outage_since) {
            (Some(error), Some(_), None) => {
                server.schedule.outage_since = Some(server.schedule.heartbeat_at);
                self.outputs.push(Output::Event(Event::OutOfReach {
                    server: address.to_string(),
                    error: error.clone(),
                }));
            }
            (None, _, Some(since)) => {
                server.schedule.outage_since = None;
                self.outputs.push(Output::Event(Event::BackInReach {
                    server: address.to_string(),
                    after: now - since,
                }));
            }
            _ => {}
        }
        // A successor is in step only if its term begins within `DOUBT` of the last stamp, and at an
        // idle client's pace much of that would pass before it was found.
        let may_be_failing_over = error.as_ref().is_some_and(Error::is_transient)
            && server.record().is_some_and(|it| it.links > 0)
            && now < server.times.contact + DOUBT;
        (server.schedule.heartbeat_at, server.schedule.error) = (started, error);
        if may_be_failing_over {
            self.handle_use(now);
        }
    }
}
