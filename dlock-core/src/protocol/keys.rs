//! The names of keys and channels, and their Cluster slots.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, OnceLock};

use super::{ClientId, Kind, Lock};
use crate::backend::Command;

pub(crate) const SLOTS: usize = 16384;

/// The part of a key that Cluster hashes in place of the whole.
pub(crate) fn hash_tag(key: &str) -> Option<&str> {
    let (tag, _) = key.split_once('{')?.1.split_once('}')?;
    (!tag.is_empty()).then_some(tag)
}

pub(crate) fn slot_of(key: &str) -> u16 {
    let hashed = hash_tag(key).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % SLOTS as u16
}

/// For each slot, the smallest number whose decimal digits hash to it.
static SLOT_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![u32::MAX; SLOTS];
    let (mut missing, mut number) = (SLOTS, 0_u32);
    while missing > 0 {
        let tag = &mut tags[usize::from(slot_of(&number.to_string()))];
        if *tag == u32::MAX {
            (*tag, missing) = (number, missing - 1);
        }
        number += 1;
    }
    tags
});

/// Which topology a client is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deployment {
    /// One address, with or without replicas.
    Plain,
    Sentinel,
    Cluster,
    Quorum,
}

/// Names everything that one client stores or listens to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Keyspace {
    pub(crate) prefix: String,
    pub(crate) deployment: Deployment,
    /// Whether its keys are spread over slots that cannot share a call, so that each needs a mark.
    pub(crate) is_sharded: bool,
    /// Whether its one address leads to several shards, of which a client sees none.
    pub(crate) is_behind_proxy: bool,
}

impl Keyspace {
    pub(crate) fn new(prefix: &str, deployment: Deployment) -> Self {
        let is_sharded = deployment == Deployment::Cluster;
        Self { prefix: prefix.into(), deployment, is_sharded, is_behind_proxy: false }
    }

    /// A prefix with a hash tag keeps its one mark there, which it shares with version 0.1.
    pub(crate) fn behind_proxy(&self) -> Self {
        let is_sharded = hash_tag(&self.prefix).is_none();
        Self { is_sharded, is_behind_proxy: true, ..self.clone() }
    }

    pub(crate) const LOCKS: &str = "lock:";
    /// Where dlock's own clients queue for a lock that is shared with Redisson.
    pub(crate) const REDISSON_QUEUES: &str = "redisson:";
    /// And for a plain lock. Its releases are announced on a channel of the same name.
    pub(crate) const PLAIN_QUEUES: &str = "plain:";

    /// Where a schedule keeps its last run, and when the next is due.
    pub(crate) const RUNS: &str = "runs:";

    pub(crate) fn lock(&self, family: &str, name: &str, kind: Kind) -> Arc<Lock> {
        let key = [&self.prefix, family, name].concat();
        let hint_channel = (self.deployment == Deployment::Quorum).then(|| key.clone());
        self.describe(key, name, kind, hint_channel)
    }

    /// The mutex `group:name`, which its holder knows as `name`.
    pub(crate) fn member(&self, group: &str, name: &str) -> Arc<Lock> {
        let mut lock = self.lock(Self::LOCKS, &[group, ":", name].concat(), Kind::Mutex);
        Arc::get_mut(&mut lock).into_iter().for_each(|lock| lock.name_at += group.len() + 1);
        lock
    }

    pub(crate) fn redisson_key(&self, name: &str) -> Arc<Lock> {
        let channel = if name.contains('{') {
            format!("redisson_lock__channel:{name}")
        } else {
            format!("redisson_lock__channel:{{{name}}}")
        };
        self.describe(name.into(), name, Kind::Redisson, Some(channel))
    }

    pub(crate) fn plain_key(&self, name: &str) -> Arc<Lock> {
        let channel = [&self.prefix, Self::PLAIN_QUEUES, name].concat();
        self.describe(name.into(), name, Kind::Plain, Some(channel))
    }

    fn describe(&self, key: String, name: &str, kind: Kind, hints: Option<String>) -> Arc<Lock> {
        Arc::new(Lock {
            digest: foldhash::fast::FixedState::default().hash_one(&key),
            name_at: key.len() - name.len(),
            full_name_at: key.len() - name.len(),
            slot: slot_of(&key),
            key: key.into(),
            kind,
            group: OnceLock::new(),
            hint_channel: hints.map(Into::into),
            is_on_quorum: self.deployment == Deployment::Quorum,
        })
    }

    /// The same for all slots whose keys can share a call.
    pub(crate) fn shard_of(&self, slot: u16) -> u16 {
        if self.is_sharded || self.is_behind_proxy { slot } else { 0 }
    }

    /// When each lock that has no TTL is next to be looked at.
    pub(crate) fn expiries(&self) -> String {
        format!("{}expiries", self.prefix)
    }

    /// A call that a server refuses if it shards.
    pub(crate) fn sharding_probe(&self) -> Command {
        let keys = match hash_tag(&self.prefix) {
            None => ["token", Self::LOCKS].map(|name| [&self.prefix, name].concat()),
            Some(_) => [0, 1].map(|slot| self.term_in(slot)),
        };
        keys.iter().fold(Command::new("EVAL").arg("return 0").number(2), Command::arg)
    }

    /// The high-water mark of the tokens of a server, or of one slot.
    pub(crate) fn write_mark(&self, slot: u16, out: &mut Vec<u8>) {
        self.write_in_slot("token", slot, out);
    }

    /// A client's wake-up channel is this, followed by its id.
    pub(crate) fn write_inbox_start(&self, slot: u16, out: &mut Vec<u8>) {
        self.write_in_slot("wake", slot, out);
        out.push(b':');
    }

    pub(crate) fn inbox(&self, slot: u16, client: &ClientId) -> String {
        let mut name = Vec::with_capacity(self.prefix.len() + 32);
        self.write_inbox_start(slot, &mut name);
        name.extend_from_slice(client);
        String::from_utf8(name).unwrap_or_default()
    }

    /// Where a client hears that one of its holds has been revoked. It is never sharded.
    pub(crate) fn revocations(&self, client: &ClientId) -> String {
        format!("{}revoked:{}", self.prefix, client.escape_ascii())
    }

    /// The record of a server's term. A Cluster node keeps it in one of its own slots.
    pub(crate) fn term(&self, slot: u16) -> String {
        match self.deployment {
            Deployment::Cluster => self.term_in(slot),
            _ => format!("{}term", self.prefix),
        }
    }

    /// What terms keep in this very slot: a Cluster node's record, or an incarnation behind a proxy.
    pub(crate) fn term_in(&self, slot: u16) -> String {
        let (prefix, tag) = (&self.prefix, SLOT_TAGS[usize::from(slot)]);
        match hash_tag(prefix) {
            // Every key under such a prefix is in one slot.
            Some(_) => format!("dlock:term:{{{tag}}}:{prefix}"),
            None => format!("{prefix}term:{{{tag}}}"),
        }
    }

    fn write_in_slot(&self, family: &str, slot: u16, out: &mut Vec<u8>) {
        out.extend_from_slice(self.prefix.as_bytes());
        out.extend_from_slice(family.as_bytes());
        if self.is_sharded {
            out.extend_from_slice(b":{");
            crate::backend::write_decimal(out, SLOT_TAGS[usize::from(slot)].into());
            out.push(b'}');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_match_the_cluster_specification() {
        assert_eq!(slot_of("123456789"), 0x31C3);
        assert_eq!(slot_of("a{123456789}b{c}"), 0x31C3);
        assert_ne!(slot_of("{}{123456789}"), 0x31C3);
    }

    #[test]
    fn a_record_can_be_in_any_slot_whatever_the_prefix() {
        for prefix in ["dlock:", "", "{shop}:", "}"] {
            let keyspace = Keyspace::new(prefix, Deployment::Cluster);
            assert_eq!([0, 16383].map(|slot| slot_of(&keyspace.term(slot))), [0, 16383]);
        }
    }

    #[test]
    fn the_mark_and_the_inbox_share_the_slot_of_any_name() {
        for prefix in ["dlock:", "", "{shop}:", "}"] {
            let keyspace = Keyspace::new(prefix, Deployment::Cluster);
            for name in ["a", "{", "}", "{}", "{a}", "}{", "{{a}}", "é{ü}"] {
                let slot = keyspace.lock(Keyspace::LOCKS, name, Kind::Mutex).slot;
                let mut mark = Vec::new();
                keyspace.write_mark(slot, &mut mark);
                assert_eq!(slot_of(str::from_utf8(&mark).unwrap()), slot);
                assert_eq!(slot_of(&keyspace.inbox(slot, b"0123456789abcdef")), slot);
            }
        }
    }
}
