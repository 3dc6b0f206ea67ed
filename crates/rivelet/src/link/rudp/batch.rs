//! Sends runs of equal datagrams with one system call each.

use std::cell::RefCell;
use std::io;

use rustix::io::Errno;

/// The most bytes in one batch: a UDP payload over IPv4.
const MAX_BATCH: usize = 65_507;

/// Where batches go.
pub(super) trait Outlet {
    /// How many datagrams a batch may have now. It falls to 1 if offload turns out not to work.
    fn max_segments(&self) -> usize;

    fn stop_offload(&self);

    /// Sends `contents` as datagrams of `segment` bytes, of which the last may be shorter.
    fn send(&self, contents: &[u8], segment: usize) -> io::Result<()>;
}

/// What came of [`send_all`].
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) sent_any: bool,
    /// The size of the smallest datagram that the host refused as too large.
    pub(super) too_large: Option<usize>,
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Sends all that `next` writes, each at most `largest` bytes.
pub(super) fn send_all(
    outlet: &impl Outlet,
    largest: usize,
    mut next: impl FnMut(&mut [u8]) -> Option<usize>,
) -> Outcome {
    let mut buffer = BUFFER.try_with(RefCell::take).unwrap_or_default();
    buffer.resize(MAX_BATCH + largest, 0);
    let (mut len, mut segment, mut outcome) = (0, 0, Outcome::default());
    while let Some(size) = next(&mut buffer[len..]) {
        outcome.sent_any = true;
        let joins = size <= segment
            && len % segment == 0
            && len + size <= MAX_BATCH
            && len / segment < outlet.max_segments();
        if !joins {
            send(outlet, &buffer[..len], segment, &mut outcome);
            buffer.copy_within(len..len + size, 0);
            (len, segment) = (0, size);
        }
        len += size;
    }
    send(outlet, &buffer[..len], segment, &mut outcome);
    // A thread that is ending simply frees it.
    let _ = BUFFER.try_with(|kept| kept.replace(buffer));
    outcome
}

/// A datagram that the socket refuses is as good as lost, and the protocol sends it again.
fn send(outlet: &impl Outlet, contents: &[u8], segment: usize, outcome: &mut Outcome) {
    if contents.is_empty() {
        return;
    }
    let Err(error) = outlet.send(contents, segment) else {
        return;
    };
    if contents.len() <= segment {
        outcome.note_error(&error, contents.len());
    } else if error.kind() != io::ErrorKind::WouldBlock {
        // A device can pass the test for offload and still fail the first batch. But older kernels
        // also say EINVAL for segments over the MTU, so offload is to blame only if they pass singly.
        let mut blames_offload =
            matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::INVAL));
        for single in contents.chunks(segment) {
            if let Err(error) = outlet.send(single, segment) {
                outcome.note_error(&error, single.len());
                blames_offload = false;
            }
        }
        if blames_offload {
            outlet.stop_offload();
        }
    }
}

impl Outcome {
    fn note_error(&mut self, error: &io::Error, size: usize) {
        if Errno::from_io_error(error) == Some(Errno::MSGSIZE) {
            self.too_large = Some(self.too_large.map_or(size, |least| least.min(size)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::{Duration, Instant};

    use rivelet_rudp::{Acceptor, Admission, Config, Connection, Identity};

    use super::*;

    /// Records each call as its length and segment size.
    struct Device {
        offload: Cell<usize>,
        offload_works: bool,
        mtu: usize,
        calls: RefCell<Vec<(usize, usize)>>,
        wire: RefCell<Vec<Vec<u8>>>,
    }

    impl Device {
        fn new(offload: usize, offload_works: bool) -> Self {
            Self {
                offload: offload.into(),
                offload_works,
                mtu: usize::MAX,
                calls: RefCell::default(),
                wire: RefCell::default(),
            }
        }
    }

    impl Outlet for Device {
        fn stop_offload(&self) {
            self.offload.set(1);
        }

        fn max_segments(&self) -> usize {
            self.offload.get()
        }

        fn send(&self, contents: &[u8], segment: usize) -> io::Result<()> {
            self.calls.borrow_mut().push((contents.len(), segment));
            let is_batch = contents.len() > segment;
            if contents.len().min(segment) > self.mtu {
                return Err(if is_batch {
                    Errno::INVAL
                } else {
                    Errno::MSGSIZE
                }
                .into());
            }
            if is_batch && !self.offload_works {
                return Err(Errno::IO.into());
            }
            self.wire
                .borrow_mut()
                .extend(contents.chunks(segment).map(Vec::from));
            Ok(())
        }
    }

    fn calls_for(sizes: &[usize], offload_works: bool) -> Vec<(usize, usize)> {
        let device = Device::new(3, offload_works);
        let datagrams = Vec::from_iter((0..).zip(sizes).map(|(fill, &size)| vec![fill; size]));
        let mut unsent = datagrams.iter();
        send_all(&device, 40_000, |out| {
            unsent
                .next()
                .map(|datagram| io::Write::write(&mut &mut *out, datagram).unwrap())
        });
        assert_eq!(device.wire.take(), datagrams);
        device.calls.take()
    }

    #[test]
    fn only_the_last_of_a_batch_may_be_shorter() {
        assert_eq!(
            calls_for(&[9, 9, 9, 9, 4, 4, 20], true),
            [(27, 9), (13, 9), (4, 4), (20, 20)]
        );
        assert_eq!(calls_for(&[40_000, 40_000], true), [(40_000, 40_000); 2]);
    }

    #[test]
    fn batch_that_fails_goes_again_singly_and_offload_stays_off() {
        let calls = calls_for(&[9; 6], false);
        assert_eq!((calls[0], &calls[1..]), ((27, 9), &[(9, 9); 6][..]));
    }

    #[test]
    fn batch_over_the_mtu_is_reported_and_offload_stays_on() {
        let device = Device {
            mtu: 8,
            ..Device::new(3, true)
        };
        let mut sizes = [9, 9, 4, 20].into_iter();
        let outcome = send_all(&device, 20, |_| sizes.next());
        assert_eq!((outcome.too_large, device.max_segments()), (Some(9), 3));
        assert_eq!(device.wire.take(), [[0; 4]]);
    }

    #[test]
    fn transfer_finishes_with_nothing_resent_when_its_first_batch_fails() {
        let device = Device::new(64, false);
        let (mut now, config) = (Instant::now(), Config::default().max_datagram(0));
        let (acceptor, from) = (Acceptor::new(now, [7; 16]), "192.0.2.1:9".parse().unwrap());
        let identity = |byte| Identity::from_random([byte; 16]);
        let mut client = Connection::connect(now, config, identity(1));
        let mut server: Option<Connection> = None;
        let message = Vec::from_iter((0..300_000u32).map(|at| (at % 251) as u8));
        client.send(&[&message]).unwrap();

        let mut buffer = [0; Config::MAX_DATAGRAM];
        for _ in 0..1000 {
            now += Duration::from_millis(1);
            client.handle_timeout(now);
            send_all(&device, buffer.len(), |out| client.poll_transmit(now, out));
            for datagram in device.wire.take() {
                match (&mut server, acceptor.handle_request(now, from, &datagram)) {
                    (Some(server), _) => _ = server.handle_datagram(now, &datagram),
                    (_, Admission::Answer(retry)) => _ = client.handle_datagram(now, &retry),
                    (_, Admission::Proven(request)) => {
                        server = Some(Connection::accept(now, config, identity(2), &request))
                    }
                    _ => {}
                }
            }
            if let Some(server) = &mut server {
                server.handle_timeout(now);
                while let Some(len) = server.poll_transmit(now, &mut buffer) {
                    client.handle_datagram(now, &buffer[..len]);
                }
            }
        }
        assert!(server.unwrap().recv(|whole| whole == message).unwrap());
        let batches = device
            .calls
            .take()
            .into_iter()
            .filter(|call| call.0 > call.1);
        assert_eq!((batches.count(), client.stats().resent_bytes), (1, 0));
    }
}
