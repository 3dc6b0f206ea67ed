//! The side that answers calls.

mod connections;
mod queue;
mod state;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rivelet_blob::DialPoint;
use rivelet_core::Buffer;
use rivelet_core::drive::{Driver, Operation, Signal, Unusable, Wait};

use self::connections::{Arrival, Origin};
use self::state::State;
use crate::xdr::word_at;
use crate::{Builder, Error, Message, Status, addresses, link};

/// A listener, and the calls of all its connections. Clones share it.
///
/// Dropping the last one closes the port. Calls that were handed out can still be answered, and
/// replies get 2 s to leave.
#[derive(Clone, Debug)]
pub struct Responder(Arc<Owner>);

#[derive(Debug)]
struct Owner {
    driver: Driver<State>,
    local_addr: SocketAddr,
}

impl AsRef<Driver<State>> for Owner {
    fn as_ref(&self) -> &Driver<State> {
        &self.driver
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.driver.with_if_usable(State::stop_listening);
    }
}

impl Responder {
    pub(crate) fn start(settings: Builder, point: &DialPoint) -> Result<Self, Error> {
        let addresses = addresses::resolve(point)?;
        let listen = |address: SocketAddr| {
            settings.check_exposure(address.ip())?;
            link::listen(settings.transport, address)
        };
        let mut listener = listen(addresses[0]);
        for &address in &addresses[1..] {
            listener = listener.or_else(|_| listen(address));
        }
        let listener = listener?;
        let (local_addr, spin) = (listener.local_addr(), settings.spin);
        let driver = Driver::spawn("rivelet-oncrpc", State::new(settings, listener)?, spin);
        let driver = driver.map_err(|cause| Error::io("start a thread", cause))?;
        Ok(Self(Arc::new(Owner { driver, local_addr })))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// The next whole call from any connection. A bad call or a failed connection never shows here,
    /// and is logged. Dropping the future loses nothing.
    ///
    /// Calls come in the order in which they arrived. Those of a client that is not reading its
    /// replies are held back, and all are while the [reply budget](Builder::reply_budget) runs low.
    ///
    /// # Errors
    ///
    /// The listener itself has failed, as when its RDMA device is removed.
    pub fn next_call(&self) -> NextCall {
        NextCall(Wait::new(self.0.clone(), Taking))
    }
}

rivelet_core::future! {
    /// The wait for a call. It fails only if the listener's device has been removed.
    NextCall(Taking) -> Result<Call, Error>
}

struct Taking;

impl Operation for Taking {
    type Source = State;
    type Handle = Arc<Owner>;
    type Output = Result<Call, Error>;

    #[inline]
    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, owner: &Self::Handle, state: &mut State) -> Option<Self::Output> {
        let call = |Arrival {
                        origin,
                        peer,
                        bytes,
                    }| Call {
            bytes,
            peer,
            origin: Some(origin),
            driver: owner.driver.clone(),
        };
        state.take().map(|result| result.map(call))
    }

    fn signal<'a>(&self, _: &Self::Handle, state: &'a mut State) -> Option<&'a mut Signal> {
        Some(&mut state.has_arrivals)
    }

    fn fail(&mut self, error: Unusable) -> Self::Output {
        Err(error.into())
    }
}

/// A call to answer, on any thread and at any time. It owns its bytes.
///
/// Until it is answered or dropped it takes one of its connection's credits, and its share of the
/// [receive budget](Builder::receive_budget). Dropping it
/// [discards](Self::discard) it.
pub struct Call {
    bytes: Buffer,
    peer: SocketAddr,
    /// Taken when it ends.
    origin: Option<Origin>,
    driver: Driver<State>,
}

impl Call {
    /// The whole RPC message, however it travelled. [`CallHeader::decode`](crate::CallHeader::decode) reads it.
    pub fn bytes(&self) -> &Buffer {
        &self.bytes
    }

    /// Its XID, with which its reply must begin.
    pub fn xid(&self) -> u32 {
        word_at(&self.bytes, 0).expect("a link hands over no shorter call")
    }

    /// Where it came from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// Sends a whole RPC reply, without waiting.
    ///
    /// # Errors
    ///
    /// The reply has another XID or is too large, and the requester has been told of a failure
    /// instead; or the connection has ended.
    pub fn reply(mut self, reply: impl Into<Message>) -> Result<(), Error> {
        let (xid, reply) = (self.xid(), reply.into());
        let origin = self.end().expect("it ends once");
        let checked = match reply.check() {
            Ok(other) if other != xid => Err(Error::invalid(format_args!(
                "the reply to call {xid:#x} has the XID {other:#x}"
            ))),
            other => other,
        };
        self.driver.with(|state| {
            match checked.and_then(|_| state.settings.check_size("reply", reply.bytes.len())) {
                Ok(()) => state.reply(origin, reply),
                Err(error) => state
                    .reply(origin, Status::SystemError.to_reply(xid).into())
                    .and(Err(error)),
            }
        })?
    }

    /// Replies with a status and no results.
    ///
    /// # Errors
    ///
    /// As [`Self::reply`].
    pub fn reply_status(self, status: Status) -> Result<(), Error> {
        let reply = status.to_reply(self.xid());
        self.reply(reply)
    }

    /// Sends no reply, and frees its buffers and its credit here. The requester cannot be told, so
    /// on RDMA it counts that credit as spent until it reconnects.
    pub fn discard(self) {}

    /// Ends its connection, with every other call on it.
    pub fn disconnect(mut self) {
        let origin = self.end().expect("it ends once");
        self.driver.with_if_usable(|state| state.disconnect(origin));
    }

    /// Frees its bytes, before their share of the budget goes to another call.
    fn end(&mut self) -> Option<Origin> {
        self.bytes = Buffer::new();
        self.origin.take()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(origin) = self.end() {
            self.driver.with_if_usable(|state| state.discard(origin));
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Call({:#x} from {}, {} bytes)",
            self.xid(),
            self.peer,
            self.bytes.len()
        )
    }
}
