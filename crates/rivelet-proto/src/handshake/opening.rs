//! What is said in the clear: which side is which, and what kind of credentials the dialler has.
//!
//! Anyone on the path can forge it, so it can only make a handshake fail. Each side goes on to demand
//! proof of its own kind of credentials, whatever was said here.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Dialler,
    Listener,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dialler => "dialler",
            Self::Listener => "listener",
        }
    }

    #[must_use]
    pub fn other(self) -> Self {
        match self {
            Self::Dialler => Self::Listener,
            Self::Listener => Self::Dialler,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    None,
    Secret,
    Certificate,
}

impl CredentialKind {
    fn description(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Secret => "a secret",
            Self::Certificate => "a certificate",
        }
    }

    /// Fails unless the dialler's kind is this one, which is the listener's.
    pub(super) fn check_diallers(self, diallers: Self) -> Result<(), Error> {
        let mut sides = [(Role::Listener, self), (Role::Dialler, diallers)];
        sides.sort_by_key(|&(_, kind)| kind == Self::None);
        let [first, second] =
            sides.map(|(role, kind)| format!("the {} has {}", role.name(), kind.description()));
        if self == diallers {
            return Ok(());
        }
        let text = format!("{first} and {second}; give both the same credentials");
        Err(Error::new(ErrorKind::Unauthenticated, text))
    }
}
