use crate::text::text_form;
use crate::{DialPoint, DialProtocol, Envelope, FormatError, Incarnation, Problem};

const ENVELOPE: Envelope = Envelope::new("rivelet address", *b"RVLA", 2);

/// Where to dial an endpoint, and which incarnation should answer.
///
/// It holds nothing about a fabric, so it is safe to store and to publish. `Display` and
/// `FromStr` convert to and from one line of text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    incarnation: Incarnation,
    dial_points: Vec<DialPoint>,
}

impl Address {
    /// The most dial points in one address.
    pub const MAX_DIAL_POINTS: usize = 32;

    /// How the text form begins.
    pub const TEXT_PREFIX: &str = "rivelet-address-";

    /// An address whose dial points are tried in the order given.
    ///
    /// # Errors
    ///
    /// There are none, or more than [`Self::MAX_DIAL_POINTS`].
    pub fn new(
        incarnation: Incarnation,
        dial_points: impl IntoIterator<Item = DialPoint>,
    ) -> Result<Self, DialPointCountError> {
        let dial_points = Vec::from_iter(dial_points);
        match dial_points.len() {
            1..=Self::MAX_DIAL_POINTS => Ok(Self {
                incarnation,
                dial_points,
            }),
            count => Err(DialPointCountError(count)),
        }
    }

    /// The incarnation of the endpoint that made this address.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    /// The places to dial, best first.
    pub fn dial_points(&self) -> &[DialPoint] {
        &self.dial_points
    }

    /// The binary form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (version, mut body) = self.incarnation.to_stored();
        for point in &self.dial_points {
            body.push(point.protocol().number());
            body.extend(point.port().to_le_bytes());
            body.push(point.host().len() as u8);
            body.extend(point.host().as_bytes());
        }
        ENVELOPE.with_version(version).seal(&body)
    }

    /// Reads the binary form.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (version, body) = ENVELOPE.open_any(bytes)?;
        Self::from_body(version, body).ok_or(ENVELOPE.error(Problem::Damaged))
    }

    fn from_body(version: u8, body: &[u8]) -> Option<Self> {
        let (incarnation, mut rest) = Incarnation::split_stored(version, body)?;
        let mut points = Vec::new();
        while !rest.is_empty() && points.len() <= Self::MAX_DIAL_POINTS {
            let (&[protocol, port_low, port_high, host_len], tail) = rest.split_first_chunk()?;
            let (host, tail) = tail.split_at_checked(host_len.into())?;
            let port = u16::from_le_bytes([port_low, port_high]);
            let point = DialPoint::new(str::from_utf8(host).ok()?, port).ok()?;
            points.push(point.with_protocol(DialProtocol::from_number(protocol)));
            rest = tail;
        }
        Self::new(incarnation, points).ok()
    }
}

text_form!(Address, ENVELOPE);

/// An address was given no dial point, or too many.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an address holds 1 to {max} dial points, not {0}", max = Address::MAX_DIAL_POINTS)]
pub struct DialPointCountError(usize);
