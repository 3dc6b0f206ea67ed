//! The receives of a queue pair or of a shared queue.

use std::ptr::{NonNull, null_mut};

use rdma_mummy_sys::{
    ibv_create_srq, ibv_destroy_srq, ibv_post_srq_recv, ibv_recv_wr, ibv_sge, ibv_srq,
    ibv_srq_init_attr,
};
use slab::Slab;

use super::WorkId;
use crate::error::in_range;
use crate::memory::DeviceUse;
use crate::sys::{is_destroyed, zeroed};
use crate::{Buffers, Domain, Error, Failure};

pub(super) struct Receive {
    pub(super) token: u64,
    pub(super) buffers: Buffers,
    /// Its place in the order of posting.
    order: u64,
}

pub(super) struct Receives {
    /// Each is named to the device by its key.
    posted: Slab<Receive>,
    count: u64,
    pub(super) depth: u32,
    max_scatter: u32,
    /// Those that the device has not been given yet.
    staged: Vec<ibv_recv_wr>,
    entries: Vec<ibv_sge>,
}

impl Receives {
    pub(super) fn new(depth: u32, max_scatter: u32) -> Self {
        Self {
            posted: Slab::new(),
            count: 0,
            depth,
            max_scatter,
            staged: Vec::new(),
            entries: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.depth as usize - self.posted.len()
    }

    /// `id` lacks only its number.
    #[inline]
    pub(super) fn stage(
        &mut self,
        domain: &Domain,
        id: WorkId,
        buffers: Buffers,
        token: u64,
    ) -> Result<(), Failure<Buffers>> {
        match buffers.check(domain, DeviceUse::Write, self.max_scatter) {
            Err(error) => return Err(Failure::new(error, buffers)),
            Ok(_) if self.room() == 0 => {
                return Err(Failure::new(Error::Full("receive queue"), buffers));
            }
            Ok(_) => {}
        }
        let num_sge = buffers.describe(&mut self.entries);
        self.count += 1;
        let number = self.posted.insert(Receive {
            token,
            buffers,
            order: self.count,
        }) as u32;
        self.staged.push(ibv_recv_wr {
            wr_id: WorkId { number, ..id }.pack(),
            next: null_mut(),
            sg_list: null_mut(),
            num_sge,
        });
        Ok(())
    }

    /// Hands what is staged to `post` as one chain, and returns its result.
    #[inline]
    pub(super) fn submit(&mut self, post: impl FnOnce(*mut ibv_recv_wr) -> i32) -> i32 {
        if self.staged.is_empty() {
            return 0;
        }
        let (first, count) = (self.staged.as_mut_ptr(), self.staged.len());
        let mut entry = self.entries.as_mut_ptr();
        for index in 0..count {
            // SAFETY: the index is in bounds, and this is the only reference.
            let request = unsafe { &mut *first.add(index) };
            request.sg_list = entry;
            entry = entry.wrapping_add(request.num_sge as usize);
            if index + 1 < count {
                request.next = first.wrapping_add(index + 1);
            }
        }
        let code = post(first);
        self.staged.clear();
        self.entries.clear();
        code
    }

    /// The receive that the device has reported.
    #[inline]
    pub(super) fn finish(&mut self, number: u32) -> Option<Receive> {
        self.posted.try_remove(number as usize)
    }

    /// Every receive with its number, oldest first. The device must be unable to touch them.
    pub(super) fn flush(&mut self) -> Vec<(u32, Receive)> {
        self.staged.clear();
        let posted = std::mem::take(&mut self.posted).into_iter();
        let mut all = Vec::from_iter(posted.map(|(number, receive)| (number as u32, receive)));
        all.sort_by_key(|(_, receive)| receive.order);
        all
    }
}

/// A shared receive queue.
pub(super) struct SharedQueue {
    pub(super) raw: NonNull<ibv_srq>,
    pub(super) receives: Receives,
}

impl SharedQueue {
    pub(super) fn new(domain: &Domain, depth: u32, max_scatter: u32) -> Result<Self, Error> {
        let limits = domain.limits();
        if limits.max_shared_queues == 0 {
            return Err(domain.unsupported("shared receive queues"));
        }
        let mut attributes: ibv_srq_init_attr = zeroed();
        attributes.attr.max_wr = in_range("a depth of", depth, 1, limits.max_queue_depth)?;
        attributes.attr.max_sge =
            in_range("a scatter list of", max_scatter, 1, limits.max_scatter)?;
        // SAFETY: the completion queue that keeps this also keeps the domain.
        let raw = unsafe { ibv_create_srq(domain.as_raw(), &mut attributes) };
        let raw = domain.device().made("make a shared receive queue", raw)?;
        Ok(Self {
            raw,
            receives: Receives::new(depth, max_scatter),
        })
    }

    pub(super) fn post(
        &mut self,
        domain: &Domain,
        id: WorkId,
        buffers: Buffers,
        token: u64,
    ) -> Result<(), Failure<Buffers>> {
        let number = self.receives.posted.vacant_key();
        self.receives.stage(domain, id, buffers, token)?;
        // SAFETY: `receives` owns the buffers until the device reports them or the queue is destroyed.
        let code = self.receives.submit(|first| unsafe {
            ibv_post_srq_recv(self.raw.as_ptr(), first, &mut null_mut())
        });
        let refused = |error| Failure::new(error, self.receives.posted.remove(number).buffers);
        domain
            .device()
            .check("post a receive", code)
            .map_err(refused)
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The call refuses while a queue pair still uses it.
        if !is_destroyed(unsafe { ibv_destroy_srq(self.raw.as_ptr()) }) {
            std::mem::forget(self.receives.flush());
        }
    }
}
