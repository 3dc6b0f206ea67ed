//! Messages on a byte stream. No standard frames them there, so this is our own: the magic `RVL1`,
//! the message's length as a big-endian `u32`, then the message.

use crate::{DecodeError, Header, View};

const MAGIC: [u8; 4] = *b"RVL1";
const PREFIX: usize = 8;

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
        PREFIX + self.0.len()
    }
}

/// Appends a frame.
///
/// # Errors
///
/// The message has 4 GiB or more. Nothing is appended.
pub fn write(header: &Header, payload: &[u8], out: &mut Vec<u8>) -> Result<(), FrameError> {
    let len = header.encoded_len() + payload.len();
    let stated = u32::try_from(len).map_err(|_| FrameError::TooLong {
        len,
        limit: u32::MAX as usize,
    })?;
    out.extend_from_slice([MAGIC, stated.to_be_bytes()].as_flattened());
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
    if !stream.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
        return Err(FrameError::Magic);
    }
    let Some((&[.., a, b, c, d], rest)) = stream.split_first_chunk::<PREFIX>() else {
        return Ok(None);
    };
    match u32::from_be_bytes([a, b, c, d]) as usize {
        len if len > limit => Err(FrameError::TooLong { len, limit }),
        len => Ok(rest.get(..len).map(Frame)),
    }
}
