//! One queue pair, from its making to the moment that all its memory is given back.

use std::collections::VecDeque;
use std::ptr::{NonNull, null_mut};

use rdma_mummy_sys::{
    ibv_cq, ibv_create_qp, ibv_destroy_qp, ibv_modify_qp, ibv_post_recv, ibv_post_send, ibv_qp,
    ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_init_attr, ibv_qp_state, ibv_qp_type, ibv_srq, ibv_wc,
    ibv_wc_flags, ibv_wc_opcode,
};

use super::receives::{Receive, Receives};
use super::sends::{Sends, Unfinished};
use super::windows::{Grant, Windows};
use super::{PairId, PairOptions, Side, WorkId};
use crate::error::in_range;
use crate::manager::Id;
use crate::pair_address::MAX_24_BITS;
use crate::sys::{is_destroyed, zeroed};
use crate::{Buffers, Completion, Domain, Error, Fault, Kind, RemoteKey};

pub(super) struct Pair {
    pub(super) id: PairId,
    /// Gone once it has been destroyed.
    raw: Option<NonNull<ibv_qp>>,
    pub(super) number: u32,
    pub(super) first_packet: u32,
    pub(super) options: PairOptions,
    pub(super) sends: Sends,
    pub(super) receives: Receives,
    pub(super) windows: Windows,
    invalidation_flag: u32,
    /// Whether it can send.
    pub(super) is_ready: bool,
    pub(super) connection: Option<Id>,
    /// Why it is stopping or has stopped, and the work that the device blamed.
    pub(super) fault: Option<Fault>,
    pub(super) culprit: Option<WorkId>,
    pub(super) domain: Domain,
}

impl Pair {
    pub(super) fn new(
        domain: &Domain,
        id: PairId,
        queue: *mut ibv_cq,
        shared: Option<NonNull<ibv_srq>>,
        options: PairOptions,
    ) -> Result<Self, Error> {
        let limits = domain.limits();
        in_range::<u8>("service level", options.service_level.into(), 0, 15)?;
        for retries in [options.retries, options.not_ready_retries] {
            in_range::<u8>("a retry count of", retries.into(), 0, 7)?;
        }
        let first_packet = getrandom::u32().map_err(|cause| {
            Error::os("get random bytes", std::io::Error::other(cause.to_string()))
        })? & MAX_24_BITS;

        let mut wanted: ibv_qp_init_attr = zeroed();
        (wanted.send_cq, wanted.recv_cq) = (queue, queue);
        wanted.srq = shared.map_or(null_mut(), NonNull::as_ptr);
        wanted.qp_type = options
            .queue_key
            .map_or(ibv_qp_type::IBV_QPT_RC, |_| ibv_qp_type::IBV_QPT_UD);
        wanted.cap.max_send_wr = in_range(
            "a send depth of",
            options.send_depth,
            1,
            limits.max_queue_depth,
        )?;
        wanted.cap.max_send_sge = in_range(
            "a scatter list of",
            options.max_scatter,
            1,
            limits.max_scatter,
        )?;
        if shared.is_none() {
            wanted.cap.max_recv_wr = in_range(
                "a receive depth of",
                options.receive_depth,
                1,
                limits.max_queue_depth,
            )?;
            wanted.cap.max_recv_sge = options.max_scatter;
        }
        wanted.cap.max_inline_data = options.max_inline;
        let (raw, mut granted) = loop {
            let mut granted = wanted;
            // SAFETY: this pair keeps the domain, and the completion queue that keeps it keeps the rest.
            let raw = unsafe { ibv_create_qp(domain.as_raw(), &mut granted) };
            // No query tells how much a device carries inline.
            if !raw.is_null() || wanted.cap.max_inline_data == 0 {
                break (domain.device().made("make a queue pair", raw)?, granted.cap);
            }
            wanted.cap.max_inline_data /= 2;
        };
        if !limits.has_inline {
            granted.max_inline_data = 0;
        }
        Ok(Self {
            id,
            raw: Some(raw),
            // SAFETY: it has just been made.
            number: unsafe { raw.as_ref() }.qp_num,
            first_packet,
            options,
            sends: Sends::new(options.send_depth, options.max_scatter, &granted, limits),
            receives: Receives::new(wanted.cap.max_recv_wr, options.max_scatter),
            windows: Windows::new(options.max_grants),
            invalidation_flag: limits.invalidation_flag,
            is_ready: false,
            connection: None,
            fault: None,
            culprit: None,
            domain: domain.clone(),
        })
    }

    #[inline]
    pub(super) fn work_id(&self, side: Side) -> WorkId {
        WorkId {
            side,
            owner: self.id.slot,
            number: 0,
        }
    }

    /// The most completions that it can have on the device's queue.
    pub(super) fn reserved(&self) -> u32 {
        self.sends.depth + self.receives.depth
    }

    pub(super) fn is_destroyed(&self) -> bool {
        self.raw.is_none()
    }

    /// Returns the call's result.
    pub(super) fn modify(&mut self, attributes: &mut ibv_qp_attr, mask: i32) -> i32 {
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        self.raw.map_or(nix::libc::EINVAL, |raw| unsafe {
            ibv_modify_qp(raw.as_ptr(), attributes, mask)
        })
    }

    /// Gives the device what is staged, receives first. Returns the first failure's error number, or 0.
    #[inline]
    pub(super) fn submit(&mut self) -> i32 {
        let Some(raw) = self.raw.map(NonNull::as_ptr) else {
            return 0;
        };
        // SAFETY: `receives` owns the buffers until the device reports them or the pair is destroyed.
        let receive = |first| unsafe { ibv_post_recv(raw, first, &mut null_mut()) };
        // SAFETY: so do `sends` and `windows`, and inline bytes are copied during the call.
        let send = |first| unsafe { ibv_post_send(raw, first, &mut null_mut()) };
        match self.receives.submit(receive) {
            0 => self.sends.submit(send),
            code => code,
        }
    }

    /// Ends the `count` oldest requests of the send queue.
    #[inline]
    pub(super) fn finish_sends(
        &mut self,
        count: usize,
        result: Result<(), Fault>,
        out: &mut VecDeque<Completion>,
    ) {
        for _ in 0..count {
            match self.sends.finish_oldest() {
                Some(Unfinished::Work {
                    kind,
                    token,
                    len,
                    buffers,
                    ..
                }) => {
                    let len = if result.is_ok() { len } else { 0 };
                    out.push_back(Completion {
                        result,
                        len,
                        ..Completion::new(self.id, kind, token, buffers)
                    });
                }
                Some(Unfinished::Revoke(window)) => self.finish_grant(window, out),
                Some(Unfinished::Bind) | None => {}
            }
        }
    }

    fn finish_grant(&mut self, window: usize, out: &mut VecDeque<Completion>) {
        if let Some(grant) = self.windows.end(window) {
            out.push_back(self.completion_of(grant));
        }
    }

    fn completion_of(&self, grant: Grant) -> Completion {
        Completion::new(self.id, Kind::Grant, grant.token, grant.memory.into())
    }

    /// Reports a receive that succeeded.
    #[inline]
    pub(super) fn finish_receive(
        &mut self,
        receive: Receive,
        entry: &ibv_wc,
        out: &mut VecDeque<Completion>,
    ) {
        let has = |flag: u32| entry.wc_flags & flag != 0;
        // SAFETY: both of the union's fields are a `u32`.
        let extra = unsafe { entry.imm_data_invalidated_rkey_union.imm_data };
        if has(self.invalidation_flag)
            && let Some(window) = self.windows.close(RemoteKey(extra))
        {
            self.finish_grant(window, out);
        }
        let kind = match entry.opcode {
            ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => Kind::Written,
            _ => Kind::Receive,
        };
        out.push_back(Completion {
            len: entry.byte_len as usize,
            immediate: has(ibv_wc_flags::IBV_WC_WITH_IMM.0).then(|| u32::from_be(extra)),
            sender: self.options.queue_key.map(|_| entry.src_qp),
            ..Completion::new(self.id, kind, receive.token, receive.buffers)
        });
    }

    /// Makes the device give up its work.
    pub(super) fn halt(&mut self) {
        let mut attributes: ibv_qp_attr = zeroed();
        attributes.qp_state = ibv_qp_state::IBV_QPS_ERR;
        // It fails on a device that is gone. What frees the memory is the destruction that follows.
        self.modify(&mut attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32);
    }

    /// Destroys a halted pair, and returns its grants. If the device keeps it, its memory is leaked.
    pub(super) fn destroy(&mut self) -> Vec<Grant> {
        let Some(raw) = self.raw.take() else {
            return Vec::new();
        };
        // On Soft-RoCE, a window that is still bound keeps its queue pair from being destroyed.
        let grants = self.windows.destroy();
        // SAFETY: it is destroyed once.
        let is_gone = is_destroyed(unsafe { ibv_destroy_qp(raw.as_ptr()) });
        self.connection = None;
        if is_gone {
            return grants;
        }
        while let Some(unfinished) = self.sends.finish_oldest() {
            std::mem::forget(unfinished);
        }
        std::mem::forget((grants, self.receives.flush()));
        Vec::new()
    }

    /// Gives back everything of a destroyed pair.
    pub(super) fn flush(
        &mut self,
        cause: Fault,
        grants: Vec<Grant>,
        out: &mut VecDeque<Completion>,
    ) {
        let blamed = |side| {
            self.culprit
                .filter(|culprit| culprit.side == side)
                .map(|culprit| culprit.number)
        };
        let (send, receive) = (blamed(Side::Send), blamed(Side::Receive));
        if let Some(place) = send.and_then(|number| self.sends.place_of(number)) {
            self.finish_sends(place, Ok(()), out);
            self.finish_sends(1, Err(cause), out);
        }
        self.finish_sends(self.sends.depth as usize, Err(Fault::Flushed), out);
        for (number, Receive { token, buffers, .. }) in self.receives.flush() {
            let result = Err(if receive == Some(number) {
                cause
            } else {
                Fault::Flushed
            });
            out.push_back(Completion {
                result,
                ..Completion::new(self.id, Kind::Receive, token, buffers)
            });
        }
        out.extend(grants.into_iter().map(|grant| Completion {
            result: Err(Fault::Flushed),
            ..self.completion_of(grant)
        }));
        out.push_back(Completion {
            result: Err(cause),
            ..Completion::new(self.id, Kind::Stopped, 0, Buffers::default())
        });
    }
}

/// Runs before the fields, and so the buffers, are dropped.
impl Drop for Pair {
    fn drop(&mut self) {
        self.halt();
        self.destroy();
    }
}
