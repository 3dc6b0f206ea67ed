//! What passes between the protocol and a link.
//!
//! A link carries *frames* of at most [`MAX_FRAME`] bytes, which it copies. A frame may have a
//! *body*, which it moves from the sender's memory to the receiver's with no copy of its own.

use rivelet_core::{Exposed, Frozen, NotHostMemory};

use super::error::Error;
use super::frame::{FRAME_HEAD, MESSAGE_HEAD, RECORD_HEAD};

pub const MAX_FRAME: usize = 8192;
/// A frame that has a body is shorter, so that a fabric has room to describe the body beside it.
pub const MAX_FRAME_WITH_BODY: usize = 2048;
/// A link must take this much beside a body, which is the record that the body belongs to.
pub const MIN_FRAME_WITH_BODY: usize = FRAME_HEAD + RECORD_HEAD;
pub const MAX_BODY: usize = 1 << 20;
/// The most bodies that a link is given to send at once.
pub const MAX_BODIES_PER_LINK: usize = 64;

/// The sizes at which a link works best, and what it promises.
#[derive(Clone, Copy, Debug)]
pub struct LinkProfile {
    /// Shorter runs of bytes are copied into frames.
    pub min_body: usize,
    /// At most [`MAX_BODY`]. It bounds how long other traffic waits behind a transfer.
    pub max_body: usize,
    /// At most [`MAX_FRAME_WITH_BODY`], and at least [`MIN_FRAME_WITH_BODY`].
    pub max_frame_with_body: usize,
    /// Whether frames arrive in the order of sending, so that none need be held for an earlier one.
    pub is_ordered: bool,
}

/// A frame of one message, as the parts that make it up in this order.
#[derive(Clone, Copy)]
pub struct FrameParts<'a> {
    pub head: [u8; FRAME_HEAD + MESSAGE_HEAD],
    pub header: &'a [u8],
    pub payload: &'a [u8],
}

impl FrameParts<'_> {
    /// Replaces the contents of `frame`.
    #[inline]
    pub fn join(self, frame: &mut Vec<u8>) {
        frame.clear();
        frame.extend_from_slice(&self.head);
        if !self.header.is_empty() {
            frame.extend_from_slice(self.header);
        }
        frame.extend_from_slice(self.payload);
    }
}

/// The protocol's name for a body on its way in or out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyId(pub usize);

/// A body to send with a frame.
pub struct OutgoingBody {
    pub id: BodyId,
    pub bytes: Frozen,
    /// Whether it is part of a push. Its sender may give that up, so the link must leave the peer no way to read it.
    pub is_push: bool,
}

/// Replaces a view with a copy of its bytes, and returns whether the system had the memory for that.
pub fn replace_with_copy(view: &mut Frozen) -> bool {
    let mut copy = Vec::new();
    let Some(bytes) = (view.bytes().ok()).filter(|it| copy.try_reserve_exact(it.len()).is_ok())
    else {
        return false;
    };
    copy.extend_from_slice(bytes);
    *view = copy.into();
    true
}

/// A body that a link has been offered, and not yet fetched.
#[derive(Clone, Copy, Debug)]
pub struct OfferedBody {
    /// The link's name for it.
    pub id: usize,
    pub len: usize,
}

/// Where a body goes.
pub struct Placement {
    /// The link's name for it, from [`OfferedBody::id`].
    pub body: usize,
    /// Memory that adds up to the body's length, or `None` to discard the body.
    pub target: Option<(BodyId, Vec<Exposed>)>,
    /// The size of the message or the pull that it is part of, or 0 if that is unknown.
    pub whole_len: u64,
    /// Whether the target is lent to the peer for writing, so that no harm comes if it leaves some unwritten.
    pub is_lent: bool,
}

impl Placement {
    pub(crate) fn discarding(body: OfferedBody) -> Self {
        Self {
            body: body.id,
            target: None,
            whole_len: 0,
            is_lent: false,
        }
    }
}

/// What a link reports to when it is polled.
pub trait Inbound {
    /// A frame arrived. A link that can should report no more in this poll after `false`.
    fn frame(&mut self, frame: &[u8], body: Option<OfferedBody>) -> bool;

    /// The next bytes of the link's TLS stream arrived. It returns what [`Self::frame`] does.
    fn records(&mut self, _bytes: &[u8]) -> Result<bool, Error> {
        Err(Error::violation("it sent TLS records where none belong"))
    }

    /// The next body to fetch. A frame that has overtaken one on another rail gets its place only later,
    /// so a link that can wait asks again at each poll.
    fn next_placement(&mut self) -> Option<Placement> {
        None
    }

    /// The body of the last frame is on its way unasked, so it must have a place now.
    fn place_now(&mut self) {}

    /// Where the body of the last frame goes, for a link on which a body follows its frame.
    fn placement_in_order(&mut self) -> Result<Placement, Error> {
        self.place_now();
        self.next_placement()
            .ok_or_else(|| Error::violation("it sent a body out of turn"))
    }

    /// A body was sent or placed, and the link has dropped its views of the memory.
    fn completed(&mut self, _id: BodyId) {}

    /// Part of something arrived, so the peer lives.
    fn heard(&mut self) {}
}

/// Copies `bytes` to `targets`, which add up to their length, and lets go of each.
pub fn scatter(
    mut bytes: &[u8],
    targets: impl IntoIterator<Item = Exposed>,
) -> Result<(), NotHostMemory> {
    for target in targets {
        target.copy_in(0, &bytes[..target.len()])?;
        bytes = &bytes[target.len()..];
    }
    Ok(())
}
