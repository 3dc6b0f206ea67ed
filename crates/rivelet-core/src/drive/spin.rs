//! How long to poll an idle source before sleeping on it.
//!
//! Waking from a sleep is slow enough to make the peer's spin run out too, so two sides that once
//! miss each other would go on sleeping for every message. The last gap in the traffic therefore
//! decides the next spin.

use std::time::{Duration, Instant};

/// The long spin, as a multiple of the one that was set.
const LONG: u32 = 6;

/// What ends a gap of this length is more likely a heartbeat than the start of a conversation.
const DORMANT: Duration = Duration::from_millis(10);

/// A spinner yields its core, in case the peer needs it. Each yield that finds nobody waiting doubles
/// the time until the next, from the first of these to the second.
const BETWEEN_YIELDS: [Duration; 2] = [Duration::from_micros(2), Duration::from_micros(16)];

/// A yield that takes this long has run another thread.
const SWITCH: Duration = Duration::from_micros(2);

/// A yield that takes this long shows a busy neighbour, beside which spinning only loses time.
const SLOW_YIELD: Duration = Duration::from_millis(1);
const SPIN_BACKOFF: Duration = Duration::from_millis(20);

pub(super) struct Spin {
    short: Duration,
    /// Whether the long spin would have covered the last gap that the short one did not.
    is_long: bool,
    /// Whether nobody has wanted anything since a dormant gap.
    is_dormant: bool,
    idle_since: Option<Instant>,
    /// Whether this gap has outlasted the short spin, or a sleep, and so is worth timing.
    is_overdue: bool,
    no_spin_until: Instant,
    /// Zero while the core is shared.
    between_yields: Duration,
    last_yield: Instant,
}

impl Spin {
    pub(super) fn new(short: Duration, now: Instant) -> Self {
        Self {
            short,
            is_long: false,
            is_dormant: false,
            idle_since: None,
            is_overdue: false,
            no_spin_until: now,
            between_yields: BETWEEN_YIELDS[0],
            last_yield: now,
        }
    }

    /// Ends a gap. Most are short, and read no clock.
    #[inline]
    pub(super) fn handle_progress(&mut self, now: impl FnOnce() -> Instant) {
        if self.is_overdue {
            self.learn(now());
        }
        self.idle_since = None;
    }

    #[cold]
    fn learn(&mut self, now: Instant) {
        let gap = now - self.idle_since(now);
        self.is_long = gap < self.short.saturating_mul(LONG);
        self.is_dormant = gap >= DORMANT;
        self.is_overdue = false;
    }

    /// A caller has begun to wait, or is about to be woken.
    #[inline]
    pub(super) fn handle_interest(&mut self) {
        self.is_dormant = false;
    }

    /// Ends a round that finished nothing. Returns whether the spinner should yield its core.
    pub(super) fn handle_idle(&mut self, now: Instant) -> bool {
        let idle = now - *self.idle_since.get_or_insert(now);
        self.is_overdue |= idle >= self.short;
        idle.min(now.saturating_duration_since(self.last_yield)) >= self.between_yields
    }

    pub(super) fn handle_sleep(&mut self) {
        self.is_overdue = true;
    }

    pub(super) fn handle_yield(&mut self, before: Instant, now: Instant) {
        let [least, most] = BETWEEN_YIELDS;
        self.last_yield = now;
        self.between_yields = match now - before {
            took if took >= SWITCH => Duration::ZERO,
            _ => (2 * self.between_yields).clamp(least, most),
        };
        if now - before > SLOW_YIELD {
            self.no_spin_until = now + SPIN_BACKOFF;
        }
    }

    /// Whether the last yield ran another thread, which may be the peer that is waited for.
    #[inline]
    pub(super) fn shares_core(&self) -> bool {
        self.between_yields.is_zero()
    }

    pub(super) fn idle_since(&self, now: Instant) -> Instant {
        self.idle_since.unwrap_or(now)
    }

    /// Whether one who began to spin at `since` may go on.
    pub(super) fn allows(&self, since: Instant, now: Instant, is_transferring: bool) -> bool {
        let factor = match (is_transferring, self.is_dormant) {
            (true, _) => LONG,
            (false, true) => 0,
            (false, false) if self.is_long => LONG,
            (false, false) => 1,
        };
        now >= self.no_spin_until && now - since < self.short.saturating_mul(factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    /// The microseconds that a waiter spins, after gaps of these many.
    fn spin_after(gaps: &[u32], then: impl FnOnce(&mut Spin, Instant)) -> u32 {
        let mut now = Instant::now();
        let mut spin = Spin::new(50 * MICRO, now);
        for &gap in gaps {
            spin.handle_idle(now);
            now += gap * MICRO;
            spin.handle_idle(now);
            spin.handle_progress(|| now);
        }
        then(&mut spin, now);
        (0..)
            .find(|&spun| !spin.allows(now, now + spun * MICRO, false))
            .unwrap()
    }

    #[test]
    fn spin_is_long_only_while_that_would_have_caught_the_answer() {
        let after = |gaps: &[u32]| spin_after(gaps, |_, _| ());
        assert_eq!(after(&[10, 49]), 50);
        assert_eq!(after(&[60]), 300);
        assert_eq!(after(&[299, 10, 10]), 300);
        assert_eq!(after(&[60, 300]), 50);
    }

    #[test]
    fn heartbeat_after_a_long_silence_starts_no_spin() {
        assert_eq!(spin_after(&[60, 10_000], |_, _| ()), 0);
        assert_eq!(spin_after(&[10_000], |spin, _| spin.handle_interest()), 50);
        assert_eq!(spin_after(&[10_000, 500], |_, _| ()), 50);
    }

    #[test]
    fn busy_neighbour_stops_even_the_long_spin() {
        let slow_yield = |spin: &mut Spin, now| spin.handle_yield(now - 2 * SLOW_YIELD, now);
        assert_eq!(spin_after(&[60], slow_yield), 0);
    }

    #[test]
    fn yields_come_at_once_on_a_shared_core_and_ever_later_on_a_free_one() {
        let mut now = Instant::now();
        let mut spin = Spin::new(50 * MICRO, now);
        let waits = [0, 0, 0, 0, 0, 5, 5, 0, 0].map(|took| {
            let waited = (0..).find(|&spun| spin.handle_idle(now + spun * MICRO));
            now += (waited.unwrap() + took) * MICRO;
            spin.handle_yield(now - took * MICRO, now);
            waited.unwrap()
        });
        assert_eq!(waits, [2, 4, 8, 16, 16, 16, 0, 0, 2]);
    }
}
