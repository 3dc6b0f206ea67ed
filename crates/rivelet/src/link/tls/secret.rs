//! A shared secret, and the proofs that are made with it.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use rivelet_proto::handshake::Role;
use rivelet_proto::{Error, ErrorKind};

/// It holds the keyed hash, and no copy of the secret's bytes.
#[derive(Clone)]
pub struct Secret(Arc<Hmac<Sha256>>);

impl Secret {
    /// The most bytes.
    pub const MAX: usize = 4096;
    /// The fewest. A false listener can test guesses at its leisure.
    pub const MIN: usize = 16;

    /// # Errors
    ///
    /// It is blank, or too short or too long.
    pub fn new(key: &[u8]) -> Result<Self, Error> {
        let invalid = |text: String| Error::new(ErrorKind::Invalid, text);
        if key.len() > Self::MAX {
            let text = format!("the secret is over the limit of {} bytes", Self::MAX);
            return Err(invalid(text));
        }
        // HMAC pads its key with zeros, so a key of zeros is the empty one.
        if key.trim_ascii().iter().all(|&byte| byte == 0) {
            return Err(invalid("the secret is empty".to_owned()));
        }
        if key.len() < Self::MIN {
            return Err(invalid(format!(
                "the secret is shorter than {} bytes, so it could be guessed; make one with `openssl rand -hex 32`",
                Self::MIN
            )));
        }
        let keyed = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        Ok(Self(Arc::new(keyed)))
    }

    /// The role is part of a proof, so that none can be sent back to its maker.
    fn digest(&self, role: Role, transcript: &[u8]) -> Hmac<Sha256> {
        let label = match role {
            Role::Dialler => "rivelet dialler\n",
            Role::Listener => "rivelet listener\n",
        };
        Hmac::clone(&self.0)
            .chain_update(label)
            .chain_update(transcript)
    }

    pub(super) fn prove(&self, role: Role, transcript: &[u8]) -> [u8; 32] {
        self.digest(role, transcript).finalize().into_bytes().into()
    }

    /// Takes the same time wherever a wrong proof differs.
    pub(super) fn verifies(&self, role: Role, transcript: &[u8], proof: &[u8]) -> bool {
        self.digest(role, transcript).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}
