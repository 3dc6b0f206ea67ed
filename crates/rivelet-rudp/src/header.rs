//! The usNIC header: `struct rudp_hdr` of libfabric's `usdf_rudp.h`.

use std::fmt;

use crate::{MessageId, Seq};

/// Offsets, as `offsetof` gives them. All fields are big-endian.
pub(crate) mod at {
    pub(crate) const OPCODE: usize = 0;
    pub(crate) const SRC_PEER_ID: usize = 2;
    pub(crate) const MSG_ID: usize = 4;
    pub(crate) const OFFSET: usize = 8;
    pub(crate) const RKEY: usize = 12;
    pub(crate) const LENGTH: usize = 14;
    pub(crate) const SEQNO: usize = 16;
    pub(crate) const RDMA_ID: usize = 18;
    pub(crate) const DST_PEER_ID: usize = 8;
    /// Also that of `nak_seq`.
    pub(crate) const ACK_SEQ: usize = 8;
    /// Not 10: the union is packed, but the NAK struct inside it is not.
    pub(crate) const SEQ_MASK: usize = 12;
}

pub(crate) type Raw = [u8; Header::LEN];

pub(crate) fn get16(raw: &Raw, at: usize) -> u16 {
    u16::from_be_bytes([raw[at], raw[at + 1]])
}

fn get32(raw: &Raw, at: usize) -> u32 {
    u32::from(get16(raw, at)) << 16 | u32::from(get16(raw, at + 2))
}

pub(crate) fn put16(raw: &mut Raw, at: usize, value: u16) {
    raw[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

fn put32(raw: &mut Raw, at: usize, value: u32) {
    raw[at..at + 4].copy_from_slice(&value.to_be_bytes());
}

/// What a packet is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum Opcode {
    /// Data from the middle of a message.
    Mid = 0x0000,
    /// The first data of a message.
    First = 0x0001,
    /// The last data of a message.
    Last = 0x0002,
    /// A whole message.
    Only = 0x0003,
    /// A request to connect.
    ConnectReq = 0x0081,
    /// The answer to one.
    ConnectResp = 0x0082,
    /// Names the first packet that is missing.
    Nak = 0x0083,
    /// Names the last packet that was received in order.
    Ack = 0x0084,
}

impl Opcode {
    const ALL: [Self; 8] = [
        Self::Mid,
        Self::First,
        Self::Last,
        Self::Only,
        Self::ConnectReq,
        Self::ConnectResp,
        Self::Nak,
        Self::Ack,
    ];

    /// Its value on the wire.
    pub const fn number(self) -> u16 {
        self as u16
    }
}

impl TryFrom<u16> for Opcode {
    type Error = HeaderError;

    fn try_from(number: u16) -> Result<Self, HeaderError> {
        Self::ALL
            .into_iter()
            .find(|opcode| opcode.number() == number)
            .ok_or(HeaderError::Opcode(number))
    }
}

/// usNIC's name for it, such as `CONNECT_REQ`.
impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            &format!("{self:?}")
                .replace("Connect", "Connect_")
                .to_uppercase(),
        )
    }
}

/// The first 20 bytes of every datagram. The format is fixed, so its fields are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The id that the packet's *receiver* gave to this connection.
    pub src_peer_id: u16,
    /// The message that data belongs to.
    pub msg_id: MessageId,
    /// The fields that depend on the opcode.
    pub body: Body,
}

/// The part of a header that depends on its opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// MID, FIRST, LAST or ONLY.
    Data {
        /// Whether the payload begins a message.
        first: bool,
        /// Whether it ends one.
        last: bool,
        /// Where it lies in its message.
        offset: u32,
        /// Idle in usNIC. A [`Connection`](crate::Connection) puts the high half of the sequence number here.
        rkey: u16,
        /// The payload's length.
        length: u16,
        /// The packet's number.
        seqno: Seq,
        /// Idle in usNIC. A [`Connection`](crate::Connection) puts its receiver's tag here.
        rdma_id: u16,
    },
    /// CONNECT_REQ.
    ConnectReq {
        /// The id that the sender wants in packets that are addressed to it.
        dst_peer_id: u16,
    },
    /// CONNECT_RESP.
    ConnectResp {
        /// The id that the sender wants in packets that are addressed to it.
        dst_peer_id: u16,
    },
    /// NAK.
    Nak {
        /// The first packet that is missing.
        nak_seq: Seq,
        /// Bit `i`, from the least significant, says that packet `nak_seq + 1 + i` has arrived.
        seq_mask: u32,
    },
    /// ACK.
    Ack {
        /// The last packet that was received in order.
        ack_seq: Seq,
    },
}

impl Header {
    /// Its length, for every opcode.
    pub const LEN: usize = 20;

    /// The opcode that its body has.
    pub fn opcode(&self) -> Opcode {
        match self.body {
            Body::Data { first, last, .. } => {
                Opcode::ALL[usize::from(first) | usize::from(last) << 1]
            }
            Body::ConnectReq { .. } => Opcode::ConnectReq,
            Body::ConnectResp { .. } => Opcode::ConnectResp,
            Body::Nak { .. } => Opcode::Nak,
            Body::Ack { .. } => Opcode::Ack,
        }
    }

    /// Splits a datagram into its header and the rest. Spare bytes are ignored. For data, the rest
    /// must be as long as the header says.
    ///
    /// # Errors
    ///
    /// The datagram is too short, its opcode is unknown, or its data has another length.
    pub fn decode(datagram: &[u8]) -> Result<(Self, &[u8]), HeaderError> {
        let (raw, rest) = datagram
            .split_first_chunk()
            .ok_or(HeaderError::Short(datagram.len()))?;
        let body = match Opcode::try_from(get16(raw, at::OPCODE))? {
            Opcode::ConnectReq => Body::ConnectReq {
                dst_peer_id: get16(raw, at::DST_PEER_ID),
            },
            Opcode::ConnectResp => Body::ConnectResp {
                dst_peer_id: get16(raw, at::DST_PEER_ID),
            },
            Opcode::Nak => Body::Nak {
                nak_seq: Seq::new(get16(raw, at::ACK_SEQ)),
                seq_mask: get32(raw, at::SEQ_MASK),
            },
            Opcode::Ack => Body::Ack {
                ack_seq: Seq::new(get16(raw, at::ACK_SEQ)),
            },
            data => {
                let length = get16(raw, at::LENGTH);
                if usize::from(length) != rest.len() {
                    return Err(HeaderError::Length {
                        stated: length,
                        present: rest.len(),
                    });
                }
                Body::Data {
                    first: matches!(data, Opcode::First | Opcode::Only),
                    last: matches!(data, Opcode::Last | Opcode::Only),
                    offset: get32(raw, at::OFFSET),
                    rkey: get16(raw, at::RKEY),
                    length,
                    seqno: Seq::new(get16(raw, at::SEQNO)),
                    rdma_id: get16(raw, at::RDMA_ID),
                }
            }
        };
        Ok((
            Self {
                src_peer_id: get16(raw, at::SRC_PEER_ID),
                msg_id: MessageId::new(get32(raw, at::MSG_ID)),
                body,
            },
            rest,
        ))
    }

    /// Its bytes, with the spare ones zero.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let raw = &mut bytes;
        put16(raw, at::OPCODE, self.opcode().number());
        put16(raw, at::SRC_PEER_ID, self.src_peer_id);
        put32(raw, at::MSG_ID, self.msg_id.get());
        match self.body {
            Body::Data {
                offset,
                rkey,
                length,
                seqno,
                rdma_id,
                ..
            } => {
                put32(raw, at::OFFSET, offset);
                put16(raw, at::RKEY, rkey);
                put16(raw, at::LENGTH, length);
                put16(raw, at::SEQNO, seqno.get());
                put16(raw, at::RDMA_ID, rdma_id);
            }
            Body::ConnectReq { dst_peer_id } | Body::ConnectResp { dst_peer_id } => {
                put16(raw, at::DST_PEER_ID, dst_peer_id)
            }
            Body::Nak { nak_seq, seq_mask } => {
                put16(raw, at::ACK_SEQ, nak_seq.get());
                put32(raw, at::SEQ_MASK, seq_mask);
            }
            Body::Ack { ack_seq } => put16(raw, at::ACK_SEQ, ack_seq.get()),
        }
        bytes
    }
}

/// Why a datagram has no valid header.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeaderError {
    /// It has only this many bytes.
    #[error("the datagram is cut short: it has {0} bytes, and an RUDP header has 20")]
    Short(usize),
    /// Its opcode is none of the eight.
    #[error("this is not an RUDP datagram: {0:#06x} is not an opcode")]
    Opcode(u16),
    /// Its payload is not as long as its header says.
    #[error("the RUDP header states {stated} bytes of data, but {present} follow it")]
    Length {
        /// The header's `length`.
        stated: u16,
        /// The bytes after the header.
        present: usize,
    },
}
