//! Two workers on the real device that `RIVELET_TEST_DEVICE` names.

#[path = "ucp/exchanges.rs"]
mod exchanges;
#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "ucp/support.rs"]
mod support;

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rivelet_ucx::{Context, ContextBuilder, EndpointOptions};

use crate::support::{Finish, Pair, greet, with_everything, worker};

fn port() -> String {
    let device = std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`");
    format!("{device}:1")
}

fn on_device() -> ContextBuilder {
    Context::builder()
        .transports("rc_verbs,ud_verbs")
        .devices(&port())
}

#[test]
fn tags_streams_and_active_messages_pass_over_the_device() {
    let port = port();
    // The lab has one processor, which a waiter must leave to its peer.
    let pair = Pair::with(
        || with_everything(on_device()),
        &worker().spin(Duration::ZERO),
        &EndpointOptions::new(),
    );
    let lanes = pair.to_far.lanes().unwrap();
    assert!(lanes.iter().all(|lane| lane.device() == port), "{lanes:?}");
    assert!(
        lanes.iter().any(|lane| lane.transport() == "rc_verbs"),
        "{lanes:?}"
    );
    exchanges::tagged(&pair);
    exchanges::streams(&pair);
    exchanges::active_messages(&pair);
    pair.to_far.close().wait().unwrap();
}

#[test]
fn only_in_lab_rdma_listener_leaves_a_tcp_socket_on_its_port_alone() {
    // SAFETY: it only chooses among UCX's ways to listen.
    let context = with_everything(unsafe { on_device().set("SOCKADDR_TLS_PRIORITY", "rdmacm") });
    let [near, far] = [(); 2].map(|()| worker().spin(Duration::ZERO).build(&context).unwrap());
    // The RDMA connection manager has port numbers of its own.
    let bystander = TcpListener::bind("192.0.2.1:0").unwrap();
    let address = bystander.local_addr().unwrap();
    let listener = far.listen(address).unwrap();
    let to_far = near.dial(address, EndpointOptions::new()).unwrap();
    let request = listener.next_request().done();
    greet(&to_far, &request.accept(EndpointOptions::new()).unwrap());

    drop(listener);
    let caller = TcpStream::connect(address).unwrap();
    assert_eq!(bystander.accept().unwrap().1, caller.local_addr().unwrap());
    assert_eq!(far.listen(address).unwrap().local_addr(), address);
}
