//! What passes between the protocol and a link.
//!
//! A link carries *frames* of at most [`MAX_FRAME`] bytes, which it copies. A frame may have a
//! *body*, which it moves from the sender's memory to the receiver's with no copy of its own.

use rivelet_core::{Exposed, Frozen, NotHostMemory};

use super::error::Error;

pub(crate) const MAX_FRAME: usize = 8192;
/// A frame that has a body is shorter, so that a fabric has room to describe the body beside it.
pub(crate) const MAX_FRAME_WITH_BODY: usize = 2048;
pub(crate) const MAX_BODY: usize = 1 << 20;

/// The sizes at which a link works best, and what it promises.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    /// Shorter runs of bytes are copied into frames.
    pub(crate) min_body: usize,
    /// At most [`MAX_BODY`]. It bounds how long other traffic waits behind a transfer.
    pub(crate) max_body: usize,
    /// Whether frames arrive in the order of sending, so that none need be held for an earlier one.
    pub(crate) is_ordered: bool,
}

/// The protocol's name for a body on its way in or out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) usize);

/// A body to send with a frame.
pub(crate) struct Cargo {
    pub(crate) ticket: Ticket,
    pub(crate) bytes: Frozen,
}

/// A body that a link has been offered, and not yet fetched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Body {
    /// The link's name for it.
    pub(crate) id: usize,
    pub(crate) len: usize,
}

/// Where a body goes.
pub(crate) struct Placement {
    #[cfg_attr(
        not(any(test, feature = "ucx", feature = "verbs")),
        expect(dead_code, reason = "a stream has one body at a time")
    )]
    pub(crate) body: usize,
    /// Memory that adds up to the body's length, or `None` to discard the body.
    pub(crate) target: Option<(Ticket, Vec<Exposed>)>,
}

/// What a link reports to when it is polled.
pub(crate) trait Inbound {
    /// A frame arrived. A link that can should report no more in this poll after `false`.
    fn frame(&mut self, frame: &[u8], body: Option<Body>) -> bool;

    /// The next body to fetch. Bodies of frames that arrived in order are placed at once.
    fn next_placement(&mut self) -> Option<Placement> {
        None
    }

    /// Where the body of the last frame goes, for a link on which a body follows its frame.
    fn placement_in_order(&mut self) -> Result<Placement, Error> {
        self.next_placement()
            .ok_or_else(|| Error::violation("it sent a body out of turn"))
    }

    /// A body was sent or placed, and the link has dropped its views of the memory.
    fn completed(&mut self, _ticket: Ticket) {}

    /// Part of something arrived, so the peer lives.
    fn heard(&mut self) {}
}

/// Copies `bytes` to `targets`, which add up to their length, and lets go of each.
pub(crate) fn scatter(
    mut bytes: &[u8],
    targets: impl IntoIterator<Item = Exposed>,
) -> Result<(), NotHostMemory> {
    for target in targets {
        target.copy_in(0, &bytes[..target.len()])?;
        bytes = &bytes[target.len()..];
    }
    Ok(())
}
