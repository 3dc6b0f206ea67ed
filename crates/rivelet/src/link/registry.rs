//! The list of links. Each has one entry, which gives it a [`Transport`], a name and a provider.

use std::fmt;
use std::str::FromStr;

use rivelet_core::sysfs::RdmaDevice;
use rivelet_proto::route::Attempt;
use rivelet_proto::{Error, ErrorKind};

use super::poller::Poller;
use super::{FabricLink, FabricProvider, LinkSettings, Setup, SocketProvider};

pub(super) enum Provider {
    Socket(Box<dyn SocketProvider>),
    Fabric(Box<dyn FabricProvider>),
}

/// Makes a provider. It must be cheap, since every endpoint has every provider.
type MakeProvider = fn(&LinkSettings, &Poller) -> Provider;

macro_rules! registry {
    ($($(#[doc = $doc:literal])* $(#[cfg($hidden:meta)])? $variant:ident($name:literal) => $make:expr;)*) => {
        /// A way for a connection's traffic to travel. Its text is its name in lower case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Transport {
            $($(#[doc = $doc])* $(#[cfg($hidden)] #[doc(hidden)])? $variant,)*
        }

        impl Transport {
            pub(super) const ALL: &[Self] = &[$($(#[cfg($hidden)])? Self::$variant,)*];

            /// Its name in lower case.
            pub fn name(self) -> &'static str {
                match self {
                    $($(#[cfg($hidden)])? Self::$variant => $name,)*
                }
            }

            /// Whether it is for users, and not only for tests.
            fn is_listed(self) -> bool {
                match self {
                    $($(#[cfg($hidden)])? Self::$variant => stringify!($($hidden)?).is_empty(),)*
                }
            }

            pub(super) fn make_provider(self) -> MakeProvider {
                match self {
                    $($(#[cfg($hidden)])? Self::$variant => $make,)*
                }
            }
        }
    };
}

/// The provider `$make` where `$feature` is on, and otherwise one that says why it has no route.
macro_rules! with_feature {
    ($feature:literal, $make:path, else $lack:expr) => {
        cfg_select! {
            feature = $feature => $make,
            _ => |_, _| Provider::Fabric(Box::new(Unbuilt { feature: $feature, lack: $lack })),
        }
    };
}

registry! {
    /// UCX, which trusts its peers completely and so is used only when it is named. It takes shared
    /// memory; RDMA where [`Self::Verbs`] is not allowed; and named alone, its own TCP transport.
    Ucx("ucx") => with_feature!("ucx", super::ucx::provider, else || Ok(()));
    /// RDMA verbs.
    Verbs("verbs") => with_feature!("verbs", super::verbs::provider, else require_rdma_device);
    /// The TCP connection that was dialled.
    Tcp("tcp") => super::tcp::provider;
    /// Reliable UDP. Naming it makes listeners take UDP too, and handshakes run on it.
    Rudp("rudp") => super::rudp::provider;
    /// Shared memory, for a peer on this host.
    Shm("shm") => super::shm::provider;
    #[cfg(feature = "__testing")] Unix("unix") => super::unix::provider;
}

impl Transport {
    /// What an endpoint allows unless told otherwise, best first.
    pub const AUTO: &[Self] = &[Self::Shm, Self::Verbs, Self::Tcp];

    /// Every listener takes it, and it is dialled where no other socket link is allowed.
    pub(super) const BOOTSTRAP: Self = Self::Tcp;

    /// Reads `auto`, or names with commas between them.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a name that is not a transport's.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Error> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::AUTO.to_vec());
        }
        text.split(',').map(str::parse).collect()
    }

    /// Those that are for users.
    pub(crate) fn listed() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|it| it.is_listed())
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|known| known.name().eq_ignore_ascii_case(name))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::named(text.trim()).ok_or_else(|| {
            let mut names = Vec::from_iter(Self::listed().map(Self::name));
            let last = names.pop().unwrap_or_default();
            let names = names.join(", ");
            let text =
                format!("{text:?} is not a transport: use auto, or a list of {names} and {last}");
            Error::new(ErrorKind::Invalid, text)
        })
    }
}

pub(super) const NO_RDMA_DEVICE: &str = "no RDMA device";

pub(super) fn require_rdma_device() -> Result<(), String> {
    let has_port = |device: &RdmaDevice| !device.ports().is_empty();
    if RdmaDevice::all().iter().any(has_port) {
        Ok(())
    } else {
        Err(NO_RDMA_DEVICE.to_owned())
    }
}

/// A fabric whose feature is off.
#[cfg_attr(feature = "ucx", expect(dead_code, reason = "every fabric is built"))]
struct Unbuilt {
    feature: &'static str,
    /// What the host lacks. That is said first, since the feature would not help.
    lack: fn() -> Result<(), String>,
}

impl FabricProvider for Unbuilt {
    fn routes(&self) -> Result<&'static [&'static str], String> {
        (self.lack)()?;
        Err(format!("built without the `{}` feature", self.feature))
    }

    fn open(&self, attempt: &Attempt, _: &Setup) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let text = format!("this build has no link for {}", attempt.route.name);
        Err(Error::new(ErrorKind::NoRoute, text))
    }
}
