use std::fmt;
use std::ops::RangeInclusive;

use rivelet_blob::{Envelope, FormatError, Problem};

const ENVELOPE: Envelope = Envelope::new("UCX worker address", *b"RVLW", 1);

/// A release of UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version([u8; 3]);

impl Version {
    /// The release that this process runs.
    pub fn current() -> Self {
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: the call only writes the three integers.
        unsafe { ucx1_sys::ucp_get_version(&mut major, &mut minor, &mut patch) };
        Self([major, minor, patch].map(|part| part as u8))
    }

    /// Releases that differ in more than the patch level can crash each other.
    pub(crate) fn can_talk_to(self, other: Self) -> bool {
        self.0[..2] == other.0[..2]
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// How to reach a worker.
///
/// UCX aborts the process on a damaged address, so the bytes of this one carry a checksum, along
/// with UCX's version and the message ids that the worker takes. The checksum catches accidents,
/// not forgery: take addresses only from peers that you trust.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerAddress {
    pub(crate) version: Version,
    pub(crate) ids: RangeInclusive<u16>,
    pub(crate) packed: Vec<u8>,
}

impl WorkerAddress {
    /// The release of UCX that the worker runs.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The form to send to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let [first, last] = [self.ids.start(), self.ids.end()].map(|id| id.to_le_bytes());
        ENVELOPE.seal(&[&self.version.0[..], &first, &last, &self.packed].concat())
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::from_body(ENVELOPE.open(bytes)?).ok_or(ENVELOPE.error(Problem::Damaged))
    }

    fn from_body(body: &[u8]) -> Option<Self> {
        let (version, rest) = body.split_first_chunk()?;
        let (first, rest) = rest.split_first_chunk()?;
        let (last, packed) = rest.split_first_chunk()?;
        let ids = u16::from_le_bytes(*first)..=u16::from_le_bytes(*last);
        (!packed.is_empty()).then(|| Self {
            version: Version(*version),
            ids,
            packed: packed.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{Context, Worker};

    use super::*;

    #[test]
    fn address_of_another_release_never_reaches_ucx() {
        let mut worker = Worker::new(&Context::builder().build().unwrap(), 0..=0).unwrap();
        let address = WorkerAddress {
            version: Version([1, 99, 0]),
            ids: 0..=0,
            packed: vec![0xff; 9],
        };
        let error = worker
            .connect(&WorkerAddress::from_bytes(&address.to_bytes()).unwrap())
            .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("the peer runs UCX 1.99.0 and this side 1."),
            "{error}"
        );
    }
}
