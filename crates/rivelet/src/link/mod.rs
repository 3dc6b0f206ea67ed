//! The links, and the traits through which the engine knows them.
//!
//! A connection begins on a [`SocketLink`], its *control link*, which carries the handshake. That may
//! set up a [`FabricLink`] to carry the session. Each kind of link has a provider that makes it, and
//! the [`registry`] lists the providers. Between hosts each link then becomes one of the connection's [`rails`].

pub(crate) mod channel;
mod deframer;
mod incoming_body;
mod inline_body;
pub(crate) mod interfaces;
pub(crate) mod links;
pub(crate) mod os;
pub(crate) mod path;
pub(crate) mod poller;
pub(crate) mod providers;
pub(crate) mod rail;
pub(crate) mod rails;
pub(crate) mod rate_limiter;
pub(crate) mod registry;
mod rudp;
pub(crate) mod set;
#[cfg_attr(not(feature = "__testing"), allow(unreachable_pub))]
pub(crate) mod shm;
#[cfg_attr(not(feature = "__testing"), allow(unreachable_pub))]
pub(crate) mod tcp;
#[cfg_attr(not(feature = "__testing"), allow(unreachable_pub))]
pub(crate) mod tls;
#[cfg(feature = "ucx")]
mod ucx;
#[cfg(feature = "__testing")]
mod unix;
#[cfg(feature = "verbs")]
#[cfg_attr(not(feature = "__testing"), allow(unreachable_pub))]
pub(crate) mod verbs;

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rivelet_blob::DialProtocol;
use rivelet_core::drive::Arm;
use rivelet_proto::Error;
pub(crate) use rivelet_proto::handshake::Role;
use rivelet_proto::link_io::{BodyId, FrameParts, Inbound, LinkProfile, OutgoingBody};
use rivelet_proto::route::Attempt;

use self::poller::Token;
use self::registry::Transport;

/// Delivers each frame once, or fails.
///
/// A link is a plain state object with no thread or future. These methods run under locks, so none
/// may block.
pub(crate) trait Link: Send {
    fn profile(&self) -> LinkProfile;

    fn independence(&self) -> Independence {
        Independence::WhileActive
    }

    /// Whether a frame would leave promptly. While it would not, messages are packed more densely.
    fn has_room(&self) -> bool;

    /// Whether every frame would arrive even if this process exited now. A link that cannot tell
    /// says no, and the peer is asked.
    fn is_flushed(&self) -> bool {
        false
    }

    /// Sends a frame that has no body.
    ///
    /// A session sends only while there is room. A handshake's frames and the last notice, which are
    /// few, must be taken even without.
    fn send(&mut self, frame: &[u8]) -> Result<(), Error>;

    /// The same, while there is room. `scratch` is for joining the frame's parts.
    fn send_parts(&mut self, parts: FrameParts<'_>, scratch: &mut Vec<u8>) -> Result<(), Error> {
        parts.join(scratch);
        self.send(scratch)
    }

    /// Sends a frame and its body, while there is room. It may hold them back to go with the next.
    fn feed(
        &mut self,
        frame: &[u8],
        body: Option<OutgoingBody>,
        inbound: &mut dyn Inbound,
    ) -> Result<(), Error>;

    /// Sends the next bytes of its TLS stream, of which there are at most
    /// [`MAX_BODY`](rivelet_proto::link_io::MAX_BODY). They must be taken even without room. Only a socket
    /// link, and a fabric that [can be encrypted](Exposure::Encryptable), are asked.
    fn send_records(&mut self, _records: &[IoSlice<'_>]) -> Result<(), Error> {
        unreachable!("this link is never encrypted")
    }

    /// Sends the frames that were held back. It follows the last of every run of [`Self::feed`].
    fn uncork(&mut self, _inbound: &mut dyn Inbound) -> Result<(), Error> {
        Ok(())
    }

    /// Drops its views of an unfinished body's memory, and returns whether it could. It then sends a copy
    /// or discards what arrives, and completes the body as usual. It is asked again after each poll.
    fn let_go(&mut self, _id: BodyId) -> bool {
        false
    }

    /// Does a bounded amount of work, and returns whether there was any.
    fn poll(&mut self, inbound: &mut dyn Inbound, effort: Effort) -> Result<bool, Error>;

    /// Prepares for a sleep. After [`Arm::Sleep`], the poller reports any work that comes before its time.
    fn arm(&mut self) -> Result<Arm, Error>;

    /// It is polled from now on, so its peer need not wake it.
    fn disarm(&mut self) {}

    /// Frees what a burst of traffic made it allocate. It is called at each heartbeat.
    fn shrink(&mut self) {}

    fn stats(&self) -> LinkStats {
        LinkStats::default()
    }
}

/// When a link can be used without the endpoint's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Independence {
    /// Never, since it does work for other links.
    None,
    /// While it is not armed.
    WhileActive,
    /// Also while it is armed, which it stays for as long as it has room.
    Always,
}

/// How hard a link should look for work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effort {
    /// The poller was asked and did not report the link, so a system call would find nothing.
    Unreported,
    /// The poller reported the link, or its timer is due.
    Reported,
    /// The poller was not asked. Look once.
    Once,
    /// Nothing else is active. Where looking is cheap, look for a moment.
    Spin,
}

impl Effort {
    /// How often to look where that costs no system call.
    fn tries(self) -> u32 {
        if self == Self::Spin { 64 } else { 1 }
    }
}

/// What only some links know.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkStats {
    pub(crate) resent_bytes: u64,
    pub(crate) copied_bytes: u64,
    pub(crate) rtt: Option<Duration>,
}

impl LinkStats {
    fn add(&mut self, other: Self) {
        self.resent_bytes += other.resent_bytes;
        self.copied_bytes += other.copied_bytes;
        self.rtt = other.rtt.or(self.rtt);
    }
}

/// A link that is dialled or accepted, and can carry a handshake. Polling it costs a system call.
pub(crate) trait SocketLink: Link {
    fn transport(&self) -> Transport;

    /// Has the poller report the link as `token` from now on, or not at all.
    fn watch(&mut self, token: Option<Token>) -> Result<(), Error>;

    /// Its socket, unless other links share that. The poller reports such a socket until it is drained.
    fn own_socket(&self) -> Option<Arc<dyn AsFd + Send + Sync>> {
        None
    }

    /// Keeps a port that it shares bound after the link has gone, so that the next is dialled from there too.
    fn hold_port(&self) -> Option<HeldPort> {
        None
    }

    /// Whether the last poll left nothing unread in its own socket.
    fn is_drained(&self) -> bool {
        true
    }

    fn local_addr(&self) -> SocketAddr;

    fn peer_addr(&self) -> SocketAddr;

    /// Whether the peer has sent anything at all.
    fn has_heard(&self) -> bool;

    /// The handshake has succeeded, so limits that are meant for strangers no longer apply.
    fn established(&mut self) {}

    /// Says whether an answer is awaited. A link that learns of a peer's death only by sending to it
    /// should then send keep-alives.
    fn set_expecting(&mut self, _is_expecting: bool) {}

    /// Drops its views of all memory that it was given, and from now on discards what arrives.
    fn release_buffers(&mut self);

    /// Tells the peer, after every frame, that nothing more will come.
    fn finish(&mut self);
}

pub(crate) type HeldPort = Arc<dyn Send + Sync>;

/// A link that a handshake sets up. Polling it costs no system call.
pub(crate) trait FabricLink: Link {
    /// It is readable when an armed link has work. Nobody asks before [`Self::join`].
    fn fd(&self) -> BorrowedFd<'_>;

    /// The descriptor has been reported. Returns whether it is now quiet, and not only once it is armed.
    fn acknowledge(&mut self) -> bool {
        false
    }

    /// Connects to the half that the peer described. It runs without the lock, and may be slow.
    fn join(&mut self, params: &[u8]) -> Result<(), Error>;

    /// Whether the peer is known to be on this host.
    fn is_local(&self) -> bool {
        false
    }

    fn exposure(&self) -> Exposure;

    /// Set where the sides choose ports.
    fn port(&self) -> Option<FabricPort> {
        None
    }

    /// What it runs on, for people.
    fn details(&self) -> Vec<String>;

    /// Ends the link, and returns any memory that a live peer could still touch. It runs without the
    /// lock, and may be slow.
    fn destroy(self: Box<Self>) -> Option<Parked>;
}

/// This side's port of a fabric link.
#[derive(Clone)]
pub(crate) struct FabricPort {
    pub(crate) name: String,
    /// How many ports this side had to choose from.
    pub(crate) of: usize,
}

/// Who could read what a fabric carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "ucx"),
    expect(dead_code, reason = "not every fabric is built")
)]
pub(crate) enum Exposure {
    /// Nobody, since it never leaves the host.
    None,
    /// Others on the network, so it is encrypted unless both sides trust that.
    Encryptable,
    /// Others on the network. Naming such a fabric is a statement of trust.
    Always,
}

/// Memory that must outlive the peer's side of a link.
pub(crate) struct Parked {
    /// The bytes that the peer could touch.
    pub(crate) size: usize,
    /// The address and the size of each whole piece that those are part of.
    pub(crate) pieces: Vec<(usize, usize)>,
    pub(crate) _memory: Box<dyn Send>,
}

/// A bound socket, at which links arrive.
pub(crate) trait Acceptor: Send {
    /// Has the poller report arrivals as `token` from now on, or not at all.
    fn watch(&mut self, token: Option<Token>) -> Result<(), Error>;

    /// How many links to accept for one report.
    fn batch_size(&self) -> usize;

    /// Fails with `WouldBlock` if none has arrived.
    fn accept(&mut self) -> io::Result<Box<dyn SocketLink>>;
}

/// Makes an endpoint's socket links of one kind. Its methods run under the lock.
pub(crate) trait SocketProvider: Send + Sync {
    /// What an address calls it.
    fn protocol(&self) -> DialProtocol;

    /// Begins to connect. Until that succeeds the link has no room. It leaves by `interface` if it can.
    fn connect(
        &self,
        peer: SocketAddr,
        interface: Option<&str>,
    ) -> Result<Box<dyn SocketLink>, Error>;

    /// Also returns the address that was bound.
    fn listen(&self, address: SocketAddr) -> io::Result<(Box<dyn Acceptor>, SocketAddr)>;

    fn count(&self, _counters: &mut ProviderCounters) {}
}

/// Makes an endpoint's fabric links of one kind.
pub(crate) trait FabricProvider: Send + Sync {
    /// The names of its routes, best first, or why this host has none. It runs without the lock,
    /// perhaps in a forked child, so it may read files and must take no lock.
    fn routes(&self) -> Result<&'static [&'static str], String>;

    /// Says why a peer is not worth asking, given the control link's addresses.
    fn check_reach(&self, _local: IpAddr, _peer: IpAddr) -> Result<(), &'static str> {
        Ok(())
    }

    /// Whether it would be a fault if it did not reach such a peer.
    fn is_expected_to_reach(&self, _local: IpAddr, _peer: IpAddr) -> bool {
        true
    }

    /// Whether skipping it can leave an RDMA device unused.
    fn can_use_rdma(&self) -> bool {
        true
    }

    /// Set if the sides choose ports before they open a route.
    fn ports(&self) -> Option<&dyn PortChooser> {
        None
    }

    /// Makes this side's half of a route, and describes it for the peer. The dialler's half is opened
    /// first, and joined last. It runs without the lock, and may be slow.
    fn open(
        &self,
        attempt: &Attempt,
        setup: &Setup,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error>;

    fn count(&self, _counters: &mut ProviderCounters) {}
}

/// Finds the ports through which a fabric may reach a peer. Its methods run without the lock.
pub(crate) trait PortChooser {
    /// Describes the dialler's ports.
    fn list(&self, setup: &Setup) -> Result<Vec<u8>, Error>;

    /// Pairs those with the listener's: from one to [`MAX_PAIRS`](rivelet_proto::route::MAX_PAIRS), best first.
    fn pair(&self, ports: &[u8], setup: &Setup) -> Result<Vec<Vec<u8>>, Error>;
}

/// What a fabric knows of the handshake that sets it up.
#[derive(Clone)]
#[cfg_attr(
    not(feature = "verbs"),
    expect(dead_code, reason = "not every fabric is built")
)]
pub(crate) struct Setup {
    pub(crate) role: Role,
    /// The control link's addresses.
    pub(crate) local: IpAddr,
    pub(crate) peer: IpAddr,
    /// Whether both sides trust the network.
    pub(crate) is_trusted: bool,
    /// This side's ports that other rails of the connection have.
    pub(crate) busy_ports: Vec<String>,
}

/// What providers add to an endpoint's statistics.
#[derive(Default)]
pub(crate) struct ProviderCounters {
    pub(crate) pinned_bytes: u64,
    pub(crate) dropped_datagrams: u64,
}

/// The settings of an endpoint that providers are made with.
#[derive(Clone, Debug)]
pub(crate) struct LinkSettings {
    pub(crate) transports: Vec<Transport>,
    /// Any will do, if it is empty.
    pub(crate) devices: Vec<String>,
    pub(crate) shm_directory: Option<PathBuf>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) partition_key: Option<u16>,
    /// Building an endpoint copies it here.
    pub(crate) liveness_timeout: Duration,
}

impl Default for LinkSettings {
    fn default() -> Self {
        Self {
            transports: Transport::AUTO.to_vec(),
            devices: Vec::new(),
            shm_directory: None,
            gid_index: None,
            traffic_class: None,
            service_level: None,
            partition_key: None,
            liveness_timeout: Duration::ZERO,
        }
    }
}
