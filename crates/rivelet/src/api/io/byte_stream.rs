//! A connection as a stream of bytes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rivelet_core::Buffer;
use rivelet_core::drive::{Operation, Patience, Signal, Unusable, Wait};
use rivelet_proto::{Error, Message};

use super::stream_state::{Finisher, Reader};
use crate::api::connection::{Connection, Handle};
use crate::engine::{Datapath, Dispatch, Engine};

/// The most that one write takes. Several fit in the default window, so that reading and writing overlap.
const MAX_WRITE: usize = 256 << 10;

/// A connection as a stream of bytes, with the `AsyncRead` and `AsyncWrite` of `futures-io`, and
/// with the `tokio` feature those of tokio.
///
/// - Each write sends one message at once, as on a socket with `TCP_NODELAY`, so there is never
///   anything to flush. A write that is pending has taken nothing.
/// - Reads give the payloads of the peer's messages, and ignore tags and headers. They give the end
///   of the stream only after a clean end, never after a failure.
/// - Closing or shutting down is [`Connection::finish`]: it waits until the peer has confirmed every
///   byte, so the process may then exit, and reading goes on.
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    reader: Reader,
    /// The latest message, and how much of it has been read.
    payload: Buffer,
    read: usize,
    credit: Option<Wait<AwaitingCredit>>,
    finisher: Finisher,
}

impl ByteStream {
    pub(in crate::api) fn new(connection: Connection) -> Self {
        connection.0.datapath().mark_as_byte_stream();
        Self {
            connection,
            reader: Reader::default(),
            payload: Buffer::new(),
            read: 0,
            credit: None,
            finisher: Finisher::default(),
        }
    }

    /// The connection.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Gives `take` at most `room` bytes, and none only at the end. Returns how many.
    #[inline]
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        take: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        while room > 0 && self.payload.is_empty() {
            match ready!(self.reader.poll(&self.connection, cx))? {
                Some(message) => self.payload = message.into_payload(),
                None => break,
            }
        }
        let len = room.min(self.payload.len() - self.read);
        take(&self.payload[self.read..][..len]);
        self.read += len;
        if self.read == self.payload.len() {
            (self.payload, self.read) = (Buffer::new(), 0);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let handle = &self.connection.0;
        let most = self.connection.limits().max_message.clamp(1, MAX_WRITE);
        let len = (slices.iter()).fold(0, |len, slice| most.min(len + slice.len()));
        if len == 0 {
            return Poll::Ready(Ok(0));
        }
        // If nobody had to wait, another clone may spend the credit first.
        loop {
            let start = || Wait::new(handle.clone(), AwaitingCredit);
            let credit = ready!(Pin::new(self.credit.get_or_insert_with(start)).poll(cx));
            let _turn = self.credit.take();
            credit?;
            let mut bytes = self.connection.buffer(len);
            for slice in slices {
                bytes.extend_from_slice(&slice[..slice.len().min(len - bytes.len())]);
            }
            let mut message = Message::from(bytes);
            if let Some(()) = handle.directly(|path| path.send(&mut message, Dispatch::AtOnce)) {
                return Poll::Ready(Ok(len));
            }
            let sent = handle.with(|it, shared| it.send(shared, &mut message, Dispatch::AtOnce));
            if sent.map_err(Error::from)?? {
                return Poll::Ready(Ok(len));
            }
        }
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.finisher.poll(&self.connection, cx).map_err(Into::into)
    }
}

/// The two `AsyncWrite` traits differ only in these.
macro_rules! async_write {
    ($trait:path, $close:ident $(, $more:item)?) => {
        impl $trait for ByteStream {
            fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
                self.poll_send(cx, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.poll_send(cx, slices)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn $close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.poll_finish(cx)
            }

            $($more)?
        }
    };
}

async_write!(futures_io::AsyncWrite, poll_close);
#[cfg(feature = "tokio")]
async_write!(
    tokio::io::AsyncWrite,
    poll_shutdown,
    fn is_write_vectored(&self) -> bool {
        true
    }
);

impl futures_io::AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_take(cx, target.len(), |bytes| {
            target[..bytes.len()].copy_from_slice(bytes)
        })
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_take(cx, target.remaining(), |bytes| target.put_slice(bytes))
            .map_ok(drop)
    }
}

struct AwaitingCredit;

impl Operation for AwaitingCredit {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Error>;
    const KEEPS_TURN: bool = true;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt_directly(&mut self, handle: &Handle, _: Patience) -> Option<Self::Output> {
        handle.on_datapath(Datapath::check_credit).map(Ok)
    }

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        connection.poll_credit(shared)
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).writable())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}
