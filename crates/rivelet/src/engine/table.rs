//! A slab whose keys are typed, and are not used again.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use slab::Slab;

/// With an index of 32 bits, an id then leaves room in a poller's token for its kind.
const GENERATION_BITS: u32 = 24;
pub(super) const ID_BITS: u32 = GENERATION_BITS + 32;

/// Names an entry of a [`Table<T>`]. One that outlives its entry names nothing, though its place is reused.
pub(crate) struct Id<T> {
    index: u32,
    generation: u32,
    of: PhantomData<fn() -> T>,
}

impl<T> Id<T> {
    /// No two entries have the same at one time, and none is much above the table's greatest size.
    pub(super) fn index(self) -> usize {
        self.index as usize
    }

    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self {
            index: bits as u32,
            generation: (bits >> 32) as u32,
            of: PhantomData,
        }
    }
}

// Deriving these would ask the same of `T`.

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.to_bits() == other.to_bits()
    }
}

impl<T> Eq for Id<T> {}

impl<T> PartialOrd for Id<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Id<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.to_bits().cmp(&other.to_bits())
    }
}

impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}v{}", self.index, self.generation)
    }
}

/// Entries are boxed, so that a table which has once been large keeps little.
///
/// Indexing panics for an entry that has gone. It is for ids whose holder keeps the entry alive.
pub(super) struct Table<T> {
    slots: Slab<(u32, Box<T>)>,
    next_generation: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            slots: Slab::new(),
            next_generation: 0,
        }
    }
}

impl<T> Table<T> {
    fn id(index: usize, generation: u32) -> Id<T> {
        Id {
            index: index as u32,
            generation,
            of: PhantomData,
        }
    }

    /// What the next [`Self::insert`] will return.
    pub(super) fn next_id(&self) -> Id<T> {
        Self::id(self.slots.vacant_key(), self.next_generation)
    }

    pub(super) fn insert(&mut self, value: T) -> Id<T> {
        let id = self.next_id();
        self.slots.insert((id.generation, Box::new(value)));
        self.next_generation = (id.generation + 1) % (1 << GENERATION_BITS);
        id
    }

    #[inline]
    pub(super) fn get(&self, id: Id<T>) -> Option<&T> {
        match self.slots.get(id.index()) {
            Some((generation, value)) if *generation == id.generation => Some(value),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        match self.slots.get_mut(id.index()) {
            Some((generation, value)) if *generation == id.generation => Some(value),
            _ => None,
        }
    }

    pub(super) fn remove(&mut self, id: Id<T>) -> Option<T> {
        self.get(id)?;
        Some(*self.slots.remove(id.index()).1)
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// A list, so that the table can change while it is gone through.
    pub(super) fn ids(&self) -> Vec<Id<T>> {
        let slots = self.slots.iter();
        Vec::from_iter(slots.map(|(index, slot)| Self::id(index, slot.0)))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().map(|(_, slot)| &mut *slot.1)
    }
}

impl<T> Index<Id<T>> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        self.get(id).expect("its holder keeps the entry")
    }
}

impl<T> IndexMut<Id<T>> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        self.get_mut(id).expect("its holder keeps the entry")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_id_names_nothing_when_its_place_is_reused() {
        let mut table = Table::default();
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!(new.index(), old.index());
        assert_eq!((table.get(old), table.get(new)), (None, Some(&"new")));
        assert_eq!(table.remove(old), None);
        assert_eq!(Id::from_bits(new.to_bits()), new);
    }
}
