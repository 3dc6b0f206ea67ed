//! Pausing the window's growth on a path that holds only a few packets. There, Reno's datagram a
//! round trip overflows the queue so often that a tenth of all packets would be lost.

/// The window, in datagrams, below which growth pauses, and how many must arrive before it resumes.
const SMALL_WINDOW: usize = 12;
const LENGTH: usize = 96;
/// Losses that go on through this many pauses are not this flow's doing, and more pauses would only
/// yield the path to others. `EXEMPT_EVENTS` congestion events then go without one.
const FAILURES: u8 = 2;
const EXEMPT_EVENTS: u8 = 64;

#[derive(Default)]
pub(super) struct Pause {
    bytes_left: usize,
    failures: u8,
    exempt_events: u8,
}

impl Pause {
    /// A congestion event has ended a `window`. Random loss comes with no queue.
    pub(super) fn handle_congestion(&mut self, window: usize, datagram: usize, has_queue: bool) {
        let was_paused = std::mem::take(&mut self.bytes_left) > 0;
        self.failures = if was_paused { self.failures + 1 } else { 0 };
        if self.failures == FAILURES {
            self.exempt_events = EXEMPT_EVENTS;
        } else if self.exempt_events > 0 {
            self.exempt_events -= 1;
        } else if has_queue && window < SMALL_WINDOW * datagram {
            self.bytes_left = LENGTH * datagram;
        }
    }

    /// Returns whether these bytes may grow the window.
    pub(super) fn handle_acked(&mut self, bytes: usize) -> bool {
        let is_paused = self.bytes_left > 0;
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        !is_paused
    }
}
