pub(crate) mod settings;

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use ucx1_sys::{
    ucp_context_attr_field, ucp_context_attr_t, ucp_context_h, ucp_feature, ucp_params_field,
    ucp_params_t,
};

use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Lane};

/// The devices and settings that workers share. Clones are the same context.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    /// Locked while a worker is made or destroyed, which changes the context.
    pub(crate) raw: Mutex<Raw>,
    /// Whether a peer may be asked to write this process's memory itself, where destroying a
    /// worker cannot stop it.
    pub(crate) peers_may_write: bool,
    /// Whether it may use more than shared memory, and whether that includes TCP.
    pub(crate) has_network: bool,
    pub(crate) has_tcp: bool,
    /// How many bytes each worker will pin.
    pub(crate) pinned_per_worker: u64,
    /// How many bytes one of UCX's requests has.
    pub(crate) request_size: usize,
    /// Whether a remote key has ever been packed, so that a peer may access its memory.
    pub(crate) has_packed_key: AtomicBool,
    features: u32,
}

/// A part of UCP that a context has only if it is asked for.
#[derive(Clone, Copy)]
pub(crate) enum Feature {
    Tags,
    Streams,
    RemoteMemory,
}

impl Feature {
    fn bits(self) -> u32 {
        match self {
            Self::Tags => ucp_feature::UCP_FEATURE_TAG,
            Self::Streams => ucp_feature::UCP_FEATURE_STREAM,
            Self::RemoteMemory => {
                ucp_feature::UCP_FEATURE_RMA
                    | ucp_feature::UCP_FEATURE_AMO32
                    | ucp_feature::UCP_FEATURE_AMO64
            }
        }
        .0
    }
}

pub(crate) struct Raw(pub(crate) ucp_context_h);

// SAFETY: a context is not tied to a thread.
unsafe impl Send for Raw {}

impl Raw {
    fn lanes(&mut self) -> Vec<Lane> {
        // SAFETY: the context is live, nobody else uses it, and the stream is open.
        Lane::from_report("resource", |stream| unsafe {
            ucx1_sys::ucp_context_print_info(self.0, stream)
        })
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let Some(_exit_guard) = sys::block_exit() else {
            return;
        };
        // SAFETY: every worker and every mapping holds the context, so none is left.
        unsafe { ucx1_sys::ucp_cleanup(self.0) };
    }
}

impl Context {
    /// A builder for a context on shared memory and every RDMA device, but not on TCP.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Every transport and device that its workers can use.
    pub fn lanes(&self) -> Vec<Lane> {
        self.0.raw.lock().lanes()
    }

    /// A release build of UCX does not check this itself.
    pub(crate) fn require(&self, feature: Feature) -> Result<(), Error> {
        if self.0.features & feature.bits() != 0 {
            return Ok(());
        }
        Err(Error::Feature(match feature {
            Feature::Tags => "tags",
            Feature::Streams => "streams",
            Feature::RemoteMemory => "remote_memory",
        }))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

/// Settings for a [`Context`]. A `UCX_*` variable in the environment wins over each of them.
#[derive(Clone, Debug, Default)]
pub struct ContextBuilder {
    tcp_interface: Option<String>,
    is_shared_memory_alone: bool,
    has_small_queues: bool,
    settings: Vec<(String, String)>,
    features: u32,
}

impl ContextBuilder {
    /// Uses UCX's TCP transport alone, listening only on `interface`.
    #[must_use]
    pub fn tcp(mut self, interface: &str) -> Self {
        self.tcp_interface = Some(interface.to_owned());
        self
    }

    /// Uses shared memory alone, and opens no RDMA device.
    #[must_use]
    pub fn shared_memory(mut self) -> Self {
        self.is_shared_memory_alone = true;
        self
    }

    /// Adds tagged messages. Active messages are always there.
    #[must_use]
    pub fn tags(self) -> Self {
        self.with(Feature::Tags)
    }

    /// Adds streams.
    #[must_use]
    pub fn streams(self) -> Self {
        self.with(Feature::Streams)
    }

    /// Adds put, get and atomic operations, both from this process and on it.
    ///
    /// # Safety
    ///
    /// Where UCX emulates these with messages, as on TCP, the target checks nothing: whoever can
    /// reach one of this context's workers can read and write the whole process. Every such peer
    /// must use only keys of this context's [`Memory`](crate::Memory), and stay inside their ranges.
    /// It must also not die or force its endpoint closed while it has emulated operations
    /// unfinished, because UCX can crash here when it cannot deliver the answers.
    ///
    /// A peer that uses this crate checks its ranges, and lets its operations finish when it drops
    /// its endpoint or worker.
    #[must_use]
    pub unsafe fn remote_memory(self) -> Self {
        self.with(Feature::RemoteMemory)
    }

    fn with(mut self, feature: Feature) -> Self {
        self.features |= feature.bits();
        self
    }

    /// The transports to use, in the form of `UCX_TLS`, such as `rc_verbs,ud_verbs`.
    #[must_use]
    pub fn transports(self, list: &str) -> Self {
        self.with_setting("TLS", list)
    }

    /// The RDMA ports and network interfaces to use, in the form of `UCX_NET_DEVICES`, such as `mlx5_0:1`.
    #[must_use]
    pub fn devices(self, list: &str) -> Self {
        self.with_setting("NET_DEVICES", list)
    }

    /// The entry of an RDMA port's GID table to use.
    #[must_use]
    pub fn gid_index(self, index: u8) -> Self {
        self.with_setting("GID_INDEX", index)
    }

    /// The traffic class of RDMA packets.
    #[must_use]
    pub fn traffic_class(self, class: u8) -> Self {
        self.with_setting("IB_TRAFFIC_CLASS", class)
    }

    /// The service level of RDMA packets.
    #[must_use]
    pub fn service_level(self, level: u8) -> Self {
        self.with_setting("IB_SL", level)
    }

    /// The InfiniBand partition to use. The key's top bit, for membership, is ignored.
    #[must_use]
    pub fn partition_key(self, key: u16) -> Self {
        self.with_setting("IB_PKEY", format_args!("{:#x}", key & 0x7fff))
    }

    /// Sizes the RDMA queues for workers that have one peer each. Such a worker pins at most 16 MiB
    /// for each port, where one of the default size pins about 100.
    #[must_use]
    pub fn small_queues(mut self) -> Self {
        self.has_small_queues = true;
        self
    }

    /// Sets any key that `ucx_info -c` lists, without its `UCX_` prefix.
    ///
    /// # Safety
    ///
    /// UCX must not crash or corrupt memory with that value. It does with some: this crate's defaults
    /// for `MM_ALLOC` and `KEEPALIVE_INTERVAL` each prevent a crash, a sender overruns a peer whose
    /// `MM_FIFO_SIZE` is smaller, and a `RNDV_THRESH` of 32 or less shows a peer bytes that may move.
    #[must_use]
    pub unsafe fn set(self, key: &str, value: &str) -> Self {
        self.with_setting(key, value)
    }

    fn with_setting(mut self, key: &str, value: impl fmt::Display) -> Self {
        self.settings.push((key.to_owned(), value.to_string()));
        self
    }

    /// Opens the devices.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for one that UCX does not take, or UCX's own, as when no transport is
    /// usable.
    pub fn build(&self) -> Result<Context, Error> {
        sys::initialise();
        crate::resources::check_descriptors("start UCX")?;
        let config = self.configure()?;
        let peers_may_write = self.peers_may_write();
        let mut params = ucp_params_t::empty();
        params.field_mask = (ucp_params_field::UCP_PARAM_FIELD_FEATURES
            | ucp_params_field::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
            .0
            .into();
        let always = ucp_feature::UCP_FEATURE_AM | ucp_feature::UCP_FEATURE_WAKEUP;
        params.features = (always.0 | self.features).into();
        params.mt_workers_shared = 1;
        let mut raw = null_mut();
        // SAFETY: the parameters and the configuration are valid for the call.
        let mut start = || unsafe {
            sys::ucp_init_version(
                ucx1_sys::UCP_API_MAJOR,
                ucx1_sys::UCP_API_MINOR,
                &params,
                config.0,
                &mut raw,
            )
        };
        set_up("start", || {
            sys::closing_on_exec(|| {
                if self.may_use_rdma() {
                    start()
                } else {
                    sys::without_rdma_devices(start)
                }
            })
        })?;
        let mut found = ucp_context_attr_t::empty();
        found.field_mask = ucp_context_attr_field::UCP_ATTR_FIELD_REQUEST_SIZE.0.into();
        // SAFETY: the context is live, and the query cannot fail.
        unsafe { sys::ucp_context_query(raw, &mut found) };
        let mut raw = Raw(raw);
        Ok(Context(Arc::new(Inner {
            pinned_per_worker: self.pinned_per_worker(&raw.lanes()),
            raw: Mutex::new(raw),
            peers_may_write,
            has_network: self.may_use_rdma() || self.may_use_tcp(),
            has_tcp: self.may_use_tcp(),
            request_size: found.request_size as usize,
            has_packed_key: false.into(),
            features: self.features,
        })))
    }
}
