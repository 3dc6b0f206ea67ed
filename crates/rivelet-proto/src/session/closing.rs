//! Finishing and closing. Each side announces a stage after its last message, and the other
//! acknowledges it once every message before it is whole.

use super::packer::Packer;
use crate::error::{Error, Reason};
use crate::frame::{RECORD_HEAD, Record, Stage};

#[derive(Default)]
pub(super) struct Closing {
    /// What this side has decided, announced and had acknowledged.
    pub(super) wanted: Stage,
    announced: Stage,
    pub(super) confirmed: Stage,
    reason: Reason,
    /// What the peer has announced, and what of that we have acknowledged.
    pub(super) peer: Stage,
    acknowledged: Stage,
    pub(super) peer_reason: Reason,
    /// Whether the peer asked to close before this side did.
    pub(super) by_peer: bool,
}

impl Closing {
    pub(super) fn begin(&mut self, stage: Stage, reason: Reason) {
        if stage > self.wanted {
            (self.wanted, self.reason) = (stage, reason);
        }
    }

    pub(super) fn handle_end(&mut self, stage: Stage, reason: Reason) -> Result<(), Error> {
        if stage <= self.peer {
            return Err(Error::violation("it ended its messages twice"));
        }
        (self.peer, self.peer_reason) = (stage, reason);
        if stage == Stage::Closed && self.wanted < stage {
            (self.wanted, self.by_peer) = (stage, true);
        }
        Ok(())
    }

    pub(super) fn handle_ack(&mut self, stage: Stage) -> Result<(), Error> {
        if stage > self.announced {
            return Err(Error::violation(
                "it confirmed an end that was never announced",
            ));
        }
        self.confirmed = self.confirmed.max(stage);
        Ok(())
    }

    /// `reached` is the furthest stage that what is still queued lets this side announce.
    pub(super) fn pack(
        &mut self,
        packer: &mut Packer<'_>,
        reached: Stage,
        has_whole_messages: bool,
    ) {
        if self.acknowledged < self.peer && has_whole_messages && packer.fits_record() {
            self.acknowledged = self.peer;
            packer.put(Record::EndAck(self.peer));
        }
        if self.announced < self.wanted
            && self.wanted <= reached
            && packer.room() >= RECORD_HEAD + Reason::MAX_TEXT
        {
            self.announced = self.wanted;
            packer.put(Record::End {
                stage: self.wanted,
                reason: self.reason.clone(),
            });
        }
    }

    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.wanted > Stage::Open || self.peer > Stage::Open
    }

    /// Whether each side has announced its close, and the peer has acknowledged ours.
    pub(super) fn is_agreed(&self) -> bool {
        self.confirmed == Stage::Closed && self.peer == Stage::Closed
    }
}
