//! Someone on the path of a TCP connection, who changes what the dialler sends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rivelet::{ErrorKind, Span};

use crate::executor::Resolve;
use crate::fixture::{Link, PATIENCE, accept, assert_alive, begun, connect, listen, recv};
use crate::relay::read_frame;
use crate::secrets::{knowing, recorded_hello};

crate::tests! {
    tampering_ends_the_connection_and_delivers_nothing,
    changed_push_leaves_lent_memory_alone,
    strangers_get_key_exchanges_at_a_bounded_rate,
}

/// Takes the next two frames, and gives what is sent in their place.
type Tamper = fn([Vec<u8>; 2]) -> Vec<u8>;

const BAD_RECORD: &str = "a TLS record was changed, repeated, reordered or cut";

fn change([mut first, second]: [Vec<u8>; 2]) -> Vec<u8> {
    first[20] ^= 1;
    [first, second].concat()
}

/// It tampers once, when it has been told how, and then ends the stream.
fn relay(server: SocketAddr) -> (SocketAddr, Arc<OnceLock<Tamper>>) {
    let (port, tamper) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::<OnceLock<Tamper>>::default(),
    );
    let (address, how) = (port.local_addr().unwrap(), tamper.clone());
    thread::spawn(move || {
        let (client, server) = (
            port.accept().unwrap().0,
            TcpStream::connect(server).unwrap(),
        );
        let (mut client, mut server) = (&client, &server);
        thread::scope(|scope| {
            scope.spawn(move || std::io::copy(&mut server, &mut client));
            std::io::copy(&mut client.take(8), &mut server).unwrap();
            while let Ok(frame) = read_frame(client) {
                if let Some(tamper) = how.get() {
                    server
                        .write_all(&tamper([frame, read_frame(client).unwrap()]))
                        .unwrap();
                    break;
                }
                server.write_all(&frame).unwrap();
            }
            let _ = server.shutdown(Shutdown::Write);
        });
    });
    (address, tamper)
}

fn tampering_ends_the_connection_and_delivers_nothing(link: Link) {
    let cases: [(Tamper, &[&str], &str); 6] = [
        (change, &[], BAD_RECORD),
        (|[first, _]| first.repeat(2), &["first"], BAD_RECORD),
        (|[first, second]| [second, first].concat(), &[], BAD_RECORD),
        (|[_, second]| second, &[], BAD_RECORD),
        (
            |[first, _]| first[..first.len() - 1].to_vec(),
            &[],
            "in the middle of a frame",
        ),
        // A message as a trusted network carries it.
        (
            |_| b"\x0e\0\0\0\0\0\0\0\0\x01\0\0\0\x01\0\0\0\0\x02\0hi".to_vec(),
            &[],
            "a frame came in the clear",
        ),
    ];
    let quiet = link.builder().liveness_timeout(Duration::MAX);
    let [client, server] = [(); 2].map(|()| quiet.clone().build().unwrap());
    let listener = listen(&server);
    for (how, delivered, words) in cases {
        let (address, tamper) = relay(listener.local_addr());
        let (near, far) = (
            client.connect(address).resolve().unwrap(),
            accept(&listener),
        );
        near.ping().resolve().unwrap();
        assert_alive(&near, &far);
        tamper.set(how).unwrap();
        for text in ["first", "second"] {
            near.send(text).resolve().unwrap();
        }
        for text in delivered {
            assert_eq!(recv(&far).payload(), text.as_bytes());
        }
        let error = far.recv().resolve().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_ne!(error.kind(), ErrorKind::Closed);
        let told = near.closed().resolve().unwrap_err().to_string();
        assert!(
            words != BAD_RECORD || told.contains("on its way to the peer"),
            "{told}"
        );
    }
}

fn changed_push_leaves_lent_memory_alone(link: Link) {
    let quiet = link.builder().liveness_timeout(Duration::MAX);
    let [client, server] = [(); 2].map(|()| quiet.clone().build().unwrap());
    let listener = listen(&server);
    let (address, tamper) = relay(listener.local_addr());
    let (near, far) = (
        client.connect(address).resolve().unwrap(),
        accept(&listener),
    );
    near.ping().resolve().unwrap();
    let lease = server.lend_mut(vec![0u8; 10_000]).unwrap();

    // The request's head is left intact, and only its last byte of data is changed.
    let change_end: Tamper = |[mut first, _]| {
        *first.iter_mut().nth_back(17).unwrap() ^= 1;
        first
    };
    tamper.set(change_end).unwrap();
    let push = begun(client.push_from(lease.token(), vec![7u8; 10_000], [Span::new(0, 0, 10_000)]));
    near.send("after it").resolve().unwrap();
    assert!(
        far.recv()
            .resolve()
            .unwrap_err()
            .to_string()
            .contains(BAD_RECORD)
    );
    push.resolve().unwrap_err();
    assert!(lease.reclaim(PATIENCE).resolve().unwrap() == [0; 10_000]);
}

/// The limit is a burst of 256 and then 1,000 a second. Only a lower bound on the time is asserted.
fn strangers_get_key_exchanges_at_a_bounded_rate(link: Link) {
    let (listener, hello) = (listen(&knowing(link).build().unwrap()), recorded_hello());
    let start = Instant::now();
    for _ in 0..12 {
        let strangers = [(); 64].map(|()| {
            let mut stranger = TcpStream::connect(listener.local_addr()).unwrap();
            stranger.write_all(&hello).map(|()| stranger).unwrap()
        });
        for mut stranger in strangers {
            stranger.read_exact(&mut [0; 100]).unwrap();
        }
    }
    assert!(start.elapsed() >= Duration::from_millis(12 * 64 - 256));
    let (near, far) = connect(&knowing(link).build().unwrap(), &listener);
    assert_alive(&near, &far);
}
