//! The format of a link that carries whole messages: the frame's length as a little-endian `u16`,
//! the frame, and then its body. The body of an empty frame is TLS records.

use std::io::IoSlice;

use rivelet_proto::Error;
use rivelet_proto::link_io::{
    Inbound, MAX_FRAME, MAX_FRAME_WITH_BODY, OfferedBody, OutgoingBody, scatter,
};

/// The longest message, for bodies of up to `max_body` bytes.
pub(super) const fn max_message(max_body: usize) -> usize {
    size_of::<u16>() + MAX_FRAME_WITH_BODY + max_body
}

/// Calls `send` with the parts of a message.
pub(super) fn encode<T>(
    frame: &[u8],
    body: Option<&OutgoingBody>,
    send: impl FnOnce(&[&[u8]]) -> T,
) -> Result<T, Error> {
    let body = match body {
        Some(body) => body.bytes.bytes()?,
        None => &[],
    };
    Ok(send(&[&(frame.len() as u16).to_le_bytes(), frame, body]))
}

/// Calls `send` with the parts of each message that it takes to carry `records`, in bodies of up to
/// `max_body` bytes.
pub(super) fn encode_records(
    records: &[IoSlice<'_>],
    max_body: usize,
    mut send: impl FnMut(&[&[u8]]) -> Result<(), Error>,
) -> Result<(), Error> {
    const EMPTY_FRAME: &[u8] = &0u16.to_le_bytes();

    let (mut parts, mut count, mut len) = ([EMPTY_FRAME; 16], 1, 0);
    for part in records.iter().flat_map(|record| record.chunks(max_body)) {
        if len + part.len() > max_body || count == parts.len() {
            send(&parts[..count])?;
            (count, len) = (1, 0);
        }
        parts[count] = part;
        (count, len) = (count + 1, len + part.len());
    }
    send(&parts[..count])
}

/// Lets go of a body that has been copied.
pub(super) fn complete(body: Option<OutgoingBody>, inbound: &mut dyn Inbound) {
    if let Some(id) = body.map(|body| body.id) {
        inbound.completed(id);
    }
}

/// Gives one message to `inbound`, and returns whether that wants more.
pub(super) fn deliver(message: &[u8], inbound: &mut dyn Inbound) -> Result<bool, Error> {
    let (frame, body) = message
        .split_first_chunk()
        .and_then(|(len, rest)| rest.split_at_checked(u16::from_le_bytes(*len).into()))
        .filter(|(frame, _)| frame.len() <= MAX_FRAME)
        .ok_or_else(|| Error::violation("it sent a message that is not a frame"))?;
    if body.is_empty() {
        return Ok(inbound.frame(frame, None));
    }
    if frame.is_empty() {
        return inbound.records(body);
    }
    let offered = OfferedBody {
        id: 0,
        len: body.len(),
    };
    let wants_more = inbound.frame(frame, Some(offered));
    if let Some((id, targets)) = inbound.placement_in_order()?.target {
        scatter(body, targets)?;
        inbound.completed(id);
    }
    Ok(wants_more)
}
