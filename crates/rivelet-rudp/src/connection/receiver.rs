//! Putting packets in order and messages together, and saying what has arrived.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::fragments::Fragments;
use super::queue::Spares;
use super::ranges::RangeSet;
use super::rtt::ACK_DELAY;
use crate::ConnectionError;
use crate::packet::{Control, Data, Fragment, Place, Stamp};
use crate::serial::{expand, first_number};

/// As many as leave room for the other records in the smallest datagram.
const MAX_RANGES: usize = 112;
/// A NAK's mask covers the packets that are less than this far from the first one missing.
const MASK_END: u64 = 33;

/// Appends bytes whose amount the peer chose, which must not be able to abort the process.
pub(super) fn extend(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<(), ConnectionError> {
    if buffer.try_reserve(bytes.len()).is_err() {
        return Err(ConnectionError::OutOfMemory(buffer.len() + bytes.len()));
    }
    buffer.extend_from_slice(bytes);
    Ok(())
}

pub(super) struct Receiver {
    window: u16,
    max_message: u32,
    /// The first packet that is missing, and the first that is past the window.
    next: u64,
    edge: u64,
    reported_edge: u64,
    /// Packets from `next` on. The last is present.
    early: VecDeque<Option<(Place, Vec<u8>)>>,
    /// The numbers of those that are present, and the last that filled a gap or was repeated.
    arrived: RangeSet,
    last_late: u64,
    fragments: Fragments,
    /// The message that is being put together, and how many packets it has taken.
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
    echo: Option<Stamp>,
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
            arrived: RangeSet::default(),
            last_late: next,
            fragments: Fragments::default(),
            partial: Vec::new(),
            partial_packets: 0,
            ready: VecDeque::new(),
            ready_packets: 0,
            spares: Spares::default(),
            unreported: 0,
            range_budget: 0,
            echo: None,
            report_due: None,
        }
    }

    /// The packet's full number, unless it lies outside the window or the largest message.
    fn admit(&self, number: u32, place: Place, len: usize) -> Option<u64> {
        let number = expand(number, self.next);
        let fits = u64::from(place.offset) + len as u64 <= self.max_message.into();
        (fits && number < self.edge).then_some(number)
    }

    fn has_arrived(&self, number: u64) -> bool {
        match number.checked_sub(self.next) {
            Some(index) => matches!(self.early.get(index as usize), Some(Some(_))),
            None => true,
        }
    }

    /// A repeat means that an acknowledgement was lost, or is late.
    fn handle_repeat(&mut self, now: Instant, number: u64, stamp: Option<Stamp>, len: usize) {
        (self.report_due, self.last_late, self.echo) = (Some(now), number, stamp);
        self.range_budget = self.range_budget.max(len.saturating_sub(4) / 4);
    }

    /// Returns whether the fragment could have come from an honest peer.
    pub(super) fn handle_fragment(
        &mut self,
        now: Instant,
        fragment: &Fragment<'_>,
    ) -> Result<bool, ConnectionError> {
        let Some(number) = self.admit(fragment.number, fragment.place, fragment.total.into())
        else {
            return Ok(false);
        };
        if self.has_arrived(number) {
            self.handle_repeat(now, number, fragment.stamp, fragment.bytes.len());
            return Ok(true);
        }
        let Some(payload) = self.fragments.insert(number, fragment)? else {
            return Ok(true);
        };
        let data = Data {
            number: fragment.number,
            stamp: fragment.stamp,
            place: fragment.place,
            payload: &payload,
        };
        self.handle_data(now, data)
    }

    /// Returns whether the packet could have come from an honest peer.
    pub(super) fn handle_data(
        &mut self,
        now: Instant,
        data: Data<'_>,
    ) -> Result<bool, ConnectionError> {
        let Some(number) = self.admit(data.number, data.place, data.payload.len()) else {
            return Ok(false);
        };
        if self.has_arrived(number) {
            self.handle_repeat(now, number, data.stamp, data.payload.len());
            return Ok(true);
        }

        let has_gap = number > self.next || !self.early.is_empty();
        if number > self.next {
            self.keep_early(number, data)?;
        } else if !self.append(data.place, data.payload)? {
            return Ok(false);
        }
        while let Some(Some((place, payload))) = self.early.front_mut().map(Option::take) {
            // It was reported as arrived, so its sender will not send another in its place.
            if !self.append(place, &payload)? {
                return Err(ConnectionError::Inconsistent);
            }
        }
        self.arrived.remove_below(self.next);
        self.fragments.remove_below(self.next);
        self.echo = data.stamp;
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

    fn keep_early(&mut self, number: u64, data: Data<'_>) -> Result<(), ConnectionError> {
        let mut payload = Vec::new();
        extend(&mut payload, data.payload)?;
        let index = (number - self.next) as usize;
        if index < self.early.len() {
            self.last_late = number;
        } else if self.early.try_reserve(index + 1 - self.early.len()).is_ok() {
            self.early.resize_with(index + 1, || None);
        } else {
            return Err(ConnectionError::OutOfMemory(payload.len()));
        }
        self.early[index] = Some((data.place, payload));
        self.arrived.insert(number..number + 1, |_| ());
        Ok(())
    }

    /// Adds the packet that was next, unless it does not continue the message.
    fn append(&mut self, place: Place, payload: &[u8]) -> Result<bool, ConnectionError> {
        if place.offset as usize != self.partial.len() {
            return Ok(false);
        }
        extend(&mut self.partial, payload)?;
        self.next += 1;
        self.early.pop_front();
        self.partial_packets += 1;
        if place.last {
            let mut message = std::mem::replace(&mut self.partial, self.spares.take());
            // Or a window of small messages could each keep a large message's recycled buffer.
            if self.ready.len() >= Spares::MOST && message.capacity() > 2 * message.len() + 1024 {
                message.shrink_to_fit();
            }
            let packets = std::mem::take(&mut self.partial_packets);
            self.ready.push_back((message, packets));
            self.ready_packets += packets;
        }
        Ok(true)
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

    fn mask(&self) -> u32 {
        let end = self.next + MASK_END;
        let mut mask = 0;
        for range in self.arrived.starting_in(..end) {
            for number in range.start..range.end.min(end) {
                mask |= 1 << (number - self.next - 1);
            }
        }
        mask
    }

    /// Writes up to `most` ranges beyond the mask. If there are more, it takes those that have changed
    /// lately: where resent packets are filling gaps, and where new packets arrive (RFC 2018 §4).
    fn write_ranges(&self, most: usize, out: &mut Vec<[u8; 4]>) {
        let from = self.next + MASK_END;
        let is_beyond_mask = |range: &Range<u64>| range.end > from;
        let low = self
            .arrived
            .starting_in(..=self.last_late)
            .rev()
            .take_while(is_beyond_mask);
        let high = self.arrived.starting_in(self.last_late + 1..).rev();
        let high = high.take_while(is_beyond_mask);
        let kept_for_low = low.clone().take(most.div_ceil(2)).count();
        for range in high.take(most - kept_for_low).chain(low).take(most) {
            let start = range.start.max(from);
            out.push((((start - self.next) << 16 | (range.end - start)) as u32).to_be_bytes());
        }
        out.reverse();
    }

    pub(super) fn report<'a>(&mut self, ranges: &'a mut Vec<[u8; 4]>) -> Control<'a> {
        let most = std::mem::take(&mut self.range_budget).min(MAX_RANGES);
        let mut mask = None;
        if !self.early.is_empty() {
            mask = Some(self.mask());
            self.write_ranges(most, ranges);
        }
        (self.unreported, self.report_due, self.reported_edge) = (0, None, self.edge);
        Control {
            mask,
            ranges,
            echo: self.echo.take(),
            ..self.position()
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spares = Spares::default();
        self.partial.shrink_to_fit();
        self.early.shrink_to(0);
        self.arrived.shrink();
        self.ready.shrink_to(4);
    }
}
