//! Connections in an order, from which any one can leave without a scan.

use std::collections::BTreeSet;

/// Slots, lowest key first. Each is in it at most once.
pub(super) struct Queue<K> {
    order: BTreeSet<(K, usize)>,
    /// By slot.
    keys: Vec<Option<K>>,
}

impl<K: Copy + Ord> Queue<K> {
    pub(super) fn new() -> Self {
        Self {
            order: BTreeSet::new(),
            keys: Vec::new(),
        }
    }

    pub(super) fn first(&self) -> Option<(K, usize)> {
        self.order.first().copied()
    }

    pub(super) fn contains(&self, slot: usize) -> bool {
        matches!(self.keys.get(slot), Some(Some(_)))
    }

    /// Adds `slot`, or moves it.
    pub(super) fn insert(&mut self, slot: usize, key: K) {
        if slot >= self.keys.len() {
            self.keys.resize(slot + 1, None);
        }
        if self.keys[slot] != Some(key) {
            self.remove(slot);
            self.keys[slot] = Some(key);
            self.order.insert((key, slot));
        }
    }

    pub(super) fn remove(&mut self, slot: usize) {
        if let Some(key) = self.keys.get_mut(slot).and_then(Option::take) {
            self.order.remove(&(key, slot));
        }
    }
}
