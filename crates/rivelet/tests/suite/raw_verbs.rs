//! A peer on verbs that is written from `docs/protocol.md`, apart from its key exchange, and so
//! can keep keys and break rules.

use std::io::{IoSlice, Read, Write};
use std::net::TcpStream;

use rivelet::__testing::{KeyExchange, Security, Tls};
use rivelet::{Connection, Endpoint, ErrorKind};
use rivelet_blob::Envelope;
use rivelet_proto::handshake::Role;
use rivelet_proto::link_io::{Inbound, OfferedBody};
use rivelet_verbs::{
    Completion, CompletionQueue, Device, Domain, Fault, Kind, PairAddress, PairId, PairOptions,
    RemoteAddress, RemoteKey, Work,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::{Link, PATIENCE, accept, listen, pattern};
use crate::relay::read_frame;

crate::tests! {
    device_refuses_the_key_of_a_finished_request,
    packets_that_break_the_rules_fail_only_their_connection,
}

const HANDSHAKE: Envelope = Envelope::new("handshake", *b"RVLH", 2);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Welcome { nonce: serde_bytes::ByteBuf },
    Answer { params: serde_bytes::ByteBuf },
    Ready,
}

struct RawPeer {
    socket: TcpStream,
    tls: Box<Tls>,
    queue: CompletionQueue,
    id: PairId,
}

fn seal(step: &Value) -> Vec<u8> {
    HANDSHAKE.seal(&rmp_serde::to_vec_named(step).unwrap())
}

struct Answer(Vec<u8>);

impl Inbound for Answer {
    fn frame(&mut self, frame: &[u8], _: Option<OfferedBody>) -> bool {
        self.0 = frame.to_vec();
        true
    }
}

fn transmit(tls: &mut Tls, mut socket: &TcpStream) {
    let send = |records: &[IoSlice<'_>]| {
        let bytes = Vec::from_iter(records.iter().flat_map(|it| it.iter().copied()));
        let prefix = ((bytes.len() as u64) << 32).to_le_bytes();
        socket.write_all(&[&prefix, &bytes[..]].concat()).unwrap();
        Ok(())
    };
    tls.transmit(send).unwrap();
}

#[allow(deprecated, reason = "it is the default provider")]
fn secure(mut socket: &TcpStream) -> Box<Tls> {
    let open = seal(&json!({"open": {"credentials": "none"}}));
    let prefix = (open.len() as u64).to_le_bytes();
    socket
        .write_all(&[b"RIVELET\n", &prefix, &open[..]].concat())
        .unwrap();
    socket.read_exact(&mut [0; 8]).unwrap();

    let security =
        Security::new(&rivelet::rustls::crypto::ring::default_provider().into()).unwrap();
    let mut exchange = KeyExchange::new(Role::Dialler, security, String::new());
    let mut records = Vec::new();
    while exchange.advance(&records).unwrap().is_none() {
        transmit(exchange.tls().unwrap(), socket);
        records = read_frame(socket).unwrap().split_off(8);
    }
    exchange.into_tls().unwrap()
}

impl RawPeer {
    fn connect(server: &Endpoint) -> (Self, Connection) {
        let listener = listen(server);
        let domain =
            Domain::new(&Device::open(&std::env::var("RIVELET_TEST_DEVICE").unwrap()).unwrap())
                .unwrap();
        let mut queue = CompletionQueue::new(&domain, 256).unwrap();
        let id = queue.create_pair(PairOptions::reliable()).unwrap();
        let mut pair = queue.pair(id).unwrap();
        for buffer in domain.register(vec![0; 32 * 8194]).unwrap().split(8194) {
            pair.post_receive(buffer, 0).unwrap();
        }
        let params = pair.address().unwrap().to_bytes();
        let socket = TcpStream::connect(listener.local_addr()).unwrap();
        let tls = secure(&socket);
        let mut peer = Self {
            socket,
            tls,
            queue,
            id,
        };

        let greeting = json!({
            "min_version": 2, "max_version": 2, "features": 1, "required": 0, "expected": null,
            "nonce": vec![1; 16], "max_message": 1 << 20, "window_bytes": 1 << 20, "window_messages": 100,
            "liveness_ms": 600_000, "routes": ["verbs"], "skipped": [], "hello": [],
        });
        let Step::Welcome { nonce } = peer.ask(&json!({"hello": greeting})) else {
            panic!()
        };
        let Step::Answer { params } =
            peer.ask(&json!({"offer": {"route": "verbs", "params": params}}))
        else {
            panic!()
        };
        peer.queue
            .pair(id)
            .unwrap()
            .connect(&PairAddress::from_bytes(&params).unwrap())
            .unwrap();
        peer.send(&[&[0, 0], &seal(&json!({"probe": nonce.to_vec()}))[..]].concat());
        let padded = peer.next(Kind::Receive);
        assert!(padded.buffers[0].bytes().unwrap()[0] == 1 && padded.len > 256);
        peer.next(Kind::Receive);
        assert!(matches!(
            peer.ask(&json!({"commit": {"route": "verbs", "skipped": []}})),
            Step::Ready
        ));
        (peer, accept(&listener))
    }

    fn ask(&mut self, step: &Value) -> Step {
        self.tls.encrypt([&seal(step), &[], &[]], &[]).unwrap();
        transmit(&mut self.tls, &self.socket);
        let mut answer = Answer(Vec::new());
        while answer.0.is_empty() {
            let records = read_frame(&self.socket).unwrap();
            self.tls.decrypt(&records[8..], &mut answer).unwrap();
        }
        rmp_serde::from_slice(HANDSHAKE.open(&answer.0).unwrap()).unwrap()
    }

    fn send(&mut self, packet: &[u8]) {
        let bytes = self.queue.domain().register(packet.to_vec()).unwrap();
        self.queue
            .pair(self.id)
            .unwrap()
            .post(Work::send(bytes))
            .unwrap();
    }

    fn next(&mut self, kind: Kind) -> Completion {
        std::iter::from_fn(|| self.queue.wait(PATIENCE))
            .find(|done| done.kind == kind)
            .unwrap()
    }

    fn read(&mut self, from: RemoteAddress, len: usize) -> Result<Vec<u8>, Fault> {
        let target = self.queue.domain().register(vec![0; len]).unwrap();
        self.queue
            .pair(self.id)
            .unwrap()
            .post(Work::read(target, from))
            .unwrap();
        let done = self.next(Kind::Read);
        done.result
            .map(|()| done.buffers[0].bytes().unwrap().to_vec())
    }
}

fn device_refuses_the_key_of_a_finished_request(link: Link) {
    let server = link
        .builder()
        .liveness_timeout(10 * PATIENCE)
        .build()
        .unwrap();
    let (mut peer, _far) = RawPeer::connect(&server);
    let lease = server.lend(pattern(1, 100_000)).unwrap();
    // A packet with frame 0, which holds a Read of all of it.
    let id = lease.token().id().to_bytes();
    peer.send(
        &[
            &[0; 7][..],
            &[9, 0, 0],
            &id,
            &[0; 8],
            &100_000u32.to_le_bytes(),
        ]
        .concat(),
    );

    let offer = peer.next(Kind::Receive);
    let offer = offer.buffers[0].bytes().unwrap();
    assert_eq!(offer[0], 3);
    let window = RemoteAddress {
        key: RemoteKey(u32::from_le_bytes(offer[8..12].try_into().unwrap())),
        address: u64::from_le_bytes(offer[12..20].try_into().unwrap()),
    };
    assert!(peer.read(window, 100_000) == Ok(pattern(1, 100_000)));
    let lease = lease
        .reclaim(Default::default())
        .wait()
        .unwrap_err()
        .into_inner()
        .unwrap();
    peer.send(&[4, 0, offer[2], offer[3]]);
    let _still_mapped = lease.reclaim(PATIENCE).wait().unwrap();
    assert_eq!(peer.read(window, 100_000), Err(Fault::RemoteKey));
}

fn packets_that_break_the_rules_fail_only_their_connection(link: Link) {
    let pair = link.pair();
    let cases: [(&[u8], &str); 7] = [
        (b"\x07\0data", "TLS records where none belong"),
        (b"\x09\0", "a packet that cannot be read"),
        (b"\x03\0\0\0\0", "a packet that cannot be read"),
        (b"\x01\x09", "miscounted"),
        (b"\x02\0\0\0\x01\0\x10\0", "offered more than is allowed"),
        (b"\x04\0\0\0", "was not on offer"),
        (b"\x06\0\0\0data", "was not asked for"),
    ];
    for (packet, words) in cases {
        let (mut peer, far) = RawPeer::connect(&pair.server);
        peer.send(packet);
        let error = far.recv().wait().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(words),
            "{error}"
        );
    }
    crate::fixture::assert_alive(&pair.near, &pair.far);
}
