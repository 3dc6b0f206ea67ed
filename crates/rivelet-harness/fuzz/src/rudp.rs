//! Two RUDP connections, between which the fuzzer drops, repeats, reorders, changes and forges.
//!
//! A changed copy of a real datagram has the right marks, so it is what a lying peer could send.

use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use rivelet_rudp::{Acceptor, Admission, Config, Connection, Identity, refusal_for, reset_for};

use crate::lies;
use crate::memory::Meter;

const MAX_MESSAGE: usize = 40_000;
const MAX_WINDOW: u16 = 64;
const MAX_IN_FLIGHT: usize = 128;
/// Both sides' windows and send buffers and the network, twice over for vectors that double.
const MAX_HELD: usize = 2 * 2 * (MAX_WINDOW as usize + MAX_IN_FLIGHT + 20) * Config::MAX_DATAGRAM;

#[derive(Default)]
struct Side {
    connection: Option<Connection>,
    /// Datagrams on their way to it.
    inbound: Vec<Vec<u8>>,
    sent: Vec<usize>,
    received: usize,
}

struct World {
    now: Instant,
    sides: [Side; 2],
    acceptor: Acceptor,
    listener: (Config, Identity),
    is_honest: bool,
    buffer: Vec<u8>,
}

fn settings(input: &mut Unstructured<'_>, id: u8) -> Result<(Config, Identity)> {
    let config = Config::default()
        .window(input.int_in_range(1..=MAX_WINDOW)?)
        .max_datagram(*input.choose(&[1200, 1452, Config::MAX_DATAGRAM])?)
        .max_message(MAX_MESSAGE as u32)
        .send_buffer(MAX_MESSAGE)
        .idle_timeout(None);
    // Sequence numbers start just short of where they wrap.
    let mut random = [id; 16];
    random[4..8].copy_from_slice(&(lies::number(input)? as u32).wrapping_neg().to_be_bytes());
    Ok((config, Identity::from_random(random)))
}

impl World {
    fn transmit(&mut self, side: usize) {
        let [this, other] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        let Some(connection) = &mut this.connection else {
            return;
        };
        connection.handle_timeout(self.now);
        for count in 0.. {
            assert!(count < 10_000, "it never stops sending");
            let Some(len) = connection.poll_transmit(self.now, &mut self.buffer) else {
                break;
            };
            if other.inbound.len() < MAX_IN_FLIGHT {
                other.inbound.push(self.buffer[..len].to_vec());
            }
        }
    }

    fn deliver(&mut self, side: usize, datagram: &[u8]) {
        let answers = [reset_for(datagram).map(Vec::from), refusal_for(datagram)];
        let is_smaller = |answer: &Vec<u8>| answer.len() < datagram.len();
        assert!(answers.iter().flatten().all(is_smaller));
        if let Some(connection) = &mut self.sides[side].connection {
            connection.handle_datagram(self.now, datagram);
            return;
        }
        let from = ([127, 0, 0, 1], 1).into();
        match self.acceptor.handle_request(self.now, from, datagram) {
            Admission::Answer(answer) => {
                assert!(is_smaller(&answer));
                self.sides[0].inbound.push(answer);
            }
            Admission::Proven(request) => {
                let (config, identity) = self.listener;
                self.sides[1].connection =
                    Some(Connection::accept(self.now, config, identity, &request));
            }
            _ => {}
        }
    }

    fn receive(&mut self, side: usize) {
        let [this, other] = self.sides.get_disjoint_mut([side, 1 - side]).unwrap();
        while let Some(message) = (this.connection.as_mut()).and_then(|it| it.recv(<[u8]>::to_vec))
        {
            assert!(message.len() <= MAX_MESSAGE);
            if self.is_honest {
                assert!(message == vec![this.received as u8; other.sent[this.received]]);
            }
            this.received += 1;
        }
    }

    /// Delivers all that is on its way, and returns whether that was anything.
    fn exchange(&mut self) -> bool {
        let mut any = false;
        for side in [1, 0] {
            self.transmit(1 - side);
            for datagram in std::mem::take(&mut self.sides[side].inbound) {
                self.deliver(side, &datagram);
                any = true;
            }
        }
        any
    }

    fn wait_for_a_timer(&mut self) {
        let connections = self.sides.iter().flat_map(|side| &side.connection);
        let next = connections.filter_map(Connection::poll_timeout).min();
        self.now = next.unwrap_or(self.now).max(self.now);
    }

    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let choice: u8 = input.arbitrary()?;
        let side = usize::from(choice & 1);
        let Side {
            connection,
            inbound,
            sent,
            ..
        } = &mut self.sides[side];
        let any = lies::number(input)? as usize;
        let index = any % inbound.len().max(1);
        match (choice >> 1 & 15, connection) {
            (0..3, Some(connection)) => {
                let message = vec![sent.len() as u8; any % (MAX_MESSAGE + 1)];
                if connection.send(&[&message]).is_ok() {
                    sent.push(message.len());
                }
            }
            (3, Some(connection)) if any == 7 => connection.close(1),
            (3, Some(connection)) => connection.set_expecting(any % 2 == 1),
            (14, Some(connection)) if any < 4 => {
                connection.handle_too_large(self.now, [600, 1200, 1452, Config::MAX_DATAGRAM][any])
            }
            (4, _) => self.receive(side),
            (5, _) => self.transmit(side),
            (6, _) => self.now += Duration::from_micros(100) * (any % 200_000) as u32,
            (7, _) => self.wait_for_a_timer(),
            (8, _) if !inbound.is_empty() => _ = inbound.remove(index),
            (kind @ 9..13, _) if !inbound.is_empty() => {
                let mut datagram = match kind {
                    9 | 11 => inbound.remove(index),
                    _ => inbound[index].clone(),
                };
                if kind > 10 {
                    self.is_honest = false;
                    lies::damage(&mut datagram, 70, input)?;
                }
                self.deliver(side, &datagram);
            }
            (13, Some(connection)) if any == 7 => {
                self.is_honest &= !connection.handle_unreachable(lies::bytes(input)?)
            }
            (13, _) => {
                self.is_honest = false;
                self.deliver(side, lies::bytes(input)?)
            }
            _ => _ = self.exchange(),
        }
        Ok(())
    }

    /// Loss, repeats and disorder must not keep a message from arriving once the network is well.
    fn finish(&mut self) {
        for _ in 0..20_000 {
            (0..2).for_each(|side| self.receive(side));
            for connection in self.sides.iter().flat_map(|side| &side.connection) {
                assert_eq!(connection.error(), None);
            }
            if (0..2).all(|side| self.sides[side].received == self.sides[1 - side].sent.len()) {
                return;
            }
            if !self.exchange() {
                self.wait_for_a_timer();
            }
        }
        panic!("messages never arrived");
    }
}

pub fn run(input: &[u8]) -> Result<()> {
    let (input, now, meter) = (
        &mut Unstructured::new(input),
        Instant::now(),
        Meter::start(),
    );
    let (config, identity) = settings(input, 1)?;
    let mut world = World {
        now,
        sides: Default::default(),
        acceptor: Acceptor::new(now, [3; 16]),
        listener: settings(input, 2)?,
        is_honest: true,
        buffer: vec![0; Config::MAX_DATAGRAM],
    };
    world.sides[0].connection = Some(Connection::connect(now, config, identity));
    while !input.is_empty() {
        world.step(input)?;
        meter.assert_holds_at_most(MAX_HELD);
    }
    if world.is_honest {
        world.finish();
    }
    Ok(())
}
