//! The UCX transport of [velo](https://crates.io/crates/velo), an active-messaging library.
//!
//! There is no listener. Each side publishes a [`Blob`], and registers the blobs of the peers that
//! it sends to. velo bundles UCX 1.22, so talking to it needs that release here too.
//!
//! ```
//! use rivelet_ucx::Context;
//! use rivelet_ucx::velo::{Kind, Transport};
//!
//! let context = Context::builder().build()?;
//! let ours = Transport::builder().build(&context)?;
//! let theirs = Transport::builder().build(&context)?;
//!
//! // SAFETY: the blob is whole, and comes from this release of UCX.
//! let peer = unsafe { ours.register(theirs.blob()) }?;
//! peer.ping().wait()?;
//! peer.send(Kind::Message, b"header", "payload").wait()?;
//! assert_eq!(theirs.recv().wait()?.payload(), b"payload");
//! # Ok::<(), rivelet_ucx::Error>(())
//! ```

mod peer;
mod protocol;

use std::sync::Arc;

pub use rivelet_blob::Incarnation;
use rivelet_blob::velo::{AM_ID_BASE, DEFAULT_EAGER_MAX};
pub use rivelet_blob::velo::{Blob, BlobError, Kind, Version};
use rivelet_core::Buffer;

pub use self::peer::Peer;
use self::protocol::ProtocolState;
use crate::engine::Payload;
use crate::{AsyncWorker, Context, Error, Request};

const IDS: std::ops::RangeInclusive<u16> = AM_ID_BASE..=Kind::Pong.am_id();

/// A worker that speaks velo's protocol. It answers pings by itself, from any peer.
#[derive(Debug)]
pub struct Transport {
    worker: AsyncWorker,
    protocol: Arc<ProtocolState>,
    blob: Blob,
}

/// Settings for a [`Transport`].
#[derive(Clone, Debug)]
pub struct TransportBuilder {
    version: Version,
    eager_max: u32,
}

impl TransportBuilder {
    /// The version of the protocol, which every peer must share. The default is 1.
    #[must_use]
    pub fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    /// The most header and payload bytes in one frame. The default is 1 MiB, and the most 16 MiB.
    #[must_use]
    pub fn eager_max(self, eager_max: u32) -> Self {
        Self { eager_max, ..self }
    }

    /// Makes the worker, as a new incarnation.
    ///
    /// # Errors
    ///
    /// [`Error::Blob`] for an eager limit that is too high, or as [`AsyncWorker::new`].
    pub fn build(&self, context: &Context) -> Result<Transport, Error> {
        let random =
            getrandom::u64().map_err(|error| Error::system("draw an incarnation", error))?;
        // velo takes 0 for no incarnation.
        let protocol = Arc::new(ProtocolState::new(
            self.version,
            Incarnation::new(random.max(1)),
            self.eager_max,
        ));
        let filtering = protocol.clone();
        let worker = AsyncWorker::builder().message_ids(IDS).build_filtered(
            context,
            Some(Box::new(move |event| filtering.filter(event))),
        )?;
        let blob = Blob::new(protocol.incarnation, worker.address()?.packed)?
            .with_version(self.version)
            .with_eager_max(self.eager_max)?;
        Ok(Transport {
            worker,
            protocol,
            blob,
        })
    }
}

impl Transport {
    /// A builder with velo's defaults.
    pub fn builder() -> TransportBuilder {
        TransportBuilder {
            version: Version::default(),
            eager_max: DEFAULT_EAGER_MAX,
        }
    }

    /// What a peer needs to register this side. velo takes it as [`Blob::to_worker_address`].
    pub fn blob(&self) -> &Blob {
        &self.blob
    }

    /// Connects to the peer that published `blob`.
    ///
    /// # Errors
    ///
    /// [`Error::Blob`] for another version, [`Error::DeadIncarnation`] for a blob that
    /// [`Self::update`] has replaced, or as [`AsyncWorker::connect`].
    ///
    /// # Safety
    ///
    /// A blob has no checksum and does not name UCX's release, and UCX checks nothing. The address
    /// in `blob` must be undamaged, and come from a velo worker on this release of UCX.
    pub unsafe fn register(&self, blob: &Blob) -> Result<Peer, Error> {
        self.protocol.check_blob(blob)?;
        // SAFETY: the caller's promise, and a velo worker takes all of velo's ids.
        let address = unsafe { crate::WorkerAddress::from_raw(blob.worker_addr().to_vec(), IDS) };
        Peer::connect(self, &address, blob)
    }

    /// Connects `peer` anew, from the blob that it published last. If that is of another
    /// incarnation, the peer has restarted, and its old blob is refused from now on. The last 1,024
    /// dead incarnations are remembered.
    ///
    /// # Errors
    ///
    /// As [`Self::register`]. `peer` is then as it was.
    ///
    /// # Safety
    ///
    /// As for [`Self::register`].
    pub unsafe fn update(&self, peer: &mut Peer, blob: &Blob) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let old = std::mem::replace(peer, unsafe { self.register(blob) }?);
        if old.incarnation() != blob.incarnation() {
            self.protocol.mark_dead(old.incarnation());
        }
        Ok(())
    }

    /// Receives the next frame from any peer, of any kind but a ping or a pong. Dropping the
    /// request loses nothing.
    pub fn recv(&self) -> Request<Frame> {
        let protocol = self.protocol.clone();
        Request::in_turn(&self.worker.driver, self.worker.on_message, move |engine| {
            // Only well-formed frames get past the filter.
            Ok(engine.messages.pop().and_then(|message| {
                let (sender, header) = protocol.decode_header(&message.header)?;
                let Payload::Eager(payload) = message.payload else {
                    return None;
                };
                Some(Frame {
                    kind: Kind::from_am_id(message.id)?,
                    sender,
                    header: header.into(),
                    payload,
                })
            }))
        })
    }

    /// From now on, answers each [`Kind::Message`] with [`Kind::ShuttingDown`] and its header, in
    /// place of receiving it. Other kinds still arrive, so that work under way can finish.
    pub fn drain(&self) {
        self.protocol.drain();
    }
}

/// What a peer sent.
#[derive(Clone, Debug)]
pub struct Frame {
    kind: Kind,
    sender: Option<Incarnation>,
    header: Buffer,
    payload: Buffer,
}

impl Frame {
    /// What it is for.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The sender's incarnation, which frames of version 1 do not carry.
    pub fn sender(&self) -> Option<Incarnation> {
        self.sender
    }

    /// Its header.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// Its payload.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Its payload, without a copy.
    pub fn into_payload(self) -> Buffer {
        self.payload
    }
}
