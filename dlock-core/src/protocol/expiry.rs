//! Expiry for keys that have no TTL, because a server could evict them if they had. Each is listed in
//! one sorted set, under a time at which some client is to look whether it has run out.
//!
//! A member is a time and some keys, each after its length. Only a look takes one off the list. A
//! release cannot, since a copy of its acquire may arrive later and make the key again.

use super::{Action, Op, script};
use crate::backend::{Command, Value};

/// These two bound a step of a sweep, and keep its commands under 4,000 arguments.
const KEYS_PER_MEMBER: usize = 16;
pub(crate) const MEMBERS_PER_STEP: usize = 100;
/// Times are rounded up to this, so that a key in constant use has few members.
const GRAIN_MS: u64 = 1_000;
/// A key whose renewals come more often than this is never looked at.
const AFTER_RENEWAL_MS: u64 = 10_500;

/// When to look at some keys, and which.
pub(crate) struct Listing {
    at_ms: u64,
    member: Vec<u8>,
}

/// Why a request can leave its key with no TTL.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    /// It makes what outlives its writer. That never has a TTL, since the server may be told to
    /// evict while no client is there to see it.
    Outlives,
    Creates,
    /// It takes the TTL off a key from before the server had a limit.
    Renews,
}

/// `has_no_ttl` is whether ordinary holds go without one on this server.
pub(crate) fn reason(op: &Op, has_no_ttl: bool) -> Option<Reason> {
    match op.action {
        _ if op.lock.kind.is_foreign() => None,
        Action::Detach(_) | Action::Record(_) | Action::SetLimit(_) => Some(Reason::Outlives),
        // These end a ticket, and its key is still listed under that ticket's end.
        Action::Resume { .. } | Action::Revoke(_) => Some(Reason::Outlives),
        Action::Leave(_) | Action::Peek(_) => None,
        Action::Keep { .. } => has_no_ttl.then_some(Reason::Renews),
        _ => has_no_ttl.then_some(Reason::Creates),
    }
}

/// Lists `keys` for a look after `after_ms`.
pub(crate) fn listings(after_ms: u64, keys: &[&str]) -> impl Iterator<Item = Listing> {
    let at_ms = (after_ms + 1).next_multiple_of(GRAIN_MS);
    keys.chunks(KEYS_PER_MEMBER).map(move |keys| Listing { at_ms, member: member(at_ms, keys) })
}

/// Each renewal of a key puts off the same member.
pub(crate) fn renewal(now_ms: u64, key: &str) -> Listing {
    Listing { at_ms: now_ms + AFTER_RENEWAL_MS, member: member(0, &[key]) }
}

fn member(time_ms: u64, keys: &[&str]) -> Vec<u8> {
    let mut member = time_ms.to_le_bytes().to_vec();
    for key in keys {
        member.extend((key.len() as u16).to_le_bytes());
        member.extend(key.bytes());
    }
    member
}

pub(crate) fn keys_of(member: &[u8]) -> impl Iterator<Item = &str> {
    let mut rest = member.get(size_of::<u64>()..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
        str::from_utf8(rest.split_off(..length.into())?).ok()
    })
}

fn with_listings(command: Command, listings: &[Listing]) -> Command {
    listings.iter().fold(command, |command, it| command.number(it.at_ms).arg(&it.member))
}

/// A full server refuses a bare `ZADD`, and lets a script write once it has deleted. The script goes
/// whole, since one that the server lacked would be sent again after the key was made.
pub(crate) fn add(
    set: &str,
    listings: &[Listing],
    even_if_full: bool,
) -> impl Iterator<Item = Command> {
    const ADD: &str = "redis.call('ZREM', KEYS[1], '') redis.call('ZADD', KEYS[1], unpack(ARGV))";
    listings.chunks(1000).map(move |listings| {
        let command = if even_if_full {
            Command::new("EVAL").arg(ADD).number(1)
        } else {
            Command::new("ZADD")
        };
        with_listings(command.arg(set), listings)
    })
}

/// Reads one member that is due, if there is any.
pub(crate) fn first_due(set: &str, now_ms: u64) -> Command {
    let command = Command::new("ZRANGEBYSCORE").arg(set).arg("-inf").number(now_ms);
    command.arg("LIMIT").number(0).number(1)
}

/// Replaces the members that are `done` by what is still `alive`, and claims the next that are due.
pub(crate) fn step(set: &str, done: &[Vec<u8>], alive: &[Listing], claims: usize) -> Command {
    let command = script::SWEEP.call(1, set.len()).arg(set);
    let command = command.number(claims as u64).number(done.len() as u64);
    with_listings(done.iter().fold(command, Command::arg), alive)
}

/// Deletes those of the keys that have run out. They must be able to share a call.
pub(crate) fn expire(keys: &[&str]) -> Command {
    keys.iter().fold(script::EXPIRE.call(keys.len(), 0), Command::arg)
}

/// When each key will run out, or 0 if it is gone.
pub(crate) fn read_expiries(reply: &Value) -> Option<Vec<u64>> {
    reply.as_array()?.iter().map(|ms| ms.as_count().filter(|ms| *ms < 1 << 53)).collect()
}
