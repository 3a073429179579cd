//! The data side of a server: keys, scripts and channels. It has no clock, network or threads, so
//! its host passes the time in and carries messages and changes out.

mod commands;
mod glob;
mod lua;
mod packing;
mod reply;
mod sorted_sets;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dlock_core::Value;
use dlock_core::backend::Channel;

use self::lua::Script;
use self::reply::Reply;
use self::store::Store;
pub use self::store::{Change, Eviction, Snapshot};

/// The host's number for a connection that listens on channels.
pub type Subscriber = u64;

/// A published message, for the host to deliver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Who listens.
    pub to: Subscriber,
    /// The channel's name.
    pub channel: String,
    /// What was published.
    pub payload: Vec<u8>,
}

/// One database. Commands about the server itself, such as `INFO` and `WAIT`, are the host's.
#[derive(Default)]
pub struct Engine {
    store: Store,
    scripts: BTreeMap<Vec<u8>, Arc<Script>>,
    subscribers: BTreeMap<Channel, BTreeSet<Subscriber>>,
    messages: Vec<Message>,
    is_read_only: bool,
    /// Since the Unix epoch. It stands still during a command.
    now: Duration,
    /// Until a script has written, since a full server lets it finish after that.
    is_full: bool,
}

impl Engine {
    /// Runs one command, whose first word is its name, at `now` since the Unix epoch.
    pub fn run(&mut self, now: Duration, words: &[&[u8]]) -> Value {
        self.advance(now);
        self.is_full = !self.store.make_room();
        let reply = match words {
            [name, source, rest @ ..] if name.eq_ignore_ascii_case(b"EVAL") => {
                Script::compile(source).and_then(|script| {
                    self.scripts.insert(script.sha().into(), script.clone());
                    script.run(self, rest)
                })
            }
            [name, sha, rest @ ..] if name.eq_ignore_ascii_case(b"EVALSHA") => {
                let script = self.scripts.get(&sha.to_ascii_lowercase()).cloned();
                let script = script.ok_or("NOSCRIPT No matching script. Please use EVAL.".into());
                script.and_then(|script| script.run(self, rest))
            }
            _ => self.execute(words),
        };
        reply.unwrap_or_else(Reply::Error).into()
    }

    /// Sets the time, and removes the keys that have expired by then.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        self.store.expire(self.now_ms());
    }

    /// Starts to keep messages on `channel` for `subscriber`.
    pub fn subscribe(&mut self, subscriber: Subscriber, channel: &Channel) {
        self.subscribers.entry(channel.clone()).or_default().insert(subscriber);
    }

    /// Ends those of a subscriber's subscriptions that `is_ended` picks.
    pub fn unsubscribe(&mut self, subscriber: Subscriber, is_ended: impl Fn(&Channel) -> bool) {
        self.subscribers.retain(|channel, subscribers| {
            if is_ended(channel) {
                subscribers.remove(&subscriber);
            }
            !subscribers.is_empty()
        });
    }

    /// The channels that have a subscriber.
    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.subscribers.keys()
    }

    /// What has been published since the last call, in order.
    pub fn take_messages(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.messages)
    }

    /// Every key, in order.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.store.keys()
    }

    /// Whether the key exists.
    pub fn has_key(&self, key: &[u8]) -> bool {
        self.store.get(key).is_some()
    }

    /// Refuses writes from now on, as a replica does, or takes them again.
    pub fn set_read_only(&mut self, is_read_only: bool) {
        self.is_read_only = is_read_only;
    }

    /// Limits the bytes of keys and values, and says what goes when there are more. `None` lifts
    /// the limit.
    pub fn limit_memory(&mut self, limit: Option<(usize, Eviction)>) {
        self.store.limit = limit;
    }

    /// Forgets every script, as `SCRIPT FLUSH` does.
    pub fn flush_scripts(&mut self) {
        self.scripts.clear();
    }

    /// The keys that have been written since the last call, for a replica to [`apply`](Self::apply).
    /// They are only tracked from the first call on.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.store.take_changes()
    }

    /// Takes on a key as another engine has it.
    pub fn apply(&mut self, change: &Change) {
        self.store.apply(change);
    }

    /// Removes a key, for another engine to [`apply`](Self::apply).
    pub fn export(&mut self, key: &[u8]) -> Change {
        self.store.export(key)
    }

    /// A copy of all keys.
    pub fn snapshot(&self) -> Snapshot {
        self.store.snapshot()
    }

    /// Replaces all keys.
    pub fn restore(&mut self, snapshot: &Snapshot) {
        self.store.restore(snapshot);
    }

    fn now_ms(&self) -> i64 {
        self.now.as_millis() as i64
    }
}
