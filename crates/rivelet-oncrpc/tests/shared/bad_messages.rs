//! What each role does with a transport header that breaks RFC 8166.

use rivelet_oncrpc::{CallHeader, ErrorKind, Requester, Responder};
use rivelet_rpcrdma::View;

use super::{answer, assert_echoed, echo, echo_body, next};

/// A peer that sends and receives whole messages, with no rules.
pub(crate) trait Wire {
    fn send(&mut self, message: &[u8]);
    fn recv(&mut self) -> Vec<u8>;
}

pub(crate) fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

pub(crate) fn rpc_call(xid: u32, data: &[u8]) -> Vec<u8> {
    let mut call = Vec::new();
    CallHeader::new(400_000, 1, 1)
        .encode(xid, &mut call)
        .unwrap();
    [call, echo_body(data)].concat()
}

pub(crate) fn rpc_reply(xid: u32, data: &[u8]) -> Vec<u8> {
    [words(&[xid, 1, 0, 0, 0, 0]), echo_body(data)].concat()
}

pub(crate) fn short(xid: u32, credit: u32, rpc: &[u8]) -> Vec<u8> {
    [&words(&[xid, 1, credit, 0, 0, 0, 0]), rpc].concat()
}

/// The responder has 4 credits, and takes calls of up to 1 MiB.
pub(crate) fn responder_answers_or_drops_and_lives(client: &mut dyn Wire, responder: &Responder) {
    let with_call = |header: &[u32]| [words(header), rpc_call(7, b"")].concat();
    let err_chunk = Some(words(&[7, 1, 4, 4, 2]));
    let cases = [
        (Vec::new(), None),
        (words(&[7, 1, 4, 0, 0, 0]), None),
        (words(&[7, 1, 4, 4, 1, 1, 1]), None),
        (words(&[7, 1, 4, 3, 0, 0, 0]), None),
        (
            with_call(&[7, 2, 4, 0, 0, 0, 0]),
            Some(words(&[7, 2, 4, 4, 1, 1, 1])),
        ),
        // RDMA_MSGP, an unknown procedure, and lists that do not parse.
        (with_call(&[7, 1, 4, 2, 4, 4, 0, 0, 0]), err_chunk.clone()),
        (with_call(&[7, 1, 4, 9, 0, 0, 0]), err_chunk.clone()),
        (with_call(&[7, 1, 4, 0, 2, 0, 0]), err_chunk.clone()),
        (with_call(&[7, 1, 4, 0, 0, 1, u32::MAX]), err_chunk.clone()),
        // RDMA_NOMSG with no chunk, or none at position 0; and two XIDs.
        (words(&[7, 1, 4, 1, 0, 0, 0]), err_chunk.clone()),
        (
            words(&[7, 1, 4, 1, 1, 44, 1, 8, 0, 0, 0, 0, 0]),
            err_chunk.clone(),
        ),
        (short(7, 4, &rpc_call(8, b"")), err_chunk.clone()),
        // A read chunk that is unaligned, past the payload, or too large.
        (
            with_call(&[7, 1, 4, 0, 1, 42, 1, 8, 0, 0, 0, 0, 0]),
            err_chunk.clone(),
        ),
        (
            with_call(&[7, 1, 4, 0, 1, 400, 1, 8, 0, 0, 0, 0, 0]),
            err_chunk.clone(),
        ),
        (
            with_call(&[7, 1, 4, 0, 1, 44, 1, u32::MAX, 0, 0, 0, 0, 0]),
            err_chunk,
        ),
    ];
    for (message, expected) in cases {
        client.send(&message);
        client.send(&short(9, 4, &rpc_call(9, b"next")));
        answer(next(responder));
        expected
            .into_iter()
            .for_each(|error| assert_eq!(client.recv(), error, "{message:x?}"));
        assert_eq!(
            client.recv(),
            short(9, 4, &rpc_reply(9, b"next")),
            "{message:x?}"
        );
    }

    for (asked, granted) in [(0, 1), (1, 1), (u32::MAX, 4)] {
        client.send(&short(9, asked, &rpc_call(9, b"")));
        answer(next(responder));
        assert_eq!(View::decode(&client.recv()).unwrap().credit(), granted);
    }
}

pub(crate) fn requester_drops_or_fails_one_call_and_lives(
    requester: &Requester,
    server: &mut dyn Wire,
) {
    type Reply = fn(u32) -> Vec<u8>;
    let dropped: [Reply; 8] = [
        |xid| words(&[xid, 1, 1]),
        |xid| [words(&[xid, 2, 1, 0, 0, 0, 0]), rpc_reply(xid, b"")].concat(),
        |xid| [words(&[xid, 1, 1, 2, 4, 4, 0, 0, 0]), rpc_reply(xid, b"")].concat(),
        |xid| words(&[xid, 1, 1, 3]),
        |xid| words(&[xid, 1, 1, 4, 9]),
        |xid| words(&[xid, 1, 1, 0, 0, 1, u32::MAX]),
        |xid| short(!xid, 1, &rpc_reply(!xid, b"")),
        |xid| short(xid, 1, &rpc_call(xid, b"backward")),
    ];
    for (count, reply) in (1..).zip(dropped) {
        let response = requester.call(echo(requester, b"hello"));
        let xid = View::decode(&server.recv()).unwrap().xid();
        server.send(&reply(xid));
        // A grant of 0 must not stop the next call.
        server.send(&short(xid, 0, &rpc_reply(xid, b"hello")));
        assert_echoed(response.wait(), b"hello");
        assert_eq!(requester.dropped_replies(), count);
    }

    let failing: [(Reply, _, _); 5] = [
        (
            |xid| words(&[xid, 1, 1, 4, 2]),
            ErrorKind::Rejected,
            "ERR_CHUNK",
        ),
        (
            |xid| words(&[xid, 1, 1, 4, 1, 2, 3]),
            ErrorKind::Rejected,
            "versions 2 to 3",
        ),
        (
            |xid| short(xid, 1, &rpc_reply(!xid, b"")),
            ErrorKind::Protocol,
            "XID",
        ),
        (
            |xid| {
                [
                    words(&[xid, 1, 1, 0, 1, 4, 1, 8, 0, 0, 0, 0, 0]),
                    rpc_reply(xid, b""),
                ]
                .concat()
            },
            ErrorKind::Protocol,
            "read list",
        ),
        (
            |xid| [words(&[xid, 1, 1, 0, 0, 1, 0, 0, 0]), rpc_reply(xid, b"")].concat(),
            ErrorKind::Protocol,
            "not those",
        ),
    ];
    for (reply, kind, text) in failing {
        let response = requester.call(echo(requester, b"hello"));
        let xid = View::decode(&server.recv()).unwrap().xid();
        server.send(&reply(xid));
        let error = response.wait().unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(text),
            "{error}"
        );
    }
    assert!(requester.failure().is_none());
}
