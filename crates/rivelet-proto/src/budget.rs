//! An endpoint's receive budget, which its sessions share.
//!
//! It has two accounts. The *shared* one pays for quotas, with which peers send ahead of the
//! application. The *reserve* has room for one largest message, and pays only for a message that a
//! `recv` is waiting for, so that unread messages on some connections never block the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

/// What every connection may send without asking. Any message that fits a frame costs less.
pub const INITIAL_QUOTA: u64 = 16 << 10;

/// What a message of `size` bytes is counted as: its bytes, its place in a queue, and the room
/// that is lost because small buffers come in few sizes.
#[inline]
pub const fn cost(size: u64) -> u64 {
    const OVERHEAD: u64 = 256;
    const MAX_ROUNDING: u64 = (8 << 10) - OVERHEAD;
    let rounding = if size < MAX_ROUNDING / 3 {
        3 * size
    } else {
        MAX_ROUNDING
    };
    size.saturating_add(rounding + OVERHEAD)
}

/// The endpoint's name for a session, which [`Budget::poll_woken`] gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionKey(pub u64);

/// A request's position in an account's queue. Earlier requests have lower ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64);

#[derive(Clone, Copy)]
pub(super) enum Account {
    Shared,
    Reserve,
}

#[derive(Default)]
struct Balance {
    capacity: u64,
    free: u64,
    /// Requests that wait, with their amounts. Only the first may be granted.
    queue: BTreeMap<Position, (SessionKey, u64)>,
    /// Sessions that may be able to give something back, to be woken when a request has to wait.
    holders: BTreeSet<SessionKey>,
}

struct State {
    accounts: [Balance; 2],
    next_position: u64,
    woken: BTreeSet<SessionKey>,
}

struct Inner {
    state: Mutex<State>,
    /// Whether `woken` may have any, which every poll of the endpoint asks.
    has_woken: AtomicBool,
}

/// Clones are the same budget.
#[derive(Clone)]
pub struct Budget(Arc<Inner>);

impl Budget {
    pub fn new(total: usize, max_message: usize) -> Self {
        // No memory is this large, and sums of such amounts cannot overflow.
        const UNLIMITED: u64 = 1 << 58;
        let reserve = cost(max_message as u64).min(UNLIMITED);
        let shared = (total as u64).saturating_sub(reserve).min(UNLIMITED);
        let accounts = [shared, reserve].map(|capacity| Balance {
            capacity,
            free: capacity,
            ..Balance::default()
        });
        Self(Arc::new(Inner {
            state: Mutex::new(State {
                accounts,
                next_position: 0,
                woken: BTreeSet::new(),
            }),
            has_woken: false.into(),
        }))
    }

    /// How much is granted, whether or not messages fill it.
    pub fn in_use(&self) -> usize {
        let state = self.0.state.lock();
        let granted = state.accounts.iter().map(|it| it.capacity - it.free);
        granted.sum::<u64>() as usize
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        self.0.has_woken.load(Relaxed)
    }

    /// The next session whose `handle_budget` must be called.
    pub fn poll_woken(&self) -> Option<SessionKey> {
        let mut state = self.0.state.lock();
        let key = state.woken.pop_first();
        self.0.has_woken.store(!state.woken.is_empty(), Relaxed);
        key
    }

    pub(super) fn lock(&self, session: SessionKey) -> Ledger<'_> {
        Ledger {
            state: self.0.state.lock(),
            has_woken: &self.0.has_woken,
            session,
        }
    }
}

/// The budget, locked for one session.
pub(super) struct Ledger<'a> {
    state: MutexGuard<'a, State>,
    has_woken: &'a AtomicBool,
    session: SessionKey,
}

impl Ledger<'_> {
    fn balance(&mut self, account: Account) -> &mut Balance {
        &mut self.state.accounts[account as usize]
    }

    pub(super) fn new_position(&mut self) -> Position {
        self.state.next_position += 1;
        Position(self.state.next_position)
    }

    /// Whether any request waits.
    pub(super) fn is_contended(&mut self, account: Account) -> bool {
        !self.balance(account).queue.is_empty()
    }

    /// What the shared account has beyond the half that is kept for messages that need it.
    pub(super) fn surplus(&mut self) -> u64 {
        let shared = self.balance(Account::Shared);
        match shared.queue.is_empty() {
            true => shared.free.saturating_sub(shared.capacity / 2),
            false => 0,
        }
    }

    /// Takes up to `most` of the surplus, and returns how much.
    pub(super) fn take_surplus(&mut self, most: u64) -> u64 {
        let amount = most.min(self.surplus());
        self.balance(Account::Shared).free -= amount;
        amount
    }

    /// Takes `amount` if no earlier request waits. Otherwise the request waits at `position`, and
    /// the session is woken when it is time to ask again.
    pub(super) fn request(&mut self, account: Account, position: Position, amount: u64) -> bool {
        let session = self.session;
        let balance = self.balance(account);
        if amount > balance.capacity {
            // It could never be granted, and would block every later request.
            self.withdraw(account, position);
            return false;
        }
        let is_first = balance.queue.range(..position).next().is_none();
        if is_first && amount <= balance.free {
            balance.free -= amount;
            self.withdraw(account, position);
            return true;
        }
        balance.queue.insert(position, (session, amount));
        for holder in std::mem::take(&mut balance.holders) {
            self.wake(holder);
        }
        false
    }

    pub(super) fn withdraw(&mut self, account: Account, position: Position) {
        if self.balance(account).queue.remove(&position).is_some() {
            self.wake_first(account);
        }
    }

    pub(super) fn give_back(&mut self, account: Account, amount: u64) {
        if amount > 0 {
            self.balance(account).free += amount;
            self.wake_first(account);
        }
    }

    /// Asks to be woken when a request for `account` next has to wait.
    pub(super) fn watch(&mut self, account: Account) {
        let session = self.session;
        self.balance(account).holders.insert(session);
    }

    pub(super) fn wake_self(&mut self) {
        self.wake(self.session);
    }

    /// Forgets a session that is going. It must have no request waiting.
    pub(super) fn forget(&mut self) {
        self.state.woken.remove(&self.session);
        for balance in &mut self.state.accounts {
            balance.holders.remove(&self.session);
        }
    }

    fn wake_first(&mut self, account: Account) {
        let balance = self.balance(account);
        if let Some((_, &(session, amount))) = balance.queue.first_key_value()
            && amount <= balance.free
        {
            self.wake(session);
        }
    }

    fn wake(&mut self, session: SessionKey) {
        self.state.woken.insert(session);
        self.has_woken.store(true, Relaxed);
    }
}
