use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use rivelet_blob::DialPoint;

use crate::future::Connect;
use crate::{Error, ErrorKind, Requester, Responder};

/// Long enough to mean never, and short enough to add to any `Instant`.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

const RECEIVE_BUDGET: usize = 256 << 20;
const REPLY_BUDGET: usize = 512 << 20;

/// What calls travel on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// RPC-over-RDMA version 1. It needs the `verbs` feature.
    Rdma,
    /// TCP with record marking, which every ONC RPC server speaks.
    Tcp,
    /// RPC-over-RDMA's headers and credits on TCP, in rivelet's own framing, with no chunks.
    Framed,
}

/// The settings of a [`Requester`] or a [`Responder`]. Connecting or listening refuses any that is out of range.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) transport: Transport,
    pub(crate) credits: u32,
    pub(crate) max_message: usize,
    pub(crate) inline_size: usize,
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) windows: bool,
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) remote_invalidation: bool,
    pub(crate) max_connections: usize,
    receive_budget: Option<usize>,
    reply_budget: Option<usize>,
    pub(crate) stall_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) spin: Duration,
    /// Listening reports any that could not be read.
    allowed: Vec<Result<IpNet, Error>>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($type:ty);)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $type) -> Self {
            Self { $name, ..self }
        }
    )*};
}

impl Builder {
    /// The defaults, for a transport.
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            credits: 32,
            max_message: 4 << 20,
            inline_size: 4096,
            windows: true,
            remote_invalidation: true,
            max_connections: 1024,
            receive_budget: None,
            reply_budget: None,
            stall_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            call_timeout: Duration::from_secs(60),
            spin: Duration::from_micros(50),
            allowed: Vec::new(),
        }
    }

    /// Lets a responder take connections from an IP address, or from a network such as `192.0.2.0/24`.
    /// Call it for each. `0.0.0.0/0` and `::/0` allow anyone.
    ///
    /// Peers on loopback are always allowed, and with no others a responder listens only there. The
    /// protocol is in the clear, so this is worth only as much as the network's addresses are.
    pub fn allow(mut self, peers: impl Display) -> Self {
        let text = peers.to_string();
        let address = text
            .trim()
            .parse()
            .map(|it: IpAddr| it.to_canonical().into());
        self.allowed.push(address.or(text.trim().parse()).map_err(|_| {
            Error::invalid(format_args!(
                "cannot allow {text:?}: it is neither an IP address nor a network such as 192.0.2.0/24"
            ))
        }));
        self
    }

    pub(crate) fn allows(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        peer.is_loopback() || self.allowed.iter().flatten().any(|it| it.contains(&peer))
    }

    pub(crate) fn check_exposure(&self, local: IpAddr) -> Result<(), Error> {
        if let Some(Err(error)) = self.allowed.iter().find(|it| it.is_err()) {
            return Err(error.clone());
        }
        if self.allowed.is_empty() && !local.to_canonical().is_loopback() {
            return Err(Error::invalid(format_args!(
                "cannot listen on {local}, where anyone on the network could call: name the peers with `allow`"
            )));
        }
        Ok(())
    }

    setters! {
        /// The most calls in flight on a connection, from 1 to 1,024: 32 by default. More wait at the requester.
        credits(u32);
        /// The most bytes in a whole call or reply, from 1 KiB to 1 GiB: 4 MiB by default.
        max_message(usize);
        /// The longest RDMA send, from 1 to 256 KiB: 4 KiB by default. Each direction uses the smaller of the two sides'.
        /// On a stream, the longest call that needs no share of the [receive budget](Self::receive_budget).
        inline_size(usize);
        /// Whether a requester exposes memory through windows where the device has them, which is
        /// the default, or registers it for each call.
        windows(bool);
        /// Whether a reply may invalidate one of its call's keys, which is the default.
        remote_invalidation(bool);
        /// The most connections of a responder: 1,024 by default. A newcomer then takes the place of one that
        /// has been idle for the [stall timeout](Self::stall_timeout), or else is refused.
        max_connections(usize);
        /// How long a client may take to move 64 KiB of a call or of its replies, while other calls wait
        /// for a responder's budgets: 10 s by default. Then its connection is closed.
        stall_timeout(Duration);
        /// How long connecting may take: 10 s by default.
        connect_timeout(Duration);
        /// How long a call may take, with its wait for credit: 60 s by default.
        call_timeout(Duration);
        /// How long a waiting caller polls before it sleeps: 50 µs by default.
        spin(Duration);
    }

    /// The most bytes of calls that a responder holds for all its connections, from when it starts to
    /// read each until that is answered or dropped. It is at least `max_message`, and otherwise
    /// 256 MiB by default.
    ///
    /// Connections wait for it in order. Calls of up to `inline_size` never wait.
    pub fn receive_budget(self, bytes: usize) -> Self {
        Self {
            receive_budget: Some(bytes),
            ..self
        }
    }

    /// The most bytes of unsent replies that a responder holds for all its connections. It is at
    /// least twice `max_message`, and otherwise 512 MiB by default.
    ///
    /// From a quarter of it, [`Responder::next_call`] waits for replies to leave. If replies to calls
    /// that were already taken go over it, the connection that has been stalled longest is closed.
    pub fn reply_budget(self, bytes: usize) -> Self {
        Self {
            reply_budget: Some(bytes),
            ..self
        }
    }

    pub(crate) fn receive_limit(&self) -> usize {
        self.receive_budget
            .unwrap_or(RECEIVE_BUDGET.max(self.max_message))
    }

    pub(crate) fn reply_limit(&self) -> usize {
        self.reply_budget
            .unwrap_or(REPLY_BUDGET.max(self.max_message.saturating_mul(2)))
    }

    /// Connects to `HOST:PORT`. The name is resolved off this thread, and its addresses are raced
    /// as RFC 8305 describes.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] at once for a bad setting or address. The future tells why no
    /// connection could be made, and dropping it abandons the attempt.
    pub fn connect(&self, address: impl Display) -> Result<Connect, Error> {
        Requester::start(self.clone(), self.check(address)?)
    }

    /// Listens on `HOST:PORT`. Port 0 picks one. RDMA needs the address of an RDMA interface, or a wildcard.
    /// Beyond loopback, some peers must be [allowed](Self::allow).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a bad setting or address, or why the port could not be bound.
    pub fn listen(&self, address: impl Display) -> Result<Responder, Error> {
        Responder::start(self.clone(), &self.check(address)?)
    }

    fn check(&self, address: impl Display) -> Result<DialPoint, Error> {
        for (name, value, least, most) in [
            ("credits", self.credits as usize, 1, 1024),
            ("max_message", self.max_message, 1 << 10, 1 << 30),
            ("inline_size", self.inline_size, 1 << 10, 256 << 10),
            ("max_connections", self.max_connections, 1, usize::MAX),
            (
                "receive_budget",
                self.receive_limit(),
                self.max_message,
                usize::MAX,
            ),
            (
                "reply_budget",
                self.reply_limit(),
                self.max_message.saturating_mul(2),
                usize::MAX,
            ),
        ] {
            if !(least..=most).contains(&value) {
                return Err(Error::invalid(format_args!(
                    "the setting {name} is {value}, which is not from {least} to {most}"
                )));
            }
        }
        address.to_string().parse().map_err(Error::invalid)
    }

    pub(crate) fn check_size(&self, what: &str, len: usize) -> Result<(), Error> {
        let limit = self.max_message;
        if len > limit {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format_args!(
                    "a {what} of {len} bytes is over the limit of {limit}; raise `max_message`"
                ),
            ));
        }
        Ok(())
    }
}
