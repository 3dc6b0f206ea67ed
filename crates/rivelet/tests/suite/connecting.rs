//! Handshakes, routes and listeners.

use std::time::Duration;

use rivelet::{Address, Endpoint, ErrorKind, ListenOptions, Reason, Transport};

use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, accept, assert_alive, closed_port, connect, listen, pattern, recv, silent_port,
};

crate::tests! {
    both_ends_agree_on_who_and_how,
    auto_picks_the_best_shared_transport,
    no_shared_transport_says_what_was_skipped,
    hellos_travel_and_a_filter_can_refuse,
    every_dial_point_is_tried,
    host_names_are_resolved,
    ipv6_works,
    bad_targets_say_what_is_wrong,
    silent_listener_times_out,
    dropped_listener_closes_the_port_but_not_connections,
    limits_refuse_connections_until_there_is_room,
    bad_settings_are_refused,
}

fn both_ends_agree_on_who_and_how(link: Link) {
    let (client, server) = (
        link.builder().max_message(1000).build().unwrap(),
        link.builder().window_messages(7).build().unwrap(),
    );
    let listener = listen(&server);
    let (near, far) = connect(&client, &listener);
    assert_eq!((near.peer_id(), far.peer_id()), (server.id(), client.id()));
    assert_eq!(
        (near.peer_addr(), near.local_addr()),
        (listener.local_addr(), far.peer_addr())
    );
    assert_eq!(
        (near.limits().max_message, near.limits().window_messages),
        (1000, 7)
    );
    assert_eq!((near.limits(), near.path()), (far.limits(), far.path()));
    if link.transport == Transport::Ucx {
        assert_eq!(near.path().to_string(), "ucx (posix, cma)");
    }
    // A connection keeps its endpoint alive.
    drop((client, server, listener));
    assert_alive(&near, &far);
}

fn auto_picks_the_best_shared_transport(link: Link) {
    let server = link.endpoint();
    let client = Endpoint::builder().transports([Transport::AUTO, &[link.transport]].concat());
    let (near, _far) = connect(&client.build().unwrap(), &listen(&server));
    assert_eq!(near.path().transport(), link.transport);
    let passed_over = near
        .path()
        .skipped()
        .iter()
        .any(|skipped| skipped.transport() == Transport::Shm);
    assert_eq!(
        passed_over,
        link.transport != Transport::Shm,
        "{}",
        near.path()
    );

    let (near, _far) = connect(
        &Endpoint::new().unwrap(),
        &listen(&Endpoint::new().unwrap()),
    );
    assert_eq!(near.path().transport(), Transport::Shm);
}

fn no_shared_transport_says_what_was_skipped(link: Link) {
    let other = if link.transport == Transport::Tcp {
        Transport::Shm
    } else {
        Transport::Tcp
    };
    let listener = listen(&Endpoint::builder().transports([other]).build().unwrap());
    let error = link
        .endpoint()
        .connect(listener.address())
        .resolve()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoRoute);
    let reason = format!(
        "{} skipped by the peer: it is not among the transports that it allows",
        link.transport
    );
    assert!(error.to_string().ends_with(&reason), "{error}");
    assert!(listener.accept().wait_timeout(MOMENT).is_none());
}

fn hellos_travel_and_a_filter_can_refuse(link: Link) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let inner = server.clone();
    let options = ListenOptions::new().hello("welcome").filter(move |hello| {
        // The filter runs without the endpoint's lock.
        drop(inner.lend(vec![0u8]).unwrap());
        match hello.bytes() {
            b"friend" => Ok(()),
            b"panic" => std::panic::resume_unwind(Box::new(())),
            _ => Err(Reason::new(403, "go\naway\x1b[2J")),
        }
    });
    let listener = server.listen_with("127.0.0.1:0", options).unwrap();
    let dial = |hello: &[u8]| client.connect(listener.address()).hello(hello).resolve();

    let error = dial(b"foe").unwrap_err();
    assert_eq!(
        (error.kind(), error.reason().unwrap()),
        (ErrorKind::Refused, &Reason::new(403, "go\naway\x1b[2J"))
    );
    assert!(
        error.to_string().ends_with(r"go\naway\u{1b}[2J (code 403)"),
        "{error}"
    );
    assert_eq!(dial(b"panic").unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(dial(&[0; 1025]).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(dial(b"friend").unwrap().peer_hello(), b"welcome");
    assert_eq!(accept(&listener).peer_hello(), b"friend");
}

fn every_dial_point_is_tried(link: Link) {
    let (server, (refusing, _kept)) = (link.endpoint(), closed_port());
    let (silent, _sockets) = silent_port();
    let wrong = listen(&link.endpoint());
    let points = [
        refusing,
        silent.into(),
        wrong.local_addr().into(),
        "127.0.0.1:0".parse().unwrap(),
    ];
    let listener = server
        .listen_with(
            "127.0.0.1:0",
            points
                .into_iter()
                .fold(ListenOptions::new(), ListenOptions::advertise),
        )
        .unwrap();
    let near = link
        .endpoint()
        .connect(listener.address())
        .timeout(Duration::from_secs(6))
        .resolve()
        .unwrap();
    assert_eq!(near.peer_addr(), listener.local_addr());
}

fn host_names_are_resolved(link: Link) {
    let listener = listen(&link.endpoint());
    let near = link
        .endpoint()
        .connect(format!("LocalHost:{}", listener.local_addr().port()))
        .resolve()
        .unwrap();
    assert_alive(&near, &accept(&listener));
}

fn ipv6_works(link: Link) {
    let (near, far) = connect(
        &link.endpoint(),
        &link.endpoint().listen("[::1]:0").unwrap(),
    );
    assert!(near.peer_addr().is_ipv6() && near.local_addr() == far.peer_addr());
    near.send(pattern(1, 1 << 20)).resolve().unwrap();
    assert!(recv(&far).payload() == pattern(1, 1 << 20));
}

fn bad_targets_say_what_is_wrong(link: Link) {
    let (client, (refusing, _kept)) = (link.endpoint(), closed_port());
    let text = Address::new(client.id(), [refusing.clone()])
        .unwrap()
        .to_string();
    let cases = [
        (
            refusing.to_string(),
            ErrorKind::Unreachable,
            "connection refused",
        ),
        (
            text[..text.len() - 3].to_owned(),
            ErrorKind::Invalid,
            "the rivelet address is cut short",
        ),
        (
            text.replace("3132372e", "3132382e"),
            ErrorKind::Invalid,
            "the rivelet address is damaged",
        ),
        (
            client.lend(vec![0u8]).unwrap().token().to_string(),
            ErrorKind::Invalid,
            "this is not a rivelet address",
        ),
        ("no-port".to_owned(), ErrorKind::Invalid, "is not HOST:PORT"),
    ];
    for (target, kind, words) in cases {
        let error = client.connect(target).resolve().unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(words),
            "{error:?}"
        );
    }
}

fn silent_listener_times_out(link: Link) {
    let (silent, _sockets) = silent_port();
    let client = link.endpoint();
    let error = client
        .connect(silent)
        .timeout(MOMENT)
        .resolve()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    // An attempt that is dropped leaves nothing for a shutdown to wait for.
    assert!(client.connect(silent).wait_timeout(MOMENT).is_none());
    assert_eq!(client.shutdown(Duration::MAX).resolve().failed, 0);
}

fn dropped_listener_closes_the_port_but_not_connections(link: Link) {
    let pair = link.pair();
    let address = pair.listener.address().clone();
    let never_accepted = pair.client.connect(&address).resolve().unwrap();
    drop(pair.listener);
    assert_eq!(
        never_accepted.closed().resolve().unwrap_err().kind(),
        ErrorKind::Aborted
    );
    // Another test may have taken the port since.
    let refusal = pair.client.connect(&address).timeout(4 * MOMENT).resolve();
    assert!(refusal.is_err());
    assert_alive(&pair.near, &pair.far);
}

fn limits_refuse_connections_until_there_is_room(link: Link) {
    let server = link
        .builder()
        .max_connections(2)
        .accept_backlog(1)
        .build()
        .unwrap();
    let (client, listener) = (link.endpoint(), listen(&server));
    let refusal = || client.connect(listener.address()).resolve().unwrap_err();
    let first = client.connect(listener.address()).resolve().unwrap();
    assert!(
        refusal()
            .to_string()
            .ends_with("1 connections waiting to be accepted")
    );
    let (far, _second) = (accept(&listener), connect(&client, &listener));
    assert_eq!(refusal().kind(), ErrorKind::Limit);
    first.close().resolve().unwrap();
    far.closed().resolve().unwrap();
    let (near, far) = connect(&client, &listener);
    assert_alive(&near, &far);
}

fn bad_settings_are_refused(link: Link) {
    let base = link.builder();
    for builder in [
        base.clone().transports([]),
        base.clone().window_bytes(0),
        base.clone().service_level(16),
        base.liveness_timeout(Duration::ZERO),
    ] {
        assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::Invalid);
    }
    let pair = link.pair_with(|builder| {
        builder
            .liveness_timeout(Duration::MAX)
            .connect_timeout(Duration::MAX)
            .max_message(usize::MAX)
            .window_bytes(usize::MAX)
    });
    assert_alive(&pair.near, &pair.far);
    let taken = pair.client.listen(pair.listener.local_addr()).unwrap_err();
    assert!(
        taken.to_string().contains("Address already in use"),
        "{taken}"
    );
}
