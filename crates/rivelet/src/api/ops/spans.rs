//! Checking a transfer's spans. The owner checks too, but only a check before the first request keeps
//! a bad push from being half written.

use std::collections::VecDeque;

use rivelet_blob::LeaseToken;
use rivelet_proto::leases::Status;
use rivelet_proto::segments::{TransferMemory, fits};
use rivelet_proto::{Error, ErrorKind, Span};

/// Returns those that are not empty.
pub(super) fn check_spans(
    token: &LeaseToken,
    memory: &TransferMemory,
    spans: impl Iterator<Item = Span>,
    limit: usize,
) -> Result<VecDeque<Span>, Error> {
    let is_push = matches!(memory, TransferMemory::ReadOnly(_));
    if is_push && !token.is_writable() {
        Status::READ_ONLY.into_result()?;
    }
    let mut checked = Vec::new();
    for (index, span) in spans.enumerate() {
        if index >= limit {
            let text = format!("a transfer is limited to {limit} spans");
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let (remote, local, len) = span.parts();
        for (what, offset, size) in [
            ("lease", remote, token.size()),
            ("local memory", local, memory.len()),
        ] {
            if !fits(offset, len, size) {
                let text = format!(
                    "span {index}, of {len} bytes at {offset}, lies outside the {what}, which has {size}"
                );
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
        }
        checked.push(span);
    }
    check_apart(&checked, is_push)?;
    checked.retain(|span| span.parts().2 > 0);
    Ok(checked.into())
}

/// Spans land in any order, so where two overlap the result would be chance.
fn check_apart(spans: &[Span], is_push: bool) -> Result<(), Error> {
    let written = spans.iter().enumerate().filter_map(|(index, span)| {
        let (remote, local, len) = span.parts();
        let start = if is_push { remote } else { local };
        (len > 0).then_some((start, start + len, index))
    });
    if written.clone().is_sorted_by(|one, next| one.1 <= next.0) {
        return Ok(());
    }
    let mut written = Vec::from_iter(written);
    written.sort_unstable();
    let Some([one, next]) = written.array_windows().find(|[one, next]| one.1 > next.0) else {
        return Ok(());
    };
    let (first, second) = (one.2.min(next.2), one.2.max(next.2));
    let place = if is_push { "lease" } else { "local memory" };
    let text = format!(
        "spans {first} and {second} both write byte {} of the {place}",
        next.0
    );
    Err(Error::new(ErrorKind::Invalid, text))
}
