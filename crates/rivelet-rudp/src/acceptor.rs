//! The listener's side of the handshake, which keeps no state until the dialler has proved its address.

use std::fmt;
use std::hash::Hash;
use std::net::SocketAddr;
use std::time::Instant;

use siphasher::sip128::{Hasher128, SipHasher24};

use crate::packet::{Connect, Packet, VERSION, status};

const COOKIE_SECONDS: u32 = 10;
const ANSWER_LEN: usize = 66;

/// Answers requests to connect with a cookie, and lets in those that bring it back.
pub struct Acceptor {
    secret: [u8; 16],
    epoch: Instant,
}

/// What to do about a datagram that no connection took.
#[derive(Debug)]
#[non_exhaustive]
pub enum Admission {
    /// It is no valid request. Drop it.
    Ignore,
    /// Send this back. It is far smaller than the request.
    Answer(Vec<u8>),
    /// The dialler can receive at its address. Pass this to [`Connection::accept`](crate::Connection::accept).
    Proven(Request),
}

/// A request that carried a valid cookie.
#[derive(Debug)]
pub struct Request(pub(crate) Connect);

impl Acceptor {
    /// `secret` must come from a secure random source.
    pub fn new(now: Instant, secret: [u8; 16]) -> Self {
        Self { secret, epoch: now }
    }

    /// Judges a datagram that came `from` an address.
    pub fn handle_request(&self, now: Instant, from: SocketAddr, datagram: &[u8]) -> Admission {
        let Some(Packet::Request(request)) = Packet::parse(datagram) else {
            return Admission::Ignore;
        };
        let seconds = now.saturating_duration_since(self.epoch).as_secs() as u32;
        let issued = (u128::from_be_bytes(request.cookie) >> 96) as u32;
        let (status, cookie) = if request.version != VERSION {
            (status::UNSUPPORTED, [0; 16])
        } else if !request.is_usable() {
            return Admission::Ignore;
        } else if seconds.wrapping_sub(issued) <= COOKIE_SECONDS
            && request.cookie == self.cookie(issued, from, request.nonce)
        {
            return Admission::Proven(Request(request));
        } else {
            (status::RETRY, self.cookie(seconds, from, request.nonce))
        };
        Admission::Answer(answer(&request, status, cookie))
    }

    /// The time, then 12 bytes of a keyed hash of it, the address and the nonce.
    fn cookie(&self, issued: u32, from: SocketAddr, nonce: [u8; 8]) -> [u8; 16] {
        let mut hasher = SipHasher24::new_with_key(&self.secret);
        (issued, from.ip(), from.port(), nonce).hash(&mut hasher);
        (u128::from(issued) << 96 | hasher.finish128().as_u128() >> 32).to_be_bytes()
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").finish_non_exhaustive()
    }
}

/// The answer that turns a request away, for a socket that takes no new connections. `None` if the
/// datagram is not a request.
pub fn refusal_for(datagram: &[u8]) -> Option<Vec<u8>> {
    let Packet::Request(request) = Packet::parse(datagram)? else {
        return None;
    };
    Some(answer(&request, status::REFUSED, [0; 16]))
}

fn answer(request: &Connect, status: u8, cookie: [u8; 16]) -> Vec<u8> {
    let mut answer = vec![0; ANSWER_LEN];
    Connect {
        version: VERSION,
        status,
        nonce: request.nonce,
        cookie,
        stamp: request.stamp,
        ..Connect::default()
    }
    .write(Some(request.mark), &mut answer);
    answer
}
