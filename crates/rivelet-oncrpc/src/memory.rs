//! Allocations whose size a peer chose. A refusal is an error, not the end of the process.

use rivelet_core::Buffer;

use crate::{Error, ErrorKind};

/// A [`Buffer`] copies this much into recycled memory.
pub(crate) const SMALL: usize = 8 << 10;

/// Makes `bytes` able to hold `total` of them.
pub(crate) fn reserve(bytes: &mut Vec<u8>, total: usize) -> Result<(), Error> {
    let more = total.saturating_sub(bytes.len());
    bytes.try_reserve_exact(more).map_err(|_| {
        Error::new(
            ErrorKind::Io,
            format_args!("cannot allocate {total} bytes: the process is out of memory"),
        )
    })
}

#[cfg(feature = "verbs")]
pub(crate) fn concat(parts: &[&[u8]]) -> Result<Buffer, Error> {
    let mut whole = Vec::new();
    reserve(&mut whole, parts.iter().map(|part| part.len()).sum())?;
    for part in parts {
        whole.extend_from_slice(part);
    }
    Ok(whole.into())
}

#[cfg(feature = "verbs")]
pub(crate) fn copy(bytes: &[u8]) -> Result<Buffer, Error> {
    if bytes.len() <= SMALL {
        return Ok(Buffer::copy_from_slice(bytes));
    }
    concat(&[bytes])
}

/// The last `len` bytes, which are copied only if they are few.
pub(crate) fn suffix(mut bytes: Buffer, len: usize) -> Buffer {
    let start = bytes.len() - len;
    if len <= SMALL {
        return Buffer::copy_from_slice(&bytes[start..]);
    }
    let view = bytes.share().slice(start..);
    view.try_into().expect("a buffer is host memory")
}
