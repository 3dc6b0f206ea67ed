//! Turns a fuzzer's bytes into lies that are close enough to the truth to be listened to.

use arbitrary::{Result, Unstructured};

/// Mostly a small number, and otherwise one near a power of two, or any.
pub(crate) fn number(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        small @ 0..160 => u64::from(small % 8),
        160..192 => input.arbitrary::<u8>()?.into(),
        192..224 => input.arbitrary::<u16>()?.into(),
        near @ 224..248 => (1u64.checked_shl(input.int_in_range(0..=64)?).unwrap_or(0))
            .wrapping_add(u64::from(near % 3))
            .wrapping_sub(1),
        _ => input.arbitrary()?,
    })
}

/// Up to 255 bytes.
pub(crate) fn bytes<'a>(input: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    let len = usize::from(input.arbitrary::<u8>()?);
    input.bytes(len.min(input.len()))
}

/// Makes a few changes, within the first `reach` bytes.
pub(crate) fn damage(
    message: &mut Vec<u8>,
    reach: usize,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    for _ in 0..input.int_in_range(1..=4)? {
        let at = input.int_in_range(0..=message.len().min(reach))?;
        let end = (at + input.int_in_range(1..=8)?).min(message.len());
        match input.int_in_range(0..=5)? {
            0 => message.truncate(at),
            1 => _ = message.drain(at..end),
            2 => _ = message.splice(at..at, bytes(input)?.iter().copied()),
            3 => message[at..end].copy_from_slice(&number(input)?.to_be_bytes()[8 - (end - at)..]),
            4 if at < end => message[at] = message[at].wrapping_add(input.arbitrary()?),
            _ => input.fill_buffer(&mut message[at..end])?,
        }
    }
    Ok(())
}
