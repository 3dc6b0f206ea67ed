//! Runs a key exchange on a link, with its arithmetic outside the lock.

use rivelet_core::drive::after_unlock;
use rivelet_proto::Error;

use super::OpeningEvent;
use super::handshake::HandshakeId;
use crate::engine::offload::{Completion, Offload, contain};
use crate::link::Role;
use crate::link::set::LinkSet;
use crate::link::tls::{KeyExchange, Peer};

/// The securing of a handshake's carrier: first of its control link, and later perhaps of a fabric.
pub(super) enum Securing {
    /// It awaits the peer's records.
    Listening(Box<KeyExchange>),
    /// It has some to work on, and its link is left unread.
    Due(Box<KeyExchange>, Vec<u8>),
    /// The same, while that work is being done.
    Running,
}

/// The result of that work.
pub(in crate::engine) struct ExchangeOutcome {
    /// Tells it from the results of routes that the handshake has left.
    pub(super) attempt: u32,
    exchange: Box<KeyExchange>,
    result: Result<Option<Peer>, Error>,
}

impl Securing {
    pub(super) fn new(role: Role, exchange: KeyExchange) -> Self {
        match role {
            Role::Dialler => Self::Due(exchange.into(), Vec::new()),
            Role::Listener => Self::Listening(exchange.into()),
        }
    }

    pub(super) fn is_listening(&self) -> bool {
        matches!(self, Self::Listening(_))
    }

    pub(super) fn is_due(&self) -> bool {
        matches!(self, Self::Due(..))
    }

    /// Puts another exchange in place of one that has not begun.
    pub(super) fn replace(&mut self, other: KeyExchange) {
        match self {
            Self::Listening(exchange) | Self::Due(exchange, _) => **exchange = other,
            Self::Running => unreachable!("a listener's exchange begins only with a permit"),
        }
    }

    pub(super) fn handle_records(&mut self, records: Vec<u8>) {
        *self = match std::mem::replace(self, Self::Running) {
            Self::Listening(exchange) => Self::Due(exchange, records),
            other => other,
        };
    }

    /// Starts the work that is due, which ends in [`OpeningEvent::Exchange`].
    pub(super) fn start(&mut self, handshake: HandshakeId, attempt: u32, offload: &Offload) {
        let (mut exchange, records) = match std::mem::replace(self, Self::Running) {
            Self::Due(exchange, records) => (exchange, records),
            other => return *self = other,
        };
        let reporter = offload.reporter();
        after_unlock(move || {
            let result = contain(|| exchange.advance(&records));
            let outcome = Box::new(ExchangeOutcome {
                attempt,
                exchange,
                result,
            });
            reporter.report(Completion::Opening(OpeningEvent::Exchange {
                handshake,
                outcome,
            }));
        });
    }

    /// Sends what the work has made. Once that gives the peer, the carrier is encrypted.
    pub(super) fn handle_outcome(
        &mut self,
        ExchangeOutcome {
            mut exchange,
            result,
            ..
        }: ExchangeOutcome,
        links: &mut LinkSet,
    ) -> Result<Option<Peer>, Error> {
        let peer = result?;
        if let Some(tls) = exchange.tls() {
            links.carrier_channel().send_records_of(tls)?;
        }
        match peer {
            Some(_) => links.set_carrier_tls(exchange.into_tls()),
            None => *self = Self::Listening(exchange),
        }
        Ok(peer)
    }
}
