//! Holds frames that overtook others until it is their turn.

use std::collections::HashMap;

use crate::Limits;
use crate::error::Error;
use crate::link_io::{LinkProfile, OfferedBody};

/// What a held frame is counted as, beyond its bytes.
const OVERHEAD: usize = 64;

pub(super) struct Reorder {
    next: u32,
    early: HashMap<u32, (Vec<u8>, Option<OfferedBody>)>,
    bytes: usize,
    limit: usize,
}

impl Reorder {
    pub(super) fn new(limits: Limits, profile: LinkProfile) -> Self {
        // All that an honest peer can have under way: its messages, each in a frame of its own,
        // and both directions' bulk windows with room for their records.
        let limit = [
            limits.window_bytes,
            limits.max_message,
            limits.window_messages.saturating_mul(2 * OVERHEAD),
            16 << 20,
        ];
        Self {
            next: 0,
            early: HashMap::new(),
            bytes: 0,
            limit: match profile.is_ordered {
                true => 0,
                false => limit.into_iter().fold(0, usize::saturating_add),
            },
        }
    }

    /// Whether it is this frame's turn. If so, the turn passes on.
    #[inline]
    pub(super) fn take_turn(&mut self, number: u32) -> bool {
        let in_turn = number == self.next;
        self.next = self.next.wrapping_add(in_turn.into());
        in_turn
    }

    #[cold]
    pub(super) fn hold(
        &mut self,
        number: u32,
        records: &[u8],
        body: Option<OfferedBody>,
    ) -> Result<(), Error> {
        self.bytes += records.len() + OVERHEAD;
        if self.bytes > self.limit {
            return Err(Error::violation("it sent too many frames out of turn"));
        }
        let is_past = number.wrapping_sub(self.next) > i32::MAX as u32;
        if is_past
            || self
                .early
                .insert(number, (records.to_vec(), body))
                .is_some()
        {
            return Err(Error::violation("it repeated a frame"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.early.is_empty()
    }

    /// The held frame whose turn has come.
    pub(super) fn release(&mut self) -> Option<(Vec<u8>, Option<OfferedBody>)> {
        let frame = self.early.remove(&self.next)?;
        self.next = self.next.wrapping_add(1);
        self.bytes -= frame.0.len() + OVERHEAD;
        Some(frame)
    }

    pub(super) fn shrink(&mut self) {
        self.early.shrink_to_fit();
    }

    pub(super) fn clear(&mut self) {
        self.early = HashMap::new();
    }
}
