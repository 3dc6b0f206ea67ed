//! The memory that a request must keep alive, and how UCX is told of it.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem;
use std::ptr::{NonNull, null_mut};

use rivelet_core::{Buffer, Exposed};
use ucx1_sys::{size_t, ucp_dt_iov_t, ucp_dt_type, ucp_op_attr_t, ucp_request_param_t};

/// What a request owns until UCX has finished with it.
#[derive(Default)]
pub(super) enum RequestBuffers {
    #[default]
    Nothing,
    /// An active message.
    Message { header: Buffer, data: Buffer },
    /// One contiguous buffer to send or put.
    Data(Buffer),
    /// A scatter-gather list to send.
    Gather {
        parts: Vec<Buffer>,
        iov: Vec<ucp_dt_iov_t>,
    },
    /// A scatter-gather list to receive into.
    Scatter {
        targets: Vec<Exposed>,
        /// Empty unless there are several targets.
        iov: Vec<ucp_dt_iov_t>,
    },
    /// A 32-bit operation uses the first four bytes of each.
    Atomic {
        operand: u64,
        reply: Cell<u64>,
        /// Zeroed memory for UCX's request object. In a request from its own pool, UCX 1.12 leaves
        /// stale fields, which it dereferences if the endpoint ends first.
        request: Box<[Cell<u64>]>,
    },
}

fn iov_entry(bytes: NonNull<[u8]>) -> ucp_dt_iov_t {
    ucp_dt_iov_t {
        buffer: bytes.as_ptr().cast(),
        length: bytes.len() as _,
    }
}

impl RequestBuffers {
    pub(super) fn gather(parts: impl IntoIterator<Item = Buffer>) -> Self {
        let mut parts = parts.into_iter().filter(|part| !part.is_empty());
        match (parts.next(), parts.next()) {
            (Some(first), Some(second)) => {
                let parts = Vec::from_iter([first, second].into_iter().chain(parts));
                // Inline bytes are now in the list's allocation, which does not move.
                let iov = Vec::from_iter(parts.iter().map(|part| iov_entry((**part).into())));
                Self::Gather { parts, iov }
            }
            (only, _) => Self::Data(only.unwrap_or_default()),
        }
    }

    pub(super) fn scatter(mut targets: Vec<Exposed>) -> Self {
        targets.retain(|target| !target.is_empty());
        let iov = match targets.len() {
            ..=1 => Vec::new(),
            _ => Vec::from_iter(targets.iter().map(|target| iov_entry(target.as_raw()))),
        };
        Self::Scatter { targets, iov }
    }

    /// Returns the `buffer` and `count` arguments for a UCP call, and sets the datatype in `params`
    /// if they are a scatter-gather list.
    pub(super) fn describe(&self, params: &mut ucp_request_param_t) -> (*mut c_void, size_t) {
        let only = match self {
            Self::Gather { iov, .. } | Self::Scatter { iov, .. } if !iov.is_empty() => {
                params.op_attr_mask |= ucp_op_attr_t::UCP_OP_ATTR_FIELD_DATATYPE as u32;
                params.datatype = ucp_dt_type::UCP_DATATYPE_IOV as _;
                return (iov.as_ptr().cast_mut().cast(), iov.len() as _);
            }
            Self::Scatter { targets, .. } => targets.first().map(Exposed::as_raw),
            Self::Data(data) => Some((**data).into()),
            _ => None,
        };
        match only {
            Some(bytes) => (bytes.as_ptr().cast(), bytes.len() as _),
            None => (null_mut(), 0),
        }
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

    /// Takes apart the buffers of a request that did not succeed. It returns those of a send, which a
    /// peer could still read. Those of a receive are freed, or leaked if a peer could still write them.
    pub(super) fn into_send_buffers(self, peers_may_write: bool) -> Vec<Buffer> {
        match self {
            Self::Message { data, .. } | Self::Data(data) => vec![data],
            Self::Gather { parts, .. } => parts,
            Self::Scatter { targets, .. } if peers_may_write => {
                // Nothing tells us when the peer has stopped, so the memory is never used again.
                mem::forget(targets);
                Vec::new()
            }
            Self::Scatter { .. } | Self::Atomic { .. } | Self::Nothing => Vec::new(),
        }
    }
}
