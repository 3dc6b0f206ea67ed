//! Record marking (RFC 5531 §11), which is how every ONC RPC server frames messages on TCP.
//!
//! A record is one or more fragments. Each follows a word that holds its length, and in the top bit
//! whether it is the last.

use std::borrow::Cow;

use crate::stream::FrameError;

const LAST: u32 = 1 << 31;
/// The most fragments in a record. Empty ones would otherwise let a record grow for ever.
pub const MAX_FRAGMENTS: usize = 8192;

/// A whole record.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    message: Cow<'a, [u8]>,
    used: usize,
}

impl Record<'_> {
    /// The RPC message.
    pub fn message(&self) -> &[u8] {
        &self.message
    }

    /// How many bytes of the stream it used.
    pub fn used(&self) -> usize {
        self.used
    }
}

/// The word before a fragment, for a reader or writer that does not hold whole records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// How many bytes the fragment has.
    pub len: usize,
    /// Whether it ends its record.
    pub is_last: bool,
}

impl Mark {
    /// How many bytes of the stream a mark uses.
    pub const LEN: usize = 4;

    /// The mark at the front of `stream`, or `None` if more bytes are needed.
    pub fn decode(stream: &[u8]) -> Option<Self> {
        let word = u32::from_be_bytes(*stream.first_chunk()?);
        Some(Self {
            len: (word & !LAST) as usize,
            is_last: word & LAST != 0,
        })
    }

    /// Its bytes.
    ///
    /// # Errors
    ///
    /// The fragment has 2 GiB or more.
    pub fn encode(self) -> Result<[u8; Self::LEN], FrameError> {
        let (len, limit) = (self.len, !LAST as usize);
        if len > limit {
            return Err(FrameError::TooLong { len, limit });
        }
        let flag = if self.is_last { LAST } else { 0 };
        Ok((len as u32 | flag).to_be_bytes())
    }
}

/// Appends a record of one fragment.
///
/// # Errors
///
/// The message has 2 GiB or more. Nothing is appended.
pub fn write(message: &[u8], out: &mut Vec<u8>) -> Result<(), FrameError> {
    let mark = Mark {
        len: message.len(),
        is_last: true,
    };
    out.extend_from_slice(&mark.encode()?);
    out.extend_from_slice(message);
    Ok(())
}

/// The record at the front of `stream`, or `None` if more bytes are needed.
///
/// # Errors
///
/// As soon as it shows that the message is over `limit` bytes or [`MAX_FRAGMENTS`]; or there is no
/// memory in which to join its fragments.
pub fn read(stream: &[u8], limit: usize) -> Result<Option<Record<'_>>, FrameError> {
    let (mut rest, mut earlier, mut len) = (stream, Vec::new(), 0usize);
    while earlier.len() < MAX_FRAGMENTS {
        let Some(mark) = Mark::decode(rest) else {
            return Ok(None);
        };
        len = len.saturating_add(mark.len);
        if len > limit {
            return Err(FrameError::TooLong { len, limit });
        }
        let Some((fragment, after)) = rest[Mark::LEN..].split_at_checked(mark.len) else {
            return Ok(None);
        };
        rest = after;
        if mark.is_last {
            let message = if earlier.is_empty() {
                fragment.into()
            } else {
                earlier.push(fragment);
                join(&earlier, len)?.into()
            };
            return Ok(Some(Record {
                message,
                used: stream.len() - rest.len(),
            }));
        }
        earlier.push(fragment);
    }
    Err(FrameError::Fragments)
}

fn join(fragments: &[&[u8]], len: usize) -> Result<Vec<u8>, FrameError> {
    let mut message = Vec::new();
    message
        .try_reserve_exact(len)
        .map_err(|_| FrameError::OutOfMemory { len })?;
    for fragment in fragments {
        message.extend_from_slice(fragment);
    }
    Ok(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_join_and_a_torn_record_waits() {
        let mut stream = b"\0\0\0\x02ab\0\0\0\0".to_vec();
        write(b"cde", &mut stream).unwrap();
        assert_eq!(stream[10..], *b"\x80\0\0\x03cde");
        assert!((0..stream.len()).all(|len| read(&stream[..len], 5).unwrap().is_none()));
        stream.push(0x80);
        let record = read(&stream, 5).unwrap().unwrap();
        assert_eq!((record.message(), record.used()), (&b"abcde"[..], 17));
    }

    #[test]
    fn limits_are_checked_before_the_bytes_come() {
        assert_eq!(
            read(b"\0\0\0\x02ab\x80\0\0\x04", 5).unwrap_err(),
            FrameError::TooLong { len: 6, limit: 5 }
        );
        assert_eq!(
            read(&[0; 4 * MAX_FRAGMENTS], 5).unwrap_err(),
            FrameError::Fragments
        );
    }
}
