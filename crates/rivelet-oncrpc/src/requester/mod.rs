//! The side that makes calls.

mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use rivelet_blob::DialPoint;
use rivelet_core::drive::{Driver, Operation, Signal, Unusable, Wait};

use self::state::{CallId, State};
use crate::builder::FOREVER;
use crate::{Builder, CallHeader, Error, Reply, Request, addresses, link};

/// One connection to a server, on which any number of tasks can make calls. Clones share it.
///
/// It does not reconnect: after [`Disconnected`](crate::ErrorKind::Disconnected), make another.
#[derive(Clone, Debug)]
pub struct Requester {
    driver: Driver<State>,
    next_xid: Arc<AtomicU32>,
}

impl Requester {
    pub(crate) fn start(settings: Builder, point: DialPoint) -> Result<Connect, Error> {
        let xid = getrandom::u32().map_err(|cause| {
            Error::io("get random bytes", std::io::Error::other(cause.to_string()))
        })?;
        let deadline = Instant::now() + settings.connect_timeout.min(FOREVER);
        let no_thread = |cause| Error::io("start a thread", cause);
        let state = State::new(settings.clone(), point.to_string(), deadline)?;
        let driver = Driver::spawn("rivelet-oncrpc", state, settings.spin).map_err(no_thread)?;
        let connecting = driver.clone();
        let connect = move || {
            let dial = move |address, timeout| link::dial(&settings, address, timeout);
            let link =
                addresses::resolve(&point).and_then(|found| addresses::race(found, deadline, dial));
            connecting.with_if_usable(|state| state.attach(link));
        };
        std::thread::Builder::new()
            .spawn(connect)
            .map_err(no_thread)?;
        Ok(Connect(Wait::new(driver, Connecting(xid))))
    }

    /// An XID that this connection has not used lately. They start at a random number.
    pub fn next_xid(&self) -> u32 {
        self.next_xid.fetch_add(1, Relaxed)
    }

    /// Encodes a call with the next XID.
    ///
    /// # Errors
    ///
    /// As [`CallHeader::encode`].
    pub fn request(&self, header: &CallHeader, arguments: &[u8]) -> Result<Request, Error> {
        Request::encode(self.next_xid(), header, arguments)
    }

    /// Starts a call at once. Without credit it waits its turn.
    ///
    /// If the future is dropped or the time runs out, a call that was waiting is never sent. One
    /// that was sent keeps its credit, its XID and its memory until its reply comes or the
    /// connection ends, since the server cannot be told. [`Transport::Tcp`](crate::Transport::Tcp) has none of those to keep.
    ///
    /// # Errors
    ///
    /// Each [`ErrorKind`](crate::ErrorKind) says whether the call may have run. A refusal by the
    /// server is no error here, but one of [`Reply::results`](crate::Reply::results).
    pub fn call(&self, request: Request) -> Response {
        let id = self
            .driver
            .with(|state| state.start(request))
            .unwrap_or_default();
        Response(Wait::new(self.driver.clone(), Calling(id)))
    }

    /// How many of the server's messages were dropped, as malformed or for no open call.
    pub fn dropped_replies(&self) -> u64 {
        self.driver.peek(State::dropped_replies).unwrap_or_default()
    }

    /// Why the connection has ended, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.driver
            .peek(|state| state.connected()?.err())
            .unwrap_or_else(|error| Some(error.into()))
    }
}

rivelet_core::future! {
    /// A connection being made. Dropping it closes the connection once that is made.
    Connect(Connecting) -> Result<Requester, Error>
}

struct Connecting(u32);

impl Operation for Connecting {
    type Source = State;
    type Handle = Driver<State>;
    type Output = Result<Requester, Error>;

    const NEVER_SPINS: bool = true;

    fn attempt(&mut self, driver: &Self::Handle, state: &mut State) -> Option<Self::Output> {
        let requester = |()| Requester {
            driver: driver.clone(),
            next_xid: Arc::new(self.0.into()),
        };
        state.connected().map(|result| result.map(requester))
    }

    fn signal<'a>(&self, _: &Self::Handle, state: &'a mut State) -> Option<&'a mut Signal> {
        Some(&mut state.has_connected)
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

rivelet_core::future! {
    /// A call under way. See [`Requester::call`].
    Response(Calling) -> Result<Reply, Error>
}

struct Calling(CallId);

impl Operation for Calling {
    type Source = State;
    type Handle = Driver<State>;
    type Output = Result<Reply, Error>;

    const STARTS_AT_ONCE: bool = true;

    fn attempt(&mut self, _: &Self::Handle, state: &mut State) -> Option<Self::Output> {
        state.take(self.0).map(|result| result.map(Reply))
    }

    fn signal<'a>(&self, _: &Self::Handle, state: &'a mut State) -> Option<&'a mut Signal> {
        state.finished(self.0)
    }

    fn cancel(&mut self, _: &Self::Handle, state: &mut State) {
        state.cancel(self.0);
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}
