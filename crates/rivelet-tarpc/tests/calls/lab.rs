//! A call over verbs, on the real device that `RIVELET_TEST_DEVICE` names.

mod service;

use std::time::Duration;

use rivelet::{Endpoint, Transport};

#[tokio::test]
async fn tarpc_call_goes_over_verbs() {
    let device =
        std::env::var("RIVELET_TEST_DEVICE").expect("RIVELET_TEST_DEVICE names the device");
    let builder = Endpoint::builder()
        .transports([Transport::Verbs])
        .device(&device);
    let listener = builder
        .clone()
        .build()
        .unwrap()
        .listen("127.0.0.1:0")
        .unwrap();
    service::spawn_server(listener.clone());
    let connection = builder
        .build()
        .unwrap()
        .connect(listener.address())
        .await
        .unwrap();
    assert_eq!(connection.path().transport(), Transport::Verbs);

    let (mut context, bytes) = (tarpc::context::current(), b"verbs".repeat(20_000));
    context.deadline += Duration::from_secs(120);
    let client = service::client(connection);
    assert!(client.echo(context, bytes.clone().into()).await.unwrap() == bytes);
}
