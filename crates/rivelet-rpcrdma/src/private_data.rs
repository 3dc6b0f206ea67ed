//! The connection manager's private data (RFC 8797 §4, §5).

const IDENTIFIER_AND_VERSION: [u8; 5] = [0xf6, 0xab, 0x0e, 0x18, 1];
const REMOTE_INVALIDATION: u8 = 1;
const UNIT: usize = 1024;

/// What one side says of itself when it connects or accepts. The default is what a side that says
/// nothing is taken to mean: 1,024 bytes each way, and no remote invalidation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrivateData {
    /// In units, less one.
    send: u8,
    receive: u8,
    remote_invalidation: bool,
}

impl PrivateData {
    /// Sizes are rounded down to whole KiB, and to at most 256. `None` if one is under 1 KiB.
    pub fn new(send_size: usize, receive_size: usize, remote_invalidation: bool) -> Option<Self> {
        let code = |size: usize| {
            (size / UNIT)
                .checked_sub(1)
                .map(|code| code.try_into().unwrap_or(u8::MAX))
        };
        Some(Self {
            send: code(send_size)?,
            receive: code(receive_size)?,
            remote_invalidation,
        })
    }

    /// Finds the message at any offset of what the peer sent. If it is missing, cut short or of
    /// another version, this gives the default.
    pub fn find(private_data: &[u8]) -> Self {
        let found = private_data.windows(8).find_map(|window| {
            match *window.strip_prefix(&IDENTIFIER_AND_VERSION)? {
                [flags, send, receive] => Some(Self {
                    send,
                    receive,
                    remote_invalidation: flags & REMOTE_INVALIDATION != 0,
                }),
                _ => None,
            }
        });
        found.unwrap_or_default()
    }

    /// Its bytes.
    pub fn encode(self) -> [u8; 8] {
        let [a, b, c, d, version] = IDENTIFIER_AND_VERSION;
        [
            a,
            b,
            c,
            d,
            version,
            self.remote_invalidation.into(),
            self.send,
            self.receive,
        ]
    }

    /// The largest Send that this side makes.
    pub fn send_size(self) -> usize {
        (usize::from(self.send) + 1) * UNIT
    }

    /// The largest Send that this side can receive.
    pub fn receive_size(self) -> usize {
        (usize::from(self.receive) + 1) * UNIT
    }

    /// Whether this side takes a Send With Invalidate.
    pub fn remote_invalidation(self) -> bool {
        self.remote_invalidation
    }

    /// The inline threshold from this side to `receiver`, header included.
    pub fn threshold_to(self, receiver: Self) -> usize {
        self.send_size().min(receiver.receive_size())
    }
}
