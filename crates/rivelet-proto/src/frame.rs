//! The bytes of a session's frames. `docs/protocol.md` specifies them.

use bytes::{Buf, BufMut};
use rivelet_blob::LeaseId;

use super::error::{Error, Reason};
use super::leases::Status;
use super::link_io::MAX_FRAME;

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
    pub(super) const STATUS: u8 = 13;
    pub(super) const BLOCKED: u8 = 14;
    pub(super) const RECALL: u8 = 15;
    pub(super) const RETURN: u8 = 16;
    pub(super) const INVITE: u8 = 17;
    pub(super) const EVICT: u8 = 18;
    pub(super) const CONFIRM: u8 = 19;
}

/// How far a side has gone towards closing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// It has not begun to close.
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
    Status {
        request: u16,
        status: Status,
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

/// A side's last word, sent on the control link.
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
        let frame = match (number_of(bytes), bytes) {
            (Some(number), _) => Some(Self::Numbered(number, &bytes[FRAME_HEAD..])),
            (None, [NOTICE, rest @ ..]) => Notice::read(rest).map(Self::Notice),
            _ => None,
        };
        frame.ok_or_else(|| Error::violation("it sent a frame that cannot be read"))
    }
}

/// Nothing, unless it is a numbered frame of a size that is allowed.
#[inline(always)]
pub(super) fn number_of(frame: &[u8]) -> Option<u32> {
    let [kind, number @ ..] = *frame.first_chunk::<FRAME_HEAD>()?;
    (kind == NUMBERED && frame.len() <= MAX_FRAME).then_some(u32::from_le_bytes(number))
}

pub(super) fn is_notice(frame: &[u8]) -> bool {
    frame.first() == Some(&NOTICE)
}

/// Whether a numbered frame has no more in it than a heartbeat does.
#[inline]
pub(super) fn is_only_credit(frame: &[u8]) -> bool {
    frame.len() == FRAME_HEAD + 1 + size_of::<Credit>() && frame[FRAME_HEAD] == kind::CREDIT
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

/// The bytes before the header, in a frame that has only a `Message` record.
#[inline(always)]
pub(super) fn lone_message_head(
    number: u32,
    tag: u16,
    header_len: usize,
    payload_len: usize,
) -> [u8; FRAME_HEAD + MESSAGE_HEAD] {
    // As one number it is stored in whole words, which a copy can then read without a stall.
    let head = u128::from(NUMBERED)
        | u128::from(number) << 8
        | u128::from(kind::MESSAGE) << 40
        | u128::from(tag) << 48
        | u128::from(header_len as u16) << 64
        | u128::from(payload_len as u16) << 80;
    *head.to_le_bytes().first_chunk().expect("it is longer")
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
        let mut out = vec![NOTICE];
        out.put_u64_le(self.received);
        out.put_u8(self.outcome as u8);
        put_reason(&mut out, &self.reason);
        out
    }

    #[cold]
    fn read(mut input: &[u8]) -> Option<Self> {
        Some(Self {
            received: input.try_get_u64_le().ok()?,
            outcome: match input.try_get_u8().ok()? {
                0 => Outcome::Closed,
                1 => Outcome::Aborted,
                3 => Outcome::FabricFailed,
                _ => Outcome::Failed,
            },
            reason: get_reason(&mut input)?,
        })
    }
}

impl<'a> Record<'a> {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Message {
                tag,
                header,
                payload,
            } => {
                begin_message(tag, header, payload.len(), out);
                out.put_slice(payload);
            }
            Self::Begin { tag, header, len } => {
                out.put_u8(kind::BEGIN);
                out.put_u16_le(tag);
                out.put_u64_le(len);
                put_short(out, header);
            }
            Self::Part(data) => {
                out.put_u8(kind::PART);
                put_data(out, data);
            }
            Self::Credit(credit) => {
                out.put_u8(kind::CREDIT);
                out.put_u64_le(credit.received);
                out.put_u64_le(credit.taken);
                out.put_u64_le(credit.taken_bytes);
                out.put_u64_le(credit.quota);
            }
            Self::Ping(number) => {
                out.put_u8(kind::PING);
                out.put_u64_le(number);
            }
            Self::Pong(number) => {
                out.put_u8(kind::PONG);
                out.put_u64_le(number);
            }
            Self::End { stage, ref reason } => {
                out.put_u8(kind::END);
                put_stage(out, stage);
                put_reason(out, reason);
            }
            Self::EndAck(stage) => {
                out.put_u8(kind::END_ACK);
                put_stage(out, stage);
            }
            Self::Read {
                request,
                lease,
                offset,
                len,
            } => {
                out.put_u8(kind::READ);
                out.put_u16_le(request);
                put_lease(out, lease);
                out.put_u64_le(offset);
                out.put_u32_le(len);
            }
            Self::Data { request, data } => {
                out.put_u8(kind::DATA);
                out.put_u16_le(request);
                put_data(out, data);
            }
            Self::Write {
                request,
                lease,
                offset,
                data,
            } => {
                out.put_u8(kind::WRITE);
                out.put_u16_le(request);
                put_lease(out, lease);
                out.put_u64_le(offset);
                put_data(out, data);
            }
            Self::Release { request, lease } => {
                out.put_u8(kind::RELEASE);
                out.put_u16_le(request);
                put_lease(out, lease);
            }
            Self::Status { request, status } => {
                out.put_u8(kind::STATUS);
                out.put_u16_le(request);
                out.put_u8(status.0);
            }
            Self::Blocked { next, backlog } => {
                out.put_u8(kind::BLOCKED);
                out.put_u64_le(next);
                out.put_u64_le(backlog);
            }
            Self::Recall => out.put_u8(kind::RECALL),
            Self::Return(amount) => {
                out.put_u8(kind::RETURN);
                out.put_u64_le(amount);
            }
            Self::Invite => out.put_u8(kind::INVITE),
            Self::Evict => out.put_u8(kind::EVICT),
            Self::Confirm(count) => {
                out.put_u8(kind::CONFIRM);
                out.put_u64_le(count);
            }
        }
    }

    /// Reads one record from the front of `input`. `None` if it is cut short or of an unknown kind.
    pub(super) fn read(input: &mut &'a [u8]) -> Option<Self> {
        if let Some((tag, header, payload)) = read_message(input) {
            return Some(Self::Message {
                tag,
                header,
                payload,
            });
        }
        Some(match input.try_get_u8().ok()? {
            kind::BEGIN => Self::Begin {
                tag: input.try_get_u16_le().ok()?,
                len: input.try_get_u64_le().ok()?,
                header: get_short(input)?,
            },
            kind::PART => Self::Part(get_data(input)?),
            kind::CREDIT => Self::Credit(Credit {
                received: input.try_get_u64_le().ok()?,
                taken: input.try_get_u64_le().ok()?,
                taken_bytes: input.try_get_u64_le().ok()?,
                quota: input.try_get_u64_le().ok()?,
            }),
            kind::PING => Self::Ping(input.try_get_u64_le().ok()?),
            kind::PONG => Self::Pong(input.try_get_u64_le().ok()?),
            kind::END => Self::End {
                stage: get_stage(input)?,
                reason: get_reason(input)?,
            },
            kind::END_ACK => Self::EndAck(get_stage(input)?),
            kind::READ => Self::Read {
                request: input.try_get_u16_le().ok()?,
                lease: get_lease(input)?,
                offset: input.try_get_u64_le().ok()?,
                len: input.try_get_u32_le().ok()?,
            },
            kind::DATA => Self::Data {
                request: input.try_get_u16_le().ok()?,
                data: get_data(input)?,
            },
            kind::WRITE => Self::Write {
                request: input.try_get_u16_le().ok()?,
                lease: get_lease(input)?,
                offset: input.try_get_u64_le().ok()?,
                data: get_data(input)?,
            },
            kind::RELEASE => Self::Release {
                request: input.try_get_u16_le().ok()?,
                lease: get_lease(input)?,
            },
            kind::STATUS => Self::Status {
                request: input.try_get_u16_le().ok()?,
                status: Status(input.try_get_u8().ok()?),
            },
            kind::BLOCKED => Self::Blocked {
                next: input.try_get_u64_le().ok()?,
                backlog: input.try_get_u64_le().ok()?,
            },
            kind::RECALL => Self::Recall,
            kind::RETURN => Self::Return(input.try_get_u64_le().ok()?),
            kind::INVITE => Self::Invite,
            kind::EVICT => Self::Evict,
            kind::CONFIRM => Self::Confirm(input.try_get_u64_le().ok()?),
            _ => return None,
        })
    }
}

fn put_short(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u16_le(bytes.len() as u16);
    out.put_slice(bytes);
}

fn get_short<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = input.try_get_u16_le().ok()?;
    input.split_off(..usize::from(len))
}

fn put_lease(out: &mut Vec<u8>, lease: LeaseId) {
    out.put_slice(&lease.to_bytes());
}

fn get_lease(input: &mut &[u8]) -> Option<LeaseId> {
    let mut bytes = [0; 16];
    input.try_copy_to_slice(&mut bytes).ok()?;
    Some(LeaseId::from_bytes(bytes))
}

fn put_data(out: &mut Vec<u8>, data: Data<'_>) {
    match data {
        Data::Inline(bytes) => {
            out.put_u32_le(bytes.len() as u32);
            out.put_slice(bytes);
        }
        Data::Body(len) => out.put_u32_le(len as u32 | IN_BODY),
    }
}

fn get_data<'a>(input: &mut &'a [u8]) -> Option<Data<'a>> {
    match input.try_get_u32_le().ok()? {
        0 | IN_BODY => None,
        len if len & IN_BODY != 0 => Some(Data::Body((len ^ IN_BODY) as usize)),
        len => input.split_off(..len as usize).map(Data::Inline),
    }
}

fn put_stage(out: &mut Vec<u8>, stage: Stage) {
    out.put_u8(stage as u8);
}

fn get_stage(input: &mut &[u8]) -> Option<Stage> {
    match input.try_get_u8().ok()? {
        1 => Some(Stage::Finished),
        2 => Some(Stage::Closed),
        _ => None,
    }
}

pub(super) fn put_reason(out: &mut Vec<u8>, reason: &Reason) {
    out.put_u32_le(reason.code());
    put_short(out, reason.text().as_bytes());
}

pub(super) fn get_reason(input: &mut &[u8]) -> Option<Reason> {
    let code = input.try_get_u32_le().ok()?;
    Some(Reason::new(code, str::from_utf8(get_short(input)?).ok()?))
}
