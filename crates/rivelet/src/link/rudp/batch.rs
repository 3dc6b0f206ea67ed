//! Sends runs of equal datagrams with one system call each.

use std::cell::RefCell;
use std::io;

/// The most bytes in one batch: a UDP payload over IPv4.
const MAX_BATCH: usize = 65_507;

/// Where batches go.
pub(super) trait Outlet {
    /// How many datagrams a batch may have now. It falls to 1 if offload turns out not to work.
    fn max_segments(&self) -> usize;

    /// Sends `contents` as datagrams of `segment` bytes, of which the last may be shorter.
    fn send(&self, contents: &[u8], segment: usize) -> io::Result<()>;
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Sends all that `next` writes, each at most `largest` bytes. Returns whether that was anything.
pub(super) fn send_all(
    outlet: &impl Outlet,
    largest: usize,
    mut next: impl FnMut(&mut [u8]) -> Option<usize>,
) -> bool {
    let mut buffer = BUFFER.try_with(RefCell::take).unwrap_or_default();
    buffer.resize(MAX_BATCH + largest, 0);
    let (mut len, mut segment, mut any) = (0, 0, false);
    while let Some(size) = next(&mut buffer[len..]) {
        any = true;
        let joins = size <= segment
            && len % segment == 0
            && len + size <= MAX_BATCH
            && len / segment < outlet.max_segments();
        if !joins {
            send(outlet, &buffer[..len], segment);
            buffer.copy_within(len..len + size, 0);
            (len, segment) = (0, size);
        }
        len += size;
    }
    send(outlet, &buffer[..len], segment);
    // A thread that is ending simply frees it.
    let _ = BUFFER.try_with(|kept| kept.replace(buffer));
    any
}

/// A datagram that the socket refuses is as good as lost, and the protocol sends it again.
fn send(outlet: &impl Outlet, contents: &[u8], segment: usize) {
    if contents.is_empty() {
        return;
    }
    // A device can pass the test for offload and still fail the first batch.
    if outlet
        .send(contents, segment)
        .is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
        && contents.len() > segment
    {
        contents
            .chunks(segment)
            .for_each(|single| _ = outlet.send(single, segment));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Records each call as its length and segment size.
    struct Device {
        offload: Cell<usize>,
        offload_works: bool,
        calls: RefCell<Vec<(usize, usize)>>,
        wire: RefCell<Vec<Vec<u8>>>,
    }

    impl Outlet for Device {
        fn max_segments(&self) -> usize {
            self.offload.get()
        }

        fn send(&self, contents: &[u8], segment: usize) -> io::Result<()> {
            self.calls.borrow_mut().push((contents.len(), segment));
            if contents.len() > segment && !self.offload_works {
                self.offload.set(1);
                return Err(rustix::io::Errno::IO.into());
            }
            self.wire
                .borrow_mut()
                .extend(contents.chunks(segment).map(Vec::from));
            Ok(())
        }
    }

    fn calls_for(sizes: &[usize], offload_works: bool) -> Vec<(usize, usize)> {
        let device = Device {
            offload: 3.into(),
            offload_works,
            calls: RefCell::default(),
            wire: RefCell::default(),
        };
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
}
