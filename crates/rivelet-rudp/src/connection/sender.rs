//! Numbering packets, learning which arrived, and sending the rest again.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::congestion::Congestion;
use super::queue::{Queue, Slice};
use super::rtt::Rtt;
use crate::packet::{Control, Data, Mark, Place};
use crate::serial::{expand, first_number};
use crate::{Config, Header, MessageId};

/// After this many timeouts in a row the congestion window starts again from its least.
const COLLAPSE_AFTER: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    InFlight,
    Lost,
    Arrived,
}

struct Sent {
    slice: Slice,
    fate: Fate,
    /// The time of its latest transmission, and that one's place among all transmissions.
    at: Instant,
    order: u64,
    was_resent: bool,
}

impl Sent {
    fn size(&self) -> usize {
        Header::LEN + usize::from(self.slice.len)
    }
}

pub(super) struct Sender {
    pub(super) queue: Queue,
    pub(super) rtt: Rtt,
    pub(super) congestion: Congestion,
    first_message: u32,
    /// Every packet from the oldest that is unacknowledged, whose number is `base`.
    packets: VecDeque<Sent>,
    base: u64,
    /// The first number past the peer's window. It never retreats.
    edge: u64,
    /// Transmissions as (order, number), oldest first. One that was answered or repeated is stale.
    flight: VecDeque<(u64, u64)>,
    lost: VecDeque<u64>,
    next_order: u64,
    /// The latest transmission that is known to have arrived.
    latest_arrived: u64,
    /// The time from which the resend timer runs.
    timer_from: Instant,
    pub(super) expiries: u32,
    /// Packets that the timer lets out whatever the window and the pacer say.
    forced: u32,
    pub(super) resent_bytes: u64,
}

impl Sender {
    pub(super) fn new(now: Instant, first: u32) -> Self {
        let base = first_number(first);
        Self {
            queue: Queue::default(),
            rtt: Rtt::default(),
            congestion: Congestion::new(now),
            first_message: first,
            packets: VecDeque::new(),
            base,
            edge: base,
            flight: VecDeque::new(),
            lost: VecDeque::new(),
            next_order: 1,
            latest_arrived: 0,
            timer_from: now,
            expiries: 0,
            forced: 0,
            resent_bytes: 0,
        }
    }

    fn next_number(&self) -> u64 {
        self.base + self.packets.len() as u64
    }

    /// Lets `window` packets go, counted from `from`, or from the oldest that is unacknowledged.
    pub(super) fn open_window(&mut self, from: Option<u64>, window: u16) {
        self.edge = self
            .edge
            .max(from.unwrap_or(self.base) + u64::from(window.min(Config::MAX_WINDOW)));
    }

    /// Whether data waits only for the peer's application to read.
    pub(super) fn is_blocked(&self) -> bool {
        self.packets.is_empty() && self.queue.unsent > 0 && self.base >= self.edge
    }

    pub(super) fn oldest_number(&self) -> u64 {
        self.base
    }

    /// The size of the oldest packet that is unacknowledged.
    pub(super) fn oldest_size(&self) -> usize {
        self.packets.front().map_or(0, Sent::size)
    }

    /// Returns false, having changed nothing, if it acknowledges a packet that was never sent.
    pub(super) fn handle_control(
        &mut self,
        now: Instant,
        control: &Control<'_>,
        datagram: usize,
    ) -> bool {
        let next = expand(control.next, self.base);
        let mask = control.mask.unwrap_or(0);
        let masked = (0..u32::BITS - mask.leading_zeros())
            .filter(|bit| mask >> bit & 1 != 0)
            .map(|bit| next + 1 + u64::from(bit))
            .map(|number| number..number + 1);
        let ranged = control.ranges.iter().map(|&[a, b, c, d]| {
            let start = next + u64::from(u16::from_be_bytes([a, b]));
            start..start + u64::from(u16::from_be_bytes([c, d]))
        });
        let arrived = std::iter::once(0..next).chain(masked).chain(ranged);
        // Ranges must rise, which also bounds the work that one datagram can cause.
        let end = arrived
            .clone()
            .try_fold(0, |end, range| (range.start >= end).then_some(range.end));
        if end.is_none_or(|end| end > self.next_number()) {
            return false;
        }

        let mut sample = None;
        arrived.for_each(|range| self.mark_arrived(now, range, datagram, &mut sample));
        sample
            .into_iter()
            .for_each(|sent_at| self.rtt.sample(now - sent_at));
        // Only the cumulative point frees a packet, since that is where the peer's window starts.
        while self.base < next
            && let Some(packet) = self.packets.pop_front()
        {
            self.base += 1;
            if packet.slice.last {
                self.queue.pop();
            }
        }
        self.open_window(Some(next), control.window);
        self.find_losses(now, datagram);
        true
    }

    fn mark_arrived(
        &mut self,
        now: Instant,
        numbers: Range<u64>,
        datagram: usize,
        sample: &mut Option<Instant>,
    ) {
        let [start, end] =
            [numbers.start, numbers.end].map(|number| number.saturating_sub(self.base) as usize);
        for packet in self.packets.range_mut(start..end) {
            match std::mem::replace(&mut packet.fate, Fate::Arrived) {
                Fate::Arrived => continue,
                Fate::InFlight => {
                    self.congestion
                        .handle_acked(packet.size(), packet.order, datagram)
                }
                Fate::Lost => {}
            }
            (self.timer_from, self.expiries, self.forced) = (now, 0, 0);
            // An answer that comes too soon after a resend is to the earlier transmission.
            if packet.order > self.latest_arrived
                && (!packet.was_resent || now - packet.at >= self.rtt.least)
            {
                self.latest_arrived = packet.order;
                // RFC 6298 §3: a resent packet gives no sample.
                *sample = (!packet.was_resent).then_some(packet.at);
            }
        }
    }

    /// The index of a transmission's packet, unless the transmission is stale.
    fn in_flight(&self, (order, number): (u64, u64)) -> Option<usize> {
        let index = number.checked_sub(self.base)? as usize;
        let packet = &self.packets[index];
        (packet.fate == Fate::InFlight && packet.order == order).then_some(index)
    }

    fn oldest_in_flight(&mut self) -> Option<usize> {
        loop {
            match self.in_flight(*self.flight.front()?) {
                None => self.flight.pop_front(),
                found => return found,
            };
        }
    }

    /// When the packet at `index` will count as lost, if a later transmission has arrived (RFC 8985).
    fn loss_time(&self, index: usize) -> Option<Instant> {
        let packet = &self.packets[index];
        (packet.order < self.latest_arrived).then(|| packet.at + self.rtt.loss_delay())
    }

    fn find_losses(&mut self, now: Instant, datagram: usize) {
        while let Some(index) = self.oldest_in_flight()
            && self.loss_time(index).is_some_and(|at| at <= now)
        {
            let packet = &mut self.packets[index];
            packet.fate = Fate::Lost;
            self.congestion
                .handle_lost(packet.size(), packet.order, self.next_order, datagram);
            self.lost.push_back(self.base + index as u64);
        }
    }

    /// When a packet will count as lost, or else the resend timer expires.
    fn timer(&self) -> Option<Instant> {
        let oldest = self
            .flight
            .iter()
            .find_map(|&transmission| self.in_flight(transmission))?;
        Some(
            self.loss_time(oldest)
                .unwrap_or_else(|| self.timer_from + self.rtt.timeout(self.expiries)),
        )
    }

    fn has_packet(&self, datagram: usize) -> bool {
        self.congestion.has_room(datagram, self.rtt.least)
            && (!self.lost.is_empty() || (self.queue.unsent > 0 && self.next_number() < self.edge))
    }

    pub(super) fn deadline(&self, datagram: usize) -> Option<Instant> {
        let departure = self
            .has_packet(datagram)
            .then(|| self.congestion.next_departure());
        self.timer()
            .into_iter()
            .chain(departure)
            .chain((self.forced > 0).then_some(self.timer_from))
            .min()
    }

    /// Returns whether the resend timer expired.
    pub(super) fn handle_timeout(&mut self, now: Instant, datagram: usize) -> bool {
        self.find_losses(now, datagram);
        if self.timer().is_none_or(|at| at > now) {
            return false;
        }
        self.expiries += 1;
        // The first expiry is as often a lost acknowledgement as a lost packet.
        (self.timer_from, self.forced) = (now, self.expiries.min(2));
        if self.expiries == COLLAPSE_AFTER {
            self.congestion.collapse(datagram);
        }
        true
    }

    fn next_lost(&mut self) -> Option<usize> {
        let indexes = std::iter::from_fn(|| self.lost.pop_front())
            .filter_map(|number| number.checked_sub(self.base));
        indexes
            .map(|index| index as usize)
            .find(|&index| self.packets[index].fate == Fate::Lost)
    }

    /// The index of the packet to send next, which is made if it is a new one.
    fn choose(&mut self, now: Instant, datagram: usize) -> Option<usize> {
        if self.forced > 0 {
            self.forced -= 1;
            // What is lost goes first: the packets in flight may have arrived, unreported, behind it.
            if let Some(index) = self.next_lost() {
                return Some(index);
            }
            if let Some(index) = self.oldest_in_flight() {
                self.congestion.in_flight -= self.packets[index].size();
                return Some(index);
            }
        }
        if !self.has_packet(datagram) || self.congestion.next_departure() > now {
            return None;
        }
        if let Some(index) = self.next_lost() {
            return Some(index);
        }
        let slice =
            (self.next_number() < self.edge).then(|| self.queue.cut(datagram - Header::LEN))??;
        self.packets.push_back(Sent {
            slice,
            fate: Fate::InFlight,
            at: now,
            order: 0,
            was_resent: false,
        });
        Some(self.packets.len() - 1)
    }

    pub(super) fn poll_transmit(
        &mut self,
        now: Instant,
        to: Mark,
        datagram: usize,
        out: &mut [u8],
    ) -> Option<usize> {
        let index = self.choose(now, datagram)?;
        let (packet, number) = (&mut self.packets[index], self.base + index as u64);
        if packet.order > 0 {
            packet.was_resent = true;
            self.resent_bytes += packet.size() as u64;
        }
        (packet.fate, packet.at, packet.order) = (Fate::InFlight, now, self.next_order);
        self.flight.push_back((self.next_order, number));
        self.next_order += 1;
        self.timer_from = now;
        self.congestion
            .handle_sent(now, packet.size(), self.rtt.smoothed);

        let Slice {
            message,
            offset,
            last,
            ..
        } = packet.slice;
        let place = Place {
            message: MessageId::new(self.first_message.wrapping_add(message as u32)),
            offset,
            last,
        };
        Some(
            Data {
                number: number as u32,
                place,
                payload: self.queue.bytes(packet.slice),
            }
            .write(to, out),
        )
    }

    pub(super) fn shrink(&mut self) {
        self.queue.shrink();
        self.packets.shrink_to(4);
        self.flight.shrink_to(4);
        self.lost.shrink_to(0);
    }
}
