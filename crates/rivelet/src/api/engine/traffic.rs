//! What handles do to a connection that has opened.

use rivelet_blob::Incarnation;
use rivelet_core::drive::Signal;

use super::peer::Open;
use super::{Engine, PeerKey};
use crate::proto::error::{Error, ErrorKind};
use crate::proto::message::Message;
use crate::proto::run::Held;
use crate::proto::session::{Accepted, Order, Session, Stage, TransferId};

/// A sender whose link has no room polls it after this many messages.
const BACKLOG_POLL: u32 = 64;

impl Engine {
    /// Changes a session, sends what that makes ready and tells waiters.
    #[inline]
    pub(in crate::api) fn with_session<T>(
        &mut self,
        key: PeerKey,
        change: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let session = &mut self.touch(key).open().session;
        let result = change(session);
        if session.may_transmit() || session.has_changes() {
            self.transmit(key, |_| true);
        }
        result
    }

    /// Sends the messages that were left waiting for others to share their frame.
    #[inline]
    pub(in crate::api) fn send_fed(&mut self, key: PeerKey) {
        self.with_session(key, |_| ());
    }

    pub(in crate::api) fn session(&mut self, key: PeerKey) -> &mut Session {
        &mut self.peers[key].open().session
    }

    #[inline(never)]
    fn transmit(&mut self, key: PeerKey, wanted: impl Fn(&Session) -> bool) {
        if let Open {
            session,
            wire: Some(wire),
            ..
        } = self.peers[key].open()
        {
            wire.transmit(session, &mut self.leases, &mut self.frame, wanted);
        }
        self.settle(key);
    }

    /// Returns whether the message was accepted. Unless `flush`, it may wait for a frame to fill.
    #[inline]
    pub(in crate::api) fn send(
        &mut self,
        key: PeerKey,
        message: &mut Message,
        flush: bool,
    ) -> Result<bool, Error> {
        let Open {
            session,
            wire,
            backlog,
            ..
        } = self.peers[key].open();
        let link = wire.as_mut().filter(|wire| wire.has_room());
        match (
            session.send(
                message,
                (flush && link.is_some()).then_some(&mut self.frame),
            )?,
            link,
        ) {
            (None, _) => {
                self.touch(key).open().begin_stall();
                return Ok(false);
            }
            (Some(Accepted::Framed), Some(wire)) => {
                wire.send(session, &self.frame, None);
                if session.has_changes() {
                    self.settle(key);
                }
            }
            (_, Some(_)) if flush => self.transmit(key, |_| true),
            (_, Some(_)) if session.fills_a_frame() => self.transmit(key, Session::fills_a_frame),
            (_, Some(_)) => {}
            (_, None) => {
                *backlog = backlog.wrapping_add(1);
                if *backlog % BACKLOG_POLL == 0 {
                    self.peers[key]
                        .udp
                        .into_iter()
                        .for_each(|socket| self.read_datagrams(socket));
                    self.drive_once(key);
                }
            }
        }
        // Last, so that it delays no message.
        self.touch(key);
        Ok(true)
    }

    /// Returns how many were accepted. Only the first one's refusal is an error.
    pub(in crate::api) fn feed_many(
        &mut self,
        key: PeerKey,
        messages: &[Message],
    ) -> Result<usize, Error> {
        let mut count = 0;
        while count < messages.len() {
            // The last goes the ordinary way, which sends the frames that are full.
            count += self
                .session(key)
                .send_small(&messages[count..messages.len() - 1]);
            match self.send(key, &mut messages[count].clone(), false) {
                Ok(true) => count += 1,
                Err(error) if count == 0 => return Err(error),
                Ok(false) | Err(_) => {
                    self.send_fed(key);
                    break;
                }
            }
        }
        Ok(count)
    }

    /// Whether a message would be accepted now, or never will be. `None` while there is no credit.
    #[inline]
    pub(in crate::api) fn credit(&mut self, key: PeerKey) -> Option<Result<(), Error>> {
        match self.session(key).can_send() {
            Ok(false) => {
                self.touch(key).open().begin_stall();
                None
            }
            credit => Some(credit.map(drop)),
        }
    }

    /// The next message, a clean end or the failure. Credit goes out first, so that the message is moved only once.
    #[inline(always)]
    pub(in crate::api) fn recv(&mut self, key: PeerKey) -> Option<Result<Option<Message>, Error>> {
        self.touch(key);
        self.recv_again(key)
    }

    /// Like [`Self::recv`], and leaves a cold peer cold. A waiter is often woken only to drive for others.
    #[inline(always)]
    pub(in crate::api) fn recv_again(
        &mut self,
        key: PeerKey,
    ) -> Option<Result<Option<Message>, Error>> {
        let mut session = self.session(key);
        let claimed = session.claim();
        if session.may_transmit() {
            self.touch(key);
            self.transmit(key, |_| true);
            session = self.session(key);
        }
        session.take_claimed(claimed)
    }

    /// A `recv` has been dropped. Any other that waits says so again.
    pub(in crate::api) fn cancel_recv(&mut self, key: PeerKey) {
        if self.session(key).is_starved() {
            self.with_session(key, |session| session.set_awaited(false));
            self.peers[key].readable.notify();
            self.give_turn(key);
        }
    }

    /// Whether an exit would lose none of the first `count` messages. Where the link cannot tell,
    /// the peer is asked to confirm them.
    pub(in crate::api) fn flush(&mut self, key: PeerKey, count: u64) -> Option<Result<(), Error>> {
        self.send_fed(key);
        let Open { session, wire, .. } = self.peers[key].open();
        let Some(wire) = wire else {
            return session.end().cloned();
        };
        if session.is_confirmed(count) || (session.is_flushed() && wire.is_flushed()) {
            return Some(Ok(()));
        }
        self.with_session(key, |session| session.ask_for_confirmation(count));
        self.session(key).end().cloned()
    }

    pub(in crate::api) fn readable(&mut self, key: PeerKey) -> &mut Signal {
        &mut self.peers[key].readable
    }

    pub(in crate::api) fn writable(&mut self, key: PeerKey) -> &mut Signal {
        &mut self.peers[key].writable
    }

    /// Notified on a pong, a confirmation and the end.
    pub(in crate::api) fn progressed(&mut self, key: PeerKey) -> Option<&mut Signal> {
        self.peers.get_mut(key).map(|peer| &mut peer.other)
    }

    /// The last handle of a connection has gone.
    pub(in crate::api) fn release(&mut self, key: PeerKey) {
        self.with_session(key, |session| {
            session.begin_closing(Stage::Closed, Default::default());
            session.discard_messages();
        });
        self.peers[key].held = false;
        self.remove_if_unused(key);
    }

    /// The newest connection to `owner` that can start a transfer.
    pub(in crate::api) fn connection_to(&mut self, owner: Incarnation) -> Result<PeerKey, Error> {
        let usable = loop {
            let Some((&name, &key)) = self
                .by_peer
                .range((owner, 0)..=(owner, u64::MAX))
                .next_back()
            else {
                break None;
            };
            if self.session(key).check_before(Stage::Closed).is_ok() {
                break Some(key);
            }
            // One that is closing will never be usable again.
            self.by_peer.remove(&name);
        };
        usable.ok_or_else(|| {
            let text = format!("there is no live connection to the token's owner, {owner}: connect to it first, or it has restarted");
            Error::new(ErrorKind::NotConnected, text)
        })
    }

    /// `key` must come from [`Self::connection_to`] under the same lock.
    pub(in crate::api) fn start_transfer(&mut self, key: PeerKey, order: Order) -> TransferId {
        let open = self.touch(key).open();
        let id = open.session.start_transfer(order);
        if open.transfers.len() <= id.0 {
            open.transfers.resize_with(id.0 + 1, Signal::default);
        }
        self.transmit(key, |_| true);
        id
    }

    pub(in crate::api) fn take_transfer(
        &mut self,
        key: PeerKey,
        id: TransferId,
    ) -> Option<(Result<(), Error>, Option<Held>)> {
        let finished = self.touch(key).open().session.take_transfer(id)?;
        self.remove_if_unused(key);
        Some(finished)
    }

    pub(in crate::api) fn cancel_transfer(&mut self, key: PeerKey, id: TransferId) {
        self.touch(key).open().session.cancel_transfer(id);
        self.remove_if_unused(key);
    }

    pub(in crate::api) fn transfer_finished(
        &mut self,
        key: PeerKey,
        id: TransferId,
    ) -> &mut Signal {
        &mut self.peers[key].open().transfers[id.0]
    }
}
