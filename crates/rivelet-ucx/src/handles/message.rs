//! Messages that have arrived, and data that is still to be fetched.

use std::fmt;

use rivelet_core::{Buffer, Exposed};

use super::target::lend;
use super::{Driver, Received, Request, Target};
use crate::engine::{Owner, Payload, QueuedMessage, UserData};
use crate::worker::MatchId;
use crate::{Error, Offer, Worker};

/// An active message.
pub struct Message {
    id: u16,
    header: Buffer,
    body: Body,
    sender: Option<UserData>,
}

/// An active message's data.
#[derive(Debug)]
pub enum Body {
    /// It came with the header.
    Eager(Buffer),
    /// It is still with the sender.
    Rendezvous(Claim),
}

impl Message {
    pub(super) fn new(driver: &Driver, queued: QueuedMessage) -> Self {
        let QueuedMessage {
            id,
            header,
            payload,
            sender,
        } = queued;
        let body = match payload {
            Payload::Eager(data) => Body::Eager(data),
            Payload::Rendezvous(offer) => {
                Body::Rendezvous(Claim::new(driver, ClaimSource::Offer(offer), offer.size()))
            }
        };
        Self {
            id,
            header,
            body,
            sender,
        }
    }

    /// Its id.
    pub fn id(&self) -> u16 {
        self.id
    }

    /// Its header.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The [data](crate::Endpoint::data) of the endpoint that leads back to the sender. It is there
    /// if the message [wants a reply](crate::Outgoing::wants_reply), and this worker has such an
    /// endpoint with data of type `T`.
    pub fn sender<T: 'static>(&self) -> Option<&T> {
        self.sender.as_ref()?.downcast_ref()
    }

    /// Its data.
    pub fn into_body(self) -> Body {
        self.body
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id)
            .field("header", &self.header)
            .field("body", &self.body)
            .finish_non_exhaustive()
    }
}

/// Where a claim's data is waiting.
#[derive(Clone, Copy, Debug)]
pub(super) enum ClaimSource {
    Tagged { message: MatchId, tag: u64 },
    Offer(Offer),
}

/// The sole right to a message's data, whose size is known. Dropping it discards the data, and
/// lets the sender finish.
#[derive(Debug)]
pub struct Claim {
    driver: Driver,
    source: ClaimSource,
    size: usize,
}

impl Claim {
    pub(super) fn new(driver: &Driver, source: ClaimSource, size: usize) -> Self {
        Self {
            driver: driver.clone(),
            source,
            size,
        }
    }

    /// How many bytes there are. The peer chose this, so check it before allocating.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The sender's tag, if this is a tagged message.
    pub fn tag(&self) -> Option<u64> {
        match self.source {
            ClaimSource::Tagged { tag, .. } => Some(tag),
            ClaimSource::Offer(_) => None,
        }
    }

    /// Fetches the data, which can be done once. After [`Error::BufferSize`] the claim stands.
    pub fn recv<B: Target>(&self, buffer: B) -> Request<Received<B>> {
        let (size, tag) = (self.size, self.tag());
        let (views, mut take_back) = lend(buffer);
        let post = |worker: &mut Worker, token| match self.source {
            ClaimSource::Tagged { message, .. } => {
                worker.receive_match(message, truncate(views, size)?, token)
            }
            ClaimSource::Offer(offer) => worker.receive_offer(offer, truncate(views, size)?, token),
        };
        Request::start(&self.driver, Owner::Worker, post, move |_| Received {
            buffer: take_back(),
            size,
            tag,
        })
    }
}

/// The first `size` bytes of `views`.
fn truncate(mut views: Vec<Exposed>, size: usize) -> Result<Vec<Exposed>, Error> {
    let mut left = size;
    for view in &mut views {
        *view = view.slice(..left.min(view.len()));
        left -= view.len();
    }
    if left > 0 {
        return Err(Error::BufferSize {
            buffer: size - left,
            data: size,
        });
    }
    Ok(views)
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.driver.with_if_usable(|engine| match self.source {
            ClaimSource::Tagged { message, .. } => engine.worker.discard(message),
            ClaimSource::Offer(offer) => engine.worker.decline(offer),
        });
    }
}
