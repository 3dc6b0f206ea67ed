//! Giving a queue pair work.

use std::fmt;

use rdma_mummy_sys::ibv_wr_opcode;

use super::sends::{Signaled, Unfinished};
use super::state::Pair;
use super::windows::Grant;
use super::{CompletionQueue, Side};
use crate::memory::DeviceUse;
use crate::{
    Access, Buffers, Domain, Error, Failure, Fault, Registered, RemoteAddress, RemoteKey, Work,
};

/// A queue pair, borrowed from its [`CompletionQueue`].
///
/// Work, receives and grants are *staged*, and go to the device as one chain at the next
/// [`submit`](Self::submit). The `post` calls do both. A call that is refused gives its memory back
/// at once; one that is not gives it back in a completion, whatever happens.
pub struct QueuePair<'a> {
    pub(super) queue: &'a mut CompletionQueue,
    pub(super) slot: usize,
}

impl QueuePair<'_> {
    #[inline]
    pub(super) fn state(&self) -> &Pair {
        &self.queue.pairs[self.slot]
    }

    /// Its number, by which peers and events name it.
    pub fn number(&self) -> u32 {
        self.state().number
    }

    /// The domain in which its work's memory must be registered.
    pub fn domain(&self) -> &Domain {
        &self.state().domain
    }

    /// The most bytes that a [`Payload`](crate::Payload) can borrow.
    pub fn max_inline(&self) -> usize {
        self.state().sends.max_inline
    }

    /// How many more requests its send queue takes now.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.state().sends.room()
    }

    /// Why it has stopped, if it has.
    #[inline]
    pub fn fault(&self) -> Option<Fault> {
        self.state().fault
    }

    /// Adds work to the chain.
    ///
    /// # Errors
    ///
    /// Gives the buffers back with [`Error::Full`], with [`Error::Stopped`], or because the work
    /// does not suit the pair or its buffers.
    #[inline]
    pub fn stage(&mut self, work: Work<'_>) -> Result<(), Failure<Buffers>> {
        let pair = &mut self.queue.pairs[self.slot];
        let is_datagram = pair.options.queue_key.is_some();
        match pair
            .check_ready()
            .and_then(|()| pair.sends.check(&pair.domain, is_datagram, &work))
        {
            Ok((kind, len)) => pair.sends.stage(pair.work_id(Side::Send), work, kind, len),
            Err(error) => return Err(Failure::new(error, work.payload.buffers)),
        }
        Ok(())
    }

    /// Adds a receive to the chain. Messages take receives in order, and must fit them. Post them
    /// before connecting, so that the peer finds them.
    ///
    /// # Errors
    ///
    /// Gives the buffers back with [`Error::Full`] or [`Error::Stopped`], or if they are too many,
    /// read-only or of another domain, or the pair has a shared queue.
    #[inline]
    pub fn stage_receive(
        &mut self,
        buffers: impl Into<Buffers>,
        token: u64,
    ) -> Result<(), Failure<Buffers>> {
        let (pair, buffers) = (&mut self.queue.pairs[self.slot], buffers.into());
        match (pair.fault, pair.options.shared_queue) {
            (None, None) => {
                pair.receives
                    .stage(&pair.domain, pair.work_id(Side::Receive), buffers, token)
            }
            (Some(fault), _) => Err(Failure::new(fault.into(), buffers)),
            (None, Some(_)) => Err(Failure::new(
                Error::Invalid("the pair takes its receives from a shared queue"),
                buffers,
            )),
        }
    }

    /// Gives the device the chain, with one call. If the device will not take it, the pair stops.
    #[inline]
    pub fn submit(&mut self) {
        match self.queue.pairs[self.slot].submit() {
            0 => {}
            code => self.queue.stop(self.slot, Fault::NotPosted(code)),
        }
    }

    /// Stages work and submits.
    ///
    /// # Errors
    ///
    /// As [`Self::stage`].
    #[inline]
    pub fn post(&mut self, work: Work<'_>) -> Result<(), Failure<Buffers>> {
        self.stage(work).map(|()| self.submit())
    }

    /// Stages a receive and submits.
    ///
    /// # Errors
    ///
    /// As [`Self::stage_receive`].
    #[inline]
    pub fn post_receive(
        &mut self,
        buffers: impl Into<Buffers>,
        token: u64,
    ) -> Result<(), Failure<Buffers>> {
        self.stage_receive(buffers, token).map(|()| self.submit())
    }

    /// Stages the opening of `memory` to this pair's peer alone, through a memory window. Work that
    /// is staged after it can tell the peer the result.
    ///
    /// The grant ends, with a completion, when it is [revoked](Self::revoke), when the peer's
    /// [message](Work::send_with_invalidate) ends it, or when the pair stops. A peer that uses its
    /// key after that stops the pair. A window has 256 keys, so a key does come round again.
    ///
    /// A card may make the peer's writes visible in any order, until a later message's completion.
    ///
    /// # Errors
    ///
    /// Gives the memory back as [`Self::stage`] does, and if the device has no windows, the pages
    /// are mapped read-only, or the pair has all its grants open.
    pub fn grant(
        &mut self,
        memory: Registered,
        access: Access,
        token: u64,
    ) -> Result<RemoteAddress, Failure<Registered>> {
        let pair = &mut self.queue.pairs[self.slot];
        let mut check = || {
            pair.check_ready()?;
            memory.check(&pair.domain, DeviceUse::for_peer(access))?;
            if memory.is_empty() || pair.options.queue_key.is_some() {
                return Err(Error::Invalid(
                    "a grant needs a reliable connection and at least one byte",
                ));
            }
            pair.sends.check_room()?;
            pair.windows.reserve(&pair.domain)?;
            memory
                .pinned
                .allows_windows
                .then_some(())
                .ok_or(Error::ReadOnlyPages)
        };
        if let Err(error) = check() {
            return Err(Failure::new(error, memory));
        }
        let bind = pair.windows.begin(Grant { token, memory }, access);
        let request = pair.sends.push(
            pair.work_id(Side::Send),
            Unfinished::Bind,
            Signaled::WhenDue,
        );
        request.opcode = ibv_wr_opcode::IBV_WR_BIND_MW;
        request.bind_mw_tso_union.bind_mw = bind;
        Ok(RemoteAddress {
            key: RemoteKey(bind.rkey),
            address: bind.bind_info.addr,
        })
    }

    /// Stages the end of a grant. For one that has ended or is ending, it does nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] if the send queue is, and the grant then stands.
    pub fn revoke(&mut self, key: RemoteKey) -> Result<(), Error> {
        let pair = &mut self.queue.pairs[self.slot];
        pair.sends.check_room()?;
        if let Some(window) = pair.windows.close(key) {
            let request = pair.sends.push(
                pair.work_id(Side::Send),
                Unfinished::Revoke(window),
                Signaled::Always,
            );
            request.opcode = ibv_wr_opcode::IBV_WR_LOCAL_INV;
            request.imm_data_invalidated_rkey_union.invalidated_rkey = key.0;
        }
        Ok(())
    }

    /// Destroys it. The peer can then touch nothing, and all its memory is ready in completions.
    pub fn close(self) {
        self.queue.stop(self.slot, Fault::Closed);
        self.queue.pairs.remove(self.slot);
    }
}

impl Pair {
    #[inline]
    fn check_ready(&self) -> Result<(), Error> {
        match self.fault {
            None if self.is_ready => Ok(()),
            None => Err(Error::Invalid("the queue pair is not connected yet")),
            Some(fault) => Err(fault.into()),
        }
    }
}

impl fmt::Debug for QueuePair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({})", self.number())
    }
}
