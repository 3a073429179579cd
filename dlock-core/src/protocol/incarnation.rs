//! Behind a proxy that shards, each slot in use has an incarnation: a number that changes whenever
//! the slot may have lost data. The term's record, on a shard of its own, lists the first that it met.

use super::keys::Keyspace;
use super::script;
use super::term::TermId;
use crate::backend::{Command, Value};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Incarnation {
    pub(crate) number: u64,
    /// The shard's `run_id`. If it hides that, the number changes only when the slot is emptied.
    pub(crate) run: String,
    /// The history that the shard followed until it was promoted.
    pub(crate) followed: String,
}

impl Incarnation {
    /// Brings its script along, since each shard has a cache of its own.
    pub(crate) fn read(keyspace: &Keyspace, slot: u16) -> Command {
        script::INCARNATION.with_source(&Self::read_again(keyspace, slot))
    }

    /// Fails if the shard has lost its scripts since [`Self::read`].
    pub(crate) fn read_again(keyspace: &Keyspace, slot: u16) -> Command {
        let key = keyspace.term_in(slot);
        script::INCARNATION.call(1, key.len()).arg(key)
    }

    pub(crate) fn decode(reply: Value) -> Result<Self> {
        let reply = reply.into_result()?;
        let read = || {
            let [number, run, followed] = reply.as_array()? else { return None };
            let (run, followed) = (run.as_str()?.into(), followed.as_str()?.into());
            Some(Self { number: number.as_count()?, run, followed })
        };
        read().ok_or_else(|| Error::unexpected_reply("a look at a shard"))
    }

    /// Each reply is the number that `term` lists for a slot: the one found, unless it had another.
    pub(crate) fn enlist(record_key: &str, term: TermId, found: &[(u16, Self)]) -> Vec<Command> {
        let call = |(slot, it): &(u16, Self)| {
            let call = script::ENLIST.call(1, record_key.len()).arg(record_key);
            call.arg(format!("{term:x} ")).number((*slot).into()).number(it.number)
        };
        let mut calls = found.iter().map(call);
        // They all go to one shard, so only the first has to bring the script.
        let first = calls.next().map(|call| script::ENLIST.with_source(&call));
        first.into_iter().chain(calls).collect()
    }
}
