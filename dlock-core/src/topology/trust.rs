//! The holder's half of a term: what may be sent to a server now, and how far its answers count.

use std::sync::Arc;
use std::time::Duration;

use super::facts::ACCEPT_EVICTION;
use super::server::{Server, Term, Times};
use super::timing::{TRUST, VOUCH, valid_until};
use super::{Topology, no_longer_primary};
use crate::clock::Instant;
use crate::error::{Cause, Reason};
use crate::protocol::keys::Deployment;
use crate::protocol::slots::Slots;
use crate::protocol::term::{Pause, PauseCause, TermId, TermUpdate, Trust};
use crate::protocol::{Action, Failure, Op, Outcome, Release};
use crate::target::Address;
use crate::{Error, Result};

/// A grant that would be valid for less than this is not worth having.
const LEAST_VALIDITY: Duration = Duration::from_millis(500);

/// What holds for one server at one moment.
pub(crate) struct Conditions {
    /// The least that its clock reads.
    pub(crate) server_ms: u64,
    pub(crate) has_sharded_channels: bool,
    /// Whether it could evict keys with a TTL, so that ours must have none.
    pub(crate) has_no_ttl: bool,
    /// Whether it does, and the user has not accepted that for a lock that has to have one.
    refuses_ttls: bool,
    /// Its term and the trust in that, or why there is none.
    pub(crate) term: Result<(Arc<Term>, Trust)>,
    /// The slots that it has gained and may not grant in yet, and their pause if they have one.
    gained_slots: Option<(Slots, Option<Pause>)>,
    /// Whether it is a Cluster node with no slots yet, which can have keys all the same.
    has_no_slots: bool,
    /// Why it may not grant, apart from a pause.
    objection: Option<Error>,
    pub(super) is_fresh: bool,
    /// Until when its heartbeats so far let it grant.
    fresh_until: Instant,
    pub(crate) durability: Durability,
}

/// What a write that must outlive its writer waits for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Durability {
    /// The user's number, which every grant and renewal waits for too.
    required: u64,
    answering: u64,
    can_fail_over: bool,
}

impl Topology {
    pub(crate) fn conditions(&self, now: Instant, address: &Address) -> Conditions {
        let server = self.servers.get(address);
        let facts = server.and_then(|server| server.facts.as_ref());
        let standing = server.filter(|it| !it.is_outdated && it.successor.is_none());
        let term = standing.and_then(|it| Some((it.term.clone()?, self.trust(now, it)?)));
        let fresh_until =
            standing.map_or(Instant::ZERO, |it| self.grants_until(it) - LEAST_VALIDITY);
        let is_fresh = now < fresh_until;
        let why_not = || {
            server
                .map_or_else(|| no_longer_primary(address), |it| self.why_not_trusted(address, it))
        };
        let objection = facts.and_then(|facts| self.objection(address, facts));
        let answering = server.map_or(0, |server| server.answering);
        Conditions {
            server_ms: facts.map_or(0, |facts| facts.clock.at_least(now)),
            has_sharded_channels: facts
                .is_some_and(|it| it.info.is_cluster && it.info.major_version >= 7),
            has_no_ttl: facts.is_some_and(|it| !it.info.is_unlimited),
            refuses_ttls: facts.is_some_and(|it| it.info.evicts_only_volatile())
                && !self.settings.accept_eviction,
            durability: Durability {
                required: self.settings.replicas.map_or(0, u64::from),
                answering,
                can_fail_over: term.as_ref().is_some_and(|(_, trust)| trust.can_fail_over),
            },
            gained_slots: standing.and_then(|server| gained_slots(now, server)),
            has_no_slots: server.is_some_and(|it| it.slots.is_empty()),
            objection: objection.or_else(|| (!is_fresh).then(why_not)),
            term: term.ok_or_else(why_not),
            is_fresh,
            fresh_until,
        }
    }

    /// Whether nothing else could have taken over, whatever its replicas have confirmed.
    fn is_lone(&self, server: &Server) -> bool {
        matches!(self.deployment(), Deployment::Plain | Deployment::Quorum)
            && server.record().is_some_and(|it| it.is_lone())
    }

    /// A successor that was in step opens `TRUST` after it began, which is after the last heartbeat
    /// that it confirmed, and after the last word for this server. Any other opens after the horizon,
    /// and counts on no grant here later than `VOUCH` after that word.
    fn grants_until(&self, server: &Server) -> Instant {
        let Times { word, contact, confirmed, .. } = server.times;
        valid_until(confirmed.max(word.min(contact)), TRUST).min(valid_until(word, VOUCH))
    }

    fn trust(&self, now: Instant, server: &Server) -> Option<Trust> {
        let ((record, clock), times) = (server.record_and_clock()?, server.times);
        let pause = Pause { cause: record.cause, until: clock.reaches(record.opens_ms) };
        Some(Trust {
            term: record.id,
            until: match self.is_lone(server) {
                true => valid_until(times.contact, self.settings.horizon),
                false => self.grants_until(server),
            },
            old_grants_until: clock.reaches(record.old_grants_until_ms),
            pause: (now < pause.until).then_some(pause),
            // After a backup, even a lone server restarts from its snapshot looking promoted.
            may_seem_deposed: !self.is_lone(server) || server.facts.as_ref()?.has_served_a_sync(),
            can_fail_over: self.deployment() != Deployment::Quorum
                && (record.links > 0 && !record.is_unconfirmed || times.confirmed < times.contact),
        })
    }

    pub(super) fn term_update(&self, now: Instant, address: &Address) -> Option<TermUpdate> {
        let server =
            self.servers.get(address).filter(|it| !it.is_outdated && it.successor.is_none())?;
        let (trust, times) = (self.trust(now, server)?, server.times);
        Some(TermUpdate {
            slots: server.record()?.slots.clone(),
            trust,
            can_grant: now + LEAST_VALIDITY < self.grants_until(server),
            confirmed_before: times.confirmed,
            horizon: valid_until(times.confirmed_word, self.settings.horizon),
            // In doubt, a release is kept until a failover would have shown.
            settled_before: times.confirmed.max(times.word - TRUST - self.lag(address)),
        })
    }

    fn why_not_trusted(&self, address: &Address, server: &Server) -> Error {
        let cause = match (&server.successor, &server.schedule.error) {
            (Some(successor), _) => format!(
                "{address} has been replaced: its replica {successor} was promoted and is in use"
            ),
            (None, Some(error)) => return error.clone(),
            (None, None) => match self.deployment() {
                Deployment::Sentinel => format!(
                    "waiting for {} to name {address} as the primary",
                    self.sentinels.describe_majority()
                ),
                Deployment::Cluster => {
                    format!("waiting for the Cluster's other primaries to name {address} as one")
                }
                Deployment::Plain | Deployment::Quorum => {
                    format!("waiting for a new connection to show that {address} is the primary")
                }
            },
        };
        Error::unreachable(Reason::NotReady, cause)
    }

    /// Whether a heartbeat has found the server in `term`, and the arbiter has named it, since
    /// `since`. If not, both are asked for. `None` if the term has ended.
    pub(crate) fn poll_word(
        &mut self,
        address: &Address,
        term: TermId,
        since: Instant,
    ) -> Option<bool> {
        let server = self
            .servers
            .get_mut(address)
            .filter(|it| it.record().is_some_and(|it| it.id == term))?;
        server.schedule.word_wanted_after = server.schedule.word_wanted_after.max(since);
        self.word_wanted_after = self.word_wanted_after.max(since);
        Some(server.successor.is_none() && server.times.word >= since)
    }

    /// The trust in a grant that the process `run` has pushed in this slot, if that counts with no more ado.
    pub(crate) fn trust_in_push(
        &self,
        now: Instant,
        address: &Address,
        run: &str,
        slot: u16,
    ) -> Option<Trust> {
        let conditions = self.conditions(now, address);
        // A message does not show the incarnation of its slot.
        let is_final = self.is_current(address, run)
            && conditions.durability.required == 0
            && !self.keyspace.is_behind_proxy;
        conditions.trust().filter(|_| is_final && conditions.bar_to_grant(Some(slot)).is_none())
    }
}

fn gained_slots(now: Instant, server: &Server) -> Option<(Slots, Option<Pause>)> {
    let (record, clock) = server.record_and_clock().filter(|(it, _)| it.slots != server.slots)?;
    let until = clock.reaches(record.new_slots_open_ms());
    let pause = (now < until).then_some(Pause { cause: PauseCause::DataLoss, until });
    Some((server.slots.without(&record.slots), pause))
}

pub(crate) fn slot_is_moving(slot: u16) -> Outcome {
    let cause = format!("slot {slot} is moving between two nodes");
    Outcome::Deferred(Error::unreachable(Reason::NotReady, cause))
}

fn evicts_foreign_locks() -> Error {
    Error::UnsafeServer(Cause::new(
        Reason::Eviction,
        format!(
            "it may evict keys with a TTL, and a lock in another library's format must have one. \
         Set its maxmemory-policy to noeviction. {ACCEPT_EVICTION}"
        ),
    ))
}

impl Conditions {
    pub(crate) fn trust(&self) -> Option<Trust> {
        self.term.as_ref().ok().map(|(_, trust)| *trust)
    }

    /// Whether a release in this slot may hand its lock to the next waiter.
    pub(crate) fn is_open(&self, slot: u16) -> bool {
        (self.term.as_ref())
            .is_ok_and(|(term, trust)| trust.pause.is_none() && term.record.slots.contains(slot))
    }

    /// What to answer in place of a grant in this slot, unless one may be made.
    pub(crate) fn bar_to_grant(&self, slot: Option<u16>) -> Option<Outcome> {
        match (&self.term, &self.objection) {
            (_, Some(error)) | (Err(error), _) => Some(Outcome::Deferred(error.clone())),
            (Ok((_, Trust { pause: Some(pause), .. })), _) => Some(Outcome::Paused(*pause)),
            (Ok((term, _)), _) => {
                slot.filter(|it| !term.record.slots.contains(*it)).map(slot_is_moving)
            }
        }
    }

    /// Then [`Topology::trust_in_new_slot`] says what it counts for.
    pub(crate) fn is_renewal_in_new_slot(&self, op: &Op) -> bool {
        let lacks_slot = |(term, _): &(Arc<Term>, _)| !term.record.slots.contains(op.lock.slot);
        matches!(op.action, Action::Keep { token: 1.., .. })
            && (self.has_no_slots || self.term.as_ref().is_ok_and(lacks_slot))
    }

    /// What to answer without sending the operation, unless it may be sent. `is_sent_on` if another
    /// node has redirected it.
    pub(crate) fn bar_to_sending(&self, op: &Op, is_sent_on: bool) -> Option<Outcome> {
        match (&op.action, &self.term) {
            (Action::Leave(_) | Action::Peek(_) | Action::Evict(_), _) => None,
            (Action::TakeForeign { .. }, _) if self.refuses_ttls => {
                Some(Outcome::Deferred(evicts_foreign_locks()))
            }
            // A node that has lost the slot has to be asked, to say where it went.
            (action, _) if action.admits() => self.bar_to_grant(None).or_else(|| {
                let slot = op.lock.slot;
                match self.gained_slots.as_ref().filter(|(it, _)| it.contains(slot)) {
                    Some((_, Some(pause))) => Some(Outcome::Paused(*pause)),
                    None if !is_sent_on => None,
                    _ => self.bar_to_grant(Some(slot)),
                }
            }),
            _ if self.is_renewal_in_new_slot(op) => None,
            (_, Err(error)) => Some(Outcome::Deferred(error.clone())),
            (_, Ok(_)) => None,
        }
    }

    /// What an outcome counts for, given the conditions after its reply.
    pub(crate) fn vet(&self, op: &Op, outcome: Outcome, sent: Instant, now: Instant) -> Outcome {
        let is_grant = matches!(outcome, Outcome::Granted(_)) && op.action.may_grant();
        // A quorum trusts each vote for the horizon, so a member that may have been deposed has none.
        // Even a lone one may have gained a replica since its last heartbeat, and been replaced by that.
        // The horizon counts from the sending, so a slow reply does no harm.
        let is_stale_vote = matches!(outcome, Outcome::Granted(_))
            && op.lock.is_on_quorum()
            && self.fresh_until <= sent;
        // Waiters must not go on waiting on a server that will never grant.
        let is_hopeless =
            op.action.may_grant() && self.objection.as_ref().is_some_and(|it| !it.is_transient());
        let error = match (&op.action, &self.term) {
            _ if matches!(outcome, Outcome::Failed(_)) => None,
            (Action::Leave(_) | Action::Peek(_) | Action::Evict(_), _) => None,
            (_, Err(error)) => Some(error.clone()),
            _ if is_grant || is_stale_vote || is_hopeless => {
                self.bar_to_grant(Some(op.lock.slot)).and_then(|bar| bar.into_error(now))
            }
            _ => None,
        };
        match error {
            // It may count after the next heartbeat. A failure would leave the vote to a silent member.
            Some(error) if is_stale_vote && !op.action.admits() => Outcome::Deferred(error),
            Some(error) => Outcome::Failed(Failure::unknown(error)),
            None => outcome,
        }
    }

    /// The same, for replies that cannot be shown to come from the term.
    pub(crate) fn without_term(self, error: Error) -> Self {
        Self { term: Err(error), ..self }
    }
}

impl Durability {
    /// Whether a write's reply, or an operation's, has to wait for replicas.
    pub(crate) fn applies_to(self, op: Option<&Op>) -> bool {
        let Some(op) = op else { return self.replicas_to_await() > 0 || self.can_fail_over };
        match op.action {
            Action::Peek(_) | Action::Leave(Release::First | Release::Repeat) => false,
            // Tickets and `once` records outlive their writers, and other libraries know no terms.
            Action::Detach(_)
            | Action::Record(_)
            | Action::SetLimit(_)
            | Action::Revoke(_)
            | Action::Resume { .. }
            | Action::Evict(_)
            | Action::Leave(Release::Forced) => self.applies_to(None),
            _ if op.lock.kind.is_foreign() => self.applies_to(None),
            _ => self.required > 0,
        }
    }

    pub(crate) fn replicas_to_await(self) -> u64 {
        self.required.max(self.answering)
    }

    /// `Ok(false)` if the write counts only once the arbiter has named the server after it.
    pub(crate) fn is_met_by(self, confirmed: u64, address: &Address) -> Result<bool> {
        let Self { required, can_fail_over, .. } = self;
        if confirmed < required {
            return Err(Error::Unconfirmed(Cause::new(
                Reason::Replicas,
                format!(
                    "{confirmed} of the {required} replicas that .replicas(n) asks of {address} answered in time"
                ),
            )));
        }
        Ok(confirmed > 0 || !can_fail_over)
    }
}
