//! The receiver's side of a connection's quota: how much its peer may send, out of the budget.
//!
//! Every message spends its [`cost`] of the quota, and frees that when the application takes it. A
//! sender that has too little says that it is *blocked*, and gets more in its turn. While any
//! session waits for the budget, what is freed goes back to it and what is unspent is *recalled*.
//!
//! A blocked message that a `recv` waits for is *invited* into the reserve. Its sender keeps it
//! until it is taken, so that it can be *evicted* if nobody takes it after all.

use std::time::{Duration, Instant};

use super::packer::Packer;
use crate::Limits;
use crate::budget::{Account, Budget, INITIAL_QUOTA, Ledger, Position, SessionKey, cost};
use crate::error::Error;
use crate::frame::Record;

/// A quota that is in use doubles up to this size, so that reports of credit become rare.
const BUSY_QUOTA: u64 = 256 << 10;
/// How long an invited message may lie untaken while others wait for the reserve. It doubles at
/// each eviction, so that an application that looks rarely still gets its message.
const EVICTION_GRACE: Duration = Duration::from_millis(250);

/// A sender's statement that it has too little quota.
struct Blocked {
    /// The cost of its next message.
    next: u64,
    /// That of all that it has queued, until the quota has grown for it.
    backlog: Option<u64>,
    position: Position,
    /// Whether a `recv` has found nothing to take since.
    is_awaited: bool,
}

/// The message that the reserve pays for.
struct Invited {
    cost: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Expected,
    Arriving,
    /// It is whole, and the grace has yet to be timed.
    Whole,
    InGrace(Instant),
    Evictable,
}

/// A record that is waiting for a frame, or for its answer.
#[derive(Clone, Copy, PartialEq)]
enum Recall {
    None,
    Due,
    Sent,
}

pub(super) struct Quota {
    budget: Budget,
    key: SessionKey,
    limits: Limits,
    /// Running totals of cost: what the peer may have sent, has sent or returned, and of that,
    /// what no longer takes memory.
    limit: u64,
    spent: u64,
    freed: u64,
    /// What the budget has granted, and the initial quota. It is at least `limit - freed`.
    size: u64,
    /// The value of `freed` at which [`Self::rebalance`] is next due.
    rebalance_at: u64,
    blocked: Option<Blocked>,
    invited: Option<Invited>,
    grace: Duration,
    recall: Recall,
    invite_due: bool,
    evict_due: bool,
    /// `spent` at the last heartbeat.
    spent_at_beat: u64,
    has_ended: bool,
}

impl Quota {
    pub(super) fn new(budget: Budget, key: SessionKey, limits: Limits) -> Self {
        Self {
            budget,
            key,
            limits,
            limit: INITIAL_QUOTA,
            spent: 0,
            freed: 0,
            size: INITIAL_QUOTA,
            rebalance_at: INITIAL_QUOTA / 4,
            blocked: None,
            invited: None,
            grace: EVICTION_GRACE,
            recall: Recall::None,
            invite_due: false,
            evict_due: false,
            spent_at_beat: 0,
            has_ended: false,
        }
    }

    #[inline]
    pub(super) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    fn unspent(&self) -> u64 {
        self.limit.saturating_sub(self.spent)
    }

    /// Charges a message that is beginning to arrive.
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: u64) -> Result<(), Error> {
        self.spent = self.spent.saturating_add(cost);
        if self.spent > self.limit || self.blocked.is_some() {
            return self.spend_unusually(cost);
        }
        Ok(())
    }

    #[cold]
    fn spend_unusually(&mut self, cost: u64) -> Result<(), Error> {
        self.unblock();
        match &mut self.invited {
            None if self.spent <= self.limit => {}
            Some(invited) if invited.stage == Stage::Expected && cost == invited.cost => {
                invited.stage = Stage::Arriving;
                self.rebalance_at = self.spent;
            }
            _ => {
                self.spent -= cost;
                return Err(Error::violation("it sent a message without quota"));
            }
        }
        Ok(())
    }

    /// Frees the cost of messages that were taken, and returns whether a rebalance is due.
    #[inline(always)]
    pub(super) fn free(&mut self, cost: u64) -> bool {
        self.freed += cost;
        self.freed >= self.rebalance_at
    }

    pub(super) fn handle_blocked(&mut self, next: u64, backlog: u64) -> Result<(), Error> {
        if next > cost(self.limits.max_message as u64) {
            return Err(Error::violation("it asked for more than a message costs"));
        }
        if self.blocked.is_some() || self.invited.is_some() {
            return Err(Error::violation("it asked twice for room for one message"));
        }
        self.blocked = Some(Blocked {
            next,
            backlog: Some(backlog),
            position: self.budget.lock(self.key).new_position(),
            is_awaited: false,
        });
        Ok(())
    }

    pub(super) fn handle_return(&mut self, amount: u64) -> Result<(), Error> {
        if self.recall != Recall::Sent || amount > self.unspent() {
            return Err(Error::violation("it returned quota that it did not have"));
        }
        self.recall = Recall::None;
        self.spent += amount;
        self.freed += amount;
        // What is returned is no sign of use, which would make the quota grow again.
        self.rebalance_at += amount;
        let released = amount.min(self.size - INITIAL_QUOTA);
        self.size -= released;
        self.budget
            .lock(self.key)
            .give_back(Account::Shared, released);
        Ok(())
    }

    fn unblock(&mut self) {
        if let Some(blocked) = self.blocked.take() {
            withdraw(&mut self.budget.lock(self.key), blocked.position);
        }
    }

    /// Whether the peer's next message waits for the budget.
    #[inline]
    pub(super) fn is_starved(&self) -> bool {
        self.blocked
            .as_ref()
            .is_some_and(|blocked| blocked.next > self.unspent() && self.invited.is_none())
    }

    /// Says whether a `recv` waits for the blocked message. Returns whether that is news.
    pub(super) fn set_awaited(&mut self, is_awaited: bool) -> bool {
        self.blocked.as_mut().is_some_and(|blocked| {
            std::mem::replace(&mut blocked.is_awaited, is_awaited) != is_awaited
        })
    }

    /// Settles with the budget: renews or gives back what was freed, asks for what a blocked sender
    /// needs, and recalls what is unspent if others wait.
    pub(super) fn rebalance(&mut self) {
        let budget = self.budget.clone();
        let mut ledger = budget.lock(self.key);
        let is_drained = self.freed == self.spent;
        if is_drained && let Some(taken) = self.invited.take_if(|it| it.stage != Stage::Expected) {
            ledger.give_back(Account::Reserve, taken.cost);
            self.grace = EVICTION_GRACE;
        }
        if self.has_ended {
            self.limit = self.spent;
            self.shrink(&mut ledger);
            self.rebalance_at = self.freed;
            return;
        }

        // An invitation holds only while the sender cannot pay, so it freezes the limit.
        if self.invited.is_none() {
            if ledger.is_contended(Account::Shared) {
                self.shrink(&mut ledger);
            } else if self.freed >= self.rebalance_at && self.size < BUSY_QUOTA {
                self.size += ledger.take_surplus(self.size);
            }
            self.limit = self.freed + self.size;
            self.request(&mut ledger, is_drained);
        }

        if !ledger.is_contended(Account::Shared) {
            if self.size > INITIAL_QUOTA {
                ledger.watch(Account::Shared);
            }
        } else {
            self.recall_unspent();
        }
        self.rebalance_at = self.freed + self.size / 4;
        if !is_drained && (self.is_starved() || self.invited.is_some()) {
            self.rebalance_at = self.rebalance_at.min(self.spent);
        }
    }

    /// Gives back all that the peer was not promised.
    fn shrink(&mut self, ledger: &mut Ledger<'_>) {
        let size = self.limit.saturating_sub(self.freed).max(INITIAL_QUOTA);
        ledger.give_back(Account::Shared, self.size - size);
        self.size = size;
    }

    /// Asks the budget for what the blocked message lacks, or else the reserve for all of it.
    fn request(&mut self, ledger: &mut Ledger<'_>, is_drained: bool) {
        let Some(blocked) = &self.blocked else { return };
        // The answer to a recall may be on its way.
        let certain = match self.recall {
            Recall::None => self.unspent(),
            Recall::Due | Recall::Sent => self.unspent().min(INITIAL_QUOTA),
        };
        let lacking = blocked.next.saturating_sub(certain);
        if blocked.next <= self.unspent() {
            withdraw(ledger, blocked.position);
            self.grow(ledger, 0);
        } else if ledger.request(Account::Shared, blocked.position, lacking) {
            withdraw(ledger, blocked.position);
            self.grow(ledger, lacking);
        } else if !(blocked.is_awaited && is_drained) {
            ledger.withdraw(Account::Reserve, blocked.position);
        } else if ledger.request(Account::Reserve, blocked.position, blocked.next) {
            withdraw(ledger, blocked.position);
            self.invite_due = true;
            self.invited = Some(Invited {
                cost: blocked.next,
                stage: Stage::Expected,
            });
        }
    }

    /// Adds what the budget has `granted`. A quota that has held its sender up is too small for the
    /// path, even if renewing it was enough this time, so it also doubles out of the surplus.
    fn grow(&mut self, ledger: &mut Ledger<'_>, granted: u64) {
        let backlog = self.blocked.as_mut().and_then(|it| it.backlog.take());
        let wanted = backlog.map_or(0, |it| self.size.saturating_add(self.size.max(it)));
        self.size += granted;
        self.size += ledger.take_surplus(wanted.min(self.useful_size()).saturating_sub(self.size));
        self.limit = self.freed + self.size;
    }

    /// With this much the window stops a sender of small messages before the quota does.
    fn useful_size(&self) -> u64 {
        let Limits {
            window_bytes,
            window_messages,
            ..
        } = self.limits;
        let overhead = cost(0).saturating_mul(window_messages as u64);
        (window_bytes as u64)
            .saturating_mul(4)
            .saturating_add(overhead)
    }

    fn recall_unspent(&mut self) {
        if self.recall == Recall::None && self.unspent() > INITIAL_QUOTA {
            self.recall = Recall::Due;
        }
    }

    /// Recalls the quota of a peer that has been idle for a whole beat, if the budget is running low.
    pub(super) fn handle_heartbeat(&mut self) {
        let is_idle = std::mem::replace(&mut self.spent_at_beat, self.spent) == self.spent;
        if is_idle && self.size > INITIAL_QUOTA && self.budget.lock(self.key).surplus() == 0 {
            self.recall_unspent();
        }
    }

    /// Whether others wait for room that only the peer's next step can free.
    pub(super) fn holds_others_up(&self, is_mid_message: bool) -> bool {
        let mut ledger = self.budget.lock(self.key);
        let (is_owed, account) = match &self.invited {
            Some(invited) => (invited.stage == Stage::Expected, Account::Reserve),
            None => (self.recall == Recall::Sent, Account::Shared),
        };
        (is_owed || is_mid_message) && ledger.is_contended(account)
    }

    /// Whether a message is in the reserve, whole and not yet taken.
    pub(super) fn has_whole_invited(&self) -> bool {
        (self.invited.as_ref())
            .is_some_and(|it| !matches!(it.stage, Stage::Expected | Stage::Arriving))
    }

    pub(super) fn handle_whole_message(&mut self) {
        if let Some(invited) = &mut self.invited {
            invited.stage = Stage::Whole;
            self.budget.lock(self.key).wake_self();
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        match self.invited.as_ref()?.stage {
            Stage::InGrace(until) => Some(until),
            _ => None,
        }
    }

    /// Returns whether the invited message is to be evicted now.
    pub(super) fn time_invited(&mut self, now: Instant) -> bool {
        let Some(Invited { stage, .. }) = &mut self.invited else {
            return false;
        };
        match *stage {
            Stage::Whole => *stage = Stage::InGrace(now + self.grace),
            Stage::InGrace(until) if until <= now => *stage = Stage::Evictable,
            _ => {}
        }
        if *stage != Stage::Evictable {
            return false;
        }
        let mut ledger = self.budget.lock(self.key);
        ledger.watch(Account::Reserve);
        ledger.is_contended(Account::Reserve)
    }

    /// Undoes the invitation. Its message must have been whole, and dropped.
    pub(super) fn evict(&mut self) {
        if let Some(invited) = self.invited.take() {
            self.spent -= invited.cost;
            self.evict_due = true;
            self.grace = (2 * self.grace).min(Duration::from_secs(60));
            let mut ledger = self.budget.lock(self.key);
            ledger.give_back(Account::Reserve, invited.cost);
        }
    }

    pub(super) fn has_records(&self) -> bool {
        self.evict_due || self.invite_due || self.recall == Recall::Due
    }

    /// These must follow the report of credit that they go with.
    pub(super) fn pack(&mut self, packer: &mut Packer<'_>) {
        if std::mem::take(&mut self.evict_due) {
            packer.put(Record::Evict);
        }
        if std::mem::take(&mut self.invite_due) {
            packer.put(Record::Invite);
        }
        if self.recall == Recall::Due {
            self.recall = Recall::Sent;
            packer.put(Record::Recall);
        }
    }

    /// Keeps only the cost of the messages that can still be taken. `lost` is that of the others.
    pub(super) fn end(&mut self, lost: u64) {
        self.unblock();
        if let Some(invited) = self.invited.take() {
            let mut ledger = self.budget.lock(self.key);
            ledger.give_back(Account::Reserve, invited.cost);
        }
        self.has_ended = true;
        self.spent -= lost;
        self.rebalance();
    }
}

fn withdraw(ledger: &mut Ledger<'_>, position: Position) {
    ledger.withdraw(Account::Shared, position);
    ledger.withdraw(Account::Reserve, position);
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.end(self.spent - self.freed);
        self.budget.lock(self.key).forget();
    }
}
