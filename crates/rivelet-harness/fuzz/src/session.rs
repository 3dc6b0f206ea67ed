//! A session on one link, whose peer lies.

use arbitrary::{Result, Unstructured};
use rivelet_core::Exposed;
use rivelet_proto::link_io::{BodyId, Inbound, OfferedBody, OutgoingBody};
use rivelet_proto::session::{Session, Transmit};

use crate::lies;
use crate::memory::Meter;
use crate::victim::{Victim, check_outgoing, fill};

/// Far above the windows here and as many early frames as an input can make.
const MAX_HELD: usize = 4 << 20;

/// What a link would report later.
pub(crate) enum Pending {
    Sent(OutgoingBody),
    Placed(BodyId, Vec<Exposed>),
}

impl Pending {
    pub(crate) fn complete(self, inbound: &mut impl Inbound) {
        let id = match self {
            Self::Sent(body) => {
                check_outgoing(&[], Some(&body));
                let id = body.id;
                drop(body);
                id
            }
            Self::Placed(id, targets) => {
                fill(targets);
                id
            }
        };
        inbound.completed(id);
    }

    /// Begins to fetch each body that has a place. A body's name is its length.
    pub(crate) fn fetch(inbound: &mut impl Inbound, pending: &mut Vec<Self>) {
        while let Some(placement) = inbound.next_placement() {
            if let Some((id, targets)) = placement.target {
                let len: usize = targets.iter().map(Exposed::len).sum();
                assert_eq!(len, placement.body);
                pending.push(Self::Placed(id, targets));
            }
        }
    }
}

fn transmit(session: &mut Session, pending: &mut Vec<Pending>) {
    let mut frame = Vec::new();
    for count in 0.. {
        assert!(count < 100_000, "it never stops sending");
        let Some(Transmit { body }) = session.poll_transmit(&mut frame) else {
            break;
        };
        check_outgoing(&frame, body.as_ref());
        pending.extend(body.map(Pending::Sent));
    }
}

pub fn run(input: &[u8]) -> Result<()> {
    let (input, meter) = (&mut Unstructured::new(input), Meter::start());
    let (mut victim, mut pending) = (Victim::new(false, input)?, Vec::new());
    while !input.is_empty() && victim.session.end().is_none() {
        match input.int_in_range(0..=31)? {
            choice @ 0..16 => {
                let (frame, body) = victim.forge_frame(choice, input)?;
                let body = body.map(|len| OfferedBody { id: len, len });
                victim.session.frame(&frame, body);
                Pending::fetch(&mut victim.session, &mut pending);
            }
            16..28 => victim.act(input)?,
            28 | 29 => {
                let index = lies::number(input)? as usize;
                if index < pending.len() {
                    pending.remove(index).complete(&mut victim.session);
                }
            }
            _ => transmit(&mut victim.session, &mut pending),
        }
        victim.serve_budget();
        meter.assert_holds_at_most(MAX_HELD);
    }
    victim.teardown(pending);
    Ok(())
}
