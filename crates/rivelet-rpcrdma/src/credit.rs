//! Credits (§3.3.1). One credit is one call in flight, and a grant is a limit, not an increment.

/// What a responder grants a requester that `asked`, when it has `posted` receives for it. Post them
/// before sending the grant. It is never 0, so at least one must be posted.
pub fn grant(asked: u32, posted: u32) -> u32 {
    asked.min(posted).max(1)
}

/// A requester's account.
///
/// A call that is cancelled or times out keeps its credit until its reply comes.
#[derive(Clone, Debug)]
pub struct Credits {
    asked: u32,
    granted: u32,
    in_flight: u32,
}

impl Credits {
    /// A requester that has a receive posted for each of `asked` replies. It starts with one credit (§3.3.3).
    pub fn new(asked: u32) -> Self {
        Self {
            asked: asked.max(1),
            granted: 1,
            in_flight: 0,
        }
    }

    /// What to put in each call's header.
    pub fn asked(&self) -> u32 {
        self.asked
    }

    /// How many more calls may be sent now.
    pub fn available(&self) -> u32 {
        self.asked.min(self.granted).saturating_sub(self.in_flight)
    }

    /// Spends a credit on a call, and returns whether there was one.
    #[must_use]
    pub fn try_spend(&mut self) -> bool {
        let has_one = self.available() > 0;
        self.in_flight += u32::from(has_one);
        has_one
    }

    /// A reply or an error for an open call came with this grant. One of 0 counts as 1, so that a
    /// faulty responder cannot stop the requester for good.
    pub fn handle_reply(&mut self, granted: u32) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.granted = granted.max(1);
    }
}
