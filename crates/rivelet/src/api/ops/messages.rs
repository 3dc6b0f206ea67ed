//! Sending, flushing, receiving and pinging.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rivelet_core::drive::{Operation, Patience, Signal, Unusable, Wait};
use rivelet_proto::{Error, Failure, Message};

use crate::api::connection::Handle;
use crate::engine::{Dispatch, Engine, Received, WaitId};

rivelet_core::future! {
    /// The future of [`send`](crate::Connection::send) and [`feed`](crate::Connection::feed).
    SendMessage(Sending) -> Result<(), Failure<Message>>
}

impl SendMessage {
    #[inline]
    pub(in crate::api) fn new(handle: Handle, message: Message, dispatch: Dispatch) -> Self {
        Self(Wait::new(handle, Sending { message, dispatch }))
    }
}

pub(in crate::api) struct Sending {
    pub(in crate::api) message: Message,
    pub(in crate::api) dispatch: Dispatch,
}

impl Operation for Sending {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Failure<Message>>;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    #[inline(always)]
    fn attempt_directly(&mut self, handle: &Handle, _: Patience) -> Option<Self::Output> {
        (handle.on_datapath(|path| path.send(&mut self.message, self.dispatch))).map(Ok)
    }

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        match connection.send(shared, &mut self.message, self.dispatch) {
            Ok(is_accepted) => is_accepted.then_some(Ok(())),
            Err(error) => Some(Err(Failure::new(error, std::mem::take(&mut self.message)))),
        }
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).writable())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(Failure::new(
            error.into(),
            std::mem::take(&mut self.message),
        ))
    }
}

rivelet_core::future! {
    /// The future of [`flush`](crate::Connection::flush).
    Flush(Flushing) -> Result<(), Error>
}

impl Flush {
    pub(in crate::api) fn new(handle: Handle) -> Self {
        Self(Wait::new(handle, Flushing { count: None }))
    }
}

struct Flushing {
    /// How many messages had been accepted when it began. Later ones cannot hold it up.
    count: Option<u64>,
}

impl Operation for Flushing {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<(), Error>;

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        let accepted = || connection.session().traffic().messages_sent;
        let count = *self.count.get_or_insert_with(accepted);
        connection.poll_flush(shared, count)
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).writable())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

rivelet_core::future! {
    /// The future of [`recv`](crate::Connection::recv).
    Recv(Receiving<false>) -> Result<Option<Message>, Error>
}

impl Recv {
    #[inline]
    pub(in crate::api) fn new(handle: Handle) -> Self {
        Self(Wait::new(handle, Receiving::default()))
    }
}

#[derive(Default)]
pub(in crate::api) struct Receiving<const IN_STREAM: bool> {
    wait: Option<WaitId>,
}

impl<const IN_STREAM: bool> Operation for Receiving<IN_STREAM> {
    type Source = Engine;
    type Handle = Handle;
    type Output = Received;
    const POLLS_ONCE: bool = IN_STREAM;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    #[inline(always)]
    fn attempt_directly(&mut self, handle: &Handle, patience: Patience) -> Option<Self::Output> {
        (handle.on_datapath(|path| path.recv(patience))).map(|message| Ok(Some(message)))
    }

    #[inline(always)]
    fn has_watch(handle: &Handle) -> bool {
        handle.datapath().is_watched()
    }

    #[inline(never)]
    fn poll_watched(&mut self, handle: &Handle, cx: &mut Context<'_>) -> Option<Poll<Received>> {
        let polled = handle.on_datapath(|path| path.poll_recv(cx, &mut self.wait))?;
        Some(polled.map(|message| Ok(Some(message))))
    }

    #[inline(always)]
    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        connection.recv_passively(shared)
    }

    fn prepare_to_spin(&mut self, handle: &Handle, engine: &mut Engine) -> u32 {
        let (mut connection, shared) = handle.state(engine);
        connection.activate(shared);
        connection.take_direct_hits()
    }

    fn leaves_armed(&self, engine: &Engine) -> bool {
        engine.is_all_armed()
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).readable())
    }

    fn cancel(&mut self, handle: &Handle, engine: &mut Engine) {
        let (mut connection, shared) = handle.state(engine);
        connection.cancel_recv(shared);
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

rivelet_core::future! {
    /// The future of [`ping`](crate::Connection::ping).
    Ping(Pinging) -> Result<Duration, Error>
}

impl Ping {
    pub(in crate::api) fn new(handle: Handle) -> Self {
        Self(Wait::new(handle, Pinging { sent: None }))
    }
}

struct Pinging {
    /// The ping's number, and when it left.
    sent: Option<(u64, Instant)>,
}

impl Operation for Pinging {
    type Source = Engine;
    type Handle = Handle;
    type Output = Result<Duration, Error>;

    fn attempt(&mut self, handle: &Handle, engine: &mut Engine) -> Option<Self::Output> {
        let (mut connection, shared) = handle.state(engine);
        let rtt = connection.with_session(shared, |session| {
            let (number, at) = *self
                .sent
                .get_or_insert_with(|| (session.ping(), Instant::now()));
            Some(session.poll_pong(number)?.map(|()| at.elapsed()))
        })?;
        Some(rtt.inspect(|&rtt| connection.note_rtt(rtt)))
    }

    fn signal<'a>(&self, handle: &Handle, engine: &'a mut Engine) -> Option<&'a mut Signal> {
        Some(handle.entry(engine).progressed())
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}
