//! Each way to make and to close an endpoint.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use rivelet_ucx::{Context, Endpoint, EndpointOptions, Error, ErrorHandling, Outgoing, Status};

use crate::exchanges;
use crate::support::{
    EXACT, Finish, ID, LONG, Pair, greet, mixed, pattern, shared_memory, tcp, until, worker,
};

pub(crate) const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// A pair that met at a listener, which has since closed.
pub(crate) fn dialled(context: fn() -> Context) -> Pair {
    let (near, context) = (worker().build(&context()).unwrap(), context());
    let far = worker().build(&context).unwrap();
    let listener = far.listen(ANY_PORT).unwrap();
    let to_far = near
        .dial(listener.local_addr(), EndpointOptions::new())
        .unwrap();
    let to_near = listener
        .next_request()
        .done()
        .accept(EndpointOptions::new())
        .unwrap();
    to_far.flush().done();
    greet(&to_far, &to_near);
    Pair {
        context,
        near,
        far,
        to_far,
        to_near,
    }
}

fn uses(endpoint: &Endpoint, transport: &str) -> bool {
    endpoint
        .lanes()
        .unwrap()
        .iter()
        .any(|lane| lane.transport() == transport)
}

#[test]
fn worker_address_leads_over_the_contexts_transport() {
    for (pair, is_tcp) in Pair::each().zip([false, true]) {
        assert_eq!(
            (uses(&pair.to_far, "tcp"), uses(&pair.to_far, "posix")),
            (is_tcp, !is_tcp)
        );
    }
}

#[test]
fn socket_address_carries_every_kind_of_message() {
    for pair in [tcp, mixed].map(dialled) {
        exchanges::tagged(&pair);
        exchanges::streams(&pair);
        exchanges::active_messages(&pair);
    }
}

#[test]
fn message_with_an_unknown_id_from_a_socket_is_dropped() {
    let pair = dialled(tcp);
    for id in [0, ID - 1, ID + 1, u16::MAX, ID] {
        pair.to_far.send_message(Outgoing::new(id, "", "x")).done();
    }
    assert_eq!(pair.far.recv_message().done().id(), ID);
}

#[test]
fn connection_request_tells_who_called() {
    let context = tcp();
    let [near, far] = [77, 0].map(|id| worker().client_id(id).build(&context).unwrap());
    let listener = far.listen(ANY_PORT).unwrap();
    for (options, id) in [
        (EndpointOptions::new().send_client_id(), Some(77)),
        (EndpointOptions::new(), None),
    ] {
        let to_far = near.dial(listener.local_addr(), options).unwrap();
        let request = listener.next_request().done();
        assert_eq!(
            (request.client_id(), request.peer_addr().unwrap().ip()),
            (id, ANY_PORT.ip())
        );
        let to_near = request.accept(EndpointOptions::new().data(id)).unwrap();
        greet(&to_far, &to_near);
        assert_eq!(*to_near.data(), id);
    }
}

#[test]
fn rejected_caller_is_told_and_the_listener_goes_on() {
    let pair = Pair::new(tcp);
    let listener = pair.far.listen(ANY_PORT).unwrap();
    let dial = || {
        pair.near
            .dial(listener.local_addr(), EndpointOptions::new())
            .unwrap()
    };
    let refused = dial();
    let send = refused.send_tagged(1, pattern(LONG));
    listener.next_request().done().reject();
    for error in [
        send.error(),
        refused.failure().error(),
        refused.flush().error(),
    ] {
        assert_eq!(error.status(), Some(Status::REJECTED), "{error}");
    }
    let welcome = dial();
    greet(
        &welcome,
        &listener
            .next_request()
            .done()
            .accept(EndpointOptions::new())
            .unwrap(),
    );
}

#[test]
fn closed_listener_rejects_its_requests_and_frees_its_port() {
    let pair = Pair::new(tcp);
    let listener = pair.far.listen(ANY_PORT).unwrap();
    let address = listener.local_addr();
    assert_eq!(
        pair.near.listen(address).unwrap_err().to_string(),
        format!("cannot listen: {address} is in use")
    );
    let caller = pair.near.dial(address, EndpointOptions::new()).unwrap();
    let (request, next) = (listener.next_request().done(), listener.next_request());
    drop(listener);
    assert_eq!(
        request.accept(EndpointOptions::new()).unwrap_err(),
        Error::Stale("listener")
    );
    assert_eq!(next.error().status(), Some(Status::CANCELED));
    assert_eq!(caller.failure().error().status(), Some(Status::REJECTED));
    // A child that another test is spawning has a copy of UCX's socket for a moment.
    until(|| {
        pair.far
            .listen(address)
            .is_ok_and(|it| it.local_addr() == address)
    });
}

#[test]
fn request_that_is_still_on_its_way_when_the_listener_closes_is_rejected() {
    let pair = Pair::new(tcp);
    let (listener, relay) = (
        pair.far.listen(ANY_PORT).unwrap(),
        TcpListener::bind(ANY_PORT).unwrap(),
    );
    let caller = pair
        .near
        .dial(relay.local_addr().unwrap(), EndpointOptions::new())
        .unwrap();
    let mut from_caller = relay.accept().unwrap().0;
    let mut to_listener = TcpStream::connect(listener.local_addr()).unwrap();
    // Connections are accepted in order, so once a later one has been seen, the relay's has too.
    let _later = pair
        .near
        .dial(listener.local_addr(), EndpointOptions::new())
        .unwrap();
    listener.next_request().done();
    drop(listener);

    let mut bytes = [0; 4096];
    let len = from_caller.read(&mut bytes).unwrap();
    to_listener.write_all(&bytes[..len]).unwrap();
    let len = to_listener.read(&mut bytes).unwrap();
    from_caller.write_all(&bytes[..len]).unwrap();
    assert_eq!(caller.failure().error().status(), Some(Status::REJECTED));
}

#[test]
fn endpoint_to_its_own_worker_loops_back_unless_told_not_to() {
    for context in [shared_memory(), tcp()] {
        let worker = worker().build(&context).unwrap();
        let address = worker.address().unwrap();
        let [one, other] = [(); 2].map(|()| {
            worker
                .connect(&address, EndpointOptions::new().no_loopback())
                .unwrap()
        });
        greet(&one, &other);
        let mirror = worker.connect(&address, EndpointOptions::new()).unwrap();
        greet(&mirror, &mirror);
    }
}

#[test]
fn endpoint_without_error_handling_works_and_closes() {
    let options = EndpointOptions::new().error_handling(ErrorHandling::None);
    for context in [shared_memory, tcp] {
        let pair = Pair::with(context, &worker(), &options);
        exchanges::tagged(&pair);
        pair.to_far.close().done();
    }
}

#[test]
fn bytes_that_were_sent_before_this_side_connected_arrive() {
    for pair in Pair::each() {
        let to_far = pair
            .near
            .connect(&pair.far.address().unwrap(), EndpointOptions::new())
            .unwrap();
        to_far.send_stream("early").done();
        to_far.send_tagged(1, "").done();
        pair.far.probe_tagged(1, EXACT).done();
        let to_near = pair
            .far
            .connect(&pair.near.address().unwrap(), EndpointOptions::new())
            .unwrap();
        assert_eq!(
            to_near.recv_stream(vec![0; 9]).done().into_bytes(),
            b"early"
        );
    }
}

#[test]
fn close_by_flush_delivers_everything() {
    for pair in Pair::each().chain([dialled(tcp)]) {
        drop(pair.to_far.send_stream(pattern(LONG)));
        drop(pair.to_far.send_tagged(1, pattern(LONG)));
        let close = pair.to_far.close().pending();
        assert!(
            pair.far
                .recv_tagged(1, EXACT, vec![0; LONG])
                .done()
                .into_bytes()
                == pattern(LONG)
        );
        close.done();
        assert!(
            pair.to_near
                .recv_stream_all(vec![0; LONG])
                .done()
                .into_bytes()
                == pattern(LONG)
        );
    }
}

#[test]
fn bytes_sent_just_before_a_close_can_be_read_after_it() {
    let pair = dialled(tcp);
    drop(pair.to_far.send_stream("last"));
    pair.to_far.close().done();
    let reset = pair.to_near.failure().error();
    assert_eq!(reset.status(), Some(Status::CONNECTION_RESET));
    assert_eq!(pair.to_near.recv_stream_all(vec![0; 5]).error(), reset);
    assert_eq!(
        pair.to_near.recv_stream(vec![0; 5]).done().into_bytes(),
        b"last"
    );
    assert_eq!(pair.to_near.recv_stream(vec![0; 5]).error(), reset);
}

#[test]
fn close_by_force_cancels_what_is_unfinished() {
    for pair in Pair::each() {
        let send = pair.to_far.send_tagged(1, pattern(LONG));
        let (receive, failure) = (pair.to_far.recv_stream(vec![0]), pair.to_far.failure());
        drop(pair.to_far);
        for error in [send.error(), receive.error(), failure.error()] {
            assert_eq!(error.status(), Some(Status::CANCELED));
        }
    }
}
