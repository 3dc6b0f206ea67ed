//! A shared secret, and the proofs that are made with it.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Error, ErrorKind};

pub(super) type Proof = [u8; 32];

/// Who makes a proof. It is part of the proof, so that none can be sent back to its maker.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Dialler,
    Listener,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Dialler => "dialler",
            Self::Listener => "listener",
        }
    }

    pub(super) fn other(self) -> Self {
        match self {
            Self::Dialler => Self::Listener,
            Self::Listener => Self::Dialler,
        }
    }
}

/// It holds the keyed hash, and no copy of the secret's bytes.
#[derive(Clone)]
pub struct Secret(Arc<Hmac<Sha256>>);

impl Secret {
    /// The most bytes.
    pub const MAX: usize = 4096;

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
        let keyed = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
        Ok(Self(Arc::new(keyed)))
    }

    fn digest(&self, role: Role, transcript: &[u8]) -> Hmac<Sha256> {
        let label = match role {
            Role::Dialler => "rivelet dialler\n",
            Role::Listener => "rivelet listener\n",
        };
        Hmac::clone(&self.0)
            .chain_update(label)
            .chain_update(transcript)
    }

    pub(super) fn prove(&self, role: Role, transcript: &[u8]) -> Proof {
        self.digest(role, transcript).finalize().into_bytes().into()
    }

    /// Takes the same time wherever a wrong proof differs.
    pub(super) fn verifies(&self, role: Role, transcript: &[u8], proof: &Proof) -> bool {
        self.digest(role, transcript).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// The error for two sides of which only `holder` has a secret.
pub(super) fn one_sided(holder: Role) -> Error {
    let (holder, other) = (holder.name(), holder.other().name());
    let text =
        format!("the {holder} has a secret and the {other} has none; give both the same one");
    Error::new(ErrorKind::Unauthenticated, text)
}
