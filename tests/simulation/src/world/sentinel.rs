//! Sentinels. Each has its own view, which is only as fresh as what it can reach.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::Value;
use dlock_workload::clock::Time;

use super::commands::text;
use super::{Host, World, ip_of};

pub const SERVICE: &str = "locks";
const QUORUM: usize = 2;
const GREETS_EVERY: Duration = Duration::from_secs(2);
const LEARNS_REPLICAS_EVERY: Duration = Duration::from_secs(10);
/// A server in the wrong role is corrected after this, so that newer greetings can come first.
const CORRECTS_AFTER: Duration = Duration::from_secs(8);
/// One that has voted for another starts no failover of the same primary for this long.
const YIELDS_FOR: Duration = Duration::from_secs(6);

pub struct Sentinel {
    pub primary: Host,
    pub is_retired: bool,
    epoch: u64,
    /// Since when this process has named its primary.
    named_at: Time,
    /// The primary and its replicas. None is ever forgotten.
    watched: BTreeMap<Host, Watched>,
    /// Dead ones too.
    peers: BTreeMap<Host, Peer>,
    learnt_at: Time,
    greeted_at: Time,
    yields_until: Time,
}

#[derive(Clone, Copy)]
struct Watched {
    answered_at: Time,
    /// `None` until it has answered once.
    report: Option<Report>,
    /// When it last had the role and the upstream that this Sentinel expects.
    in_order_at: Time,
}

#[derive(Clone, Copy)]
struct Report {
    upstream: Option<Host>,
    has_ever_synced: bool,
    is_announced: bool,
}

#[derive(Clone, Copy)]
struct Peer {
    greeted_at: Time,
    answered_at: Time,
}

impl Watched {
    fn since(now: Time) -> Self {
        Self { answered_at: now, report: None, in_order_at: now }
    }
}

impl World {
    /// A fresh one, which knows no epoch and no peer yet.
    pub fn add_sentinel(&mut self, primary: Host) -> Host {
        let (host, watched) = (self.add_host(), [(primary, Watched::since(self.now))].into());
        let (learnt_at, greeted_at) = (Time(0), Time(0));
        self.sentinels.insert(
            host,
            Sentinel {
                primary,
                is_retired: false,
                epoch: 0,
                named_at: self.now,
                watched,
                peers: BTreeMap::new(),
                learnt_at,
                greeted_at,
                yields_until: Time(0),
            },
        );
        self.every_second(host, Self::watch);
        host
    }

    /// It keeps its configuration file, and its timers count from now.
    pub fn restart_sentinel(&mut self, host: Host) {
        self.start(host);
        let (now, sentinel) = (self.now, self.sentinel(host));
        sentinel.named_at = now;
        sentinel.watched.values_mut().for_each(|it| *it = Watched::since(now));
        sentinel.peers.values_mut().for_each(|it| *it = Peer { greeted_at: now, answered_at: now });
    }

    /// All restart at once with no configuration but the present primary, so epochs count from 0 again.
    pub fn restart_sentinels_afresh(&mut self, primary: Host) {
        for host in self.sentinels.keys().copied().collect::<Vec<_>>() {
            self.stop(host, super::State::Crashed);
            self.restart_sentinel(host);
        }
        self.point_sentinels_at(primary);
    }

    /// `SENTINEL REMOVE` and `SENTINEL MONITOR` on each.
    pub fn point_sentinels_at(&mut self, primary: Host) {
        self.epoch = 0;
        let now = self.now;
        for sentinel in self.sentinels.values_mut() {
            (sentinel.primary, sentinel.epoch, sentinel.learnt_at) = (primary, 0, Time(0));
            sentinel.named_at = now;
            sentinel.watched = [(primary, Watched::since(now))].into();
            sentinel.peers.clear();
        }
    }

    /// `SENTINEL RESET` on each, as far as its peers go.
    pub fn forget_dead_sentinels(&mut self) {
        let retired: Vec<_> =
            self.sentinels.iter().filter(|(_, it)| it.is_retired).map(|(host, _)| *host).collect();
        self.sentinels
            .values_mut()
            .for_each(|it| it.peers.retain(|peer, _| !retired.contains(peer)));
    }

    /// Whether another knows of every failover that this one does. Otherwise the old Sentinels and
    /// the new would name different servers under one epoch, and never agree.
    pub fn can_spare_sentinel(&self, host: Host) -> bool {
        let mut others = self.sentinels.iter().filter(|(it, _)| **it != host);
        others.any(|(_, it)| !it.is_retired && it.epoch >= self.sentinels[&host].epoch)
    }

    pub(super) fn primary_by_sentinels(&self) -> Host {
        self.sentinels.values().max_by_key(|it| it.epoch).expect("there are Sentinels").primary
    }

    fn sentinel(&mut self, host: Host) -> &mut Sentinel {
        self.sentinels.get_mut(&host).expect("the host is a Sentinel")
    }

    fn watch(&mut self, host: Host) {
        let (now, primary) = (self.now, self.sentinels[&host].primary);
        let has_replicas = self.sentinels[&host].watched.len() > 1;
        if (!has_replicas || now - self.sentinels[&host].learnt_at > LEARNS_REPLICAS_EVERY)
            && self.can_talk(host, primary)
        {
            let linked: Vec<_> =
                self.servers[&primary].links.iter().filter_map(|it| it.replica).collect();
            let sentinel = self.sentinel(host);
            linked
                .into_iter()
                .for_each(|it| _ = sentinel.watched.entry(it).or_insert(Watched::since(now)));
            sentinel.learnt_at = now;
        }
        self.sentinels[&host]
            .watched
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| self.ping(host, it));
        for peer in self.sentinels[&host].peers.keys().copied().collect::<Vec<_>>() {
            if self.can_talk(host, peer) {
                self.sentinel(host).peers.entry(peer).and_modify(|it| it.answered_at = now);
            }
        }
        if now - self.sentinels[&host].greeted_at >= GREETS_EVERY {
            self.greet(host);
        }
        if self.sees_down(host, primary) && now >= self.sentinels[&host].yields_until {
            self.stand_for_election(host, primary);
        }
    }

    fn stand_for_election(&mut self, host: Host, primary: Host) {
        let peers = &self.sentinels[&host].peers;
        let can_vote =
            |&it: &Host| self.can_talk(host, it) && self.sentinels[&it].primary == primary;
        let voters: Vec<_> = peers.keys().copied().filter(can_vote).collect();
        let agreeing = 1 + voters.iter().filter(|&&it| self.sees_down(it, primary)).count();
        if agreeing >= QUORUM && 2 * (1 + voters.len()) > peers.len() + 1 {
            let until = self.now + YIELDS_FOR;
            voters.into_iter().for_each(|voter| self.sentinel(voter).yields_until = until);
            self.fail_over_by_sentinel(host);
        }
    }

    fn ping(&mut self, host: Host, target: Host) {
        if !self.can_talk(host, target) {
            let now = self.now;
            self.sentinel(host).watched.entry(target).and_modify(|it| it.in_order_at = now);
            return;
        }
        let (server, now, primary) =
            (&self.servers[&target], self.now, self.sentinels[&host].primary);
        let report = Report {
            upstream: server.upstream,
            has_ever_synced: server.has_ever_synced(),
            is_announced: server.is_announced,
        };
        let is_primary_sound =
            self.can_talk(host, primary) && self.servers[&primary].upstream.is_none();
        let Some(watched) = self.sentinel(host).watched.get_mut(&target) else { return };
        (watched.answered_at, watched.report) = (now, Some(report));
        if report.upstream == (target != primary).then_some(primary) {
            watched.in_order_at = now;
        } else if target != primary
            && is_primary_sound
            && now - watched.in_order_at > CORRECTS_AFTER
        {
            self.follow(target, primary);
            self.reset_connections(target);
        }
    }

    /// A primary that says it is a replica counts as down too, a little later.
    fn sees_down(&self, host: Host, target: Host) -> bool {
        let (sentinel, timeout) = (&self.sentinels[&host], self.deployment.failure_timeout);
        let watched = sentinel.watched[&target];
        self.now - watched.answered_at > timeout
            || target == sentinel.primary
                && self.now - watched.in_order_at > timeout + 2 * LEARNS_REPLICAS_EVERY
    }

    /// Greetings travel through every server that both watch, and straight to known peers.
    fn greet(&mut self, host: Host) {
        let (now, Sentinel { primary, epoch, .. }) = (self.now, &self.sentinels[&host]);
        let (primary, epoch) = (*primary, *epoch);
        self.sentinel(host).greeted_at = now;
        for other in self.sentinels.keys().copied().filter(|&it| it != host).collect::<Vec<_>>() {
            let (ours, theirs) = (&self.sentinels[&host], &self.sentinels[&other]);
            let is_shared = |&it: &Host| {
                theirs.watched.contains_key(&it)
                    && self.can_talk(host, it)
                    && self.can_talk(other, it)
            };
            if ours.watched.keys().any(is_shared)
                || ours.peers.contains_key(&other) && self.can_talk(host, other)
            {
                let peer = Peer { greeted_at: now, answered_at: now };
                self.sentinel(other).peers.entry(host).or_insert(peer).greeted_at = now;
                if epoch > self.sentinels[&other].epoch {
                    self.adopt(other, primary, epoch);
                }
            }
        }
    }

    fn adopt(&mut self, host: Host, primary: Host, epoch: u64) {
        let (now, sentinel) = (self.now, self.sentinel(host));
        sentinel.epoch = epoch;
        if std::mem::replace(&mut sentinel.primary, primary) != primary {
            (sentinel.named_at, sentinel.yields_until) = (now, now);
            sentinel.watched.insert(primary, Watched::since(now));
            sentinel.watched.values_mut().for_each(|it| *it = Watched::since(now));
            self.recoveries.push(now);
            self.note(format!("Sentinel {host} names server {primary}"));
        }
    }

    /// Promotes any replica that it has not marked down, whatever data that has. On request it does
    /// so with no other Sentinel's consent.
    pub fn fail_over_by_sentinel(&mut self, host: Host) {
        let sentinel = &self.sentinels[&host];
        let old = sentinel.primary;
        let others: Vec<_> = sentinel
            .watched
            .keys()
            .copied()
            .filter(|&it| it != old && self.can_talk(host, it))
            .collect();
        let heirs: Vec<_> = others.iter().copied().filter(|&it| self.can_be_promoted(it)).collect();
        let Some(heir) = self.random.choice(heirs) else { return };
        self.promote(heir);
        self.reset_connections(heir);
        self.epoch += 1;
        self.adopt(host, heir, self.epoch);
        others.into_iter().for_each(|other| self.follow(other, heir));
        self.after_some(0..300, move |world| world.greet(host));
    }

    pub(super) fn ask_sentinel(&self, host: Host, words: &[&[u8]]) -> Value {
        let sentinel = &self.sentinels[&host];
        let replicas = || sentinel.watched.iter().filter(|(it, _)| **it != sentinel.primary);
        let age = |time: Time| (self.now - time).as_millis().to_string();
        let describe = |host: Host, more: Vec<(&str, String)>| {
            let fields = [("ip", ip_of(host)), ("port", "6379".into())].into_iter().chain(more);
            Value::Array(fields.flat_map(|(name, value)| [text(name), text(value)]).collect())
        };
        let describe_replica = |(&replica, watched): (&Host, &Watched)| {
            let upstream = watched.report.and_then(|it| it.upstream);
            let has_synced = watched.report.is_none_or(|it| it.has_ever_synced);
            let mut fields = vec![
                ("master-host", upstream.map_or("?".into(), ip_of)),
                ("master-link-down-time", if has_synced { "0" } else { "-1000" }.into()),
            ];
            let down_since = watched.answered_at + self.deployment.failure_timeout;
            fields.extend(self.sees_down(host, replica).then(|| ("s-down-time", age(down_since))));
            watched.report.is_none_or(|it| it.is_announced).then(|| describe(replica, fields))
        };
        let describe_peer = |(&other, peer): (&Host, &Peer)| {
            let unanswered_for = age(peer.answered_at + Duration::from_millis(1100));
            let fields =
                [("last-hello-message", age(peer.greeted_at)), ("last-ping-sent", unanswered_for)];
            describe(
                other,
                [("runid", format!("{other:040x}"))].into_iter().chain(fields).collect(),
            )
        };
        match words {
            [b"SENTINEL", b"MYID"] => text(format!("{host:040x}")),
            [b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", _] => {
                Value::Array(vec![text(ip_of(sentinel.primary)), text(6379)])
            }
            [b"SENTINEL", b"MASTER", _] => {
                let fields = vec![
                    ("config-epoch", sentinel.epoch.to_string()),
                    ("role-reported", "master".into()),
                    ("role-reported-time", age(sentinel.named_at)),
                    ("num-slaves", replicas().count().to_string()),
                    ("num-other-sentinels", sentinel.peers.len().to_string()),
                    ("quorum", QUORUM.to_string()),
                    (
                        "down-after-milliseconds",
                        self.deployment.failure_timeout.as_millis().to_string(),
                    ),
                ];
                describe(sentinel.primary, fields)
            }
            [b"SENTINEL", b"REPLICAS", _] => {
                Value::Array(replicas().filter_map(describe_replica).collect())
            }
            [b"SENTINEL", b"SENTINELS", _] => {
                Value::Array(sentinel.peers.iter().map(describe_peer).collect())
            }
            [b"SENTINEL", b"CKQUORUM", _] => {
                let is_usable =
                    |it: &&Peer| self.now - it.answered_at < self.deployment.failure_timeout;
                let usable = 1 + sentinel.peers.values().filter(is_usable).count();
                if 2 * usable > sentinel.peers.len() + 1 {
                    text("OK")
                } else {
                    Value::Error("NOQUORUM".into())
                }
            }
            _ => Value::Error("ERR unknown command".into()),
        }
    }
}
