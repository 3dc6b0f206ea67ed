use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::{fmt, fs};

use rivelet_blob::{Envelope, FormatError, Problem};
use rustix::process::Pid;

use crate::Error;

const ENVELOPE: Envelope = Envelope::new("UCX worker address", *b"RVLW", 2);

/// A release of UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub(crate) [u8; 3]);

impl Version {
    /// The release that this process runs.
    pub fn current() -> Self {
        let [mut major, mut minor, mut patch] = [0; 3];
        // SAFETY: the call only writes the three integers.
        unsafe { ucx1_sys::ucp_get_version(&mut major, &mut minor, &mut patch) };
        Self([major, minor, patch].map(|part| part as u8))
    }

    /// Whether it has the protocols that are the default from 1.16 on, which differ in what they can do.
    pub(crate) fn has_new_protocols(self) -> bool {
        self >= Self([1, 16, 0])
    }

    /// Checks a peer's release. Those that differ in more than the patch level can crash each other.
    pub(crate) fn check_peer(self) -> Result<(), Error> {
        let ours = Self::current();
        if ours.0[..2] != self.0[..2] {
            return Err(Error::Version { ours, theirs: self });
        }
        Ok(())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// The process that a worker is in. It is all zeros if that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Process {
    pid: u32,
    /// The inode of its PID namespace.
    namespace: u64,
}

impl Process {
    pub(crate) fn current() -> Self {
        fs::metadata("/proc/self/ns/pid").map_or(Self::default(), |namespace| Self {
            pid: std::process::id(),
            namespace: namespace.ino(),
        })
    }

    /// Its id, if it is another process in our PID namespace. The caller must know that it is
    /// on this host.
    pub(crate) fn other_pid(self) -> Option<Pid> {
        let ours = Self::current();
        if self.namespace != ours.namespace || self.pid == ours.pid {
            return None;
        }
        Pid::from_raw(self.pid.try_into().ok()?)
    }
}

/// How to reach a worker.
///
/// UCX aborts the process on a damaged address, so the bytes of this one carry a checksum, along
/// with UCX's version, the worker's process and the message ids that it takes. The checksum catches
/// accidents, not forgery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerAddress {
    pub(crate) version: Version,
    pub(crate) ids: RangeInclusive<u16>,
    pub(crate) process: Process,
    pub(crate) packed: Vec<u8>,
}

impl WorkerAddress {
    /// Adopts the address that UCX packed for a worker of another program.
    ///
    /// # Safety
    ///
    /// `packed` must be a whole, undamaged address from this release of UCX, and its worker must
    /// have a handler for each active message id in `ids`.
    pub unsafe fn from_raw(packed: Vec<u8>, ids: RangeInclusive<u16>) -> Self {
        Self {
            version: Version::current(),
            process: Process::default(),
            ids,
            packed,
        }
    }

    /// The address as UCX packed it, for a program that does not use this crate.
    pub fn as_raw(&self) -> &[u8] {
        &self.packed
    }

    /// The release of UCX that the worker runs.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The form to send to a peer.
    pub fn to_bytes(&self) -> Vec<u8> {
        let [first, last] = [self.ids.start(), self.ids.end()].map(|id| id.to_le_bytes());
        let (pid, namespace) = (
            self.process.pid.to_le_bytes(),
            self.process.namespace.to_le_bytes(),
        );
        ENVELOPE.seal(
            &[
                &self.version.0[..],
                &first,
                &last,
                &pid,
                &namespace,
                &self.packed,
            ]
            .concat(),
        )
    }

    /// Reads what [`Self::to_bytes`] wrote.
    ///
    /// # Safety
    ///
    /// If the result is connected to, the bytes must not have been forged. UCX unpacks an address
    /// without knowing its length.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub unsafe fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::from_body(ENVELOPE.open(bytes)?).ok_or(ENVELOPE.error(Problem::Damaged))
    }

    fn from_body(body: &[u8]) -> Option<Self> {
        let (version, rest) = body.split_first_chunk()?;
        let (first, rest) = rest.split_first_chunk()?;
        let (last, rest) = rest.split_first_chunk()?;
        let (pid, rest) = rest.split_first_chunk()?;
        let (namespace, packed) = rest.split_first_chunk()?;
        let ids = u16::from_le_bytes(*first)..=u16::from_le_bytes(*last);
        (!packed.is_empty()).then(|| Self {
            version: Version(*version),
            ids,
            process: Process {
                pid: u32::from_le_bytes(*pid),
                namespace: u64::from_le_bytes(*namespace),
            },
            packed: packed.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{Context, Event, Worker};

    use super::*;

    #[test]
    fn address_of_another_release_never_reaches_ucx() {
        let mut worker = Worker::new(&Context::builder().build().unwrap(), 0..=0).unwrap();
        let address = WorkerAddress {
            version: Version([1, 99, 0]),
            ids: 0..=0,
            process: Process::default(),
            packed: vec![0xff; 9],
        };
        let error = worker.connect(&address).unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("the peer runs UCX 1.99.0 and this side 1."),
            "{error}"
        );
    }

    /// A worker can inherit the address of an earlier one that took more ids.
    #[test]
    fn message_with_a_lower_id_than_the_worker_takes_is_dropped() {
        let context = Context::builder().shared_memory().build().unwrap();
        let [mut near, mut far] = [(); 2].map(|()| Worker::new(&context, 40..=40).unwrap());
        let address = WorkerAddress {
            ids: 0..=40,
            ..far.address().unwrap()
        };
        let endpoint = near.connect(&address).unwrap();
        far.connect(&near.address().unwrap()).unwrap();
        let (mut next, mut arrived) = (0, Vec::new());
        while arrived.is_empty() {
            if next <= 40 && near.try_send(endpoint, next, b"", b"data").unwrap() {
                next += 1;
            }
            near.progress(|_| {});
            far.progress(|event| {
                if let Event::Message { id, .. } = event {
                    arrived.push(id);
                }
            });
        }
        assert_eq!(arrived, [40]);
    }
}
