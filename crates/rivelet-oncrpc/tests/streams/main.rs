//! Both framings on TCP.

mod pressure;
#[path = "../shared/mod.rs"]
mod shared;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rivelet_oncrpc::{Auth, AuthSys, Builder, CallHeader, ErrorKind, Status, Transport};

use crate::shared::bad_messages::{self, Wire, rpc_call, rpc_reply, words};
use crate::shared::{
    PATIENCE, Place, answer, assert_alive, assert_echoed, call_tests_on, echo, next, pattern,
};

/// An address of its own keeps other tests from taking a port that this one has freed.
fn place(transport: Transport) -> Place {
    static LAST: AtomicU8 = AtomicU8::new(1);
    Place::new(
        transport,
        &format!("127.0.4.{}", LAST.fetch_add(1, Relaxed)),
    )
}

mod record_marking {
    super::call_tests_on!(super::place(super::Transport::Tcp));
}

mod framed {
    super::call_tests_on!(super::place(super::Transport::Framed));
    crate::shared::tests_on!(super::place(super::Transport::Framed), calls: server_that_drops_calls_does_not_wedge_its_client);
}

impl Wire for TcpStream {
    fn send(&mut self, message: &[u8]) {
        self.write_all(&[b"RVL1", &words(&[message.len() as u32])[..], message].concat())
            .unwrap();
    }

    fn recv(&mut self) -> Vec<u8> {
        let mut prefix = [0; 8];
        self.set_read_timeout(Some(PATIENCE)).unwrap();
        self.read_exact(&mut prefix).unwrap();
        let mut message = vec![0; u64::from_be_bytes(prefix) as u32 as usize];
        self.read_exact(&mut message).unwrap();
        message
    }
}

#[test]
fn framed_responder_takes_bad_calls_and_refuses_chunks() {
    let responder = place(Transport::Framed).listen(|set| set.credits(4).max_message(1 << 20));
    let mut client = TcpStream::connect(responder.local_addr()).unwrap();
    bad_messages::responder_answers_or_drops_and_lives(&mut client, &responder);
    for lists in [
        &[1, 44, 1, 8, 0, 0, 0, 0, 0][..],
        &[0, 1, 1, 1, 8, 0, 0, 0, 0],
        &[0, 0, 1, 1, 1, 8, 0, 0],
    ] {
        client.send(&[words(&[7, 1, 4, 0]), words(lists), rpc_call(7, b"")].concat());
        assert_eq!(client.recv(), words(&[7, 1, 4, 4, 2]));
    }
}

#[test]
fn framed_requester_takes_bad_replies() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let requester = Builder::new(Transport::Framed)
        .connect(listener.local_addr().unwrap())
        .unwrap()
        .wait()
        .unwrap();
    bad_messages::requester_drops_or_fails_one_call_and_lives(
        &requester,
        &mut listener.accept().unwrap().0,
    );
}

#[test]
fn fragments_in_single_bytes_are_answered_after_a_half_close() {
    let responder = place(Transport::Tcp).listen(|set| set);
    let (mut client, call) = (
        TcpStream::connect(responder.local_addr()).unwrap(),
        rpc_call(5, b"hello"),
    );
    client.set_nodelay(true).unwrap();
    let record = [
        &words(&[10]),
        &call[..10],
        &words(&[0, 1 << 31 | (call.len() as u32 - 10)]),
        &call[10..],
    ]
    .concat();
    record
        .chunks(1)
        .for_each(|byte| client.write_all(byte).unwrap());
    client.shutdown(Shutdown::Write).unwrap();
    let call = next(&responder);
    assert_eq!(call.peer_addr(), client.local_addr().unwrap());
    answer(call);
    let mut all = Vec::new();
    client.read_to_end(&mut all).unwrap();
    assert_eq!(
        all,
        [words(&[1 << 31 | 40]), rpc_reply(5, b"hello")].concat()
    );
}

#[test]
fn stranger_and_oversize_frame_end_only_their_own_connection() {
    for transport in [Transport::Tcp, Transport::Framed] {
        let (requester, responder) = place(transport).pair(|set| set);
        for bytes in [&b"GET / HTTP/1.1\r\n"[..], b"RVL1\xff\xff\xff\xff"] {
            let mut stranger = TcpStream::connect(responder.local_addr()).unwrap();
            stranger.write_all(bytes).unwrap();
            assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
        }
        assert_alive(&requester, &responder);
    }
}

#[test]
fn bad_settings_and_addresses_say_what_is_wrong() {
    let tcp = Builder::new(Transport::Tcp);
    for (builder, address, words) in [
        (tcp.clone().credits(0), "127.0.0.1:0", "credits is 0"),
        (tcp.clone().inline_size(100), "127.0.0.1:0", "inline_size"),
        (
            tcp.clone().receive_budget(1 << 20),
            "127.0.0.1:0",
            "receive_budget",
        ),
        (
            tcp.clone().reply_budget(4 << 20),
            "127.0.0.1:0",
            "reply_budget",
        ),
        (tcp.clone(), "no-port", "HOST:PORT"),
        (tcp.clone(), "0.0.0.0:0", "name the peers with `allow`"),
        (tcp.clone(), "[::]:0", "name the peers with `allow`"),
        (
            tcp.clone().allow("node-1"),
            "127.0.0.1:0",
            "neither an IP address nor a network",
        ),
    ] {
        let error = builder.listen(address).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(words),
            "{error}"
        );
    }
    let responder = tcp.listen("127.0.0.1:0").unwrap();
    let pasted = format!(" LocalHost:{}\r\n", responder.local_addr().port());
    assert_alive(&tcp.connect(pasted).unwrap().wait().unwrap(), &responder);
}

#[tokio::test]
async fn calls_and_handlers_run_as_tasks() {
    let (requester, responder) = place(Transport::Tcp).pair(|set| set);
    tokio::spawn(async move {
        while let Ok(call) = responder.next_call().await {
            tokio::spawn(async { answer(call) });
        }
    });
    let call = |number| {
        let response = requester.call(echo(&requester, &pattern(number, number * 100)));
        tokio::spawn(async move { assert_echoed(response.await, &pattern(number, number * 100)) })
    };
    for task in Vec::from_iter((0..300).map(call)) {
        task.await.unwrap();
    }
}

#[test]
fn rpc_headers_have_their_stated_bytes_and_refuse_any_cut() {
    let user = AuthSys {
        stamp: 9,
        host: b"node1".into(),
        uid: 1000,
        gid: 100,
        gids: vec![4, 5],
    };
    let header = CallHeader::new(100_003, 3, 6).with_credential(Auth::Sys(user.clone()));
    let bytes = [
        words(&[7, 0, 2, 100_003, 3, 6, 1, 36, 9, 5]),
        b"node1\0\0\0".into(),
        words(&[1000, 100, 2, 4, 5, 0, 0]),
    ]
    .concat();
    let mut encoded = Vec::new();
    header.encode(7, &mut encoded).unwrap();
    assert_eq!(
        (&encoded, CallHeader::decode(&bytes)),
        (&bytes, Ok((header.clone(), &[][..])))
    );
    assert!((0..bytes.len()).all(|len| CallHeader::decode(&bytes[..len]).is_err()));
    assert_eq!(
        CallHeader::decode(&words(&[7, 0, 3])),
        Err(Status::RpcMismatch { low: 2, high: 2 })
    );
    let crowded = header.with_credential(Auth::Sys(AuthSys {
        gids: vec![0; 17],
        ..user
    }));
    assert!(crowded.encode(7, &mut encoded).is_err() && encoded == bytes);

    for (status, rest) in [
        (Status::Success, &[0, 0, 0, 0][..]),
        (Status::ProgramUnavailable, &[0, 0, 0, 1]),
        (
            Status::ProgramMismatch { low: 3, high: 4 },
            &[0, 0, 0, 2, 3, 4],
        ),
        (Status::ProcedureUnavailable, &[0, 0, 0, 3]),
        (Status::GarbageArguments, &[0, 0, 0, 4]),
        (Status::SystemError, &[0, 0, 0, 5]),
        (Status::RpcMismatch { low: 2, high: 2 }, &[1, 0, 2, 2]),
        (Status::AuthError(5), &[1, 1, 5]),
    ] {
        let (bytes, mut encoded) = (words(&[&[7, 1], rest].concat()), Vec::new());
        status.encode(7, &mut encoded);
        assert_eq!(
            (&encoded, Status::decode(&bytes).unwrap().0),
            (&bytes, status)
        );
        assert!((0..bytes.len()).all(|len| Status::decode(&bytes[..len]).is_err()));
    }
}
