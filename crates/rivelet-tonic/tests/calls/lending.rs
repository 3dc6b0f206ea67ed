//! A connection, and leases on it, as a handler and a client see them.

use std::future::pending;
use std::time::Duration;

use rivelet::{Connection, Reason};
use rivelet_tonic::Connector;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, Server, ServerTlsConfig};

use crate::fixture::{Served, assert_greets, client, spawn_with};
use crate::runner::{Link, PATIENCE, pattern};
use crate::service::{GreeterClient, guest};

fn serve(link: Link, server: Server) -> Served {
    let incoming = rivelet_tonic::listen(&link.endpoint(), "127.0.0.1:0").unwrap();
    spawn_with(server, incoming.with_connections(), pending())
}

fn last_connection(served: &Served) -> Connection {
    (served.last_request().extensions_mut().remove()).unwrap()
}

pub(crate) async fn handler_sees_its_own_connection_beside_addresses_and_certificates(link: Link) {
    let made = rcgen::generate_simple_self_signed(["both.invalid".to_owned()]).unwrap();
    let identity = Identity::from_pem(made.cert.pem(), made.signing_key.serialize_pem());
    let root = Certificate::from_pem(made.cert.pem());
    let tls = (ServerTlsConfig::new().identity(identity.clone())).client_ca_root(root.clone());
    let served = serve(link, Server::builder().tls_config(tls).unwrap());

    let tls = ClientTlsConfig::new()
        .identity(identity)
        .ca_certificate(root);
    let channel = Channel::from_shared(format!("https://{}", served.at)).unwrap();
    let channel = channel.tls_config(tls.domain_name("both.invalid")).unwrap();
    // On RUDP the two have the same addresses.
    let endpoint = link.endpoint();
    let mut clients = [(); 2].map(|()| {
        GreeterClient::new(channel.connect_with_connector_lazy(Connector::new(&endpoint)))
    });
    let mut seen = Vec::new();
    for index in [0, 1, 0] {
        assert_greets(&mut clients[index], "Ada").await;
        let (request, connection) = (served.last_request(), last_connection(&served));
        assert_eq!(
            (connection.peer_id(), connection.path().transport()),
            (endpoint.id(), link.0)
        );
        assert_eq!(
            (request.local_addr(), request.remote_addr()),
            (Some(served.at), Some(connection.peer_addr()))
        );
        assert_eq!(request.peer_certs().unwrap()[0], *made.cert.der());
        seen.push(connection);
    }
    assert!(seen[0] == seen[2] && seen[0] != seen[1]);
}

pub(crate) async fn client_pulls_what_it_is_lent_also_after_reconnecting(link: Link) {
    let (served, connector) = (
        serve(link, Server::builder()),
        Connector::new(&link.endpoint()),
    );
    let mut client = client(connector.clone(), served.at);
    assert!(connector.connection().is_none());
    assert_greets(&mut client, "Ada").await;
    let lease = last_connection(&served).lend(pattern(100_000)).unwrap();
    let (token, first) = (lease.detach(PATIENCE), connector.connection().unwrap());
    assert!(connector.endpoint().pull(&token).await.unwrap() == pattern(100_000));

    last_connection(&served).abort(Reason::default());
    first.closed().await.unwrap_err();
    while client.greet(guest("Ada")).await.is_err() {}
    assert!(
        connector
            .connection()
            .is_some_and(|it| it != first && it.peer_id() == token.owner())
    );
    assert!(connector.endpoint().pull(&token).await.unwrap() == pattern(100_000));

    drop(client);
    while connector.connection().is_some() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
