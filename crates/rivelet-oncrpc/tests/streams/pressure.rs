//! A responder's memory, under crowds and under clients that stall, die or do not read.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rivelet_oncrpc::{Builder, ErrorKind, Request, Responder, Status, Transport};
use rustix::net::sockopt;

use crate::place;
use crate::shared::bad_messages::{rpc_call, rpc_reply, words};
use crate::shared::{
    MOMENT, PATIENCE, answer, assert_alive, assert_echoed, echo, is_alone, next, pattern,
};

const LAST: u32 = 1 << 31;
const MIB: usize = 1 << 20;

fn record(message: &[u8]) -> Vec<u8> {
    [&words(&[LAST | message.len() as u32]), message].concat()
}

/// A client whose kernel takes little of what it is sent.
fn raw_client(responder: &Responder) -> TcpStream {
    let client = TcpStream::connect(responder.local_addr()).unwrap();
    sockopt::set_socket_recv_buffer_size(&client, 64 << 10).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client
}

/// Reads to the connection's end, and returns how many bytes came.
fn drain(mut client: TcpStream) -> usize {
    let mut all = Vec::new();
    if let Err(error) = client.read_to_end(&mut all) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    all.len()
}

#[test]
fn crowd_with_three_gibibytes_of_calls_is_served_in_a_fifth_of_that() {
    // The clients' own copy of the calls is 128 MiB of this.
    if !is_alone("ulimit -v 629145") {
        return;
    }
    let place = place(Transport::Tcp);
    let responder = place.listen(|set| set);
    let data = vec![1; 4 * MIB - 48];
    let requests = Vec::from_iter((0..32).map(|xid| Request::new(rpc_call(xid, &data))));
    let mut responses = Vec::new();
    for _ in 0..24 {
        let client = place.connect(&responder);
        for request in &requests {
            responses.push(client.call(request.clone().timeout(Duration::MAX)));
        }
    }
    let held = [(); 64].map(|()| next(&responder));
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());
    for call in held
        .into_iter()
        .chain((64..24 * 32).map(|_| next(&responder)))
    {
        call.reply_status(Status::Success).unwrap();
    }
    for response in responses {
        response.wait().unwrap().results().unwrap();
    }
}

#[test]
fn fragmented_records_cannot_deadlock_on_the_least_budget() {
    let responder =
        place(Transport::Tcp).listen(|set| set.max_message(30_000).receive_budget(30_000));
    let call = rpc_call(1, &pattern(1, 25_000));
    let (front, back) = call.split_at(12_000);
    let mut clients = [(); 3].map(|()| raw_client(&responder));
    for part in [[&words(&[12_000]), front].concat(), record(back)] {
        assert!(responder.next_call().wait_timeout(MOMENT).is_none());
        for client in &mut clients {
            client.write_all(&part).unwrap();
        }
    }
    for _ in &clients {
        assert!(**next(&responder).bytes() == call);
    }
}

#[test]
fn stalled_or_trickling_sender_keeps_its_grant_only_while_nobody_waits() {
    for trickles in [false, true] {
        let place = place(Transport::Tcp);
        let (requester, responder) = place.pair(|set| {
            set.max_message(MIB)
                .receive_budget(MIB)
                .stall_timeout(5 * MOMENT)
        });
        let mut staller = raw_client(&responder);
        let whole = record(&rpc_call(1, &pattern(1, MIB - 48)));
        let (front, back) = whole.split_at(100_000);
        staller.write_all(front).unwrap();
        assert!(responder.next_call().wait_timeout(7 * MOMENT).is_none());
        staller.write_all(back).unwrap();
        next(&responder).discard();

        staller.write_all(front).unwrap();
        assert_alive(&requester, &responder);
        assert!(responder.next_call().wait_timeout(MOMENT).is_none());
        let data = pattern(2, 10_000);
        let response = requester.call(echo(&requester, &data));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let deadline = Instant::now() + PATIENCE;
                while trickles && Instant::now() < deadline && (&staller).write(&[0]).is_ok() {
                    std::thread::sleep(MOMENT / 10);
                }
            });
            answer(next(&responder));
        });
        assert_echoed(response.wait(), &data);
        assert_eq!(drain(staller), 0);
    }
}

#[test]
fn client_that_dies_while_it_waits_for_the_budget_is_noticed() {
    let place = place(Transport::Tcp);
    let (requester, responder) = place.pair(|set| {
        set.max_message(30_000)
            .receive_budget(30_000)
            .max_connections(2)
    });
    let data = pattern(1, 25_000);
    let (response, held) = (requester.call(echo(&requester, &data)), next(&responder));
    let mut doomed = raw_client(&responder);
    doomed.write_all(&record(&rpc_call(1, &data))).unwrap();
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());
    sockopt::set_socket_linger(&doomed, Some(Duration::ZERO)).unwrap();
    drop(doomed);

    // Its place among the connections is free again.
    let deadline = Instant::now() + PATIENCE;
    let probe = loop {
        assert!(Instant::now() < deadline, "it was never noticed");
        let mut newcomer = raw_client(&responder);
        let _ = newcomer.write_all(&record(&rpc_call(2, b"")));
        if let Some(call) = responder.next_call().wait_timeout(MOMENT) {
            break call.unwrap();
        }
    };
    assert_eq!(probe.xid(), 2);
    answer(held);
    assert_echoed(response.wait(), &data);
}

/// Sends `count` small calls, and reads nothing.
fn deaf_client(responder: &Responder, count: u32) -> TcpStream {
    let mut client = raw_client(responder);
    let calls = Vec::from_iter((0..count).flat_map(|xid| record(&rpc_call(xid, b""))));
    client.write_all(&calls).unwrap();
    client
}

/// Too large for the kernel to take, so that the responder holds it.
fn huge_reply(xid: u32) -> Vec<u8> {
    let mut reply = vec![0; 64 * MIB];
    reply[..32].copy_from_slice(&rpc_reply(xid, b"")[..32]);
    reply
}

#[test]
fn client_that_does_not_read_is_held_back_alone_and_goes_on_later() {
    let (requester, responder) = place(Transport::Tcp).pair(|set| set.max_message(64 * MIB));
    let deaf = deaf_client(&responder, 32);
    next(&responder).reply(huge_reply(0)).unwrap();
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());
    assert_alive(&requester, &responder);
    let len = 4 + 64 * MIB as u64;
    let read = std::io::copy(&mut (&deaf).take(len), &mut std::io::sink());
    assert_eq!(read.unwrap(), len);
    assert_eq!(next(&responder).xid(), 1);
}

#[test]
fn crowd_that_does_not_read_stops_the_server_then_gives_way() {
    let (requester, responder) =
        place(Transport::Tcp).pair(|set| set.max_message(64 * MIB).stall_timeout(5 * MOMENT));
    let start = Instant::now();
    let [first, _second] = [(); 2].map(|()| {
        let deaf = deaf_client(&responder, 1);
        next(&responder).reply(huge_reply(0)).unwrap();
        deaf
    });
    // A quarter of the reply budget is unsent, so this call comes only after one of them has gone.
    assert_alive(&requester, &responder);
    assert!(start.elapsed() >= 5 * MOMENT);
    assert!(drain(first) < 64 * MIB);
}

#[test]
fn replies_over_their_budget_close_the_connection_stalled_longest() {
    let responder = place(Transport::Tcp).listen(|set| {
        set.max_message(64 * MIB)
            .reply_budget(128 * MIB)
            .stall_timeout(Duration::MAX)
    });
    let first = deaf_client(&responder, 1);
    let of_first = next(&responder);
    let _second = deaf_client(&responder, 3);
    let [a, b, c] = [(); 3].map(|()| next(&responder));
    of_first.reply(huge_reply(0)).unwrap();
    // The kernel takes what it will of that one, so that it is the first to stall.
    assert!(responder.next_call().wait_timeout(5 * MOMENT).is_none());
    a.reply(huge_reply(0)).unwrap();
    b.reply(huge_reply(1)).unwrap();
    assert!(drain(first) < 64 * MIB);
    let refusal = c.reply(huge_reply(2)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Disconnected);
}

#[test]
fn message_that_cannot_be_allocated_ends_only_its_connection() {
    if !is_alone("ulimit -v 800000") {
        return;
    }
    let (requester, responder) = place(Transport::Tcp).pair(|set| set.max_message(1 << 30));
    for mark in [LAST | 1 << 30, 1 << 30] {
        let start = [words(&[mark]), vec![0; 20_000]].concat();
        let mut client = raw_client(&responder);
        client.write_all(&start).unwrap();
        assert_eq!(drain(client), 0);
        assert_alive(&requester, &responder);

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let builder = Builder::new(Transport::Tcp).max_message(1 << 30);
        let connecting = builder.connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let victim = connecting.wait().unwrap();
        let response = victim.call(echo(&victim, b""));
        server.write_all(&start).unwrap();
        let error = response.wait().unwrap_err();
        assert!(error.to_string().contains("out of memory"), "{error}");
    }
}
