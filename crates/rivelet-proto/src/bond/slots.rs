/// The most links that a connection has at once, counting those that are being destroyed.
pub const MAX_SLOTS: usize = 16;

/// A rail's place in its bond. It is used again only once the rail is fenced.
pub type Slot = usize;

/// A set of slots, which iterates from the lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots(u16);

impl Slots {
    #[inline]
    pub fn insert(&mut self, slot: Slot) {
        self.0 |= 1 << slot;
    }

    /// Returns whether it was there.
    #[inline]
    pub fn remove(&mut self, slot: Slot) -> bool {
        let was_there = self.contains(slot);
        self.0 &= !(1 << slot);
        was_there
    }

    #[inline]
    pub fn contains(self, slot: Slot) -> bool {
        self.0 >> slot & 1 == 1
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn has_several(self) -> bool {
        self.0 & self.0.wrapping_sub(1) != 0
    }

    #[inline]
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Iterator for Slots {
    type Item = Slot;

    #[inline]
    fn next(&mut self) -> Option<Slot> {
        let lowest = (self.0 != 0).then(|| self.0.trailing_zeros() as Slot);
        self.0 &= self.0.wrapping_sub(1);
        lowest
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        Self(slots.into_iter().fold(0, |bits, slot| bits | 1 << slot))
    }
}
