//! Reads and writes that wait for room in a send queue.

use std::collections::VecDeque;

use rivelet_proto::Error;
use rivelet_verbs::{PairId, QueuePair, Registered, RemoteAddress, Work};

use super::link_error;
use super::rings::Rings;

/// The token of a request that is not its body's last. A pair's requests end in order.
const NOT_LAST: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Requests {
    through_windows: VecDeque<Work<'static>>,
    direct: VecDeque<Work<'static>>,
}

impl Requests {
    /// Only the last of `parts` has a completion, whose token is `body`.
    pub(super) fn push(
        &mut self,
        (body, is_direct): (usize, bool),
        parts: impl ExactSizeIterator<Item = (Registered, RemoteAddress)>,
        work: fn(Registered, RemoteAddress) -> Work<'static>,
    ) {
        let queue = if is_direct {
            &mut self.direct
        } else {
            &mut self.through_windows
        };
        for (after, (memory, at)) in (0..parts.len()).rev().zip(parts) {
            let token = if after == 0 { body as u64 } else { NOT_LAST };
            queue.push_back(work(memory, at).token(token).quiet(after > 0));
        }
    }

    /// `requesting` is the pair for those that have no window, if there is one.
    pub(super) fn stage(
        &mut self,
        rings: &mut Rings,
        requesting: Option<PairId>,
    ) -> Result<(), Error> {
        stage(
            &mut self.through_windows,
            rings.requests(),
            &mut rings.pair(),
        )?;
        if !self.direct.is_empty() {
            let lacking = || Error::violation("it gave a key for a queue pair that it lacks");
            let mut pair = rings.pair_of(requesting.ok_or_else(lacking)?);
            stage(&mut self.direct, pair.send_room(), &mut pair)?;
            pair.submit();
        }
        Ok(())
    }
}

/// The body whose last request has this token.
pub(super) fn finished_body(token: u64) -> Option<usize> {
    (token != NOT_LAST).then_some(token as usize)
}

fn stage(
    queue: &mut VecDeque<Work<'static>>,
    room: usize,
    pair: &mut QueuePair<'_>,
) -> Result<(), Error> {
    (queue.drain(..room.min(queue.len()))).try_for_each(|work| pair.stage(work).map_err(link_error))
}
