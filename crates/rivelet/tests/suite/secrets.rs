//! Who gets in when there is a shared secret.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, io, thread};

use rivelet::{Address, Builder, Credentials, Endpoint, ErrorKind, ListenOptions};
use socket2::{Domain, Socket, Type};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, accept, assert_alive, connect, eventually, listen};
use crate::relay::{Relay, read_frame};

crate::tests! {
    secret_from_a_file_matches_however_it_was_saved,
    unusable_secret_says_what_is_wrong,
    wrong_or_missing_secret_is_refused_before_the_filter,
    no_secret_hello_or_fabric_address_travels_in_the_clear,
    listener_with_another_secret_does_not_end_the_dial,
    strangers_who_never_prove_cannot_keep_a_client_out,
    flood_of_strangers_does_not_push_a_slow_client_out,
    stalled_handshakes_end_at_the_deadline,
    rotating_the_secret_drops_no_connection,
    listening_beyond_loopback_needs_credentials_or_consent,
}

const SECRET: &str = "correct horse battery staple";
const OTHER: &str = "correct horse, wrong battery";

pub(crate) fn knowing(link: Link) -> Builder {
    link.builder().secret(SECRET).connect_timeout(Duration::MAX)
}

fn secret_from_a_file_matches_however_it_was_saved(link: Link) {
    let listener = listen(&knowing(link).build().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    for (start, end) in [("", ""), ("", "\n"), ("\u{feff}", "\r\n")] {
        fs::write(&file, format!("{start}{SECRET}{end}")).unwrap();
        let builder = link.builder().secret_file(&file).unwrap();
        assert!(format!("{builder:?}").contains("Some(Ok(Credentials(<hidden>)))"));
        let (near, far) = connect(&builder.build().unwrap(), &listener);
        assert_eq!(near.path().transport(), link.transport);
        assert_alive(&near, &far);
    }
}

fn unusable_secret_says_what_is_wrong(link: Link) {
    let cases = [
        (
            "/dev/null",
            r#"cannot use the file "/dev/null": the secret is empty"#,
        ),
        ("/dev/zero", "the secret is over the limit of 4096 bytes"),
        ("/", r#"cannot read the secret file "/": Is a directory"#),
    ];
    for (path, words) in cases {
        let error = link.builder().secret_file(path).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    for (secret, words) in [("\n", "is empty"), ("hunter2", "is shorter than 16 bytes")] {
        let error = link.builder().secret(secret).build().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(words),
            "{error}"
        );
    }
}

fn wrong_or_missing_secret_is_refused_before_the_filter(link: Link) {
    let (open, other) = (link.builder(), link.builder().secret(OTHER));
    let cases = [
        (
            other,
            knowing(link),
            "the dialler's secret is not the listener's",
        ),
        (open.clone(), knowing(link), "the dialler has none"),
        (knowing(link), open, "the listener has none"),
    ];
    for (client, server, words) in cases {
        let (server, asked) = (server.build().unwrap(), Arc::new(AtomicUsize::new(0)));
        let count = asked.clone();
        let options = ListenOptions::new().filter(move |_| {
            count.fetch_add(1, SeqCst);
            Ok(())
        });
        let listener = server.listen_with("127.0.0.1:0", options).unwrap();
        let dial = client.build().unwrap().connect(listener.address());
        let error = dial.resolve().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unauthenticated && error.to_string().contains(words),
            "{error:?}"
        );
        assert_eq!(
            io::Error::from(error).kind(),
            io::ErrorKind::PermissionDenied
        );
        eventually(|| server.stats().refused_handshakes.unauthenticated == 1);
        assert_eq!(asked.load(SeqCst), 0);
        assert!(listener.accept().wait_timeout(MOMENT).is_none());
    }
}

fn no_secret_hello_or_fabric_address_travels_in_the_clear(link: Link) {
    let options = ListenOptions::new().hello("members only");
    let server = knowing(link).build().unwrap();
    let listener = server.listen_with("127.0.0.1:0", options).unwrap();
    for (secret, is_right) in [(SECRET, true), (OTHER, false)] {
        let relay = Relay::new(link, listener.local_addr());
        let client = knowing(link).secret(secret).build().unwrap();
        let near = client.connect(relay.address).resolve();
        assert_eq!(near.is_ok(), is_right);
        near.iter()
            .for_each(|near| assert_alive(near, &accept(&listener)));
        let private: [&[u8]; 4] = [b"horse", b"members only", b"RVLW", b"RVLQ"];
        assert!(relay.has_seen(b"credentials") && !private.iter().any(|it| relay.has_seen(it)));
    }
}

fn listener_with_another_secret_does_not_end_the_dial(link: Link) {
    let server = knowing(link).build().unwrap();
    let wrong = listen(&link.builder().secret(OTHER).build().unwrap());
    let listener = listen(&server);
    let points = [&wrong, &listener].map(|port| port.address().dial_points().to_vec());
    let address = Address::new(server.id(), points.concat()).unwrap();
    let client = knowing(link).build().unwrap();
    let near = client.connect(address).resolve().unwrap();
    assert_eq!(near.peer_addr(), listener.local_addr());
}

/// What a dialler that claims to have a secret sends first on TCP.
pub(crate) fn recorded_hello() -> Vec<u8> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Endpoint::builder().secret(OTHER).build().unwrap();
    let dial = client.connect(port.local_addr().unwrap());
    let dialling = thread::spawn(|| dial.wait().unwrap_err());
    let (mut socket, mut hello) = (port.accept().unwrap().0, vec![0; 8]);
    socket.read_exact(&mut hello).unwrap();
    // The opening, and then the start of TLS.
    hello.extend([(); 2].map(|()| read_frame(&mut socket).unwrap()).concat());
    drop(socket);
    dialling.join().unwrap();
    hello
}

/// Connects from `host`, says `hello` and waits for the start of an answer.
fn greet(host: [u8; 4], server: SocketAddr, hello: &[u8]) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((host, 0)).into()).unwrap();
    socket.connect(&server.into()).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(hello).unwrap();
    stream.read_exact(&mut [0; 9]).unwrap();
    stream
}

fn strangers_who_never_prove_cannot_keep_a_client_out(link: Link) {
    let server = knowing(link).max_handshakes(4).build().unwrap();
    let (listener, hello) = (listen(&server), recorded_hello());
    let _strangers = [(); 20].map(|()| greet([127, 0, 0, 1], listener.local_addr(), &hello));
    let (near, far) = connect(&knowing(link).build().unwrap(), &listener);
    assert_alive(&near, &far);
    assert_eq!(server.stats().refused_handshakes.at_limit, 17);
}

fn flood_of_strangers_does_not_push_a_slow_client_out(link: Link) {
    let server = knowing(link).max_handshakes(4).build().unwrap();
    let (listener, hello) = (listen(&server), recorded_hello());
    let (port, client) = (listener.local_addr(), knowing(link).build().unwrap());
    let relay = Relay::new(link, port);
    relay.hold_proof(true);
    let dial = client.connect(relay.address);
    let dialling = thread::spawn(|| dial.resolve().unwrap());
    eventually(|| relay.is_holding());

    // Silent ones from the client's own host, and ones that greet from another.
    let _strangers = [(); 20].map(|()| {
        let silent = TcpStream::connect(port).unwrap();
        (silent, greet([127, 0, 0, 2], port, &hello))
    });
    assert!(server.stats().refused_handshakes.at_limit >= 17);
    relay.hold_proof(false);
    assert_alive(&dialling.join().unwrap(), &accept(&listener));
}

fn stalled_handshakes_end_at_the_deadline(link: Link) {
    let server = knowing(link).connect_timeout(MOMENT).build().unwrap();
    let (listener, hello) = (listen(&server), recorded_hello());
    let stall = |bytes: &[u8]| {
        let mut stranger = TcpStream::connect(listener.local_addr()).unwrap();
        let _ = stranger.write_all(bytes);
        // It ends only when the listener hangs up.
        let _ = stranger.read_to_end(&mut Vec::new());
    };
    stall(b"");
    assert_eq!(server.stats().refused_handshakes, Default::default());
    // On a busy machine the deadline can pass before the bytes are written.
    for bytes in [&hello[..20], &hello] {
        let before = server.stats().refused_handshakes.timed_out;
        eventually(|| {
            stall(bytes);
            server.stats().refused_handshakes.timed_out > before
        });
    }
}

fn rotating_the_secret_drops_no_connection(link: Link) {
    let [old, new] = [SECRET, OTHER].map(|secret| Credentials::secret(secret).unwrap());
    let pair = link.pair_with(|builder| builder.credentials(old.clone()));
    let is_let_in = |credentials: &Credentials| {
        pair.client.set_credentials(credentials.clone()).unwrap();
        let dialled = pair.client.connect(pair.listener.address()).resolve();
        assert_alive(&pair.near, &pair.far);
        dialled.is_ok()
    };
    assert_eq!([&old, &new].map(is_let_in), [true, false]);
    let both = old.clone().also_accepting(new.clone()).unwrap();
    pair.server.set_credentials(both).unwrap();
    assert_eq!([&old, &new].map(is_let_in), [true, true]);
    pair.server.set_credentials(new.clone()).unwrap();
    assert_eq!([&old, &new].map(is_let_in), [false, true]);

    let many = (0..8).try_fold(old, |all, _| all.also_accepting(new.clone()));
    assert_eq!(
        many.unwrap_err().to_string(),
        "an endpoint accepts at most 8 secrets"
    );
}

fn listening_beyond_loopback_needs_credentials_or_consent(link: Link) {
    // No host has this address, so getting as far as binding it opens no port.
    const ELSEWHERE: &str = "192.0.2.254:0";
    let confined = link.endpoint();
    for address in ["0.0.0.0:0", "[::]:0", ELSEWHERE] {
        let error = confined.listen(address).unwrap_err();
        let ways_out = "credentials (a secret or a certificate), or set admit_anyone";
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().ends_with(ways_out),
            "{error}"
        );
    }
    confined
        .set_credentials(Credentials::secret(SECRET).unwrap())
        .unwrap();
    for endpoint in [confined, link.builder().admit_anyone(true).build().unwrap()] {
        assert_eq!(
            endpoint.listen(ELSEWHERE).unwrap_err().kind(),
            ErrorKind::Io
        );
    }
}
