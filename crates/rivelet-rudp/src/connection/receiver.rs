//! Putting packets in order and messages together, and saying what has arrived.

use std::collections::VecDeque;
use std::time::Instant;

use super::queue::Spares;
use super::rtt::ACK_DELAY;
use crate::packet::{Control, Data, Place};
use crate::serial::{expand, first_number};
use crate::{ConnectionError, MessageId};

/// As many as leave room for the other records in the smallest datagram.
const MAX_RANGES: usize = 256;

pub(super) struct Receiver {
    window: u16,
    max_message: u32,
    /// The first packet that is missing, and the first that is past the window.
    next: u64,
    edge: u64,
    reported_edge: u64,
    /// Packets from `next` on. The last is present.
    early: VecDeque<Option<(Place, Vec<u8>)>>,
    /// The message that is being put together, and how many packets it has taken.
    message: MessageId,
    partial: Vec<u8>,
    partial_packets: u64,
    /// Whole messages, which take up the window until they are read. A partial one does not, so
    /// that finishing it never depends on the application.
    ready: VecDeque<(Vec<u8>, u64)>,
    ready_packets: u64,
    spares: Spares,
    /// New packets since the last report, and when the next one is due.
    unreported: u32,
    /// How many ranges the next report may have. A repeat draws nothing larger than itself.
    range_budget: usize,
    pub(super) report_due: Option<Instant>,
}

impl Receiver {
    pub(super) fn new(first: u32, window: u16, max_message: u32) -> Self {
        let next = first_number(first);
        let edge = next + u64::from(window);
        Self {
            window,
            max_message,
            next,
            edge,
            reported_edge: edge,
            early: VecDeque::new(),
            message: MessageId::new(first),
            partial: Vec::new(),
            partial_packets: 0,
            ready: VecDeque::new(),
            ready_packets: 0,
            spares: Spares::default(),
            unreported: 0,
            range_budget: 0,
            report_due: None,
        }
    }

    /// Returns whether the packet could have come from an honest peer.
    pub(super) fn handle_data(
        &mut self,
        now: Instant,
        data: Data<'_>,
    ) -> Result<bool, ConnectionError> {
        let number = expand(data.number, self.next);
        if number >= self.edge
            || u64::from(data.place.offset) + data.payload.len() as u64 > self.max_message.into()
        {
            return Ok(false);
        }
        let index = number.checked_sub(self.next).map(|index| index as usize);
        let Some(index) = index.filter(|&index| self.early.get(index).is_none_or(Option::is_none))
        else {
            // A repeat means that an acknowledgement was lost.
            self.report_due = Some(now);
            self.range_budget = self
                .range_budget
                .max(data.payload.len().saturating_sub(4) / 4);
            return Ok(true);
        };

        let has_gap = index > 0 || !self.early.is_empty();
        if index > 0 {
            self.early
                .resize_with(self.early.len().max(index + 1), || None);
            self.early[index] = Some((data.place, data.payload.to_vec()));
        } else if !self.append(data.place, data.payload) {
            return Ok(false);
        }
        while let Some(Some((place, payload))) = self.early.front_mut().map(Option::take) {
            // It was reported as arrived, so its sender will not send another in its place.
            if !self.append(place, &payload) {
                return Err(ConnectionError::Inconsistent);
            }
        }
        self.unreported += 1;
        self.range_budget = MAX_RANGES;
        // RFC 9000 §13.2: at once for a gap or every second packet.
        let due = if has_gap || self.unreported >= 2 {
            now
        } else {
            now + ACK_DELAY
        };
        self.report_due = Some(self.report_due.map_or(due, |earlier| earlier.min(due)));
        self.move_edge();
        Ok(true)
    }

    /// Adds the packet that was next, unless it does not continue the message.
    fn append(&mut self, place: Place, payload: &[u8]) -> bool {
        if place.message != self.message || place.offset as usize != self.partial.len() {
            return false;
        }
        self.next += 1;
        self.early.pop_front();
        self.partial.extend_from_slice(payload);
        self.partial_packets += 1;
        if place.last {
            let packets = std::mem::take(&mut self.partial_packets);
            self.ready.push_back((
                std::mem::replace(&mut self.partial, self.spares.take()),
                packets,
            ));
            self.ready_packets += packets;
            self.message = self.message.next();
        }
        true
    }

    fn move_edge(&mut self) {
        self.edge = self
            .edge
            .max(self.next + u64::from(self.window).saturating_sub(self.ready_packets));
    }

    pub(super) fn has_message(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn recv<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let (message, packets) = self.ready.pop_front()?;
        self.ready_packets -= packets;
        self.move_edge();
        let result = read(&message);
        self.spares.put(message);
        Some(result)
    }

    /// Whether the window has opened far enough to tell a sender that may be waiting.
    pub(super) fn owes_window(&self) -> bool {
        (self.edge - self.reported_edge) * 2 >= self.window.into()
    }

    /// A plain acknowledgement of what has arrived in order.
    pub(super) fn position(&self) -> Control<'static> {
        Control {
            next: self.next as u32,
            window: (self.edge - self.next) as u16,
            ..Control::default()
        }
    }

    pub(super) fn report<'a>(&mut self, ranges: &'a mut Vec<[u8; 4]>) -> Control<'a> {
        let has_arrived = |index: &usize| self.early[*index].is_some();
        let mask = (1..self.early.len().min(33))
            .filter(has_arrived)
            .fold(0, |mask, index| mask | 1 << (index - 1));
        let (mut index, most) = (33, std::mem::take(&mut self.range_budget).min(MAX_RANGES));
        while ranges.len() < most
            && let Some(start) = (index..self.early.len()).find(has_arrived)
        {
            index = start + (start..self.early.len()).take_while(has_arrived).count();
            ranges.push(((start as u32) << 16 | (index - start) as u32).to_be_bytes());
        }
        (self.unreported, self.report_due, self.reported_edge) = (0, None, self.edge);
        let mask = (!self.early.is_empty()).then_some(mask);
        Control {
            mask,
            ranges,
            ..self.position()
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spares = Spares::default();
        self.partial.shrink_to_fit();
        self.early.shrink_to(0);
        self.ready.shrink_to(4);
    }
}
