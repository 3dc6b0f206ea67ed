//! RPC messages, with what the transport must know to move them well.

use std::ops::Range;

use rivelet_core::Buffer;

use crate::xdr::{length_before, word_at};
use crate::{CallHeader, Error, Status};

/// The most direct items in a message, and the most direct results that a call can expect.
pub(crate) const MAX_ITEMS: usize = 8;

/// What fits the least inline threshold, after a header that echoes one write chunk.
const ALWAYS_INLINE: usize = 1024 - 52;

/// A whole RPC message, and those of its items that may be placed directly. Bytes convert to it.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) bytes: Buffer,
    pub(crate) items: Vec<Range<usize>>,
}

impl<T: Into<Buffer>> From<T> for Message {
    fn from(bytes: T) -> Self {
        Self {
            bytes: bytes.into(),
            items: Vec::new(),
        }
    }
}

impl Message {
    /// Marks the bytes of an `opaque<>` or `string<>`, without its length word or padding, as
    /// eligible for direct placement. Mark up to 8, in order, and only what the protocol's
    /// specification allows. On a stream it changes nothing.
    #[must_use]
    pub fn direct(mut self, item: Range<usize>) -> Self {
        self.items.push(item);
        self
    }

    /// Returns its XID, if its marks are sound. They are checked on every transport, so that a
    /// program that works on TCP works on RDMA.
    pub(crate) fn check(&self) -> Result<u32, Error> {
        let mut free_from = 0;
        let is_sound = |item: &Range<usize>| {
            let end = item.end.checked_next_multiple_of(4).unwrap_or(usize::MAX);
            let starts_well =
                item.start.is_multiple_of(4) && item.start > std::mem::replace(&mut free_from, end);
            starts_well
                && item.start <= item.end
                && end <= self.bytes.len()
                && length_before(&self.bytes, item.start) == Some(item.len())
        };
        if self.items.len() > MAX_ITEMS || !self.items.iter().all(is_sound) {
            return Err(Error::invalid(
                "direct items are at most 8, in order, and each is the bytes after a length word",
            ));
        }
        word_at(&self.bytes, 0).ok_or_else(|| Error::invalid("an RPC message begins with its XID"))
    }
}

/// Finds where a result's bytes begin in a reply, which may end at its length word.
pub(crate) type Locate = fn(&[u8]) -> Option<usize>;

/// A call to make, and how large its reply can be.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) message: Message,
    pub(crate) results: Vec<(usize, Locate)>,
    #[cfg_attr(not(any(test, feature = "verbs")), expect(dead_code))]
    pub(crate) max_reply: usize,
    pub(crate) timeout: Option<std::time::Duration>,
}

impl Request {
    /// A call that is already encoded. Its XID is kept, and must not be that of another open call.
    pub fn new(call: impl Into<Message>) -> Self {
        Self {
            message: call.into(),
            results: Vec::new(),
            max_reply: ALWAYS_INLINE,
            timeout: None,
        }
    }

    /// The call's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.message.bytes
    }

    /// See [`Message::direct`].
    pub fn direct(self, item: Range<usize>) -> Self {
        Self {
            message: self.message.direct(item),
            ..self
        }
    }

    /// States the most bytes of the whole reply, apart from its direct results: 972 by default. On
    /// RDMA a longer one may find no room, and fail the call.
    pub fn max_reply(self, bytes: usize) -> Self {
        Self {
            max_reply: bytes,
            ..self
        }
    }

    /// Expects a result of up to `max_len` bytes that may be placed directly. State up to 8, in order.
    ///
    /// `locate` returns the offset just past the result's length word, or `None` if the reply
    /// has no such result. It is given a reply in which the result's bytes are still missing.
    pub fn direct_result(mut self, max_len: usize, locate: fn(&[u8]) -> Option<usize>) -> Self {
        self.results.push((max_len, locate));
        self
    }

    /// Replaces the requester's time limit for this call.
    pub fn timeout(self, timeout: std::time::Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    pub(crate) fn encode(xid: u32, header: &CallHeader, arguments: &[u8]) -> Result<Self, Error> {
        let mut call = Vec::with_capacity(512 + arguments.len());
        header.encode(xid, &mut call)?;
        call.extend_from_slice(arguments);
        Ok(Self::new(call))
    }
}

/// A whole RPC reply. It is the same bytes however it travelled.
#[derive(Clone, Debug)]
pub struct Reply(pub(crate) Buffer);

impl Reply {
    /// All of it, from its XID on.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// All of it, with no copy.
    pub fn into_bytes(self) -> Buffer {
        self.0
    }

    /// The procedure's results.
    ///
    /// # Errors
    ///
    /// [`Status`](crate::ErrorKind::Status) with the reason that it did not run, or
    /// [`Protocol`](crate::ErrorKind::Protocol) if the reply cannot be read.
    pub fn results(&self) -> Result<&[u8], Error> {
        match Status::decode(&self.0)? {
            (Status::Success, results) => Ok(results),
            (status, _) => Err(status.into()),
        }
    }
}
