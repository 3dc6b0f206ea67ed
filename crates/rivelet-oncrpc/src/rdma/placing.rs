//! Where each part of a reply goes, given what its call offered (§3.4.6, §3.5.3).

use rivelet_core::{Buffer, Frozen};
use rivelet_rpcrdma::{Body, Chunks, Header, Segment, cut, fill};

use crate::Message;

/// A reply, ready to go.
pub(super) struct Placed {
    pub(super) body: Body,
    pub(super) payload: Buffer,
    /// What to write before the message is sent.
    pub(super) writes: Vec<(Frozen, Segment)>,
}

/// `None` if the reply outgrows the offer, or memory. Nothing has been written then (§4.5.3).
pub(super) fn place(
    offered: &Chunks,
    Message { mut bytes, items }: Message,
    threshold: usize,
) -> Option<Placed> {
    let (mut echo, mut writes, mut removed) = (Chunks::default(), Vec::new(), Vec::new());
    let mut scatter = |chunk: &[Segment], bytes: Option<Frozen>| {
        let filled = fill(
            chunk.iter().copied(),
            bytes.as_ref().map_or(0, Frozen::len) as u64,
        )?;
        let mut start = 0;
        for &segment in filled.iter().filter(|segment| segment.length > 0) {
            let end = start + segment.length as usize;
            writes.push((bytes.as_ref()?.slice(start..end), segment));
            start = end;
        }
        Some(filled)
    };

    let mut items = items.into_iter();
    for chunk in &offered.writes {
        // An empty chunk asks for its result inline (§4.3.2.3).
        let item = items.next().filter(|_| !chunk.is_empty());
        echo.writes.push(scatter(
            chunk,
            item.clone().map(|item| bytes.share().slice(item)),
        )?);
        removed.extend(item);
    }
    if !removed.is_empty() {
        let mut reduced = Vec::new();
        let placed: usize = removed.iter().map(|item| item.len()).sum();
        reduced.try_reserve_exact(bytes.len() - placed).ok()?;
        cut(&bytes, &removed, &mut reduced).ok()?;
        bytes = reduced.into();
    }

    echo.reply = offered
        .reply
        .as_ref()
        .and_then(|chunk| scatter(chunk, None));
    let header_len = Header::new(0, 0, Body::Msg(echo.clone())).encoded_len();
    if header_len + bytes.len() <= threshold {
        return Some(Placed {
            body: Body::Msg(echo),
            payload: bytes,
            writes,
        });
    }
    echo.reply = Some(scatter(
        offered.reply.as_ref().filter(|_| header_len <= threshold)?,
        Some(bytes.into()),
    )?);
    Some(Placed {
        body: Body::NoMsg(echo),
        payload: Buffer::new(),
        writes,
    })
}
