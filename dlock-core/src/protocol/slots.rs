//! Sets of Cluster slots. Outside Cluster, a server has all slots.

use serde::{Deserialize, Serialize};

use super::keys::SLOTS;

/// Ranges from a first to a last slot, in order, with a gap between any two.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Slots(Vec<(u16, u16)>);

impl Slots {
    pub(crate) fn all() -> Self {
        Self(vec![(0, SLOTS as u16 - 1)])
    }

    pub(crate) fn contains(&self, slot: u16) -> bool {
        let at = self.0.partition_point(|(_, last)| *last < slot);
        self.0.get(at).is_some_and(|(first, _)| *first <= slot)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn count(&self) -> usize {
        self.0.iter().map(|&(first, last)| (first..=last).len()).sum()
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        let overlaps = |&(first, last): &(u16, u16)| {
            let from = other.0.partition_point(|(_, end)| *end < first);
            let ranges = other.0[from..].iter().take_while(move |(start, _)| *start <= last);
            ranges.map(move |&(start, end)| (start.max(first), end.min(last)))
        };
        self.0.iter().flat_map(overlaps).collect()
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        Self::all().without(&Self::all().without(self).without(other))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        !self.intersection(other).is_empty()
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        let starts = [0].into_iter().chain(other.0.iter().map(|(_, last)| last.saturating_add(1)));
        let ends = other.0.iter().map(|(first, _)| *first).chain([SLOTS as u16]);
        let gaps = starts.zip(ends).filter(|(start, end)| start < end);
        self.intersection(&gaps.map(|(start, end)| (start, end - 1)).collect())
    }

    /// The first and the last slot of each range, in order.
    pub(crate) fn ends(&self) -> impl DoubleEndedIterator<Item = u16> {
        self.0.iter().flat_map(|&(first, last)| [first, last])
    }
}

/// From ranges that are in order.
impl FromIterator<(u16, u16)> for Slots {
    fn from_iter<T: IntoIterator<Item = (u16, u16)>>(ranges: T) -> Self {
        let mut joined: Vec<(u16, u16)> = Vec::new();
        for (first, last) in ranges {
            match joined.last_mut() {
                Some((_, end)) if first <= end.saturating_add(1) => *end = last.max(*end),
                _ => joined.push((first, last)),
            }
        }
        Self(joined)
    }
}
