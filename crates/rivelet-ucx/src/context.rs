use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::{env, fmt, fs};

use parking_lot::Mutex;
use ucx1_sys::{ucp_config_t, ucp_context_h, ucp_feature, ucp_params_field, ucp_params_t};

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
    pub(crate) peers_write: bool,
}

pub(crate) struct Raw(pub(crate) ucp_context_h);

// SAFETY: a context is not tied to a thread.
unsafe impl Send for Raw {}

impl Drop for Raw {
    fn drop(&mut self) {
        let Some(_running) = sys::hold_exit() else {
            return;
        };
        // SAFETY: every worker holds the context, so none is left.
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
        // SAFETY: the context is live and locked, and the stream is open.
        Lane::from_report("resource", |stream| unsafe {
            ucx1_sys::ucp_context_print_info(self.0.raw.lock().0, stream)
        })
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
    settings: Vec<(String, String)>,
}

/// Transports that are left out unless `TLS` names them. `sysv` lets pairs connect that fail
/// later, `tcp` listens on every interface, and `self` cannot report a failure.
const TRANSPORTS: &str = "^tcp,sysv,self";

/// What keeps shared memory and its single-copy lane in use under peer error handling, at a tenth
/// of the `/dev/shm` that UCX takes by itself.
const SHARED_MEMORY: [(&str, &str); 4] = [
    ("MM_ERROR_HANDLING", "y"),
    ("MEMORY_INVALIDATE", "y"),
    ("MM_RX_BUFS_GROW", "80"),
    ("MM_FIFO_SIZE", "64"),
];

impl ContextBuilder {
    /// Uses UCX's TCP transport alone, listening only on `interface`.
    #[must_use]
    pub fn tcp(mut self, interface: &str) -> Self {
        self.tcp_interface = Some(interface.to_owned());
        self
    }

    /// Sets any key that `ucx_info -c` lists, without its `UCX_` prefix.
    #[must_use]
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.settings.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Opens the devices.
    pub fn build(&self) -> Result<Context, Error> {
        sys::initialise();
        let config = Config::from_environment()?;
        let mut scheme = env::var("UCX_RNDV_SCHEME").unwrap_or_default();
        for (key, value) in self
            .all_settings()
            .filter(|(key, _)| !is_in_environment(key))
        {
            config.set(key, value)?;
            if key == "RNDV_SCHEME" {
                value.clone_into(&mut scheme);
            }
        }

        let mut params = ucp_params_t::empty();
        params.field_mask = (ucp_params_field::UCP_PARAM_FIELD_FEATURES
            | ucp_params_field::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
            .0
            .into();
        params.features = (ucp_feature::UCP_FEATURE_AM | ucp_feature::UCP_FEATURE_WAKEUP)
            .0
            .into();
        params.mt_workers_shared = 1;
        let mut raw = null_mut();
        // SAFETY: the parameters and the configuration are valid for the call.
        set_up("start", || unsafe {
            sys::ucp_init_version(
                ucx1_sys::UCP_API_MAJOR,
                ucx1_sys::UCP_API_MINOR,
                &params,
                config.0,
                &mut raw,
            )
        })?;
        let peers_write = !scheme.eq_ignore_ascii_case("get_zcopy");
        Ok(Context(Arc::new(Inner {
            raw: Mutex::new(Raw(raw)),
            peers_write,
        })))
    }

    /// Whether the list of transports leaves any of `names` in.
    fn may_use(&self, names: &[&str]) -> bool {
        let set = || {
            self.settings
                .iter()
                .rev()
                .find(|setting| setting.0 == "TLS")
                .map(|setting| setting.1.clone())
        };
        let list = env::var("UCX_TLS").ok().or_else(set);
        list.is_none_or(|list| {
            list.starts_with('^')
                || list
                    .split(',')
                    .any(|name| name == "all" || names.contains(&name))
        })
    }

    /// Later settings replace earlier ones.
    fn all_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        // The receiver reads, so that no peer ever holds the right to write here.
        let mut defaults = vec![("RNDV_SCHEME", "get_zcopy")];
        // Without librdmacm, every worker would log an error while looking for it.
        defaults.push(("SOCKADDR_TLS_PRIORITY", "tcp"));
        if let Some(interface) = &self.tcp_interface {
            defaults.extend([("TLS", "tcp"), ("NET_DEVICES", interface)]);
        } else {
            defaults.push(("TLS", TRANSPORTS));
            // UCX warns of a key that no transport takes.
            if self.may_use(&["mm", "sm", "shm", "posix", "cma"]) {
                defaults.extend(SHARED_MEMORY);
            }
            if self.may_use(&["ib", "rc", "rc_v", "ud", "ud_v", "ud_verbs"]) && has_soft_roce() {
                // UCX 1.12 filters out the datagrams with which it connects over Soft-RoCE.
                defaults.push(("UD_ETH_DGID_CHECK", "n"));
            }
        }
        defaults
            .into_iter()
            .chain(self.settings.iter().map(|(key, value)| (&**key, &**value)))
    }
}

fn has_soft_roce() -> bool {
    let devices = fs::read_dir("/sys/class/infiniband")
        .into_iter()
        .flatten()
        .flatten();
    // Only a software device has a parent network interface.
    devices
        .into_iter()
        .any(|device| device.path().join("parent").exists())
}

/// The environment can also give a transport's key under the name of that transport or its family.
fn is_in_environment(key: &str) -> bool {
    const FAMILIES: [&str; 8] = [
        "",
        "MM_",
        "POSIX_",
        "CMA_",
        "IB_",
        "UD_",
        "UD_VERBS_",
        "UD_MLX5_",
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

struct Config(*mut ucp_config_t);

impl Config {
    fn from_environment() -> Result<Self, Error> {
        let mut raw = null_mut();
        // SAFETY: a null prefix and file name mean the defaults.
        set_up("read its settings", || unsafe {
            sys::ucp_config_read(null(), null(), &mut raw)
        })?;
        Ok(Self(raw))
    }

    fn set(&self, key: &str, value: &str) -> Result<(), Error> {
        let refused = || Error::Setting(format!("{key}={value}"));
        let [Ok(key), Ok(value)] = [key, value].map(CString::new) else {
            return Err(refused());
        };
        // SAFETY: the configuration is live, and UCX copies both strings.
        set_up("", || unsafe {
            sys::ucp_config_modify(self.0, key.as_ptr(), value.as_ptr())
        })
        .map_err(|_| refused())
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: a context keeps no pointer into the configuration that it was made from.
        unsafe { ucx1_sys::ucp_config_release(self.0) };
    }
}
