//! Requests for a send queue.

use crate::{AddressHandle, Buffers, Kind, Registered, RemoteAddress, RemoteKey};

/// The bytes that a send or a write carries. It converts from registered memory, and from a slice
/// of at most [`max_inline`](crate::QueuePair::max_inline) bytes, which is copied as it is posted.
#[derive(Debug, Default)]
pub struct Payload<'a> {
    pub(crate) inline: &'a [u8],
    pub(crate) buffers: Buffers,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(inline: &'a [u8]) -> Self {
        Self {
            inline,
            buffers: Buffers::default(),
        }
    }
}

impl<T: Into<Buffers>> From<T> for Payload<'_> {
    #[inline]
    fn from(buffers: T) -> Self {
        Self {
            inline: &[],
            buffers: buffers.into(),
        }
    }
}

#[derive(Debug)]
pub(crate) enum Action {
    Send,
    SendWithImmediate(u32),
    SendWithInvalidate(RemoteKey),
    SendTo {
        handle: AddressHandle,
        pair: u32,
        queue_key: u32,
    },
    Write(RemoteAddress),
    WriteWithImmediate(RemoteAddress, u32),
    Read(RemoteAddress),
    CompareAndSwap {
        at: RemoteAddress,
        expected: u64,
        new: u64,
    },
    FetchAndAdd(RemoteAddress, u64),
}

impl Action {
    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Write(_) | Self::WriteWithImmediate(..) => Kind::Write,
            Self::Read(_) => Kind::Read,
            Self::CompareAndSwap { .. } | Self::FetchAndAdd(..) => Kind::Atomic,
            _ => Kind::Send,
        }
    }
}

/// One request for a queue pair. Once it is posted it gives exactly one
/// [`Completion`](crate::Completion), in the order of posting.
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
pub struct Work<'a> {
    pub(crate) action: Action,
    pub(crate) payload: Payload<'a>,
    pub(crate) token: u64,
    pub(crate) is_quiet: bool,
}

impl<'a> Work<'a> {
    #[inline]
    fn new(action: Action, payload: impl Into<Payload<'a>>) -> Self {
        Self {
            action,
            payload: payload.into(),
            token: 0,
            is_quiet: false,
        }
    }

    /// Sends a message, which takes one of the peer's receives.
    #[inline]
    pub fn send(payload: impl Into<Payload<'a>>) -> Self {
        Self::new(Action::Send, payload)
    }

    /// Sends a message with a number that shows in the peer's completion.
    pub fn send_with_immediate(payload: impl Into<Payload<'a>>, immediate: u32) -> Self {
        Self::new(Action::SendWithImmediate(immediate), payload)
    }

    /// Sends a message that also ends the peer's grant of `key`.
    pub fn send_with_invalidate(payload: impl Into<Payload<'a>>, key: RemoteKey) -> Self {
        Self::new(Action::SendWithInvalidate(key), payload)
    }

    /// Sends a datagram, of at most the MTU, to the queue pair with this number and queue key.
    pub fn send_to(
        payload: impl Into<Payload<'a>>,
        handle: &AddressHandle,
        pair: u32,
        queue_key: u32,
    ) -> Self {
        let handle = handle.clone();
        Self::new(
            Action::SendTo {
                handle,
                pair,
                queue_key,
            },
            payload,
        )
    }

    /// Writes to the peer's memory. The peer is not told.
    pub fn write(payload: impl Into<Payload<'a>>, to: RemoteAddress) -> Self {
        Self::new(Action::Write(to), payload)
    }

    /// Writes to the peer's memory, and then takes one of its receives to tell it.
    pub fn write_with_immediate(
        payload: impl Into<Payload<'a>>,
        to: RemoteAddress,
        immediate: u32,
    ) -> Self {
        Self::new(Action::WriteWithImmediate(to, immediate), payload)
    }

    /// Fills `buffers` from the peer's memory.
    pub fn read(buffers: impl Into<Buffers>, from: RemoteAddress) -> Self {
        Self::new(Action::Read(from), buffers.into())
    }

    /// Replaces the peer's aligned `u64` with `new` if it is `expected`. `old` has 8 bytes, and
    /// gets what was there.
    pub fn compare_and_swap(old: Registered, at: RemoteAddress, expected: u64, new: u64) -> Self {
        Self::new(Action::CompareAndSwap { at, expected, new }, old)
    }

    /// Adds to the peer's aligned `u64`. `old` has 8 bytes, and gets what was there.
    pub fn fetch_and_add(old: Registered, at: RemoteAddress, addend: u64) -> Self {
        Self::new(Action::FetchAndAdd(at, addend), old)
    }

    /// Sets the number that its completion carries, which is otherwise 0.
    #[inline]
    pub fn token(self, token: u64) -> Self {
        Self { token, ..self }
    }

    /// Spares the device a completion, if `is_quiet`: this one then comes with that of later work.
    /// The queue pair still asks for one at each quarter of its depth, so that it never fills up.
    #[inline]
    pub fn quiet(self, is_quiet: bool) -> Self {
        Self { is_quiet, ..self }
    }
}
