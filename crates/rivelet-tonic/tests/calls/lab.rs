//! A call over verbs, on the real device that `RIVELET_TEST_DEVICE` names.

#[path = "../../examples/greeter/service.rs"]
mod service;

use rivelet::{Endpoint, Transport};
use rivelet_tonic::Connector;
use tonic::transport::{Channel, Server};

use crate::service::{GreeterClient, GreeterServer, Host, guest};

#[tokio::test]
async fn tonic_call_goes_over_verbs() -> anyhow::Result<()> {
    let device =
        std::env::var("RIVELET_TEST_DEVICE").expect("RIVELET_TEST_DEVICE names the device");
    let verbs_alone = Endpoint::builder()
        .transports([Transport::Verbs])
        .device(&device);
    let incoming = rivelet_tonic::listen(&verbs_alone.clone().build()?, "127.0.0.1:0")?;
    let server = Channel::from_shared(format!("http://{}", incoming.listener().local_addr()))?;
    tokio::spawn(Server::builder().serve_with_incoming(GreeterServer::new(Host), incoming));

    let channel = server
        .connect_with_connector(Connector::new(&verbs_alone.build()?))
        .await?;
    let name = "verbs".repeat(20_000);
    let greeting = GreeterClient::new(channel).greet(guest(&name)).await?;
    assert!(greeting.get_ref().text == format!("Welcome, {name}"));
    Ok(())
}
