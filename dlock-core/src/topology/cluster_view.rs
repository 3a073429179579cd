//! What one node of a Cluster says of the slots, and of where the other nodes are.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::error::Reason;
use crate::protocol::slots::Slots;
use crate::target::Address;
use crate::{Error, Result};

/// Some slots, and their primary.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shard {
    pub(crate) first_slot: u16,
    pub(crate) last_slot: u16,
    pub(crate) primary: Address,
}

/// A node's address, and its id, which is empty if a proxy has left it out.
type Listing = (Address, String);

/// One entry of a reply to `CLUSTER SLOTS`.
struct Range {
    first_slot: u16,
    last_slot: u16,
    primary: Listing,
    replicas: Vec<Listing>,
}

pub(crate) struct View {
    pub(super) asked_at: Instant,
    /// In slot order.
    pub(super) shards: Vec<Shard>,
    pub(super) digest: u64,
    pub(super) primaries: BTreeSet<Address>,
    /// The same by id, since one node may list by host name those that another lists by IP.
    pub(super) primary_ids: BTreeSet<String>,
    /// The replicas too.
    pub(super) nodes: BTreeSet<Listing>,
}

impl View {
    pub(crate) fn question() -> Command {
        Command::new("CLUSTER").arg("SLOTS")
    }

    /// `own_id` is that of the node that others list at `asked`, and `locate` says where they list an id.
    pub(super) fn read(
        reply: Value,
        asked: &Address,
        own_id: Option<&str>,
        locate: impl Fn(&str) -> Option<Address>,
        asked_at: Instant,
    ) -> Result<Self> {
        let mut ranges = read_ranges(&reply.into_result()?, asked)?;
        // A node that restarts at a new address goes on listing itself at the one in its `nodes.conf`.
        if listings(&mut ranges).all(|(address, _)| address != asked) {
            let own = listings(&mut ranges).filter(|(_, id)| Some(id.as_str()) == own_id);
            own.for_each(|(address, _)| *address = asked.clone());
        }
        let nodes: BTreeSet<_> = listings(&mut ranges).map(|it| it.clone()).collect();
        // Two nodes that swap addresses list each other with none for good. What is filled in stays
        // out of `nodes`, or two views could keep an old address alive between them.
        let is_free = |it: &Address| it != asked && nodes.iter().all(|(taken, _)| taken != it);
        let shard = |Range { first_slot, last_slot, primary: (listed, id), .. }: &Range| {
            let found = (listed.port() == Some(0)).then(|| locate(id)).flatten().filter(is_free);
            let primary = found.unwrap_or_else(|| listed.clone());
            Shard { first_slot: *first_slot, last_slot: *last_slot, primary }
        };
        let shards: Vec<_> = ranges.iter().map(shard).collect();
        let id = |(address, id): Listing| if id.is_empty() { address.to_string() } else { id };
        Ok(Self {
            asked_at,
            digest: foldhash::fast::FixedState::default().hash_one(&shards),
            primaries: shards.iter().map(|shard| shard.primary.clone()).collect(),
            primary_ids: ranges.into_iter().map(|it| id(it.primary)).collect(),
            shards,
            nodes,
        })
    }

    /// An old address may be another node's by now, and is then listed twice.
    pub(super) fn id_at(&self, address: &Address) -> Option<&str> {
        let from = self.nodes.range((address.clone(), String::new())..);
        let mut ids = from.take_while(|(it, _)| it == address).map(|(_, id)| id.as_str());
        ids.next().filter(|id| !id.is_empty() && ids.next().is_none())
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|(_, id)| id.as_str()).filter(|id| !id.is_empty())
    }

    pub(super) fn slots_of(&self, node: &Address) -> Slots {
        slots_of(&self.shards, node)
    }
}

/// In slot order.
fn read_ranges(reply: &Value, asked: &Address) -> Result<Vec<Range>> {
    let slot =
        |it: &Value| u16::try_from(it.as_int()?).ok().filter(|it| Slots::all().contains(*it));
    let read = |range: &Value| {
        let ([first, last, primary], replicas) = range.as_array()?.split_first_chunk()?;
        Some(Range {
            first_slot: slot(first)?,
            last_slot: slot(last)?,
            primary: read_listing(primary, asked)?,
            replicas: replicas.iter().filter_map(|it| read_listing(it, asked)).collect(),
        })
    };
    let ranges: Option<Vec<_>> = reply.as_array().and_then(|it| it.iter().map(read).collect());
    let mut ranges = ranges.ok_or_else(|| Error::unexpected_reply("CLUSTER SLOTS"))?;
    if ranges.is_empty() {
        let cause = format!("{asked}: its Cluster has no slots assigned");
        return Err(Error::unreachable(Reason::NotReady, cause));
    }
    ranges.sort_by_key(|range| range.first_slot);
    Ok(ranges)
}

fn read_listing(node: &Value, asked: &Address) -> Option<Listing> {
    let ([host, port], rest) = node.as_array()?.split_first_chunk()?;
    let (host, port) = (host.as_str().unwrap_or_default(), port.as_int()?.try_into().ok()?);
    let id = rest.first().and_then(Value::as_str).unwrap_or_default();
    // A node whose address is lost must be the same in every view, or no two would agree.
    let host = if host.is_empty() && port == 0 { id } else { host };
    Some((Address::Tcp(host.into(), port).or_host_of(asked), id.into()))
}

fn listings(ranges: &mut [Range]) -> impl Iterator<Item = &mut Listing> {
    ranges.iter_mut().flat_map(|it| [&mut it.primary].into_iter().chain(&mut it.replicas))
}

pub(super) fn slots_of(shards: &[Shard], node: &Address) -> Slots {
    let own = shards.iter().filter(|shard| shard.primary == *node);
    own.map(|shard| (shard.first_slot, shard.last_slot)).collect()
}

/// Only a node's own line in the reply shows what it is importing.
pub(super) fn imports_question() -> Command {
    Command::new("CLUSTER").arg("NODES")
}

pub(super) fn read_imports(reply: &Value) -> Slots {
    let words = reply.as_str().unwrap_or_default().split_whitespace();
    let slot = |word: &str| word.strip_prefix('[')?.split_once("-<-")?.0.parse().ok();
    let slots: BTreeSet<u16> = words.filter_map(slot).collect();
    slots.into_iter().map(|slot| (slot, slot)).collect()
}

/// From the same reply.
pub(super) fn read_own_id(reply: &Value) -> Option<String> {
    let own = reply.as_str()?.lines().find(|line| line.contains(" myself"))?;
    own.split(' ').next().map(str::to_owned)
}

/// The other primaries in the same reply that have no slots, and are not known to be down.
pub(super) fn read_empty_primaries(reply: &Value, asked: &Address) -> Vec<Address> {
    let read = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [_, address, "master" | "master,nofailover", _, _, _, _, _] = words[..] else {
            return None;
        };
        Some(Address::parse(address.split('@').next()?)?.or_host_of(asked))
    };
    reply.as_str().unwrap_or_default().lines().filter_map(read).collect()
}

pub(super) fn meeting_question() -> Command {
    Command::new("CLUSTER").arg("INFO")
}

/// Whether the process has sent or received a `MEET`. Only counts above 0 are listed.
pub(super) fn read_meeting(reply: &Value) -> bool {
    reply.as_str().is_some_and(|it| it.contains("cluster_stats_messages_meet_"))
}

/// What a node's error reply asks the client to do.
#[derive(Debug, PartialEq)]
pub(crate) enum Redirect {
    Moved(Address),
    Ask(Address),
    /// Some of the keys have moved and some have not.
    TryAgain,
}

impl Redirect {
    pub(crate) fn read(error: &str, from: &Address) -> Option<Self> {
        let mut words = error.split_whitespace();
        let (code, address) = (words.next()?, words.nth(1).and_then(Address::parse));
        match (code, address.map(|address| address.or_host_of(from))) {
            ("MOVED", Some(address)) => Some(Self::Moved(address)),
            ("ASK", Some(address)) => Some(Self::Ask(address)),
            ("TRYAGAIN", _) => Some(Self::TryAgain),
            _ => None,
        }
    }
}
