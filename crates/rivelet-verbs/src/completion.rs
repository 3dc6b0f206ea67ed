//! What a completion queue reports.

use rdma_mummy_sys::ibv_wc_status as status;

use crate::{Buffers, PairId};

/// The end of one piece of work, with the memory that it owned.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The queue pair.
    pub pair: PairId,
    /// What has ended.
    pub kind: Kind,
    /// The token that it was posted with.
    pub token: u64,
    /// After a fault, its memory may have been written in part.
    pub result: Result<(), Fault>,
    /// How many bytes it moved. A datagram's count includes the 40 of its route header, which come first.
    pub len: usize,
    /// The number that came with a message or a write.
    pub immediate: Option<u32>,
    /// The number of the queue pair that sent a datagram.
    pub sender: Option<u32>,
    /// Its memory, which the device will not touch again.
    pub buffers: Buffers,
}

impl Completion {
    #[inline]
    pub(crate) fn new(pair: PairId, kind: Kind, token: u64, buffers: Buffers) -> Self {
        Self {
            pair,
            kind,
            token,
            result: Ok(()),
            len: 0,
            immediate: None,
            sender: None,
            buffers,
        }
    }
}

/// What a [`Completion`] is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// A write.
    Write,
    /// A read.
    Read,
    /// A compare-and-swap or a fetch-and-add.
    Atomic,
    /// A receive.
    Receive,
    /// A receive that a write with an immediate took. Its memory is untouched.
    Written,
    /// A grant. One that the peer's message ended comes just before that message.
    Grant,
    /// The queue pair itself. This is its last, and the result is the cause.
    Stopped,
}

/// Why work failed. Any fault stops its queue pair for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each one's message says it")]
pub enum Fault {
    #[error("the work was flushed, because its queue pair stopped")]
    Flushed,
    #[error("the queue pair was closed on this side")]
    Closed,
    #[error("the peer disconnected")]
    Disconnected,
    #[error(
        "the peer's device refused a remote key: it is wrong or has ended, or does not allow that range or that access"
    )]
    RemoteKey,
    #[error("the peer's device refused the request: a message may be longer than its receive")]
    RemoteRefusal,
    #[error(
        "this device refused a request of the peer, such as one with a bad key, and stopped the queue pair"
    )]
    RefusedPeer,
    #[error("a message is longer than the receive that it took, or than the path allows")]
    TooLong,
    #[error(
        "the retries ran out: the peer's queue pair is gone, or the fabric drops its packets; check both sides' GIDs, MTUs and traffic classes"
    )]
    RetriesExhausted,
    #[error("the peer had no receive posted, and the retries ran out")]
    ReceiverNotReady,
    #[error("the port went down; check its cable, and that its network interface is up")]
    PortDown,
    #[error("the RDMA device was removed; open it again once it is back")]
    DeviceRemoved,
    #[error("the address has moved to another interface, as when a bond fails over; connect again")]
    AddressMoved,
    #[error("the queue was inherited through `fork`, or its background thread panicked")]
    Unusable,
    #[error("the device would not take the work (error number {0})")]
    NotPosted(i32),
    #[error("the device failed the work with status {status} (vendor's code {vendor:#x})")]
    #[non_exhaustive]
    Other { status: u32, vendor: u32 },
}

impl Fault {
    pub(crate) fn from_status(status: u32, vendor: u32) -> Self {
        match status {
            status::IBV_WC_WR_FLUSH_ERR => Self::Flushed,
            status::IBV_WC_REM_ACCESS_ERR => Self::RemoteKey,
            status::IBV_WC_REM_INV_REQ_ERR | status::IBV_WC_REM_OP_ERR => Self::RemoteRefusal,
            status::IBV_WC_LOC_ACCESS_ERR => Self::RefusedPeer,
            status::IBV_WC_LOC_LEN_ERR => Self::TooLong,
            status::IBV_WC_RETRY_EXC_ERR => Self::RetriesExhausted,
            status::IBV_WC_RNR_RETRY_EXC_ERR => Self::ReceiverNotReady,
            status => Self::Other { status, vendor },
        }
    }
}
