//! Copies of bodies whose own memory UCX must not be given on an RDMA device.
//!
//! It aborts the process if it cannot pin a body for writing. And it keeps what it has pinned until it
//! sees libc unmap that, so it would use the old pages of a mapping that was ended in another way.

use std::collections::HashMap;

use rivelet_core::{Exposed, Frozen, Pool};
use rivelet_proto::link_io::{BodyId, scatter};
use rivelet_proto::{Error, ErrorKind};

pub(super) struct Staging {
    pool: Pool,
    /// Whether the link is on an RDMA device. Elsewhere nothing is copied.
    pub(super) is_needed: bool,
    /// The block that each incoming body lands in, and its real targets.
    landing: HashMap<usize, (Exposed, Vec<Exposed>)>,
}

impl Staging {
    pub(super) fn new(pool: Pool) -> Self {
        Self {
            pool,
            is_needed: false,
            landing: HashMap::new(),
        }
    }

    /// What UCX is to send for `bytes`.
    pub(super) fn source(&self, bytes: Frozen) -> Result<Frozen, Error> {
        if !self.is_needed || bytes.allocation().is_on_heap() {
            return Ok(bytes);
        }
        let block = self.pool.take_uncleared(bytes.len())?;
        block.copy_in(0, bytes.bytes()?)?;
        Ok(block.seal().expect("it has no other view").freeze())
    }

    /// What UCX is to fill for `targets`.
    pub(super) fn targets(
        &mut self,
        id: BodyId,
        targets: Vec<Exposed>,
    ) -> Result<Vec<Exposed>, Error> {
        if !self.is_needed || targets.iter().all(|it| it.allocation().is_on_heap()) {
            return Ok(targets);
        }
        let block = self
            .pool
            .take_uncleared(targets.iter().map(Exposed::len).sum())?;
        self.landing.insert(id.0, (block.clone(), targets));
        Ok(vec![block])
    }

    pub(super) fn is_landing(&self, id: BodyId) -> bool {
        self.is_needed && self.landing.contains_key(&id.0)
    }

    /// UCX has finished with a body.
    pub(super) fn finish(&mut self, id: BodyId) -> Result<(), Error> {
        if self.is_needed
            && let Some((block, targets)) = self.landing.remove(&id.0)
        {
            let still_held =
                |_| Error::new(ErrorKind::Internal, "UCX kept a body that it had finished");
            scatter(block.seal().map_err(still_held)?.bytes()?, targets)?;
        }
        Ok(())
    }
}
