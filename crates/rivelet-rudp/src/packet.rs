//! What a connection puts in the header's spare bytes, and after it. `docs/rudp.md` specifies it.

use std::num::NonZeroU32;

use crate::header::{Raw, at, get16, put16};
use crate::{Body, Header, MessageId, Seq};

/// Bytes that usNIC leaves spare.
const SEQ_HIGH: usize = 10;
const WINDOW: usize = 16;
const TAG: usize = at::RDMA_ID;

const MAGIC: [u8; 4] = *b"RVLU";
pub(crate) const VERSION: u8 = 2;

/// A connection starts with datagrams of this size, and a request is padded to it.
pub(crate) const BASE_DATAGRAM: usize = 1200;
/// What an IPv4 packet of 576 bytes holds under the longest headers. Reports and fragments fit in it.
pub(crate) const MIN_DATAGRAM: usize = 508;
const RESET_LEN: usize = 28;

mod record {
    pub(super) const PADDING: u16 = 0;
    pub(super) const RANGES: u16 = 1;
    pub(super) const PING: u16 = 2;
    pub(super) const PONG: u16 = 3;
    pub(super) const CLOSE: u16 = 4;
    pub(super) const RESET: u16 = 5;
    pub(super) const FRAGMENT: u16 = 6;
}

/// When a packet left, by its sender's clock. It travels in `msg_id`, where 0 stands for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub(crate) NonZeroU32);

impl Stamp {
    fn from_wire(wire: u32) -> Option<Self> {
        NonZeroU32::new(wire).map(Self)
    }
}

/// How a side wants packets to it to be marked. The tag tells it from an earlier holder of the id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) id: u16,
    pub(crate) tag: u16,
}

impl Mark {
    pub(crate) fn of(datagram: &[u8]) -> Option<Self> {
        let raw = datagram.first_chunk()?;
        Some(Self {
            id: get16(raw, at::SRC_PEER_ID),
            tag: get16(raw, TAG),
        })
    }

    fn header(self, stamp: Option<Stamp>, body: Body) -> Raw {
        let mut raw = Header {
            src_peer_id: self.id,
            msg_id: MessageId::new(stamp.map_or(0, |stamp| stamp.0.get())),
            body,
        }
        .encode();
        put16(&mut raw, TAG, self.tag);
        raw
    }
}

/// The [id](crate::Identity::id) of the connection that a datagram is for.
///
/// `None` is for a request or a reset, which name only their [`sender`]. Offer one to the connections
/// that have that peer, and if none takes it, to the [`Acceptor`](crate::Acceptor).
pub fn addressee(datagram: &[u8]) -> Option<u16> {
    Mark::of(datagram).map(|mark| mark.id).filter(|&id| id != 0)
}

/// The [id](crate::Connection::peer_id) of the connection that a request or a reset comes from.
pub fn sender(datagram: &[u8]) -> Option<u16> {
    match Packet::parse(datagram)? {
        Packet::Request(Connect { mark, .. }) | Packet::Reset(mark) => Some(mark.id),
        _ => None,
    }
}

/// The id of the connection that sent a request, from the header that an ICMP error quotes. Any other
/// header names only its [`addressee`].
pub fn sender_of_quoted(header: &[u8]) -> Option<u16> {
    match Header::decode(header).ok()?.0.body {
        Body::ConnectReq { dst_peer_id } => Some(dst_peer_id),
        _ => None,
    }
}

/// The answer to a datagram that is for no connection, which tells its sender to give up. It is
/// always smaller than the datagram. Limit the rate at which you send these.
pub fn reset_for(datagram: &[u8]) -> Option<[u8; RESET_LEN]> {
    let is_live = matches!(
        Packet::parse(datagram)?,
        Packet::Data(_) | Packet::Fragment(_) | Packet::Control(_)
    );
    let mark =
        Mark::of(datagram).filter(|mark| is_live && mark.id != 0 && datagram.len() > RESET_LEN)?;
    let mut reset = [0; RESET_LEN];
    let mut out = Writer::new(&mut reset);
    out.put(&Mark::default().header(
        None,
        Body::Ack {
            ack_seq: Seq::default(),
        },
    ));
    out.record(
        record::RESET,
        [mark.id, mark.tag].map(u16::to_be_bytes).as_flattened(),
    );
    Some(reset)
}

pub(crate) enum Packet<'a> {
    Data(Data<'a>),
    Fragment(Fragment<'a>),
    Control(Control<'a>),
    Request(Connect),
    Response(Connect),
    Reset(Mark),
}

#[derive(Clone, Copy)]
pub(crate) struct Data<'a> {
    pub(crate) number: u32,
    pub(crate) stamp: Option<Stamp>,
    pub(crate) place: Place,
    pub(crate) payload: &'a [u8],
}

/// Where a payload lies in its message.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) offset: u32,
    pub(crate) last: bool,
}

/// Part of a data packet that was numbered before the path's MTU shrank.
#[derive(Clone, Copy)]
pub(crate) struct Fragment<'a> {
    pub(crate) number: u32,
    pub(crate) stamp: Option<Stamp>,
    /// The place and the length of the whole packet's payload.
    pub(crate) place: Place,
    pub(crate) total: u16,
    pub(crate) index: u8,
    pub(crate) bytes: &'a [u8],
}

/// An ACK or a NAK.
#[derive(Clone, Copy, Default)]
pub(crate) struct Control<'a> {
    /// The first packet that is missing.
    pub(crate) next: u32,
    pub(crate) window: u16,
    /// The stamp of the last packet to arrive, if one has since the last report.
    pub(crate) echo: Option<Stamp>,
    /// Present in a NAK.
    pub(crate) mask: Option<u32>,
    /// Each is a distance from `next` and a count, as big-endian `u16`s.
    pub(crate) ranges: &'a [[u8; 4]],
    pub(crate) ping: Option<u64>,
    pub(crate) pong: Option<u64>,
    pub(crate) close: Option<u32>,
}

pub(crate) mod status {
    pub(crate) const OK: u8 = 0;
    pub(crate) const RETRY: u8 = 1;
    pub(crate) const REFUSED: u8 = 2;
    pub(crate) const UNSUPPORTED: u8 = 3;
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Connect {
    pub(crate) version: u8,
    pub(crate) status: u8,
    /// The sender's own.
    pub(crate) mark: Mark,
    pub(crate) first: u32,
    pub(crate) window: u16,
    pub(crate) max_datagram: u16,
    pub(crate) max_message: u32,
    pub(crate) nonce: [u8; 8],
    pub(crate) cookie: [u8; 16],
    /// A request's, which its response echoes.
    pub(crate) stamp: Option<Stamp>,
}

impl<'a> Packet<'a> {
    pub(crate) fn parse(datagram: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::decode(datagram).ok()?;
        let raw = datagram.first_chunk()?;
        let wide = |high: u16, low: Seq| u32::from(high) << 16 | u32::from(low.get());
        let stamp = Stamp::from_wire(header.msg_id.get());
        let control = |low| Control {
            next: wide(get16(raw, SEQ_HIGH), low),
            window: get16(raw, WINDOW),
            echo: stamp,
            ..Control::default()
        };
        match header.body {
            Body::Data {
                first,
                last,
                offset,
                rkey,
                seqno,
                ..
            } => {
                // Only a whole message may be empty, or one could be made of endless packets.
                let sound = first == (offset == 0) && (!rest.is_empty() || (first && last));
                let place = Place { offset, last };
                sound.then_some(Self::Data(Data {
                    number: wide(rkey, seqno),
                    stamp,
                    place,
                    payload: rest,
                }))
            }
            Body::ConnectReq { dst_peer_id } if datagram.len() >= BASE_DATAGRAM => {
                Connect::parse(dst_peer_id, stamp, rest).map(Self::Request)
            }
            Body::ConnectReq { .. } => None,
            Body::ConnectResp { dst_peer_id } => {
                Connect::parse(dst_peer_id, stamp, rest).map(Self::Response)
            }
            Body::Nak { nak_seq, seq_mask } => Self::parse_records(
                Control {
                    mask: Some(seq_mask),
                    ..control(nak_seq)
                },
                rest,
            ),
            Body::Ack { ack_seq } => {
                let ack = control(ack_seq);
                Self::parse_records(
                    Control {
                        next: ack.next.wrapping_add(1),
                        ..ack
                    },
                    rest,
                )
            }
        }
    }

    fn parse_records(mut control: Control<'a>, mut rest: &'a [u8]) -> Option<Self> {
        while !rest.is_empty() {
            let kind = u16::from_be_bytes(take(&mut rest)?);
            if kind == record::PADDING {
                break;
            }
            let len = u16::from_be_bytes(take(&mut rest)?);
            let mut value = rest.split_off(..len.into())?;
            match kind {
                record::RANGES => control.ranges = value.as_chunks().0,
                record::PING => control.ping = Some(u64::from_be_bytes(take(&mut value)?)),
                record::PONG => control.pong = Some(u64::from_be_bytes(take(&mut value)?)),
                record::CLOSE => control.close = Some(u32::from_be_bytes(take(&mut value)?)),
                record::FRAGMENT => {
                    return Fragment::parse(control.echo, value).map(Self::Fragment);
                }
                record::RESET => {
                    return Some(Self::Reset(Mark {
                        id: u16::from_be_bytes(take(&mut value)?),
                        tag: u16::from_be_bytes(take(&mut value)?),
                    }));
                }
                _ => {}
            }
        }
        Some(Self::Control(control))
    }
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

impl<'a> Fragment<'a> {
    /// The record's fields before its bytes.
    const HEAD: usize = 12;
    /// The bytes of every fragment but a packet's last.
    const SIZE: usize = MIN_DATAGRAM - Header::LEN - 4 - Self::HEAD;

    /// The size of the whole packet's datagram.
    pub(crate) fn whole_size(&self) -> usize {
        Header::LEN + usize::from(self.total)
    }

    /// How many fragments a payload of `total` bytes makes.
    pub(crate) fn count(total: u16) -> u8 {
        usize::from(total).div_ceil(Self::SIZE) as u8
    }

    fn parse(stamp: Option<Stamp>, mut value: &'a [u8]) -> Option<Self> {
        let number = u32::from_be_bytes(take(&mut value)?);
        let offset = u32::from_be_bytes(take(&mut value)?);
        let total = u16::from_be_bytes(take(&mut value)?);
        let [last, index] = take(&mut value)?;
        let left = usize::from(total).checked_sub(usize::from(index) * Self::SIZE)?;
        let sound = last <= 1 && left > 0 && value.len() == left.min(Self::SIZE);
        sound.then_some(Self {
            number,
            stamp,
            place: Place {
                offset,
                last: last == 1,
            },
            total,
            index,
            bytes: value,
        })
    }

    pub(crate) fn write(&self, to: Mark, out: &mut [u8]) -> usize {
        let ack_seq = Seq::default();
        Writer::new(out)
            .put(&to.header(self.stamp, Body::Ack { ack_seq }))
            .put(&record::FRAGMENT.to_be_bytes())
            .put(&((Self::HEAD + self.bytes.len()) as u16).to_be_bytes())
            .put(&self.number.to_be_bytes())
            .put(&self.place.offset.to_be_bytes())
            .put(&self.total.to_be_bytes())
            .put(&[self.place.last.into(), self.index])
            .put(self.bytes)
            .len
    }
}

impl<'a> Data<'a> {
    /// `index` is below [`Fragment::count`].
    pub(crate) fn fragment(&self, index: u8) -> Fragment<'a> {
        let rest = &self.payload[usize::from(index) * Fragment::SIZE..];
        Fragment {
            number: self.number,
            stamp: self.stamp,
            place: self.place,
            total: self.payload.len() as u16,
            index,
            bytes: &rest[..rest.len().min(Fragment::SIZE)],
        }
    }

    pub(crate) fn write(&self, to: Mark, out: &mut [u8]) -> usize {
        let Place { offset, last } = self.place;
        let (rkey, seqno) = ((self.number >> 16) as u16, Seq::new(self.number as u16));
        let body = Body::Data {
            first: offset == 0,
            last,
            offset,
            rkey,
            length: self.payload.len() as u16,
            seqno,
            rdma_id: 0,
        };
        Writer::new(out)
            .put(&to.header(self.stamp, body))
            .put(self.payload)
            .len
    }
}

impl Control<'_> {
    /// `padded` is 0, or a length to fill up to.
    pub(crate) fn write(&self, to: Mark, padded: usize, out: &mut [u8]) -> usize {
        let (number, body) = match (self.mask, self.next.wrapping_sub(1)) {
            (Some(seq_mask), _) => (
                self.next,
                Body::Nak {
                    nak_seq: Seq::new(self.next as u16),
                    seq_mask,
                },
            ),
            (None, last) => (
                last,
                Body::Ack {
                    ack_seq: Seq::new(last as u16),
                },
            ),
        };
        let mut raw = to.header(self.echo, body);
        put16(&mut raw, SEQ_HIGH, (number >> 16) as u16);
        put16(&mut raw, WINDOW, self.window);
        let mut out = Writer::new(out);
        out.put(&raw);
        if !self.ranges.is_empty() {
            out.record(record::RANGES, self.ranges.as_flattened());
        }
        for (kind, token) in [(record::PING, self.ping), (record::PONG, self.pong)] {
            token
                .into_iter()
                .for_each(|token| out.record(kind, &token.to_be_bytes()));
        }
        self.close
            .into_iter()
            .for_each(|reason| out.record(record::CLOSE, &reason.to_be_bytes()));
        out.pad_to(padded)
    }
}

impl Connect {
    fn parse(id: u16, stamp: Option<Stamp>, mut rest: &[u8]) -> Option<Self> {
        let rest = &mut rest;
        let (MAGIC, [version, status]) = (take(rest)?, take(rest)?) else {
            return None;
        };
        Some(Self {
            version,
            status,
            mark: Mark {
                id,
                tag: u16::from_be_bytes(take(rest)?),
            },
            first: u32::from_be_bytes(take(rest)?),
            window: u16::from_be_bytes(take(rest)?),
            max_datagram: u16::from_be_bytes(take(rest)?),
            max_message: u32::from_be_bytes(take(rest)?),
            nonce: take(rest)?,
            cookie: take(rest)?,
            stamp,
        })
    }

    /// Whether a connection could run on these terms.
    pub(crate) fn is_usable(&self) -> bool {
        self.version == VERSION
            && self.status == status::OK
            && self.mark.id != 0
            && self.window > 0
            && usize::from(self.max_datagram) >= BASE_DATAGRAM
    }

    /// A response goes `to` the dialler's mark. With none, this is a request.
    pub(crate) fn write(&self, to: Option<Mark>, out: &mut [u8]) -> usize {
        let dst_peer_id = self.mark.id;
        let body = if to.is_some() {
            Body::ConnectResp { dst_peer_id }
        } else {
            Body::ConnectReq { dst_peer_id }
        };
        let mut out = Writer::new(out);
        out.put(&to.unwrap_or_default().header(self.stamp, body))
            .put(&MAGIC)
            .put(&[self.version, self.status]);
        out.put(&self.mark.tag.to_be_bytes())
            .put(&self.first.to_be_bytes())
            .put(&self.window.to_be_bytes());
        out.put(&self.max_datagram.to_be_bytes())
            .put(&self.max_message.to_be_bytes())
            .put(&self.nonce)
            .put(&self.cookie);
        // The length of private data, of which this side sends none.
        out.put(&[0, 0])
            .pad_to(if to.is_some() { 0 } else { BASE_DATAGRAM })
    }
}

struct Writer<'a> {
    out: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    fn new(out: &'a mut [u8]) -> Self {
        Self { out, len: 0 }
    }

    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.out[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    fn record(&mut self, kind: u16, value: &[u8]) {
        self.put(&kind.to_be_bytes())
            .put(&(value.len() as u16).to_be_bytes())
            .put(value);
    }

    fn pad_to(&mut self, len: usize) -> usize {
        let end = len.max(self.len);
        self.out[self.len..end].fill(0);
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hex(bytes: &[u8]) -> String {
        Vec::from_iter(
            bytes
                .chunks(4)
                .map(|word| data_encoding::HEXLOWER.encode(word)),
        )
        .join(" ")
    }

    #[test]
    fn extended_data_has_its_golden_bytes() {
        let mut out = [0; 64];
        let place = Place {
            offset: 0,
            last: true,
        };
        let len = Data {
            number: 0x0001_0005,
            stamp: Stamp::from_wire(9),
            place,
            payload: b"hi",
        }
        .write(
            Mark {
                id: 0x0102,
                tag: 0xbeef,
            },
            &mut out,
        );
        assert_eq!(
            hex(&out[..len]),
            "00030102 00000009 00000000 00010002 0005beef 6869"
        );
        assert!(matches!(
            Packet::parse(&out[..len]),
            Some(Packet::Data(Data {
                number: 0x0001_0005,
                payload: b"hi",
                ..
            }))
        ));
    }

    #[test]
    fn extended_nak_has_its_golden_bytes() {
        let mut out = [0; 64];
        let nak = Control {
            next: 0x0001_0005,
            window: 256,
            mask: Some(0b101),
            ..Control::default()
        };
        let len = nak.write(
            Mark {
                id: 0x0304,
                tag: 0xcafe,
            },
            0,
            &mut out,
        );
        assert_eq!(
            hex(&out[..len]),
            "00830304 00000000 00050001 00000005 0100cafe"
        );
        assert!(matches!(
            Packet::parse(&out[..len]),
            Some(Packet::Control(Control {
                next: 0x0001_0005,
                window: 256,
                mask: Some(5),
                ..
            }))
        ));
    }

    #[test]
    fn fragment_has_its_specified_bytes_and_must_have_its_exact_length() {
        let payload = [&[0; 472][..], b"hi"].concat();
        let data = Data {
            number: 0x0001_0005,
            stamp: Stamp::from_wire(9),
            place: Place {
                offset: 7,
                last: true,
            },
            payload: &payload,
        };
        let mut out = [0; MIN_DATAGRAM];
        let mut write = |index| {
            data.fragment(index).write(
                Mark {
                    id: 0x0304,
                    tag: 0xcafe,
                },
                &mut out,
            )
        };
        assert_eq!(write(0), MIN_DATAGRAM);
        let len = write(1);
        assert_eq!(
            hex(&out[..len]),
            "00840304 00000009 00000000 00000000 0000cafe 0006000e 00010005 00000007 01da0101 6869"
        );
        let Some(Packet::Fragment(read)) = Packet::parse(&out[..len]) else {
            panic!()
        };
        assert_eq!(
            (read.number, read.total, read.index, read.bytes),
            (0x0001_0005, 474, 1, &b"hi"[..])
        );
        // The total, the flag and the index.
        for (at, lie) in [(33, 0xdb), (34, 2), (35, 0), (35, 2)] {
            let mut changed = out;
            changed[at] = lie;
            assert!(Packet::parse(&changed[..len]).is_none());
        }
    }

    #[test]
    fn trailers_have_their_specified_bytes() {
        let (mut out, to) = (
            [0; BASE_DATAGRAM],
            Mark {
                id: 0x0304,
                tag: 0xcafe,
            },
        );
        let ack = Control {
            next: 0x0002_0000,
            window: 1,
            ranges: &[[0, 40, 0, 2]],
            ping: Some(6),
            pong: Some(7),
            close: Some(8),
            echo: Stamp::from_wire(9),
            mask: None,
        };
        let len = ack.write(to, 0, &mut out);
        let records = "00010004 00280002 00020008 00000000 00000006 00030008 00000000 00000007 00040004 00000008";
        assert_eq!(
            hex(&out[..len]),
            format!("00840304 00000009 ffff0001 00000000 0001cafe {records}")
        );
        assert_eq!(
            hex(&reset_for(&out[..len]).unwrap()),
            "00840000 00000000 00000000 00000000 00000000 00050004 0304cafe"
        );

        let mark = Mark {
            id: 0x0102,
            tag: 0xbeef,
        };
        let connect = Connect {
            version: VERSION,
            status: 0,
            mark,
            first: 5,
            window: 256,
            max_datagram: 1452,
            max_message: 9,
            nonce: [0xaa; 8],
            cookie: [0xcc; 16],
            stamp: Stamp::from_wire(9),
        };
        let len = connect.write(Some(to), &mut out);
        let trailer = "52564c55 0200beef 00000005 010005ac 00000009 aaaaaaaa aaaaaaaa cccccccc cccccccc cccccccc cccccccc 0000";
        assert_eq!(
            hex(&out[..len]),
            format!("00820304 00000009 01020000 00000000 0000cafe {trailer}")
        );
    }
}
