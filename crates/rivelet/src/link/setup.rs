//! Runs a handshake on real links.

use std::time::Instant;

use super::poller::Poller;
use super::routes::Fabrics;
use super::wire::Wire;
use super::{Routed, poll_frames};
use crate::proto::error::ErrorKind;
use crate::proto::handshake::{Agreement, Fabric, Handshake};
use crate::proto::path::{Lane, Path};

pub(crate) struct Setup {
    pub(crate) handshake: Handshake,
    pub(crate) wire: Wire,
}

struct Halves<'a> {
    wire: &'a mut Wire,
    fabrics: &'a mut Fabrics,
    poller: &'a Poller,
}

impl Halves<'_> {
    fn routed(&mut self) -> Result<&mut Box<dyn Routed>, String> {
        self.wire
            .routed
            .as_mut()
            .ok_or_else(|| "it is not open".to_owned())
    }
}

impl Fabric for Halves<'_> {
    fn open(&mut self, route: &str) -> Result<Vec<u8>, String> {
        self.abandon();
        let (link, params) = self
            .fabrics
            .open(route, self.wire.addresses().0.ip())
            .map_err(|error| error.to_string())?;
        self.wire
            .attach(link, self.poller)
            .map_err(|error| error.to_string())?;
        Ok(params)
    }

    fn join(&mut self, params: &[u8]) -> Result<(), String> {
        self.routed()?
            .join(params)
            .map_err(|error| error.to_string())?;
        self.wire.is_on_one_host = self.routed()?.is_on_shared_memory();
        Ok(())
    }

    fn is_on_shared_memory(&self) -> bool {
        self.wire.is_on_one_host
    }

    fn send(&mut self, frame: &[u8]) -> Result<(), String> {
        self.routed()?
            .send(frame, None)
            .map(drop)
            .map_err(|error| error.to_string())
    }

    fn abandon(&mut self) {
        self.wire.detach(self.poller);
    }
}

impl Setup {
    /// Moves the handshake on, and returns whether anything happened.
    pub(crate) fn poll(&mut self, fabrics: &mut Fabrics, poller: &Poller) -> bool {
        let Self { handshake, wire } = self;
        let mut halves = Halves {
            wire,
            fabrics,
            poller,
        };
        let now = Instant::now();
        let mut progress = false;

        if !handshake.is_over() {
            let (frames, result) = poll_frames(&mut *halves.wire.dialled);
            frames
                .iter()
                .for_each(|frame| handshake.handle_frame(now, frame, &mut halves));
            progress |= result.unwrap_or_else(|error| {
                match error.kind() {
                    ErrorKind::Disconnected => {
                        handshake.fail(error.context("the handshake was cut short"))
                    }
                    _ => handshake.fail(error),
                }
                true
            });
        }
        if handshake.is_probing()
            && let Ok(link) = halves.routed()
        {
            let (frames, result) = poll_frames(&mut **link);
            progress |= !matches!(result, Ok(false));
            match result {
                Ok(_) => frames
                    .iter()
                    .for_each(|frame| handshake.handle_probe(now, frame, &mut halves)),
                Err(error) => handshake.handle_route_failure(now, error.to_string(), &mut halves),
            }
        }
        if !handshake.is_over() && now >= handshake.poll_timeout() {
            handshake.handle_timeout(now, &mut halves);
            progress = true;
        }
        while let Some(frame) = handshake.poll_transmit() {
            progress = true;
            if let Err(error) = wire.dialled.send(&frame, None) {
                handshake.fail(error);
            }
        }
        progress
    }

    /// The path that was agreed.
    pub(crate) fn path(&self, agreement: &Agreement, fabrics: &mut Fabrics) -> Path {
        if self.wire.is_socket() {
            fabrics.note_fallback(&agreement.skipped);
        }
        let details = self
            .wire
            .routed
            .as_ref()
            .map(|link| link.details())
            .unwrap_or_default();
        let lane = Lane {
            transport: agreement.transport,
            details,
        };
        Path {
            lane,
            skipped: agreement.skipped.clone(),
        }
    }
}
