use rivelet_blob::LeaseToken;

/// A range of a transfer: where it is in the lease, where in local memory, and how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(crate) remote: u64,
    pub(crate) local: u64,
    pub(crate) len: u64,
}

impl Span {
    /// `len` bytes, at offset `remote` of the lease and offset `local` of the local memory.
    pub const fn new(remote: u64, local: u64, len: u64) -> Self {
        Self { remote, local, len }
    }

    /// All of a lease, at the start of the local memory.
    pub fn whole(token: &LeaseToken) -> Self {
        Self::new(0, 0, token.size())
    }

    /// The remote offset, the local offset and the length.
    #[doc(hidden)]
    pub const fn parts(self) -> (u64, u64, u64) {
        (self.remote, self.local, self.len)
    }
}

/// From the remote offset, the local offset and the length.
impl From<(u64, u64, u64)> for Span {
    fn from((remote, local, len): (u64, u64, u64)) -> Self {
        Self { remote, local, len }
    }
}
