//! One link of a connection that has rails.

use std::net::SocketAddr;

use rivelet_core::drive::Arm;
use rivelet_proto::Error;
use rivelet_proto::link_io::LinkProfile;

use super::channel::{Channel, encrypted_profile};
use super::path::{Lane, Privacy};
use super::poller::{Interest, Poller, Token};
use super::registry::Transport;
use super::tls::Tls;
use super::{FabricLink, Link, SocketLink};

pub(crate) enum AnyLink {
    Socket(Box<dyn SocketLink>),
    Fabric(Box<dyn FabricLink>),
}

pub(crate) struct RailLink {
    pub(super) link: AnyLink,
    pub(super) tls: Option<Box<Tls>>,
    pub(super) transport: Transport,
    /// The local and the peer's address of the socket on which it was set up.
    pub(super) ends: (SocketAddr, SocketAddr),
    /// Whether the poller leaves it out.
    pub(super) is_muted: bool,
}

impl RailLink {
    pub(crate) fn into_link(self) -> AnyLink {
        self.link
    }

    #[inline]
    pub(super) fn get(&self) -> &dyn Link {
        match &self.link {
            AnyLink::Socket(link) => &**link,
            AnyLink::Fabric(link) => &**link,
        }
    }

    #[inline]
    pub(super) fn channel(&mut self) -> Channel<'_> {
        let link: &mut dyn Link = match &mut self.link {
            AnyLink::Socket(link) => &mut **link,
            AnyLink::Fabric(link) => &mut **link,
        };
        let tls = self.tls.as_deref_mut();
        Channel { link, tls }
    }

    #[inline]
    pub(super) fn socket(&self) -> Option<&dyn SocketLink> {
        match &self.link {
            AnyLink::Socket(link) => Some(&**link),
            AnyLink::Fabric(_) => None,
        }
    }

    pub(super) fn fabric(&self) -> Option<&dyn FabricLink> {
        match &self.link {
            AnyLink::Socket(_) => None,
            AnyLink::Fabric(link) => Some(&**link),
        }
    }

    pub(super) fn profile(&self) -> LinkProfile {
        match self.tls {
            Some(_) => encrypted_profile(self.get().profile()),
            None => self.get().profile(),
        }
    }

    pub(super) fn lane(&self) -> Lane {
        let privacy = match (&self.tls, self.fabric()) {
            (None, _) => Privacy::InTheClear,
            (Some(_), None) => Privacy::Encrypted,
            (Some(_), Some(_)) => Privacy::EncryptedFabric,
        };
        let details = self.fabric().map(FabricLink::details);
        Lane::new(self.transport, details.unwrap_or_default(), privacy)
    }

    pub(super) fn name(&self) -> String {
        let (transport, (local, peer)) = (self.transport, self.ends);
        match self.fabric().and_then(FabricLink::port) {
            Some(port) => format!("{transport} on {} to {}", port.name, peer.ip()),
            None => format!("{transport} from {local} to {peer}"),
        }
    }

    /// Has the poller report it as `token`.
    pub(super) fn watch(&mut self, poller: &Poller, token: Token) -> Result<(), Error> {
        match &mut self.link {
            AnyLink::Socket(link) => {
                link.established();
                link.watch(Some(token))
            }
            AnyLink::Fabric(link) => poller.add(link.fd(), token),
        }
    }

    /// Has the poller leave it out.
    pub(super) fn mute(&mut self, poller: &Poller, token: Token) {
        if !std::mem::replace(&mut self.is_muted, true) {
            // If it fails, the descriptor is only reported again.
            let _ = match &mut self.link {
                AnyLink::Socket(link) => link.watch(None),
                AnyLink::Fabric(link) => poller.change(link.fd(), token, Interest::Nothing),
            };
        }
    }

    /// A fabric is left out until it is armed.
    pub(super) fn unmute(&mut self, token: Token) -> Result<(), Error> {
        if let (AnyLink::Socket(link), true) = (&mut self.link, self.is_muted) {
            self.is_muted = false;
            link.watch(Some(token))?;
        }
        Ok(())
    }

    pub(super) fn arm(&mut self, poller: &Poller, token: Token) -> Result<Arm, Error> {
        let arm = self.channel().arm()?;
        if let (AnyLink::Fabric(link), true, Arm::Sleep(_)) = (&self.link, self.is_muted, arm) {
            self.is_muted = false;
            poller.change(link.fd(), token, Interest::Read)?;
        }
        Ok(arm)
    }

    /// A socket has no view of any memory after this. A fabric must still be destroyed.
    pub(super) fn close(mut self, poller: &Poller, last_frame: &[u8]) -> AnyLink {
        match &mut self.link {
            AnyLink::Socket(link) => link.release_buffers(),
            AnyLink::Fabric(link) => poller.remove(link.fd()),
        }
        // A link that cannot take it has ended, which draining finds out.
        let _ = self.channel().send(last_frame);
        self.link
    }
}
