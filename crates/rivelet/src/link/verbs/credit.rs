//! Who may send: each packet takes a receive, which the peer must have posted and granted.

use rivelet_proto::Error;

/// The receives that a side keeps posted while it is idle. Its peer begins with this much credit.
pub(super) const FEWEST_RECEIVES: u8 = 5;
/// Those of a side that is busy.
pub(super) const MOST_RECEIVES: u8 = 32;

/// The last credit is kept for a packet that only returns credit, and that is sent only for half
/// of the receives. So the sides can neither both run dry nor keep each other sending.
pub(super) struct Credit {
    left: u8,
    /// This side's receives, and how many of those it has not granted.
    receives: u8,
    owed: u8,
    /// How many more packets the peer wants, to have its receives back.
    to_drain: u8,
}

impl Credit {
    pub(super) fn new() -> Self {
        Self {
            left: FEWEST_RECEIVES,
            receives: FEWEST_RECEIVES,
            owed: 0,
            to_drain: 0,
        }
    }

    /// How many packets that carry something may be sent.
    #[inline]
    pub(super) fn available(&self) -> usize {
        self.left.saturating_sub(1).into()
    }

    /// Whether a packet must go now, even with nothing to carry.
    #[inline]
    pub(super) fn must_send(&self) -> bool {
        (self.owed >= self.receives.div_ceil(2) && self.left > 0)
            || (self.to_drain > 0 && self.left > 1)
    }

    /// Spends one credit, and returns how many the packet gives.
    #[inline]
    pub(super) fn spend(&mut self) -> u8 {
        self.left -= 1;
        self.to_drain = self.to_drain.saturating_sub(1);
        std::mem::take(&mut self.owed)
    }

    /// A packet has given `granted`. Its receive has been posted again, or else is gone for good.
    #[inline]
    pub(super) fn handle_packet(&mut self, granted: u8, is_reposted: bool) -> Result<(), Error> {
        if granted > MOST_RECEIVES - self.left || self.owed == self.receives {
            return Err(Error::violation("it miscounted the queue pair's receives"));
        }
        self.left += granted;
        match is_reposted {
            true => self.owed += 1,
            false => self.receives -= 1,
        }
        Ok(())
    }

    /// The peer wants every receive that it has granted to be used.
    pub(super) fn handle_drain(&mut self) {
        self.to_drain = self.left;
    }

    /// One more receive has been posted.
    pub(super) fn add_receive(&mut self) {
        self.receives += 1;
        self.owed += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct Side {
        credit: Credit,
        unsent: usize,
        /// Each packet's credits, and whether it asks for a drain.
        arrived: VecDeque<(u8, bool)>,
        /// Whether each posted receive is a further one, which is retired while `is_retiring`.
        posted: VecDeque<bool>,
        is_retiring: bool,
    }

    impl Side {
        fn receive(&mut self) {
            let Some((granted, drains)) = self.arrived.pop_front() else {
                return;
            };
            let is_further = self.posted.pop_front().unwrap();
            let is_reposted = !(is_further && self.is_retiring);
            self.posted.extend(is_reposted.then_some(is_further));
            self.credit.handle_packet(granted, is_reposted).unwrap();
            if drains {
                self.credit.handle_drain();
            }
            self.is_retiring &= self.posted.contains(&true);
        }

        fn send(&mut self, resizes: bool) -> Option<(u8, bool)> {
            if self.unsent == 0 || self.credit.available() == 0 {
                return self
                    .credit
                    .must_send()
                    .then(|| (self.credit.spend(), false));
            }
            self.unsent -= 1;
            let drains = resizes && !self.is_retiring && self.posted.contains(&true);
            self.is_retiring |= drains;
            while resizes && !self.is_retiring && self.posted.len() < MOST_RECEIVES.into() {
                self.posted.push_back(true);
                self.credit.add_receive();
            }
            Some((self.credit.spend(), drains))
        }
    }

    #[test]
    fn sides_that_grow_and_shrink_never_overrun_stall_or_chatter() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sides = [(); 2].map(|()| Side {
                credit: Credit::new(),
                unsent: random.usize(..400),
                arrived: VecDeque::new(),
                posted: vec![false; FEWEST_RECEIVES.into()].into(),
                is_retiring: false,
            });
            let is_busy =
                |it: &Side| it.unsent > 0 || !it.arrived.is_empty() || it.credit.must_send();
            let mut steps = 0;
            while sides.iter().any(is_busy) {
                let this = random.usize(..2);
                for _ in 0..random.usize(..40) {
                    if random.u8(..4) < seed as u8 % 3 + 1 {
                        sides[this].receive();
                    } else if let Some(packet) = sides[this].send(random.u8(..40) == 0) {
                        let other = &mut sides[1 - this];
                        other.arrived.push_back(packet);
                        assert!(other.arrived.len() <= other.posted.len(), "seed {seed}");
                    }
                }
                steps += 1;
                assert!(steps < 20_000, "seed {seed} never ends");
            }
            assert!(sides.iter().all(|it| !it.is_retiring), "seed {seed}");
        }
    }

    #[test]
    fn more_credit_than_a_side_can_have_is_refused() {
        assert!(Credit::new().handle_packet(28, true).is_err());
    }
}
