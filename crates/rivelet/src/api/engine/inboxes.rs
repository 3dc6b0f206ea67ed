//! Whose turn it is in each inbox.
//!
//! A member's handle takes the lock when it is dropped, so each one that leaves is returned.

use std::collections::VecDeque;

use rivelet_core::drive::Signal;

use super::{Engine, PeerKey};
use crate::api::connection::Connection;
use crate::api::inbox::Arrival;
use crate::proto::error::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Rota {
    /// Members that may have something to receive, each at most once.
    turns: VecDeque<PeerKey>,
    members: usize,
    arrived: Signal,
}

pub(super) struct Member {
    inbox: usize,
    has_turn: bool,
    connection: Connection,
}

impl Engine {
    pub(in crate::api) fn add_inbox(&mut self) -> usize {
        self.inboxes.insert(Rota::default())
    }

    pub(in crate::api) fn remove_inbox(&mut self, inbox: usize) -> Vec<Connection> {
        self.inboxes.remove(inbox);
        let members = self
            .peers
            .iter_mut()
            .filter_map(|(_, peer)| peer.member.take_if(|member| member.inbox == inbox));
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
            has_turn: false,
            connection: connection.clone(),
        });
        self.inboxes[inbox].members += 1;
        self.give_turn(key);
        Ok(())
    }

    pub(in crate::api) fn leave_inbox(&mut self, inbox: usize, key: PeerKey) -> Option<Connection> {
        let member = self.peers[key]
            .member
            .take_if(|member| member.inbox == inbox)?;
        let rota = &mut self.inboxes[inbox];
        if member.has_turn {
            rota.turns.retain(|&other| other != key);
        }
        rota.members -= 1;
        if rota.members == 0 {
            rota.arrived.notify();
        }
        Some(member.connection)
    }

    /// Puts a member at the back of its inbox's queue, unless it is in it.
    #[inline(never)]
    pub(super) fn give_turn(&mut self, key: PeerKey) {
        if let Some(member) = &mut self.peers[key].member
            && !std::mem::replace(&mut member.has_turn, true)
        {
            let rota = &mut self.inboxes[member.inbox];
            rota.turns.push_back(key);
            rota.arrived.notify();
        }
    }

    /// The inner `None` means that the inbox is empty and the endpoint has shut down.
    pub(in crate::api) fn recv_any(&mut self, inbox: usize) -> Option<Option<Arrival>> {
        while let Some(key) = self.inboxes[inbox].turns.pop_front() {
            let member = self.peers[key].member.as_mut();
            member.expect("only members have turns").has_turn = false;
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
        (self.closing.is_some() && self.inboxes[inbox].members == 0).then_some(None)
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
