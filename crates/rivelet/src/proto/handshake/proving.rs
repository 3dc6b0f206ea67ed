//! Between the hello and the welcome, two sides that have a secret prove it to each other.
//!
//! The dialler proves first, so that a listener gives a stranger nothing to test guesses against.

use super::secret::{Proof, Role};
use super::wire::{Nonce, Step};
use super::{Handshake, State};
use crate::proto::error::{Error, ErrorKind};

impl Handshake {
    /// `hello` is the frame as it came, so that the proofs cover fields that this side skips.
    pub(super) fn challenge(&mut self, hello: &[u8]) {
        let nonce = self.local.nonce;
        self.transcript = [hello, &nonce].concat();
        self.say(Step::Challenge { nonce });
        self.state = State::AwaitingDiallersProof;
    }

    pub(super) fn handle_challenge(&mut self, nonce: Nonce) {
        self.transcript.extend(nonce);
        self.prove(Role::Dialler);
        self.state = State::AwaitingListenersProof;
    }

    pub(super) fn prove(&mut self, role: Role) {
        if let Some(secret) = &self.local.secret {
            let mac = secret.prove(role, &self.transcript);
            self.say(Step::Proof { mac });
        }
    }

    pub(super) fn verify(&mut self, role: Role, proof: &Proof) -> Result<(), Error> {
        let secret = self.local.secret.as_ref();
        self.is_proven =
            secret.is_some_and(|secret| secret.verifies(role, &self.transcript, proof));
        let text = match role {
            _ if self.is_proven => return Ok(()),
            Role::Dialler => "the dialler's secret is not the listener's; give both the same one",
            Role::Listener => "the listener could not prove that it has the dialler's secret",
        };
        Err(Error::new(ErrorKind::Unauthenticated, text))
    }

    /// Whether the peer has shown that it has this side's secret.
    pub(crate) fn is_proven(&self) -> bool {
        self.is_proven
    }
}

/// The error for two sides of which only `holder` has a secret.
pub(super) fn one_sided(holder: Role) -> Error {
    let text = match holder {
        Role::Dialler => {
            "the dialler has a secret and the listener has none; give both the same one"
        }
        Role::Listener => {
            "the listener has a secret and the dialler has none; give both the same one"
        }
    };
    Error::new(ErrorKind::Unauthenticated, text)
}
