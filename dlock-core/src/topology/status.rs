//! What the topology tells people: whether a deployment can be used, and what state a server is in.

use std::time::Duration;

use super::facts::Facts;
use super::succession::is_in_use;
use super::{Info, Topology, majority_of};
use crate::clock::Instant;
use crate::error::{Cause, Reason};
use crate::protocol::keys::Deployment;
use crate::protocol::term::StoredRecord;
use crate::protocol::term::TermId;
use crate::target::Address;
use crate::{Error, Result};

/// After this many heartbeats in a row that left something to do, more are not worth waiting for.
const MOST_UNFINISHED: u32 = 6;

pub(crate) struct ServerState {
    pub(crate) info: Option<Info>,
    /// Its id and its age, and for how much longer it is in doubt.
    pub(crate) term: Option<(TermId, Duration, Duration)>,
    pub(crate) confirming_replicas: u64,
    pub(crate) cannot_confirm: bool,
    pub(crate) grants: Result<()>,
    /// How long the Sentinels leave a dead primary in place.
    pub(crate) failure_timeout: Option<Duration>,
}

impl Topology {
    pub(crate) fn handle_arbiter_failure(&mut self, address: Address, error: Error) {
        self.sentinels.note_silence(&address);
        if self.seeds.contains(&address) {
            self.seed_errors.insert(address, error);
        }
    }

    /// Whether the client has learnt as much of a server as it can for now.
    pub(crate) fn is_settled(&self, now: Instant, address: &Address) -> bool {
        self.servers.get(address).is_none_or(|server| {
            let has_its_slots = server.record().is_some_and(|it| it.slots == server.slots);
            let is_stuck =
                server.schedule.error.is_some() || server.schedule.unfinished > MOST_UNFINISHED;
            is_stuck && server.schedule.heartbeat_at >= self.busy_since
                || has_its_slots && self.conditions(now, address).is_fresh
        })
    }

    /// Whether a new client can use the deployment. `None` if that is not known yet, unless `is_final`.
    pub(crate) fn verdict(&self, now: Instant, is_final: bool) -> Option<Result<()>> {
        let silence = || {
            Error::unreachable(Reason::NoAnswer, format!("{}: no answer in time", self.seeds[0]))
        };
        if self.servers.is_empty() {
            let error = self.seed_errors.values().min_by_key(|error| error.is_transient()).cloned();
            let have_all_failed = self.seeds.iter().all(|seed| self.seed_errors.contains_key(seed));
            return (is_final || have_all_failed).then(|| Err(error.unwrap_or_else(silence)));
        }
        let (mut usable, mut unsettled, mut errors) = (0, 0, Vec::new());
        let is_extra = |it: &super::Server| it.slots.is_empty() && it.kept_until != Instant::ZERO;
        for (address, server) in self.servers.iter().filter(|(_, it)| !is_extra(it)) {
            let objection = server.facts.as_ref().map(|facts| self.objection(address, facts));
            match objection {
                Some(Some(error)) if !error.is_transient() => return Some(Err(error)),
                _ if !is_final && !self.is_settled(now, address) => unsettled += 1,
                Some(None) => usable += 1,
                _ => errors.push(
                    objection.flatten().or(server.schedule.error.clone()).unwrap_or_else(silence),
                ),
            }
        }
        let is_quorum = self.deployment() == Deployment::Quorum;
        // One shard that is down leaves the others of use.
        let needed = if is_quorum { majority_of(self.servers.len()) } else { 1 };
        match errors.into_iter().min_by_key(Error::is_transient) {
            Some(error) if !error.is_transient() => Some(Err(error)),
            _ if usable >= needed => Some(Ok(())),
            _ if unsettled > 0 => None,
            error => Some(Err(error
                .unwrap_or_else(silence)
                .map_cause(|it| if is_quorum { format!("no majority: {it}") } else { it }))),
        }
    }

    /// Why a server may grant nothing, whatever its term.
    pub(super) fn objection(&self, address: &Address, facts: &Facts) -> Option<Error> {
        (self.misfit(address, &facts.info))
            .or_else(|| facts.objection(address, &self.settings))
            .or_else(|| self.sees_less_than_others(address, facts))
    }

    /// A client that is not shown the `run_id` cannot share a term with clients that are.
    fn sees_less_than_others(&self, address: &Address, facts: &Facts) -> Option<Error> {
        let is_theirs = |copy: &StoredRecord| {
            (copy.record.as_ref())
                .is_some_and(|it| !it.run.is_empty() && is_in_use(copy, copy.read_at_ms))
        };
        let server = self.servers.get(address).filter(|_| facts.info.run.is_empty())?;
        server.copies.values().any(is_theirs).then(|| {
            Error::UnsafeServer(Cause::new(Reason::Hidden, format!(
                "{address} shows INFO to other dlock clients but not to this one, so they could not \
                 agree on a failover. Allow INFO for this user"
            )))
        })
    }

    /// Why a server cannot be a member of this quorum.
    fn misfit(&self, address: &Address, info: &Info) -> Option<Error> {
        let is_twin = |(other, server): (&Address, &super::Server)| {
            other != address && server.run() == Some(&info.run)
        };
        match info {
            _ if self.deployment() != Deployment::Quorum => None,
            Info { is_cluster: true, .. } => Some(Error::bad_input(format!(
                "{address} is a Cluster node, so it cannot be in a quorum"
            ))),
            _ if info.run.is_empty() => Some(Error::UnsafeServer(Cause::new(
                Reason::Hidden,
                format!("{address} refuses INFO, which a quorum needs to notice a restart"),
            ))),
            _ => self
                .servers
                .iter()
                .any(is_twin)
                .then(|| Error::bad_input("two of the quorum's URLs lead to the same server")),
        }
    }

    pub(crate) fn why_unserved(&self, slot: u16) -> Error {
        let error = self
            .seed_errors
            .values()
            .min_by_key(|error| error.is_transient())
            .filter(|_| self.shards.is_empty());
        error.cloned().unwrap_or_else(|| {
            Error::unreachable(Reason::NotReady, format!("no server is known to have slot {slot}"))
        })
    }

    pub(crate) fn server_state(&self, now: Instant, address: &Address) -> ServerState {
        let server = self.servers.get(address);
        let facts = server.and_then(|server| server.facts.as_ref());
        let term = server.and_then(|it| it.record()).zip(facts).map(|(record, facts)| {
            let age =
                Duration::from_millis(facts.clock.at_least(now).saturating_sub(record.began_ms));
            (record.id, age, facts.clock.reaches(record.doubt_until_ms) - now)
        });
        let bar = self.conditions(now, address).bar_to_grant(None);
        ServerState {
            info: facts.map(|facts| facts.info.clone()),
            term,
            confirming_replicas: server.map_or(0, |server| server.answering),
            cannot_confirm: facts.is_some_and(Facts::cannot_confirm),
            grants: bar.and_then(|bar| bar.into_error(now)).map_or(Ok(()), Err),
            failure_timeout: self.sentinels.failure_timeout(),
        }
    }
}
