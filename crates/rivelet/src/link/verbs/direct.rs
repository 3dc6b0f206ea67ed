//! Two more queue pairs, for bodies that can have no window.
//!
//! A registration is open to every peer of its domain. So this side serves such reads and writes on a pair that
//! has a private domain, and requests its own on a pair in the shared one, where its memory is registered.

use rivelet_proto::Error;
use rivelet_verbs::{CompletionQueue, PairAddress, PairId, PairOptions};

use super::link_error;

const DEPTH: u32 = 64;
/// What the two pairs take of the completion queue.
pub(super) const COMPLETIONS: u32 = DEPTH + 3;

/// The number and the first packet of a side's requesting pair, and of its serving pair.
pub(super) type Numbers = [(u32, u32); 2];

#[derive(Clone, Copy)]
pub(super) struct Direct {
    pub(super) requesting: PairId,
    pub(super) serving: PairId,
}

impl Direct {
    pub(super) fn new(
        queue: &mut CompletionQueue,
        options: PairOptions,
    ) -> Result<(Self, Numbers), rivelet_verbs::Error> {
        let options = options.receive_depth(1).max_inline(0);
        let private = queue.domain().sibling()?;
        let requesting = queue.create_pair(options.send_depth(DEPTH))?;
        let serving = queue.create_pair_in(&private, options.send_depth(1))?;
        let mut numbers = |id| {
            let address = queue.pair(id)?.address()?;
            Ok::<_, rivelet_verbs::Error>((address.number(), address.first_packet()))
        };
        Ok((
            Self {
                requesting,
                serving,
            },
            [numbers(requesting)?, numbers(serving)?],
        ))
    }

    /// `peer` is the address of the peer's first pair.
    pub(super) fn connect(
        self,
        queue: &mut CompletionQueue,
        peer: &PairAddress,
        [requesting, serving]: Numbers,
    ) -> Result<(), Error> {
        for (id, (number, first_packet)) in [(self.requesting, serving), (self.serving, requesting)]
        {
            let address = peer.sibling(number, first_packet).map_err(link_error)?;
            (queue.pair(id).and_then(|mut pair| pair.connect(&address))).map_err(link_error)?;
        }
        Ok(())
    }
}
