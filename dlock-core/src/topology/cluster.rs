//! What the views of a Cluster's nodes add up to.

use std::collections::{BTreeMap, BTreeSet};

use super::Word;
use super::cluster_view::{Shard, View};
use crate::clock::Instant;
use crate::protocol::slots::Slots;
use crate::target::Address;

#[derive(Default)]
pub(super) struct Cluster {
    views: BTreeMap<Address, View>,
    /// The primaries that a new connection to the URL last named, and when that was asked for.
    named_by_url: (BTreeSet<Address>, Instant),
}

impl View {
    /// A node gains a slot, and its replica takes over the others before it has heard of that one. The
    /// node is then still a primary here, but has a successor that its `own` view knows nothing of. A few
    /// slots show no such thing: a node that is importing one goes on listing its deposed source.
    fn names(&self, node: &Address, own: &Self) -> bool {
        let has_successor = || {
            let unknown = self.shards.iter().filter(|it| !own.primaries.contains(&it.primary));
            let theirs: Slots = unknown.map(|it| (it.first_slot, it.last_slot)).collect();
            let claimed = own.slots_of(node);
            2 * theirs.intersection(&claimed).count() > claimed.count()
        };
        // P is cut off, and Q hands over to its replica and is cut off too. The new set of primaries
        // replaces P, and Q still names it. Half of one set need not overlap a majority of another.
        let is_of_another_set = || {
            let (ours, theirs) = (&own.primary_ids, &self.primary_ids);
            !ours.is_subset(theirs) && !theirs.is_subset(ours)
        };
        self.primaries.contains(node)
            && (self.digest == own.digest || !has_successor() && !is_of_another_set())
    }
}

impl Cluster {
    pub(super) fn add(&mut self, node: Address, view: View, is_through_url: bool) {
        if is_through_url && view.asked_at < self.named_by_url.1 {
            return;
        }
        if self.is_stranger(&view) {
            self.views.clear();
        }
        if is_through_url {
            self.named_by_url = (view.primaries.clone(), view.asked_at);
        }
        self.views.insert(node, view);
    }

    /// Whether this is a view of another Cluster, since it lists none of the nodes that are known.
    pub(super) fn is_stranger(&self, view: &View) -> bool {
        let ids: BTreeSet<_> = view.ids().collect();
        let mut known = self.views.values().flat_map(View::ids).peekable();
        !ids.is_empty() && known.peek().is_some() && !known.any(|id| ids.contains(id))
    }

    pub(super) fn has_answered_since(&self, node: &Address, time: Instant) -> bool {
        self.views.get(node).is_some_and(|view| view.asked_at >= time)
    }

    /// Forgets what nodes said before `oldest`, unless they are among `kept`.
    pub(super) fn forget(&mut self, oldest: Instant, kept: impl Fn(&Address) -> bool) {
        self.views.retain(|node, view| view.asked_at >= oldest || kept(node));
    }

    /// The latest of each distinct view since `fresh_from`, and how many nodes share it.
    fn fresh_views(&self, fresh_from: Instant) -> impl Iterator<Item = (usize, &View)> {
        let mut distinct = BTreeMap::new();
        for view in self.views.values().filter(|view| view.asked_at >= fresh_from) {
            let (count, latest) = distinct.entry(view.digest).or_insert((0, view));
            *count += 1;
            *latest = std::cmp::max_by_key(*latest, view, |it| it.asked_at);
        }
        distinct.into_values()
    }

    /// The view that most nodes share. A node that is cut off has one of its own.
    pub(super) fn shards(&self, fresh_from: Instant) -> Option<&[Shard]> {
        let best = self.fresh_views(fresh_from).max_by_key(|(count, view)| (*count, view.asked_at));
        best.map(|(_, view)| &view.shards[..])
    }

    /// Every node that any takes for a primary.
    pub(super) fn primaries(&self, fresh_from: Instant) -> BTreeSet<&Address> {
        self.fresh_views(fresh_from).flat_map(|(_, view)| &view.primaries).collect()
    }

    /// No node has a later word than this, whichever of the others name it.
    pub(super) fn newest_possible_word(&self) -> Instant {
        let fewest_voters = self.views.values().map(|it| it.primaries.len() - 1).min();
        let times = self.views.values().map(|view| view.asked_at).collect();
        Word::of(times, fewest_voters.unwrap_or(0).max(1)).half
    }

    pub(super) fn nodes(&self) -> BTreeSet<&Address> {
        self.views.values().flat_map(|view| &view.nodes).map(|(address, _)| address).collect()
    }

    /// The id of the node that another has last listed at this address, since `oldest`.
    pub(super) fn id_at(&self, address: &Address, oldest: Instant) -> Option<&str> {
        let others =
            self.views.iter().filter(|(it, view)| *it != address && view.asked_at >= oldest);
        let ids = others.filter_map(|(_, view)| Some((view.asked_at, view.id_at(address)?)));
        ids.max().map(|(_, id)| id)
    }

    /// The address at which another node has last listed this id, since `oldest`.
    pub(super) fn address_of(&self, id: &str, oldest: Instant) -> Option<&Address> {
        let views = self.views.iter().filter(|(_, view)| view.asked_at >= oldest);
        let listings = views.filter_map(|(node, view)| {
            let (address, _) = view.nodes.iter().find(|(_, it)| it == id)?;
            (address != node && address.port() != Some(0)).then_some((view.asked_at, address))
        });
        listings.max().map(|(_, address)| address)
    }

    /// The other primaries, as `node` knows them.
    pub(super) fn peers_of(&self, node: &Address) -> impl Iterator<Item = &Address> {
        self.views
            .get(node)
            .into_iter()
            .flat_map(|view| &view.primaries)
            .filter(move |it| *it != node)
    }

    /// A node does not vote for itself: a deposed one would, and so would its successor. One with no
    /// peers is in the position of a server behind a plain URL. `in_term_at` says when a node was last
    /// seen in a term of its own.
    pub(super) fn word_for(
        &self,
        node: &Address,
        in_term_at: impl Fn(&Address) -> Instant,
    ) -> Word {
        let (named, asked_at) = &self.named_by_url;
        match self.peers_of(node).count() {
            0 => Word::of(
                Vec::from_iter((named.len() == 1 && named.contains(node)).then_some(*asked_at)),
                1,
            ),
            voters => {
                // One that has lost its slots has no vote in a failover either.
                let view_of = |peer| self.views.get(peer).filter(|it| it.primaries.contains(peer));
                let views = self.peers_of(node).filter_map(|peer| Some((peer, view_of(peer)?)));
                let naming = views.filter(|(_, it)| it.names(node, &self.views[node]));
                let (times, times_in_term) = naming
                    .map(|(peer, it)| (it.asked_at, it.asked_at.min(in_term_at(peer))))
                    .unzip();
                // P is replaced. Q's replica misses that, takes over from Q, and names P again. No
                // majority agrees with it, so it has no term, and without one it cannot make up half.
                let word = Word::of(times, voters);
                Word { half: word.majority.max(Word::of(times_in_term, voters).half), ..word }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Value;

    fn node(port: u16) -> Address {
        Address::Tcp("node".into(), port)
    }

    /// From the last slot and the primary's port of each range.
    fn view(ranges: &[(i64, i64)]) -> View {
        let mut next_slot = 0;
        let shard = |&(last, port): &(i64, i64)| {
            let primary = Value::Array(vec![Value::Bytes("node".into()), Value::Int(port)]);
            let first = std::mem::replace(&mut next_slot, last + 1);
            Value::Array(vec![Value::Int(first), Value::Int(last), primary])
        };
        let reply = Value::Array(ranges.iter().map(shard).collect());
        View::read(reply, &node(0), None, |_| None, Instant(7)).unwrap()
    }

    #[test]
    fn a_deposed_node_that_keeps_one_slot_has_no_word() {
        let word = |of_peer: &[(i64, i64)]| {
            let mut cluster = Cluster::default();
            cluster.add(node(1), view(&[(100, 1), (16383, 2)]), false);
            cluster.add(node(2), view(of_peer), false);
            cluster.word_for(&node(1), |_| Instant(7)).half
        };
        assert_eq!(word(&[(99, 1), (16383, 2)]), Instant(7));
        assert_eq!(word(&[(99, 1), (100, 3), (16383, 2)]), Instant(7));
        assert_eq!(word(&[(99, 3), (100, 1), (16383, 2)]), Instant::ZERO);
    }
}
