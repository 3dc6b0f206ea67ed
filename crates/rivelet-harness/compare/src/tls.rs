//! tokio-rustls on TCP, with the provider and the cipher that rivelet uses.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::{Args, Outcome, net};

/// What a client gives as its path.
pub(crate) const PATH: &str = "tokio-rustls";
/// What the server's certificate is for.
pub(crate) const NAME: &str = "localhost";
const MIB: usize = 1 << 20;

pub(crate) fn self_signed() -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>)> {
    let identity = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    Ok((identity.cert.der().clone(), key.into()))
}

/// A server's address is the socket's and its certificate, as JSON.
pub(crate) fn announce(args: &Args, at: std::net::SocketAddr, certificate: &[u8]) -> Result<()> {
    args.announce(serde_json::json!([at, certificate]))
}

pub(crate) fn parse(address: &str) -> Result<(std::net::SocketAddr, Arc<RootCertStore>)> {
    let (address, certificate): (_, Vec<u8>) = serde_json::from_str(address)?;
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into())?;
    Ok((address, roots.into()))
}

#[allow(deprecated, reason = "it is rivelet's default provider")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..ring::default_provider()
    })
}

pub(crate) async fn accept_one(args: &Args, at: &str) -> Result<server::TlsStream<TcpStream>> {
    let (listener, (certificate, key)) = (TcpListener::bind(at).await?, self_signed()?);
    announce(args, listener.local_addr()?, &certificate)?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let socket = net::accept_tcp(&listener).await?;
    Ok(TlsAcceptor::from(Arc::new(config)).accept(socket).await?)
}

pub(crate) async fn connect(address: &str) -> Result<client::TlsStream<TcpStream>> {
    let (address, roots) = parse(address)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = net::connect_tcp(&address.to_string()).await?;
    Ok(TlsConnector::from(Arc::new(config))
        .connect(NAME.try_into()?, socket)
        .await?)
}

/// Reads blocks of a MiB, and answers each whose first byte is not zero.
pub(crate) async fn serve_blocks(args: &Args, at: &str) -> Result<()> {
    let (mut client, mut block) = (accept_one(args, at).await?, vec![0; MIB]);
    loop {
        client.read_exact(&mut block).await?;
        if block[0] != 0 {
            client.write_u8(1).await?;
            client.flush().await?;
        }
    }
}

/// The first, short run warms up.
pub(crate) async fn bandwidth(args: &Args, address: &str) -> Result<Outcome> {
    let (mut server, mut block, mut rate) = (connect(address).await?, vec![0xa5; MIB], 0.0);
    for time in [args.time() / 10, args.time()] {
        let (start, mut count) = (Instant::now(), 0);
        block[0] = 0;
        while block[0] == 0 {
            block[0] = (start.elapsed() >= time).into();
            server.write_all(&block).await?;
            count += 1;
        }
        server.flush().await?;
        server.read_u8().await?;
        rate = f64::from(count) / start.elapsed().as_secs_f64();
    }
    Ok(Outcome::new(rate, PATH))
}
