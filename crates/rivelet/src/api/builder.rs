use std::path::{Path, PathBuf};
use std::time::Duration;

use rivelet_proto::handshake::{MIN_LIVENESS, Secret};
use rivelet_proto::{Error, ErrorKind};

use super::FOREVER;
use super::endpoint::Endpoint;
use super::ops::transfer::TransferLimits;
use super::secret;
use crate::engine::{Config, Driver};
use crate::link::LinkSettings;
use crate::link::registry::Transport;

/// Settings for an [`Endpoint`]. [`Self::build`] refuses any that is out of range.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(super) config: Config,
    pub(super) links: LinkSettings,
    pub(super) transfer_limits: TransferLimits,
    pub(super) spin: Duration,
    pub(super) pool_size: usize,
    /// `build` reports one that cannot be used.
    pub(super) secret: Option<Result<Secret, Error>>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            config: Config::default(),
            links: LinkSettings::default(),
            transfer_limits: TransferLimits {
                max_spans: 1 << 20,
                max_pull: 1 << 30,
            },
            spin: Driver::DEFAULT_SPIN,
            pool_size: 64 << 20,
            secret: None,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($type:ty) => $($field:ident).+;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $type) -> Self {
            self.$($field).+ = value.into();
            self
        }
    )*};
}

impl Builder {
    /// The transports that connections may use, best first. The dialler's order decides.
    /// The default is [`Transport::AUTO`].
    pub fn transports(mut self, transports: impl IntoIterator<Item = Transport>) -> Self {
        self.links.transports.clear();
        for transport in transports {
            if !self.links.transports.contains(&transport) {
                self.links.transports.push(transport);
            }
        }
        self
    }

    /// The RDMA device (`mlx5_0`, or `mlx5_0:1` for one port) or network interface that the fabric
    /// uses. By default any RDMA device will do, and UCX's TCP uses the interface that was dialled.
    pub fn device(mut self, name: &str) -> Self {
        self.links.device = Some(name.to_owned());
        self
    }

    /// A directory that this endpoint and its peers can all write, such as a volume of several pods.
    /// With it, shared memory also reaches a peer that shares nothing else with this process. Each side
    /// names it by its own path. It holds only a socket, for a moment, while a connection opens.
    pub fn shm_directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.links.shm_directory = Some(path.into());
        self
    }

    /// Makes both sides of every connection prove that they have this secret, before either sets a
    /// fabric up. A peer with another or with none fails with
    /// [`Unauthenticated`](crate::ErrorKind::Unauthenticated). The secret never travels or shows in a log.
    ///
    /// It encrypts nothing. Use a long random one, since guesses can be tested against a recorded
    /// handshake. Of one that is text, a byte-order mark and line ends at its end are no part.
    /// [`Self::build`] refuses one that is empty or over 4,096 bytes.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.secret = Some(secret::parse(secret.as_ref()));
        self
    }

    /// Like [`Self::secret`], with the contents of a file, which is read now.
    ///
    /// # Errors
    ///
    /// The file cannot be read, or is empty or too long.
    pub fn secret_file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.secret = Some(Ok(secret::read(path.as_ref())?));
        Ok(self)
    }

    setters! {
        /// The entry of the RDMA port's GID table to use. By default one is chosen.
        gid_index(u8) => links.gid_index;
        /// The traffic class of RDMA packets, which on RoCE v2 holds the DSCP and ECN bits.
        traffic_class(u8) => links.traffic_class;
        /// The service level of RDMA packets, from 0 to 15.
        service_level(u8) => links.service_level;
        /// How long a waiting caller polls before it sleeps: 50 µs by default, and six times that
        /// during a transfer or after a near miss. Zero saves the processor at the cost of latency.
        spin(Duration) => spin;
        /// How long a peer may be silent before its connection fails: 10 s by default, at least 100 ms.
        liveness_timeout(Duration) => config.liveness_timeout;
        /// How long connecting may take, on either side: 10 s by default.
        connect_timeout(Duration) => config.connect_timeout;
        /// See [`Limits::max_message`](crate::Limits::max_message). The default is 64 MiB.
        max_message(usize) => config.limits.max_message;
        /// See [`Limits::window_bytes`](crate::Limits::window_bytes). The default is 4 MiB.
        window_bytes(usize) => config.limits.window_bytes;
        /// See [`Limits::window_messages`](crate::Limits::window_messages). The default is 8,192.
        window_messages(usize) => config.limits.window_messages;
        /// The most memory for messages that have begun to arrive and are not yet received, over all
        /// connections and beyond 16 KiB for each. When it is spent, messages wait at their senders;
        /// one that a `recv` waits for always gets through.
        ///
        /// It must be at least `max_message`. The default is 256 MiB, or three largest messages
        /// and a window if that is more.
        receive_budget(usize) => config.receive_budget;
        /// The number of live connections at which new ones are refused: 16,384 by default.
        max_connections(usize) => config.max_connections;
        /// The most incoming handshakes at once: 256 by default. Past it one that has proved no
        /// secret is dropped: the oldest from the host that has the most at one stage.
        max_handshakes(usize) => config.max_handshakes;
        /// The number of connections waiting for `accept` at which a listener refuses more: 1,024 by default.
        accept_backlog(usize) => config.accept_backlog;
        /// The most leases at once: 1,048,576 by default.
        max_leases(usize) => config.max_leases;
        /// The most spans in one transfer: 1,048,576 by default.
        max_spans(usize) => transfer_limits.max_spans;
        /// The most bytes that [`Endpoint::pull`] allocates on a token's word: 1 GiB by default.
        max_pull(usize) => transfer_limits.max_pull;
        /// The most bytes held for peers that have stopped answering and could still touch them:
        /// 1 GiB by default. Past it new connections skip the fabrics.
        max_pinned(usize) => config.max_pinned;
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
        self.config.secret = self.secret.take().transpose()?;
        let (config, links) = (&mut self.config, &self.links);
        let counts = [
            ("transports", links.transports.len()),
            ("window_bytes", config.limits.window_bytes),
            ("window_messages", config.limits.window_messages),
            ("max_connections", config.max_connections),
            ("max_handshakes", config.max_handshakes),
            ("accept_backlog", config.accept_backlog),
        ];
        let invalid = |text: String| Err(Error::new(ErrorKind::Invalid, text));
        if let Some((name, _)) = counts.iter().find(|count| count.1 == 0) {
            return invalid(format!("the setting {name} needs at least one"));
        }
        if config.liveness_timeout < MIN_LIVENESS {
            return invalid(format!(
                "a liveness timeout of {:?} is under the least, {MIN_LIVENESS:?}",
                config.liveness_timeout
            ));
        }
        let (budget, largest) = (config.receive_budget(), config.limits.max_message);
        if budget < largest {
            return invalid(format!(
                "a receive_budget of {budget} bytes has no room for a max_message of {largest}; raise the one or lower the other"
            ));
        }
        if let Some(level @ 16..) = links.service_level {
            return invalid(format!("service level {level} is not from 0 to 15"));
        }
        if let Some(path) = &mut self.links.shm_directory {
            // The process may change its own directory later.
            *path = (path.join(".").canonicalize()).map_err(|error| {
                let text = format!("cannot use {path:?} as shm_directory: {error}");
                Error::new(ErrorKind::Invalid, text)
            })?;
        }
        for duration in [&mut config.liveness_timeout, &mut config.connect_timeout] {
            *duration = FOREVER.min(*duration);
        }
        Endpoint::start(self)
    }
}
