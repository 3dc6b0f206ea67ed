//! What is left of a connection until the peer has ended its side too.

use super::poller::{Poller, Token};
use super::rudp::RudpLink;
use super::{Armed, Dialled, Parked, poll_frames};

pub(crate) struct Remains {
    dialled: Box<dyn Dialled>,
    parked: Option<Parked>,
}

impl Remains {
    pub(super) fn new(dialled: Box<dyn Dialled>, parked: Option<Parked>) -> Self {
        Self { dialled, parked }
    }

    /// How many bytes the peer could still touch. While there are any, only its end may free them.
    pub(crate) fn parked(&self) -> usize {
        self.parked.as_ref().map_or(0, |parked| parked.size)
    }

    pub(crate) fn rudp(&mut self) -> Option<&mut RudpLink> {
        self.dialled.as_rudp()
    }

    /// Sends what is unsent and discards what arrives. Returns whether the peer's side is still open.
    pub(crate) fn poll(&mut self, key: usize, poller: &Poller) -> bool {
        for _ in 0..4 {
            if poll_frames(&mut *self.dialled).1.is_err() {
                return false;
            }
        }
        let writable = self
            .dialled
            .arm()
            .is_ok_and(|armed| armed != Armed::Readable);
        // Changing an entry that exists does not fail.
        let _ = self
            .dialled
            .fd()
            .map(|fd| poller.change(fd, Token::Remains(key), writable));
        true
    }

    pub(crate) fn dispose(self, poller: &Poller) {
        self.dialled
            .fd()
            .into_iter()
            .for_each(|fd| poller.remove(fd));
    }
}
