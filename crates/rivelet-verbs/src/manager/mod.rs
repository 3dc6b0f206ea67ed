//! The connection manager, which connects queue pairs by IP address.
//!
//! It is written on the raw calls, since sideway's hide private data. The queue pairs stay ours,
//! and not the manager's, so that they can be in any domain.

mod id;
mod listener;
mod route;

pub(crate) use self::id::Id;
pub use self::listener::{Listener, Request};
pub(crate) use self::route::Dialled;
pub use self::route::Route;
use crate::Error;
use crate::error::in_range;

pub(crate) fn private_len(private_data: &[u8], most: u32) -> Result<u8, Error> {
    let len = private_data.len().try_into().unwrap_or(u32::MAX);
    in_range("a private data length of", len, 0, most)
}
