//! A TLS session that carries frames and their bodies.

use std::io::{self, BufRead, IoSlice, Write};

use rivelet_proto::link_io::{BodyId, Inbound};
use rivelet_proto::{Error, ErrorKind};

use crate::link::deframer::{Deframer, prefix};

/// A short frame is put together on the stack, since rustls allocates to gather one.
const MAX_JOINED: usize = 256;
/// So many records are well within a body's size, which is what a link takes.
const RECORDS_AT_ONCE: usize = 32;

/// Its plaintext is a stream of frames.
#[derive(Debug)]
pub struct Tls {
    pub(super) connection: rustls::Connection,
    deframer: Deframer,
    /// Plaintext that is part of a frame, or that came after a pause.
    held: Vec<u8>,
    /// How much has been encrypted since the last transmission.
    unsent: usize,
    /// Whether records have been refused. Later ones would look damaged to rustls, which would then
    /// encrypt nothing more, not even the notice that has the true cause.
    has_refused: bool,
    /// A frame that came in the clear, after which the link is of no use.
    pub(in crate::link) stray_frame: Option<Vec<u8>>,
}

/// Why records cannot be taken.
pub(super) enum Fault {
    Tls(rustls::Error),
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        use rustls::Error::{AlertReceived, DecryptError, InvalidMessage, PeerSentOversizedRecord};

        let text = match fault {
            Fault::Other(error) => return error,
            Fault::Tls(DecryptError | InvalidMessage(_) | PeerSentOversizedRecord) => {
                "a TLS record was changed, repeated, reordered or cut on its way here".to_owned()
            }
            Fault::Tls(AlertReceived(rustls::AlertDescription::BadRecordMac)) => {
                "a TLS record was changed, repeated, reordered or cut on its way to the peer"
                    .to_owned()
            }
            Fault::Tls(error) => format!("TLS failed: {}", error.to_string().escape_debug()),
        };
        Self::new(ErrorKind::Protocol, text)
    }
}

fn io_fault(error: io::Error) -> Error {
    Error::new(ErrorKind::Protocol, format!("TLS failed: {error}"))
}

impl Tls {
    pub(super) fn new(mut connection: rustls::Connection) -> Self {
        // A session sends only while its link has room, and that is the bound.
        connection.set_buffer_limit(None);
        Self {
            connection,
            deframer: Deframer::default(),
            held: Vec::new(),
            unsent: 0,
            has_refused: false,
            stray_frame: None,
        }
    }

    /// Encrypts the frame that these parts make up, and its body, for [`Self::transmit`].
    ///
    /// # Errors
    ///
    /// rustls took less than all.
    pub fn encrypt(&mut self, frame: [&[u8]; 3], body: &[u8]) -> Result<(), Error> {
        let frame_len = frame.iter().map(|part| part.len()).sum();
        let prefix = prefix(frame_len, body.len());
        let parts = [&prefix, frame[0], frame[1], frame[2], body].map(IoSlice::new);
        let len = prefix.len() + frame_len + body.len();
        self.unsent += len;
        let written = if len <= MAX_JOINED {
            let mut joined = [0; MAX_JOINED];
            let len = (&mut joined[..]).write_vectored(&parts).map_err(io_fault)?;
            self.connection.writer().write(&joined[..len])
        } else {
            self.connection.writer().write_vectored(&parts)
        };
        match written {
            Ok(written) if written == len => Ok(()),
            written => Err(io_fault(
                written.err().unwrap_or(io::ErrorKind::WriteZero.into()),
            )),
        }
    }

    pub(in crate::link) fn unsent(&self) -> usize {
        self.unsent
    }

    /// Gives `send` every record that is ready.
    ///
    /// # Errors
    ///
    /// That of `send`.
    pub fn transmit(
        &mut self,
        send: impl FnMut(&[IoSlice<'_>]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.unsent = 0;
        let mut sink = Sink(send, Ok(()));
        while self.connection.wants_write() && sink.1.is_ok() {
            self.connection.write_tls(&mut sink).map_err(io_fault)?;
        }
        sink.1
    }

    /// Whether whole frames may be waiting, which a call of [`Self::decrypt`] with no bytes delivers.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.deframer.is_paused
    }

    /// Gives `inbound` the frames of each record whose tag is right, and returns whether that wants more.
    ///
    /// # Errors
    ///
    /// A record is not the peer's next, or what it holds is no frame.
    pub fn decrypt(&mut self, records: &[u8], inbound: &mut dyn Inbound) -> Result<bool, Error> {
        if self.has_refused {
            return Err(Error::violation(
                "it sent records after some that were refused",
            ));
        }
        let received = self.receive(records, inbound);
        self.has_refused = received.is_err();
        Ok(received?)
    }

    pub(super) fn receive(
        &mut self,
        mut records: &[u8],
        inbound: &mut dyn Inbound,
    ) -> Result<bool, Fault> {
        let Self {
            connection,
            deframer,
            held,
            ..
        } = self;
        if deframer.is_paused {
            parse_held(deframer, held, inbound)?;
        }
        while !records.is_empty() {
            if connection.read_tls(&mut records).map_err(io_fault)? == 0 {
                let text = "the peer ended its TLS session";
                return Err(Error::new(ErrorKind::Disconnected, text).into());
            }
            let processed = connection.process_new_packets();
            // What came before a bad record is as good as ever.
            let mut reader = connection.reader();
            while let Ok(plaintext @ [_, ..]) = reader.fill_buf() {
                let (mut rest, len) = (plaintext, plaintext.len());
                let is_direct = held.is_empty() && !deframer.is_paused;
                if is_direct {
                    deframer.parse(&mut rest, inbound)?;
                }
                held.extend_from_slice(rest);
                reader.consume(len);
                if !is_direct && !deframer.is_paused {
                    parse_held(deframer, held, inbound)?;
                }
            }
            processed.map_err(Fault::Tls)?;
        }
        Ok(!deframer.is_paused)
    }

    pub(in crate::link) fn let_go(&mut self, id: BodyId) -> bool {
        self.deframer.let_go(id)
    }

    pub(in crate::link) fn shrink(&mut self) {
        self.held.shrink_to_fit();
    }
}

fn parse_held(
    deframer: &mut Deframer,
    held: &mut Vec<u8>,
    inbound: &mut dyn Inbound,
) -> Result<(), Error> {
    let mut rest = &held[..];
    deframer.parse(&mut rest, inbound)?;
    held.drain(..held.len() - rest.len());
    Ok(())
}

/// Keeps the error of sending what it takes.
struct Sink<F>(F, Result<(), Error>);

impl<F: FnMut(&[IoSlice<'_>]) -> Result<(), Error>> Write for Sink<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        let records = &records[..records.len().min(RECORDS_AT_ONCE)];
        self.1 = (self.0)(records);
        Ok(records.iter().map(|record| record.len()).sum())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
