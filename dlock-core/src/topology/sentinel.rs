//! What the Sentinels say, and what that adds up to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Word, majority_of};
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::target::Address;
use crate::{Error, Result};

/// A Sentinel that has been silent for this long is taken to be gone, once another no longer lists it.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(30);

/// What one Sentinel says.
pub(crate) struct View {
    /// Its run id, since two addresses may lead to one Sentinel.
    id: String,
    asked_at: Instant,
    epoch: u64,
    primary: Address,
    /// For how long it has named that one at least.
    named_for: Duration,
    /// `None` if it knows of any that it does not list.
    replicas: Option<Vec<String>>,
    /// By their ids. It remembers dead ones too.
    peers: BTreeMap<String, Address>,
    /// How many Sentinels there are at least.
    members: usize,
    down_after: Duration,
}

#[derive(Default)]
pub(super) struct Sentinels {
    views: BTreeMap<Address, View>,
    /// Those among them that have failed to answer since.
    silent: BTreeSet<Address>,
}

impl View {
    pub(crate) fn identify() -> Command {
        Command::new("SENTINEL").arg("MYID")
    }

    /// The address comes first: if a failover falls between these, the new primary is not named with
    /// the old epoch.
    pub(crate) fn questions(service: &str) -> [Command; 4] {
        ["GET-MASTER-ADDR-BY-NAME", "MASTER", "REPLICAS", "SENTINELS"]
            .map(|it| Command::new("SENTINEL").arg(it).arg(service))
    }

    pub(crate) fn read(id: String, asked_at: Instant, replies: [Value; 4]) -> Result<Self> {
        let [primary, state, replicas, peers] = replies.map(Value::into_result);
        let (primary, state, replicas, peers) = (primary?, state?, replicas?, peers?);
        let address = |it: &Value| {
            Some(Address::Tcp(it.field("ip")?.into(), it.field("port")?.parse().ok()?))
        };
        let number = |name| state.field(name)?.parse::<u64>().ok();
        let read = || {
            let ([host, port], replicas, peers) =
                (primary.as_array()?.first_chunk()?, replicas.as_array()?, peers.as_array()?);
            let listed: Vec<_> =
                replicas.iter().filter_map(address).map(|it| it.to_string()).collect();
            let primary = Address::Tcp(host.as_str()?.into(), port.as_int()?.try_into().ok()?);
            // During a failover it names the new primary, and still describes the old.
            let is_described = address(&state).as_ref() == Some(&primary)
                && state.field("role-reported") == Some("master");
            let named_for = number("role-reported-time").filter(|_| is_described).unwrap_or(0);
            Some(Self {
                id,
                asked_at,
                epoch: number("config-epoch")?,
                primary,
                named_for: Duration::from_millis(named_for),
                replicas: (listed.len() as u64 >= number("num-slaves")?).then_some(listed),
                peers: peers
                    .iter()
                    .filter_map(|it| Some((it.field("runid")?.into(), address(it)?)))
                    .collect(),
                // One that has just started knows no peers yet, and must not be a majority alone.
                members: (peers.len() + 1).max(if number("quorum")? > 1 { 3 } else { 1 }),
                down_after: Duration::from_millis(number("down-after-milliseconds")?),
            })
        };
        read().ok_or_else(|| Error::unexpected_reply("SENTINEL"))
    }

    fn ids(&self) -> impl Iterator<Item = &String> {
        self.peers.keys().chain([&self.id])
    }
}

impl Sentinels {
    /// Whether this is a view of another deployment, which may well have the same service name.
    pub(super) fn is_stranger(&self, view: &View) -> bool {
        let is_related = |known: &View| {
            known.primary == view.primary || known.ids().any(|id| view.ids().any(|it| it == id))
        };
        !self.views.is_empty() && !self.views.values().any(is_related)
    }

    pub(super) fn note_silence(&mut self, address: &Address) {
        self.silent.extend(self.views.contains_key(address).then(|| address.clone()));
    }

    pub(super) fn are_all_silent(&self) -> bool {
        self.views.keys().all(|it| self.silent.contains(it))
    }

    pub(super) fn add(&mut self, address: Address, view: View) {
        if self.is_stranger(&view) {
            self.views.clear();
        }
        self.silent.retain(|it| *it != address && self.views.contains_key(it));
        let oldest = view.asked_at - FORGET_AFTER;
        let is_there =
            |other: &View| other.asked_at >= oldest || view.peers.contains_key(&other.id);
        self.views.retain(|_, other| other.id != view.id && is_there(other));
        self.views.insert(address, view);
    }

    fn members(&self) -> usize {
        self.views.values().map(|view| view.members).max().unwrap_or(1)
    }

    /// All but those that a majority has outlasted by [`FORGET_AFTER`]. The others may still list such
    /// a Sentinel after their epochs have started over, and would then never match its epoch.
    fn current_views(&self) -> impl Iterator<Item = &View> {
        let times = self.views.values().map(|view| view.asked_at).collect();
        let oldest = Word::of(times, self.members()).majority - FORGET_AFTER;
        self.views.values().filter(move |view| view.asked_at >= oldest)
    }

    /// Those in the URL, and those that any of them knows.
    pub(super) fn addresses(&self, seeds: &[Address]) -> BTreeSet<Address> {
        let is_seed = |id: &str| {
            seeds.iter().any(|seed| self.views.get(seed).is_some_and(|view| view.id == id))
        };
        let peers = self.views.values().flat_map(|view| &view.peers).filter(|(id, _)| !is_seed(id));
        let known = peers.map(|(_, address)| address).chain(self.views.keys());
        known.chain(seeds).cloned().collect()
    }

    /// The server that most Sentinels have just named, or else the one with the highest epoch.
    pub(super) fn primary(&self, fresh_from: Instant) -> Option<&Address> {
        let is_named_by_most = |view: &View| self.word_for(&view.primary).majority >= fresh_from;
        let best = self
            .current_views()
            .max_by_key(|view| (is_named_by_most(view), view.epoch, view.asked_at));
        best.map(|view| &view.primary)
    }

    pub(super) fn word_for(&self, server: &Address) -> Word {
        let naming = || self.views.values().filter(|view| view.primary == *server);
        let current = self.current_views().filter(|view| view.primary == *server);
        let epoch = current.map(|view| view.epoch).max().unwrap_or(0);
        let since = |least_epoch: u64| {
            let naming = naming().filter(|view| view.epoch >= least_epoch);
            Word::of(naming.map(|view| view.asked_at).collect(), self.members())
        };
        // One that has missed a failover there and back names this server too, but may yet learn of
        // the primary in between, and let that one's term continue.
        Word { epoch, half: since(0).half, majority: since(epoch).majority }
    }

    /// For how long a majority, heard since `fresh_from`, has named this server without a break.
    pub(super) fn have_named_for(&self, server: &Address, fresh_from: Instant) -> Duration {
        let naming =
            self.views.values().filter(|it| it.primary == *server && it.asked_at >= fresh_from);
        let mut lengths: Vec<_> = naming.map(|view| view.named_for).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.get(majority_of(self.members()) - 1).copied().unwrap_or_default()
    }

    /// Whether every Sentinel has said, since `since`, that it could promote none but `replicas`.
    pub(super) fn list_only(&self, server: &Address, replicas: &[String], since: Instant) -> bool {
        let agrees = |view: &View| {
            let listed = view
                .replicas
                .as_ref()
                .filter(|_| view.primary == *server && view.asked_at >= since);
            listed.is_some_and(|listed| listed.iter().all(|it| replicas.contains(it)))
        };
        self.views.len() >= self.members() && self.views.values().all(agrees)
    }

    /// Whether any Sentinel that names this server knows of a replica that is not among `replicas`.
    pub(super) fn list_others(&self, server: &Address, replicas: &[String]) -> bool {
        let mut naming = self.views.values().filter(|view| view.primary == *server);
        naming.any(|view| {
            view.replicas.as_ref().is_none_or(|all| all.iter().any(|it| !replicas.contains(it)))
        })
    }

    pub(super) fn failure_timeout(&self) -> Option<Duration> {
        self.views.values().map(|view| view.down_after).max()
    }

    pub(super) fn describe_majority(&self) -> String {
        format!("{} of the {} known Sentinels", majority_of(self.members()), self.members())
    }
}
