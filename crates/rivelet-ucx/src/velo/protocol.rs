//! One side's protocol state: framing, automatic replies, pings and dead incarnations.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use rivelet_blob::Incarnation;
use rivelet_core::{Buffer, log};

use super::{Blob, BlobError, Kind, Version};
use crate::engine::FilterAction;
use crate::{Error, Event};

/// How many dead incarnations are remembered.
const MAX_DEAD: usize = 1024;

#[derive(Debug)]
pub(super) struct ProtocolState {
    version: Version,
    pub(super) incarnation: Incarnation,
    eager_max: u32,
    mutable: Mutex<Mutable>,
}

#[derive(Debug, Default)]
struct Mutable {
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

/// An outstanding ping. Its pong is recorded for as long as this lives.
pub(super) struct Ping {
    protocol: Arc<ProtocolState>,
    pub(super) token: u64,
}

impl Ping {
    pub(super) fn new(protocol: &Arc<ProtocolState>) -> Self {
        let mut state = protocol.mutable.lock();
        state.last_token += 1;
        let token = state.last_token;
        state.pings.insert(token, None);
        Self {
            protocol: protocol.clone(),
            token,
        }
    }

    pub(super) fn pong(&self) -> Option<Pong> {
        *self.protocol.mutable.lock().pings.get(&self.token)?
    }
}

impl Drop for Ping {
    fn drop(&mut self) {
        self.protocol.mutable.lock().pings.remove(&self.token);
    }
}

impl ProtocolState {
    pub(super) fn new(version: Version, incarnation: Incarnation, eager_max: u32) -> Self {
        Self {
            version,
            incarnation,
            eager_max,
            mutable: Mutex::default(),
        }
    }

    /// The header on the wire, which from version 2 on is prefixed with the sender's incarnation.
    pub(super) fn encode_header(&self, header: &[u8]) -> Buffer {
        match self.version {
            Version::V1 => header.into(),
            _ => [&self.incarnation.get().to_le_bytes(), header]
                .concat()
                .into(),
        }
    }

    /// The reverse of [`Self::encode_header`].
    pub(super) fn decode_header<'a>(
        &self,
        encoded: &'a [u8],
    ) -> Option<(Option<Incarnation>, &'a [u8])> {
        if self.version == Version::V1 {
            return Some((None, encoded));
        }
        let (sender, header) = encoded.split_first_chunk()?;
        Some((Some(Incarnation::new(u64::from_le_bytes(*sender))), header))
    }

    /// Refuses a blob of another protocol version, or of a dead incarnation.
    pub(super) fn check_blob(&self, blob: &Blob) -> Result<(), Error> {
        if blob.version() != self.version {
            let (found, spoken) = (blob.version().number(), vec![self.version.number()]);
            return Err(BlobError::Version { found, spoken }.into());
        }
        if self.mutable.lock().dead.contains(&blob.incarnation()) {
            return Err(Error::DeadIncarnation(blob.incarnation()));
        }
        Ok(())
    }

    pub(super) fn mark_dead(&self, incarnation: Incarnation) {
        let dead = &mut self.mutable.lock().dead;
        dead.truncate(MAX_DEAD - 1);
        dead.push_front(incarnation);
    }

    pub(super) fn drain(&self) {
        self.mutable.lock().is_draining = true;
    }

    /// The worker's message filter. It answers pings, records pongs and drops malformed frames.
    pub(super) fn filter(&self, event: &Event<'_>) -> FilterAction {
        self.classify(event).unwrap_or_else(|| {
            log!(WARN, "dropped a frame that breaks velo's protocol");
            FilterAction::Discard
        })
    }

    /// `None` for a frame that is not eager, is over this side's limit or has too short a header.
    fn classify(&self, event: &Event<'_>) -> Option<FilterAction> {
        let &Event::Message { id, header, data } = event else {
            return None;
        };
        let (kind, (sender, header)) = (Kind::from_am_id(id)?, self.decode_header(header)?);
        let reply =
            |kind: Kind, header| FilterAction::Reply(kind.am_id(), self.encode_header(header));
        let mut state = self.mutable.lock();
        Some(match kind {
            Kind::Ping => reply(Kind::Pong, header.get(..size_of::<u64>())?),
            Kind::Pong => {
                if let Some(pong) = state
                    .pings
                    .get_mut(&u64::from_le_bytes(*header.first_chunk()?))
                {
                    *pong = Some(Pong { sender });
                }
                FilterAction::Discard
            }
            _ if header.len() + data.len() > self.eager_max as usize => return None,
            Kind::Message if state.is_draining => reply(Kind::ShuttingDown, header),
            _ => FilterAction::Keep,
        })
    }
}
