//! A slab with generational keys, so that a stale handle, or one of another worker, finds nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use slab::Slab;

/// Names an entry. No other entry of any table in the process ever has the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    index: usize,
    serial: u64,
}

impl Key {
    /// It names no entry.
    pub(crate) const NONE: Self = Self {
        index: usize::MAX,
        serial: 0,
    };
}

pub(crate) struct Table<T> {
    /// Each value, after the serial number of its key.
    entries: Slab<(u64, T)>,
    next_serial: u64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        static TABLES: AtomicU64 = AtomicU64::new(0);
        // Each table has its own range of serial numbers, so inserting needs no shared counter.
        Self {
            entries: Slab::new(),
            next_serial: TABLES.fetch_add(1, Relaxed).reverse_bits(),
        }
    }
}

impl<T> Table<T> {
    pub(crate) fn insert(&mut self, value: T) -> Key {
        self.next_serial = self.next_serial.wrapping_add(1);
        Key {
            index: self.entries.insert((self.next_serial, value)),
            serial: self.next_serial,
        }
    }

    #[inline]
    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        let (serial, value) = self.entries.get(key.index)?;
        (*serial == key.serial).then_some(value)
    }

    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.get(key)?;
        Some(&mut self.entries[key.index].1)
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        Some(self.entries.remove(key.index).1)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &mut T)> {
        self.entries.iter_mut().map(|(index, (serial, value))| {
            (
                Key {
                    index,
                    serial: *serial,
                },
                value,
            )
        })
    }

    pub(crate) fn keys(&mut self) -> Vec<Key> {
        self.iter_mut().map(|(key, _)| key).collect()
    }
}
