//! The TLS handshake, and the proofs that follow it.
//!
//! A proof is the sender's public key, its signature, and where there is a secret an HMAC. Both are over
//! the session's channel binding (RFC 9266), so a relay, which has two sessions, can pass neither on. The
//! dialler proves first, so that a listener gives a stranger nothing to test guesses against.

use std::net::{IpAddr, Ipv4Addr};

use rivelet_blob::Incarnation;
use rivelet_proto::handshake::{CredentialKind, Role};
use rivelet_proto::{Error, ErrorKind};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{CertificateError, ClientConnection, ServerConnection};

use super::identity::{PublicKey, Signature, incarnation_of};
use super::records::{Fault, Tls};
use super::secret::Secret;
use super::security::{Evidence, Security};
use crate::link::channel::Found;

const CHANNEL_BINDING: &[u8] = b"EXPORTER-Channel-Binding";
/// RFC 5705 leaves labels that begin like this to private use.
const ROUTE_SECRET: &[u8] = b"EXPERIMENTAL rivelet route";

/// Who is at the other end of a TLS session.
#[allow(missing_debug_implementations, reason = "only the fuzzers see it")]
pub struct Peer {
    /// The hash of the key that it has proved.
    pub incarnation: Incarnation,
    /// Its own comes first. There are none unless the credentials are certificates.
    pub certificates: Vec<CertificateDer<'static>>,
    /// This side's identity, with a secret that only the two ends of this session have.
    route_security: Security,
}

impl Peer {
    /// An exchange on a further route, which only this peer can finish.
    pub fn exchange_on_route(&self, role: Role) -> KeyExchange {
        KeyExchange {
            expected: Some(self.incarnation),
            ..KeyExchange::new(role, self.route_security.clone(), String::new())
        }
    }
}

/// One side of it. Making one is cheap, and [`Self::advance`] is slow.
#[allow(missing_debug_implementations, reason = "only the fuzzers see it")]
pub struct KeyExchange {
    role: Role,
    security: Security,
    /// What a listener's certificate must be for.
    server_name: String,
    expected: Option<Incarnation>,
    tls: Option<Box<Tls>>,
    has_proved: bool,
}

fn unauthenticated(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unauthenticated, text.into())
}

fn export(tls: &Tls, label: &[u8]) -> Result<[u8; 32], Error> {
    let exported = tls.connection.export_keying_material([0; 32], label, None);
    Ok(exported.map_err(Fault::Tls)?)
}

impl KeyExchange {
    /// Only a dialler that has a certificate uses `server_name`.
    pub fn new(role: Role, security: Security, server_name: String) -> Self {
        Self {
            role,
            security,
            server_name,
            expected: None,
            tls: None,
            has_proved: false,
        }
    }

    /// The session, which has records to send after each [`Self::advance`].
    pub fn tls(&mut self) -> Option<&mut Tls> {
        self.tls.as_deref_mut()
    }

    /// The session of an exchange that has given its peer.
    pub fn into_tls(self) -> Option<Box<Tls>> {
        self.tls
    }

    /// Takes the peer's next records, and gives the peer once it has proved itself. A dialler's first
    /// call has none.
    ///
    /// # Errors
    ///
    /// The peer lacks the credentials, or the records are not its own.
    pub fn advance(&mut self, records: &[u8]) -> Result<Option<Peer>, Error> {
        let mut tls = match self.tls.take() {
            Some(tls) => tls,
            None => Box::new(Tls::new(self.begin()?)),
        };
        let mut found = Found::default();
        (tls.receive(records, &mut found)).map_err(|fault| self.explain(fault))?;
        if self.role == Role::Dialler && !self.has_proved && !tls.connection.is_handshaking() {
            self.prove(&mut tls, self.security.secrets.first())?;
            self.has_proved = true;
        }
        let proof = found.frames.first();
        let peer = proof
            .map(|proof| self.verify(&mut tls, proof))
            .transpose()?;
        self.tls = Some(tls);
        Ok(peer)
    }

    fn begin(&self) -> Result<rustls::Connection, Error> {
        let configs = self.security.configs();
        if self.role == Role::Listener {
            return Ok(ServerConnection::new(configs.listener.clone())
                .map_err(Fault::Tls)?
                .into());
        }
        let name = match self.security.credentials() {
            CredentialKind::Certificate => {
                ServerName::try_from(self.server_name.clone()).map_err(|_| {
                    let text = format!(
                        "no certificate can be for {:?}; set a server_name",
                        self.server_name
                    );
                    Error::new(ErrorKind::Invalid, text)
                })?
            }
            _ => IpAddr::from(Ipv4Addr::UNSPECIFIED).into(),
        };
        Ok(ClientConnection::new(configs.dialler.clone(), name)
            .map_err(Fault::Tls)?
            .into())
    }

    fn prove(&self, tls: &mut Tls, secret: Option<&Secret>) -> Result<(), Error> {
        let (identity, binding) = (&self.security.identity, export(tls, CHANNEL_BINDING)?);
        let signature = identity.sign(self.role, &binding)?;
        let mac =
            secret.map(|secret| secret.prove(self.role, &[binding, identity.public].concat()));
        tls.encrypt(
            [
                &identity.public,
                &signature,
                mac.as_ref().map_or(&[], |mac| mac),
            ],
            &[],
        )
    }

    /// A listener answers a good proof with its own, under the same secret.
    fn verify(&self, tls: &mut Tls, proof: &[u8]) -> Result<Peer, Error> {
        let (prover, binding) = (self.role.other(), export(tls, CHANNEL_BINDING)?);
        let unreadable = || Error::violation("it sent a proof that cannot be read");
        let (key, rest): (&PublicKey, _) = proof.split_first_chunk().ok_or_else(unreadable)?;
        let (signature, mac): (&Signature, _) = rest.split_first_chunk().ok_or_else(unreadable)?;

        let (secrets, transcript) = (&self.security.secrets, [binding, *key].concat());
        let secret = (secrets.iter()).find(|secret| secret.verifies(prover, &transcript, mac));
        if secret.is_none() && !secrets.is_empty() {
            return Err(unauthenticated(match prover {
                Role::Dialler => {
                    "the dialler's secret is not the listener's; give both the same one"
                }
                Role::Listener => "the listener could not prove that it has the dialler's secret",
            }));
        }
        let incarnation = incarnation_of(key);
        if !self
            .security
            .identity
            .verifies(key, prover, &binding, signature)
            || self
                .expected
                .is_some_and(|expected| expected != incarnation)
        {
            let prover = prover.name();
            return Err(unauthenticated(format!(
                "the {prover} could not prove its identity"
            )));
        }
        if self.role == Role::Listener {
            self.prove(tls, secret)?;
        }

        let route_secret = Secret::new(&export(tls, ROUTE_SECRET)?)?;
        let certificates = (tls.connection.peer_certificates())
            .filter(|_| self.security.credentials() == CredentialKind::Certificate);
        Ok(Peer {
            incarnation,
            certificates: certificates.unwrap_or_default().to_vec(),
            route_security: (self.security)
                .with_evidence(&Evidence::Secrets(vec![route_secret]))?,
        })
    }

    fn explain(&self, fault: Fault) -> Error {
        use CertificateError::{
            BadSignature, Expired, ExpiredContext, NotValidForName, NotValidForNameContext,
            NotValidYet, NotValidYetContext, UnknownIssuer,
        };

        let (this, other) = (self.role.name(), self.role.other().name());
        let problem = match fault {
            Fault::Tls(rustls::Error::NoCertificatesPresented) => "is missing".to_owned(),
            Fault::Tls(rustls::Error::InvalidCertificate(problem)) => match problem {
                Expired | ExpiredContext { .. } => "has expired".to_owned(),
                NotValidYet | NotValidYetContext { .. } => {
                    format!("is not valid yet, by the {this}'s clock")
                }
                UnknownIssuer | BadSignature => {
                    format!("is not from an authority that the {this} trusts")
                }
                NotValidForName | NotValidForNameContext { .. } => format!(
                    "is not for the name {:?}; dial a name that it has, or set a server_name",
                    self.server_name
                ),
                problem => format!("cannot be used: {}", problem.to_string().escape_debug()),
            },
            fault => return fault.into(),
        };
        unauthenticated(format!("the {other}'s certificate {problem}"))
    }
}
