//! The order in which transfers make their requests.
//!
//! Transfers of like size wait in one lane, first come, first served. One that is far smaller than
//! what a lane holds goes on to the next, and the lanes take turns.

use std::collections::BTreeMap;

use super::transfers::TransferId;

const LANES: usize = 4;
/// A transfer passes those that are over this many times as large.
const PASSING_RATIO: u64 = 16;

/// A transfer's place.
#[derive(Clone, Copy, Default)]
pub(super) struct Turn {
    lane: usize,
    serial: u64,
}

#[derive(Default)]
struct Lane {
    queue: BTreeMap<u64, TransferId>,
    /// The largest that it has had since it was last empty.
    largest: u64,
}

#[derive(Default)]
pub(super) struct Turns {
    /// Made on first need, since most connections have no transfer.
    lanes: Option<Box<[Lane; LANES]>>,
    len: usize,
    last_lane: usize,
    last_serial: u64,
}

impl Turns {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn join(&mut self, id: TransferId, len: u64) -> Turn {
        let lanes = self.lanes.get_or_insert_default();
        let passes = |it: &&Lane| !it.queue.is_empty() && len < it.largest / PASSING_RATIO;
        let index = lanes[..LANES - 1].iter().take_while(passes).count();
        let lane = &mut lanes[index];
        lane.largest = if lane.queue.is_empty() {
            len
        } else {
            lane.largest.max(len)
        };
        (self.len, self.last_serial) = (self.len + 1, self.last_serial + 1);
        lane.queue.insert(self.last_serial, id);
        Turn {
            lane: index,
            serial: self.last_serial,
        }
    }

    /// It does nothing for one that has already left.
    pub(super) fn leave(&mut self, turn: Turn) {
        let left = (self.lanes.as_mut()).and_then(|it| it[turn.lane].queue.remove(&turn.serial));
        self.len -= usize::from(left.is_some());
    }

    /// Whose turn it is.
    pub(super) fn next(&self) -> Option<TransferId> {
        let lanes = self.lanes.as_ref()?;
        let first_of = |step: usize| {
            lanes[(self.last_lane + step) % LANES]
                .queue
                .first_key_value()
        };
        (1..=LANES).find_map(first_of).map(|(_, &id)| id)
    }

    /// That transfer has made a request.
    pub(super) fn handle_used(&mut self, turn: Turn) {
        self.last_lane = turn.lane;
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = TransferId> + use<> {
        self.len = 0;
        let lanes = self.lanes.take().into_iter().flat_map(|lanes| *lanes);
        lanes.flat_map(|lane| lane.queue.into_values())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which transfers of so many requests finish.
    fn finishing_order(lens: &[u64]) -> Vec<usize> {
        let (mut turns, mut order) = (Turns::default(), Vec::new());
        let join = |(id, &len)| (turns.join(TransferId(id), len), len);
        let mut left = Vec::from_iter(lens.iter().enumerate().map(join));
        while let Some(TransferId(id)) = turns.next() {
            turns.handle_used(left[id].0);
            left[id].1 -= 1;
            if left[id].1 == 0 {
                turns.leave(left[id].0);
                order.push(id);
            }
        }
        order
    }

    #[test]
    fn like_sizes_finish_in_order_and_far_smaller_ones_pass() {
        assert_eq!(finishing_order(&[900, 500, 700, 100]), [0, 1, 2, 3]);
        assert_eq!(finishing_order(&[9000, 9000, 300, 200, 1]), [4, 2, 3, 0, 1]);
    }

    #[test]
    fn stream_of_small_ones_does_not_starve_a_large_one() {
        let order = finishing_order(&[&[100][..], &[1; 300]].concat());
        assert_eq!(order.iter().position(|&id| id == 0), Some(100));
    }
}
