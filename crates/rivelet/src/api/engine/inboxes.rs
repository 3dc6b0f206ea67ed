//! Whose turn it is in each inbox.
//!
//! A member's handle takes the lock when it is dropped, so each one that leaves is returned.

use std::collections::{BTreeSet, VecDeque};

use rivelet_core::drive::Signal;
use slab::Slab;

use super::peer::Peer;
use super::{Engine, PeerKey};
use crate::api::connection::Connection;
use crate::api::inbox::Arrival;
use crate::proto::error::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Rota {
    /// Members that may have something to receive, each with the number of its turn. An entry whose
    /// member has left is passed over.
    turns: VecDeque<(PeerKey, u64)>,
    last_turn: u64,
    members: BTreeSet<PeerKey>,
    arrived: Signal,
}

pub(super) struct Member {
    inbox: usize,
    turn: Option<u64>,
    connection: Connection,
}

fn has_turn(peers: &Slab<Box<Peer>>, inbox: usize, key: PeerKey, turn: u64) -> bool {
    let member = peers.get(key).and_then(|peer| peer.member.as_ref());
    member.is_some_and(|member| (member.inbox, member.turn) == (inbox, Some(turn)))
}

impl Engine {
    pub(in crate::api) fn add_inbox(&mut self) -> usize {
        self.inboxes.insert(Rota::default())
    }

    pub(in crate::api) fn remove_inbox(&mut self, inbox: usize) -> Vec<Connection> {
        let keys = self.inboxes.remove(inbox).members.into_iter();
        let members = keys.filter_map(|key| self.peers[key].member.take());
        members.map(|member| member.connection).collect()
    }

    pub(in crate::api) fn join_inbox(
        &mut self,
        inbox: usize,
        connection: &Connection,
    ) -> Result<(), Error> {
        let key = connection.0.key;
        let member @ None = &mut self.peers[key].member else {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the connection is already in an inbox",
            ));
        };
        *member = Some(Member {
            inbox,
            turn: None,
            connection: connection.clone(),
        });
        self.inboxes[inbox].members.insert(key);
        self.give_turn(key);
        Ok(())
    }

    pub(in crate::api) fn leave_inbox(&mut self, inbox: usize, key: PeerKey) -> Option<Connection> {
        let member = self.peers[key]
            .member
            .take_if(|member| member.inbox == inbox)?;
        let rota = &mut self.inboxes[inbox];
        rota.members.remove(&key);
        if rota.turns.len() > 2 * rota.members.len() {
            rota.turns
                .retain(|&(key, turn)| has_turn(&self.peers, inbox, key, turn));
        }
        if rota.members.is_empty() {
            rota.arrived.notify();
        }
        Some(member.connection)
    }

    /// Puts a member at the back of its inbox's queue, unless it is in it.
    #[inline(never)]
    pub(super) fn give_turn(&mut self, key: PeerKey) {
        if let Some(member) = &mut self.peers[key].member
            && member.turn.is_none()
        {
            let rota = &mut self.inboxes[member.inbox];
            rota.last_turn += 1;
            member.turn = Some(rota.last_turn);
            rota.turns.push_back((key, rota.last_turn));
            rota.arrived.notify();
        }
    }

    /// The inner `None` means that the inbox is empty and the endpoint has shut down.
    pub(in crate::api) fn recv_any(&mut self, inbox: usize) -> Option<Option<Arrival>> {
        while let Some((key, turn)) = self.inboxes[inbox].turns.pop_front() {
            if !has_turn(&self.peers, inbox, key, turn) {
                continue;
            }
            let member = self.peers[key].member.as_mut();
            member.expect("only members have turns").turn = None;
            let Some(received) = self.recv(key) else {
                continue;
            };
            let from = if let Ok(Some(_)) = received {
                self.give_turn(key);
                (self.peers[key].member.as_ref()).map(|member| member.connection.clone())
            } else {
                self.leave_inbox(inbox, key)
            };
            return Some(Some((from.expect("it was a member"), received)));
        }
        (self.closing.is_some() && self.inboxes[inbox].members.is_empty()).then_some(None)
    }

    pub(in crate::api) fn inbox_signal(&mut self, inbox: usize) -> &mut Signal {
        &mut self.inboxes[inbox].arrived
    }

    pub(super) fn wake_inboxes(&mut self) {
        for (_, rota) in &mut self.inboxes {
            rota.arrived.notify();
        }
    }
}
