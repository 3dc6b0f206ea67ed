//! Sockets whose other end is not rivelet, or whose bytes are damaged on the way.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use rivelet::{Error, ErrorKind, Transport};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, assert_alive, connect, listen};

crate::tests! {
    foreign_server_is_named,
    damaged_and_cut_handshakes_say_which,
    strangers_never_fail_accept,
    silent_strangers_cannot_keep_a_client_out,
}

/// Dials a socket that `serve` attends to.
fn dial(link: Link, serve: impl FnOnce(TcpStream) + Send) -> Error {
    let port = TcpListener::bind("127.0.0.95:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| serve(port.accept().unwrap().0));
        let client = link
            .builder()
            .transports([Transport::Tcp, link.transport])
            .build()
            .unwrap();
        client
            .connect(port.local_addr().unwrap())
            .resolve()
            .unwrap_err()
    })
}

fn foreign_server_is_named(link: Link) {
    let error = dial(link, |mut socket| {
        socket.write_all(b"SSH-2.0-\x1b[31m\r\n").unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    });
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(
        error
            .to_string()
            .ends_with(r#"not a rivelet endpoint: its first bytes are "SSH-2.0-\x1b[31m\r\n""#),
        "{error}"
    );
}

/// Relays to `server`, and passes its first 60 bytes back through `spoil`, which says whether to go on.
fn relay(mut client: TcpStream, server: SocketAddr, spoil: fn(&mut [u8]) -> bool) {
    let mut server = TcpStream::connect(server).unwrap();
    let (mut from_client, mut to_server) =
        (client.try_clone().unwrap(), server.try_clone().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            std::io::copy(&mut from_client, &mut to_server)
                .map(|_| to_server.shutdown(Shutdown::Write))
        });
        let mut start = [0; 60];
        server.read_exact(&mut start).unwrap();
        let go_on = spoil(&mut start);
        client.write_all(&start).unwrap();
        if go_on {
            let _ = std::io::copy(&mut server, &mut client);
        }
        let _ = client.shutdown(Shutdown::Write);
    });
}

fn damaged_and_cut_handshakes_say_which(link: Link) {
    let listener = listen(&link.endpoint());
    let through =
        |spoil| dial(link, |client| relay(client, listener.local_addr(), spoil)).to_string();
    let damaged = through(|start| {
        start[50] ^= 1;
        true
    });
    assert!(damaged.contains("a TLS record was changed"), "{damaged}");
    let cut = through(|_| false);
    assert!(
        cut.contains("the handshake was cut short") && cut.contains("in the middle of a frame"),
        "{cut}"
    );
}

fn strangers_never_fail_accept(link: Link) {
    let pair = link.pair();
    let oversize = [&b"RIVELET\n"[..], &[0xff; 8]].concat();
    let with_body = [&b"RIVELET\n"[..], &[1, 0, 0, 0, 1, 0, 0, 0, 0, 0]].concat();
    for bytes in [
        &b""[..],
        b"GET / HTTP/1.1\r\n\r\n",
        b"RIVE",
        b"RIVELET\n\x04\0\0\0\0\0\0\0RVLH",
        &oversize,
        &with_body,
    ] {
        let mut stranger = TcpStream::connect(pair.listener.local_addr()).unwrap();
        stranger.write_all(bytes).unwrap();
        let _ = stranger.shutdown(Shutdown::Write);
        // It ends only when the listener hangs up.
        let _ = stranger.read_to_end(&mut Vec::new());
    }
    assert!(pair.listener.accept().wait_timeout(MOMENT).is_none());
    assert_alive(&pair.near, &pair.far);
}

fn silent_strangers_cannot_keep_a_client_out(link: Link) {
    let server = link
        .builder()
        .max_handshakes(4)
        .connect_timeout(std::time::Duration::MAX)
        .build()
        .unwrap();
    let listener = listen(&server);
    let _strangers =
        Vec::from_iter((0..20).map(|_| TcpStream::connect(listener.local_addr()).unwrap()));
    let (near, far) = connect(&link.endpoint(), &listener);
    assert_alive(&near, &far);
}
