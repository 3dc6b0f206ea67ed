//! One side of a connection: messages whose number, size and every byte the other side checks.

use std::sync::Mutex;
use std::thread::{self, Scope};
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};
use fastrand::Rng;
use rivelet::{Connection, ErrorKind, Message, Reason, Transport};
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};

use crate::event::{Call, End, Event, Process, Time, now};
use crate::loans::{self, Loans, Offer};
use crate::node::{Node, report};

/// What a message's header says, after its number.
#[derive(Serialize, Deserialize)]
enum Note {
    Nothing,
    Mark,
    Offer(Offer),
    Returned { seed: u64, written: bool },
}

/// What a sender is told between messages.
enum Chore {
    Send(Note),
    TakeBack { seed: u64, written: bool },
    TransferFailed { since: Time, error: String },
    Wake,
    HangUp,
}

static SENDERS: Mutex<Vec<Sender<Chore>>> = Mutex::new(Vec::new());

pub(crate) fn rouse_senders() {
    tell_senders(|| Chore::Wake);
}

pub(crate) fn send_marks() {
    tell_senders(|| Chore::Send(Note::Mark));
}

pub(crate) fn hang_up_all() {
    tell_senders(|| Chore::HangUp);
}

fn tell_senders(chore: fn() -> Chore) {
    let mut senders = SENDERS.lock().expect("a panic aborts");
    senders.retain(|sender| sender.send(chore()).is_ok());
}

struct Side<'a> {
    node: &'a Node,
    call: Call,
    connection: &'a Connection,
}

/// Talks until the connection ends, and returns whether it ended well.
pub(crate) fn converse<'scope>(
    node: &'scope Node,
    call: Call,
    connection: &Connection,
    scope: &'scope Scope<'scope, '_>,
) -> bool {
    let link = connection.path().transport();
    let side = Side {
        node,
        call,
        connection,
    };
    let (chores, to_do) = crossbeam_channel::unbounded();
    SENDERS.lock().expect("a panic aborts").push(chores.clone());
    // The supervisor may answer this with an order, which must find the sender's queue.
    report(Event::Opened {
        call,
        link: link.to_string(),
    });
    let mut loans = Loans::new(node, link == Transport::Verbs);
    let (mut sent, mut received) = (End::default(), End::default());
    thread::scope(|scope| {
        let named = || thread::Builder::new().name(format!("{call} over {link}"));
        (named().spawn_scoped(scope, || side.send_all(&to_do, &mut loans, &mut sent)))
            .and_then(|_| named().spawn_scoped(scope, || side.receive_all(&chores, &mut received)))
            .expect("threads can be started");
    });
    let error = (node.patiently("closed", |limit| connection.closed().wait_timeout(limit))).err();

    let left = connection.take_undelivered();
    let unsent = left.unsent.len() as u64;
    for (number, message) in (sent.accepted - unsent..).zip(left.unsent) {
        if message.id() != number {
            side.wrong(format!("{} was given back as {number}", message.id()));
        }
        side.check(node.process, number, message);
    }
    let end = End {
        error: error.as_ref().map(|error| format!("{error:?}")),
        timed_out: (error.as_ref()).is_some_and(|error| error.kind() == ErrorKind::TimedOut),
        closed_at: sent.closed_at,
        aborted: sent.aborted,
        accepted: sent.accepted,
        unconfirmed: left.unconfirmed,
        unsent,
        ..received
    };
    report(Event::Ended { call, end });
    // Memory that a silent peer could still touch comes back only once that peer has gone.
    let named = thread::Builder::new().name(format!("{call} over {link}"));
    (named.spawn_scoped(scope, move || loans.take_all_back())).expect("threads can be started");
    error.is_none()
}

impl Side<'_> {
    fn wrong(&self, text: String) {
        report(Event::Wrong(format!("on {}, {text}", self.call)));
    }

    /// Sizes on both sides of each point at which a message travels differently.
    fn payload(&self, sender: Process, number: u64) -> &'static [u8] {
        let mut random = Rng::with_seed(self.node.seed_for((self.call, sender, number)));
        let len = match random.u8(..100) {
            0..50 => random.usize(..64),
            50..75 => random.usize(..8000),
            75..85 => random.usize(8000..8300),
            85..98 => random.usize(..100_000),
            _ => random.usize(..1_500_000),
        };
        noise::bytes(random.u64(..), len)
    }

    fn check(&self, sender: Process, number: u64, message: Message) -> Note {
        let (tag, header) = (message.tag(), serde_json::from_slice(message.header()));
        match header {
            Ok::<(u64, Note), _>((found, _)) if found != number => {
                self.wrong(format!("message {found} came in place of {number}"))
            }
            Ok((_, note))
                if tag == number as u16
                    && *message.into_payload() == *self.payload(sender, number) =>
            {
                return note;
            }
            _ => self.wrong(format!("message {number} was changed")),
        }
        Note::Nothing
    }

    /// Returns whether the connection took the message.
    fn send(&self, note: Note, random: &mut Rng, end: &mut End) -> bool {
        let number = end.accepted;
        let header = serde_json::to_vec(&(number, note)).expect("a note is plain data");
        let payload = self.payload(self.node.process, number);
        let (first, second) = payload.split_at(random.usize(..=payload.len()));
        let message = match random.u8(..4) {
            0 => Message::new(header, first.to_vec()).with_part(second.to_vec()),
            _ => Message::new(header, payload.to_vec()),
        };
        let message = message.with_tag(number as u16).with_id(number);
        let mut sending = match random.bool() {
            true => self.connection.send(message),
            false => self.connection.feed(message),
        };
        match (self.node).patiently("send", |limit| sending.wait_timeout(limit)) {
            Ok(()) => end.accepted += 1,
            Err(failure) => match failure.into_inner() {
                Some(message) => _ = self.check(self.node.process, number, message),
                None => self.wrong(format!("message {number} was refused and kept")),
            },
        }
        end.accepted > number
    }

    fn send_all(&self, to_do: &Receiver<Chore>, loans: &mut Loans<'_>, end: &mut End) {
        let (node, connection) = (self.node, self.connection);
        let mut random = Rng::with_seed(node.seed_for((self.call, node.process)));
        let lifetime = node.args.liveness.mul_f64(10.0 * random.f64());
        let (start, is_dialler) = (Instant::now(), self.call.dialler == node.process);
        // An emulated device could not keep up with more.
        let pause = node.args.pace / 2;
        loop {
            let is_talking = end.accepted > 3 && connection.stats().traffic.messages_received > 3;
            // Among rails the supervisor says when, since a dial needs the one rail that it names.
            let is_old = !node.args.rails && start.elapsed() > lifetime;
            if is_dialler && (is_old || (is_talking && node.is_draining())) {
                return self.hang_up(random.u8(..4) == 0 && !node.is_draining(), end);
            }
            let chore = match node.is_surging() {
                true => to_do.try_recv().ok(),
                false => to_do.recv_timeout(pause.mul_f64(random.f64())).ok(),
            };
            let mut doubt = None;
            let note = match chore {
                Some(Chore::Send(note)) => note,
                Some(Chore::HangUp) => return self.hang_up(false, end),
                Some(Chore::TakeBack { seed, written }) => {
                    loans.take_back(seed, written);
                    Note::Nothing
                }
                Some(Chore::TransferFailed { since, error }) => {
                    let pong =
                        node.patiently("ping", |limit| connection.ping().wait_timeout(limit));
                    let call = self.call;
                    doubt = pong.ok().map(|_| Event::Mishap { call, since, error });
                    Note::Nothing
                }
                None if random.u8(..6) > 0 => Note::Nothing,
                None | Some(Chore::Wake) => {
                    (loans.lend(connection, &mut random)).map_or(Note::Nothing, Note::Offer)
                }
            };
            if !self.send(note, &mut random, end) {
                return;
            }
            // The connection is sound and not closing, so the transfer should have worked.
            doubt.into_iter().for_each(report);
            loans.end_one_early();
            if !node.is_surging()
                && (node.patiently("flush", |limit| connection.flush().wait_timeout(limit)))
                    .is_err()
            {
                return;
            }
        }
    }

    fn hang_up(&self, abort: bool, end: &mut End) {
        (end.closed_at, end.aborted) = (Some(now()), abort);
        if abort {
            return self.connection.abort(Reason::new(1, "chaos"));
        }
        let mut close = self.connection.close();
        // How it went is what `closed` tells.
        let _ = (self.node).patiently("close", |limit| close.wait_timeout(limit));
    }

    fn receive_all(&self, chores: &Sender<Chore>, end: &mut End) {
        let (node, peer) = (self.node, self.call.other_than(self.node.process));
        let tell = |chore| chores.send(chore).expect("the queue outlives both threads");
        loop {
            let message =
                match node.patiently("recv", |limit| self.connection.recv().wait_timeout(limit)) {
                    Ok(Some(message)) => message,
                    last => {
                        end.received_all = last.is_ok();
                        return tell(Chore::Send(Note::Nothing));
                    }
                };
            end.bytes += message.size() as u64;
            let note = self.check(peer, end.received, message);
            end.received += 1;
            match note {
                Note::Nothing => {}
                Note::Mark => report(Event::Marked),
                Note::Returned { seed, written } => tell(Chore::TakeBack { seed, written }),
                Note::Offer(offer) => {
                    let (since, seed) = (now(), offer.seed);
                    let moved = loans::borrow(node, &offer);
                    let written = offer.writable && matches!(moved, Ok(Some(_)));
                    match moved {
                        Ok(moved) => {
                            end.transfers += u64::from(moved.is_some());
                            end.bytes += moved.unwrap_or(0);
                        }
                        Err(error) => {
                            let error = format!("a transfer: {error:?}");
                            tell(Chore::TransferFailed { since, error })
                        }
                    }
                    tell(Chore::Send(Note::Returned { seed, written }));
                }
            }
        }
    }
}
