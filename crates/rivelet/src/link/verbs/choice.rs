//! What the sides tell each other of their ports, and which pairs of those the listener names.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rivelet_proto::route::Attempt;
use rivelet_proto::{Error, ErrorKind};
use rivelet_verbs::{Gid, GidEntry, GidType, LinkLayer, PairAddress, Path, Port, PortSummary};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::inventory::{Inventory, LocalPort};
use super::link_error;
use super::ranking::{Candidate, Merit, rank};
use crate::link::{LinkSettings, PortChooser, Role, Setup};

/// So many ports, with so many GIDs each, fit in a frame.
const MAX_PORTS: usize = 24;
const MAX_GIDS: usize = 8;
const MAX_NAME: usize = 68;
/// How long, and for how many hosts, a pair that had to stand in for a better one is tried first.
const REMEMBERED: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1024;

#[derive(Serialize, Deserialize)]
struct Listed {
    name: String,
    megabits: u32,
    is_near: bool,
    /// Whether it has the control link's address, and whether also as a GID of RoCE v2.
    is_dialled: bool,
    has_dialled_gid: bool,
    /// A queue pair's address, of which only the port counts.
    #[serde(with = "serde_bytes")]
    address: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Pair {
    dialler: String,
    listener: String,
    /// Whether each side uses the GID of its end of the control link.
    uses_dialled_gids: bool,
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("it has only plain fields")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
    input.set_max_depth(4);
    T::deserialize(&mut input)
        .map_err(|_| Error::violation("its parameters for verbs cannot be read"))
}

fn dialled_gid(port: &Port, local: IpAddr) -> Option<&GidEntry> {
    (port.gids().iter()).find(|it| it.gid() == Gid::from(local) && it.gid_type() == GidType::RoceV2)
}

fn shared_bits(port: &Port, path: &Path) -> u32 {
    let ends = path.gid().zip(path.attributes().global_route());
    let bits = ends.map_or(128, |(ours, route)| {
        let [a, b] = [ours.gid(), route.destination()].map(|it| u128::from_be_bytes(it.octets()));
        (a ^ b).leading_zeros()
    });
    match port.link_layer() {
        // The rest is a serial number.
        LinkLayer::InfiniBand => bits.min(64),
        _ => bits,
    }
}

/// Those that no other rail of the connection has, of which there is at least one.
fn free<'a>(ports: &'a [LocalPort], setup: &Setup) -> Result<Vec<&'a LocalPort>, Error> {
    let is_free = |it: &&LocalPort| !setup.busy_ports.contains(&it.port.name());
    let free = Some(Vec::from_iter(ports.iter().filter(is_free))).filter(|it| !it.is_empty());
    free.ok_or_else(|| Error::new(ErrorKind::NoRoute, "each port already has a rail"))
}

pub(super) struct Choice {
    inventory: Inventory,
    gid_index: Option<u32>,
    stand_ins: Mutex<HashMap<IpAddr, (Instant, Vec<u8>)>>,
}

impl Choice {
    pub(super) fn new(settings: &LinkSettings) -> Self {
        Self {
            inventory: Inventory::new(settings.devices.clone()),
            gid_index: settings.gid_index.map(u32::from),
            stand_ins: Mutex::default(),
        }
    }

    /// This side's port of the attempt, and its GID if that is settled, and how many ports there are.
    pub(super) fn resolve(
        &self,
        attempt: &Attempt,
        setup: &Setup,
    ) -> Result<(Port, Option<u32>, usize), Error> {
        let pair: Pair = decode(&attempt.pair)?;
        let name = match setup.role {
            Role::Dialler => &pair.dialler,
            Role::Listener => &pair.listener,
        };
        let ports = self.inventory.ports()?;
        let Some(LocalPort { port, .. }) = ports.iter().find(|it| it.port.name() == *name) else {
            let text = "the port that was chosen is not among those that work";
            return Err(Error::new(ErrorKind::NoRoute, text));
        };
        if attempt.is_retry {
            rivelet_core::log!(
                DEBUG,
                "a better pair of ports failed, so {} is tried",
                port.name()
            );
            self.remember(setup.peer, &attempt.pair);
        }
        let dialled = dialled_gid(port, setup.local).filter(|_| pair.uses_dialled_gids);
        Ok((
            port.clone(),
            self.gid_index.or(dialled.map(GidEntry::index)),
            ports.len(),
        ))
    }

    fn remember(&self, peer: IpAddr, pair: &[u8]) {
        let mut stand_ins = self.stand_ins.lock();
        stand_ins.retain(|_, (since, _)| since.elapsed() < REMEMBERED);
        if stand_ins.len() < MAX_REMEMBERED {
            stand_ins.insert(peer, (Instant::now(), pair.to_vec()));
        }
    }

    fn describe(&self, ports: &[&LocalPort], local: IpAddr) -> Result<Vec<Listed>, Error> {
        let all = if_addrs::get_if_addrs().unwrap_or_default();
        let interface = all.iter().find(|it| it.ip() == local).map(|it| &it.name);
        let describe = |LocalPort {
                            port,
                            is_near,
                            interfaces,
                        }: &LocalPort| {
            let mut gids = port.gids().to_vec();
            gids.retain(|it| self.gid_index.is_none_or(|index| index == it.index()));
            gids.sort_by_key(|it| {
                let (gid, is_v2) = (it.gid(), it.gid_type() == GidType::RoceV2);
                (gid != Gid::from(local), !is_v2, gid.is_link_local())
            });
            let gids = gids
                .iter()
                .take(MAX_GIDS)
                .map(|it| (it.gid(), it.gid_type()));
            let summary = PortSummary::new(port.link_layer(), port.lid(), port.mtu(), gids);
            Ok(Listed {
                name: port.name(),
                megabits: port.megabits(),
                is_near: *is_near,
                is_dialled: interface.is_some_and(|it| interfaces.contains(it)),
                has_dialled_gid: self.gid_index.is_none() && dialled_gid(port, local).is_some(),
                address: PairAddress::new(summary, 0, 0)
                    .map_err(link_error)?
                    .to_bytes(),
            })
        };
        ports.iter().copied().map(describe).collect()
    }
}

impl PortChooser for Choice {
    fn list(&self, setup: &Setup) -> Result<Vec<u8>, Error> {
        let all = self.inventory.ports()?;
        let ports = free(&all, setup)?;
        // A port that lacks the GID that is set cannot reach even itself.
        let has_gid = |it: &LocalPort| it.port.path_to(&it.port.summary(), self.gid_index);
        if ports.iter().all(|it| has_gid(it).is_err()) {
            has_gid(ports[0]).map_err(link_error)?;
        }
        let mut listed = self.describe(&ports, setup.local)?;
        listed.sort_by_key(|it| Reverse((it.is_dialled, it.megabits)));
        listed.truncate(MAX_PORTS);
        Ok(encode(&listed))
    }

    fn pair(&self, ports: &[u8], setup: &Setup) -> Result<Vec<Vec<u8>>, Error> {
        let theirs: Vec<Listed> = decode(ports)?;
        if !(1..=MAX_PORTS).contains(&theirs.len())
            || theirs.iter().any(|it| it.name.len() > MAX_NAME)
        {
            return Err(Error::violation("it listed too many ports, or none"));
        }
        let all = self.inventory.ports()?;
        let ports = free(&all, setup)?;
        let ours = self.describe(&ports, setup.local)?;
        let (mut candidates, mut mismatch) = (Vec::new(), None);
        for (dialler, far) in theirs.iter().enumerate() {
            let address = PairAddress::from_bytes(&far.address).map_err(link_error)?;
            for (listener, (near, LocalPort { port, .. })) in
                ours.iter().zip(ports.iter().copied()).enumerate()
            {
                match port.path_to(address.port(), self.gid_index) {
                    Ok(path) => candidates.push(Candidate {
                        ports: [dialler, listener],
                        merit: Merit {
                            megabits: near.megabits.min(far.megabits),
                            dialled: u8::from(near.is_dialled) + u8::from(far.is_dialled),
                            near: u8::from(near.is_near) + u8::from(far.is_near),
                            shared_bits: shared_bits(port, &path),
                        },
                    }),
                    Err(error) => mismatch = mismatch.or(Some(error)),
                }
            }
        }
        if let Some(error) = mismatch.filter(|_| candidates.is_empty()) {
            return Err(link_error(error));
        }
        let mut pairs = Vec::from_iter(rank(candidates).iter().map(|it| {
            let (far, near) = (&theirs[it.ports[0]], &ours[it.ports[1]]);
            encode(&Pair {
                dialler: far.name.clone(),
                listener: near.name.clone(),
                uses_dialled_gids: far.has_dialled_gid && near.has_dialled_gid,
            })
        }));
        if let Some((since, stand_in)) = self.stand_ins.lock().get(&setup.peer)
            && since.elapsed() < REMEMBERED
        {
            pairs.sort_by_key(|it| it != stand_in);
        }
        Ok(pairs)
    }
}
