//! A TCP relay that holds a transfer still at a known point.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fs, thread};

use crate::support::{PATIENCE, Place};

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    paused: Receiver<()>,
    /// Dropping it lets the rest through.
    _resume: Sender<()>,
}

impl Relay {
    /// Relays one client to the command that listens at `@address`, and pauses what the client
    /// sends after `limit` bytes.
    pub(crate) fn new(place: &Place, limit: u64) -> Self {
        let text = fs::read_to_string(place.path("address")).unwrap();
        let server = text.parse::<rivelet::Address>().unwrap().dial_points()[0].to_string();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let ((has_paused, paused), (resume, resumed)) = (channel(), channel());
        thread::spawn(move || {
            let (client, _) = listener.accept().unwrap();
            let server = TcpStream::connect(server).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| forward(&server, &client));
                let _ = io::copy(&mut (&client).take(limit), &mut &server);
                let _ = has_paused.send(());
                let _ = resumed.recv();
                forward(&client, &server);
            });
        });
        Self {
            address,
            paused,
            _resume: resume,
        }
    }

    pub(crate) fn wait_for_pause(&self) {
        self.paused.recv_timeout(PATIENCE).unwrap();
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
}
