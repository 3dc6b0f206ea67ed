//! The bytes of a session's frames. `docs/protocol.md` specifies them.

use rivelet_blob::LeaseId;

use super::error::{Error, Reason};
use super::leases::Verdict;
use super::port::MAX_FRAME;

const NUMBERED: u8 = 0;
const NOTICE: u8 = 1;

/// The bytes before a numbered frame's records.
pub(super) const FRAME_HEAD: usize = 5;
/// The bytes of a `Message` record before its header.
pub(super) const MESSAGE_HEAD: usize = 7;
/// The most bytes of any other record, apart from its data or text.
pub(super) const RECORD_HEAD: usize = 40;

/// Set in the length of data that is the frame's body.
const IN_BODY: u32 = 1 << 31;

mod kind {
    pub(super) const MESSAGE: u8 = 1;
    pub(super) const BEGIN: u8 = 2;
    pub(super) const PART: u8 = 3;
    pub(super) const CREDIT: u8 = 4;
    pub(super) const PING: u8 = 5;
    pub(super) const PONG: u8 = 6;
    pub(super) const END: u8 = 7;
    pub(super) const END_ACK: u8 = 8;
    pub(super) const READ: u8 = 9;
    pub(super) const DATA: u8 = 10;
    pub(super) const WRITE: u8 = 11;
    pub(super) const RELEASE: u8 = 12;
    pub(super) const VERDICT: u8 = 13;
    pub(super) const BLOCKED: u8 = 14;
    pub(super) const RECALL: u8 = 15;
    pub(super) const RETURN: u8 = 16;
    pub(super) const INVITE: u8 = 17;
    pub(super) const EVICT: u8 = 18;
    pub(super) const CONFIRM: u8 = 19;
}

/// How far a side has gone towards closing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    #[default]
    Open,
    /// It sends no more messages.
    Finished,
    /// It starts no more transfers either, and asks the peer to do the same.
    Closed,
}

/// A sender's view of the receiver's progress. Every count only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Credit {
    /// Messages that reached the endpoint whole.
    pub(super) received: u64,
    /// Messages, and their bytes, that the application took.
    pub(super) taken: u64,
    pub(super) taken_bytes: u64,
    /// The cost of all the messages that may have been sent, and of the quota that was returned.
    pub(super) quota: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Data<'a> {
    Inline(&'a [u8]),
    /// This many bytes, in the frame's body.
    Body(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record<'a> {
    Message {
        tag: u16,
        header: &'a [u8],
        payload: &'a [u8],
    },
    Begin {
        tag: u16,
        header: &'a [u8],
        len: u64,
    },
    Part(Data<'a>),
    Credit(Credit),
    Ping(u64),
    Pong(u64),
    End {
        stage: Stage,
        reason: Reason,
    },
    EndAck(Stage),
    Read {
        request: u16,
        lease: LeaseId,
        offset: u64,
        len: u32,
    },
    Data {
        request: u16,
        data: Data<'a>,
    },
    Write {
        request: u16,
        lease: LeaseId,
        offset: u64,
        data: Data<'a>,
    },
    Release {
        request: u16,
        lease: LeaseId,
    },
    Verdict {
        request: u16,
        verdict: Verdict,
    },
    /// The sender has too little quota. These are the costs of its next message and of its queue.
    Blocked {
        next: u64,
        backlog: u64,
    },
    /// The receiver wants back the quota that the sender has no use for.
    Recall,
    Return(u64),
    /// The blocked message may be sent without quota, and must be kept until it is confirmed.
    Invite,
    /// The invited message was dropped untaken, and counts as never sent.
    Evict,
    /// The sender wants a report of credit as soon as this many messages are whole.
    Confirm(u64),
}

/// A side's last word, sent on the dialled link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Notice {
    pub(super) received: u64,
    pub(super) outcome: Outcome,
    pub(super) reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Closed,
    Aborted,
    Failed,
    /// The sender's fabric has failed and it wants to know why, or it answers a notice that said so.
    FabricFailed,
}

pub(super) enum Frame<'a> {
    Numbered(u32, &'a [u8]),
    Notice(Notice),
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut input = Reader(bytes);
        let frame = match input.u8() {
            Some(NUMBERED) if bytes.len() <= MAX_FRAME => {
                input.u32().map(|number| Self::Numbered(number, input.0))
            }
            Some(NOTICE) => input.notice().map(Self::Notice),
            _ => None,
        };
        frame.ok_or_else(|| Error::violation("it sent a frame that cannot be read"))
    }
}

#[inline]
pub(super) fn begin_frame(number: u32, out: &mut Vec<u8>) {
    let [a, b, c, d] = number.to_le_bytes();
    out.clear();
    out.extend_from_slice(&[NUMBERED, a, b, c, d]);
}

/// Writes a `Message` record up to its payload, which the caller appends.
#[inline]
pub(super) fn begin_message(tag: u16, header: &[u8], payload_len: usize, out: &mut Vec<u8>) {
    let [[a, b], [c, d], [e, f]] =
        [tag, header.len() as u16, payload_len as u16].map(u16::to_le_bytes);
    out.extend_from_slice(&[kind::MESSAGE, a, b, c, d, e, f]);
    if !header.is_empty() {
        out.extend_from_slice(header);
    }
}

/// Reads a `Message` record's tag, header and payload, if `input` begins with a whole one.
#[inline(always)]
pub(super) fn read_message<'a>(input: &mut &'a [u8]) -> Option<(u16, &'a [u8], &'a [u8])> {
    let (&[kind::MESSAGE, a, b, c, d, e, f], rest) = input.split_first_chunk()? else {
        return None;
    };
    let (header, rest) = rest.split_at_checked(u16::from_le_bytes([c, d]).into())?;
    let (payload, rest) = rest.split_at_checked(u16::from_le_bytes([e, f]).into())?;
    *input = rest;
    Some((u16::from_le_bytes([a, b]), header, payload))
}

impl Notice {
    pub(super) fn to_frame(&self) -> Vec<u8> {
        let mut out = Vec::new();
        Writer(&mut out)
            .u8(NOTICE)
            .u64(self.received)
            .u8(self.outcome as u8)
            .reason(&self.reason);
        out
    }
}

impl<'a> Record<'a> {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let mut w = Writer(out);
        match *self {
            Self::Message {
                tag,
                header,
                payload,
            } => {
                begin_message(tag, header, payload.len(), w.0);
                w.bytes(payload)
            }
            Self::Begin { tag, header, len } => w.u8(kind::BEGIN).u16(tag).u64(len).short(header),
            Self::Part(data) => w.u8(kind::PART).data(data),
            Self::Credit(credit) => w
                .u8(kind::CREDIT)
                .u64(credit.received)
                .u64(credit.taken)
                .u64(credit.taken_bytes)
                .u64(credit.quota),
            Self::Ping(number) => w.u8(kind::PING).u64(number),
            Self::Pong(number) => w.u8(kind::PONG).u64(number),
            Self::End { stage, ref reason } => w.u8(kind::END).u8(stage as u8).reason(reason),
            Self::EndAck(stage) => w.u8(kind::END_ACK).u8(stage as u8),
            Self::Read {
                request,
                lease,
                offset,
                len,
            } => w
                .u8(kind::READ)
                .u16(request)
                .lease(lease)
                .u64(offset)
                .u32(len),
            Self::Data { request, data } => w.u8(kind::DATA).u16(request).data(data),
            Self::Write {
                request,
                lease,
                offset,
                data,
            } => w
                .u8(kind::WRITE)
                .u16(request)
                .lease(lease)
                .u64(offset)
                .data(data),
            Self::Release { request, lease } => w.u8(kind::RELEASE).u16(request).lease(lease),
            Self::Verdict { request, verdict } => w.u8(kind::VERDICT).u16(request).u8(verdict.0),
            Self::Blocked { next, backlog } => w.u8(kind::BLOCKED).u64(next).u64(backlog),
            Self::Recall => w.u8(kind::RECALL),
            Self::Return(amount) => w.u8(kind::RETURN).u64(amount),
            Self::Invite => w.u8(kind::INVITE),
            Self::Evict => w.u8(kind::EVICT),
            Self::Confirm(count) => w.u8(kind::CONFIRM).u64(count),
        };
    }

    /// Reads one record from the front of `input`. `None` if it is cut short or of an unknown kind.
    pub(super) fn read(input: &mut &'a [u8]) -> Option<Self> {
        let mut r = Reader(input);
        let record = match r.u8()? {
            kind::MESSAGE => {
                return read_message(input).map(|(tag, header, payload)| Self::Message {
                    tag,
                    header,
                    payload,
                });
            }
            kind::BEGIN => Self::Begin {
                tag: r.u16()?,
                len: r.u64()?,
                header: r.short()?,
            },
            kind::PART => Self::Part(r.data()?),
            kind::CREDIT => Self::Credit(Credit {
                received: r.u64()?,
                taken: r.u64()?,
                taken_bytes: r.u64()?,
                quota: r.u64()?,
            }),
            kind::PING => Self::Ping(r.u64()?),
            kind::PONG => Self::Pong(r.u64()?),
            kind::END => Self::End {
                stage: r.stage()?,
                reason: r.reason()?,
            },
            kind::END_ACK => Self::EndAck(r.stage()?),
            kind::READ => Self::Read {
                request: r.u16()?,
                lease: r.lease()?,
                offset: r.u64()?,
                len: r.u32()?,
            },
            kind::DATA => Self::Data {
                request: r.u16()?,
                data: r.data()?,
            },
            kind::WRITE => Self::Write {
                request: r.u16()?,
                lease: r.lease()?,
                offset: r.u64()?,
                data: r.data()?,
            },
            kind::RELEASE => Self::Release {
                request: r.u16()?,
                lease: r.lease()?,
            },
            kind::VERDICT => Self::Verdict {
                request: r.u16()?,
                verdict: Verdict(r.u8()?),
            },
            kind::BLOCKED => Self::Blocked {
                next: r.u64()?,
                backlog: r.u64()?,
            },
            kind::RECALL => Self::Recall,
            kind::RETURN => Self::Return(r.u64()?),
            kind::INVITE => Self::Invite,
            kind::EVICT => Self::Evict,
            kind::CONFIRM => Self::Confirm(r.u64()?),
            _ => return None,
        };
        *input = r.0;
        Some(record)
    }
}

struct Reader<'a>(&'a [u8]);
struct Writer<'a>(&'a mut Vec<u8>);

macro_rules! integers {
    ($($int:ident),*) => {$(
        impl Reader<'_> {
            #[inline]
            fn $int(&mut self) -> Option<$int> {
                self.array().map($int::from_le_bytes)
            }
        }

        impl Writer<'_> {
            fn $int(&mut self, value: $int) -> &mut Self {
                self.bytes(&value.to_le_bytes())
            }
        }
    )*};
}

integers!(u8, u16, u32, u64);

impl<'a> Reader<'a> {
    #[inline]
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    fn short(&mut self) -> Option<&'a [u8]> {
        let len = self.u16()?;
        self.bytes(len.into())
    }

    fn lease(&mut self) -> Option<LeaseId> {
        self.array().map(LeaseId::from_bytes)
    }

    fn data(&mut self) -> Option<Data<'a>> {
        match self.u32()? {
            0 | IN_BODY => None,
            len if len & IN_BODY != 0 => Some(Data::Body((len ^ IN_BODY) as usize)),
            len => self.bytes(len as usize).map(Data::Inline),
        }
    }

    fn stage(&mut self) -> Option<Stage> {
        let number = self.u8()?;
        [Stage::Finished, Stage::Closed]
            .into_iter()
            .find(|&stage| stage as u8 == number)
    }

    fn reason(&mut self) -> Option<Reason> {
        Some(Reason::new(
            self.u32()?,
            str::from_utf8(self.short()?).ok()?,
        ))
    }

    #[cold]
    fn notice(&mut self) -> Option<Notice> {
        let received = self.u64()?;
        let outcome = *[
            Outcome::Closed,
            Outcome::Aborted,
            Outcome::Failed,
            Outcome::FabricFailed,
        ]
        .get(usize::from(self.u8()?))
        .unwrap_or(&Outcome::Failed);
        Some(Notice {
            received,
            outcome,
            reason: self.reason()?,
        })
    }
}

impl Writer<'_> {
    #[inline]
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn short(&mut self, bytes: &[u8]) -> &mut Self {
        self.u16(bytes.len() as u16).bytes(bytes)
    }

    fn lease(&mut self, lease: LeaseId) -> &mut Self {
        self.bytes(&lease.to_bytes())
    }

    fn data(&mut self, data: Data<'_>) -> &mut Self {
        match data {
            Data::Inline(bytes) => self.u32(bytes.len() as u32).bytes(bytes),
            Data::Body(len) => self.u32(len as u32 | IN_BODY),
        }
    }

    fn reason(&mut self, reason: &Reason) -> &mut Self {
        self.u32(reason.code()).short(reason.text().as_bytes())
    }
}
