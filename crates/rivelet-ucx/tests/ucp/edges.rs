//! Calls that safe code can make at the edge of what UCX expects.

use rivelet_ucx::{Body, Context, EndpointOptions, ErrorHandling, Outgoing, Protocol};
use rivelet_ucx::{Buffer, Region};

use crate::endpoints::{ANY_PORT, dialled};
use crate::support::{
    EXACT, Finish, ID, LONG, Pair, greet, mixed, pattern, tcp, with_everything, worker,
};

#[test]
fn longest_header_arrives_with_every_protocol() {
    for pair in Pair::each().chain([dialled(tcp)]) {
        let header = pattern(pair.near.max_header());
        for protocol in [Protocol::Auto, Protocol::Eager, Protocol::Rendezvous] {
            for (len, wants_reply) in [0, 1, 20_000, LONG]
                .into_iter()
                .flat_map(|len| [(len, false), (len, true)])
            {
                let message = Outgoing::new(ID, &header[..], pattern(len));
                let send = pair
                    .to_far
                    .send_message(message.protocol(protocol).wants_reply(wants_reply));
                let message = pair.far.recv_message().done();
                assert!(message.header() == header);
                let data = match message.into_body() {
                    Body::Eager(data) => data.to_vec(),
                    Body::Rendezvous(claim) => claim.recv(vec![0; len]).done().into_bytes(),
                };
                assert!(data == pattern(len));
                send.done();
            }
        }
    }
}

#[test]
fn any_number_of_parts_is_joined_and_scattered() {
    for pair in Pair::each() {
        for len in [0, 20_000, LONG] {
            let whole = pattern(len);
            let parts = || Vec::from_iter(whole.chunks(13).map(Buffer::from));
            let sends = [
                pair.to_far.send_tagged_vectored(1, parts()),
                pair.to_far.send_stream_vectored(parts()),
            ];
            let pieces = || Region::zeroed(len).split(17);
            for receive in [
                pair.far.recv_tagged(1, EXACT, pieces()),
                pair.to_near.recv_stream_all(pieces()),
            ] {
                let pieces = receive.done().into_buffer();
                let bytes = pieces.iter().flat_map(|piece| piece.bytes().unwrap());
                assert!(bytes.eq(&whole));
            }
            sends.into_iter().for_each(Finish::done);
        }
    }
}

#[test]
fn endpoints_can_be_used_while_they_still_connect() {
    for context in [tcp(), mixed()] {
        let [near, far] = [(); 2].map(|()| worker().build(&context).unwrap());
        let key = context.allocate(LONG).unwrap().key().unwrap();
        let listener = far.listen(ANY_PORT).unwrap();
        let to_far = near
            .dial(listener.local_addr(), EndpointOptions::new())
            .unwrap();
        let from_near = to_far.unpack(&key).unwrap();
        let put = from_near.put(0, pattern(LONG));
        let send = to_far.send_tagged(1, pattern(LONG));
        let flush = to_far.flush().pending();

        let request = listener.next_request().done();
        let to_near = request.accept(EndpointOptions::new()).unwrap();
        let from_far = to_near.unpack(&key).unwrap();
        assert!(far.recv_tagged(1, EXACT, vec![0; LONG]).done().into_bytes() == pattern(LONG));
        [put, send, flush].into_iter().for_each(Finish::done);
        greet(&to_far, &to_near);
        for remote in [from_near, from_far] {
            assert!(remote.get(0, vec![0; LONG]).done() == pattern(LONG));
        }
    }
}

#[test]
fn peer_that_lacks_a_feature_is_unharmed_by_it() {
    let builders = [
        Context::builder().transports("posix,cma"),
        Context::builder().tcp("lo"),
    ];
    for builder in builders {
        let near = worker().build(&with_everything(builder.clone())).unwrap();
        let far = worker().build(&builder.build().unwrap()).unwrap();
        let to_far = near
            .connect(&far.address().unwrap(), EndpointOptions::new())
            .unwrap();
        for len in [1, LONG] {
            drop(to_far.send_tagged(1, pattern(len)));
        }
        to_far.send_stream("x").done();
        to_far.send_message(Outgoing::new(ID, "head", "")).done();
        assert_eq!(far.recv_message().done().header(), b"head");
    }
}

#[test]
fn accepting_with_other_error_handling_fails_both_sides() {
    let pair = Pair::new(tcp);
    let listener = pair.far.listen(ANY_PORT).unwrap();
    let caller = pair
        .near
        .dial(listener.local_addr(), EndpointOptions::new())
        .unwrap();
    let options = EndpointOptions::new().error_handling(ErrorHandling::None);
    let error = listener.next_request().done().accept(options).unwrap_err();
    assert!(error.to_string().contains("error handling"), "{error}");
    assert!(caller.failure().error().status().is_some());
    greet(&pair.to_far, &pair.to_near);
}
