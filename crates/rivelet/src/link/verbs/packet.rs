//! What one send on the queue pair holds. `docs/protocol.md` specifies the bytes.

use rivelet_verbs::{RemoteAddress, RemoteKey};

use rivelet_proto::link_io::MAX_FRAME;

/// The bytes before a plain frame: the kind, and the credits.
const HEAD: usize = 2;
/// A frame that has a body is shorter by more than its longer head, so this is the longest.
pub(super) const MAX_PACKET: usize = HEAD + MAX_FRAME;
pub(super) const MAX_CHUNK: usize = MAX_FRAME - size_of::<OfferId>();
const MAX_HEAD: usize = HEAD + 18;

/// The sender's name for a body that it has offered.
pub(super) type OfferId = u16;

/// The kind of a packet, with the fields of its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// A frame follows.
    Frame,
    /// It only returns credit. What follows is padding.
    Credit,
    /// A frame follows, which has a body.
    Offer {
        /// What later packets will call the body.
        body: OfferId,
        /// The body's size.
        len: u32,
        /// How it travels.
        way: Way,
    },
    /// The receiver has read the body, or does not want it.
    Done(OfferId),
    /// The receiver wants the body in chunks.
    Ask(OfferId),
    /// The next bytes of a body follow.
    Chunk(OfferId),
    /// The next bytes of the TLS stream follow.
    Records,
    /// The sender wants every receive that it has granted to be used, so that it can have fewer.
    Drain,
    /// Where a pushed body is to be written, as a list that follows.
    Targets {
        /// Which body.
        body: OfferId,
        /// Whether the keys are for the sender's requesting pair, and not windows on this one.
        is_direct: bool,
    },
    /// The sender of a pushed body will write no more of it.
    Written(OfferId),
}

/// The most places that one body is written to.
pub(super) const MAX_TARGETS: usize = 64;

/// Where the next bytes of a pushed body go, and how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Target(pub(super) RemoteAddress, pub(super) usize);

impl Target {
    pub(super) fn write(self, list: &mut Vec<u8>) {
        let Self(at, len) = self;
        list.extend(at.key.0.to_le_bytes());
        list.extend(at.address.to_le_bytes());
        list.extend((len as u32).to_le_bytes());
    }

    /// Reads a list that must add up to `len` bytes.
    pub(super) fn read_all(mut list: &[u8], len: usize) -> Option<Vec<Self>> {
        let mut targets = Vec::new();
        while !list.is_empty() && targets.len() < MAX_TARGETS {
            let at = take_address(&mut list)?;
            targets.push(Self(at, u32::from_le_bytes(take(&mut list)?) as usize));
        }
        let lens = || targets.iter().map(|it| it.1 as u64);
        (list.is_empty() && lens().all(|it| it > 0) && lens().sum::<u64>() == len as u64)
            .then_some(targets)
    }
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}

fn take_address(input: &mut &[u8]) -> Option<RemoteAddress> {
    Some(RemoteAddress {
        key: RemoteKey(u32::from_le_bytes(take(input)?)),
        address: u64::from_le_bytes(take(input)?),
    })
}

/// How a body travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// In chunks, which follow unasked.
    Chunks,
    /// It can be read on this queue pair, through a window.
    Window(RemoteAddress),
    /// It can be read on the receiver's requesting pair.
    Direct(RemoteAddress),
    /// It is part of a push, and its sender writes it where it is told to.
    Write,
}

/// The bytes with which a packet begins.
#[derive(Debug)]
pub struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl Head {
    #[inline]
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    /// As they are sent.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Packet {
    /// Its head, which gives the peer `credits`.
    #[inline]
    pub fn head(self, credits: u8) -> Head {
        let mut head = Head {
            bytes: [0; MAX_HEAD],
            len: 0,
        };
        match self {
            Self::Frame => head.put(&[0, credits]),
            Self::Records => head.put(&[7, credits]),
            Self::Credit => head.put(&[1, credits]),
            Self::Drain => head.put(&[9, credits]),
            Self::Offer { body, len, way } => {
                let (kind, window) = match way {
                    Way::Chunks => (2, None),
                    Way::Window(at) => (3, Some(at)),
                    Way::Direct(at) => (8, Some(at)),
                    Way::Write => (10, None),
                };
                head.put(&[kind, credits])
                    .put(&body.to_le_bytes())
                    .put(&len.to_le_bytes());
                window.iter().fold(&mut head, |head, at| {
                    head.put(&at.key.0.to_le_bytes())
                        .put(&at.address.to_le_bytes())
                })
            }
            Self::Targets { body, is_direct } => {
                (head.put(&[11 + u8::from(is_direct), credits])).put(&body.to_le_bytes())
            }
            Self::Written(body) => head.put(&[13, credits]).put(&body.to_le_bytes()),
            Self::Done(body) => head.put(&[4, credits]).put(&body.to_le_bytes()),
            Self::Ask(body) => head.put(&[5, credits]).put(&body.to_le_bytes()),
            Self::Chunk(body) => head.put(&[6, credits]).put(&body.to_le_bytes()),
        };
        head
    }

    /// Takes the head off `input`, and returns it with the credits that it gives.
    #[inline]
    pub fn read(input: &mut &[u8]) -> Option<(Self, u8)> {
        let [kind, credits] = take(input)?;
        let mut body = || take(input).map(OfferId::from_le_bytes);
        let packet = match kind {
            0 => Self::Frame,
            1 => Self::Credit,
            2 | 3 | 8 | 10 => Self::Offer {
                body: body()?,
                len: u32::from_le_bytes(take(input)?),
                way: match kind {
                    2 => Way::Chunks,
                    10 => Way::Write,
                    3 => Way::Window(take_address(input)?),
                    _ => Way::Direct(take_address(input)?),
                },
            },
            4 => Self::Done(body()?),
            5 => Self::Ask(body()?),
            6 => Self::Chunk(body()?),
            7 => Self::Records,
            9 => Self::Drain,
            11 | 12 => Self::Targets {
                body: body()?,
                is_direct: kind == 12,
            },
            13 => Self::Written(body()?),
            _ => return None,
        };
        Some((packet, credits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_has_its_stated_bytes_and_refuses_any_cut() {
        let offer = |way| Packet::Offer {
            body: 0x102,
            len: 0x10_0000,
            way,
        };
        let window = RemoteAddress {
            key: RemoteKey(0xaabb_ccdd),
            address: 0x7f00_0000_1000,
        };
        let targets = |is_direct| Packet::Targets { body: 7, is_direct };
        let cases: [(Packet, &[u8]); 14] = [
            (offer(Way::Write), b"\x0a\x09\x02\x01\0\0\x10\0"),
            (targets(false), b"\x0b\x09\x07\0"),
            (targets(true), b"\x0c\x09\x07\0"),
            (Packet::Written(7), b"\x0d\x09\x07\0"),
            (Packet::Drain, b"\x09\x09"),
            (
                offer(Way::Direct(window)),
                b"\x08\x09\x02\x01\0\0\x10\0\xdd\xcc\xbb\xaa\0\x10\0\0\0\x7f\0\0",
            ),
            (Packet::Records, b"\x07\x09"),
            (Packet::Frame, b"\0\x09"),
            (Packet::Credit, b"\x01\x09"),
            (offer(Way::Chunks), b"\x02\x09\x02\x01\0\0\x10\0"),
            (
                offer(Way::Window(window)),
                b"\x03\x09\x02\x01\0\0\x10\0\xdd\xcc\xbb\xaa\0\x10\0\0\0\x7f\0\0",
            ),
            (Packet::Done(7), b"\x04\x09\x07\0"),
            (Packet::Ask(7), b"\x05\x09\x07\0"),
            (Packet::Chunk(7), b"\x06\x09\x07\0"),
        ];
        for (packet, bytes) in cases {
            assert_eq!(packet.head(9).bytes(), bytes);
            assert_eq!(Packet::read(&mut &*bytes), Some((packet, 9)));
            assert!((0..bytes.len()).all(|len| Packet::read(&mut &bytes[..len]).is_none()));
        }
        assert_eq!(Packet::read(&mut &b"\x0e\0\0\0"[..]), None);
    }

    #[test]
    fn targets_must_add_up_to_their_body() {
        let one = b"\x01\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0";
        let (targets, mut again) = (Target::read_all(one, 3).unwrap(), Vec::new());
        targets[0].write(&mut again);
        assert_eq!((targets[0].0.address, &again[..]), (2, &one[..]));
        for (list, len) in [
            (&one[..], 4),
            (&one[..15], 3),
            (&[0; 16], 0),
            (&one.repeat(65), 195),
        ] {
            assert_eq!(Target::read_all(list, len), None);
        }
    }
}
