//! The counters.

use std::io::Write;
use std::net::TcpStream;

use rivelet::{Address, Incarnation, ListenOptions, Message, Reason, Span, Transport};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, connect, eventually, listen, pattern, recv};

crate::tests! {
    traffic_is_counted_and_outlives_its_connection,
    time_without_credit_is_counted,
    refusals_are_counted_by_cause,
    only_a_path_worse_than_the_host_could_give_is_a_fallback,
    live_connections_are_listed,
}

fn traffic_is_counted_and_outlives_its_connection(link: Link) {
    let pair = link.pair();
    for len in [10, 70_000] {
        pair.near
            .send(Message::new("head", pattern(1, len)))
            .resolve()
            .unwrap();
        recv(&pair.far);
    }
    let lease = pair.far.lend_mut(pattern(1, 100_000)).unwrap();
    pair.client.pull(lease.token()).resolve().unwrap();
    let push = pair
        .client
        .push_from(lease.token(), vec![1; 50], [Span::new(0, 0, 50)]);
    push.resolve().unwrap();
    pair.near.ping().resolve().unwrap();
    assert!(pair.near.stats().rtt.is_some_and(|rtt| !rtt.is_zero()));

    let counts = |traffic: rivelet::Traffic| {
        [
            (
                traffic.messages_sent,
                traffic.bytes_sent,
                traffic.transfer_bytes_sent,
            ),
            (
                traffic.messages_received,
                traffic.bytes_received,
                traffic.transfer_bytes_received,
            ),
        ]
    };
    let (out, back) = ((2, 70_018, 50), (0, 0, 100_000));
    assert_eq!(counts(pair.near.stats().traffic), [out, back]);
    assert_eq!(counts(pair.far.stats().traffic), [back, out]);

    let live = pair.client.stats();
    assert_eq!((live.connections, counts(live.traffic)), (1, [out, back]));
    assert!(live.pool_bytes >= 100_000 && live.traffic.stalled.is_zero());
    assert!(live.pinned_bytes > 0 || link.transport != Transport::Verbs);
    pair.near.close().resolve().unwrap();
    drop(pair.near);
    let gone = pair.client.stats();
    assert_eq!((gone.connections, counts(gone.traffic)), (0, [out, back]));
}

fn time_without_credit_is_counted(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(1));
    pair.near.send("first").resolve().unwrap();
    let mut second = pair.near.send("second");
    assert!(second.wait_timeout(MOMENT).is_none());
    eventually(|| pair.near.stats().traffic.stalled >= MOMENT);
    recv(&pair.far);
    second.resolve().unwrap();

    let stalled = pair.near.stats().traffic.stalled;
    assert!(stalled >= MOMENT);
    assert_eq!(
        pair.client.stats().traffic.stalled,
        stalled,
        "it is still counting"
    );
}

fn refusals_are_counted_by_cause(link: Link) {
    let (client, server) = (
        link.endpoint(),
        link.builder().max_connections(1).build().unwrap(),
    );
    let options = ListenOptions::new().filter(|hello| match hello.bytes() {
        [] => Ok(()),
        _ => Err(Reason::default()),
    });
    let listener = server.listen_with("127.0.0.1:0", options).unwrap();
    let expect = |counts: [u64; 4]| {
        eventually(|| {
            let refused = server.stats().refused_handshakes;
            [
                refused.turned_away,
                refused.restarted,
                refused.protocol,
                refused.at_limit,
            ] == counts
        })
    };

    client
        .connect(listener.address())
        .hello("unwelcome")
        .resolve()
        .unwrap_err();
    expect([1, 0, 0, 0]);
    let earlier = Address::new(
        Incarnation::new(1),
        listener.address().dial_points().to_vec(),
    );
    client.connect(earlier.unwrap()).resolve().unwrap_err();
    expect([1, 1, 0, 0]);
    let mut stranger = TcpStream::connect(listener.local_addr()).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    expect([1, 1, 1, 0]);
    let _only = connect(&client, &listener);
    client.connect(listener.address()).resolve().unwrap_err();
    expect([1, 1, 1, 1]);
}

fn only_a_path_worse_than_the_host_could_give_is_a_fallback(link: Link) {
    let (own, listener) = (link.transport, listen(&link.endpoint()));
    // The listener allows none of the others.
    let possible = if own == Transport::Shm {
        Transport::Ucx
    } else {
        Transport::Shm
    };
    let mut cases = vec![([possible, own], 1), ([own, possible], 0)];
    if own != Transport::Verbs {
        let has_device = rivelet_core::sysfs::RdmaDevice::all()
            .iter()
            .any(|it| !it.ports().is_empty());
        cases.push(([Transport::Verbs, own], usize::from(has_device)));
    }
    for (order, fallbacks) in cases {
        let client = link.builder().transports(order).build().unwrap();
        let (near, _far) = connect(&client, &listener);
        assert_eq!(
            (near.stats().fallbacks, client.stats().fallbacks),
            (fallbacks, fallbacks as u64),
            "{order:?}"
        );
    }
}

fn live_connections_are_listed(link: Link) {
    let pair = link.pair();
    let (second, _far) = connect(&pair.client, &pair.listener);
    second.send("five!").resolve().unwrap();
    assert_eq!(pair.client.connections().len(), 2);
    pair.near.close().resolve().unwrap();
    eventually(|| pair.client.connections().len() == 1);
    let [listed] = &pair.client.connections()[..] else {
        panic!("one is live")
    };
    assert_eq!(
        (
            listed.peer_id,
            listed.local_addr,
            &listed.path,
            listed.stats.traffic.bytes_sent
        ),
        (pair.server.id(), second.local_addr(), second.path(), 5)
    );
}
