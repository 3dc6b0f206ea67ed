//! Someone on the path of one control link, who records it and can hold the dialler's proof back.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use rivelet::Transport;

use crate::fixture::{Link, MOMENT, eventually};

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    tap: Arc<Tap>,
}

#[derive(Default)]
struct Tap {
    seen: Mutex<Vec<u8>>,
    holds_proof: AtomicBool,
}

pub(crate) fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

impl Tap {
    fn record(&self, bytes: &[u8]) {
        self.seen.lock().unwrap().extend(bytes);
    }

    fn holds(&self, bytes: &[u8]) -> bool {
        self.holds_proof.load(SeqCst) && contains(bytes, b"proof")
    }
}

impl Relay {
    pub(crate) fn new(link: Link, server: SocketAddr) -> Self {
        let tap = Arc::default();
        let address = match link.transport {
            Transport::Rudp => relay_datagrams(server, Arc::downgrade(&tap)),
            _ => relay_stream(server, Arc::clone(&tap)),
        };
        Self { address, tap }
    }

    pub(crate) fn hold_proof(&self, hold: bool) {
        self.tap.holds_proof.store(hold, SeqCst);
    }

    pub(crate) fn has_seen(&self, part: &[u8]) -> bool {
        contains(&self.tap.seen.lock().unwrap(), part)
    }
}

fn relay_stream(server: SocketAddr, tap: Arc<Tap>) -> SocketAddr {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap();
    let pump = move |mut from: &TcpStream, mut to: &TcpStream| {
        let mut buffer = [0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            tap.record(&buffer[..len]);
            eventually(|| !tap.holds(&buffer[..len]));
            let _ = to.write_all(&buffer[..len]);
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::spawn(move || {
        let client = port.accept().unwrap().0;
        let server = TcpStream::connect(server).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| pump(&client, &server));
            pump(&server, &client);
        });
    });
    address
}

fn relay_datagrams(server: SocketAddr, tap: Weak<Tap>) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(MOMENT)).unwrap();
    let address = socket.local_addr().unwrap();
    thread::spawn(move || {
        let (mut buffer, mut client) = ([0; 1 << 16], None);
        while let Some(tap) = tap.upgrade() {
            let Ok((len, from)) = socket.recv_from(&mut buffer) else {
                continue;
            };
            let client = *client.get_or_insert(from);
            tap.record(&buffer[..len]);
            if !tap.holds(&buffer[..len]) {
                let _ =
                    socket.send_to(&buffer[..len], if from == client { server } else { client });
            }
        }
    });
    address
}
