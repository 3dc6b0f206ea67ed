//! How far requests may run ahead of the oldest that is unanswered.
//!
//! Room comes back in the order of asking. So where a link moves one piece slowly, later transfers do
//! not overtake the one that it is part of.

use std::collections::VecDeque;

/// The most requests that a side has unanswered.
pub(super) const MAX_REQUESTS: usize = 1024;
/// No request is made while the window has this many bytes.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct RequestWindow {
    /// Each request's size, and whether it is answered. The first is not.
    entries: VecDeque<(u32, bool)>,
    first: u32,
    bytes: usize,
}

impl RequestWindow {
    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < MAX_REQUESTS && self.bytes < MAX_BYTES
    }

    /// Returns the request's serial number.
    pub(super) fn enter(&mut self, len: usize) -> u32 {
        self.bytes += len;
        self.entries.push_back((len as u32, false));
        self.first.wrapping_add(self.entries.len() as u32 - 1)
    }

    pub(super) fn leave(&mut self, serial: u32) {
        self.entries[serial.wrapping_sub(self.first) as usize].1 = true;
        while let Some((len, _)) = self.entries.pop_front_if(|entry| entry.1) {
            self.bytes -= len as usize;
            self.first = self.first.wrapping_add(1);
        }
    }

    pub(super) fn shrink(&mut self) {
        self.entries.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_answers_make_no_room_until_the_oldest_has_come() {
        let mut window = RequestWindow {
            first: u32::MAX,
            ..RequestWindow::default()
        };
        let [oldest, later @ ..] = [(); 4].map(|()| window.enter(1 << 20));
        later.into_iter().for_each(|serial| window.leave(serial));
        assert!(!window.has_room());
        window.leave(oldest);
        assert!(window.has_room() && window.bytes == 0);
    }
}
