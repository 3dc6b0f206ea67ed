//! Putting together packets that came in fragments, because the path no longer carries them whole.

use std::collections::BTreeMap;

use super::receiver::extend;
use crate::ConnectionError;
use crate::packet::Fragment;

/// Fragments by packet number and index. Each is stored apart, so that a peer must send as many
/// bytes as it makes this side hold.
#[derive(Default)]
pub(super) struct Fragments(BTreeMap<(u64, u8), Vec<u8>>);

impl Fragments {
    /// Returns the packet's payload once all of it is here.
    pub(super) fn insert(
        &mut self,
        number: u64,
        fragment: &Fragment<'_>,
    ) -> Result<Option<Vec<u8>>, ConnectionError> {
        let mut bytes = Vec::new();
        extend(&mut bytes, fragment.bytes)?;
        self.0.insert((number, fragment.index), bytes);

        let count = Fragment::count(fragment.total);
        if self.0.range((number, 0)..(number, count)).count() < count.into() {
            return Ok(None);
        }
        let mut payload = Vec::new();
        for index in 0..count {
            extend(
                &mut payload,
                &self.0.remove(&(number, index)).unwrap_or_default(),
            )?;
        }
        if payload.len() != fragment.total.into() {
            return Err(ConnectionError::Inconsistent);
        }
        Ok(Some(payload))
    }

    /// Forgets fragments of packets that have arrived whole after all.
    pub(super) fn remove_below(&mut self, number: u64) {
        while let Some(first) = self.0.first_entry()
            && first.key().0 < number
        {
            first.remove();
        }
    }
}
