//! Chunks, seen and misused by a bare peer.

use std::time::Duration;

use rivelet_oncrpc::{ErrorKind, Message, Status};
use rivelet_rpcrdma::{Body, Chunks, Header, ReadSegment, Segment, TransportError, View};
use rivelet_verbs::{Fault, Kind, pinned_bytes};

use crate::raw::{Raw, contents};
use crate::shared::bad_messages::{self, Wire, rpc_call, rpc_reply, short, words};
use crate::shared::{
    IN_CALL, IN_REPLY, MOMENT, answer, assert_alive, assert_echoed, echo, echo_reply, is_alone,
    locate, next, pattern, plain_echo,
};
use crate::{place, shell};

fn message(xid: u32, body: Body, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Header::new(xid, 4, body).encode(&mut bytes);
    [&bytes, payload].concat()
}

fn parse(message: &[u8]) -> (u32, Body, Vec<u8>) {
    let view = View::decode(message).unwrap();
    (view.xid(), view.to_header().body, view.payload().to_vec())
}

/// An echo's call or reply without its data.
fn reduced(whole: &[u8], at: usize) -> Vec<u8> {
    [&whole[..at], b"tail"].concat()
}

fn part(of: Segment, start: u32, length: u32) -> Segment {
    Segment {
        length,
        offset: of.offset + u64::from(start),
        ..of
    }
}

fn reads(position: usize, segments: &[Segment]) -> Vec<ReadSegment> {
    segments
        .iter()
        .map(|&segment| ReadSegment {
            position: position as u32,
            segment,
        })
        .collect()
}

#[test]
fn responder_takes_bad_calls() {
    let responder = place().listen(|set| set.credits(4).max_message(1 << 20));
    bad_messages::responder_answers_or_drops_and_lives(&mut Raw::client(&responder), &responder);
}

#[test]
fn requester_takes_bad_replies() {
    let (mut server, requester) = Raw::server(|set| set);
    bad_messages::requester_drops_or_fails_one_call_and_lives(&requester, &mut server);
}

#[test]
fn small_items_in_chunks_reach_the_handler_with_or_without_padding() {
    let responder = place().listen(|set| set);
    let mut client = Raw::client(&responder);
    for (len, is_padded) in (0..10u32).flat_map(|len| [(len, false), (len, true)]) {
        let data = pattern(1, len as usize);
        let (_source, from) = client.expose([&data[..], &[0; 4]].concat());
        let (target, to) = client.expose(vec![9; 12]);
        let total = if is_padded {
            len.next_multiple_of(4)
        } else {
            len
        };
        let chunks = Chunks {
            reads: reads(
                IN_CALL,
                &[part(from, 0, len / 2), part(from, len / 2, total - len / 2)],
            ),
            writes: vec![vec![part(to, 0, 3), part(to, 3, 9)]],
            reply: None,
        };
        client.send(&message(
            1,
            Body::Msg(chunks),
            &reduced(&rpc_call(1, &data), IN_CALL),
        ));
        let call = next(&responder);
        assert_eq!(**call.bytes(), rpc_call(1, &data));
        answer(call);
        let writes = vec![vec![
            part(to, 0, len.min(3)),
            part(to, 3, len.saturating_sub(3)),
        ]];
        assert_eq!(
            parse(&client.recv()),
            (
                1,
                Body::Msg(Chunks {
                    writes,
                    ..Chunks::default()
                }),
                reduced(&rpc_reply(1, &data), IN_REPLY)
            )
        );
        assert_eq!(
            contents(target),
            [&data[..], &[9; 12][data.len()..]].concat()
        );
    }
}

#[test]
fn offer_is_only_an_upper_bound_and_one_too_small_is_refused_unwritten() {
    let responder = place().listen(|set| set.max_message(1 << 20));
    let (mut client, data) = (Raw::client(&responder), pattern(1, 2000));
    let long_reply = rpc_reply(1, &data);
    let mut exchange = |len: usize, chunks: fn(Segment) -> Chunks| {
        let (target, to) = client.expose(vec![0; len]);
        client.send(&message(1, Body::Msg(chunks(to)), &rpc_call(1, b"")));
        let sent = next(&responder)
            .reply(Message::from(long_reply.clone()).direct(IN_REPLY..IN_REPLY + 2000));
        (
            sent.map_err(|error| error.kind()),
            parse(&client.recv()).1,
            to,
            contents(target),
        )
    };
    // The empty write chunk asks for the result to stay in the reply.
    let as_reply = |to| Chunks {
        writes: vec![Vec::new()],
        reply: Some(vec![to]),
        ..Chunks::default()
    };
    let (sent, body, to, written) = exchange(1_052_672, as_reply);
    assert_eq!(
        (sent, body),
        (
            Ok(()),
            Body::NoMsg(as_reply(part(to, 0, long_reply.len() as u32)))
        )
    );
    assert!(written.starts_with(&long_reply));

    for chunks in [
        as_reply,
        |to| Chunks {
            writes: vec![vec![to]],
            ..Chunks::default()
        },
        |_| Chunks::default(),
    ] {
        let (sent, body, _, written) = exchange(1999, chunks);
        assert_eq!(
            (sent, body, written),
            (
                Err(ErrorKind::TooLarge),
                Body::Error(TransportError::Chunk),
                vec![0; 1999]
            )
        );
    }
}

#[test]
fn chunks_that_disagree_with_their_call_never_reach_the_handler() {
    let (requester, responder) = place().pair(|set| set);
    let mut client = Raw::client(&responder);
    let (_source, from) = client.expose(rpc_call(2, b"12345678"));
    let with_reads = |position, from| Chunks {
        reads: reads(position, &[from]),
        ..Chunks::default()
    };
    let call = reduced(&rpc_call(1, b"12345678"), IN_CALL);
    for len in [7, 9] {
        client.send(&message(
            1,
            Body::Msg(with_reads(IN_CALL, part(from, 0, len))),
            &call,
        ));
        assert_eq!(
            Status::decode(&parse(&client.recv()).2).unwrap().0,
            Status::GarbageArguments
        );
    }
    client.send(&message(1, Body::NoMsg(with_reads(0, from)), &[]));
    assert_eq!(parse(&client.recv()).1, Body::Error(TransportError::Chunk));

    client.send(&message(
        1,
        Body::Msg(with_reads(
            IN_CALL,
            Segment {
                handle: !from.handle,
                ..part(from, 0, 8)
            },
        )),
        &call,
    ));
    assert!(client.until(Kind::Stopped).result.is_err());
    assert_alive(&requester, &responder);
}

#[test]
fn reply_that_misuses_its_chunks_fails_that_call_and_shows_nothing() {
    let (mut server, requester) = Raw::server(|set| set);
    let data = pattern(1, 600);
    type Misuse = fn(u32, Segment, &[u8]) -> (Segment, Vec<u8>);
    let misuses: [Misuse; 5] = [
        |xid, to, data| (part(to, 0, 0), rpc_reply(xid, data)),
        |xid, to, _| (part(to, 0, 600), words(&[xid, 1, 0, 0, 0, 5])),
        |xid, to, data| (part(to, 0, 599), reduced(&rpc_reply(xid, data), IN_REPLY)),
        |xid, to, data| (part(to, 4, 600), reduced(&rpc_reply(xid, data), IN_REPLY)),
        |xid, to, _| {
            (
                part(to, 0, 5001),
                reduced(&rpc_reply(xid, &[0; 5001]), IN_REPLY),
            )
        },
    ];
    let honest: Misuse =
        |xid, to, data| (part(to, 0, 600), reduced(&rpc_reply(xid, data), IN_REPLY));
    let mut exchange = |reply: Misuse| {
        let response = requester.call(plain_echo(&requester, b"").direct_result(5000, locate));
        let (xid, Body::Msg(Chunks { writes, .. }), _) = parse(&server.recv()) else {
            panic!()
        };
        server.write(writes[0][0], &data).unwrap();
        let (echo, payload) = reply(xid, writes[0][0], &data);
        server.send(&message(
            xid,
            Body::Msg(Chunks {
                writes: vec![vec![echo]],
                ..Chunks::default()
            }),
            &payload,
        ));
        response.wait()
    };
    for misuse in misuses {
        assert_eq!(exchange(misuse).unwrap_err().kind(), ErrorKind::Protocol);
    }
    assert_echoed(exchange(honest), &data);
}

#[test]
fn timed_out_call_keeps_its_memory_until_its_reply_and_no_longer() {
    for windows in [true, false] {
        let (mut server, requester) = Raw::server(|set| set.windows(windows));
        let first = requester.call(echo(&requester, b""));
        let xid = parse(&server.recv()).0;
        server.send(&short(xid, 4, &rpc_reply(xid, b"")));
        first.wait().unwrap();

        let stalled =
            requester.call(echo(&requester, &pattern(1, 9000)).timeout(Duration::from_millis(1)));
        assert_eq!(stalled.wait().unwrap_err().kind(), ErrorKind::TimedOut);
        let later = requester.call(echo(&requester, &pattern(2, 9000)));
        let [(old_xid, old), (new_xid, new)] = [(); 2].map(|()| match parse(&server.recv()) {
            (xid, Body::Msg(chunks), _) => (xid, chunks),
            other => panic!("{other:?}"),
        });
        server.write(new.writes[0][0], &pattern(2, 9000)).unwrap();
        assert!(server.read(old.reads[0].segment).unwrap() == pattern(1, 9000));
        server.write(old.writes[0][0], &pattern(1, 9000)).unwrap();
        for (xid, chunks) in [(old_xid, &old), (new_xid, &new)] {
            let echo = Chunks {
                writes: chunks.writes.clone(),
                ..Chunks::default()
            };
            server.send(&message(
                xid,
                Body::Msg(echo),
                &reduced(&rpc_reply(xid, &[0; 9000]), IN_REPLY),
            ));
        }
        let reply = later.wait();
        assert_eq!(
            server.write(new.writes[0][0], b"too late"),
            Err(Fault::RemoteKey)
        );
        assert_echoed(reply, &pattern(2, 9000));
    }
}

#[test]
fn unused_chunks_leak_nothing() {
    if !is_alone("ulimit -l 8192") {
        return;
    }
    let (requester, responder) = place().pair(|set| set);
    let batch = || {
        let responses = [(); 25]
            .map(|()| requester.call(plain_echo(&requester, b"").direct_result(6000, locate)));
        let calls = [(); 25].map(|()| next(&responder));
        calls
            .into_iter()
            .for_each(|call| call.reply_status(Status::SystemError).unwrap());
        responses
            .into_iter()
            .for_each(|response| assert_eq!(response.wait().unwrap().bytes().len(), 24));
    };
    batch();
    // Each buffer is pinned, so this counts both.
    let before = pinned_bytes();
    (0..400).for_each(|_| batch());
    assert_eq!(pinned_bytes(), before);
}

#[test]
fn low_locked_memory_limit_makes_calls_take_turns_or_is_named() {
    if !is_alone("ulimit -l 3072") {
        return;
    }
    let (requester, responder) = place().pair(|set| set);
    let data = pattern(1, 500_000);
    let responses = [(); 12].map(|()| {
        requester.call(plain_echo(&requester, &data[..8]).direct_result(500_000, locate))
    });
    for response in responses {
        answer(next(&responder));
        assert_echoed(response.wait(), &data[..8]);
    }
    let error = requester
        .call(echo(&requester, &vec![0; 4_000_000]))
        .wait()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("cannot pin 4000000 bytes: the locked-memory limit is 3145728"),
        "{error}"
    );

    // A responder that can send neither a reply nor an error closes the connection.
    let mut client = Raw::client(&responder);
    let writes = vec![vec![Segment {
        handle: 1,
        length: u32::MAX,
        offset: 0,
    }]];
    client.send(&message(
        1,
        Body::Msg(Chunks {
            writes,
            ..Chunks::default()
        }),
        &rpc_call(1, b""),
    ));
    assert_eq!(
        next(&responder)
            .reply(echo_reply(&rpc_call(1, &vec![0; 4_000_000])))
            .unwrap_err()
            .kind(),
        ErrorKind::Disconnected
    );
    assert_eq!(client.until(Kind::Stopped).result, Err(Fault::Disconnected));
    assert_alive(&requester, &responder);
}

#[test]
fn call_that_cannot_be_allocated_fails_alone() {
    if !is_alone("ulimit -v 800000") {
        return;
    }
    let responder = place().listen(|set| set.max_message(1 << 30));
    let mut client = Raw::client(&responder);
    let huge = Segment {
        handle: 1,
        length: 1 << 30,
        offset: 0,
    };
    let chunks = Chunks {
        reads: reads(0, &[huge]),
        ..Chunks::default()
    };
    // The second is granted only if the first gave the whole budget back.
    for _ in 0..2 {
        client.send(&message(1, Body::NoMsg(chunks.clone()), &[]));
        let (status, _) = Status::decode(&parse(&client.recv()).2).unwrap();
        assert_eq!(status, Status::SystemError);
    }
    client.send(&short(2, 4, &rpc_call(2, b"next")));
    answer(next(&responder));
    assert_eq!(parse(&client.recv()).2, rpc_reply(2, b"next"));
}

#[test]
fn client_that_takes_no_replies_is_held_back_then_gives_way() {
    let responder = place().listen(|set| {
        set.max_message(20_000)
            .receive_budget(20_000)
            .stall_timeout(10 * MOMENT)
    });
    let (mut deaf, data) = (Raw::client(&responder), pattern(1, 15_000));
    deaf.stop_receiving();
    let (_target, to) = deaf.expose(vec![0; 20_000]);
    let offer = Chunks {
        reply: Some(vec![to]),
        ..Chunks::default()
    };
    // Its receives take eight replies, and the next two stay here.
    for xid in 0..10 {
        deaf.send(&message(xid, Body::Msg(offer.clone()), &rpc_call(xid, b"")));
        next(&responder).reply(rpc_reply(xid, &data)).unwrap();
    }
    deaf.send(&message(10, Body::Msg(offer), &rpc_call(10, b"")));
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());

    let other = place().connect(&responder);
    assert_alive(&other, &responder);
    let responses = [(); 2].map(|()| other.call(echo(&other, &data)));
    let first = next(&responder);
    assert!(deaf.until(Kind::Stopped).result.is_err());
    answer(first);
    answer(next(&responder));
    for response in responses {
        assert_echoed(response.wait(), &data);
    }
}

#[test]
fn only_in_lab_crowd_never_finds_the_receiver_unready() {
    let count =
        || shell("sleep 0.1; cat /sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err");
    let before = count();
    crate::shared::calls::calls_beyond_the_grant_wait_their_turn(&place());
    assert_eq!(count(), before);
}
