//! A peer's message that there is no memory for.

use std::process::Command;
use std::time::Duration;

use rivelet_rudp::{Config, ConnectionError};

use crate::network::{CLIENT, Network, Path, SERVER};

const IS_LIMITED: &str = "RIVELET_TEST_IS_LIMITED";
const NAME: &str = "memory::message_that_outgrows_memory_fails_only_its_connection";

#[test]
fn message_that_outgrows_memory_fails_only_its_connection() {
    if std::env::var_os(IS_LIMITED).is_none() {
        let output = Command::new("sh")
            .args(["-ec", r#"ulimit -v 250000; exec "$@""#, "sh"])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", NAME])
            .env(IS_LIMITED, "1")
            .output()
            .unwrap();
        let passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
        return assert!(passed, "{output:?}");
    }

    let mut network = Network::new(0, Config::default().max_message(u32::MAX), Path::default());
    network.run_for(Duration::from_millis(20));
    let (now, mut packet) = (network.now, [0; Config::MAX_DATAGRAM]);
    network.end(CLIENT).send(&[&[0; 2000]]).unwrap();
    let len = network.end(CLIENT).poll_transmit(now, &mut packet).unwrap();
    let mut number = u32::from_be_bytes([packet[12], packet[13], packet[16], packet[17]]);
    let (server, mut offset) = (network.end(SERVER), 0);
    while server.error().is_none() {
        assert!(server.handle_datagram(now, &packet[..len]));
        // The next MID of a message that never ends.
        (number, offset) = (number.wrapping_add(1), offset + len as u32 - 20);
        packet[1] = 0;
        packet[8..12].copy_from_slice(&offset.to_be_bytes());
        [packet[12], packet[13], packet[16], packet[17]] = number.to_be_bytes();
    }
    assert!(matches!(
        server.error(),
        Some(ConnectionError::OutOfMemory(_))
    ));
}
