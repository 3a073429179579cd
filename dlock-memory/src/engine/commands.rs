//! The commands that dlock sends, and those on strings and hashes that a fenced write is likely to.

use std::sync::Arc;

use dlock_core::backend::Channel;

use super::reply::{Reply, Result};
use super::store::{Data, Hash, Item};
use super::{Engine, Message, glob};

pub(super) const WRONG_TYPE: &str =
    "WRONGTYPE Operation against a key holding the wrong kind of value";
const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";
const SYNTAX: &str = "ERR syntax error";

/// What a command may do to the data, which decides where it is refused.
#[derive(PartialEq)]
enum Effect {
    Reads,
    Writes,
    Grows,
}

fn effect_of(name: &[u8]) -> Effect {
    match name {
        b"DEL" | b"UNLINK" | b"ZREM" | b"HDEL" | b"EXPIRE" | b"PEXPIRE" | b"PEXPIREAT"
        | b"PERSIST" | b"FLUSHALL" => Effect::Writes,
        b"SET" | b"ZADD" | b"INCR" | b"DECR" | b"INCRBY" | b"DECRBY" | b"HSET" | b"HSETNX"
        | b"HINCRBY" => Effect::Grows,
        _ => Effect::Reads,
    }
}

impl Engine {
    pub(super) fn execute(&mut self, words: &[&[u8]]) -> Result {
        let (name, arguments) = words.split_first().ok_or("ERR a command needs a name")?;
        let name = name.to_ascii_uppercase();
        match effect_of(&name) {
            Effect::Reads => self.read(&name, arguments),
            _ if self.is_read_only => {
                Err("READONLY You can't write against a read only replica.".into())
            }
            Effect::Grows if self.is_full => {
                Err("OOM command not allowed when used memory > 'maxmemory'.".into())
            }
            _ => {
                self.is_full = false;
                self.write(&name, arguments)
            }
        }
    }

    fn read(&mut self, name: &[u8], arguments: &[&[u8]]) -> Result {
        Ok(match (name, arguments) {
            (b"PING", []) => Reply::Status("PONG".into()),
            (b"TIME", []) => Reply::Array(vec![
                Reply::text(self.now.as_secs()),
                Reply::text(self.now.subsec_micros()),
            ]),
            (b"DBSIZE", []) => Reply::count(self.store.keys().count()),
            (b"EXISTS", [_, ..]) => {
                Reply::count(arguments.iter().filter(|key| self.has_key(key)).count())
            }
            (b"PTTL", [key]) => Reply::Int(
                self.store
                    .get(key)
                    .map_or(-2, |item| item.expires_at.map_or(-1, |at| at - self.now_ms())),
            ),
            (b"GET", [key]) => Reply::or_nil(self.string(key)?),
            (b"HGET", [key, field]) => Reply::or_nil(self.hash(key)?.get(*field)),
            (b"HEXISTS", [key, field]) => Reply::Int(self.hash(key)?.contains_key(*field).into()),
            (b"HLEN", [key]) => Reply::count(self.hash(key)?.len()),
            (b"HMGET", [key, fields @ ..]) if !fields.is_empty() => {
                let hash = self.hash(key)?;
                Reply::Array(fields.iter().map(|field| Reply::or_nil(hash.get(*field))).collect())
            }
            (b"HSCAN", [key, _cursor, b"COUNT", _]) => Reply::Array(vec![
                Reply::or_nil(Some(&b"0".to_vec())),
                self.read(b"HGETALL", &[key])?,
            ]),
            (b"HGETALL", [key]) => {
                let pairs = self.hash(key)?.iter().flat_map(|(field, value)| [field, value]);
                Reply::Array(pairs.cloned().map(Reply::Bytes).collect())
            }
            (b"ZRANGEBYSCORE", [key, b"-inf", highest, b"LIMIT", b"0", count]) => {
                self.lowest_members(key, integer(highest)?, integer(count)?)?
            }
            (b"SCAN", [_cursor, options @ ..]) => self.scan(options)?,
            (b"PUBLISH" | b"SPUBLISH", [channel, payload]) => {
                self.publish(&channel_named(channel, name == b"SPUBLISH"), payload)
            }
            (b"PUBSUB", [question, rest @ ..]) => {
                self.pubsub(&question.to_ascii_uppercase(), rest)?
            }
            _ => return Err(unknown(name)),
        })
    }

    fn pubsub(&self, name: &[u8], arguments: &[&[u8]]) -> Result {
        Ok(match (name, arguments) {
            (b"NUMSUB" | b"SHARDNUMSUB", channels) => {
                let counted = |channel: &&[u8]| {
                    let listeners =
                        self.subscribers.get(&channel_named(channel, name != b"NUMSUB"));
                    [
                        Reply::Bytes(channel.to_vec()),
                        Reply::count(listeners.map_or(0, |all| all.len())),
                    ]
                };
                Reply::Array(channels.iter().flat_map(counted).collect())
            }
            (b"CHANNELS", [pattern]) => {
                let names = self.channels().filter(|it| !it.sharded).map(|it| &it.name);
                let names = names.filter(|name| glob::matches(pattern, name.as_bytes()));
                Reply::Array(names.map(Reply::text).collect())
            }
            _ => return Err(unknown(name)),
        })
    }

    fn write(&mut self, name: &[u8], arguments: &[&[u8]]) -> Result {
        Ok(match (name, arguments) {
            (b"FLUSHALL", []) => {
                self.store.clear();
                Reply::ok()
            }
            (b"DEL" | b"UNLINK", [_, ..]) => Reply::count(
                arguments.iter().filter_map(|key| self.store.replace(key, None)).count(),
            ),
            (b"EXPIRE", [key, seconds]) => {
                self.expire_in(key, integer(seconds)?.saturating_mul(1000))
            }
            (b"PEXPIRE", [key, ms]) => self.expire_in(key, integer(ms)?),
            (b"PEXPIREAT", [key, at]) => {
                self.expire_in(key, integer(at)?.saturating_sub(self.now_ms()))
            }
            (b"PERSIST", [key]) => {
                let had_expiry = self.store.get(key).is_some_and(|item| item.expires_at.is_some());
                self.store.set_expiry(key, None);
                Reply::Int(had_expiry.into())
            }
            (b"SET", [key, value, options @ ..]) => self.set(key, value, options)?,
            (b"ZADD", [key, pairs @ ..]) if !pairs.is_empty() && pairs.len() % 2 == 0 => {
                self.add_members(key, pairs)?
            }
            (b"ZREM", [key, members @ ..]) if !members.is_empty() => {
                self.remove_members(key, members)?
            }
            (b"INCR", [key]) => self.add(key, 1)?,
            (b"DECR", [key]) => self.add(key, -1)?,
            (b"INCRBY", [key, step]) => self.add(key, integer(step)?)?,
            (b"DECRBY", [key, step]) => self.add(key, integer(step)?.saturating_neg())?,
            (b"HSETNX", [key, field, _]) if self.hash(key)?.contains_key(*field) => Reply::Int(0),
            (b"HSETNX", [_, _, _]) => self.write(b"HSET", arguments)?,
            (b"HSET", [key, pairs @ ..]) if !pairs.is_empty() && pairs.len() % 2 == 0 => {
                let hash = self.hash_mut(key)?;
                let replaced =
                    pairs.chunks(2).map(|pair| hash.insert(pair[0].into(), pair[1].into()));
                Reply::count(replaced.filter(Option::is_none).count())
            }
            (b"HINCRBY", [key, field, step]) => {
                let step = integer(step)?;
                let sum = sum(self.hash(key)?.get(*field), step)?;
                self.hash_mut(key)?.insert(field.to_vec(), sum.to_string().into());
                Reply::Int(sum)
            }
            (b"HDEL", [key, fields @ ..]) if !fields.is_empty() => {
                self.delete_fields(key, fields)?
            }
            _ => return Err(unknown(name)),
        })
    }

    fn string(&self, key: &[u8]) -> Result<Option<&Vec<u8>>> {
        match self.store.get(key).map(|item| &item.data) {
            None => Ok(None),
            Some(Data::String(bytes)) => Ok(Some(bytes)),
            Some(_) => Err(WRONG_TYPE.into()),
        }
    }

    fn hash(&self, key: &[u8]) -> Result<&Hash> {
        static EMPTY: Hash = Hash::new();
        match self.store.get(key).map(|item| &item.data) {
            None => Ok(&EMPTY),
            Some(Data::Hash(hash)) => Ok(hash),
            Some(_) => Err(WRONG_TYPE.into()),
        }
    }

    fn hash_mut(&mut self, key: &[u8]) -> Result<&mut Hash> {
        match self.store.data_mut(key, Data::Hash(Hash::new())) {
            Data::Hash(hash) => Ok(hash),
            _ => Err(WRONG_TYPE.into()),
        }
    }

    fn delete_fields(&mut self, key: &[u8], fields: &[&[u8]]) -> Result {
        // Deleting nothing is no write, and so gives a `WAIT` nothing to wait for.
        let hash = self.hash(key)?;
        if !fields.iter().any(|field| hash.contains_key(*field)) {
            return Ok(Reply::Int(0));
        }
        let hash = self.hash_mut(key)?;
        let deleted = fields.iter().filter_map(|field| hash.remove(*field)).count();
        if hash.is_empty() {
            self.store.replace(key, None);
        }
        Ok(Reply::count(deleted))
    }

    fn expire_in(&mut self, key: &[u8], ms: i64) -> Reply {
        let exists = self.has_key(key);
        if ms > 0 {
            self.store.set_expiry(key, Some(self.now_ms().saturating_add(ms)));
        } else {
            self.store.replace(key, None);
        }
        Reply::Int(exists.into())
    }

    fn set(&mut self, key: &[u8], value: &[u8], options: &[&[u8]]) -> Result {
        let has = |option: &&str| options.iter().any(|it| it.eq_ignore_ascii_case(option.as_ref()));
        let rivals = [&["NX", "XX"][..], &["EX", "PX", "KEEPTTL"]];
        if rivals.iter().any(|options| options.iter().copied().filter(has).count() > 1) {
            return Err(SYNTAX.into());
        }
        let (mut must_exist, mut expires_at, mut reply) = (None, None, None);
        let mut options = options.iter();
        while let Some(option) = options.next() {
            match &option.to_ascii_uppercase()[..] {
                b"NX" => must_exist = Some(false),
                b"XX" => must_exist = Some(true),
                b"GET" => reply = Some(Reply::or_nil(self.string(key)?)),
                b"KEEPTTL" => expires_at = self.store.get(key).and_then(|item| item.expires_at),
                unit @ (b"EX" | b"PX") => {
                    let amount = integer(options.next().ok_or(SYNTAX)?)?;
                    if amount <= 0 {
                        return Err("ERR invalid expire time in 'set' command".into());
                    }
                    let ms = amount.saturating_mul(if unit == b"EX" { 1000 } else { 1 });
                    expires_at = Some(self.now_ms().saturating_add(ms));
                }
                _ => return Err(SYNTAX.into()),
            }
        }
        if must_exist.is_some_and(|must_exist| must_exist != self.has_key(key)) {
            return Ok(reply.unwrap_or(Reply::Nil));
        }
        self.store
            .replace(key, Some(Arc::new(Item { data: Data::String(value.into()), expires_at })));
        Ok(reply.unwrap_or_else(Reply::ok))
    }

    fn add(&mut self, key: &[u8], step: i64) -> Result {
        let sum = sum(self.string(key)?, step)?;
        *self.store.data_mut(key, Data::String(Vec::new())) = Data::String(sum.to_string().into());
        Ok(Reply::Int(sum))
    }

    /// Gives all keys in one step, which `SCAN` may do whatever its `COUNT`.
    fn scan(&self, options: &[&[u8]]) -> Result {
        let mut keys: Vec<_> = self.store.keys().collect();
        for option in options.chunks(2) {
            match (&option[0].to_ascii_uppercase()[..], option.get(1).ok_or(SYNTAX)?) {
                (b"MATCH", pattern) => keys.retain(|key| glob::matches(pattern, key)),
                (b"TYPE", &b"hash") => keys.retain(|key| self.hash(key).is_ok()),
                (b"TYPE", &b"string") => keys.retain(|key| self.string(key).is_ok()),
                (b"COUNT", _) => {}
                _ => return Err(SYNTAX.into()),
            }
        }
        let keys = keys.into_iter().map(|key| Reply::Bytes(key.into())).collect();
        Ok(Reply::Array(vec![Reply::text(0), Reply::Array(keys)]))
    }

    fn publish(&mut self, channel: &Channel, payload: &[u8]) -> Reply {
        let before = self.messages.len();
        let message = |&to| Message { to, channel: channel.name.clone(), payload: payload.into() };
        self.messages.extend(self.subscribers.get(channel).into_iter().flatten().map(message));
        Reply::count(self.messages.len() - before)
    }
}

fn channel_named(name: &[u8], sharded: bool) -> Channel {
    Channel { name: String::from_utf8_lossy(name).into(), sharded }
}

/// Takes only the plain spelling, as Redis does: `+1` and `01` are no integers.
pub(super) fn integer(text: &[u8]) -> Result<i64> {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|_| !matches!(text, [b'+', ..] | [b'0', _, ..] | [b'-', b'0', ..]))
        .ok_or_else(|| NOT_AN_INTEGER.into())
}

fn sum(stored: Option<&Vec<u8>>, step: i64) -> Result<i64> {
    let stored = stored.map_or(Ok(0), |text| integer(text))?;
    stored.checked_add(step).ok_or_else(|| "ERR increment or decrement would overflow".into())
}

fn unknown(name: &[u8]) -> String {
    format!(
        "ERR unknown command '{}', or wrong arguments for it: the server in memory has only the \
         basic commands on strings and hashes",
        name.escape_ascii()
    )
}
