//! The UCX address and message ids of [velo](https://crates.io/crates/velo).
//!
//! A blob has no checksum, and UCX aborts the process on a damaged worker address. Decoding checks
//! the blob's own fields and cannot vouch for the address inside it.

use std::collections::BTreeMap;

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::Incarnation;

/// The first of velo's active-message ids.
pub const AM_ID_BASE: u16 = 0x5645;

/// The eager limit of a new blob.
pub const DEFAULT_EAGER_MAX: u32 = 1 << 20;

/// The largest eager limit that a pair may use.
pub const MAX_EAGER_MAX: u32 = 16 << 20;

/// The longest encoded blob, or `WorkerAddress` around one, that is read.
pub const MAX_BLOB_LEN: usize = 64 << 10;

/// A `WorkerAddress` is a map from each transport's name to its bytes, as an array of integers.
const TRANSPORT_KEY: &str = "ucx";

/// The version of velo's protocol. Peers of different versions cannot talk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Version {
    /// As in velo 0.12.
    #[default]
    V1 = 1,
    /// As in velo 0.21, which puts the sender's incarnation before every header.
    V2 = 2,
}

impl Version {
    /// Every version that this release reads.
    pub const ALL: &[Self] = &[Self::V1, Self::V2];

    /// The blob's `v` field.
    pub const fn number(self) -> u8 {
        self as u8
    }
}

/// What an active message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A request or a one-way message.
    Message,
    /// The answer to a request.
    Response,
    /// An acknowledgement.
    Ack,
    /// An event notice.
    Event,
    /// A draining receiver's answer to a message.
    ShuttingDown,
    /// A health probe.
    Ping,
    /// The answer to a ping.
    Pong,
}

impl Kind {
    /// Every kind, in the order of its id.
    pub const ALL: &[Self] = &[
        Self::Message,
        Self::Response,
        Self::Ack,
        Self::Event,
        Self::ShuttingDown,
        Self::Ping,
        Self::Pong,
    ];

    /// The active-message id that carries this kind.
    pub const fn am_id(self) -> u16 {
        AM_ID_BASE + self as u16
    }

    /// The kind that `id` carries, if it is one of velo's.
    pub fn from_am_id(id: u16) -> Option<Self> {
        Self::ALL
            .get(usize::from(id.checked_sub(AM_ID_BASE)?))
            .copied()
    }
}

/// All that a velo peer needs to reach a UCX worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blob {
    version: Version,
    eager_max: u32,
    incarnation: u64,
    worker_addr: Vec<u8>,
}

/// The fields in wire order. `rmp_serde` writes a struct as an array.
#[derive(Serialize, Deserialize)]
struct Wire {
    v: u8,
    am_id_base: u16,
    eager_max: u32,
    incarnation: u64,
    #[serde(with = "serde_bytes")]
    worker_addr: Vec<u8>,
}

impl Blob {
    /// A blob of version 1 with the default eager limit.
    ///
    /// # Errors
    ///
    /// [`BlobError::EmptyAddress`] if `worker_addr` is empty.
    pub fn new(incarnation: Incarnation, worker_addr: Vec<u8>) -> Result<Self, BlobError> {
        if worker_addr.is_empty() {
            return Err(BlobError::EmptyAddress);
        }
        Ok(Self {
            version: Version::V1,
            eager_max: DEFAULT_EAGER_MAX,
            incarnation: incarnation.get(),
            worker_addr,
        })
    }

    /// The same blob, for another version of the protocol.
    #[must_use]
    pub fn with_version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    /// The same blob with another eager limit, of at most [`MAX_EAGER_MAX`].
    ///
    /// # Errors
    ///
    /// [`BlobError::EagerMax`] over that.
    pub fn with_eager_max(self, eager_max: u32) -> Result<Self, BlobError> {
        if eager_max > MAX_EAGER_MAX {
            return Err(BlobError::EagerMax(eager_max));
        }
        Ok(Self { eager_max, ..self })
    }

    /// The bytes that velo would publish.
    pub fn to_bytes(&self) -> Vec<u8> {
        let wire = Wire {
            v: self.version.number(),
            am_id_base: AM_ID_BASE,
            eager_max: self.eager_max,
            incarnation: self.incarnation,
            worker_addr: self.worker_addr.clone(),
        };
        rmp_serde::to_vec(&wire).expect("integers and bytes always encode")
    }

    /// Reads a blob of version 1.
    ///
    /// # Errors
    ///
    /// As [`Self::from_bytes_as`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BlobError> {
        Self::from_bytes_as(bytes, &[Version::V1])
    }

    /// Reads a blob of one of the versions that the caller speaks.
    ///
    /// # Errors
    ///
    /// The bytes are not one whole blob, or it has another version, other message ids or no
    /// address.
    pub fn from_bytes_as(bytes: &[u8], spoken: &[Version]) -> Result<Self, BlobError> {
        // Another version may have other fields, so its number is judged before they are.
        let LeadingVersion(found) = read_all(bytes)?;
        let Some(&version) = spoken.iter().find(|version| version.number() == found) else {
            let spoken = spoken.iter().map(|version| version.number()).collect();
            return Err(BlobError::Version { found, spoken });
        };
        let wire: Wire = read_all(bytes)?;
        if wire.am_id_base != AM_ID_BASE {
            return Err(BlobError::IdBase(wire.am_id_base));
        }
        let blob = Self::new(Incarnation::new(wire.incarnation), wire.worker_addr)?;
        Ok(Self {
            version,
            eager_max: wire.eager_max,
            ..blob
        })
    }

    /// The bytes of a velo `WorkerAddress` whose one transport is this blob.
    pub fn to_worker_address(&self) -> Vec<u8> {
        rmp_serde::to_vec(&BTreeMap::from([(TRANSPORT_KEY, self.to_bytes())]))
            .expect("text and integers always encode")
    }

    /// Reads the blob in a velo `WorkerAddress`, which may also name other transports.
    ///
    /// # Errors
    ///
    /// [`BlobError::NoUcx`] if it names only others, or as [`Self::from_bytes_as`].
    pub fn from_worker_address(bytes: &[u8], spoken: &[Version]) -> Result<Self, BlobError> {
        let transports: BTreeMap<String, Vec<u8>> = read_all(bytes)?;
        Self::from_bytes_as(
            transports.get(TRANSPORT_KEY).ok_or(BlobError::NoUcx)?,
            spoken,
        )
    }

    /// The protocol version that the worker speaks.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The most header and payload bytes that the worker takes in one message.
    pub fn eager_max(&self) -> u32 {
        self.eager_max
    }

    /// Which start of the worker this blob comes from.
    pub fn incarnation(&self) -> Incarnation {
        Incarnation::new(self.incarnation)
    }

    /// The packed UCX worker address, never empty.
    pub fn worker_addr(&self) -> &[u8] {
        &self.worker_addr
    }

    /// The most header and payload bytes in one message between the two workers.
    pub fn pair_eager_max(&self, peer: &Self) -> u32 {
        self.eager_max.min(peer.eager_max).min(MAX_EAGER_MAX)
    }

    /// Whether the worker has restarted since it published `cached`.
    pub fn is_restart_of(&self, cached: &Self) -> bool {
        self.incarnation != cached.incarnation
    }
}

fn read_all<T: for<'de> Deserialize<'de>>(mut bytes: &[u8]) -> Result<T, BlobError> {
    use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};

    if bytes.len() > MAX_BLOB_LEN {
        return Err(BlobError::TooLong(bytes.len()));
    }
    let mut input = rmp_serde::Deserializer::new(&mut bytes);
    input.set_max_depth(8);
    match T::deserialize(&mut input) {
        Ok(value) if bytes.is_empty() => Ok(value),
        Ok(_) => Err(BlobError::TrailingBytes(bytes.len())),
        Err(InvalidMarkerRead(_) | InvalidDataRead(_)) => Err(BlobError::Cut),
        Err(error) => Err(BlobError::Foreign(error.to_string())),
    }
}

/// The first element of an array of any length.
struct LeadingVersion(u8);

impl<'de> Deserialize<'de> for LeadingVersion {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self(0))
    }
}

impl<'de> Visitor<'de> for LeadingVersion {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a MessagePack array that begins with a version")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let version = items
            .next_element()?
            .ok_or(serde::de::Error::invalid_length(0, &self))?;
        while items.next_element::<IgnoredAny>()?.is_some() {}
        Ok(Self(version))
    }
}

/// Why a blob was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlobError {
    /// The peer speaks another version.
    #[error("the velo blob has version {found}, but this side speaks {spoken:?}")]
    Version {
        /// The blob's version.
        found: u8,
        /// The versions that the reader named.
        spoken: Vec<u8>,
    },
    /// The peer uses other active-message ids.
    #[error("the velo blob has the message id base {0:#06x}, not {AM_ID_BASE:#06x}")]
    IdBase(u16),
    /// There is no worker address.
    #[error("the velo blob's worker address is empty")]
    EmptyAddress,
    /// A `WorkerAddress` names only other transports.
    #[error(
        "the velo address has no `ucx` transport; build the peer with velo's `ucx` feature and add it"
    )]
    NoUcx,
    /// The eager limit is too high.
    #[error("an eager limit of {0} bytes is over velo's largest, {MAX_EAGER_MAX}")]
    EagerMax(u32),
    /// The input ends early.
    #[error("the velo blob is cut short: its end is missing")]
    Cut,
    /// The input goes on after the blob.
    #[error("{0} more bytes follow the velo blob")]
    TrailingBytes(usize),
    /// The input is longer than any blob.
    #[error("this is not a velo blob: it has {0} bytes and the limit is {MAX_BLOB_LEN}")]
    TooLong(usize),
    /// The input has another shape.
    #[error("this is not a velo blob: {0}")]
    Foreign(String),
}
