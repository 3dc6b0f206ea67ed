//! Conversations that released versions had on TCP, played to this one in each role.
//!
//! Every later release must take part in each file in `released`. Never change one: add another.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use data_encoding::HEXLOWER;
use rivelet::{Connection, Endpoint, ListenOptions, Transport};

/// A line is a role and the hex of what it sent: its greeting bytes, or one frame. In each, both
/// sides give their role as their hello, and send one message with tag 7 and the header `from`.
const RECORDINGS: &[&str] = &[include_str!("released/conversation-1.txt")];
const PATIENCE: Duration = Duration::from_secs(60);

/// Says the lines of `role`. The live side may say more than was recorded, so its handshake is only
/// waited for.
fn play(recording: &str, role: &str, mut socket: TcpStream) -> TcpStream {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for line in recording.lines() {
        let (speaker, hex) = line.split_once(' ').unwrap();
        let bytes = HEXLOWER.decode(hex.as_bytes()).unwrap();
        let mut head = [0; 8];
        if speaker == role {
            socket.write_all(&bytes).unwrap();
        } else if bytes == b"RIVELET\n" {
            socket.read_exact(&mut head).unwrap();
            assert_eq!(head[..], bytes);
        } else if bytes[8..].starts_with(b"RVLH") {
            socket.read_exact(&mut head).unwrap();
            let len = u32::from_le_bytes(*head.first_chunk().unwrap());
            socket.read_exact(&mut vec![0; len as usize]).unwrap();
        }
    }
    socket
}

fn assert_heard(connection: &Connection, role: &str) {
    assert_eq!(connection.peer_hello(), role.as_bytes());
    assert_eq!(connection.path().transport(), Transport::Tcp);
    let message = connection.recv().wait_timeout(PATIENCE);
    let message = message.unwrap().unwrap().unwrap();
    assert_eq!(
        (message.tag(), message.header(), message.payload()),
        (7, &b"from"[..], role.as_bytes())
    );
}

#[test]
fn listener_takes_each_released_dialler() {
    for recording in RECORDINGS {
        let options = ListenOptions::new().hello("listener");
        let endpoint = Endpoint::new().unwrap();
        let listener = endpoint.listen_with("127.0.0.1:0", options).unwrap();
        let socket = TcpStream::connect(listener.local_addr()).unwrap();
        let _open = play(recording, "dialler", socket);
        let accepted = listener.accept().wait_timeout(PATIENCE);
        assert_heard(&accepted.unwrap().unwrap().unwrap(), "dialler");
    }
}

#[test]
fn dialler_reaches_each_released_listener() {
    for recording in RECORDINGS {
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = port.local_addr().unwrap();
        let player = thread::spawn(move || play(recording, "listener", port.accept().unwrap().0));
        let dial = Endpoint::new().unwrap().connect(address).hello("dialler");
        let connection = dial.wait().unwrap();
        let _open = player.join().unwrap();
        assert_heard(&connection, "listener");
    }
}
