//! Fills one outgoing frame.

use rivelet_core::Frozen;

use super::bodies::{Bodies, Purpose};
use crate::error::Error;
use crate::frame::{Data, RECORD_HEAD, Record};
use crate::link_io::{LinkProfile, MAX_FRAME, OutgoingBody};

/// Data is not cut into a sliver to use up the end of a frame.
const MIN_SLICE: usize = 256;

pub(super) struct Packer<'a> {
    pub(super) frame: &'a mut Vec<u8>,
    pub(super) body: Option<OutgoingBody>,
    pub(super) profile: LinkProfile,
    pub(super) bodies: &'a mut Bodies,
}

impl Packer<'_> {
    /// The bytes that are left. A body ends its frame.
    #[inline]
    pub(super) fn room(&self) -> usize {
        if self.body.is_some() {
            0
        } else {
            MAX_FRAME - self.frame.len()
        }
    }

    pub(super) fn fits_record(&self) -> bool {
        self.room() >= RECORD_HEAD
    }

    pub(super) fn put(&mut self, record: Record<'_>) {
        record.write(self.frame);
    }

    /// How much of a contiguous run of `len` bytes can go now, and whether as the body.
    pub(super) fn plan(&self, len: usize) -> Option<(usize, bool)> {
        if len < self.profile.min_body {
            return Some((self.plan_inline(len)?, false));
        }
        let fits = self.body.is_none()
            && self.frame.len() + RECORD_HEAD <= self.profile.max_frame_with_body;
        (fits && self.bodies.can_send()).then_some((len.min(self.profile.max_body), true))
    }

    /// How much of `len` bytes can go in this frame itself.
    pub(super) fn plan_inline(&self, len: usize) -> Option<usize> {
        let room = self.room().checked_sub(RECORD_HEAD)?;
        (room >= len.min(MIN_SLICE)).then_some(len.min(room))
    }

    /// Writes a record that carries `bytes`, whose length and way of travel came from [`Self::plan`].
    pub(super) fn put_data(
        &mut self,
        bytes: Frozen,
        as_body: bool,
        purpose: Purpose,
        record: impl for<'d> FnOnce(Data<'d>) -> Record<'d>,
    ) -> Result<(), Error> {
        if !matches!(purpose, Purpose::MessageOut) {
            self.bodies.transferred_out += bytes.len() as u64;
        }
        if as_body {
            self.put(record(Data::Body(bytes.len())));
            self.body = Some(self.bodies.send(bytes, purpose));
        } else {
            self.put(record(Data::Inline(bytes.bytes()?)));
        }
        Ok(())
    }
}
