use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rivelet_proto::{Error, ErrorKind};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::secret;
use crate::link::tls::Evidence;

const MAX_SECRETS: usize = 8;
const MAX_PEM_FILE: u64 = 4 << 20;

/// What an endpoint proves to its peers, and demands of them: a shared secret, or a certificate.
///
/// Both sides of a connection need the same kind. `Debug` shows nothing of them.
#[derive(Clone, Debug)]
pub struct Credentials(pub(super) Arc<Evidence>);

fn invalid(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, text.into())
}

impl Credentials {
    /// A secret of 16 to 4,096 bytes, which never travels. Use a random one, since a false listener can
    /// test guesses. Of one that is text, a byte-order mark and line ends at its end are no part.
    ///
    /// # Errors
    ///
    /// It is too short or too long.
    pub fn secret(secret: impl AsRef<[u8]>) -> Result<Self, Error> {
        let secret = secret::parse(secret.as_ref())?;
        Ok(Self(Evidence::Secrets(vec![secret]).into()))
    }

    /// Like [`Self::secret`], with the contents of a file, which is read now.
    ///
    /// # Errors
    ///
    /// The file cannot be read, or is too short or too long.
    pub fn secret_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let secret = secret::read(path.as_ref())?;
        Ok(Self(Evidence::Secrets(vec![secret]).into()))
    }

    /// The same, and a listener also lets in diallers that have a secret of `other`. This side still
    /// dials with its first.
    ///
    /// # Errors
    ///
    /// Either is a certificate, or there would be more than 8 secrets.
    pub fn also_accepting(self, other: Self) -> Result<Self, Error> {
        let (Evidence::Secrets(first), Evidence::Secrets(more)) = (&*self.0, &*other.0) else {
            return Err(invalid(
                "only secrets can be combined; to accept more certificates, give more roots",
            ));
        };
        if first.len() + more.len() > MAX_SECRETS {
            return Err(invalid(format!(
                "an endpoint accepts at most {MAX_SECRETS} secrets"
            )));
        }
        Ok(Self(Evidence::Secrets([&first[..], more].concat()).into()))
    }

    /// This side's certificate and any intermediate ones, its key, and the authorities whose
    /// certificates it accepts. Each side checks the other's, so one that both dials and listens needs a
    /// certificate for client and for server authentication.
    ///
    /// # Errors
    ///
    /// There is no certificate or no root, or a root cannot be read. The key is checked when an endpoint
    /// is given these.
    pub fn certificate(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        roots: Vec<CertificateDer<'static>>,
    ) -> Result<Self, Error> {
        if chain.is_empty() || roots.is_empty() {
            return Err(invalid(
                "credentials need a certificate, and at least one root",
            ));
        }
        let mut store = RootCertStore::empty();
        for root in roots {
            (store.add(root)).map_err(|error| invalid(format!("cannot use a root: {error}")))?;
        }
        let roots = store.into();
        Ok(Self(Evidence::Certificate { chain, key, roots }.into()))
    }

    /// Like [`Self::certificate`], with PEM files of up to 4 MiB, which are read now. One file may serve
    /// for the chain and the key.
    ///
    /// # Errors
    ///
    /// As [`Self::certificate`], and if a file cannot be read or lacks what it should hold.
    pub fn certificate_files(
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
        roots: impl AsRef<Path>,
    ) -> Result<Self, Error> {
        Self::certificate(
            read_pem(chain.as_ref(), "certificate")?,
            read_pem(key.as_ref(), "unencrypted private key")?.swap_remove(0),
            read_pem(roots.as_ref(), "certificate")?,
        )
    }
}

/// Gives at least one. Its errors quote nothing, since the file may hold a key.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::io(format_args!("read {path:?}"), error))?;
    if bytes.len() as u64 > MAX_PEM_FILE {
        return Err(invalid(format!(
            "{path:?} is over the limit of {MAX_PEM_FILE} bytes"
        )));
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let text = Vec::from_iter(text.lines().map(str::trim)).join("\n");
    match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<T>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(invalid(format!("{path:?} holds no {what} in PEM form"))),
        Err(_) => Err(invalid(format!(
            "{path:?} is damaged: a PEM section of it cannot be read"
        ))),
    }
}
