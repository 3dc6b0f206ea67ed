//! Who may send: each packet takes a receive, which the peer must have posted and granted.

use rivelet_proto::Error;

/// The receives that each side keeps posted. A side begins with this much credit.
pub(super) const RECEIVES: u8 = 32;

/// The last credit is kept for a packet that only returns credit, and that is sent only for half
/// of the receives. So the sides can neither both run dry nor keep each other sending.
pub(super) struct Credit {
    left: u8,
    /// Receives that have been posted again and not yet granted.
    owed: u8,
}

impl Credit {
    pub(super) fn new() -> Self {
        Self {
            left: RECEIVES,
            owed: 0,
        }
    }

    /// How many packets that carry something may be sent.
    #[inline]
    pub(super) fn available(&self) -> usize {
        self.left.saturating_sub(1).into()
    }

    #[inline]
    pub(super) fn must_return(&self) -> bool {
        self.owed >= RECEIVES / 2 && self.left > 0
    }

    /// Spends one credit, and returns how many the packet gives.
    #[inline]
    pub(super) fn spend(&mut self) -> u8 {
        self.left -= 1;
        std::mem::take(&mut self.owed)
    }

    /// A packet has given `granted`, and its receive has been posted again.
    #[inline]
    pub(super) fn handle_packet(&mut self, granted: u8) -> Result<(), Error> {
        if granted > RECEIVES - self.left || self.owed == RECEIVES {
            return Err(Error::violation("it miscounted the queue pair's receives"));
        }
        self.left += granted;
        self.owed += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn sides_never_overrun_stall_or_chatter() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sides = [(); 2].map(|()| (Credit::new(), random.usize(..400), VecDeque::new()));
            let mut steps = 0;
            while sides
                .iter()
                .any(|side| side.1 > 0 || !side.2.is_empty() || side.0.must_return())
            {
                let this = random.usize(..2);
                for _ in 0..random.usize(..40) {
                    let (credit, unsent, arrived) = &mut sides[this];
                    if random.u8(..4) < seed as u8 % 3 + 1 {
                        arrived
                            .pop_front()
                            .into_iter()
                            .for_each(|granted| credit.handle_packet(granted).unwrap());
                        continue;
                    } else if *unsent > 0 && credit.available() > 0 {
                        *unsent -= 1;
                    } else if !credit.must_return() {
                        continue;
                    }
                    let granted = credit.spend();
                    sides[1 - this].2.push_back(granted);
                    assert!(sides[1 - this].2.len() <= RECEIVES.into());
                }
                steps += 1;
                assert!(steps < 20_000, "seed {seed} never ends");
            }
        }
    }

    #[test]
    fn credit_that_was_never_spent_is_refused() {
        assert!(Credit::new().handle_packet(1).is_err());
    }
}
