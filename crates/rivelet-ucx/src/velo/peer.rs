use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_blob::Incarnation;
use rivelet_core::Buffer;

use super::protocol::{Ping, ProtocolState};
use super::{Blob, Kind, Transport};
use crate::engine::WaitKey;
use crate::handles::Driver;
use crate::{Endpoint, EndpointOptions, Error, Outgoing, Protocol, Request, WorkerAddress};

/// One incarnation of a velo worker that has been registered. Dropping it fails unfinished sends.
#[derive(Debug)]
pub struct Peer {
    endpoint: Endpoint,
    driver: Driver,
    on_progress: WaitKey,
    protocol: Arc<ProtocolState>,
    incarnation: Incarnation,
    eager_max: usize,
}

impl Peer {
    pub(super) fn connect(
        transport: &Transport,
        address: &WorkerAddress,
        blob: &Blob,
    ) -> Result<Self, Error> {
        Ok(Self {
            endpoint: transport.worker.connect(address, EndpointOptions::new())?,
            driver: transport.worker.driver.clone(),
            on_progress: transport.worker.on_progress,
            protocol: transport.protocol.clone(),
            incarnation: blob.incarnation(),
            eager_max: transport.blob.pair_eager_max(blob) as usize,
        })
    }

    /// Which start of the peer this is.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    /// The most header and payload bytes in one frame: the smaller of the two sides' limits.
    pub fn eager_max(&self) -> usize {
        self.eager_max
    }

    fn frame(&self, kind: Kind, header: &[u8], payload: Buffer) -> Outgoing {
        Outgoing::new(kind.am_id(), self.protocol.encode_header(header), payload)
            .protocol(Protocol::Eager)
            .wants_reply(matches!(kind, Kind::Message | Kind::Ping))
    }

    /// Sends a frame. It is complete when its buffers are free, not when the peer has it.
    pub fn send(&self, kind: Kind, header: &[u8], payload: impl Into<Buffer>) -> Request<()> {
        let payload = payload.into();
        self.endpoint.send(|worker, endpoint, token| {
            Error::check_len(
                header.len() + payload.len(),
                "the pair's eager limit",
                self.eager_max,
            )?;
            worker.send_message(endpoint, self.frame(kind, header, payload), token)
        })
    }

    /// Checks the peer's health, and gives the time until its answer was seen. A peer that has hung
    /// never answers, so wait with a timeout.
    ///
    /// In version 2, an answer from another incarnation is [`Error::DeadIncarnation`].
    pub fn ping(&self) -> Request<Duration> {
        let (ping, start) = (Ping::new(&self.protocol), Instant::now());
        let (endpoint, incarnation) = (self.endpoint.guard.id, self.incarnation);
        let frame = self.frame(Kind::Ping, &ping.token.to_le_bytes(), Buffer::new());
        let sent = self
            .driver
            .with(|engine| {
                engine.start_implicit(endpoint, |worker, token| {
                    worker.send_message(endpoint, frame, token)
                })
            })
            .unwrap_or_else(|error| Err(error.into()));
        Request::watch(&self.driver, self.on_progress, move |engine| {
            match ping.pong() {
                Some(pong) if pong.sender.is_some_and(|sender| sender != incarnation) => {
                    Err(Error::DeadIncarnation(incarnation))
                }
                Some(_) => Ok(Some(start.elapsed())),
                None => {
                    sent.clone()?;
                    engine.check_endpoint(endpoint)?;
                    Ok(None)
                }
            }
        })
    }
}
