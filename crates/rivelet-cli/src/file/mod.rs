//! `send` and `recv`. The sender lends a sliding window of buffers, and the receiver pulls them all at once.

mod recv;
mod send;
mod source;

pub(crate) use self::recv::recv;
pub(crate) use self::send::send;
use crate::network::Service;

static SERVICE: Service = Service {
    hello: "rivelet file 1",
    refusal: "this is `rivelet recv`, which takes only a file from `send`",
};

/// The most bytes in a chunk.
const CHUNK: usize = 2 << 20;
/// How many chunks are lent at once. Each is out for two round trips.
const WINDOW: usize = 8;

mod tag {
    /// From the sender: a chunk's token.
    pub(super) const CHUNK: u16 = 1;
    /// From the receiver: it has pulled the oldest chunk.
    pub(super) const PULLED: u16 = 2;
    /// From the sender: the file's length as the header, and its 128-bit XXH3 hash.
    pub(super) const END: u16 = 3;
    /// From the receiver: the file is on its disk.
    pub(super) const STORED: u16 = 4;
    /// From the sender, after `END`: its file has not changed, so the copy may appear.
    pub(super) const COMMIT: u16 = 5;
}
