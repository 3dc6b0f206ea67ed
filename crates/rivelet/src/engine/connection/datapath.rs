//! A connection's session and links, behind a lock of their own.
//!
//! A call that need not wait, and that nobody waits ahead of, takes only this lock. So threads that use
//! different connections of one endpoint do not meet. The engine takes it inside the endpoint's lock.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rivelet_core::drive::{Backoff, Patience, Watch};
use rivelet_proto::session::Session;
use rivelet_proto::{Error, Message};

use super::{Dispatch, WaitId};
use crate::link::links::Links;
use crate::link::{Effort, Independence};

/// A sender polls its link after this many messages, for credit and for room.
const SENDS_PER_POLL: u32 = 64;
/// After this many direct polls in a row, the engine leaves the polling to the callers.
const STREAK: u32 = 32;
/// A direct spin unlocks, and reads the clock, after this many polls of a fabric.
const POLLS_PER_ROUND: u32 = 12;

/// The end of a direct call.
pub(crate) struct Outcome<T> {
    /// Nothing, if the call has to go through the engine.
    pub(crate) result: Option<T>,
    /// Whether the engine must be told now, since there are waiters to wake or work is left.
    pub(crate) needs_engine: bool,
}

impl<T> Outcome<T> {
    pub(super) const DECLINED: Self = Self {
        result: None,
        needs_engine: false,
    };
}

/// It is aligned so that two connections share no cache line.
#[repr(align(128))]
pub(crate) struct Datapath {
    state: Mutex<State>,
    /// Set by callers that poll the link themselves. The engine clears it when it looks.
    pub(super) is_self_polled: AtomicBool,
    /// Whether the state has a watch.
    pub(super) is_watched: AtomicBool,
    /// Whether it is read as a stream of bytes.
    pub(super) is_byte_stream: AtomicBool,
    /// How often the readers have been notified.
    notifications: AtomicU32,
}

pub(super) struct State {
    pub(super) session: Session,
    /// Gone once the session has ended.
    pub(super) links: Option<Links>,
    /// Whether the engine trusts the poller to report the links.
    pub(super) is_armed: bool,
    /// Whether anyone may be waiting in the engine, for a message or for credit. Direct calls never
    /// pass them.
    pub(super) has_readers: bool,
    pub(super) has_writers: bool,
    /// How many direct spins have got their message, since the engine last asked.
    pub(super) hits: u32,
    /// The socket, while it is left to the task that receives from it. That has no other waiter.
    pub(super) watch: Option<Watch>,
    /// Names the latest wait on a watch.
    pub(super) last_wait: WaitId,
    independence: Independence,
    pub(super) sends_since_poll: u32,
    streak: u32,
    backoff: Backoff,
}

impl State {
    /// Returns whether the message was accepted.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        message: &mut Message,
        dispatch: Dispatch,
    ) -> Result<bool, Error> {
        let (session, is_urgent) = (&mut self.session, dispatch == Dispatch::AtOnce);
        let Some(links) = &mut self.links else {
            return session.send(message);
        };
        if is_urgent
            && links.has_room()
            && let Some(parts) = session.pass_through(message)
        {
            links.send_parts(session, parts);
        } else if !session.send_corked(message)? {
            return Ok(false);
        } else if is_urgent {
            session.uncork();
            links.transmit(session, |_| true);
        } else if session.fills_a_frame() {
            session.uncork();
            links.transmit(session, Session::fills_a_frame);
        } else if dispatch == Dispatch::Batched {
            session.uncork();
        }
        self.sends_since_poll += 1;
        Ok(true)
    }

    /// Whether a sender should poll now.
    #[inline(always)]
    pub(super) fn is_poll_due(&self) -> bool {
        self.sends_since_poll >= SENDS_PER_POLL
    }

    /// Moves both directions on, and returns whether there was any work.
    #[inline(always)]
    pub(super) fn poll(&mut self, effort: Effort) -> bool {
        self.poll_with(effort, Links::receive)
    }

    #[inline(always)]
    fn poll_with(
        &mut self,
        mut effort: Effort,
        receive: impl FnOnce(&mut Links, &mut Session, Effort) -> bool,
    ) -> bool {
        self.sends_since_poll = 0;
        let (Some(links), session) = (&mut self.links, &mut self.session) else {
            return false;
        };
        if effort == Effort::Spin && session.may_transmit() {
            effort = Effort::Once;
        }
        let progress = receive(links, session, effort);
        (session.may_transmit() && links.transmit(session, |_| true)) || progress
    }

    #[inline(always)]
    pub(super) fn transmit(&mut self) {
        if self.session.may_transmit()
            && let Some(links) = &mut self.links
        {
            links.transmit(&mut self.session, |_| true);
        }
    }

    /// Whether a caller may use the carrier without the endpoint's lock.
    #[inline(always)]
    fn is_independent(&self) -> bool {
        self.independence == Independence::Always
            || (self.independence == Independence::WhileActive && !self.is_armed)
    }

    /// What has changed matters to nobody unless this says so.
    #[inline(always)]
    pub(super) fn needs_engine(&mut self) -> bool {
        let changes = self.session.changes();
        if changes.other
            | (changes.readable & self.has_readers)
            | (changes.writable & self.has_writers)
            | self.session.has_endpoint_work()
        {
            return true;
        }
        self.session.take_changes();
        // The engine looks at any other connection within a tick or two.
        (self.is_armed || self.watch.is_some() || self.session.is_transferring())
            && (self.session.may_transmit() || self.links.as_ref().is_none_or(Links::is_blocked))
    }
}

impl Datapath {
    pub(super) fn new(session: Session, links: Links) -> Self {
        Self {
            state: Mutex::new(State {
                session,
                watch: None,
                last_wait: WaitId::default(),
                independence: links.independence(),
                links: Some(links),
                is_armed: false,
                has_readers: false,
                has_writers: false,
                sends_since_poll: 0,
                streak: 0,
                hits: 0,
                backoff: Backoff::default(),
            }),
            is_self_polled: false.into(),
            is_watched: false.into(),
            is_byte_stream: false.into(),
            notifications: 0.into(),
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        self.state.try_lock()
    }

    /// It changes before any reader is woken.
    #[inline]
    pub(crate) fn notifications(&self) -> u32 {
        self.notifications.load(Relaxed)
    }

    /// Only one who has the endpoint's lock calls it.
    #[inline]
    pub(super) fn note_notification(&self) {
        (self.notifications).store(self.notifications().wrapping_add(1), Relaxed);
    }

    /// Whether callers have polled it themselves since the last call.
    #[inline(always)]
    pub(super) fn take_is_self_polled(&self) -> bool {
        self.is_self_polled.load(Relaxed) && self.is_self_polled.swap(false, Relaxed)
    }

    /// The engine polls it from now on.
    #[inline(always)]
    pub(super) fn end_streak(&self, state: &mut State) {
        if std::mem::take(&mut state.streak) >= STREAK {
            self.is_self_polled.store(false, Relaxed);
        }
    }

    #[inline(always)]
    fn poll_directly(&self, state: &mut State, effort: Effort) -> bool {
        if state.streak < STREAK {
            state.streak += 1;
        } else if !(self.is_self_polled.load(Relaxed)
            || state.has_readers
            || state.has_writers
            || state.is_armed)
        {
            self.is_self_polled.store(true, Relaxed);
        }
        state.poll_with(effort, Links::poll_carrier)
    }

    /// Succeeds if a direct send would find credit.
    pub(crate) fn check_credit(&self) -> Outcome<()> {
        let state = self.lock();
        let has_credit = !state.has_writers && matches!(state.session.can_send(), Ok(true));
        Outcome {
            result: has_credit.then_some(()),
            needs_engine: false,
        }
    }

    /// Sends a message that need not wait. The engine gives the reason for any refusal.
    #[inline(always)]
    pub(crate) fn send(&self, message: &mut Message, dispatch: Dispatch) -> Outcome<()> {
        let state = &mut *self.lock();
        if state.has_writers
            || !state.is_independent()
            || !matches!(state.send(message, dispatch), Ok(true))
        {
            return Outcome::DECLINED;
        }
        if state.is_poll_due() {
            self.poll_out_of_line(state);
        }
        Outcome {
            result: Some(()),
            needs_engine: state.needs_engine(),
        }
    }

    #[inline(never)]
    fn poll_out_of_line(&self, state: &mut State) {
        self.poll_directly(state, Effort::Once);
    }

    /// Sends the messages that were left waiting for others to share their frame.
    pub(crate) fn flush(&self) -> Outcome<()> {
        let state = &mut *self.lock();
        if !state.is_independent() {
            return Outcome::DECLINED;
        }
        state.session.uncork();
        state.transmit();
        Outcome {
            result: Some(()),
            needs_engine: state.needs_engine(),
        }
    }

    /// Polls once if no message has arrived. It leaves an end or a failure to the engine.
    #[inline]
    pub(crate) fn try_recv(&self) -> Outcome<Option<Message>> {
        let state = &mut *self.lock();
        if state.has_readers || !state.is_independent() {
            return Outcome::DECLINED;
        }
        if !state.session.has_message() {
            self.poll_out_of_line(state);
        }
        let is_claimed = state.session.claim();
        state.transmit();
        Outcome {
            needs_engine: state.needs_engine(),
            result: state
                .session
                .take_claimed(is_claimed)
                .map_or(Some(None), |taken| taken.ok()?.map(Some)),
        }
    }

    /// Takes a message that has arrived, or that does within the caller's patience.
    #[inline(always)]
    pub(crate) fn recv(&self, patience: Patience) -> Outcome<Message> {
        let mut state = self.lock();
        if state.has_readers || state.independence == Independence::None {
            return Outcome::DECLINED;
        }
        if !state.session.has_message() && state.is_independent() {
            self.await_message(&mut state, patience);
        }
        // Credit goes out first, so that the message is moved only once.
        let is_claimed = !state.has_readers && state.session.has_message() && state.session.claim();
        if state.session.may_transmit() && state.is_independent() {
            state.transmit();
        }
        Outcome {
            needs_engine: state.needs_engine(),
            result: if is_claimed {
                state.session.pop()
            } else {
                None
            },
        }
    }

    #[inline(always)]
    fn await_message(&self, state: &mut MutexGuard<'_, State>, patience: Patience) {
        let is_on_socket = state.links.as_ref().is_none_or(Links::is_on_socket);
        // A task seldom finds anything on a socket that it has just drained, unless the peer streams.
        if is_on_socket && !patience.is_thread {
            if state.backoff.is_worth_trying() && self.poll_directly(state, Effort::Once) {
                return state.backoff.handle_hit();
            }
            return state.backoff.handle_miss();
        }
        if self.poll_directly(state, Effort::Once) || patience.spin.is_zero() {
            return;
        }
        if !state.backoff.is_worth_trying() {
            return state.backoff.handle_miss();
        }
        let polls = if is_on_socket { 1 } else { POLLS_PER_ROUND };
        let mut since = None;
        loop {
            for _ in 0..polls {
                if state.poll_with(Effort::Spin, Links::poll_carrier) {
                    if state.session.has_message() {
                        state.hits = state.hits.saturating_add(1);
                        return state.backoff.handle_hit();
                    } else if state.session.is_transferring() || state.needs_engine() {
                        return;
                    }
                }
            }
            let spun: Duration = MutexGuard::unlocked_fair(state, || {
                let now = Instant::now();
                now - *since.get_or_insert(now)
            });
            if state.session.has_message() || state.has_readers || !state.is_independent() {
                return;
            } else if spun >= patience.spin {
                return state.backoff.handle_miss();
            }
        }
    }
}
