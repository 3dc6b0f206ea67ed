//! A peer on verbs that is written from `docs/protocol.md`, apart from its key exchange, and so
//! can keep keys and break rules.

use std::io::{IoSlice, Read, Write};
use std::net::TcpStream;

use rivelet::__testing::{KeyExchange, Security, Tls};
use rivelet::{Connection, Endpoint, ErrorKind};
use rivelet_blob::{Envelope, LeaseId};
use rivelet_proto::handshake::Role;
use rivelet_proto::link_io::{Inbound, OfferedBody};
use rivelet_verbs::{
    Completion, CompletionQueue, Device, Domain, Fault, Kind, PairAddress, PairId, PairOptions,
    RemoteAddress, RemoteKey, Work,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::child::is_alone;
use crate::fixture::{Link, PATIENCE, accept, listen, pattern};
use crate::relay::read_frame;

crate::tests! {
    device_refuses_the_key_of_a_finished_request,
    key_without_a_window_opens_one_request_to_one_peer,
    peer_that_keeps_a_key_to_an_ended_lease_is_cut_off,
    packets_that_break_the_rules_fail_only_their_connection,
}

const LEN: usize = 300_000;
const HANDSHAKE: Envelope = Envelope::new("handshake", *b"RVLH", 2);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Welcome { nonce: serde_bytes::ByteBuf },
    Pairs {},
    Answer { params: serde_bytes::ByteBuf },
    Ready,
}

struct RawPeer {
    socket: TcpStream,
    tls: Box<Tls>,
    queue: CompletionQueue,
    id: PairId,
    /// The pair for reads that have no window.
    reading: PairId,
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
        let mut queue = CompletionQueue::new(&domain, 512).unwrap();
        let id = queue.create_pair(PairOptions::reliable()).unwrap();
        for buffer in domain.register(vec![0; 5 * 8194]).unwrap().split(8194) {
            queue.pair(id).unwrap().post_receive(buffer, 0).unwrap();
        }
        let small = PairOptions::reliable().send_depth(4).receive_depth(1);
        let [reading, serving] = [(); 2].map(|()| queue.create_pair(small).unwrap());
        let [address, direct @ ..] =
            [id, reading, serving].map(|it| queue.pair(it).unwrap().address().unwrap());
        let (address, direct) = (
            address.to_bytes(),
            direct.map(|it| (it.number(), it.first_packet())),
        );
        let params = rmp_serde::to_vec(&(&address, direct)).unwrap();
        let name = format!("{}:1", domain.device().name());
        let ports = rmp_serde::to_vec(&[(name, 0, true, false, false, &address)]).unwrap();
        let socket = TcpStream::connect(listener.local_addr()).unwrap();
        let tls = secure(&socket);
        let mut peer = Self {
            socket,
            tls,
            queue,
            id,
            reading,
        };

        let greeting = json!({
            "min_version": 2, "max_version": 2, "features": 1, "required": 0, "expected": null,
            "nonce": vec![1; 16], "max_message": 1 << 20, "window_bytes": 1 << 20, "window_messages": 100,
            "liveness_ms": 600_000, "routes": ["verbs"], "skipped": [], "hello": [],
        });
        let Step::Welcome { nonce } = peer.ask(&json!({"hello": greeting})) else {
            panic!()
        };
        peer.ask(&json!({"ports": {"route": "verbs", "ports": ports}}));
        let Step::Answer { params } =
            peer.ask(&json!({"offer": {"route": "verbs", "params": params}}))
        else {
            panic!()
        };
        let (address, [_, (number, first_packet)]): (serde_bytes::ByteBuf, [(u32, u32); 2]) =
            rmp_serde::from_slice(&params).unwrap();
        let address = PairAddress::from_bytes(&address).unwrap();
        let served = address.sibling(number, first_packet).unwrap();
        for (id, address) in [(id, address), (reading, served)] {
            peer.queue.pair(id).unwrap().connect(&address).unwrap();
        }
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

    fn read(&mut self, id: PairId, from: RemoteAddress, len: usize) -> Result<Vec<u8>, Fault> {
        let target = self.queue.domain().register(vec![0; len]).unwrap();
        self.queue
            .pair(id)
            .unwrap()
            .post(Work::read(target, from))
            .unwrap();
        let done = self.next(Kind::Read);
        done.result
            .map(|()| done.buffers[0].bytes().unwrap().to_vec())
    }

    /// Asks for the first `LEN` bytes of a lease. Returns the offer's kind, its key, and the packet that ends it.
    fn request(&mut self, lease: LeaseId) -> (u8, RemoteAddress, [u8; 4]) {
        // A packet with frame 0, which holds a Read.
        let len = (LEN as u32).to_le_bytes();
        self.send(&[&[0; 7][..], &[9, 0, 0], &lease.to_bytes(), &[0; 8], &len].concat());
        let offer = self.next(Kind::Receive);
        let offer = offer.buffers[0].bytes().unwrap();
        let at = RemoteAddress {
            key: RemoteKey(u32::from_le_bytes(offer[8..12].try_into().unwrap())),
            address: u64::from_le_bytes(offer[12..20].try_into().unwrap()),
        };
        (offer[0], at, [4, 0, offer[2], offer[3]])
    }
}

fn patient(link: Link) -> Endpoint {
    link.builder()
        .liveness_timeout(10 * PATIENCE)
        .build()
        .unwrap()
}

fn device_refuses_the_key_of_a_finished_request(link: Link) {
    let server = patient(link);
    let (mut peer, _far) = RawPeer::connect(&server);
    let lease = server.lend(pattern(1, LEN)).unwrap();
    let (kind, window, done) = peer.request(lease.token().id());
    assert!(kind == 3 && peer.read(peer.id, window, LEN) == Ok(pattern(1, LEN)));
    let refusal = lease.reclaim(Default::default()).wait().unwrap_err();
    peer.send(&done);
    let _still_mapped = refusal
        .into_inner()
        .unwrap()
        .reclaim(PATIENCE)
        .wait()
        .unwrap();
    assert_eq!(peer.read(peer.id, window, LEN), Err(Fault::RemoteKey));
}

fn key_without_a_window_opens_one_request_to_one_peer(link: Link) {
    if !is_alone(link, "key_without_a_window", "RIVELET_TEST_LACKS=windows") {
        return;
    }
    let server = patient(link);
    let [(mut peer, _a), (mut greedy, _b), (mut other, _c)] =
        [(); 3].map(|()| RawPeer::connect(&server));
    let lease = server.lend(pattern(1, 2 * LEN)).unwrap();
    let (kind, at, done) = peer.request(lease.token().id());
    assert!(kind == 8 && peer.read(peer.reading, at, LEN) == Ok(pattern(1, LEN)));
    for id in [other.reading, other.id] {
        assert_eq!(other.read(id, at, 1), Err(Fault::RemoteKey));
    }
    let (_, own, ended) = greedy.request(lease.token().id());
    assert_eq!(
        greedy.read(greedy.reading, own.offset(LEN as u64), 1),
        Err(Fault::RemoteKey)
    );
    greedy.send(&ended);

    let refusal = lease.reclaim(Default::default()).wait().unwrap_err();
    peer.send(&done);
    let _still_mapped = refusal
        .into_inner()
        .unwrap()
        .reclaim(PATIENCE)
        .wait()
        .unwrap();
    assert_eq!(peer.read(peer.reading, at, 1), Err(Fault::RemoteKey));
}

fn peer_that_keeps_a_key_to_an_ended_lease_is_cut_off(link: Link) {
    let liveness = std::time::Duration::from_secs(4);
    let server = link.builder().liveness_timeout(liveness).build().unwrap();
    let (mut peer, far) = RawPeer::connect(&server);
    let lease = server.lend(pattern(1, LEN)).unwrap();
    peer.request(lease.token().id());
    let mut reclaim = lease.reclaim(PATIENCE);
    for number in 1.. {
        // An empty frame, which shows that it lives.
        if number < 5 {
            peer.send(&[0, 0, 0, number, 0, 0, 0]);
        }
        if let Some(memory) = reclaim.wait_timeout(liveness / 5) {
            assert!(memory.unwrap() == pattern(1, LEN));
            break;
        }
    }
    let error = far.closed().wait().unwrap_err();
    assert!(
        error.to_string().contains("a lease that has ended"),
        "{error}"
    );
}

fn packets_that_break_the_rules_fail_only_their_connection(link: Link) {
    let pair = link.pair();
    let cases: [(&[u8], &str); 10] = [
        (b"\x0b\0\0\0", "was not on offer"),
        (b"\x0d\0\0\0", "had no targets"),
        // A message of 8,190 bytes, whose one part the peer offers to write.
        (
            b"\x0a\0\0\0\xfe\x1f\0\0\0\0\0\0\0\x02\0\0\xfe\x1f\0\0\0\0\0\0\0\0\x03\xfe\x1f\0\x80",
            "a body that is no push",
        ),
        (b"\x07\0data", "TLS records where none belong"),
        (b"\x0e\0", "a packet that cannot be read"),
        (b"\x03\0\0\0\0", "a packet that cannot be read"),
        (b"\x01\x20", "miscounted"),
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
