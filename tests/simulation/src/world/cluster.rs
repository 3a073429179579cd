//! Cluster: each node's own view of the slots, redirects, gossip, failover and resharding.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::Value;
use dlock_workload::clock::Time;

use super::commands::text;
use super::{Host, World, ip_of};

const SLOTS: usize = 16384;
/// Slots change hands in this many equal ranges.
pub const RANGES: usize = 16;
/// A node that has restarted takes this long to list replicas, and to serve.
pub(super) const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Member {
    /// For each range, the epoch of the latest claim that this node has heard of, and whose it is.
    owners: [(u64, Host); RANGES],
    /// When each other node last answered, and whom it followed then.
    peers: BTreeMap<Host, (Time, Option<Host>)>,
    migrating: Option<(usize, Host)>,
    importing: Option<usize>,
    /// How many of the first node's slots have gone one by one, and to whom.
    split: Option<(usize, Host)>,
    /// A node that it lists with no address.
    unaddressed: Option<Host>,
    /// The host at which it lists itself, if that is not where it is.
    old_address: Option<Host>,
    /// Whether it lists nodes by their host names.
    prefers_names: bool,
    /// Whether it refuses all keys because some slot's primary has failed.
    lacks_coverage: bool,
    /// Its id, if that is not the number of its host.
    id: Option<usize>,
    /// Whether this process has taken part in a `CLUSTER MEET`.
    has_met: bool,
    started: Time,
}

impl Member {
    /// The rest is in its configuration file.
    pub(super) fn restart(&mut self, now: Time) {
        self.peers.values_mut().for_each(|(answered_at, _)| *answered_at = now);
        (self.started, self.has_met) = (now, false);
    }

    fn primaries(&self) -> Vec<Host> {
        let mut primaries: Vec<_> = self.owners.iter().map(|(_, owner)| *owner).collect();
        primaries.sort_unstable();
        primaries.dedup();
        primaries
    }

    fn endpoint_of(&self, host: Host) -> String {
        if self.prefers_names { format!("node-{host}") } else { ip_of(host) }
    }

    fn owns_any(&self, host: Host) -> bool {
        self.owners.iter().any(|(_, owner)| *owner == host)
    }
}

fn slot_of(key: &[u8]) -> usize {
    let after_brace = key.splitn(2, |it| *it == b'{').nth(1).filter(|rest| rest.contains(&b'}'));
    let tag = after_brace
        .and_then(|rest| rest.split(|it| *it == b'}').next())
        .filter(|tag| !tag.is_empty());
    usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key))) % SLOTS
}

pub fn range_of(key: &[u8]) -> usize {
    slot_of(key) * RANGES / SLOTS
}

impl World {
    /// Of the servers that are in none yet.
    pub fn form_cluster(&mut self, primaries: &[Host]) {
        let owners = std::array::from_fn(|range| (0, primaries[range * primaries.len() / RANGES]));
        let members = self.servers.iter().filter(|(_, it)| it.cluster.is_none());
        let peers = members.map(|(host, it)| (*host, (self.now, it.upstream))).collect();
        let (migrating, importing, split) = (None, None, None);
        let (unaddressed, old_address, started) = (None, None, self.now);
        let member = Member {
            owners,
            peers,
            migrating,
            importing,
            split,
            unaddressed,
            old_address,
            prefers_names: false,
            lacks_coverage: false,
            id: None,
            has_met: true,
            started,
        };
        self.servers.values_mut().for_each(|it| _ = it.cluster.get_or_insert(member.clone()));
    }

    fn view(&self, host: Host) -> &Member {
        self.servers[&host].cluster.as_ref().expect("the server is in a Cluster")
    }

    fn id_of(&self, host: Host) -> String {
        format!("{:040x}", self.view(host).id.unwrap_or(host))
    }

    fn member(&mut self, host: Host) -> &mut Member {
        self.server(host).cluster.as_mut().expect("the server is in a Cluster")
    }

    pub fn owner_of(&self, range: usize) -> Host {
        self.servers
            .keys()
            .map(|&host| self.view(host).owners[range])
            .max()
            .expect("there are nodes")
            .1
    }

    pub(super) fn primaries_of_cluster(&self) -> Vec<Host> {
        let owners = (0..RANGES).map(|range| self.owner_of(range));
        owners.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    fn suspects(&self, host: Host, other: Host) -> bool {
        let answered_at = self.view(host).peers.get(&other).map_or(self.now, |(at, _)| *at);
        host != other && self.now - answered_at > self.deployment.failure_timeout
    }

    /// Whether most primaries have told `host` that they suspect `other`.
    fn has_failed(&self, host: Host, other: Host) -> bool {
        let primaries = self.view(host).primaries();
        let agrees = |&&it: &&Host| self.can_talk(host, it) && self.suspects(it, other);
        self.suspects(host, other) && 2 * primaries.iter().filter(agrees).count() > primaries.len()
    }

    pub(super) fn gossip(&mut self, host: Host) {
        if self.servers[&host].cluster.is_none() {
            return;
        }
        let others: Vec<_> = self
            .servers
            .keys()
            .copied()
            .filter(|&it| it != host && self.can_talk(host, it))
            .collect();
        others.into_iter().for_each(|other| self.hear(host, other));
        let Some(old) = self.servers[&host].upstream else { return };
        if self.has_failed(host, old) && self.servers[&host].has_ever_synced() {
            self.ask_for_votes(host);
        }
    }

    /// A replica takes over if most primaries vote for it, as in `CLUSTER FAILOVER FORCE`. With no
    /// vote, each side of a partition could come to have a majority of its own.
    pub fn ask_for_votes(&mut self, host: Host) {
        let Some(old) = self.servers[&host].upstream else { return };
        let primaries = self.view(host).primaries();
        let votes_for_it = |&&it: &&Host| {
            self.can_talk(host, it) && self.view(it).owns_any(it) && self.view(it).owns_any(old)
        };
        if 2 * primaries.iter().filter(votes_for_it).count() > primaries.len() {
            self.take_over(host);
        }
    }

    /// A node speaks for its own slots, and corrects those that the listener claims.
    fn hear(&mut self, host: Host, speaker: Host) {
        let (claims, heard) =
            (self.view(speaker).owners, (self.now, self.servers[&speaker].upstream));
        let own_shard = self.servers[&host].upstream.unwrap_or(host);
        let member = self.member(host);
        member.peers.insert(speaker, heard);
        let (mut heir, mut has_learnt) = (None, false);
        for (known, claim) in member.owners.iter_mut().zip(claims) {
            if claim > *known && (claim.1 == speaker || known.1 == own_shard) {
                heir = heir.or((known.1 == own_shard).then_some(claim.1));
                (*known, has_learnt) = (claim, true);
            }
        }
        if let Some(heir) = heir.filter(|_| !member.owns_any(own_shard)) {
            (member.migrating, member.importing) = (None, None);
            self.follow(host, heir);
        }
        self.recoveries.extend(has_learnt.then_some(self.now));
    }

    /// A replica claims its primary's slots, by election or on request.
    pub fn take_over(&mut self, host: Host) {
        let is_possible = |old: &Host| self.can_be_promoted(host) && self.view(host).owns_any(*old);
        let Some(old) = self.servers[&host].upstream.filter(is_possible) else { return };
        self.epoch += 1;
        let claim = (self.epoch, host);
        self.member(host).owners.iter_mut().filter(|it| it.1 == old).for_each(|it| *it = claim);
        self.promote(host);
        self.announce(host);
    }

    fn announce(&mut self, host: Host) {
        for other in self.servers.keys().copied().filter(|&it| it != host).collect::<Vec<_>>() {
            self.after_some(0..100, move |world| {
                if world.can_talk(host, other) {
                    world.hear(other, host);
                }
            });
        }
    }

    pub(super) fn cluster_slots(&self, host: Host) -> Value {
        let member = self.view(host);
        let node = |node: Host| {
            let listed = member.old_address.filter(|_| node == host).unwrap_or(node);
            let (ip, port) = match member.unaddressed == Some(node) {
                true => (String::new(), 0),
                false => (member.endpoint_of(listed), 6379),
            };
            Value::Array(vec![text(ip), Value::Int(port), text(self.id_of(node))])
        };
        let is_warm = self.now - member.started > WARM_UP;
        let (mut first, mut end) = (member.split.map_or(0, |(count, _)| count), 0);
        let split = member.split.map(|(count, owner)| {
            Value::Array(vec![Value::Int(0), Value::Int(count as i64 - 1), node(owner)])
        });
        let describe = |ranges: &[(u64, Host)]| {
            let owner = ranges[0].1;
            end += ranges.len() * SLOTS / RANGES;
            let bounds =
                [std::mem::replace(&mut first, end), end - 1].map(|slot| Value::Int(slot as i64));
            let replicas = member.peers.iter().filter(|(it, (_, upstream))| {
                *upstream == Some(owner) && is_warm && !self.has_failed(host, **it)
            });
            Value::Array(
                bounds
                    .into_iter()
                    .chain([node(owner)])
                    .chain(replicas.map(|(it, _)| node(*it)))
                    .collect(),
            )
        };
        let whole = member.owners.chunk_by(|a, b| a.1 == b.1).map(describe);
        Value::Array(split.into_iter().chain(whole).collect())
    }

    /// A count of messages is listed only if it is above 0.
    pub(super) fn cluster_info(&self, host: Host) -> Value {
        let meets = self.view(host).has_met.then_some("cluster_stats_messages_meet_sent:1\r\n");
        text(format!("cluster_state:ok\r\n{}", meets.unwrap_or_default()))
    }

    /// Of the node's own line only what it is importing, and then the other primaries with no slots.
    pub(super) fn cluster_nodes(&self, host: Host) -> Value {
        let member = self.view(host);
        let ranges = member.importing.into_iter();
        let slots = ranges.flat_map(|range| range * SLOTS / RANGES..(range + 1) * SLOTS / RANGES);
        let own =
            slots.fold(self.id_of(host) + " myself", |line, slot| line + &format!(" [{slot}-<-0]"));
        let empty = member.peers.iter().filter(|(it, (_, upstream))| {
            **it != host && upstream.is_none() && !member.owns_any(**it)
        });
        text(empty.fold(own, |lines, (&it, _)| {
            let flags = if self.has_failed(host, it) { "master,fail" } else { "master" };
            lines + &format!("\n{it:040x} {}:6379@16379 {flags} - 0 0 0 connected", ip_of(it))
        }))
    }

    /// The error with which a node turns a command away, if it does.
    pub(super) fn redirect(&self, host: Host, words: &[&[u8]], is_asking: bool) -> Option<String> {
        let member = self.servers[&host].cluster.as_ref()?;
        let keys = match words {
            [b"EVAL" | b"EVALSHA", _, count, rest @ ..] => {
                rest.get(..str::from_utf8(count).ok()?.parse().ok()?)?
            }
            [b"SCAN", ..] => return None,
            _ => words.get(1..2)?,
        };
        let (slot, range) = (slot_of(keys.first()?), range_of(keys[0]));
        let primaries = member.primaries();
        let reachable = primaries.iter().filter(|&&it| !self.suspects(host, it)).count();
        let missing = keys.iter().filter(|key| !self.servers[&host].engine.has_key(key)).count();
        let point_to =
            |code, other| Some(format!("{code} {slot} {}:6379", member.endpoint_of(other)));
        let try_again = || Some("TRYAGAIN Multiple keys request during rehashing of slot".into());
        let split = member.split.filter(|(count, _)| slot < *count);
        match (split.unwrap_or((0, member.owners[range].1)).1, member.migrating) {
            _ if keys.iter().any(|key| slot_of(key) != slot) => {
                Some("CROSSSLOT Keys don't hash to the same slot".into())
            }
            _ if member.lacks_coverage
                || 2 * reachable <= primaries.len()
                || self.now - member.started < WARM_UP =>
            {
                Some("CLUSTERDOWN The cluster is down".into())
            }
            (owner, Some((moving, target))) if owner == host && moving == range && missing > 0 => {
                if missing < keys.len() {
                    try_again()
                } else {
                    point_to("ASK", target)
                }
            }
            (owner, _) if owner == host => None,
            _ if is_asking && member.importing == Some(range) => {
                (keys.len() > 1 && missing > 0).then(try_again)?
            }
            (owner, _) => point_to("MOVED", owner),
        }
    }

    /// Moves a range to another primary, a few keys at a time. It goes on through failovers, as an
    /// operator would mend it. Returns false if it cannot start.
    pub fn reshard(&mut self, range: usize, target: Host) -> bool {
        let source = self.owner_of(range);
        let owned = self.view(source).owners.iter().filter(|it| it.1 == source).count();
        let is_busy = self.servers.keys().any(|&it| self.view(it).migrating.is_some());
        let beside = (0..RANGES).find(|&it| self.owner_of(it) == target);
        let Some(beside) = beside.filter(|_| source != target && owned > 1 && !is_busy) else {
            return false;
        };
        self.go_on_resharding(range, beside);
        true
    }

    fn go_on_resharding(&mut self, range: usize, beside: usize) {
        let (source, target) = (self.owner_of(range), self.owner_of(beside));
        let is_ready = |it: Host| self.servers[&it].upstream.is_none();
        // A node here remembers one migration, and would forget that of another range.
        let has_turn = self.servers.keys().all(|&it| {
            self.view(it)
                .migrating
                .is_none_or(|(moving, to)| moving == range && (to == target || !is_ready(to)))
        });
        if source == target {
            return;
        } else if has_turn && self.can_talk(source, target) && is_ready(source) && is_ready(target)
        {
            self.member(target).importing = Some(range);
            self.member(source).migrating = Some((range, target));
            if !self.migrate_keys(range, source, target, 2) {
                return self.finish_resharding(range, source, target);
            }
        }
        self.after_some(10..300, move |world| world.go_on_resharding(range, beside));
    }

    /// Moves up to `most` keys of a range. Returns false if there was none.
    pub fn migrate_keys(&mut self, range: usize, source: Host, target: Host, most: usize) -> bool {
        let keys = self.servers[&source].engine.keys().filter(|key| range_of(key) == range);
        let keys: Vec<Vec<u8>> = keys.map(Into::into).collect();
        if keys.is_empty() {
            return false;
        }
        for key in self.random.choose_multiple(keys, most) {
            let moved = self.server(source).engine.export(&key);
            self.server(target).engine.apply(&moved);
            [source, target].into_iter().for_each(|host| self.propagate(host));
        }
        true
    }

    /// Marks a range as moving and moves all its keys, but leaves it with its owner.
    #[cfg(test)]
    pub fn start_resharding(&mut self, range: usize, source: Host, target: Host) {
        self.member(target).importing = Some(range);
        self.member(source).migrating = Some((range, target));
        while self.migrate_keys(range, source, target, 100) {}
    }

    /// Puts `host` back to not having heard that a range has left `source`.
    #[cfg(test)]
    pub fn miss_move(&mut self, host: Host, range: usize, source: Host) {
        self.member(host).owners[range] = (0, source);
    }

    /// Moves the next slot of the first node with its keys, as `redis-cli --cluster reshard` does.
    #[cfg(test)]
    pub fn move_next_slot(&mut self, target: Host) {
        let source = self.owner_of(0);
        let slot = self.view(source).split.map_or(0, |(count, _)| count);
        assert_eq!(self.owner_of((slot + 1) * RANGES / SLOTS), source, "it has no more");
        let keys = self.servers[&source].engine.keys().filter(|key| slot_of(key) == slot);
        for key in keys.map(Vec::from).collect::<Vec<_>>() {
            let moved = self.server(source).engine.export(&key);
            self.server(target).engine.apply(&moved);
            [source, target].into_iter().for_each(|host| self.propagate(host));
        }
        for member in self.servers.values_mut().filter_map(|it| it.cluster.as_mut()) {
            member.split = Some((slot + 1, target));
        }
    }

    /// A node restarts without its `nodes.conf`, and so answers under a new id. The others then list the
    /// old one as `noaddr`, and do not take it to have failed.
    #[cfg(test)]
    pub fn lose_identity(&mut self, host: Host) {
        self.retire(host);
        for member in self.servers.values_mut().filter_map(|it| it.cluster.as_mut()) {
            member.unaddressed = Some(host);
        }
    }

    /// As after a restart at a new address: the others learn that, and the node itself goes on listing
    /// the one in its `nodes.conf`.
    #[cfg(test)]
    pub fn keep_old_address(&mut self, host: Host, old: Host) {
        self.member(host).old_address = Some(old);
    }

    /// As after two nodes have restarted at each other's addresses. Each finds itself where it looks for
    /// the other, and lists that one as `noaddr` from then on. The rest learn the new addresses.
    #[cfg(test)]
    pub fn swap_addresses(&mut self, one: Host, other: Host) {
        for (host, other) in [(one, other), (other, one)] {
            self.keep_old_address(host, other);
            self.member(host).unaddressed = Some(other);
        }
    }

    /// `CONFIG SET cluster-preferred-endpoint-type hostname`.
    #[cfg(test)]
    pub fn prefer_names(&mut self, host: Host) {
        self.member(host).prefers_names = true;
    }

    /// What `cluster-require-full-coverage` does to a node from when a primary is marked as failed until
    /// that has returned or been replaced.
    #[cfg(test)]
    pub fn set_lacks_coverage(&mut self, host: Host, lacks_coverage: bool) {
        self.member(host).lacks_coverage = lacks_coverage;
    }

    /// A primary with no slots yet.
    #[cfg(test)]
    pub fn add_node(&mut self) -> Host {
        let (member, host) = (self.view(self.owner_of(0)).clone(), self.add_server(None));
        self.server(host).cluster = Some(member);
        (self.member(host).has_met, self.member(host).id) = (true, None);
        host
    }

    /// As a pod does, whose operator then has it meet the others. It is empty, and has no slots.
    #[cfg(test)]
    pub fn restart_at_new_address(&mut self, host: Host) -> Host {
        self.retire(host);
        let moved = self.add_node();
        self.member(moved).id = Some(host);
        moved
    }

    /// Another node starts at its address, and joins.
    #[cfg(test)]
    pub fn replace_node(&mut self, host: Host) {
        self.stop(host, super::State::Crashed);
        self.restart_server(host, super::Restored::Nothing);
        let id = self.processes.len() + self.fresh_number() as usize;
        (self.member(host).has_met, self.member(host).id) = (true, Some(id));
    }

    /// `CLUSTER MEET`, which some operators repeat whenever a node has restarted.
    #[cfg(test)]
    pub fn meet(&mut self, host: Host) {
        self.member(host).has_met = true;
    }

    pub fn finish_resharding(&mut self, range: usize, source: Host, target: Host) {
        self.epoch += 1;
        let claim = (self.epoch, target);
        for member in self.servers.values_mut().filter_map(|it| it.cluster.as_mut()) {
            (member.migrating, member.importing) = (None, None);
        }
        // Whatever is promoted later must know, as it would have to before the next range is moved.
        let informed = self
            .servers
            .iter()
            .filter(|(host, it)| [source, target].contains(&it.upstream.unwrap_or(**host)));
        informed
            .map(|(host, _)| *host)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.member(it).owners[range] = claim);
        self.announce(target);
        self.recoveries.push(self.now);
        self.note(format!("range {range} has moved from server {source} to server {target}"));
    }
}
