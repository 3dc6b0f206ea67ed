//! A send queue: chaining requests, and keeping their memory until they end.

use std::collections::VecDeque;

use rdma_mummy_sys::{
    atomic_t, ibv_qp_cap, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode as opcode, rdma_t,
    ud_t,
};

use super::WorkId;
use crate::memory::DeviceUse;
use crate::sys::zeroed;
use crate::work::Action;
use crate::{AddressHandle, Buffers, Domain, Error, Kind, Limits, Payload, RemoteAddress, Work};

const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;

/// What a request on the queue is for.
pub(super) enum Unfinished {
    Work {
        kind: Kind,
        token: u64,
        len: usize,
        buffers: Buffers,
        _handle: Option<AddressHandle>,
    },
    Bind,
    /// Of the window with this index.
    Revoke(usize),
}

/// Whether a request asks the device for a completion of its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Signaled {
    Always,
    /// Only if a quarter of the queue has gone without one.
    WhenDue,
}

pub(super) struct Sends {
    /// Oldest first. They end in this order.
    unfinished: VecDeque<Unfinished>,
    /// The number of the oldest. Numbers wrap.
    oldest: u32,
    /// How many in a row have not asked for a completion.
    quiet: u32,
    pub(super) depth: u32,
    max_scatter: u32,
    pub(super) max_inline: usize,
    invalidating_send: u32,
    /// Those that the device has not been given yet. Their pointers are set when it is.
    staged: Vec<ibv_send_wr>,
    entries: Vec<ibv_sge>,
    inline: Vec<u8>,
}

impl Sends {
    pub(super) fn new(depth: u32, max_scatter: u32, granted: &ibv_qp_cap, limits: &Limits) -> Self {
        Self {
            unfinished: VecDeque::with_capacity(depth as usize),
            oldest: 0,
            quiet: 0,
            depth,
            max_scatter,
            max_inline: granted.max_inline_data as usize,
            invalidating_send: limits.invalidating_send,
            staged: Vec::new(),
            entries: Vec::new(),
            inline: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        self.depth as usize - self.unfinished.len()
    }

    #[inline]
    pub(super) fn check_room(&self) -> Result<(), Error> {
        match self.room() {
            0 => Err(Error::Full("send queue")),
            _ => Ok(()),
        }
    }

    /// Returns the work's kind and length, if it can be staged.
    #[inline]
    pub(super) fn check(
        &self,
        domain: &Domain,
        is_datagram: bool,
        work: &Work<'_>,
    ) -> Result<(Kind, usize), Error> {
        let Payload { inline, buffers } = &work.payload;
        let kind = work.action.kind();
        let device_use = match kind {
            Kind::Read | Kind::Atomic => DeviceUse::Write,
            _ => DeviceUse::Read,
        };
        let len = inline.len() + buffers.check(domain, device_use, self.max_scatter)?;
        let invalid = |text| Err(Error::Invalid(text));
        match &work.action {
            _ if inline.len() > self.max_inline => {
                invalid("the bytes are too many to go inline; register them")
            }
            action if is_datagram != matches!(action, Action::SendTo { .. }) => {
                invalid("`send_to` is for datagram pairs, and is all that they can do")
            }
            Action::SendTo { handle, .. } if !handle.0.domain.is(domain) => {
                invalid("the address handle is of another protection domain")
            }
            Action::Read(_)
                if domain.limits().needs_open_read_targets
                    && buffers.iter().any(|it| !it.pinned.is_open()) =>
            {
                invalid("on this device a read's target must come from `register_read_target`")
            }
            _ if kind == Kind::Atomic && !domain.limits().has_atomics => {
                Err(domain.unsupported("atomics"))
            }
            Action::CompareAndSwap { at, .. } | Action::FetchAndAdd(at, _)
                if len != 8 || at.address % 8 != 0 =>
            {
                invalid(
                    "an atomic needs a buffer of 8 bytes, and an address that is a multiple of 8",
                )
            }
            _ => self.check_room().map(|()| (kind, len)),
        }
    }

    /// `kind` and `len` come from [`Self::check`].
    #[inline]
    pub(super) fn stage(&mut self, id: WorkId, work: Work<'_>, kind: Kind, len: usize) {
        let Work {
            action,
            payload: Payload { inline, buffers },
            token,
            is_quiet,
        } = work;
        let (num_sge, flags) = if inline.is_empty() {
            (buffers.describe(&mut self.entries), 0)
        } else {
            self.entries.push(ibv_sge {
                addr: self.inline.len() as u64,
                length: inline.len() as u32,
                lkey: 0,
            });
            self.inline.extend_from_slice(inline);
            (1, INLINE)
        };
        let _handle = match &action {
            Action::SendTo { handle, .. } => Some(handle.clone()),
            _ => None,
        };
        let signaled = if is_quiet {
            Signaled::WhenDue
        } else {
            Signaled::Always
        };
        let invalidating_send = self.invalidating_send;
        let request = self.push(
            id,
            Unfinished::Work {
                kind,
                token,
                len,
                buffers,
                _handle,
            },
            signaled,
        );
        request.num_sge = num_sge;
        request.send_flags |= flags;
        describe(&action, invalidating_send, request);
    }

    /// Adds a request for the caller to fill in. There must be room.
    #[inline]
    pub(super) fn push(
        &mut self,
        id: WorkId,
        what: Unfinished,
        signaled: Signaled,
    ) -> &mut ibv_send_wr {
        let number = self.oldest.wrapping_add(self.unfinished.len() as u32);
        self.unfinished.push_back(what);
        let request = self.staged.push_mut(zeroed());
        request.wr_id = WorkId { number, ..id }.pack();
        self.quiet += 1;
        if signaled == Signaled::Always || self.quiet >= self.depth / 4 {
            request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.quiet = 0;
        }
        request
    }

    /// Hands what is staged to `post` as one chain, and returns its result.
    #[inline]
    pub(super) fn submit(&mut self, post: impl FnOnce(*mut ibv_send_wr) -> i32) -> i32 {
        if self.staged.is_empty() {
            return 0;
        }
        let (first, count) = (self.staged.as_mut_ptr(), self.staged.len());
        let mut entry = self.entries.as_mut_ptr();
        for index in 0..count {
            // SAFETY: the index is in bounds, and this is the only reference.
            let request = unsafe { &mut *first.add(index) };
            if request.send_flags & INLINE != 0 {
                // SAFETY: an inline request has one entry, which holds the offset of its bytes.
                unsafe { (*entry).addr += self.inline.as_ptr().expose_provenance() as u64 };
            }
            request.sg_list = entry;
            entry = entry.wrapping_add(request.num_sge as usize);
            if index + 1 < count {
                request.next = first.wrapping_add(index + 1);
            }
        }
        let code = post(first);
        self.staged.clear();
        self.entries.clear();
        self.inline.clear();
        code
    }

    /// How many unfinished requests come before the one with this number, if it is unfinished.
    #[inline]
    pub(super) fn place_of(&self, number: u32) -> Option<usize> {
        Some(number.wrapping_sub(self.oldest) as usize)
            .filter(|&place| place < self.unfinished.len())
    }

    /// Takes the oldest request. The device must be done with it.
    #[inline]
    pub(super) fn finish_oldest(&mut self) -> Option<Unfinished> {
        let oldest = self.unfinished.pop_front()?;
        self.oldest = self.oldest.wrapping_add(1);
        Some(oldest)
    }
}

#[inline]
fn describe(action: &Action, invalidating_send: u32, request: &mut ibv_send_wr) {
    let range = |at: RemoteAddress| rdma_t {
        remote_addr: at.address,
        rkey: at.key.0,
    };
    let atomic = |at: RemoteAddress, compare_add, swap| atomic_t {
        remote_addr: at.address,
        compare_add,
        swap,
        rkey: at.key.0,
    };
    let (target, extra) = (
        &mut request.wr,
        &mut request.imm_data_invalidated_rkey_union,
    );
    request.opcode = match *action {
        Action::Send => opcode::IBV_WR_SEND,
        Action::SendWithImmediate(immediate) => {
            extra.imm_data = immediate.to_be();
            opcode::IBV_WR_SEND_WITH_IMM
        }
        Action::SendWithInvalidate(key) => {
            extra.invalidated_rkey = key.0;
            invalidating_send
        }
        Action::SendTo {
            ref handle,
            pair,
            queue_key,
        } => {
            target.ud = ud_t {
                ah: handle.0.raw.as_ptr(),
                remote_qpn: pair,
                remote_qkey: queue_key,
            };
            opcode::IBV_WR_SEND
        }
        Action::Write(to) => {
            target.rdma = range(to);
            opcode::IBV_WR_RDMA_WRITE
        }
        Action::WriteWithImmediate(to, immediate) => {
            (target.rdma, extra.imm_data) = (range(to), immediate.to_be());
            opcode::IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Action::Read(from) => {
            target.rdma = range(from);
            opcode::IBV_WR_RDMA_READ
        }
        Action::CompareAndSwap { at, expected, new } => {
            target.atomic = atomic(at, expected, new);
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Action::FetchAndAdd(at, addend) => {
            target.atomic = atomic(at, addend, 0);
            opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
    };
}
