//! A session on rails, whose peer lies, repeats itself and sends its frames in any order.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use rivelet_proto::bond::{Bond, Dispatch, HoldingSpace, MAX_SLOTS, RailId, RailSpec, Slot, Tier};
use rivelet_proto::link_io::{BodyId, Inbound, MAX_BODY, OfferedBody, replace_with_copy};
use rivelet_proto::{Error, ErrorKind};

use crate::lies;
use crate::memory::Meter;
use crate::session::Pending;
use crate::victim::{LIVENESS, Victim, check_outgoing, dirty_pool};

/// What `docs/limits.md` allows for frames that wait for an earlier one, and room for the session.
const MAX_HELD: usize = 52 << 20;
/// The kind of each signal in `docs/protocol.md`, and the widths of its fields.
const SIGNALS: [(u8, &[usize]); 3] = [(2, &[8, 4]), (3, &[4]), (4, &[4, 4, 2])];

struct Rails {
    bond: Bond,
    /// By slot. A lost link keeps its views of memory until it is fenced.
    pending: [Vec<Pending>; MAX_SLOTS],
    lost: Vec<Slot>,
    /// The frames that the peer has made, to send now, later or again.
    frames: Vec<(Vec<u8>, Option<usize>)>,
}

fn forge_signal(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let &(kind, widths) = input.choose(&SIGNALS)?;
    let mut frame = vec![kind];
    for &width in widths {
        frame.extend(&lies::number(input)?.to_le_bytes()[..width]);
    }
    // A reason's text follows its length.
    if let (4, &[.., len, 0]) = (kind, &frame[..]) {
        frame.resize(frame.len() + usize::from(len), b'x');
    }
    Ok(frame)
}

fn let_go(pending: &mut [Pending], name: BodyId) -> bool {
    pending.iter_mut().any(|it| match it {
        Pending::Sent(body) => body.id == name && replace_with_copy(&mut body.bytes),
        Pending::Placed(id, targets) if *id == name => {
            targets.clear();
            true
        }
        Pending::Placed(..) => false,
    })
}

impl Rails {
    fn add(&mut self, victim: &mut Victim, id: u32, tier: Tier, is_socket: bool) {
        let spec = RailSpec {
            id: RailId(id),
            name: String::new(),
            tier,
            is_socket,
            setup_time: Duration::ZERO,
            profile: victim.profile,
        };
        self.bond.add(spec, &mut victim.session);
    }

    fn transmit(&mut self, victim: &mut Victim, full: u8) {
        let (mut frame, has_room) = (Vec::new(), |slot| full >> (slot % 8) & 1 == 0);
        for count in 0.. {
            assert!(count < 100_000, "it never stops sending");
            let next = (self.bond).poll_transmit(&mut victim.session, &mut frame, true, has_room);
            let Some(Dispatch { slot, body }) = next else {
                break;
            };
            assert!(self.bond.live().contains(slot) && has_room(slot));
            check_outgoing(&frame, body.as_ref());
            self.pending[slot].extend(body.map(Pending::Sent));
        }
    }

    /// Something happens on a rail that lives.
    fn step_on(
        &mut self,
        slot: Slot,
        victim: &mut Victim,
        input: &mut Unstructured<'_>,
    ) -> Result<()> {
        let (choice, any) = (input.int_in_range(0..=15)?, lies::number(input)? as usize);
        if choice < 6 {
            self.frames.push(victim.forge_frame(any as u8, input)?);
        }
        let (inbound, pending) = (
            &mut self.bond.inbound(slot, &mut victim.session),
            &mut self.pending[slot],
        );
        match choice {
            // At 0 and 1 the frame is only made, so later ones overtake it.
            2..9 => {
                let age = if choice < 6 { 0 } else { any };
                if let Some((frame, body)) = self.frames.iter().rev().nth(age) {
                    // Every link refuses other lengths.
                    let len = body.filter(|len| (1..=MAX_BODY).contains(len));
                    inbound.frame(frame, len.map(|len| OfferedBody { id: len, len }));
                    if choice % 2 == 0 {
                        inbound.place_now();
                    }
                }
            }
            9 | 10 => _ = inbound.frame(&forge_signal(input)?, None),
            11 | 12 => Pending::fetch(inbound, pending),
            13 | 14 if any < pending.len() => pending.remove(any).complete(inbound),
            15 => {
                let cause = Error::new(ErrorKind::Disconnected, "cut");
                self.bond.lose(slot, cause, &mut victim.session);
            }
            _ => {}
        }
        Ok(())
    }

    fn step(&mut self, victim: &mut Victim, input: &mut Unstructured<'_>) -> Result<()> {
        self.bond.set_clock(|| victim.now);
        match input.int_in_range(0..=31)? {
            choice @ 0..18 => {
                let live = Vec::from_iter(self.bond.live());
                if !live.is_empty() {
                    self.step_on(live[choice % live.len()], victim, input)?;
                }
            }
            18..24 => victim.act(input)?,
            24 | 25 => self.transmit(victim, 0),
            26 => self.transmit(victim, input.arbitrary()?),
            27 => {
                let tier = *input.choose(&[Tier::Best, Tier::Fallback, Tier::Signalling])?;
                self.add(
                    victim,
                    input.int_in_range(0..=31)?,
                    tier,
                    input.arbitrary()?,
                );
            }
            28 => {
                victim.now += Duration::from_millis(input.int_in_range(0..=100)?);
                self.bond.handle_timeout(victim.now, &mut victim.session);
                self.bond.poll_timeout(victim.now);
            }
            29 => self.bond.handle_heartbeat(&mut victim.session),
            _ => {
                if let Some(slot) = self.lost.pop() {
                    self.pending[slot].clear();
                    self.bond.handle_fenced(slot, &mut victim.session);
                }
            }
        }
        self.settle(victim);
        Ok(())
    }

    fn settle(&mut self, victim: &mut Victim) {
        while let Some(loss) = self.bond.poll_loss(victim.now) {
            self.lost.push(loss.slot);
        }
        while self.bond.poll_failover().is_some() {}
        if let Some(notice) = self.bond.take_notice() {
            victim.session.frame(&notice, None);
        }
        let mut ask_link = |slot: Slot, name| let_go(&mut self.pending[slot], name);
        (victim.session).take_back_bodies(|id| self.bond.let_go(id, &mut ask_link));
        victim.serve_budget();
    }
}

pub fn run(input: &[u8]) -> Result<()> {
    let (input, meter) = (&mut Unstructured::new(input), Meter::start());
    let mut victim = Victim::new(true, input)?;
    let space = HoldingSpace::default();
    let mut rails = Rails {
        bond: Bond::new(input.arbitrary()?, LIVENESS, space, dirty_pool()),
        pending: Default::default(),
        lost: Vec::new(),
        frames: Vec::new(),
    };
    for id in 0..input.int_in_range(1..=3)? {
        rails.add(&mut victim, id, Tier::Best, id != 2);
    }
    while !input.is_empty() && victim.session.end().is_none() {
        rails.step(&mut victim, input)?;
        meter.assert_holds_at_most(MAX_HELD);
    }
    victim.teardown(rails);
    Ok(())
}
