//! Which servers are in charge, and how far what they say can be trusted. It has no I/O, clock or
//! mutex: inputs are `handle_*`, outputs are `poll_*`, and time is an argument.
//!
//! One rule covers failover, restart and maintenance. A holder trusts an unconfirmed hold for a few
//! seconds only, and a server that takes over or has lost data grants nothing new until earlier
//! holders have claimed their locks back or stopped trusting them. `succession` has the server's half
//! of that, and `trust` the holder's.

mod address_lag;
mod cluster;
pub(crate) mod cluster_view;
mod confirmation;
mod evidence;
mod facts;
mod heartbeat;
mod info;
mod layout;
mod node_restarts;
mod promotion;
pub(crate) mod quorum;
mod replicas;
mod resharding;
mod review;
mod schedule;
pub(crate) mod sentinel;
mod server;
mod sharding;
mod status;
mod succession;
mod timing;
mod trust;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::cluster::Cluster;
use self::cluster_view::Shard;
use self::facts::Facts;
pub(crate) use self::heartbeat::Heartbeat;
pub(crate) use self::info::{Info, parse_time};
use self::node_restarts::Sighting;
use self::sentinel::Sentinels;
use self::server::{FormerTerm, Server};
pub(crate) use self::status::ServerState;
use self::timing::ADDRESS_LAG;
pub(crate) use self::trust::{Conditions, Durability, slot_is_moving};
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::incarnation::Incarnation;
use crate::protocol::keys::{Deployment, Keyspace};
use crate::protocol::slots::Slots;
use crate::protocol::term::{TermId, TermUpdate};
use crate::target::Address;
use crate::telemetry::Event;
use crate::{Error, Result, Settings};

const MOST_FORMER_TERMS: usize = 64;

pub(crate) struct Topology {
    keyspace: Keyspace,
    settings: Settings,
    /// The addresses in the URL, or of a quorum's members.
    seeds: Vec<Address>,
    /// Why each of those that are Sentinels or Cluster nodes last failed to answer.
    seed_errors: BTreeMap<Address, Error>,
    servers: BTreeMap<Address, Server>,
    /// Where each slot's requests go. Empty on a quorum.
    shards: Arc<[Shard]>,
    sentinels: Sentinels,
    cluster: Cluster,
    /// The latest last.
    former_terms: Vec<FormerTerm>,
    /// The latest terms that must not go on, though a copy of their record is still about.
    void_terms: Vec<TermId>,
    /// The slots of Cluster nodes that were dropped without having given them up, and when every hold
    /// in them has run out.
    abandoned: Vec<(Slots, Instant)>,
    /// The latest first.
    sightings: Vec<Sighting>,
    /// The latest term whose server this client has since seen to be a replica, and its count of syncs.
    stepped_down: Option<(TermId, u64)>,
    /// The latest time after which a write waits for the word on any server.
    word_wanted_after: Instant,
    /// Each server, as it was at the last review.
    reviewed: Vec<review::Summary>,
    /// From when to when the client counts as in use.
    busy_since: Instant,
    busy_until: Instant,
    random: fastrand::Rng,
    outputs: Vec<Output>,
}

pub(crate) struct Handshake {
    pub(crate) commands: Vec<Command>,
    asks_incarnation: bool,
}

#[derive(Debug)]
pub(crate) enum Output {
    /// The servers, the shards or the Sentinels are not what they were.
    LayoutChanged,
    /// Every hold has to be written anew, with a TTL or without.
    EvictionChanged,
    Term(TermUpdate),
    Event(Event),
}

/// When the arbiter last named a server, counted from when it was asked. A majority begins a term,
/// and half can continue one, so no term can continue past the beginning of the next.
#[derive(Clone, Copy, Debug, Default)]
struct Word {
    half: Instant,
    majority: Instant,
    epoch: u64,
}

impl Word {
    /// From when each of some `voters` was last asked and named the server.
    fn of(mut times: Vec<Instant>, voters: usize) -> Self {
        times.sort_unstable_by(|a, b| b.cmp(a));
        let by = |count: usize| times.get(count - 1).copied().unwrap_or_default();
        Self { half: by(voters.div_ceil(2)), majority: by(majority_of(voters)), epoch: 0 }
    }
}

pub(crate) fn majority_of(members: usize) -> usize {
    members / 2 + 1
}

impl Topology {
    pub(crate) fn new(
        keyspace: Keyspace,
        settings: Settings,
        seeds: Vec<Address>,
        seed: u64,
    ) -> Self {
        let mut topology = Self {
            keyspace,
            settings,
            seeds,
            seed_errors: BTreeMap::new(),
            servers: BTreeMap::new(),
            shards: Arc::default(),
            sentinels: Sentinels::default(),
            cluster: Cluster::default(),
            former_terms: Vec::new(),
            void_terms: Vec::new(),
            abandoned: Vec::new(),
            sightings: Vec::new(),
            stepped_down: None,
            word_wanted_after: Instant::ZERO,
            reviewed: Vec::new(),
            busy_since: Instant::ZERO,
            busy_until: Instant::ZERO,
            random: fastrand::Rng::with_seed(seed),
            outputs: vec![Output::LayoutChanged],
        };
        let seeds = topology.seeds.clone();
        match topology.deployment() {
            Deployment::Plain => topology.set_primary(&seeds[0]),
            Deployment::Quorum => topology.set_layout(&[], seeds.into_iter().collect()),
            Deployment::Sentinel | Deployment::Cluster => {}
        }
        topology
    }

    pub(crate) fn keyspace(&self) -> &Keyspace {
        &self.keyspace
    }

    fn deployment(&self) -> Deployment {
        self.keyspace.deployment
    }

    /// What every new connection to a data server starts with.
    pub(crate) fn handshake(&self) -> Handshake {
        let asks_incarnation = self.keyspace.is_behind_proxy;
        let about_shards = match asks_incarnation {
            true => Some(self.read_own_incarnation()),
            false => {
                (self.deployment() == Deployment::Plain).then(|| self.keyspace.sharding_probe())
            }
        };
        let usual =
            [Command::new("INFO"), Command::new("TIME"), Command::new("WAIT").number(0).number(1)];
        Handshake { commands: usual.into_iter().chain(about_shards).collect(), asks_incarnation }
    }

    /// A new connection has answered a handshake. Returns the process that it leads to, or `None` if that
    /// takes another, since the server has turned out to shard.
    pub(crate) fn handle_handshake(
        &mut self,
        now: Instant,
        address: &Address,
        asked_at: Instant,
        handshake: &Handshake,
        replies: Vec<Value>,
    ) -> Result<Option<String>> {
        let (usual, probe) =
            replies.split_first_chunk().ok_or_else(|| Error::unexpected_reply("INFO"))?;
        let mut facts = Facts::read(usual.clone(), asked_at, now, &self.settings)?;
        let is_plain = self.deployment() == Deployment::Plain;
        if is_plain && facts.info.is_cluster {
            self.start_on_cluster();
        } else if is_plain && matches!(probe, [Value::Error(it)] if it.contains("CROSSSLOT")) {
            self.handle_sharding(address);
        }
        match probe {
            _ if !self.keyspace.is_behind_proxy => {}
            [reply] if handshake.asks_incarnation => {
                facts.take_incarnation(Incarnation::decode(reply.clone())?)
            }
            _ => return Ok(None),
        }
        if facts.info.is_sentinel {
            return Err(Error::bad_input(format!(
                "{address} is a Sentinel: use redis-sentinel://HOST:PORT?sentinelServiceName=NAME"
            )));
        }
        let run = facts.info.run.clone();
        let server = self.servers.get_mut(address).ok_or_else(|| no_longer_primary(address))?;
        let is_outdated = server.facts.as_ref().is_some_and(|known| known.connected_at > asked_at);
        match &mut server.facts {
            Some(known) if known.info.run == run => known.refresh(facts),
            _ if is_outdated => return Err(address_has_moved(address)),
            _ => {
                if server.facts.is_some() {
                    server.slots_before_restart = server.presumed_slots().clone();
                }
                (server.facts, server.schedule.is_suspect) = (Some(facts), true);
                server.copies.clear();
                self.end_term(address);
            }
        }
        self.review(now, address);
        Ok(Some(run))
    }

    /// The server's term no longer stands, or the client no longer knows that it does.
    fn end_term(&mut self, address: &Address) {
        let Some(server) = self.servers.get_mut(address) else { return };
        let heard = server.times.heard;
        (server.times, server.successor) = Default::default();
        server.incarnations.clear();
        if let Some(term) = server.term.take() {
            self.former_terms.retain(|former| former.record.id != term.record.id);
            let (mut record, address) = (term.record.clone(), address.clone());
            // Holders also renew in slots that a Cluster node has gained and its record does not list yet.
            record.slots = record.slots.union(&server.slots);
            self.former_terms.push(FormerTerm { record, address, heard });
            self.former_terms.drain(..self.former_terms.len().saturating_sub(MOST_FORMER_TERMS));
            server.former = Some(term.record.id);
        }
    }

    fn void_term(&mut self, term: TermId) {
        if !self.void_terms.contains(&term) {
            self.void_terms.insert(0, term);
            self.void_terms.truncate(MOST_FORMER_TERMS);
        }
    }

    fn word_for(&self, address: &Address) -> Word {
        match self.deployment() {
            Deployment::Sentinel => self.sentinels.word_for(address),
            Deployment::Cluster => self.cluster.word_for(address, |peer| {
                self.servers.get(peer).map_or(Instant::ZERO, |it| it.times.contact)
            }),
            Deployment::Plain | Deployment::Quorum => {
                let facts = self.servers.get(address).and_then(|server| server.facts.as_ref());
                Word::of(facts.iter().map(|facts| facts.connected_at).collect(), 1)
            }
        }
    }

    /// Whether the only arbiter is where a new connection leads.
    fn is_named_by_address(&self, address: &Address) -> bool {
        match self.deployment() {
            Deployment::Sentinel => false,
            Deployment::Cluster => self.cluster.peers_of(address).next().is_none(),
            Deployment::Plain | Deployment::Quorum => true,
        }
    }

    fn lag(&self, address: &Address) -> Duration {
        if self.is_named_by_address(address) { ADDRESS_LAG } else { Duration::ZERO }
    }

    pub(crate) fn poll_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub(crate) fn run_of(&self, address: &Address) -> Option<String> {
        self.servers.get(address)?.run().map(Into::into)
    }

    /// Whether the latest new connection led to this process. If not, one that is still open leads
    /// to a server that has been deposed or has died.
    pub(crate) fn is_current(&self, address: &Address, run: &str) -> bool {
        self.servers.get(address).is_some_and(|server| server.run() == Some(run))
    }
}

pub(crate) fn no_longer_primary(address: &Address) -> Error {
    Error::unreachable(Reason::NotReady, format!("{address} is no longer a primary"))
}

pub(crate) fn address_has_moved(address: &Address) -> Error {
    Error::unreachable(Reason::NotReady, format!("{address}: another server has its address now"))
}
