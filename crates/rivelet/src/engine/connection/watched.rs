//! A connection whose socket is left to the task that receives from it.
//!
//! That task waits in its runtime's reactor and takes only the connection's lock. Any other use of the
//! connection that needs the engine takes the socket back, as does a task that stops reading.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use rivelet_core::drive::{Signal, Watch};
use rivelet_proto::Message;

use super::datapath::{Datapath, Outcome, State};
use crate::link::Effort;
use crate::link::links::Links;

/// A task that has read its socket this often, and still has no message, turns to the engine.
const READS_PER_WAKE_UP: u32 = 16;

/// Tells a task that waits on a watch from one that has been recalled.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct WaitId(u32);

impl Datapath {
    #[inline(always)]
    pub(crate) fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    pub(crate) fn mark_as_byte_stream(&self) {
        self.is_byte_stream.store(true, Relaxed);
    }

    pub(super) fn is_byte_stream(&self) -> bool {
        self.is_byte_stream.load(Relaxed)
    }

    /// Whether a task waits on the watch, or a caller has the datapath now.
    pub(super) fn is_awaited(&self) -> bool {
        let is_awaited = |state: &State| state.watch.as_ref().is_some_and(Watch::is_awaited);
        self.is_watched() && self.try_lock().is_none_or(|state| is_awaited(&state))
    }

    pub(super) fn begin_watch(&self, state: &mut State, watch: Watch) {
        state.watch = Some(watch);
        self.is_watched.store(true, Relaxed);
        self.is_self_polled.store(true, Relaxed);
    }

    /// Has the task that waits on the watch, if there is one, wait on `readable` instead.
    #[cold]
    pub(super) fn recall_waiter(&self, state: &mut State, readable: &mut Signal) {
        if let Some(watch) = &mut state.watch {
            watch.recall_waiter(readable);
        }
    }

    #[cold]
    pub(super) fn end_watch(&self, state: &mut State, readable: &mut Signal) {
        if let Some(mut watch) = state.watch.take() {
            state.has_readers |= watch.is_awaited();
            watch.recall_waiter(readable);
            self.is_watched.store(false, Relaxed);
            self.is_self_polled.store(false, Relaxed);
        }
    }

    /// Takes a message, or waits for the socket. `wait` is the caller's own, and starts as `None`.
    #[inline]
    pub(crate) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        wait: &mut Option<WaitId>,
    ) -> Outcome<Poll<Message>> {
        // In a crowd it has left the cache since the last message, and misses are cheaper together.
        rivelet_core::prefetch(self);
        let state = &mut *self.lock();
        if let Some(Links::Rails(rails)) = &state.links {
            rails.prefetch();
        }
        let Some(watch) = &mut state.watch else {
            return Outcome::DECLINED;
        };
        let has_turn = match *wait {
            Some(id) => id == state.last_wait && watch.is_awaited(),
            None => !state.has_readers,
        };
        if !has_turn {
            return Outcome::DECLINED;
        }
        watch.end_wait();
        state.has_readers = false;
        if !self.is_self_polled.load(Relaxed) {
            self.is_self_polled.store(true, Relaxed);
        }

        let is_pending = !state.session.has_message() && state.read_watched(cx).is_pending();
        let is_claimed = state.session.has_message() && state.session.claim();
        state.transmit();
        let needs_engine = state.needs_engine();
        if is_pending {
            state.has_readers = true;
            state.last_wait.0 = state.last_wait.0.wrapping_add(1);
            *wait = Some(state.last_wait);
        }
        let result = match is_claimed {
            true => state.session.pop().map(Poll::Ready),
            false => is_pending.then_some(Poll::Pending),
        };
        Outcome {
            result,
            needs_engine,
        }
    }
}

impl State {
    /// Reads until there is a message, or something that only the engine can see to.
    #[inline]
    fn read_watched(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (Some(watch), Some(links), session) =
            (&mut self.watch, &mut self.links, &mut self.session)
        else {
            return Poll::Ready(());
        };
        self.sends_since_poll = 0;
        for _ in 0..READS_PER_WAKE_UP {
            if session.has_message() || !session.awaits_only_its_link() {
                break;
            }
            let read = || {
                links.poll_carrier(session, Effort::Once);
                links.is_drained()
            };
            if !std::task::ready!(watch.poll_read(cx, read)) {
                break;
            }
        }
        Poll::Ready(())
    }
}
