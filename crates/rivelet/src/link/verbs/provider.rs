//! Making a link's queue pairs on the port that was chosen.

use std::time::Duration;

use rivelet_proto::Error;
use rivelet_proto::route::Attempt;
use rivelet_verbs::{Domain, PairOptions};
use serde::{Deserialize, Serialize};

use super::choice::{Choice, encode};
use super::direct::{Direct, Numbers};
use super::rings::Rings;
use super::{VerbsLink, link_error};
use crate::link::poller::Poller;
use crate::link::registry::{Provider, require_rdma_device};
use crate::link::{
    FabricLink, FabricPort, FabricProvider, LinkSettings, PortChooser, ProviderCounters, Setup,
};

/// Enough for every body that is out, and for a window of pushes into small blocks.
const MAX_WINDOWS: u32 = 256;

/// A side's half of the route.
#[derive(Serialize, Deserialize)]
pub(super) struct Params {
    #[serde(with = "serde_bytes")]
    pub(super) address: Vec<u8>,
    pub(super) direct: Option<Numbers>,
}

/// A device tries a packet 8 times, and rounds this up to as much as twice itself. So its patience
/// lasts for between a half of the liveness timeout and all of it.
fn ack_timeout(liveness_timeout: Duration) -> Duration {
    liveness_timeout / 16
}

pub(in crate::link) fn provider(settings: &LinkSettings, _: &Poller) -> Provider {
    let mut options = PairOptions::reliable()
        .max_grants(MAX_WINDOWS)
        .ack_timeout(ack_timeout(settings.liveness_timeout))
        .service_level(settings.service_level.unwrap_or_default())
        .traffic_class(settings.traffic_class.unwrap_or_default());
    if let Some(key) = settings.partition_key {
        options = options.partition_key(key);
    }
    let choice = Choice::new(settings);
    Provider::Fabric(Box::new(VerbsProvider { options, choice }))
}

struct VerbsProvider {
    options: PairOptions,
    choice: Choice,
}

impl FabricProvider for VerbsProvider {
    fn routes(&self) -> Result<&'static [&'static str], String> {
        require_rdma_device()?;
        Ok(&["verbs"])
    }

    fn ports(&self) -> Option<&dyn PortChooser> {
        Some(&self.choice)
    }

    fn open(
        &self,
        attempt: &Attempt,
        setup: &Setup,
    ) -> Result<(Box<dyn FabricLink>, Vec<u8>), Error> {
        let (port, gid_index, of) = self.choice.resolve(attempt, setup)?;
        let options =
            (gid_index.into_iter()).fold(self.options.port(port.number()), PairOptions::gid_index);
        let domain = Domain::shared_on(port.device_name()).map_err(link_error)?;
        let mut rings = Rings::new(&domain, options).map_err(link_error)?;
        // Without them the link only copies more.
        let direct = (setup.is_trusted).then(|| Direct::new(&mut rings.queue, options).ok());
        let (direct, numbers) = direct.flatten().unzip();
        let params = Params {
            address: rings.pair().address().map_err(link_error)?.to_bytes(),
            direct: numbers,
        };
        let name = port.name();
        let link = VerbsLink::new(rings, direct, FabricPort { name, of }, setup.is_trusted);
        Ok((Box::new(link), encode(&params)))
    }

    fn count(&self, counters: &mut ProviderCounters) {
        counters.pinned_bytes += rivelet_verbs::pinned_bytes();
    }
}
