//! Keys, with their expiry and eviction.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) type Hash = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Debug)]
pub(super) enum Data {
    String(Vec<u8>),
    Hash(Hash),
    /// With whole numbers for scores.
    SortedSet(BTreeMap<Vec<u8>, i64>),
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub(super) data: Data,
    /// In ms since the Unix epoch.
    pub(super) expires_at: Option<i64>,
}

/// What a server does when it is over its memory limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// It refuses commands that add data, as under `noeviction`.
    Never,
    /// It removes keys that have an expiry, the soonest first, as under `volatile-ttl`.
    Volatile,
    /// It removes any key, as under the `allkeys` policies.
    AllKeys,
}

/// One key's new state.
#[derive(Clone, Debug)]
pub struct Change {
    key: Vec<u8>,
    item: Option<Arc<Item>>,
}

impl Change {
    /// The key that has changed.
    pub fn key(&self) -> &[u8] {
        &self.key
    }
}

/// All keys at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot(BTreeMap<Vec<u8>, Arc<Item>>);

#[derive(Default)]
pub(super) struct Store {
    /// Shared with snapshots and changes until they are written to.
    items: BTreeMap<Vec<u8>, Arc<Item>>,
    by_expiry: BTreeSet<(i64, Vec<u8>)>,
    written: Option<BTreeSet<Vec<u8>>>,
    pub(super) limit: Option<(usize, Eviction)>,
}

impl Store {
    pub(super) fn get(&self, key: &[u8]) -> Option<&Item> {
        self.items.get(key).map(|item| &**item)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.items.keys().map(Vec::as_slice)
    }

    /// The key's data, which is made if there is none. Its expiry stays.
    pub(super) fn data_mut(&mut self, key: &[u8], empty: Data) -> &mut Data {
        self.mark_written(key);
        let item = self.items.entry(key.into());
        &mut Arc::make_mut(item.or_insert(Arc::new(Item { data: empty, expires_at: None }))).data
    }

    pub(super) fn set_expiry(&mut self, key: &[u8], expires_at: Option<i64>) {
        if let Some(mut item) = self.replace(key, None) {
            Arc::make_mut(&mut item).expires_at = expires_at;
            self.replace(key, Some(item));
        }
    }

    pub(super) fn replace(&mut self, key: &[u8], item: Option<Arc<Item>>) -> Option<Arc<Item>> {
        let expires_at = item.as_ref().and_then(|item| item.expires_at);
        let old = match item {
            Some(item) => self.items.insert(key.into(), item),
            None => Some(self.items.remove(key)?),
        };
        if let Some(at) = old.as_ref().and_then(|old| old.expires_at) {
            self.by_expiry.remove(&(at, key.into()));
        }
        self.by_expiry.extend(expires_at.map(|at| (at, key.into())));
        self.mark_written(key);
        old
    }

    pub(super) fn clear(&mut self) {
        while let Some(key) = self.items.keys().next().cloned() {
            self.replace(&key, None);
        }
    }

    /// A key lasts through the millisecond of its expiry.
    pub(super) fn expire(&mut self, now_ms: i64) {
        while let Some((_, key)) = self.by_expiry.first().filter(|(at, _)| *at < now_ms).cloned() {
            self.replace(&key, None);
        }
    }

    /// Evicts what the policy allows, and returns whether the store is then within its limit.
    pub(super) fn make_room(&mut self) -> bool {
        let Some((limit, eviction)) = self.limit else { return true };
        let mut used: usize = self.items.iter().map(|(key, item)| key.len() + item.size()).sum();
        while used > limit {
            let victim = match eviction {
                Eviction::Never => None,
                Eviction::Volatile => self.by_expiry.first().map(|(_, key)| key),
                Eviction::AllKeys => self.items.keys().next(),
            };
            let Some(key) = victim.cloned() else { return false };
            used -= key.len() + self.replace(&key, None).map_or(0, |item| item.size());
        }
        true
    }

    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        let written = self.written.replace(BTreeSet::new()).unwrap_or_default();
        written.into_iter().map(|key| Change { item: self.items.get(&key).cloned(), key }).collect()
    }

    pub(super) fn apply(&mut self, change: &Change) {
        self.replace(&change.key, change.item.clone());
    }

    pub(super) fn export(&mut self, key: &[u8]) -> Change {
        Change { key: key.into(), item: self.replace(key, None) }
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot(self.items.clone())
    }

    pub(super) fn restore(&mut self, snapshot: &Snapshot) {
        self.clear();
        snapshot.0.iter().for_each(|(key, item)| _ = self.replace(key, Some(item.clone())));
    }

    fn mark_written(&mut self, key: &[u8]) {
        if let Some(written) = self.written.as_mut().filter(|written| !written.contains(key)) {
            written.insert(key.into());
        }
    }
}

impl Item {
    fn size(&self) -> usize {
        match &self.data {
            Data::String(bytes) => bytes.len(),
            Data::SortedSet(set) => set.keys().map(|member| member.len() + 8).sum(),
            Data::Hash(hash) => hash.iter().map(|(field, value)| field.len() + value.len()).sum(),
        }
    }
}
