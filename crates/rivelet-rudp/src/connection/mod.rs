//! One side of a connection.

mod clock;
mod congestion;
mod cubic;
mod fragments;
mod handshake;
mod mtu;
mod pacer;
mod pause;
mod queue;
mod ranges;
mod receiver;
mod rtt;
mod sender;

use std::fmt;
use std::time::{Duration, Instant};

use self::handshake::Attempt;
use self::mtu::Mtu;
use self::receiver::Receiver;
use self::sender::{Sender, Transmit};
use crate::packet::{BASE_DATAGRAM, Connect, Control, Mark, Packet};
use crate::{Config, ConnectionError, SendError};

/// The tokens of an ordinary ping, and of one that goes with a close.
const PING: u64 = 1;
const CLOSING: u64 = 2;

/// How often a silent peer is pinged while something is awaited, so that a dead one's host soon says so.
const PING_INTERVAL: Duration = Duration::from_millis(250);
/// Spare memory is freed this long after traffic, so that an idle connection holds none.
const SHRINK_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Requesting,
    Responding,
    Open,
}

/// Reliable, ordered messages to and from one peer.
///
/// Give it each datagram from the peer's address, and call [`Self::handle_timeout`] at the time that
/// [`Self::poll_timeout`] names. After either, and after [`Self::send`] or [`Self::recv`], send what
/// [`Self::poll_transmit`] gives until it gives nothing.
pub struct Connection {
    config: Config,
    /// What this side says in the handshake.
    terms: Connect,
    peer: Mark,
    phase: Phase,
    attempt: Attempt,
    max_message: u32,
    sender: Sender,
    receiver: Receiver,
    mtu: Mtu,

    last_heard: Instant,
    last_ping: Instant,
    shrink_at: Option<Instant>,
    /// Pings that went unanswered in a row.
    pings: u32,
    ping_due: bool,
    pong_due: Option<u64>,
    /// Whether the listener may not know yet that its response arrived.
    unconfirmed: bool,
    expecting: bool,

    closing: Option<u32>,
    close_confirmed: bool,
    peer_closed: Option<u32>,
    error: Option<ConnectionError>,
    dropped: u64,
}

/// A snapshot of a connection's counters.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The smoothed round-trip time, once there is a sample.
    pub rtt: Option<Duration>,
    /// The congestion window, in bytes.
    pub congestion_window: usize,
    /// The largest datagram that the path is known to carry.
    pub max_datagram: usize,
    /// The bytes of all packets that were sent again.
    pub resent_bytes: u64,
    /// Datagrams that were short, foreign, stale or lying.
    pub dropped_datagrams: u64,
}

impl Connection {
    fn new(now: Instant, config: Config, terms: Connect, phase: Phase) -> Self {
        Self {
            config,
            terms,
            peer: Mark::default(),
            phase,
            attempt: Attempt::new(now),
            max_message: config.max_message,
            sender: Sender::new(now, terms.first),
            receiver: Receiver::new(0, config.window, 0),
            mtu: Mtu::new(now, BASE_DATAGRAM),
            last_heard: now,
            last_ping: now,
            shrink_at: None,
            pings: 0,
            ping_due: false,
            pong_due: None,
            unconfirmed: false,
            expecting: false,
            closing: None,
            close_confirmed: false,
            peer_closed: None,
            error: None,
            dropped: 0,
        }
    }

    /// Whether the handshake has finished.
    pub fn is_established(&self) -> bool {
        self.phase == Phase::Open
    }

    /// Why the connection failed, if it has. Whole messages that had arrived can still be received.
    pub fn error(&self) -> Option<&ConnectionError> {
        self.error.as_ref()
    }

    /// Copies `parts` as one message. If it is sent before the handshake has finished and turns out
    /// to be over the peer's limit, the connection fails as refused.
    ///
    /// # Errors
    ///
    /// Nothing is queued if the message is too large, the send buffer is full, memory is refused, or
    /// the connection is closing or has failed.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), SendError> {
        let (size, limit) = (parts.iter().map(|part| part.len()).sum(), self.max_message);
        match &self.error {
            Some(error) => Err(error.clone().into()),
            None if self.closing.is_some() => Err(SendError::Closed),
            None if size > limit as usize => Err(SendError::TooLarge { size, limit }),
            None if self.sender.queue.held >= self.config.send_buffer => Err(SendError::Full),
            None => self.sender.queue.push(parts),
        }
    }

    /// About how many bytes of messages have not been sent even once. It is 0 only if all have.
    pub fn unsent(&self) -> usize {
        self.sender.queue.unsent
    }

    /// About how many bytes of messages the peer has not acknowledged. It is 0 only if it has all.
    pub fn unacknowledged(&self) -> usize {
        self.sender.queue.held
    }

    /// Whether [`Self::recv`] would give a message.
    pub fn has_message(&self) -> bool {
        self.receiver.has_message()
    }

    /// Takes the next message, and shows it to `read`.
    pub fn recv<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        self.receiver.recv(read)
    }

    /// Sends no more messages. Once all are acknowledged, the peer is told `reason`. Receiving goes on.
    pub fn close(&mut self, reason: u32) {
        self.closing.get_or_insert(reason);
    }

    /// Whether the peer has every message and has confirmed this side's close.
    pub fn is_closed(&self) -> bool {
        self.close_confirmed
    }

    /// The peer's reason, once it has closed. Every message of its has then arrived.
    pub fn peer_closed(&self) -> Option<u32> {
        self.peer_closed
    }

    /// While this is on, a silent peer is pinged every 250 ms. If its process has died, its host's
    /// ICMP error then comes soon. Unacknowledged data has the same effect by itself.
    pub fn set_expecting(&mut self, expecting: bool) {
        self.expecting = expecting;
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        Stats {
            rtt: self.sender.rtt.smoothed,
            congestion_window: self.sender.congestion.window,
            max_datagram: self.mtu.current,
            resent_bytes: self.sender.resent_bytes,
            dropped_datagrams: self.dropped,
        }
    }

    /// Whether a datagram bears this connection's id and tag. If not, it may deserve a [reset](crate::reset_for).
    pub fn is_addressee_of(&self, datagram: &[u8]) -> bool {
        Mark::of(datagram) == Some(self.terms.mark)
    }

    /// The id that the connection has at its peer. A dialler knows it once it has been answered.
    pub fn peer_id(&self) -> Option<u16> {
        (self.phase != Phase::Requesting).then_some(self.peer.id)
    }

    /// Takes a datagram from the peer's address. Returns false if it was dropped, which changes
    /// nothing but a counter.
    pub fn handle_datagram(&mut self, now: Instant, datagram: &[u8]) -> bool {
        let largest = usize::from(self.terms.max_datagram);
        let packet =
            Packet::parse(datagram).filter(|_| self.error.is_none() && datagram.len() <= largest);
        let is_ours = self.is_addressee_of(datagram);
        let is_marked = is_ours && self.phase != Phase::Requesting;
        let taken = match packet {
            Some(Packet::Data(data)) if is_marked => self
                .receiver
                .handle_data(now, data)
                .inspect(|&taken| self.note_packet(now, taken)),
            Some(Packet::Fragment(fragment)) if is_marked && fragment.whole_size() <= largest => {
                self.receiver
                    .handle_fragment(now, &fragment)
                    .inspect(|&taken| self.note_packet(now, taken))
            }
            Some(Packet::Control(control)) if is_marked => {
                let taken = self.handle_control(now, &control);
                self.note_packet(now, taken);
                Ok(taken)
            }
            Some(Packet::Request(request)) => Ok(self.handle_request(now, &request)),
            Some(Packet::Response(response)) if is_ours => self.handle_response(now, &response),
            Some(Packet::Reset(mark)) if mark == self.peer && self.phase == Phase::Open => {
                Err(ConnectionError::Reset)
            }
            _ => Ok(false),
        };
        let taken = taken.unwrap_or_else(|error| {
            self.error = Some(error);
            true
        });
        self.dropped += u64::from(!taken);
        taken
    }

    fn note_packet(&mut self, now: Instant, taken: bool) {
        if taken {
            if self.phase == Phase::Responding {
                self.establish(now);
            }
            (self.last_heard, self.pings, self.unconfirmed) = (now, 0, false);
            self.shrink_at.get_or_insert(now + SHRINK_AFTER);
        }
    }

    fn handle_control(&mut self, now: Instant, control: &Control<'_>) -> bool {
        if !self.sender.handle_control(now, control, &mut self.mtu) {
            return false;
        }
        self.pong_due = control.ping.or(self.pong_due);
        self.peer_closed = self.peer_closed.or(control.close);
        match control.pong {
            Some(CLOSING) => self.close_confirmed |= self.close_to_send().is_some(),
            Some(PING) | None => {}
            Some(token) => self.mtu.handle_pong(now, token),
        }
        true
    }

    /// Takes the host's refusal to send a datagram of `size` bytes as too large (`EMSGSIZE`), and
    /// goes on with smaller ones. Without this call, finding that out takes several round trips.
    pub fn handle_too_large(&mut self, now: Instant, size: usize) {
        if self.mtu.handle_too_large(now, size) {
            self.sender.handle_shrunk_mtu(now, self.mtu.current);
        }
    }

    /// Takes an ICMP "port unreachable" for a datagram that was sent to the peer's address.
    /// `quoted` is the start of that datagram. Returns whether it was this connection's.
    pub fn handle_unreachable(&mut self, quoted: &[u8]) -> bool {
        let is_ours = match self.phase {
            Phase::Requesting => crate::sender_of_quoted(quoted) == Some(self.terms.mark.id),
            _ => Mark::of(quoted) == Some(self.peer),
        };
        if is_ours {
            self.error.get_or_insert(ConnectionError::Unreachable);
        }
        is_ours
    }

    fn close_to_send(&self) -> Option<u32> {
        self.closing
            .filter(|_| self.sender.queue.held == 0 && !self.close_confirmed)
    }

    fn is_waiting(&self) -> bool {
        self.expecting || self.sender.awaits_acknowledgement()
    }

    /// When to ping next. What a ping would bring decides how soon.
    fn ping_time(&self) -> Option<Instant> {
        if self.unconfirmed || self.sender.is_blocked() || self.close_to_send().is_some() {
            // Steady news from the peer can hold none of what is awaited, so it does not put this off.
            let expiries = if self.sender.is_blocked() {
                self.pings.max(3)
            } else {
                self.pings.saturating_sub(1)
            };
            let rtt = &self.sender.rtt;
            let interval = rtt.timeout(expiries).min(PING_INTERVAL.max(rtt.timeout(0)));
            return Some(self.last_ping + interval);
        }
        let keep_alive = self.config.idle_timeout.map(|timeout| timeout / 8);
        let interval = keep_alive
            .into_iter()
            .chain(self.is_waiting().then_some(PING_INTERVAL))
            .min()?;
        Some(self.last_heard.max(self.last_ping) + interval)
    }

    /// When [`Self::handle_timeout`] or [`Self::poll_transmit`] next has work. It may be in the past.
    pub fn poll_timeout(&self) -> Option<Instant> {
        if self.error.is_some() {
            return None;
        }
        let silence = self
            .config
            .idle_timeout
            .map(|timeout| self.last_heard + timeout);
        if self.phase != Phase::Open {
            return silence.into_iter().chain(self.attempt.due).min();
        }
        let owed = (self.ping_due || self.pong_due.is_some() || self.receiver.owes_window())
            .then_some(self.last_heard);
        let times = [
            silence,
            owed,
            self.ping_time(),
            self.receiver.report_due,
            self.sender.deadline(self.mtu.current),
            self.mtu.deadline(),
            self.shrink_at,
        ];
        times.into_iter().flatten().min()
    }

    /// Runs the timers that are due. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let Some(timeout) = self
            .config
            .idle_timeout
            .filter(|&timeout| now >= self.last_heard + timeout)
        {
            self.error.get_or_insert(ConnectionError::TimedOut(timeout));
        }
        if self.phase == Phase::Open {
            if self.mtu.handle_timeout(now) {
                self.sender.handle_shrunk_mtu(now, self.mtu.current);
            }
            // A ping beside resent data tells a dead peer, a restarted one and a black hole apart.
            let is_stuck =
                self.sender.handle_timeout(now, &mut self.mtu) && self.sender.expiries > 1;
            self.ping_due |= is_stuck
                || self.mtu.wants_ping(now, self.last_ping)
                || self.ping_time().is_some_and(|at| at <= now);
        }
        if self.shrink_at.take_if(|at| *at <= now).is_some() {
            self.sender.shrink();
            self.receiver.shrink();
        }
    }

    /// Writes the next datagram to send, and returns its length.
    ///
    /// # Panics
    ///
    /// If `out` is shorter than [`Config::max_datagram`].
    pub fn poll_transmit(&mut self, now: Instant, out: &mut [u8]) -> Option<usize> {
        if self.error.is_some() {
            return None;
        }
        if self.phase != Phase::Open {
            return self.poll_handshake(now, out);
        }
        // Data goes before acknowledgements, which are seldom what the peer's application waits for.
        match self.sender.poll_transmit(now, self.mtu.current) {
            Some(Transmit::Whole(data)) => {
                let len = data.write(self.peer, out);
                self.mtu.handle_sent(now, len);
                Some(len)
            }
            Some(Transmit::Fragment(fragment)) => Some(fragment.write(self.peer, out)),
            None => self.poll_control(now, out),
        }
    }

    fn poll_control(&mut self, now: Instant, out: &mut [u8]) -> Option<usize> {
        let mut ranges = Vec::new();
        if self.ping_due
            || self.pong_due.is_some()
            || self.receiver.owes_window()
            || self.receiver.report_due.is_some_and(|due| due <= now)
        {
            let (ping, pong) = (std::mem::take(&mut self.ping_due), self.pong_due.take());
            let close = self.close_to_send().filter(|_| ping);
            if ping {
                (self.last_ping, self.pings) = (now, self.pings.saturating_add(1));
            }
            let ping = ping.then_some(if close.is_some() { CLOSING } else { PING });
            return Some(
                Control {
                    ping,
                    pong,
                    close,
                    ..self.receiver.report(&mut ranges)
                }
                .write(self.peer, 0, out),
            );
        }
        let (size, token) = self.mtu.poll_probe(now, || self.sender.rtt.timeout(0))?;
        // The probe may be too large to arrive, so the report in it does not count as made.
        Some(
            Control {
                ping: Some(token),
                ..self.receiver.position()
            }
            .write(self.peer, size, out),
        )
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("phase", &self.phase)
            .field("error", &self.error)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
