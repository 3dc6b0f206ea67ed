//! A path with a long round trip, made by delaying packets. A relay of TCP would acknowledge early
//! and hide the delay from the sender's window, and not every kernel has netem.
//!
//! What is sent to [`FAR`] leaves through a TUN device and comes back with its two addresses
//! swapped. So it reaches a listener on [`NEAR`], whose answers take the same way.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tappers::{Interface, Tun};

use crate::process::{self, command};

pub(super) const NEAR: &str = "192.0.2.1";
pub(super) const FAR: &str = "192.0.2.2";
const DEVICE: &str = "long-path";
const ONE_WAY: Duration = Duration::from_millis(25);
/// Jumbo frames keep the relay's own work small.
const MTU: usize = 9000;

/// The path, until this is dropped. It loses nothing, and TCP's window bounds what it holds.
pub(super) struct LongPath(());

impl LongPath {
    pub(super) fn new() -> Result<Self> {
        let tun = Tun::new_named(Interface::new(DEVICE)?);
        let inlet = Arc::new(tun.context("cannot make a TUN device with /dev/net/tun")?);
        for arguments in [
            format!("address add {NEAR} peer {FAR} dev {DEVICE}"),
            format!("link set {DEVICE} mtu {MTU} txqueuelen 10000 up"),
        ] {
            process::run(&mut command("ip", &arguments))?;
        }
        let (outlet, (enqueue, queue)) = (inlet.clone(), channel());
        thread::spawn(move || {
            let mut buffer = [0; MTU];
            while let Ok(len) = inlet.recv(&mut buffer) {
                if let Some(packet) = reflect(&buffer[..len]) {
                    let _ = enqueue.send((Instant::now() + ONE_WAY, packet));
                }
            }
        });
        thread::spawn(move || {
            for (due, packet) in queue {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = outlet.send(&packet);
            }
        });
        Ok(Self(()))
    }
}

impl Drop for LongPath {
    /// Deleting the device ends both threads.
    fn drop(&mut self) {
        let _ = process::run(&mut command("ip", &format!("link delete {DEVICE}")));
    }
}

/// An IPv4 packet with its source and destination swapped, which changes no checksum.
fn reflect(packet: &[u8]) -> Option<Vec<u8>> {
    if packet.first()? >> 4 != 4 {
        return None;
    }
    let mut packet = packet.to_vec();
    packet.get_mut(12..20)?.rotate_left(4);
    Some(packet)
}
