//! Numbering packets, learning which arrived, and sending the rest again.

use std::collections::VecDeque;
use std::time::Instant;

use super::clock::Clock;
use super::congestion::Congestion;
use super::mtu::Mtu;
use super::pacer::Pacer;
use super::queue::{Queue, Slice};
use super::ranges::RangeSet;
use super::rtt::Rtt;
use crate::packet::{Control, Data, Fragment, Place, Stamp};
use crate::serial::{expand, first_number};
use crate::{Config, Header};

/// This many probe timeouts in a row are persistent congestion, unless they prove spurious.
const COLLAPSE_AFTER: u32 = 3;
/// This many probe timeouts in a row, or losses of one packet, may be a black hole for its size.
const SUSPECT_AFTER: u32 = 2;
/// Each resend in fragments starts this many further on, or a short queue could drop the same ones
/// every time. It is a prime above any count of fragments, so each has its turn to be first.
const FRAGMENT_STRIDE: u64 = 31;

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
    transmissions: u32,
}

impl Sent {
    fn size(&self) -> usize {
        Header::LEN + usize::from(self.slice.len)
    }
}

/// What to put in the next datagram.
pub(super) enum Transmit<'a> {
    Whole(Data<'a>),
    Fragment(Fragment<'a>),
}

/// The packets that one report is the first to acknowledge.
#[derive(Default)]
struct NewlyAcked {
    /// When the packet that drew the report left.
    echo: Option<Instant>,
    any: bool,
    /// The size of the largest that did not go in fragments.
    largest: usize,
    /// The bytes that may grow the congestion window.
    growth: usize,
    /// The latest transmission that is sure to be the one that arrived.
    latest: u64,
}

impl NewlyAcked {
    fn add(&mut self, packet: &mut Sent, congestion: &mut Congestion, datagram: usize) {
        let size = packet.size();
        match std::mem::replace(&mut packet.fate, Fate::Arrived) {
            Fate::Arrived => return,
            Fate::InFlight if congestion.handle_acked(size, packet.order) => self.growth += size,
            Fate::InFlight | Fate::Lost => {}
        }
        self.any = true;
        if size <= datagram {
            self.largest = self.largest.max(size);
        }
        // An echo from before a resend answers an earlier transmission (RFC 8985 §6.2).
        if packet.transmissions == 1 || self.echo.is_some_and(|echo| echo >= packet.at) {
            self.latest = self.latest.max(packet.order);
        }
    }
}

pub(super) struct Sender {
    pub(super) queue: Queue,
    pub(super) rtt: Rtt,
    pub(super) congestion: Congestion,
    pub(super) clock: Clock,
    pacer: Pacer,
    /// Every packet from the oldest that is unacknowledged, whose number is `base`.
    packets: VecDeque<Sent>,
    base: u64,
    /// Packets past `base` that were reported as arrived.
    reported: RangeSet,
    /// The first number past the peer's window. It never retreats.
    edge: u64,
    /// Transmissions as (order, number), oldest first. One that was answered or repeated is stale.
    flight: VecDeque<(u64, u64)>,
    lost: VecDeque<u64>,
    /// The packet that is leaving in fragments, and how many of them are left.
    fragmenting: Option<(u64, u8)>,
    next_order: u64,
    /// The latest transmission that is known to have arrived.
    latest_arrived: u64,
    /// The arrival of this transmission, or a later one, ends the round.
    round_end: u64,
    latest_echo: Instant,
    /// The time from which the probe timeout runs.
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
            congestion: Congestion::new(),
            clock: Clock::new(now),
            pacer: Pacer::new(now),
            packets: VecDeque::new(),
            base,
            reported: RangeSet::default(),
            edge: base,
            flight: VecDeque::new(),
            lost: VecDeque::new(),
            fragmenting: None,
            next_order: 1,
            latest_arrived: 0,
            round_end: 0,
            latest_echo: now,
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

    pub(super) fn awaits_acknowledgement(&self) -> bool {
        !self.packets.is_empty()
    }

    /// When the packet with this stamp left, unless a later one has been echoed already.
    fn echo_time(&self, now: Instant, echo: Option<Stamp>) -> Option<Instant> {
        self.clock
            .time_of(now, echo?)
            .filter(|&at| at >= self.latest_echo)
    }

    fn sample(&mut self, now: Instant, sent_at: Instant) {
        self.latest_echo = sent_at;
        self.rtt.sample(now.saturating_duration_since(sent_at));
    }

    pub(super) fn sample_echo(&mut self, now: Instant, echo: Option<Stamp>) {
        if let Some(sent_at) = self.echo_time(now, echo) {
            self.sample(now, sent_at);
        }
    }

    /// Returns false, having changed nothing, if it acknowledges a packet that was never sent.
    pub(super) fn handle_control(
        &mut self,
        now: Instant,
        control: &Control<'_>,
        mtu: &mut Mtu,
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
        let selective = masked.chain(ranged);
        // Ranges must rise, so the last one's end bounds them all.
        let end = selective
            .clone()
            .try_fold(next, |end, range| (range.start >= end).then_some(range.end));
        if end.is_none_or(|end| end > self.next_number()) {
            return false;
        }

        let mut acked = NewlyAcked {
            echo: self.echo_time(now, control.echo),
            ..NewlyAcked::default()
        };
        // Only the cumulative point frees a packet, since that is where the peer's window starts.
        while self.base < next
            && let Some(mut packet) = self.packets.pop_front()
        {
            acked.add(&mut packet, &mut self.congestion, mtu.current);
            self.base += 1;
            if packet.slice.last {
                self.queue.pop();
            }
        }
        self.reported.remove_below(self.base);
        for range in selective {
            self.reported
                .insert(range.start.max(self.base)..range.end, |new| {
                    for number in new {
                        let packet = &mut self.packets[(number - self.base) as usize];
                        acked.add(packet, &mut self.congestion, mtu.current);
                    }
                });
        }
        self.open_window(Some(next), control.window);
        mtu.handle_heard(now, acked.largest);
        if acked.any {
            self.handle_progress(now, &acked, mtu);
        }
        true
    }

    fn handle_progress(&mut self, now: Instant, acked: &NewlyAcked, mtu: &mut Mtu) {
        if let Some(sent_at) = acked.echo {
            self.sample(now, sent_at);
        }
        self.latest_arrived = self.latest_arrived.max(acked.latest);
        if self.latest_arrived >= self.round_end {
            self.round_end = self.next_order;
            if self.rtt.end_round() && acked.growth > 0 {
                self.congestion.restart_slow_start();
            }
        }
        self.find_losses(now, mtu);
        // On a short path a loss takes many round trips to be certain, and growth through all of them
        // would overflow a queue by far.
        let suspects_loss = self.has_overdue_packet(now) || !self.lost.is_empty();
        if !suspects_loss || self.congestion.is_starved(mtu.current, &self.rtt) {
            self.congestion
                .grow(now, acked.growth, mtu.current, &self.rtt);
        }
        // Timeouts that turn out to have lost nothing were spurious: the path or the peer was only slow.
        if self.expiries >= COLLAPSE_AFTER && suspects_loss {
            self.congestion.collapse(mtu.current);
        }
        (self.timer_from, self.expiries, self.forced) = (now, 0, 0);
    }

    /// Packets in flight that are now too large go again, and their loss is no sign of congestion.
    pub(super) fn handle_shrunk_mtu(&mut self, now: Instant, datagram: usize) {
        for (number, packet) in (self.base..).zip(&mut self.packets) {
            if packet.fate == Fate::InFlight && packet.size() > datagram {
                packet.fate = Fate::Lost;
                self.congestion.in_flight -= packet.size();
                self.lost.push_back(number);
            }
        }
        self.oldest_in_flight();
        (self.timer_from, self.expiries, self.forced) = (now, 0, 0);
    }

    /// The index of a transmission's packet, unless the transmission is stale.
    fn in_flight(&self, (order, number): (u64, u64)) -> Option<usize> {
        let index = number.checked_sub(self.base)? as usize;
        let packet = &self.packets[index];
        (packet.fate == Fate::InFlight && packet.order == order).then_some(index)
    }

    /// It also drops the stale transmissions before that one, so that `timer` need not scan them.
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

    fn has_overdue_packet(&mut self, now: Instant) -> bool {
        self.oldest_in_flight().is_some_and(|index| {
            let packet = &self.packets[index];
            packet.order < self.latest_arrived && now - packet.at > self.rtt.reordering_window()
        })
    }

    fn find_losses(&mut self, now: Instant, mtu: &mut Mtu) {
        while let Some(index) = self.oldest_in_flight()
            && self.loss_time(index).is_some_and(|at| at <= now)
        {
            let packet = &mut self.packets[index];
            packet.fate = Fate::Lost;
            self.congestion.handle_lost(
                packet.size(),
                packet.order,
                self.next_order,
                mtu.current,
                &self.rtt,
            );
            self.pacer.handle_lost(now);
            if packet.transmissions >= SUSPECT_AFTER {
                mtu.suspect(now, packet.size());
            }
            self.lost.push_back(self.base + index as u64);
        }
    }

    /// When a packet will count as lost, or else the probe timeout expires.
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
        self.congestion.has_room(datagram, &self.rtt)
            && (!self.lost.is_empty() || (self.queue.unsent > 0 && self.next_number() < self.edge))
    }

    pub(super) fn deadline(&self, datagram: usize) -> Option<Instant> {
        let departure = self
            .has_packet(datagram)
            .then(|| self.pacer.next_departure());
        self.timer()
            .into_iter()
            .chain(departure)
            .chain((self.forced > 0 || self.fragmenting.is_some()).then_some(self.timer_from))
            .min()
    }

    /// Returns whether the probe timeout expired.
    pub(super) fn handle_timeout(&mut self, now: Instant, mtu: &mut Mtu) -> bool {
        self.find_losses(now, mtu);
        if self.timer().is_none_or(|at| at > now) {
            return false;
        }
        self.expiries = self.expiries.saturating_add(1);
        // The first expiry is as often a lost acknowledgement as a lost packet.
        (self.timer_from, self.forced) = (now, self.expiries.min(2));
        if self.expiries >= SUSPECT_AFTER
            && let Some(index) = self.oldest_in_flight()
        {
            mtu.suspect(now, self.packets[index].size());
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
        if !self.has_packet(datagram) {
            return None;
        }
        let pace = self.congestion.pace(datagram, &self.rtt);
        if !self.pacer.admits(now, pace) {
            return None;
        }
        let index = self.next_lost().or_else(|| self.cut(now, datagram))?;
        self.pacer.handle_sent(self.packets[index].size(), pace);
        Some(index)
    }

    /// Numbers a new packet, and returns its index.
    fn cut(&mut self, now: Instant, datagram: usize) -> Option<usize> {
        if self.next_number() >= self.edge {
            return None;
        }
        let slice = self.queue.cut(datagram - Header::LEN)?;
        self.packets.push_back(Sent {
            slice,
            fate: Fate::InFlight,
            at: now,
            order: 0,
            transmissions: 0,
        });
        Some(self.packets.len() - 1)
    }

    fn record_transmission(&mut self, now: Instant, index: usize) {
        let packet = &mut self.packets[index];
        if packet.transmissions > 0 {
            self.resent_bytes += packet.size() as u64;
        }
        packet.transmissions = packet.transmissions.saturating_add(1);
        (packet.fate, packet.at, packet.order) = (Fate::InFlight, now, self.next_order);
        self.flight
            .push_back((self.next_order, self.base + index as u64));
        self.next_order += 1;
        self.timer_from = now;
        self.congestion.handle_sent(packet.size());
    }

    fn data(&self, now: Instant, index: usize) -> Data<'_> {
        let slice = self.packets[index].slice;
        Data {
            number: (self.base + index as u64) as u32,
            stamp: self.clock.stamp(now),
            place: Place {
                offset: slice.offset,
                last: slice.last,
            },
            payload: self.queue.bytes(slice),
        }
    }

    /// The first of the `left` fragments that remain of the packet at `index`.
    fn next_fragment(&mut self, now: Instant, index: usize, left: u8) -> Fragment<'_> {
        self.fragmenting = (left > 1).then_some((self.base + index as u64, left - 1));
        let packet = &self.packets[index];
        let count = Fragment::count(packet.slice.len);
        let turn = u64::from(packet.transmissions) * FRAGMENT_STRIDE + u64::from(count - left);
        self.data(now, index)
            .fragment((turn % u64::from(count)) as u8)
    }

    pub(super) fn poll_transmit(&mut self, now: Instant, datagram: usize) -> Option<Transmit<'_>> {
        if let Some((number, left)) = self.fragmenting.take()
            && let Some(index) = number.checked_sub(self.base)
        {
            return Some(Transmit::Fragment(self.next_fragment(
                now,
                index as usize,
                left,
            )));
        }
        let index = self.choose(now, datagram)?;
        self.record_transmission(now, index);
        let packet = &self.packets[index];
        if packet.size() <= datagram {
            return Some(Transmit::Whole(self.data(now, index)));
        }
        let count = Fragment::count(packet.slice.len);
        Some(Transmit::Fragment(self.next_fragment(now, index, count)))
    }

    pub(super) fn shrink(&mut self) {
        self.queue.shrink();
        self.packets.shrink_to(4);
        self.flight.shrink_to(4);
        self.lost.shrink_to(0);
        self.reported.shrink();
    }
}
