//! What others can see of a connection, and who a peer is known to be.

use rivelet::{Address, Connection, Endpoint, ErrorKind, ListenOptions, Span, Transport};

use crate::executor::Resolve;
use crate::fixture::{Link, PATIENCE, accept, assert_alive, connect, listen, recv};
use crate::relay::Relay;

crate::tests! {
    path_sees_markers_only_on_a_trusted_network,
    one_side_cannot_bring_about_plain_text,
    admitted_peer_cannot_take_anothers_transfers,
}

pub(crate) const HELLO: &str = "marker of a hello";
/// Those of a small and a large message, a pull and a push.
pub(crate) const MARKERS: [&str; 4] = [
    "marker: small",
    "marker: large",
    "marker: pull",
    "marker: push",
];

/// Sends each of [`MARKERS`], and returns the secret part of a token that was used.
pub(crate) fn send_markers(ends: [(&Endpoint, &Connection); 2]) -> [u8; 16] {
    let [(client, near), (server, far)] = ends;
    // Large enough that RDMA moves them in place.
    let [_, large, pull, push] = MARKERS.map(|marker| marker.repeat(24_000).into_bytes());
    for message in [MARKERS[0].into(), large] {
        near.send(message.clone()).resolve().unwrap();
        assert!(recv(far).payload() == message);
    }
    let source = server.lend(pull.clone()).unwrap();
    assert!(client.pull(source.token()).resolve().unwrap() == pull);
    let target = server.lend_mut(vec![0u8; push.len()]).unwrap();
    let whole = [Span::new(0, 0, push.len() as u64)];
    client
        .push_from(target.token(), push.clone(), whole)
        .resolve()
        .unwrap();
    assert!(target.reclaim(PATIENCE).resolve().unwrap() == push);
    source.token().id().to_bytes()
}

fn path_sees_markers_only_on_a_trusted_network(link: Link) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let listener = server
        .listen_with("127.0.0.1:0", ListenOptions::new().hello(HELLO))
        .unwrap();
    let relay = Relay::new(link, listener.local_addr());
    let near = client
        .connect(relay.address)
        .hello(HELLO)
        .resolve()
        .unwrap();
    let token = send_markers([(&client, &near), (&server, &accept(&listener))]);

    let is_relayed = matches!(link.transport, Transport::Tcp | Transport::Rudp);
    let is_seen = is_relayed && link.is_plain;
    assert_eq!(
        MARKERS.map(|it| relay.has_seen(it.as_bytes())),
        [is_seen; 4]
    );
    assert_eq!(relay.has_seen(&token), is_seen);
    assert!(!relay.has_seen(HELLO.as_bytes()));
}

fn one_side_cannot_bring_about_plain_text(link: Link) {
    for trusts in [[true, false], [false, true]] {
        let [client, server] = trusts.map(|it| link.builder().trusted_network(it).build().unwrap());
        let (near, far) = connect(&client, &listen(&server));
        assert_alive(&near, &far);
        let is_encrypted = Link::from(link.transport).is_encrypted();
        assert_eq!(
            [near, far].map(|end| end.path().is_encrypted()),
            [is_encrypted; 2]
        );
    }
}

fn admitted_peer_cannot_take_anothers_transfers(link: Link) {
    let member = || {
        link.builder()
            .secret("one secret for all three")
            .build()
            .unwrap()
    };
    let (client, owner, thief) = (member(), member(), member());
    let lease = owner.lend_mut(vec![0u8; 6]).unwrap();
    let push = || {
        client
            .push_from(lease.token(), b"parcel".to_vec(), [Span::new(0, 0, 6)])
            .resolve()
    };

    // It hands out an address that names the owner, and it connects later than the owner does.
    let trap = listen(&thief);
    let forged = Address::new(owner.id(), trap.address().dial_points().to_vec()).unwrap();
    assert_eq!(
        client.connect(forged).resolve().unwrap_err().kind(),
        ErrorKind::Restarted
    );
    let listener = listen(&client);
    let (_, of_thief) = &connect(&thief, &listener);
    assert_eq!(push().unwrap_err().kind(), ErrorKind::NotConnected);
    let (_of_owner, newest) = (connect(&owner, &listener), connect(&thief, &listener));
    push().unwrap();
    assert_eq!(lease.reclaim(PATIENCE).resolve().unwrap(), b"parcel");
    for connection in [of_thief, &newest.1] {
        assert_eq!(connection.peer_id(), thief.id());
        assert_eq!(connection.stats().traffic.transfer_bytes_sent, 0);
    }
}
