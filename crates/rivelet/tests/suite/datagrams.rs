//! What holds only for a link on UDP.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use rivelet::{Endpoint, ErrorKind, Transport};
use rivelet_rudp::{Config, Connection, Identity};

use crate::child::Child;
use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, assert_alive, connect, eventually, listen, pattern, recv};
use crate::relay::contains;

crate::tests! {
    many_peers_share_one_socket,
    killed_client_gets_back_in_from_the_same_port,
    waiting_sender_notices_a_death_without_heartbeats,
    stray_datagrams_are_counted_and_draw_nothing_larger,
    stranger_cannot_fill_a_window_with_early_packets,
    port_can_be_listened_on_again_while_its_connections_live,
    handshake_on_udp_can_lead_to_a_fabric,
    resends_and_round_trips_are_counted,
}

fn many_peers_share_one_socket(link: Link) {
    let (client, listener) = (link.endpoint(), listen(&link.endpoint()));
    let pairs = Vec::from_iter((0..100).map(|_| connect(&client, &listener)));
    for (seed, (near, _)) in (0..).zip(&pairs) {
        assert_eq!(
            (near.local_addr(), near.peer_addr()),
            (pairs[0].0.local_addr(), listener.local_addr())
        );
        near.send(pattern(seed, 100_000)).resolve().unwrap();
    }
    assert!(
        (0..)
            .zip(&pairs)
            .all(|(seed, (_, far))| recv(far).payload() == pattern(seed, 100_000))
    );
}

fn killed_client_gets_back_in_from_the_same_port(link: Link) {
    let server = link.builder().liveness_timeout(Duration::MAX);
    // On IPv4 another test could take the port in between.
    let listener = server.build().unwrap().listen("[::1]:0").unwrap();
    let (mut first, old) = Child::client(link, "from-[::1]:0", &listener);
    first.kill();
    let (_second, new) = Child::client(link, &format!("from-{}", old.peer_addr()), &listener);
    assert_eq!(new.peer_addr(), old.peer_addr());
    assert_eq!(
        old.ping().resolve().unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    new.ping().resolve().unwrap();
}

fn waiting_sender_notices_a_death_without_heartbeats(link: Link) {
    let listener = listen(
        &link
            .builder()
            .window_messages(1)
            .liveness_timeout(Duration::MAX)
            .build()
            .unwrap(),
    );
    let (mut child, far) = Child::client(link, "idle", &listener);
    far.send("unread").resolve().unwrap();
    let mut waiting = far.send("no credit");
    assert!(waiting.wait_timeout(MOMENT).is_none());
    child.kill();
    let error = waiting.resolve().unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("nothing has the peer's UDP port"),
        "{error}"
    );
}

fn stray_datagrams_are_counted_and_draw_nothing_larger(link: Link) {
    let pair = link.pair();
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    stranger.connect(pair.listener.local_addr()).unwrap();
    stranger.set_read_timeout(Some(MOMENT)).unwrap();
    let stale = |len: u8| {
        [
            &[0, 3, 1, 2][..],
            &[0; 11],
            &[len],
            &[0; 4],
            &vec![7; len.into()],
        ]
        .concat()
    };
    let short_request = [&[0, 0x81][..], &[0; 18], b"RVLU", &[1; 60]].concat();
    let before = pair.server.stats().dropped_datagrams;
    for datagram in [
        vec![],
        vec![0; 19],
        pattern(1, 3000),
        short_request,
        stale(8),
        stale(9),
    ] {
        stranger.send(&datagram).unwrap();
    }
    eventually(|| pair.server.stats().dropped_datagrams == before + 6);
    // Only the last is large enough to be told that there is no such connection.
    assert_eq!(
        Vec::from_iter(std::iter::from_fn(|| stranger.recv(&mut [0; 2000]).ok())),
        [28]
    );
    assert!(pair.listener.accept().wait_timeout(MOMENT).is_none());
    assert_alive(&pair.near, &pair.far);
}

fn stranger_cannot_fill_a_window_with_early_packets(link: Link) {
    let server = link
        .builder()
        .connect_timeout(Duration::MAX)
        .build()
        .unwrap();
    let (listener, socket) = (listen(&server), UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.connect(listener.local_addr()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let identity = Identity::from_random([1; 16]);
    let mut stranger = Connection::connect(Instant::now(), Config::default(), identity);
    stranger.send(&[b"withheld"]).unwrap();
    (0..16).for_each(|_| stranger.send(&[&[0; 50_000]]).unwrap());

    let (mut buffer, mut sent) = ([0; Config::MAX_DATAGRAM], 0);
    eventually(|| {
        let now = Instant::now();
        while let Ok(len) = socket.recv(&mut buffer) {
            stranger.handle_datagram(now, &buffer[..len]);
        }
        stranger.handle_timeout(now);
        while let Some(len) = stranger.poll_transmit(now, &mut buffer) {
            if !contains(&buffer[..len], b"withheld") {
                sent += socket.send(&buffer[..len]).unwrap();
            }
        }
        sent > 256 << 10 && server.stats().dropped_datagrams > 0
    });
    assert_eq!(server.stats().refused_handshakes, Default::default());
    let (near, far) = connect(&link.endpoint(), &listener);
    near.send(pattern(1, 1 << 20)).resolve().unwrap();
    assert!(recv(&far).payload() == pattern(1, 1 << 20));
}

fn port_can_be_listened_on_again_while_its_connections_live(link: Link) {
    // An address of its own keeps other tests from taking the port in between.
    let (client, server) = (link.endpoint(), link.endpoint());
    let listener = server.listen("127.0.0.94:0").unwrap();
    let (address, (near, far)) = (listener.local_addr(), connect(&client, &listener));
    drop(listener);
    assert_eq!(
        client.connect(address).resolve().unwrap_err().kind(),
        ErrorKind::Unreachable
    );
    let again = server.listen(address).unwrap();
    connect(&client, &again).0.ping().resolve().unwrap();
    assert_alive(&near, &far);
}

fn handshake_on_udp_can_lead_to_a_fabric(link: Link) {
    let [client, server] = [(); 2].map(|()| {
        Endpoint::builder()
            .transports([Transport::Shm, link.transport])
            .build()
            .unwrap()
    });
    let (near, far) = connect(&client, &listen(&server));
    assert_eq!(near.path().transport(), Transport::Shm);
    near.send(pattern(1, 1 << 20)).resolve().unwrap();
    near.close().resolve().unwrap();
    assert!(recv(&far).payload() == pattern(1, 1 << 20));
    far.closed().resolve().unwrap();
}

fn resends_and_round_trips_are_counted(link: Link) {
    let endpoint = link
        .builder()
        .liveness_timeout(Duration::MAX)
        .build()
        .unwrap();
    let listener = listen(&endpoint);
    let (child, far) = Child::client(link, "idle", &listener);
    eventually(|| far.stats().rtt.is_some());
    child.stop();
    let before = far.stats().traffic.resent_bytes;
    far.send("unacknowledged").resolve().unwrap();
    eventually(|| far.stats().traffic.resent_bytes > before);
    far.abort(Default::default());
    assert!(endpoint.stats().traffic.resent_bytes > before);
}
