//! The three commands on sorted sets that dlock sends to a server that evicts.

use std::collections::BTreeMap;

use super::Engine;
use super::commands::{WRONG_TYPE, integer};
use super::reply::{Reply, Result};
use super::store::Data;

type SortedSet = BTreeMap<Vec<u8>, i64>;

impl Engine {
    pub(super) fn add_members(&mut self, key: &[u8], pairs: &[&[u8]]) -> Result {
        let scored = pairs.chunks_exact(2).map(|pair| Ok((pair[1].to_vec(), integer(pair[0])?)));
        let scored = scored.collect::<Result<Vec<_>>>()?;
        let set = self.sorted_set_mut(key)?;
        Ok(Reply::count(
            scored
                .into_iter()
                .filter(|(member, score)| set.insert(member.clone(), *score).is_none())
                .count(),
        ))
    }

    pub(super) fn remove_members(&mut self, key: &[u8], members: &[&[u8]]) -> Result {
        let set = self.sorted_set_mut(key)?;
        let removed = members.iter().filter_map(|member| set.remove(*member)).count();
        if set.is_empty() {
            self.store.replace(key, None);
        }
        Ok(Reply::count(removed))
    }

    /// The first `count` members whose score is at most `highest`.
    pub(super) fn lowest_members(&self, key: &[u8], highest: i64, count: i64) -> Result {
        let mut members: Vec<_> = match self.store.get(key).map(|item| &item.data) {
            None => Vec::new(),
            Some(Data::SortedSet(set)) => {
                set.iter().filter(|(_, score)| **score <= highest).collect()
            }
            Some(_) => return Err(WRONG_TYPE.into()),
        };
        members.sort_by_key(|(_, score)| **score);
        members.truncate(count.try_into().unwrap_or(usize::MAX));
        Ok(Reply::Array(
            members.into_iter().map(|(member, _)| Reply::Bytes(member.clone())).collect(),
        ))
    }

    fn sorted_set_mut(&mut self, key: &[u8]) -> Result<&mut SortedSet> {
        match self.store.data_mut(key, Data::SortedSet(SortedSet::new())) {
            Data::SortedSet(set) => Ok(set),
            _ => Err(WRONG_TYPE.into()),
        }
    }
}
