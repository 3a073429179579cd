//! Which node of a Cluster serves which keys.

use std::ops::RangeInclusive;

use redis::{FromRedisValue, ParsingError, Value};

use crate::{Result, Server};

pub(super) const SLOTS: u16 = 16_384;

pub(crate) fn slot_of(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag(key).unwrap_or(key)) % SLOTS
}

fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[key.iter().position(|&byte| byte == b'{')? + 1..];
    Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
}

/// An entry of `CLUSTER SLOTS`, with nodes given by their ids.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SlotRange {
    pub slots: RangeInclusive<u16>,
    pub primary: String,
    pub replicas: Vec<String>,
}

/// One node's view of the Cluster, in an order that lets views be compared.
pub(super) fn slot_map(node: &Server) -> Result<Vec<SlotRange>> {
    let entries: Vec<Vec<Value>> = node.query(&["CLUSTER", "SLOTS"])?;
    let ranges = entries.iter().map(|entry| parse(entry)).collect::<Result<Vec<_>, _>>();
    let mut ranges = ranges.map_err(redis::RedisError::from)?;
    ranges.sort_by_key(|range| *range.slots.start());
    Ok(ranges)
}

fn parse(entry: &[Value]) -> Result<SlotRange, ParsingError> {
    let [first, last, primary, replicas @ ..] = entry else {
        return Err("a slot range has no primary".into());
    };
    let id = |node: &Value| match node.as_sequence() {
        Some([_host, _port, id, ..]) => String::from_redis_value_ref(id),
        _ => Err("a node has no id".into()),
    };
    let mut replicas = replicas.iter().map(id).collect::<Result<Vec<_>, _>>()?;
    replicas.sort();
    let slots = u16::from_redis_value_ref(first)?..=u16::from_redis_value_ref(last)?;
    Ok(SlotRange { slots, primary: id(primary)?, replicas })
}
