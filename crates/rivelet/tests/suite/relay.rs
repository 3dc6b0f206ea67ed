//! Someone on the path of one control link, who records it. It can hold back all that
//! the dialler says once the listener has answered it, and cut a stream.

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
    is_answered: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

pub(crate) fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

impl Tap {
    /// Returns whether to hold them.
    fn record(&self, bytes: &[u8], is_from_listener: bool) -> bool {
        self.seen.lock().unwrap().extend(bytes);
        // Only the listener's part of a key exchange is this long.
        self.is_answered
            .fetch_or(is_from_listener && bytes.len() > 200, SeqCst);
        !is_from_listener && self.holds()
    }

    fn holds(&self) -> bool {
        self.holds_proof.load(SeqCst) && self.is_answered.load(SeqCst)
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

    pub(crate) fn is_holding(&self) -> bool {
        self.tap.holds()
    }

    /// It takes no further connection.
    #[allow(
        dead_code,
        reason = "only the lab has a fabric that outlives its socket"
    )]
    pub(crate) fn cut(&self) {
        for socket in self.tap.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub(crate) fn has_seen(&self, part: &[u8]) -> bool {
        contains(&self.tap.seen.lock().unwrap(), part)
    }
}

fn relay_stream(server: SocketAddr, tap: Arc<Tap>) -> SocketAddr {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap();
    let shared = Arc::clone(&tap);
    let pump = move |mut from: &TcpStream, mut to: &TcpStream, is_from_listener| {
        let mut buffer = [0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            if tap.record(&buffer[..len], is_from_listener) {
                eventually(|| !tap.holds());
            }
            let _ = to.write_all(&buffer[..len]);
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::spawn(move || {
        let client = port.accept().unwrap().0;
        let server = TcpStream::connect(server).unwrap();
        let copies = [&client, &server].map(|it| it.try_clone().unwrap());
        shared.sockets.lock().unwrap().extend(copies);
        thread::scope(|scope| {
            scope.spawn(|| pump(&client, &server, false));
            pump(&server, &client, true);
        });
        shared.sockets.lock().unwrap().clear();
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
            if !tap.record(&buffer[..len], from != client) {
                let _ =
                    socket.send_to(&buffer[..len], if from == client { server } else { client });
            }
        }
    });
    address
}

/// The next frame of a TCP link, with its prefix and its body.
pub(crate) fn read_frame(mut socket: impl Read) -> std::io::Result<Vec<u8>> {
    let mut frame = vec![0; 8];
    socket.read_exact(&mut frame)?;
    let lens = frame.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
    frame.resize(8 + lens.sum::<u32>() as usize, 0);
    socket.read_exact(&mut frame[8..]).map(|()| frame)
}
