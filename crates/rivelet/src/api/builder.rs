use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rivelet_proto::bond::MAX_RAILS;
use rivelet_proto::handshake::MIN_LIVENESS;
use rivelet_proto::{Error, ErrorKind};
use rustls::crypto::CryptoProvider;

use super::FOREVER;
use super::credentials::Credentials;
use super::endpoint::Endpoint;
use super::ops::transfer::TransferLimits;
use crate::engine::{Config, Driver};
use crate::link::LinkSettings;
use crate::link::registry::Transport;
use crate::link::tls::Security;

/// Settings for an [`Endpoint`]. [`Self::build`] refuses any that is out of range.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(super) config: Config,
    pub(super) links: LinkSettings,
    pub(super) transfer_limits: TransferLimits,
    pub(super) spin: Duration,
    pub(super) pool_size: usize,
    /// `build` reports those that cannot be used.
    pub(super) credentials: Option<Result<Credentials, Error>>,
    pub(super) admits_anyone: bool,
    provider: Option<Arc<CryptoProvider>>,
}

// Nothing is changed through a shared builder. Only rustls' trait objects keep the compiler from seeing so.
impl UnwindSafe for Builder {}
impl RefUnwindSafe for Builder {}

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
            credentials: None,
            admits_anyone: false,
            provider: None,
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

    /// The RDMA devices (`mlx5_0`, or `mlx5_0:1` for one port) or network interfaces that fabrics and
    /// further rails use, with commas between them. By default any will do, and UCX's TCP uses the
    /// interface that was dialled.
    pub fn device(mut self, names: &str) -> Self {
        let names = names.split([',', ' ']).map(str::trim);
        self.links.devices = Vec::from_iter(names.filter(|it| !it.is_empty()).map(str::to_owned));
        self
    }

    /// A directory that this endpoint and its peers can all write, such as a volume of several pods.
    /// With it, shared memory also reaches a peer that shares nothing else with this process. Each side
    /// names it by its own path. It holds only a socket, for a moment, while a connection opens.
    pub fn shm_directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.links.shm_directory = Some(path.into());
        self
    }

    /// Makes both sides of every connection prove that they have these, before either says anything
    /// else. A peer with others or with none fails with [`Unauthenticated`](ErrorKind::Unauthenticated).
    /// By default there are none, and a listener is then confined to loopback.
    pub fn credentials(mut self, credentials: impl Into<Option<Credentials>>) -> Self {
        self.credentials = credentials.into().map(Ok);
        self
    }

    /// Short for [`Self::credentials`] with [`Credentials::secret`], whose error [`Self::build`] gives.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.credentials = Some(Credentials::secret(secret));
        self
    }

    /// Short for [`Self::credentials`] with [`Credentials::secret_file`].
    ///
    /// # Errors
    ///
    /// The file cannot be read, or is too short or too long.
    pub fn secret_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(self.credentials(Credentials::secret_file(path)?))
    }

    /// Whether its endpoint could listen only on loopback, since it neither has credentials nor
    /// [admits anyone](Self::admit_anyone).
    pub fn is_confined_to_loopback(&self) -> bool {
        self.credentials.is_none() && !self.admits_anyone
    }

    /// The cryptography for TLS, which must have Ed25519. The default is ring's, or without the `ring`
    /// feature, the [default of the process](CryptoProvider::install_default).
    pub fn crypto_provider(mut self, provider: impl Into<Arc<CryptoProvider>>) -> Self {
        self.provider = Some(provider.into());
        self
    }

    setters! {
        /// Lets an endpoint that has no credentials listen beyond loopback, where anyone who can reach
        /// it can connect. Traffic is still encrypted.
        admit_anyone(bool) => admits_anyone;
        /// Where both sides say so, traffic goes in the clear after the handshake, and bulk moves with
        /// no copy. Anyone on the network can then read it, change it or take the connection over.
        trusted_network(bool) => config.trusts_network;
        /// The entry of the RDMA port's GID table to use. By default one is chosen.
        gid_index(u8) => links.gid_index;
        /// The traffic class of RDMA packets, which on RoCE v2 holds the DSCP and ECN bits.
        traffic_class(u8) => links.traffic_class;
        /// The service level of RDMA packets, from 0 to 15.
        service_level(u8) => links.service_level;
        /// The InfiniBand partition. By default it is the first of which the port is a full member.
        partition_key(u16) => links.partition_key;
        /// How long a waiting caller polls before it sleeps: 50 µs by default, and six times that
        /// during a transfer or after a near miss. Zero saves the processor at the cost of latency.
        spin(Duration) => spin;
        /// How long a peer may be silent before its connection fails: 10 s by default, at least 100 ms.
        liveness_timeout(Duration) => config.liveness_timeout;
        /// How long connecting may take, on either side: 10 s by default.
        connect_timeout(Duration) => config.connect_timeout;
        /// How long a lease to one peer outlasts that peer's last connection: a minute by default.
        borrower_timeout(Duration) => config.borrower_timeout;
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
        /// credentials is dropped: the oldest from the host that has the most at one stage.
        max_handshakes(usize) => config.max_handshakes;
        /// The number of connections waiting for `accept` at which a listener refuses more: 1,024 by default.
        accept_backlog(usize) => config.accept_backlog;
        /// The most [rails](crate::Connection::rails) that carry a connection's traffic at once: from 1 to 8,
        /// which is the default. With one, a connection still fails over.
        max_rails(usize) => config.max_rails;
        /// The most leases at once: 1,048,576 by default.
        max_leases(usize) => config.max_leases;
        /// The most spans in one transfer: 1,048,576 by default.
        max_spans(usize) => transfer_limits.max_spans;
        /// The most bytes that [`Endpoint::pull`] allocates on a token's word: 1 GiB by default.
        max_pull(usize) => transfer_limits.max_pull;
        /// The most bytes that peers which have stopped answering could still touch:
        /// 1 GiB by default. Past it new connections skip the fabrics.
        max_pinned(usize) => config.max_pinned;
        /// The most bytes of large buffers that are kept for reuse: 64 MiB by default.
        pool_size(usize) => pool_size;
    }

    /// Makes the endpoint and starts its background thread.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a setting that is out of range, credentials that cannot be used or
    /// the lack of a crypto provider, and [`ErrorKind::Io`] if the system refuses a thread or a descriptor.
    pub fn build(mut self) -> Result<Endpoint, Error> {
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
        if !(1..=MAX_RAILS).contains(&config.max_rails) {
            let count = config.max_rails;
            return invalid(format!(
                "a max_rails of {count} is not from 1 to {MAX_RAILS}"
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
        for duration in [
            &mut config.liveness_timeout,
            &mut config.connect_timeout,
            &mut config.borrower_timeout,
        ] {
            *duration = FOREVER.min(*duration);
        }
        self.links.liveness_timeout = config.liveness_timeout;
        let mut security = Security::new(&self.provider.take().map_or_else(default_provider, Ok)?)?;
        if let Some(credentials) = self.credentials.take() {
            security = security.with_evidence(&credentials?.0)?;
        }
        Endpoint::start(self, security)
    }
}

/// AES-128 comes first, since it is the fastest.
#[cfg(feature = "ring")]
#[allow(
    deprecated,
    reason = "for its lack of post-quantum key exchange, which the manual states"
)]
fn default_provider() -> Result<Arc<CryptoProvider>, Error> {
    let mut provider = rustls::crypto::ring::default_provider();
    let fastest = rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
    provider
        .cipher_suites
        .sort_by_key(|it| it.suite() != fastest);
    Ok(provider.into())
}

#[cfg(not(feature = "ring"))]
fn default_provider() -> Result<Arc<CryptoProvider>, Error> {
    CryptoProvider::get_default().cloned().ok_or_else(|| {
        let text = "there is no cryptography for TLS: turn on rivelet's `ring` feature, or give the builder a crypto_provider";
        Error::new(ErrorKind::Invalid, text)
    })
}
