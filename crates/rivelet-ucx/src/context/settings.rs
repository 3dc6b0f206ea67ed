//! Our defaults for UCX's settings, and how the caller's and the environment's replace them.

use std::collections::HashSet;
use std::env;
use std::ffi::CString;
use std::ptr::{null, null_mut};

use rivelet_core::memlock;
use rivelet_core::sysfs::RdmaDevice;
use ucx1_sys::ucp_config_t;

use super::ContextBuilder;
use crate::error::set_up;
use crate::{Error, Lane, Version, sys};

/// Transports that are left out unless `TLS` names them. `sysv` lets pairs connect that fail
/// later, `tcp` listens on every interface, and `self` cannot report a failure.
const TRANSPORTS: &str = "^tcp,sysv,self";

/// Settings that keep shared memory and its single-copy lane (CMA) in use under peer error handling,
/// in less of `/dev/shm` than UCX takes by itself.
///
/// `MM_FIFO_SIZE` must stay at UCX's default, because a sender supposes that its peer's queue has the
/// size of its own. When `/dev/shm` is full, UCX would fall back to private memory and crash on that,
/// so `MM_ALLOC` allows no fallback.
const SHARED_MEMORY: [(&str, &str); 4] = [
    ("MM_ALLOC", "md"),
    ("MM_ERROR_HANDLING", "y"),
    ("MEMORY_INVALIDATE", "y"),
    ("MM_RX_BUFS_GROW", "80"),
];

/// By default each of a port's transports posts 4,095 receives, and pins their pool in one piece.
const SMALL_QUEUES: [(&str, &str); 3] = [
    ("IB_RX_QUEUE_LEN", "256"),
    ("IB_RX_BUFS_GROW", "128"),
    ("IB_TX_BUFS_GROW", "128"),
];

/// Names for the transports that need an RDMA device.
pub(crate) const RDMA: &[&str] = &[
    "ib", "rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "ud", "ud_v",
    "ud_verbs", "ud_x", "ud_mlx5",
];

impl ContextBuilder {
    pub(super) fn configure(&self) -> Result<Config, Error> {
        let config = Config::from_environment()?;
        for (key, value) in self.all_settings() {
            if !is_in_environment(key) {
                config.set(key, value)?;
            }
        }
        Ok(config)
    }

    /// Whether the rendezvous scheme lets a sender write a receive buffer itself.
    pub(super) fn peers_may_write(&self) -> bool {
        let mut scheme = env::var("UCX_RNDV_SCHEME").unwrap_or_default();
        for (key, value) in self.all_settings() {
            if key == "RNDV_SCHEME" && !is_in_environment(key) {
                value.clone_into(&mut scheme);
            }
        }
        !scheme.eq_ignore_ascii_case("get_zcopy") && !scheme.eq_ignore_ascii_case("am")
    }

    /// A worker has queues on every RDMA port among its context's `lanes`.
    pub(super) fn pinned_per_worker(&self, lanes: &[Lane]) -> u64 {
        let on_rdma = lanes.iter().filter(|it| it.is_rdma());
        let ports = HashSet::<&str>::from_iter(on_rdma.map(Lane::device)).len() as u64;
        ports
            * if self.has_small_queues {
                16 << 20
            } else {
                100 << 20
            }
    }

    /// Whether the list of transports leaves any of `names` in.
    fn may_use(&self, names: &[&str]) -> bool {
        let from_environment = env::var("UCX_TLS").ok();
        let set = self
            .settings
            .iter()
            .rev()
            .find(|setting| setting.0 == "TLS");
        let list = from_environment.as_ref().or(set.map(|setting| &setting.1));
        let list = list.map_or(self.default_transports(), String::as_str);
        match list.strip_prefix('^') {
            Some(left_out) => names
                .iter()
                .any(|name| left_out.split(',').all(|other| other != *name)),
            None => list
                .split(',')
                .any(|name| name == "all" || names.contains(&name)),
        }
    }

    pub(super) fn may_use_rdma(&self) -> bool {
        self.may_use(RDMA)
    }

    pub(super) fn may_use_tcp(&self) -> bool {
        self.may_use(&["tcp"])
    }

    fn default_transports(&self) -> &'static str {
        if self.tcp_interface.is_some() {
            "tcp"
        } else if self.is_shared_memory_alone {
            "posix,cma"
        } else {
            TRANSPORTS
        }
    }

    /// Later settings replace earlier ones.
    fn all_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let shared_memory = self.may_use(&["mm", "sm", "shm", "posix", "cma"]);
        let rdma = self.may_use_rdma() && !RdmaDevice::all().is_empty();
        let tcp = self.may_use_tcp();
        let has_new_protocols = Version::current().has_new_protocols();
        // In a rendezvous the receiver reads, so that no peer ever holds the right to write here. TCP
        // has no such read: UCX 1.12 falls back to active messages, and 1.22 does no rendezvous at
        // all unless `am` is set.
        let scheme = if has_new_protocols && !shared_memory && !rdma {
            "am"
        } else {
            "get_zcopy"
        };
        let mut defaults = vec![("RNDV_SCHEME", scheme)];
        // Without librdmacm, every worker would log an error while looking for it.
        defaults.push(("SOCKADDR_TLS_PRIORITY", "tcp"));
        // Otherwise a port cannot be listened on again for a minute.
        defaults.push(("CM_REUSEADDR", "y"));
        defaults.push(("TLS", self.default_transports()));
        if let Some(interface) = &self.tcp_interface {
            defaults.push(("NET_DEVICES", interface));
        }
        // On shared memory 1.12's keepalive cannot notice a death. And its answer goes by descriptor
        // number, so it can reach and crash a new worker that has taken an old one's descriptor.
        if !(tcp || rdma || has_new_protocols) {
            defaults.push(("KEEPALIVE_INTERVAL", "inf"));
        }
        // UCX warns of a key that no transport takes.
        if shared_memory {
            defaults.extend(SHARED_MEMORY);
            // Otherwise UCX passes over a `/dev/shm` that is small but has room for a worker.
            if has_new_protocols {
                defaults.push(("POSIX_SHM_MIN_SIZE", "0"));
            }
        }
        if rdma && self.has_small_queues {
            defaults.extend(SMALL_QUEUES);
        }
        // Otherwise UCX pins the buffer of a message of a few kilobytes, and aborts at the limit.
        if rdma && memlock::limit().is_some() {
            defaults.push(("ZCOPY_THRESH", "inf"));
        }
        if rdma && RdmaDevice::all().iter().any(RdmaDevice::is_software) {
            // UCX 1.12 filters out the datagrams with which it connects over Soft-RoCE.
            defaults.push(("UD_ETH_DGID_CHECK", "n"));
        }
        defaults
            .into_iter()
            .chain(self.settings.iter().map(|(key, value)| (&**key, &**value)))
    }
}

/// The environment can also give a transport's key under the name of that transport or its family.
fn is_in_environment(key: &str) -> bool {
    const FAMILIES: [&str; 11] = [
        "",
        "MM_",
        "POSIX_",
        "CMA_",
        "IB_",
        "UD_",
        "UD_VERBS_",
        "UD_MLX5_",
        "CM_",
        "TCP_CM_",
        "RDMA_CM_",
    ];
    let bare = FAMILIES
        .iter()
        .rev()
        .find_map(|family| key.strip_prefix(family))
        .unwrap_or(key);
    FAMILIES
        .iter()
        .any(|family| env::var_os(format!("UCX_{family}{bare}")).is_some())
}

pub(super) struct Config(pub(super) *mut ucp_config_t);

impl Config {
    fn from_environment() -> Result<Self, Error> {
        let mut raw = null_mut();
        // SAFETY: a null prefix and file name mean the defaults.
        set_up("read its settings", || unsafe {
            sys::ucp_config_read(null(), null(), &mut raw)
        })?;
        Ok(Self(raw))
    }

    /// UCX 1.12 takes two of the keys that rivelet sets only bare, and 1.22 only with a prefix.
    fn set(&self, key: &str, value: &str) -> Result<(), Error> {
        let is_taken = |prefix| {
            let (Ok(key), Ok(value)) =
                (CString::new(format!("{prefix}{key}")), CString::new(value))
            else {
                return false;
            };
            // SAFETY: the configuration is live, and UCX copies both strings.
            set_up("", || unsafe {
                sys::ucp_config_modify(self.0, key.as_ptr(), value.as_ptr())
            })
            .is_ok()
        };
        let prefix = match key {
            "MEMORY_INVALIDATE" => Some("CMA_"),
            "GID_INDEX" => Some("IB_"),
            _ => None,
        };
        if is_taken("") || prefix.is_some_and(is_taken) {
            return Ok(());
        }
        Err(Error::Setting(format!("{key}={value}")))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: a context keeps no pointer into the configuration that it was made from.
        unsafe { ucx1_sys::ucp_config_release(self.0) };
    }
}
