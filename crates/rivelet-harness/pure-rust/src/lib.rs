//! `cargo xtask ci` builds this with a C compiler that always fails.
#![cfg(test)]

use rivelet::{Endpoint, Transport};

#[test]
fn lack_of_a_provider_names_both_ways_out() {
    let error = Endpoint::new().unwrap_err().to_string();
    assert!(
        error.contains("`ring` feature") && error.contains("crypto_provider"),
        "{error}"
    );
}

#[test]
fn connection_is_encrypted_with_no_c() {
    let builder = Endpoint::builder()
        .crypto_provider(rustls_graviola::default_provider())
        .secret("correct horse battery staple")
        .transports([Transport::Tcp]);
    let [client, server] = [(); 2].map(|()| builder.clone().build().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let near = client.connect(listener.address()).wait().unwrap();
    let far = listener.accept().wait().unwrap().unwrap();
    near.send(vec![7; 100_000]).wait().unwrap();
    assert!(far.recv().wait().unwrap().unwrap().payload() == [7; 100_000]);
    assert!(near.path().is_encrypted() && far.peer_id() == client.id());
}
