//! The key that an endpoint makes at its start, and by whose hash its peers know it.

use std::sync::Arc;

use rivelet_blob::Incarnation;
use rivelet_proto::handshake::Role;
use rivelet_proto::{Error, ErrorKind};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, SignatureScheme};
use sha2::{Digest, Sha256};

const SCHEME: SignatureScheme = SignatureScheme::ED25519;
/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410, section 7).
const PKCS8_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(super) type PublicKey = [u8; 32];
pub(super) type Signature = [u8; 64];

pub(super) struct Identity {
    /// With its raw public key (RFC 7250) in place of a certificate.
    pub(super) key: Arc<CertifiedKey>,
    pub(super) public: PublicKey,
    algorithms: WebPkiSupportedAlgorithms,
}

pub(super) fn incarnation_of(key: &PublicKey) -> Incarnation {
    let hash: [u8; 32] = Sha256::digest(key).into();
    Incarnation::from_u128(u128::from_le_bytes(hash.as_chunks().0[0]))
}

/// Nothing that TLS itself signs begins like this.
fn statement(role: Role, binding: &[u8]) -> Vec<u8> {
    [
        b"rivelet identity of the ",
        role.name().as_bytes(),
        b"\n",
        binding,
    ]
    .concat()
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    let text = format!("the crypto provider cannot sign with Ed25519: {cause}");
    Error::new(ErrorKind::Invalid, text)
}

impl Identity {
    pub(super) fn generate(provider: &CryptoProvider) -> Result<Self, Error> {
        let mut seed = [0; 32];
        (provider.secure_random.fill(&mut seed))
            .map_err(|_| unusable("it gave no random bytes"))?;
        let der = PrivatePkcs8KeyDer::from([PKCS8_HEAD, &seed].concat());
        let key = (provider.key_provider.load_private_key(der.into())).map_err(unusable)?;
        let info = key
            .public_key()
            .map(|info| info.to_vec())
            .unwrap_or_default();
        Ok(Self {
            public: *info
                .last_chunk()
                .ok_or_else(|| unusable("it shows no public key"))?,
            key: Arc::new(CertifiedKey::new(vec![info.into()], key)),
            algorithms: provider.signature_verification_algorithms,
        })
    }

    /// Says that this endpoint is the side in `role` of the TLS session with this channel binding.
    pub(super) fn sign(&self, role: Role, binding: &[u8]) -> Result<Vec<u8>, Error> {
        let signer =
            (self.key.key.choose_scheme(&[SCHEME])).ok_or_else(|| unusable("no signer"))?;
        signer.sign(&statement(role, binding)).map_err(unusable)
    }

    /// Whether the holder of `key` has said that.
    pub(super) fn verifies(
        &self,
        key: &PublicKey,
        role: Role,
        binding: &[u8],
        signature: &Signature,
    ) -> bool {
        let statement = statement(role, binding);
        let of_scheme = self.algorithms.mapping.iter().filter(|it| it.0 == SCHEME);
        (of_scheme.flat_map(|it| it.1))
            .any(|it| it.verify_signature(key, &statement, signature).is_ok())
    }
}

/// Lets TLS finish with a listener that holds any key. Who that is, the proofs then settle.
#[derive(Debug)]
pub(super) struct AnyRawKey(pub(super) WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyRawKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &key[..].into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SCHEME]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
