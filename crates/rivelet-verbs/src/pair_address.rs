//! What two queue pairs tell each other to connect without the connection manager.

use rivelet_blob::{Envelope, Problem};

use crate::error::in_range;
use crate::{Error, Gid, LinkLayer, Mtu, PortSummary};

const ENVELOPE: Envelope = Envelope::new("queue pair's address", *b"RVLQ", 2);
const GID_ENTRY: usize = 20;
/// Queue pair numbers and packet sequence numbers have 24 bits.
pub(crate) const MAX_24_BITS: u32 = (1 << 24) - 1;

/// All that a peer needs to reach a queue pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PairAddress {
    pub(crate) port: PortSummary,
    pub(crate) number: u32,
    pub(crate) first_packet: u32,
    /// How many reads and atomics it serves at once.
    pub(crate) served_reads: u8,
}

impl PairAddress {
    /// From what another program has said: its port, its queue pair's number, and the sequence
    /// number of its first packet. It is taken to serve one read at a time.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if either number has more than 24 bits.
    pub fn new(port: PortSummary, number: u32, first_packet: u32) -> Result<Self, Error> {
        Ok(Self {
            port,
            number: in_range("queue pair number", number, 0, MAX_24_BITS)?,
            first_packet: in_range("packet sequence number", first_packet, 0, MAX_24_BITS)?,
            served_reads: 1,
        })
    }

    /// That of another queue pair on the same port, with the same options.
    ///
    /// # Errors
    ///
    /// As [`Self::new`].
    pub fn sibling(&self, number: u32, first_packet: u32) -> Result<Self, Error> {
        Ok(Self {
            served_reads: self.served_reads,
            ..Self::new(self.port.clone(), number, first_packet)?
        })
    }

    /// Its port.
    pub fn port(&self) -> &PortSummary {
        &self.port
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The sequence number of its first packet.
    pub fn first_packet(&self) -> u32 {
        self.first_packet
    }

    /// Its bytes, with a checksum, to send to the peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let PortSummary {
            link_layer,
            lid,
            mtu,
            gids,
            needs_global_route,
        } = &self.port;
        let mut body = [
            &self.number.to_le_bytes()[..],
            &self.first_packet.to_le_bytes(),
            &lid.to_le_bytes(),
            &(mtu.bytes() as u16).to_le_bytes(),
            &[
                link_layer.code(),
                self.served_reads,
                u8::from(*needs_global_route),
            ],
        ]
        .concat();
        for &(gid, kind) in gids {
            body.extend(gid.octets());
            body.extend(u32::from(kind).to_le_bytes());
        }
        ENVELOPE.seal(&body)
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let damaged = || ENVELOPE.error(Problem::Damaged);
        let (head, gids) = ENVELOPE
            .open(bytes)?
            .split_first_chunk::<15>()
            .ok_or_else(damaged)?;
        let (gids, []) = gids.as_chunks::<GID_ENTRY>() else {
            return Err(damaged().into());
        };
        let [
            n0,
            n1,
            n2,
            n3,
            p0,
            p1,
            p2,
            p3,
            l0,
            l1,
            m0,
            m1,
            link_layer,
            served_reads,
            flags,
        ] = *head;
        let mut port = PortSummary::new(
            LinkLayer::from_code(link_layer),
            u16::from_le_bytes([l0, l1]),
            Mtu::at_most(u16::from_le_bytes([m0, m1]).into())?,
            gids.iter().map(|&[gid @ .., a, b, c, d]| {
                (
                    Gid::from_octets(gid),
                    u32::from_le_bytes([a, b, c, d]).into(),
                )
            }),
        );
        port.needs_global_route = flags & 1 != 0;
        let (number, first_packet) = (
            u32::from_le_bytes([n0, n1, n2, n3]),
            u32::from_le_bytes([p0, p1, p2, p3]),
        );
        Ok(Self {
            served_reads,
            ..Self::new(port, number, first_packet)?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GidType;

    #[test]
    fn address_has_its_stated_bytes_and_refuses_any_cut() {
        let gids = [("192.0.2.1".parse().unwrap(), GidType::RoceV2)];
        let port = PortSummary::new(LinkLayer::Ethernet, 7, Mtu::at_most(1024).unwrap(), gids);
        let address = PairAddress::new(port.clone(), 0x11, 0xab_cdef).unwrap();
        let body = b"\x11\0\0\0\xef\xcd\xab\0\x07\0\0\x04\x02\x01\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x02\0\0\0";
        assert_eq!(address.to_bytes(), ENVELOPE.seal(body));
        assert_eq!(
            PairAddress::from_bytes(&ENVELOPE.seal(body)).unwrap(),
            address
        );
        for len in (0..body.len()).filter(|&len| len != 15) {
            assert!(
                PairAddress::from_bytes(&ENVELOPE.seal(&body[..len])).is_err(),
                "{len}"
            );
        }
        assert!(PairAddress::new(port, 1 << 24, 0).is_err());
    }
}
