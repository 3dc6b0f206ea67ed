//! How long to poll an idle source before sleeping on it.
//!
//! A spin pays only if what it waits for comes in time. So the last gaps in the traffic decide whether
//! there is one, and a source whose gaps are long tries only now and then.

use std::time::{Duration, Instant};

use super::Backoff;

/// The spin during a transfer or a brisk conversation, as a multiple of the one that was set.
const LONG: u32 = 6;
/// This many short gaps have saved enough to pay for one long spin, and they can pay for ten. So a
/// brisk conversation rides out a peer that has lost its core for a moment.
const HITS_PER_LONG_SPIN: u32 = 12;
const MAX_HITS: u32 = 10 * HITS_PER_LONG_SPIN;
/// The spin after a longer gap than the one that was set. The peer may be asleep, and two sides that once
/// miss each other would otherwise go on sleeping for every message.
const RETRY: u32 = 2;

/// The spin that was set takes about as long as this many wake-ups.
const WAKE_UPS_PER_SPIN: u32 = 16;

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
    /// Whether the last gap was longer than that.
    was_long: bool,
    /// Whether it was beyond any spin.
    was_missed: bool,
    /// After a hit, and after a miss. Requests and answers often make the two alternate.
    backoffs: [Backoff; 2],
    /// Short gaps that no long spin has used up.
    hits: u32,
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
            was_long: false,
            was_missed: false,
            backoffs: Default::default(),
            hits: 0,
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
        if let Some(since) = self.idle_since.take() {
            let gap = self.is_overdue.then(|| now() - since);
            self.learn(gap.unwrap_or_default());
        }
    }

    #[inline]
    fn learn(&mut self, gap: Duration) {
        self.hits = if gap < self.short {
            MAX_HITS.min(self.hits + 1)
        } else {
            self.hits.saturating_sub(HITS_PER_LONG_SPIN)
        };
        let backoff = &mut self.backoffs[usize::from(self.was_missed)];
        self.was_missed = gap >= self.short.saturating_mul(RETRY);
        if self.was_missed {
            backoff.handle_miss();
        } else {
            backoff.handle_hit();
        }
        (self.was_long, self.is_dormant, self.is_overdue) =
            (gap >= self.short, gap >= DORMANT, false);
    }

    /// So many waits have ended at once, without the driver.
    #[inline]
    pub(super) fn handle_hits(&mut self, count: u32) {
        self.hits = MAX_HITS.min(self.hits.saturating_add(count));
    }

    /// A waiter is about to be woken.
    #[inline]
    pub(super) fn handle_interest(&mut self) {
        self.is_dormant = false;
    }

    /// A caller has begun to wait, and the gap is measured from now.
    #[inline]
    pub(super) fn restart(&mut self) {
        (self.idle_since, self.is_overdue, self.is_dormant) = (None, false, false);
    }

    /// Each of the tasks that were woken has run for about `time`, and nobody polled meanwhile. Where
    /// that is long, an idle thread should be asleep on the descriptor.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "there is no task"))]
    pub(super) fn handle_work(&mut self, time: Duration) {
        if time < self.short.saturating_mul(LONG) {
            self.restart();
        } else {
            self.is_overdue = true;
        }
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

    /// Whether it is cheaper to go on than to have so many peers wake it.
    pub(super) fn allows_for_peers(&self, since: Instant, now: Instant, peers: u32) -> bool {
        now - since < (self.short / WAKE_UPS_PER_SPIN).saturating_mul(peers.saturating_sub(1))
    }

    /// Whether one who began to spin at `since` may go on.
    pub(super) fn allows(&self, since: Instant, now: Instant, is_transferring: bool) -> bool {
        let is_worthwhile = self.backoffs[usize::from(self.was_missed)].is_worth_trying();
        let factor = match (is_transferring, is_worthwhile && !self.is_dormant) {
            (true, _) => LONG,
            (false, _) if self.hits >= HITS_PER_LONG_SPIN && !self.is_dormant => LONG,
            (false, false) => 0,
            (false, true) if self.was_long => RETRY,
            (false, true) => 1,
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
    fn spin_doubles_after_a_gap_that_it_did_not_cover() {
        let after = |gaps: &[u32]| spin_after(gaps, |_, _| ());
        assert_eq!(after(&[10, 49]), 50);
        assert_eq!(after(&[60]), 100);
        assert_eq!(after(&[60, 10]), 50);
    }

    #[test]
    fn long_gaps_leave_one_spin_in_64_and_short_ones_bring_it_back() {
        let spins = |gaps: &[u32], count| spin_after(&gaps.repeat(count), |_, _| ());
        assert_eq!(
            (200..264).map(|count| spins(&[200], count)).sum::<u32>(),
            100
        );
        assert_eq!(spins(&[[200; 100].as_slice(), &[10]].concat(), 1), 50);
    }

    #[test]
    fn brisk_conversation_rides_out_ten_long_gaps() {
        let after = |long| spin_after(&[vec![1; 500], vec![400; long]].concat(), |_, _| ());
        assert_eq!([after(0), after(9), after(10)], [300, 300, 0]);
    }

    #[test]
    fn quick_answers_are_spun_for_between_rare_requests() {
        let gaps = [10, 5000].repeat(20);
        assert_eq!(spin_after(&gaps, |_, _| ()), 100);
        assert_eq!(spin_after(&gaps[..39], |_, _| ()), 0);
    }

    #[test]
    fn heartbeat_after_a_long_silence_starts_no_spin() {
        assert_eq!(spin_after(&[60, 10_000], |_, _| ()), 0);
        assert_eq!(spin_after(&[10_000], |spin, _| spin.handle_interest()), 100);
        assert_eq!(spin_after(&[10_000, 500], |_, _| ()), 100);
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
