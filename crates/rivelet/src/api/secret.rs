//! Giving an endpoint its shared secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::builder::Builder;
use crate::proto::error::Error;
use crate::proto::handshake::Secret;

impl Builder {
    /// Makes both sides of every connection prove that they have this secret, before either sets a
    /// fabric up. A peer with another or with none fails with
    /// [`Unauthenticated`](crate::ErrorKind::Unauthenticated). The secret never travels or shows in a log.
    ///
    /// It encrypts nothing. Use a long random one, since guesses can be tested against a recorded
    /// handshake. A byte-order mark, and line ends at its end, are no part of it. [`Self::build`]
    /// refuses one that is empty or over 4,096 bytes.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.0.secret = Secret::new(secret.as_ref()).map(Some);
        self
    }

    /// Like [`Self::secret`], with the contents of a file, which is read now.
    ///
    /// # Errors
    ///
    /// The file cannot be read, or is empty or too long.
    pub fn secret_file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(Secret::MAX as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io(format_args!("read the secret file {path:?}"), error))?;
        let secret = Secret::new(&bytes)
            .map_err(|error| error.context(format_args!("cannot use the file {path:?}")))?;
        self.0.secret = Ok(Some(secret));
        Ok(self)
    }
}
