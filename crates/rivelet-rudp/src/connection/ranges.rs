//! Sets of packet numbers, whose cost follows the number of gaps and not of packets.

use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};

/// Each range's end by its start. No two overlap or touch.
#[derive(Default)]
pub(super) struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    /// Adds `range`, and shows `added` each part of it that is new, in order.
    pub(super) fn insert(&mut self, range: Range<u64>, mut added: impl FnMut(Range<u64>)) {
        let (start, mut end) = match self.0.range(..=range.start).next_back() {
            Some((&start, &end)) if end >= range.start => (start, end),
            _ => (range.start, range.start),
        };
        if end >= range.end {
            return;
        }
        while let Some((&next_start, &next_end)) = self.0.range(end..).next()
            && next_start <= range.end
        {
            added(end..next_start);
            self.0.remove(&next_start);
            end = next_end;
        }
        if end < range.end {
            added(end..range.end);
        }
        self.0.insert(start, end.max(range.end));
    }

    /// Forgets the ranges that lie wholly below `number`.
    pub(super) fn remove_below(&mut self, number: u64) {
        while let Some(first) = self.0.first_entry()
            && *first.get() <= number
        {
            first.remove();
        }
    }

    pub(super) fn starting_in(
        &self,
        starts: impl RangeBounds<u64>,
    ) -> impl DoubleEndedIterator<Item = Range<u64>> + Clone {
        self.0.range(starts).map(|(&start, &end)| start..end)
    }

    /// An emptied map keeps a node.
    pub(super) fn shrink(&mut self) {
        if self.0.is_empty() {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This is what keeps acknowledgements that repeat a range from costing its length each.
    #[test]
    fn each_number_is_new_exactly_once() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut set, mut model) = (RangeSet::default(), [false; 120]);
            for _ in 0..40 {
                let start = random.u64(..100);
                let range = start..start + random.u64(..12);
                let expected = Vec::from_iter(range.clone().filter(|&n| !model[n as usize]));
                let mut added = Vec::new();
                set.insert(range.clone(), |new| added.extend(new));
                assert_eq!(added, expected);
                model[range.start as usize..range.end as usize].fill(true);
                let ranges = Vec::from_iter(set.starting_in(..));
                assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
                let present = (0..120).filter(|&n| model[n as usize]);
                assert!(ranges.into_iter().flatten().eq(present));
            }
        }
    }
}
