//! What a slow, foreign or faulty piece of code can do to an endpoint. The link for tests provokes it.

use std::fs::File;

use rivelet::{ErrorKind, Transport};

use crate::executor::Resolve;
use crate::fixture::{
    Link, PATIENCE, accept, assert_alive, begun, connect, eventually, listen, pattern,
};
use crate::tests;

tests![
    slow_setup_of_a_fabric_holds_up_no_other_connection,
    panic_on_the_background_thread_fails_every_call,
];

fn slow_setup_of_a_fabric_holds_up_no_other_connection(link: Link) {
    let folder = tempfile::tempdir().unwrap();
    let gate = folder.path().join("gate");
    File::create(&gate).unwrap();
    let server = (link.builder().transports([link.transport, Transport::Tcp]))
        .device(gate.to_str().unwrap())
        .connect_timeout(PATIENCE);
    let listener = listen(&server.build().unwrap());
    let (near, far) = connect(&Link::from(Transport::Tcp).endpoint(), &listener);

    let dialling = begun(
        link.endpoint()
            .connect(listener.address())
            .timeout(PATIENCE),
    );
    eventually(|| !gate.exists());
    assert_alive(&near, &far);
    File::create(&gate).unwrap();
    assert_alive(&dialling.resolve().unwrap(), &accept(&listener));
}

fn panic_on_the_background_thread_fails_every_call(link: Link) {
    let server = link.builder().device("panics").build().unwrap();
    let listener = listen(&server);
    let (near, far) = connect(&link.endpoint(), &listener);
    let (accepting, closed) = (begun(listener.accept()), begun(far.closed()));
    near.send(pattern(1, 50_000)).resolve().unwrap();

    let errors = [
        closed.resolve().unwrap_err(),
        accepting.resolve().unwrap_err(),
        far.ping().resolve().unwrap_err(),
        server.listen("127.0.0.1:0").unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(
            error.to_string().ends_with("the link was told to panic"),
            "{error}"
        );
    }
}
