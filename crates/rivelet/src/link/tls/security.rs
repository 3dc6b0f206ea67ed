//! An endpoint's identity and its present credentials, as rustls needs them.

use std::fmt;
use std::sync::Arc;

use rivelet_blob::Incarnation;
use rivelet_proto::handshake::CredentialKind;
use rivelet_proto::{Error, ErrorKind};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{
    AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage, WebPkiClientVerifier,
};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::identity::{AnyRawKey, Identity, incarnation_of};
use super::secret::Secret;

const ALPN: &[u8] = b"rivelet";

/// What each side shows the other, to be let in.
pub enum Evidence {
    /// A dialler proves the first, and a listener takes any.
    Secrets(Vec<Secret>),
    /// A certificate from one of the authorities that the other trusts.
    Certificate {
        /// This side's own comes first.
        chain: Vec<CertificateDer<'static>>,
        /// That of the first.
        key: PrivateKeyDer<'static>,
        /// The authorities.
        roots: Arc<RootCertStore>,
    },
}

impl fmt::Debug for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

#[derive(Clone)]
pub(super) struct Configs {
    pub(super) dialler: Arc<ClientConfig>,
    pub(super) listener: Arc<ServerConfig>,
}

impl Configs {
    /// Every connection makes a whole handshake: there are no tickets, and so no early data.
    fn new(mut dialler: ClientConfig, mut listener: ServerConfig) -> Self {
        dialler.resumption = Resumption::disabled();
        dialler.enable_sni = false;
        listener.session_storage = Arc::new(NoServerSessionStorage {});
        listener.send_tls13_tickets = 0;
        (dialler.alpn_protocols, listener.alpn_protocols) = (vec![ALPN.into()], vec![ALPN.into()]);
        Self {
            dialler: dialler.into(),
            listener: listener.into(),
        }
    }

    fn with_raw_key(
        provider: &Arc<CryptoProvider>,
        identity: &Identity,
    ) -> Result<Self, rustls::Error> {
        let verifier = AnyRawKey(provider.signature_verification_algorithms);
        let dialler = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        let resolver = AlwaysResolvesServerRawPublicKeys::new(identity.key.clone());
        let listener = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(resolver));
        Ok(Self::new(dialler, listener))
    }

    fn with_certificate(
        provider: &Arc<CryptoProvider>,
        chain: &[CertificateDer<'static>],
        key: &PrivateKeyDer<'static>,
        roots: &Arc<RootCertStore>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let dialler = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.to_vec(), key.clone_key())?;
        // A stranger is not told the authorities' names.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .clear_root_hint_subjects()
            .build()?;
        let listener = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.to_vec(), key.clone_key())?;
        Ok(Self::new(dialler, listener))
    }
}

/// It never changes. New credentials make a new one, which has the same identity.
#[derive(Clone)]
#[allow(missing_debug_implementations, reason = "only the fuzzers see it")]
pub struct Security {
    pub(super) identity: Arc<Identity>,
    with_raw_key: Configs,
    with_certificate: Option<Configs>,
    pub(super) secrets: Arc<[Secret]>,
}

impl Security {
    /// A new identity, with no credentials.
    ///
    /// # Errors
    ///
    /// The provider lacks Ed25519 or TLS 1.3.
    pub fn new(provider: &Arc<CryptoProvider>) -> Result<Self, Error> {
        let identity = Identity::generate(provider)?;
        let with_raw_key = Configs::with_raw_key(provider, &identity).map_err(|error| {
            let text = format!("the crypto provider cannot do TLS 1.3: {error}");
            Error::new(ErrorKind::Invalid, text)
        })?;
        Ok(Self {
            identity: identity.into(),
            with_raw_key,
            with_certificate: None,
            secrets: Arc::default(),
        })
    }

    /// The same identity with other credentials.
    ///
    /// # Errors
    ///
    /// The provider cannot use the key, or that is not the certificate's.
    pub fn with_evidence(&self, evidence: &Evidence) -> Result<Self, Error> {
        let (secrets, with_certificate) = match evidence {
            Evidence::Secrets(secrets) => (secrets[..].into(), None),
            Evidence::Certificate { chain, key, roots } => {
                let provider = self.with_raw_key.dialler.crypto_provider();
                let configs =
                    Configs::with_certificate(provider, chain, key, roots).map_err(|error| {
                        let text = format!("cannot use the certificate with its key: {error}");
                        Error::new(ErrorKind::Invalid, text)
                    })?;
                (Arc::default(), Some(configs))
            }
        };
        Ok(Self {
            secrets,
            with_certificate,
            ..self.clone()
        })
    }

    /// The hash of its key.
    pub fn incarnation(&self) -> Incarnation {
        incarnation_of(&self.identity.public)
    }

    /// What it has, and so demands.
    pub fn credentials(&self) -> CredentialKind {
        match (&self.with_certificate, &*self.secrets) {
            (Some(_), _) => CredentialKind::Certificate,
            (None, []) => CredentialKind::None,
            (None, _) => CredentialKind::Secret,
        }
    }

    pub(super) fn configs(&self) -> &Configs {
        self.with_certificate.as_ref().unwrap_or(&self.with_raw_key)
    }
}
