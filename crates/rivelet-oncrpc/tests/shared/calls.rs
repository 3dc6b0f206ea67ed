//! Our requester with our responder.

use std::time::Duration;

use rivelet_oncrpc::{Call, ErrorKind, Message, Request, Status};

use super::bad_messages::rpc_call;
use super::{
    IN_CALL, MOMENT, PATIENCE, Place, answer, assert_alive, assert_echoed, echo, echo_reply, next,
    pattern, plain_echo,
};

pub(crate) fn handler_and_caller_see_the_same_bytes_in_every_form(place: &Place) {
    let (requester, responder) = place.pair(|set| set);
    // These are on both sides of the inline threshold, for calls and for replies.
    for len in (0..10).chain(3960..4050).chain([65_537, 1_000_001]) {
        let data = pattern(len, len);
        for request in [
            echo(&requester, &data),
            plain_echo(&requester, &data).max_reply(len + 35),
        ] {
            let (sent, response) = (request.bytes().to_vec(), requester.call(request));
            let call = next(&responder);
            assert!(**call.bytes() == sent, "{len}");
            answer(call);
            assert_echoed(response.wait(), &data);
        }
    }
}

pub(crate) fn repeated_call_is_answered_from_a_cache(place: &Place) {
    let (requester, responder) = place.pair(|set| set);
    let data = pattern(1, 50_001);
    let request = echo(&requester, &data);
    let cached = echo_reply(request.bytes());
    for requester in [requester.clone(), requester, place.connect(&responder)] {
        let response = requester.call(request.clone());
        assert_eq!(
            requester.call(request.clone()).wait().unwrap_err().kind(),
            ErrorKind::Invalid
        );
        next(&responder).reply(cached.clone()).unwrap();
        assert_echoed(response.wait(), &data);
    }
}

pub(crate) fn held_call_keeps_its_bytes(place: &Place) {
    let (requester, responder) = place.pair(|set| set.credits(3));
    let held = [100, 20_000].map(|len| {
        (
            requester.call(echo(&requester, &pattern(0, len))),
            next(&responder),
            len,
        )
    });
    for round in 1..40 {
        let data = pattern(round, [100, 20_000][round % 2]);
        let response = requester.call(echo(&requester, &data));
        answer(next(&responder));
        assert_echoed(response.wait(), &data);
    }
    for (response, call, len) in held {
        std::thread::spawn(|| answer(call)).join().unwrap();
        assert_echoed(response.wait(), &pattern(0, len));
    }
}

pub(crate) fn calls_beyond_the_grant_wait_their_turn(place: &Place) {
    let responder = place.listen(|set| set.credits(256));
    let requester = place
        .0
        .clone()
        .credits(512)
        .connect(responder.local_addr())
        .unwrap()
        .wait()
        .unwrap();
    assert_alive(&requester, &responder);
    let data = |number| pattern(number, if number % 16 == 0 { 5000 } else { number });
    let responses =
        Vec::from_iter((0..512).map(|number| requester.call(echo(&requester, &data(number)))));
    let first = Vec::from_iter((0..256).map(|_| next(&responder)));
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());
    first.into_iter().rev().for_each(answer);
    (0..256).for_each(|_| answer(next(&responder)));
    responses
        .into_iter()
        .enumerate()
        .for_each(|(number, response)| assert_echoed(response.wait(), &data(number)));
}

pub(crate) fn late_server_harms_no_later_call(place: &Place) {
    let (requester, responder) = place.pair(|set| set);
    let timed_out =
        requester.call(echo(&requester, &pattern(1, 30_000)).timeout(Duration::from_millis(1)));
    assert_eq!(timed_out.wait().unwrap_err().kind(), ErrorKind::TimedOut);
    drop(requester.call(echo(&requester, &pattern(2, 30_000))));
    let late = [next(&responder), next(&responder)];
    let response = requester.call(echo(&requester, &pattern(3, 30_000)));
    answer(next(&responder));
    let reply = response.wait();
    late.into_iter().for_each(answer);
    assert_alive(&requester, &responder);
    assert_echoed(reply, &pattern(3, 30_000));
}

pub(crate) fn dropped_call_frees_its_credit(place: &Place) {
    let responder = place.listen(|set| set.credits(2));
    let requester = place.connect(&responder);
    assert_alive(&requester, &responder);
    let mut unanswered = requester.call(echo(&requester, &pattern(1, 9000)));
    next(&responder).discard();
    assert!(unanswered.wait_timeout(MOMENT).is_none());
    // The requester counts one credit as spent, and the responder has both again.
    (0..5).for_each(|_| assert_alive(&requester, &responder));
}

pub(crate) fn server_that_drops_calls_does_not_wedge_its_client(place: &Place) {
    let (requester, responder) = place.pair(|set| set.credits(2));
    let dropped = [(); 2].map(|()| {
        let response = requester.call(echo(&requester, b"lost").timeout(MOMENT));
        next(&responder).discard();
        response
    });
    for response in dropped {
        assert_eq!(response.wait().unwrap_err().kind(), ErrorKind::TimedOut);
    }
    let later = requester.call(echo(&requester, b"later").timeout(Duration::MAX));
    let error = later.wait().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Disconnected
            && error.to_string().contains("hold all its credit"),
        "{error}"
    );
    assert_alive(&place.connect(&responder), &responder);
}

pub(crate) fn cancelled_call_with_the_only_credit_is_waited_for(place: &Place) {
    let (requester, responder) = place.pair(|set| set.credits(1));
    drop(requester.call(echo(&requester, b"cancelled")));
    let mut later = requester.call(echo(&requester, b"later"));
    assert!(later.wait_timeout(MOMENT).is_none());
    (0..2).for_each(|_| answer(next(&responder)));
    assert_echoed(later.wait(), b"later");
}

pub(crate) fn full_responder_closes_the_longest_idle_for_a_newcomer(place: &Place) {
    let (busy, responder) = place.pair(|set| set.max_connections(3).stall_timeout(MOMENT));
    let (response, held) = (busy.call(echo(&busy, b"held")), next(&responder));
    let [older, younger] = [(); 2].map(|()| place.connect(&responder));
    for idle in [&older, &younger] {
        assert_alive(idle, &responder);
        assert!(responder.next_call().wait_timeout(2 * MOMENT).is_none());
    }
    assert_alive(&place.connect(&responder), &responder);
    let error = older.call(echo(&older, b"")).wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Disconnected);
    assert_alive(&younger, &responder);
    answer(held);
    assert_echoed(response.wait(), b"held");
}

pub(crate) fn messages_may_be_mapped_read_only(place: &Place) {
    /// XID 7, and then `kind`, which is 0 for a call and 1 for a reply.
    const fn message(kind: u8) -> [u8; 20_000] {
        let mut bytes = [0; _];
        (bytes[3], bytes[7], bytes[19_999]) = (7, kind, 9);
        bytes
    }
    static CALL: [u8; 20_000] = message(0);
    static REPLY: [u8; 20_000] = message(1);
    let buffer =
        |bytes| rivelet_core::Buffer::try_from(rivelet_core::Frozen::from_owner(bytes)).unwrap();
    let (requester, responder) = place.pair(|set| set);
    let response = requester.call(Request::new(buffer(&CALL)).max_reply(REPLY.len()));
    let call = next(&responder);
    assert!(call.bytes()[..] == CALL);
    call.reply(buffer(&REPLY)).unwrap();
    assert!(response.wait().unwrap().bytes() == REPLY);
}

pub(crate) fn disconnect_fails_that_connections_calls_alone(place: &Place) {
    let (requester, responder) =
        place.pair(|set| set.credits(2).max_connections(2).stall_timeout(PATIENCE));
    let other = place.connect(&responder);
    assert_alive(&other, &responder);
    let third = place.0.connect(responder.local_addr()).unwrap().wait();
    assert!(
        third
            .and_then(|third| third.call(echo(&third, b"")).wait())
            .is_err()
    );

    let responses = [(); 3].map(|()| requester.call(echo(&requester, &pattern(1, 9000))));
    let (first, second) = (next(&responder), next(&responder));
    assert_eq!(first.peer_addr(), second.peer_addr());
    first.disconnect();
    assert_eq!(
        second.reply_status(Status::Success).unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    for response in responses
        .into_iter()
        .chain([requester.call(echo(&requester, b""))])
    {
        assert_eq!(response.wait().unwrap_err().kind(), ErrorKind::Disconnected);
    }
    assert_alive(&other, &responder);
    assert_alive(&place.connect(&responder), &responder);
}

pub(crate) fn bad_and_oversize_messages_fail_one_call(place: &Place) {
    let (requester, responder) = place.pair(|set| set.max_message(10_000));
    let refusal = |request| requester.call(request).wait().unwrap_err().kind();
    assert_eq!(
        refusal(plain_echo(&requester, &vec![0; 4 << 20])),
        ErrorKind::TooLarge
    );
    assert_eq!(refusal(Request::new([1, 2, 3])), ErrorKind::Invalid);
    for item in [
        IN_CALL..IN_CALL + 4,
        IN_CALL + 1..IN_CALL + 6,
        0..0,
        IN_CALL..usize::MAX,
    ] {
        assert_eq!(
            refusal(plain_echo(&requester, b"hello").direct(item)),
            ErrorKind::Invalid
        );
    }

    type Spoil = fn(&Call) -> Message;
    let cases: [(Spoil, _); 3] = [
        (|_| [0; 24].into(), ErrorKind::Invalid),
        (
            |call| echo_reply(call.bytes()).direct(4..8),
            ErrorKind::Invalid,
        ),
        (|call| call.bytes().repeat(500).into(), ErrorKind::TooLarge),
    ];
    for (spoil, kind) in cases {
        let (response, call) = (requester.call(echo(&requester, b"hello")), next(&responder));
        let reply = spoil(&call);
        assert_eq!(call.reply(reply).unwrap_err().kind(), kind);
        assert_eq!(
            response.wait().unwrap().results().unwrap_err().kind(),
            ErrorKind::Status(Status::SystemError)
        );
    }
    assert_alive(&requester, &responder);
}

pub(crate) fn reply_outlives_the_responder(place: &Place) {
    let (requester, responder) = place.pair(|set| set);
    let (data, address) = (pattern(1, 3_000_000), responder.local_addr());
    let (response, call) = (requester.call(echo(&requester, &data)), next(&responder));
    drop(responder);
    let refusal = place.0.connect(address).unwrap().wait().unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::Unreachable && refusal.to_string().contains("refused"),
        "{refusal}"
    );
    answer(call);
    assert_echoed(response.wait(), &data);
}

pub(crate) fn queued_calls_leave_in_order_around_those_given_up(place: &Place) {
    let responder = place.listen(|set| set);
    let connecting = place.0.clone().credits(1).connect(responder.local_addr());
    let requester = connecting.unwrap().wait().unwrap();
    let mut responses = Vec::from_iter((0..20_000u32).map(|xid| {
        let request = Request::new(rpc_call(xid, b"")).timeout(Duration::MAX);
        (xid, requester.call(request))
    }));
    responses.retain(|(xid, _)| xid % 1000 == 0);
    for (xid, response) in responses {
        let call = next(&responder);
        assert_eq!(call.xid(), xid);
        answer(call);
        assert_echoed(response.wait(), b"");
    }
}
