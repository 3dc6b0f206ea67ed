use super::error::{Error, ErrorKind};
use super::message::Message;

/// The limits of one connection. Each is the smaller of what its two sides were set to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most bytes of header and payload in one message.
    pub max_message: usize,
    /// A sender waits while the peer's application has this many of its bytes yet to receive. One
    /// message can go over it, so that one of the largest size can always proceed.
    pub window_bytes: usize,
    /// A sender waits while the peer's application has this many of its messages yet to receive.
    pub window_messages: usize,
}

impl Limits {
    /// Returns the message's size, if the limits allow it.
    #[inline]
    #[doc(hidden)]
    pub fn check(&self, message: &Message) -> Result<usize, Error> {
        match (message.header.len(), message.size()) {
            (len, _) if len > Message::MAX_HEADER => {
                Err(too_large("header", len, Message::MAX_HEADER))
            }
            (_, size) if size > self.max_message => {
                Err(too_large("message", size, self.max_message))
            }
            (_, size) => Ok(size),
        }
    }
}

#[cold]
fn too_large(what: &str, size: usize, limit: usize) -> Error {
    let text = format!("a {what} of {size} bytes is over this connection's limit of {limit}");
    Error::new(ErrorKind::TooLarge, text)
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_message: 64 << 20,
            window_bytes: 4 << 20,
            window_messages: 8192,
        }
    }
}
