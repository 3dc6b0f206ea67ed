//! What the stream of messages and the stream of bytes have in common.
//!
//! A framework polls every part of its transport each time that its task runs. A part with nothing
//! to do must not take the lock then, since that wakes whoever sleeps on the links, which is often
//! the same task.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use rivelet_core::drive::Wait;
use rivelet_proto::{Error, Message};

use crate::api::connection::Connection;
use crate::api::ops::close::Close;
use crate::api::ops::messages::Receiving;

/// Polls the future in `slot`, starting one if there is none, and empties the slot when it is done.
#[inline]
fn poll_in<F: Future + Unpin>(
    slot: &mut Option<F>,
    cx: &mut Context<'_>,
    start: impl FnOnce() -> F,
) -> Poll<F::Output> {
    let output = ready!(Pin::new(slot.get_or_insert_with(start)).poll(cx));
    *slot = None;
    Poll::Ready(output)
}

#[derive(Debug, Default)]
pub(super) struct Reader {
    next: Option<Wait<Receiving<true>>>,
    /// How often the readers had been notified before `next` was last polled, and with which waker.
    last_poll: Option<(u32, Waker)>,
    end: Option<Result<(), Error>>,
}

impl Reader {
    /// Gives the end, whether clean or not, as often as it is asked.
    #[inline]
    pub(super) fn poll(
        &mut self,
        connection: &Connection,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Message>, Error>> {
        if let Some(end) = &self.end {
            return Poll::Ready(end.clone().map(|()| None));
        }
        let notifications = connection.0.datapath().notifications();
        if self.next.as_ref().is_some_and(Wait::awaits_only_its_signal)
            && let Some((before, waker)) = &self.last_poll
            && *before == notifications
            && waker.will_wake(cx.waker())
        {
            return Poll::Pending;
        }
        let start = || Wait::new(connection.0.clone(), Receiving::default());
        let Poll::Ready(received) = poll_in(&mut self.next, cx, start) else {
            match &mut self.last_poll {
                Some((before, waker)) if waker.will_wake(cx.waker()) => *before = notifications,
                last_poll => *last_poll = Some((notifications, cx.waker().clone())),
            }
            return Poll::Pending;
        };
        match &received {
            Ok(Some(_)) => {}
            Ok(None) => self.end = Some(Ok(())),
            Err(error) => self.end = Some(Err(error.clone())),
        }
        Poll::Ready(received)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some()
    }
}

#[derive(Debug, Default)]
pub(super) struct Finisher {
    finishing: Option<Close>,
    outcome: Option<Result<(), Error>>,
}

impl Finisher {
    pub(super) fn poll(
        &mut self,
        connection: &Connection,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let outcome = match self.outcome.take() {
            Some(known) => known,
            None => ready!(poll_in(&mut self.finishing, cx, || connection.finish())),
        };
        Poll::Ready(self.outcome.insert(outcome).clone())
    }
}
