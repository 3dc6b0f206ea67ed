//! The keys that a peer has been given, and their end.

use std::collections::VecDeque;

use rivelet_proto::Error;
use rivelet_verbs::{OpenRegion, RemoteKey};

use super::link_error;
use super::rings::Rings;
use super::unlocked::Unlocked;

/// What lets the peer reach some of a body's memory.
pub(super) enum Key {
    Window(RemoteKey),
    Region(OpenRegion),
}

/// Keys that are to end. A window's end is a completion, with the token that it was granted with.
#[derive(Default)]
pub(super) struct Revoker {
    windows: VecDeque<RemoteKey>,
    /// With the body of each.
    regions: VecDeque<(usize, Unlocked<()>)>,
}

impl Revoker {
    pub(super) fn end(&mut self, key: Key, body: usize) {
        match key {
            Key::Window(key) => self.windows.push_back(key),
            Key::Region(region) => {
                (self.regions).push_back((body, Unlocked::start(move || drop(region))));
            }
        }
    }

    pub(super) fn stage(&mut self, rings: &mut Rings) -> Result<(), Error> {
        while rings.requests() > 0
            && let Some(key) = self.windows.pop_front()
        {
            rings.pair().revoke(key).map_err(link_error)?;
        }
        Ok(())
    }

    /// The body of a region that has been closed.
    pub(super) fn next_closed(&mut self) -> Option<usize> {
        let (body, _) = self.regions.pop_front_if(|(_, job)| job.is_done())?;
        Some(body)
    }

    /// While a region is being closed: whether that has finished.
    #[inline]
    pub(super) fn job(&self) -> Option<bool> {
        self.regions.front().map(|(_, job)| job.is_done())
    }

    pub(super) fn finish_jobs(self) {
        self.regions.into_iter().for_each(|(_, job)| job.wait());
    }
}
