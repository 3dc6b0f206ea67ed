//! One side's part in the protocol: framing, automatic replies, pings and dead incarnations.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use rivelet_blob::Incarnation;
use rivelet_core::Buffer;

use super::{Blob, BlobError, Kind, Version};
use crate::engine::Verdict;
use crate::{Error, Event};

/// How many dead incarnations are remembered.
const MAX_DEAD: usize = 1024;

#[derive(Debug)]
pub(super) struct Station {
    version: Version,
    pub(super) incarnation: Incarnation,
    eager_max: u32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    is_draining: bool,
    last_token: u64,
    /// The pings that are waited for, each with its pong once that has come.
    pings: HashMap<u64, Option<Pong>>,
    dead: VecDeque<Incarnation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pong {
    pub(super) sender: Option<Incarnation>,
}

/// Waits for a pong, until it is dropped.
pub(super) struct Ping {
    station: Arc<Station>,
    pub(super) token: u64,
}

impl Ping {
    pub(super) fn new(station: &Arc<Station>) -> Self {
        let mut state = station.state.lock();
        state.last_token += 1;
        let token = state.last_token;
        state.pings.insert(token, None);
        Self {
            station: station.clone(),
            token,
        }
    }

    pub(super) fn pong(&self) -> Option<Pong> {
        *self.station.state.lock().pings.get(&self.token)?
    }
}

impl Drop for Ping {
    fn drop(&mut self) {
        self.station.state.lock().pings.remove(&self.token);
    }
}

impl Station {
    pub(super) fn new(version: Version, incarnation: Incarnation, eager_max: u32) -> Self {
        Self {
            version,
            incarnation,
            eager_max,
            state: Mutex::default(),
        }
    }

    /// A header as it travels: from version 2 on, after the sender's incarnation.
    pub(super) fn seal(&self, header: &[u8]) -> Buffer {
        match self.version {
            Version::V1 => header.into(),
            _ => [&self.incarnation.get().to_le_bytes(), header]
                .concat()
                .into(),
        }
    }

    /// The reverse of [`Self::seal`].
    pub(super) fn split<'a>(&self, sealed: &'a [u8]) -> Option<(Option<Incarnation>, &'a [u8])> {
        if self.version == Version::V1 {
            return Some((None, sealed));
        }
        let (sender, header) = sealed.split_first_chunk()?;
        Some((Some(Incarnation::new(u64::from_le_bytes(*sender))), header))
    }

    pub(super) fn admit(&self, blob: &Blob) -> Result<(), Error> {
        if blob.version() != self.version {
            let (found, spoken) = (blob.version().number(), vec![self.version.number()]);
            return Err(BlobError::Version { found, spoken }.into());
        }
        if self.state.lock().dead.contains(&blob.incarnation()) {
            return Err(Error::DeadIncarnation(blob.incarnation()));
        }
        Ok(())
    }

    pub(super) fn bury(&self, incarnation: Incarnation) {
        let dead = &mut self.state.lock().dead;
        dead.truncate(MAX_DEAD - 1);
        dead.push_front(incarnation);
    }

    pub(super) fn drain(&self) {
        self.state.lock().is_draining = true;
    }

    pub(super) fn screen(&self, event: &Event<'_>) -> Verdict {
        self.judge(event).unwrap_or_else(|| {
            tracing::warn!("dropped a frame that breaks velo's protocol");
            Verdict::Discard
        })
    }

    /// `None` for a frame that is not eager, is over this side's limit or has too short a header.
    fn judge(&self, event: &Event<'_>) -> Option<Verdict> {
        let &Event::Message { id, header, data } = event else {
            return None;
        };
        let (kind, (sender, header)) = (Kind::from_am_id(id)?, self.split(header)?);
        let reply = |kind: Kind, header| Verdict::Reply(kind.am_id(), self.seal(header));
        let mut state = self.state.lock();
        Some(match kind {
            Kind::Ping => reply(Kind::Pong, header.get(..size_of::<u64>())?),
            Kind::Pong => {
                if let Some(pong) = state
                    .pings
                    .get_mut(&u64::from_le_bytes(*header.first_chunk()?))
                {
                    *pong = Some(Pong { sender });
                }
                Verdict::Discard
            }
            _ if header.len() + data.len() > self.eager_max as usize => return None,
            Kind::Message if state.is_draining => reply(Kind::ShuttingDown, header),
            _ => Verdict::Keep,
        })
    }
}
