//! A conversation that two peers of protocol version 1 had on TCP, played to this one in each role.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use data_encoding::HEXLOWER;
use rivelet::{Endpoint, ErrorKind};

/// A line is a role and the hex of what it sent: its preamble, or one frame.
const RECORDING: &str = include_str!("released/conversation-1.txt");

/// Says the preamble and the greeting of `role`, and returns all that the other side says.
fn greet_as(role: &str, mut socket: TcpStream) -> String {
    let patience = Some(Duration::from_secs(60));
    socket.set_read_timeout(patience).unwrap();
    let lines = RECORDING.lines().filter_map(|line| line.strip_prefix(role));
    for hex in lines.take(2) {
        let bytes = HEXLOWER.decode(hex.trim().as_bytes()).unwrap();
        socket.write_all(&bytes).unwrap();
    }
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
fn dialler_of_version_1_is_told_both_versions() {
    let endpoint = Endpoint::new().unwrap();
    let listener = endpoint.listen("127.0.0.1:0").unwrap();
    let answer = greet_as(
        "dialler",
        TcpStream::connect(listener.local_addr()).unwrap(),
    );
    let text =
        "the listener speaks protocol version 2 and the dialler version 1; upgrade the older";
    assert!(answer.contains(text), "{answer}");
    assert_eq!(endpoint.stats().refused_handshakes.incompatible, 1);
}

#[test]
fn listener_of_version_1_is_refused_with_both_versions() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap();
    let player = thread::spawn(move || greet_as("listener", port.accept().unwrap().0));
    let endpoint = Endpoint::new().unwrap();
    let error = endpoint.connect(address).wait().unwrap_err();
    let text =
        "the dialler speaks protocol version 2 and the listener version 1; upgrade the older";
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert!(error.to_string().ends_with(text), "{error}");
    assert!(player.join().unwrap().contains(text));
}
