use std::time::Duration;

use super::FOREVER;
use super::endpoint::Endpoint;
use super::engine::Driver;
use crate::link::routes::FabricSettings;
use crate::proto::error::{Error, ErrorKind};
use crate::proto::handshake::Secret;
use crate::proto::path::Transport;
use crate::proto::settings::{Limits, MIN_LIVENESS};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) transports: Vec<Transport>,
    pub(super) fabric: FabricSettings,
    /// `build` reports one that cannot be used.
    pub(super) secret: Result<Option<Secret>, Error>,
    pub(super) limits: Limits,
    pub(super) spin: Duration,
    pub(super) liveness: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) max_connections: usize,
    pub(super) max_handshakes: usize,
    pub(super) accept_backlog: usize,
    pub(super) max_leases: usize,
    pub(super) max_spans: usize,
    pub(super) max_pull: usize,
    pub(super) max_pinned: usize,
    pub(super) pool_size: usize,
    pub(super) receive_budget: Option<usize>,
}

impl Settings {
    pub(super) fn receive_budget(&self) -> usize {
        let for_large_limits =
            (self.limits.max_message.saturating_mul(3)).saturating_add(self.limits.window_bytes);
        self.receive_budget
            .unwrap_or(for_large_limits.max(256 << 20))
    }
}

/// Settings for an [`Endpoint`]. [`Self::build`] refuses any that is out of range.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder(pub(super) Settings);

impl Default for Builder {
    fn default() -> Self {
        Self(Settings {
            transports: Transport::AUTO.to_vec(),
            fabric: FabricSettings::default(),
            secret: Ok(None),
            limits: Limits::default(),
            spin: Driver::DEFAULT_SPIN,
            liveness: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            max_connections: 16_384,
            max_handshakes: 256,
            accept_backlog: 1024,
            max_leases: 1 << 20,
            max_spans: 1 << 20,
            max_pull: 1 << 30,
            max_pinned: 1 << 30,
            pool_size: 64 << 20,
            receive_budget: None,
        })
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($type:ty) => $($field:ident).+;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $type) -> Self {
            self.0.$($field).+ = value.into();
            self
        }
    )*};
}

impl Builder {
    /// The transports that connections may use, best first. The dialler's order decides.
    /// The default is [`Transport::AUTO`].
    pub fn transports(mut self, transports: impl IntoIterator<Item = Transport>) -> Self {
        self.0.transports.clear();
        for transport in transports {
            if !self.0.transports.contains(&transport) {
                self.0.transports.push(transport);
            }
        }
        self
    }

    /// The RDMA device (`mlx5_0`, or `mlx5_0:1` for one port) or network interface that the fabric
    /// uses. By default any RDMA device will do, and UCX's TCP uses the interface that was dialled.
    pub fn device(mut self, name: &str) -> Self {
        self.0.fabric.device = Some(name.to_owned());
        self
    }

    setters! {
        /// The entry of the RDMA port's GID table to use. By default one is chosen.
        gid_index(u8) => fabric.gid_index;
        /// The traffic class of RDMA packets, which on RoCE v2 holds the DSCP and ECN bits.
        traffic_class(u8) => fabric.traffic_class;
        /// The service level of RDMA packets, from 0 to 15.
        service_level(u8) => fabric.service_level;
        /// How long a waiting caller polls before it sleeps: 50 µs by default, and six times that
        /// during a transfer or after a near miss. Zero saves the processor at the cost of latency.
        spin(Duration) => spin;
        /// How long a peer may be silent before its connection fails: 10 s by default, at least 100 ms.
        liveness_timeout(Duration) => liveness;
        /// How long connecting may take, on either side: 10 s by default.
        connect_timeout(Duration) => connect_timeout;
        /// See [`Limits::max_message`]. The default is 64 MiB.
        max_message(usize) => limits.max_message;
        /// See [`Limits::window_bytes`]. The default is 4 MiB.
        window_bytes(usize) => limits.window_bytes;
        /// See [`Limits::window_messages`]. The default is 8,192.
        window_messages(usize) => limits.window_messages;
        /// The most memory for messages that have begun to arrive and are not yet received, over all
        /// connections and beyond 16 KiB for each. When it is spent, messages wait at their senders;
        /// one that a `recv` waits for always gets through.
        ///
        /// It must be at least `max_message`. The default is 256 MiB, or three largest messages
        /// and a window if that is more.
        receive_budget(usize) => receive_budget;
        /// The number of live connections at which new ones are refused: 16,384 by default.
        max_connections(usize) => max_connections;
        /// The most incoming handshakes at once: 256 by default. Past it one that has proved no
        /// secret is dropped: the oldest from the host that has the most at one stage.
        max_handshakes(usize) => max_handshakes;
        /// The number of connections waiting for `accept` at which a listener refuses more: 1,024 by default.
        accept_backlog(usize) => accept_backlog;
        /// The most leases at once: 1,048,576 by default.
        max_leases(usize) => max_leases;
        /// The most spans in one transfer: 1,048,576 by default.
        max_spans(usize) => max_spans;
        /// The most bytes that [`Endpoint::pull`] allocates on a token's word: 1 GiB by default.
        max_pull(usize) => max_pull;
        /// The most bytes held for peers that have stopped answering and could still touch them:
        /// 1 GiB by default. Past it new connections skip the fabrics.
        max_pinned(usize) => max_pinned;
        /// The most bytes of large buffers that are kept for reuse: 64 MiB by default.
        pool_size(usize) => pool_size;
    }

    /// Makes the endpoint and starts its background thread.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a setting that is out of range, and [`ErrorKind::Io`] if the
    /// system refuses a thread or a descriptor.
    pub fn build(mut self) -> Result<Endpoint, Error> {
        let settings = &mut self.0;
        settings.secret.clone()?;
        let counts = [
            ("transports", settings.transports.len()),
            ("window_bytes", settings.limits.window_bytes),
            ("window_messages", settings.limits.window_messages),
            ("max_connections", settings.max_connections),
            ("max_handshakes", settings.max_handshakes),
            ("accept_backlog", settings.accept_backlog),
        ];
        let invalid = |text: String| Err(Error::new(ErrorKind::Invalid, text));
        if let Some((name, _)) = counts.iter().find(|count| count.1 == 0) {
            return invalid(format!("the setting {name} needs at least one"));
        }
        if settings.liveness < MIN_LIVENESS {
            return invalid(format!(
                "a liveness timeout of {:?} is under the least, {MIN_LIVENESS:?}",
                settings.liveness
            ));
        }
        let (budget, largest) = (settings.receive_budget(), settings.limits.max_message);
        if budget < largest {
            return invalid(format!(
                "a receive_budget of {budget} bytes has no room for a max_message of {largest}; raise the one or lower the other"
            ));
        }
        if let Some(level @ 16..) = settings.fabric.service_level {
            return invalid(format!("service level {level} is not from 0 to 15"));
        }
        for duration in [&mut settings.liveness, &mut settings.connect_timeout] {
            *duration = FOREVER.min(*duration);
        }
        Endpoint::start(self.0)
    }
}
