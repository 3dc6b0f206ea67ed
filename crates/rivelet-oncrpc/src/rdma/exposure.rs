//! Opening a call's memory to the responder, and closing it before anyone else sees it (§4.4.1).

use rivelet_verbs::{Access, Memory, OpenRegion, Registered, RemoteAddress, RemoteKey};

use super::Channel;
use crate::Error;

/// Memory that is pinned, and that only a window is missing for.
pub(super) enum Pinned {
    ForWindow(Registered, Access),
    Open(OpenRegion),
}

impl Pinned {
    /// The responder may only read arguments, and only write the rest.
    pub(super) fn new(memory: Memory, has_windows: bool, channel: &Channel) -> Result<Self, Error> {
        let access = if matches!(memory, Memory::Frozen(_)) {
            Access::READ
        } else {
            Access::WRITE
        };
        let domain = channel.queue.domain();
        if !has_windows {
            return Ok(Self::Open(domain.open(memory, access)?));
        }
        let memory = match memory {
            Memory::Frozen(bytes) => channel.cheapest_to_pin(bytes)?.into(),
            other => other,
        };
        let registered = match domain.register_for_grant(memory) {
            // Such pages can have no window, and a reply may invalidate any key.
            Err(refused) if matches!(refused.error(), rivelet_verbs::Error::ReadOnlyPages) => {
                let Memory::Frozen(bytes) = refused.into_inner() else {
                    unreachable!("other memory can be written")
                };
                channel.or_any_pin(domain.register_cached(channel.copy_to_block(&bytes)?))?
            }
            other => channel.or_any_pin(other)?,
        };
        Ok(Self::ForWindow(registered, access))
    }
}

/// All that one call has open.
#[derive(Default)]
pub(super) struct Exposure {
    keys: Vec<RemoteKey>,
    /// How many of those windows the device has not closed yet.
    pub(super) windows: usize,
    regions: Vec<OpenRegion>,
}

impl Exposure {
    /// A window's completion has the XID as its token.
    pub(super) fn add(
        &mut self,
        pinned: Pinned,
        xid: u32,
        channel: &mut Channel,
    ) -> Result<RemoteAddress, Error> {
        match pinned {
            Pinned::Open(region) => Ok(self.regions.push_mut(region).remote()),
            Pinned::ForWindow(memory, access) => {
                let at = channel.pair().grant(memory, access, xid.into())?;
                self.keys.push(at.key);
                self.windows += 1;
                Ok(at)
            }
        }
    }

    /// Closes the regions, and returns the keys to revoke. An error must end the connection.
    pub(super) fn close(&mut self) -> Result<Vec<RemoteKey>, Error> {
        for region in self.regions.drain(..) {
            region.close()?;
        }
        Ok(std::mem::take(&mut self.keys))
    }
}
