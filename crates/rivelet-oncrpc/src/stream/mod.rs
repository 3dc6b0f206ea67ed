//! Both roles on TCP, in either framing.

mod calling;
mod reader;
mod serving;
mod writer;

use std::io;
use std::net::TcpStream;

use rivelet_core::Buffer;
use rivelet_core::fork::ParentOnly;
use rivelet_rpcrdma::{Header, MIN_HEADER_LEN};

pub(crate) use self::calling::dial;
use self::reader::Reader;
pub(crate) use self::serving::listen;
use self::writer::Writer;
use crate::{Builder, Error, ErrorKind, Transport};

/// A socket that carries whole messages. In our framing each begins with a transport header.
struct Socket {
    tcp: ParentOnly<TcpStream>,
    is_framed: bool,
    reader: Reader,
    writer: Writer,
}

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::Disconnected, cause)
}

impl Socket {
    /// RPC messages of over `unasked` bytes are read only after [`Reader::admit`].
    fn new(tcp: ParentOnly<TcpStream>, settings: &Builder, unasked: usize) -> Result<Self, Error> {
        tcp.set_nonblocking(true)
            .and_then(|()| tcp.set_nodelay(true))
            .map_err(|cause| Error::io("set up a socket", cause))?;
        let is_framed = settings.transport == Transport::Framed;
        let header = if is_framed { MIN_HEADER_LEN } else { 0 };
        Ok(Self {
            tcp,
            is_framed,
            reader: Reader::new(is_framed, settings.max_message + header, unasked + header)?,
            writer: Writer::new(),
        })
    }

    fn wake(&mut self) {
        self.reader.wake();
        self.writer.wake();
    }

    /// Queues a message. Record marking has no header.
    fn put(&mut self, header: &Header, payload: Buffer) {
        self.writer.push(self.is_framed.then_some(header), payload);
        // A socket that has failed says so again at the next poll.
        let _ = self.flush();
    }

    /// Returns whether anything left.
    fn flush(&mut self) -> Result<bool, Error> {
        self.writer.flush(&self.tcp)
    }
}
