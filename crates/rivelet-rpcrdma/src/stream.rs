//! Messages on a byte stream. No standard frames them there, so this is our own: the magic `RVL1`,
//! the message's length as a big-endian `u32`, then the message.

use crate::{DecodeError, Header, View};

const MAGIC: [u8; 4] = *b"RVL1";
/// How many bytes come before each message.
pub const PREFIX_LEN: usize = 8;

/// Why a stream cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// It does not hold frames, or has lost its place among them.
    #[error("the stream does not begin with the magic RVL1 of an RPC-over-RDMA frame")]
    Magic,
    /// A [record](crate::record) has too many fragments.
    #[error("a record has over {} fragments", crate::record::MAX_FRAGMENTS)]
    Fragments,
    /// A message is over the limit.
    #[error("a framed message of {len} bytes is over the limit of {limit}")]
    TooLong {
        /// Its length.
        len: usize,
        /// The limit.
        limit: usize,
    },
    /// The system refused the memory for a message.
    #[error("cannot allocate {len} bytes: the process is out of memory")]
    OutOfMemory {
        /// Its length.
        len: usize,
    },
}

/// A whole frame.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a>(&'a [u8]);

impl<'a> Frame<'a> {
    /// The message's bytes.
    pub fn message(&self) -> &'a [u8] {
        self.0
    }

    /// The message.
    ///
    /// # Errors
    ///
    /// As [`View::decode`]. The frames after it are still sound.
    pub fn decode(&self) -> Result<View<'a>, DecodeError> {
        View::decode(self.0)
    }

    /// How many bytes of the stream it used.
    pub fn used(&self) -> usize {
        PREFIX_LEN + self.0.len()
    }
}

/// What comes before a message of `len` bytes.
///
/// # Errors
///
/// The message has 4 GiB or more.
pub fn encode_prefix(len: usize) -> Result<[u8; PREFIX_LEN], FrameError> {
    let stated = u32::try_from(len).map_err(|_| FrameError::TooLong {
        len,
        limit: u32::MAX as usize,
    })?;
    let mut prefix = [0; PREFIX_LEN];
    prefix.copy_from_slice([MAGIC, stated.to_be_bytes()].as_flattened());
    Ok(prefix)
}

/// The length that the prefix at the front of `stream` states, or `None` if more bytes are needed.
///
/// # Errors
///
/// As soon as it shows that the magic is wrong.
pub fn decode_prefix(stream: &[u8]) -> Result<Option<usize>, FrameError> {
    if !stream.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
        return Err(FrameError::Magic);
    }
    let Some(&[.., a, b, c, d]) = stream.first_chunk::<PREFIX_LEN>() else {
        return Ok(None);
    };
    Ok(Some(u32::from_be_bytes([a, b, c, d]) as usize))
}

/// Appends a frame.
///
/// # Errors
///
/// The message has 4 GiB or more. Nothing is appended.
pub fn write(header: &Header, payload: &[u8], out: &mut Vec<u8>) -> Result<(), FrameError> {
    out.extend_from_slice(&encode_prefix(header.encoded_len() + payload.len())?);
    header.encode(out);
    out.extend_from_slice(payload);
    Ok(())
}

/// The frame at the front of `stream`, or `None` if more bytes are needed.
///
/// # Errors
///
/// As soon as it shows that the magic is wrong, or the message over `limit` bytes.
pub fn read(stream: &[u8], limit: usize) -> Result<Option<Frame<'_>>, FrameError> {
    match decode_prefix(stream)? {
        None => Ok(None),
        Some(len) if len > limit => Err(FrameError::TooLong { len, limit }),
        Some(len) => Ok(stream[PREFIX_LEN..].get(..len).map(Frame)),
    }
}
