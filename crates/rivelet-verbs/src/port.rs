use std::fmt;

use rdma_mummy_sys::ibv_port_attr;

use crate::{Error, GidEntry};

/// `IBV_QPF_GRH_REQUIRED`, which a virtual function has because it shares its LID with others.
const GRH_REQUIRED: u8 = 1;

/// A snapshot of a device's port.
#[derive(Clone, Debug)]
pub struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) state: PortState,
    pub(crate) link_layer: LinkLayer,
    pub(crate) lid: u16,
    pub(crate) mtu: Mtu,
    pub(crate) megabits: u32,
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) needs_global_route: bool,
    /// How many entries its table of those has.
    pub(crate) partition_keys: u16,
}

/// From the codes of ibv_query_port(3), which Ethernet drivers use too. An unknown one gives 0.
fn megabits(width: u8, speed: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const PER_LANE: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let by_bit = |table: &[u32], code: u8| table.get(code.trailing_zeros() as usize).copied();
    by_bit(&LANES, width).unwrap_or(0) * by_bit(&PER_LANE, speed).unwrap_or(0)
}

impl Port {
    pub(crate) fn from_raw(
        device: &str,
        number: u8,
        raw: &ibv_port_attr,
        gids: Vec<GidEntry>,
    ) -> Self {
        let state = match raw.state {
            1 => PortState::Down,
            2 => PortState::Initialising,
            3 => PortState::Armed,
            // The fifth is `ACTIVE_DEFER`, which lasts only while the link retrains.
            4 | 5 => PortState::Active,
            other => PortState::Unknown(other),
        };
        let mtu = Mtu(raw
            .active_mtu
            .clamp(Mtu::LEAST.0.into(), Mtu::MOST.0.into()) as u8);
        Self {
            device: device.to_owned(),
            number,
            state,
            link_layer: LinkLayer::from_code(raw.link_layer),
            lid: raw.lid,
            mtu,
            megabits: megabits(raw.active_width, raw.active_speed),
            gids,
            needs_global_route: raw.flags & GRH_REQUIRED != 0,
            partition_keys: raw.pkey_tbl_len,
        }
    }

    /// Its number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Its device's name and its number, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    /// Its device's name.
    pub fn device_name(&self) -> &str {
        &self.device
    }

    /// Its logical state.
    pub fn state(&self) -> PortState {
        self.state
    }

    /// What it is plugged into.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// Its InfiniBand local identifier, which is 0 on Ethernet.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The MTU in use.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// Its speed in Mbit/s, or 0 if that is unknown.
    pub fn megabits(&self) -> u32 {
        self.megabits
    }

    /// The entries of its GID table that are not empty.
    pub fn gids(&self) -> &[GidEntry] {
        &self.gids
    }

    /// Fails unless it could carry traffic: it is active and has a GID.
    ///
    /// # Errors
    ///
    /// [`Error::PortDown`] or [`Error::NoGid`].
    pub fn check(&self) -> Result<(), Error> {
        if self.state != PortState::Active {
            return Err(Error::PortDown {
                port: self.name(),
                state: self.state,
            });
        }
        if self.gids.is_empty() {
            return Err(Error::NoGid(self.name()));
        }
        Ok(())
    }
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// The link is up, and no subnet manager has configured it.
    Initialising,
    /// A subnet manager is configuring it.
    Armed,
    /// It carries traffic.
    Active,
    /// A state that this release does not know.
    #[non_exhaustive]
    Unknown(u32),
}

impl PortState {
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Initialising | Self::Armed => {
                "check that a subnet manager, such as opensm, is running"
            }
            _ => "check its cable, and that its network interface is up",
        }
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(number) => write!(f, "in state {number}"),
            known => f.pad(&format!("{known:?}").to_lowercase()),
        }
    }
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, for RoCE or iWARP.
    Ethernet,
    /// A kind that this release does not know.
    #[non_exhaustive]
    Unknown(u8),
}

impl LinkLayer {
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            // Old drivers, all of them InfiniBand, leave it unspecified.
            0 | 1 => Self::InfiniBand,
            2 => Self::Ethernet,
            other => Self::Unknown(other),
        }
    }

    pub(crate) fn code(self) -> u8 {
        match self {
            Self::InfiniBand => 1,
            Self::Ethernet => 2,
            Self::Unknown(code) => code,
        }
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(number) => write!(f, "link layer {number}"),
            known => write!(f, "{known:?}"),
        }
    }
}

/// The most payload in one packet: a power of two from 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(pub(crate) u8);

impl Mtu {
    const LEAST: Self = Self(1);
    const MOST: Self = Self(5);

    /// The largest MTU of at most `bytes`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for fewer than 256.
    pub fn at_most(bytes: u32) -> Result<Self, Error> {
        let bytes: u32 = crate::error::in_range("an MTU of", bytes, Self::LEAST.bytes(), u32::MAX)?;
        Ok(Self(bytes.ilog2() as u8 - 7).min(Self::MOST))
    }

    /// Its size.
    pub const fn bytes(self) -> u32 {
        128 << self.0
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speed_is_lanes_times_the_speed_of_one() {
        let [edr, hdr100, ndr, unknown] = [(2, 32), (16, 64), (2, 128), (0, 0)];
        assert_eq!(
            [edr, hdr100, ndr, unknown].map(|(width, speed)| megabits(width, speed)),
            [100_000, 100_000, 400_000, 0]
        );
    }
}
