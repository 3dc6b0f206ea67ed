//! The memory that a request must keep alive, and how UCX is told of it.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem;
use std::ptr::{NonNull, null_mut};

use rivelet_core::{Buffer, Exposed};
use ucx1_sys::{size_t, ucp_dt_iov_t, ucp_dt_type, ucp_op_attr_t, ucp_request_param_t};

#[derive(Default)]
pub(super) enum Held {
    #[default]
    Nothing,
    Message {
        header: Buffer,
        data: Buffer,
    },
    Data(Buffer),
    Gather {
        parts: Vec<Buffer>,
        vector: Vec<ucp_dt_iov_t>,
    },
    Scatter {
        targets: Vec<Exposed>,
        /// Empty unless there are several targets.
        vector: Vec<ucp_dt_iov_t>,
    },
    /// A 32-bit operation uses the first four bytes of each.
    Atomic {
        operand: u64,
        reply: Cell<u64>,
        /// Zeroed room for UCX's own request. In one from its pool, UCX 1.12 leaves fields stale
        /// that it follows as pointers if the endpoint ends first.
        request: Box<[Cell<u64>]>,
    },
}

fn entry(bytes: NonNull<[u8]>) -> ucp_dt_iov_t {
    ucp_dt_iov_t {
        buffer: bytes.as_ptr().cast(),
        length: bytes.len() as _,
    }
}

impl Held {
    pub(super) fn gather(parts: impl IntoIterator<Item = Buffer>) -> Self {
        let mut parts = parts.into_iter().filter(|part| !part.is_empty());
        match (parts.next(), parts.next()) {
            (Some(first), Some(second)) => {
                let parts = Vec::from_iter([first, second].into_iter().chain(parts));
                // Inline bytes are now in the list's allocation, which does not move.
                let vector = Vec::from_iter(parts.iter().map(|part| entry((**part).into())));
                Self::Gather { parts, vector }
            }
            (only, _) => Self::Data(only.unwrap_or_default()),
        }
    }

    pub(super) fn scatter(mut targets: Vec<Exposed>) -> Self {
        targets.retain(|target| !target.is_empty());
        let vector = match targets.len() {
            ..=1 => Vec::new(),
            _ => Vec::from_iter(targets.iter().map(|target| entry(target.as_raw()))),
        };
        Self::Scatter { targets, vector }
    }

    /// The buffer and count to give a call, whose datatype this sets.
    pub(super) fn describe(&self, params: &mut ucp_request_param_t) -> (*mut c_void, size_t) {
        let only = match self {
            Self::Gather { vector, .. } | Self::Scatter { vector, .. } if !vector.is_empty() => {
                params.op_attr_mask |= ucp_op_attr_t::UCP_OP_ATTR_FIELD_DATATYPE as u32;
                params.datatype = ucp_dt_type::UCP_DATATYPE_IOV as _;
                return (vector.as_ptr().cast_mut().cast(), vector.len() as _);
            }
            Self::Scatter { targets, .. } => targets.first().map(Exposed::as_raw),
            Self::Data(data) => Some((**data).into()),
            _ => None,
        };
        only.map(entry)
            .map_or((null_mut(), 0), |only| (only.buffer, only.length))
    }

    /// How many bytes a peer could read or write.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Message { data, .. } | Self::Data(data) => data.len(),
            Self::Gather { parts, .. } => parts.iter().map(|part| part.len()).sum(),
            Self::Scatter { targets, .. } => targets.iter().map(Exposed::len).sum(),
            Self::Nothing | Self::Atomic { .. } => 0,
        }
    }

    /// Gives up the memory of a request that did not succeed, but for what a peer could still read.
    pub(super) fn into_sent(self, peers_write: bool) -> Vec<Buffer> {
        match self {
            Self::Message { data, .. } | Self::Data(data) => return vec![data],
            Self::Gather { parts, .. } => return parts,
            // Nothing tells us when the peer has stopped, so the memory is never used again.
            Self::Scatter { targets, .. } if peers_write => mem::forget(targets),
            _ => {}
        }
        Vec::new()
    }
}
