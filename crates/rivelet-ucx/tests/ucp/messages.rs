use rivelet_ucx::{Body, EndpointOptions, Error, Outgoing, Protocol};

use crate::support::{EXACT, Finish, ID, LONG, Pair, pattern, shared_memory, tcp, worker};

#[test]
fn messages_are_eager_or_rendezvous_by_size() {
    Pair::each().for_each(|pair| crate::exchanges::active_messages(&pair));
}

#[test]
fn protocol_can_be_chosen_and_a_dropped_claim_frees_the_sender() {
    for pair in Pair::each() {
        for (len, protocol) in [(LONG, Protocol::Eager), (10, Protocol::Rendezvous)] {
            let send = pair
                .to_far
                .send_message(Outgoing::new(ID, "head", pattern(len)).protocol(protocol));
            let message = pair.far.recv_message().done();
            assert_eq!(message.header(), b"head");
            assert_eq!(
                matches!(message.into_body(), Body::Eager(_)),
                protocol == Protocol::Eager
            );
            send.done();
        }
    }
}

#[test]
fn message_that_wants_a_reply_names_its_endpoints_data() {
    for pair in Pair::each() {
        let options = EndpointOptions::new();
        let to_far = pair
            .near
            .connect(&pair.far.address().unwrap(), options.clone())
            .unwrap();
        let to_near = pair
            .far
            .connect(&pair.near.address().unwrap(), options.data("near"))
            .unwrap();
        assert_eq!(*to_near.data(), "near");
        for (len, wants_reply) in [(1, true), (1, false), (20_000, true), (LONG, true)] {
            let _send =
                to_far.send_message(Outgoing::new(ID, "", pattern(len)).wants_reply(wants_reply));
            let message = pair.far.recv_message().done();
            assert_eq!(message.sender(), wants_reply.then_some(&"near"));
            assert_eq!(message.sender::<u8>(), None);
        }
    }
}

#[test]
fn id_that_the_peer_does_not_take_is_refused() {
    let pair = Pair::new(shared_memory);
    assert_eq!(
        pair.to_far.send_message(Outgoing::new(3, "", "")).error(),
        Error::MessageId(3)
    );
    let header = vec![0; pair.near.max_header() + 1];
    let error = pair
        .to_far
        .send_message(Outgoing::new(ID, header, ""))
        .error();
    assert!(matches!(error, Error::HeaderTooLong { .. }), "{error}");
}

#[test]
fn full_mailbox_slows_the_sender_and_loses_nothing() {
    for context in [shared_memory, tcp] {
        let pair = Pair::with(
            context,
            &worker().queue_limit(10_000),
            &EndpointOptions::new(),
        );
        let sends = Vec::from_iter((0..=255).map(|n| {
            pair.to_far
                .send_message(Outgoing::new(ID, [n], pattern(4000)))
        }));
        let _marker = pair.to_far.send_tagged(1, "");
        let mut behind = pair.far.probe_tagged(1, EXACT);
        assert!(
            behind
                .wait_timeout(std::time::Duration::from_millis(50))
                .is_none()
        );
        let mut numbers = Vec::from_iter(
            sends
                .iter()
                .map(|_| pair.far.recv_message().done().header()[0]),
        );
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..=255));
        behind.done();
    }
}
