//! When to dial each of a target's addresses: Happy Eyeballs (RFC 8305), with no I/O and no clock.
//!
//! Attempts start one after another and overlap. None is given up for being slow: each may take
//! until the deadline, and the first to succeed wins.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// The connection attempt delay, and its least and greatest values (§5).
const DELAY: Duration = Duration::from_millis(250);
const MIN_DELAY: Duration = Duration::from_millis(10);
const MAX_DELAY: Duration = Duration::from_secs(2);

/// The schedule of one dial. A `T` is an address, with whatever else its attempt needs.
#[derive(Debug)]
pub struct Race<T> {
    untried: VecDeque<T>,
    /// How many candidates it has ever been given.
    count: u32,
    running: usize,
    timeout: Duration,
    deadline: Instant,
    last_start: Instant,
    next_start: Instant,
}

impl<T> Race<T> {
    /// A race that ends at `deadline`, with no candidates yet.
    pub fn new(now: Instant, deadline: Instant) -> Self {
        Self {
            untried: VecDeque::new(),
            count: 0,
            running: 0,
            timeout: deadline - now,
            deadline,
            last_start: now,
            next_start: now,
        }
    }

    /// When every attempt must have ended.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Adds candidates, best first. Address families take turns, beginning with the first's (§4).
    pub fn extend(&mut self, candidates: Vec<T>, address: impl Fn(&T) -> SocketAddr) {
        self.count = self.count.saturating_add(candidates.len() as u32);
        let preferred = candidates.first().map(|first| address(first).is_ipv6());
        let (mut first, mut second): (VecDeque<T>, VecDeque<T>) =
            (candidates.into_iter()).partition(|it| Some(address(it).is_ipv6()) == preferred);
        while !(first.is_empty() && second.is_empty()) {
            self.untried.extend(first.pop_front());
            self.untried.extend(second.pop_front());
        }
    }

    /// A candidate whose attempt is to start now.
    pub fn poll_start(&mut self, now: Instant) -> Option<T> {
        if now < self.next_start || now >= self.deadline {
            return None;
        }
        let candidate = self.untried.pop_front()?;
        // However many there are, the last should still have most of the time.
        let delay = (self.timeout / 4 / self.count).clamp(MIN_DELAY, DELAY);
        self.running += 1;
        self.last_start = now;
        self.next_start = now + delay;
        Some(candidate)
    }

    /// When [`Self::poll_start`] will next give one.
    pub fn poll_timeout(&self) -> Option<Instant> {
        Some(self.next_start).filter(|&at| !self.untried.is_empty() && at < self.deadline)
    }

    /// An attempt has failed, so the next need not wait.
    pub fn handle_failure(&mut self, now: Instant) {
        self.running -= 1;
        self.next_start = now;
    }

    /// An attempt is being answered, and will probably succeed, so the next waits longer.
    pub fn handle_answer(&mut self) {
        let later = self.last_start + MAX_DELAY.min(self.timeout / 4);
        self.next_start = self.next_start.max(later);
    }

    /// An attempt was stopped in favour of another. It is the first to start if the race goes on.
    pub fn handle_withdrawal(&mut self, candidate: T) {
        self.running -= 1;
        self.untried.push_front(candidate);
    }

    /// Whether some candidate has had no attempt to its end.
    pub fn has_untried(&self) -> bool {
        !self.untried.is_empty()
    }

    /// Whether every attempt has failed, and no other can start.
    pub fn is_lost(&self, now: Instant) -> bool {
        self.running == 0 && (self.untried.is_empty() || now >= self.deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    fn race(start: Instant, addresses: &[&str]) -> Race<SocketAddr> {
        let mut race = Race::new(start, start + TIMEOUT);
        let parsed = addresses.iter().map(|text| text.parse().unwrap());
        race.extend(parsed.collect(), |&address| address);
        race
    }

    /// The port of each address and the millisecond at which it starts, if none ever answers.
    fn starts(addresses: &[&str]) -> Vec<(u16, u128)> {
        let start = Instant::now();
        let mut race = race(start, addresses);
        Vec::from_iter(std::iter::from_fn(|| {
            let at = race.poll_timeout()?;
            Some((race.poll_start(at)?.port(), (at - start).as_millis()))
        }))
    }

    #[test]
    fn families_take_turns_a_quarter_of_a_second_apart() {
        let addresses = ["[::1]:1", "[::2]:2", "[::3]:3", "192.0.2.1:4"];
        assert_eq!(starts(&addresses), [(1, 0), (4, 250), (2, 500), (3, 750)]);
    }

    #[test]
    fn last_of_many_starts_within_a_quarter_of_the_time() {
        assert_eq!(starts(&["192.0.2.1:1"; 50]).last(), Some(&(1, 2450)));
    }

    #[test]
    fn failure_starts_the_next_at_once_and_an_answer_holds_it_back() {
        let now = Instant::now();
        let mut race = race(now, &["192.0.2.1:1"; 2]);
        assert!(race.poll_start(now).is_some() && race.poll_start(now).is_none());
        race.handle_answer();
        assert_eq!(race.poll_timeout(), Some(now + MAX_DELAY));
        race.handle_failure(now);
        assert!(race.poll_start(now).is_some() && !race.is_lost(now + TIMEOUT));
        race.handle_failure(now);
        assert!(race.is_lost(now));
    }
}
