//! The slow steps of setting a fabric up, which run on the fabric thread.

use rivelet_proto::Error;
use rivelet_proto::route::{Attempt, Route};

use crate::engine::offload::{Offload, contain};
use crate::link::providers::Providers;
use crate::link::{FabricLink, Setup};

pub(super) enum FabricJob {
    ListPorts(Route),
    /// With the peer's ports.
    PairPorts(Route, Vec<u8>),
    /// The half is joined too, if the peer's parameters are known.
    Open(Attempt, Option<Vec<u8>>),
    Join(Box<dyn FabricLink>, Vec<u8>),
}

/// What a job has to tell the peer.
pub(super) enum Report {
    /// This side's ports, or its half.
    Params(Vec<u8>),
    /// The same, of a half that is now joined.
    Joined(Vec<u8>),
    Pairs(Vec<Vec<u8>>),
}

pub(in crate::engine) struct FabricOutcome {
    /// Tells it from the results of attempts that the handshake has left.
    pub(super) attempt: u32,
    /// It is here even if joining failed, so that it can be destroyed.
    pub(super) half: Option<Box<dyn FabricLink>>,
    pub(super) result: Result<Report, Error>,
}

impl FabricOutcome {
    pub(super) fn discard(self, offload: &Offload) {
        if let Some(half) = self.half {
            offload.discard(half);
        }
    }
}

impl FabricJob {
    pub(super) fn run(self, providers: &Providers, setup: &Setup, attempt: u32) -> FabricOutcome {
        let ports = |route| {
            providers
                .fabric(route)
                .ports()
                .expect("the route has ports")
        };
        let mut half = None;
        let result = contain(|| {
            let ((opened, params), peer_params) = match self {
                Self::ListPorts(route) => return ports(route).list(setup).map(Report::Params),
                Self::PairPorts(route, theirs) => {
                    return ports(route).pair(&theirs, setup).map(Report::Pairs);
                }
                Self::Open(attempt, peer_params) => (
                    providers.fabric(attempt.route).open(&attempt, setup)?,
                    peer_params,
                ),
                Self::Join(opened, peer_params) => ((opened, Vec::new()), Some(peer_params)),
            };
            let opened = half.insert(opened);
            match peer_params {
                Some(peer_params) => opened.join(&peer_params).map(|()| Report::Joined(params)),
                None => Ok(Report::Params(params)),
            }
        });
        FabricOutcome {
            attempt,
            half,
            result,
        }
    }
}
