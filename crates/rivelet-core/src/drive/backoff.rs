/// Whether to try something that costs when it fails, as a spin does. Each miss in a row doubles the
/// number of chances that are passed up before the next try.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    to_skip: u8,
    penalty: u8,
}

impl Backoff {
    const MAX_PENALTY: u8 = 63;

    /// Whether this chance should be taken.
    #[inline]
    pub fn is_worth_trying(self) -> bool {
        self.to_skip == 0
    }

    /// A try succeeded, or would have.
    #[inline]
    pub fn handle_hit(&mut self) {
        *self = Self::default();
    }

    /// A try failed, or a chance was passed up.
    #[inline]
    pub fn handle_miss(&mut self) {
        if self.to_skip > 0 {
            self.to_skip -= 1;
        } else {
            self.to_skip = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(Self::MAX_PENALTY);
        }
    }
}
