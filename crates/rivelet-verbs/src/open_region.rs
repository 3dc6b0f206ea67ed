//! Memory that peers reach through a registration of its own.

use crate::registration::{Pinned, Reserve};
use crate::{Access, Domain, Error, Failure, Memory, RemoteAddress};

impl Domain {
    /// Opens memory to every peer of this domain's queue pairs that knows the key.
    ///
    /// Where the device has windows, a [grant](crate::QueuePair::grant) is cheaper, and serves one peer only.
    ///
    /// # Errors
    ///
    /// As [`Self::register`], and if `access` would change read-only memory.
    pub fn open(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<OpenRegion, Failure<Memory>> {
        Pinned::open(self, memory.into(), access, Reserve::NONE).map(OpenRegion)
    }

    /// Like [`Self::open`], and leaves as much of the locked-memory limit as [`Self::register_cached`] does.
    ///
    /// # Errors
    ///
    /// As [`Self::open`].
    pub fn open_leaving_room(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<OpenRegion, Failure<Memory>> {
        Pinned::open(self, memory.into(), access, Reserve::BESIDE_RANGES).map(OpenRegion)
    }
}

/// Memory that peers can reach, until this is closed or dropped.
#[derive(Debug)]
pub struct OpenRegion(Pinned);

impl OpenRegion {
    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> RemoteAddress {
        self.0.remote()
    }

    /// Shuts peers out and gives the memory back.
    ///
    /// # Errors
    ///
    /// The device refuses, and the memory is then leaked.
    pub fn close(mut self) -> Result<Memory, Error> {
        Ok(self.0.close()?.expect("it has been open until now"))
    }
}
