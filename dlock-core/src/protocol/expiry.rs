//! Expiry on a server that evicts keys with a TTL. No key of ours has one there, so each is listed in
//! one sorted set, under the time at which a client should look whether it has run out.
//!
//! A member is 24 bytes that tell it from others on the same key, and then the key. A release so
//! removes its own member only, whoever has taken the lock since.

use super::batch::millis;
use super::{Action, EntryId, Op, script};
use crate::backend::{Command, Value};

/// The latest that a new entry is looked at. A waiter's runs out long before its lease.
const FIRST_LOOK_MS: u64 = 10_000;
/// And the earliest. A key is listed at 0, its script is sent again after a `NOSCRIPT` and makes it at 2,
/// and a look at 1 would have found nothing and taken it off the list.
pub(crate) const EARLIEST_LOOK_MS: u64 = 3_000;
const ID_BYTES: usize = 24;

pub(crate) type Member = Vec<u8>;

pub(crate) fn member(id: EntryId, key: &str) -> Member {
    [&id.to_bytes(), key.as_bytes()].concat()
}

/// For a key that has been looked at. Clients that do so together make the same member.
pub(crate) fn member_until(expires_ms: u64, key: &str) -> Member {
    member(EntryId { client: [0; 16], number: expires_ms }, key)
}

pub(crate) fn key_of(member: &[u8]) -> Option<&str> {
    str::from_utf8(member.get(ID_BYTES..)?).ok()
}

/// The member for an operation that can make a key, and in how many ms to look at that. A renewal
/// counts, since it takes the TTL off a key from before the server began to evict.
pub(crate) fn listing(op: &Op) -> Option<(u64, Member)> {
    let (Action::Acquire { spec, .. }
    | Action::Keep { spec, .. }
    | Action::Resume { spec, .. }
    | Action::Reclaim { spec, .. }
    | Action::Install { spec, .. }) = &op.action
    else {
        return None;
    };
    Some((
        millis(spec.lease).clamp(EARLIEST_LOOK_MS, FIRST_LOOK_MS),
        member(op.entry, &op.lock.key),
    ))
}

/// Lists members, each with its time on the server's clock.
pub(crate) fn add(set: &str, members: &[(u64, Member)]) -> Command {
    members.iter().fold(Command::new("ZADD").arg(set), |command, (at_ms, member)| {
        command.number(*at_ms).arg(member)
    })
}

pub(crate) fn remove(set: &str, members: &[Member]) -> Command {
    members.iter().fold(Command::new("ZREM").arg(set), Command::arg)
}

pub(crate) fn read_due(set: &str, now_ms: u64, most: usize) -> Command {
    Command::new("ZRANGEBYSCORE")
        .arg(set)
        .arg("-inf")
        .number(now_ms)
        .arg("LIMIT")
        .number(0)
        .number(most as u64)
}

/// Deletes the key if it has run out.
pub(crate) fn expire(key: &str) -> Command {
    script::EXPIRE.call(1, key.len()).arg(key)
}

/// When the key will run out; `None` if it is gone, or has a TTL.
pub(crate) fn read_expiry(reply: &Value) -> Option<u64> {
    reply.as_count().filter(|ms| *ms > 0)
}
