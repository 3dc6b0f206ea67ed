use bytes::Bytes;
use rivelet_core::{Buffer, BufferMut};

/// What a connection carries in order: a tag, a short header and a payload, all opaque.
///
/// Anything that converts to a [`Buffer`] also converts to a message with that payload.
#[derive(Debug, Default)]
pub struct Message {
    pub(crate) header: Buffer,
    pub(crate) payload: Buffer,
    #[expect(
        clippy::box_collection,
        reason = "most messages have none, and all are moved often"
    )]
    more: Option<Box<Vec<Buffer>>>,
    id: u64,
    pub(crate) tag: u16,
}

/// A derived one is not inlined, and its caller then stalls on reading what it wrote.
impl Clone for Message {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self {
            header: self.header.clone(),
            payload: self.payload.clone(),
            more: self.more.clone(),
            id: self.id,
            tag: self.tag,
        }
    }
}

impl Message {
    /// The most bytes in a header.
    pub const MAX_HEADER: usize = 4096;

    /// A message with a tag and a local id of 0.
    #[inline]
    pub fn new(header: impl Into<Buffer>, payload: impl Into<Buffer>) -> Self {
        Self {
            header: header.into(),
            payload: payload.into(),
            more: None,
            id: 0,
            tag: 0,
        }
    }

    /// Sets the tag, which travels with the message.
    #[inline]
    #[must_use]
    pub fn with_tag(mut self, tag: u16) -> Self {
        self.tag = tag;
        self
    }

    /// Sets the local id. It never travels, and tells which message it is when one is given back.
    #[inline]
    #[must_use]
    pub fn with_id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// Adds a part to the end of the payload. The peer receives all parts as one.
    #[must_use]
    pub fn with_part(mut self, part: impl Into<Buffer>) -> Self {
        self.more.get_or_insert_default().push(part.into());
        self
    }

    /// The tag.
    #[inline]
    pub fn tag(&self) -> u16 {
        self.tag
    }

    /// The local id, which is 0 in a received message.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The payload's first part, which in a received message is all of it.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// All parts of the payload.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &Buffer> {
        std::iter::once(&self.payload).chain(self.later_parts())
    }

    /// The bytes of the header and the whole payload, which is what limits and credit count.
    #[inline]
    pub fn size(&self) -> usize {
        self.header.len() + self.payload_len()
    }

    /// The whole payload. It is copied only if it has several parts.
    #[inline]
    pub fn into_payload(self) -> Buffer {
        match self.more {
            None => self.payload,
            Some(_) => Vec::from_iter(self.parts().map(|part| &**part))
                .concat()
                .into(),
        }
    }

    #[inline]
    pub(crate) fn later_parts(&self) -> &[Buffer] {
        self.more.as_deref().map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub(crate) fn payload_len(&self) -> usize {
        self.payload.len()
            + self
                .later_parts()
                .iter()
                .map(|part| part.len())
                .sum::<usize>()
    }

    pub(crate) fn part_mut(&mut self, index: usize) -> Option<&mut Buffer> {
        match index.checked_sub(1) {
            None => Some(&mut self.payload),
            Some(later) => self.more.as_mut()?.get_mut(later),
        }
    }
}

macro_rules! from_payload {
    ($($payload:ty $(where $size:ident)?),*) => {$(
        impl$(<const $size: usize>)? From<$payload> for Message {
            #[inline]
            fn from(payload: $payload) -> Self {
                Self::new(Buffer::new(), payload)
            }
        }
    )*};
}

from_payload!(Buffer, BufferMut, Bytes, Vec<u8>, String, &[u8], &str, [u8; N] where N, &[u8; N] where N);

/// What a failed connection knows of the messages that it had accepted.
///
/// In the order of sending, the peer's endpoint has the earliest, then come `unconfirmed` messages
/// that it may or may not have, then `unsent`.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Undelivered {
    /// How many messages left and were never confirmed. Sending one again may repeat it.
    pub unconfirmed: u64,
    /// The messages that certainly never arrived. They are safe to send again.
    pub unsent: Vec<Message>,
}
