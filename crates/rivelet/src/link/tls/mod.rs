//! TLS 1.3, from rustls, over any link that keeps order.
//!
//! A [`KeyExchange`] authenticates both sides and leaves a [`Tls`] session, through which the link's
//! frames then go. Neither does any I/O.

mod exchange;
mod identity;
mod records;
mod secret;
mod security;
#[cfg(all(test, feature = "ring"))]
mod tests;

pub use self::exchange::{KeyExchange, Peer};
pub use self::records::Tls;
pub use self::secret::Secret;
pub use self::security::{Evidence, Security};
