//! The frames that have left the session, kept until the peer has them whole.

use std::collections::VecDeque;

use rivelet_core::Frozen;
use slab::Slab;

use super::slots::{Slot, Slots};
use super::space::{Reservation, Share};
use super::{FRAME_OVERHEAD, MAX_COPIED, MAX_KEPT};
use crate::link_io::{BodyId, Inbound, OutgoingBody, replace_with_copy};
use crate::session::Session;

/// Copies of so many bytes need no reservation, and more need one for each step.
const FREE: usize = 64 << 10;
const STEP: usize = 256 << 10;

struct KeptFrame {
    /// Where it begins, among the bytes of all frames ever.
    start: u64,
    body_len: u32,
    /// Its body's key, which means nothing once it is acknowledged.
    body: u32,
    len: u16,
    is_acknowledged: bool,
}

impl KeptFrame {
    fn size(&self) -> usize {
        usize::from(self.len) + self.body_len as usize + FRAME_OVERHEAD
    }

    /// A long body is never copied, so it takes no memory beyond its owner's.
    fn copied_size(&self) -> usize {
        match self.body_len as usize {
            len @ MAX_COPIED.. => self.size() - len,
            _ => self.size(),
        }
    }
}

struct KeptBody {
    /// The session's name for it, until that has its memory back.
    id: Option<BodyId>,
    /// Nothing, once it is acknowledged.
    bytes: Option<Frozen>,
    is_copy: bool,
    is_push: bool,
    /// The links that have views of it.
    holders: Slots,
}

impl KeptBody {
    /// Returns whether it has none of the session's memory now.
    fn copy(&mut self) -> bool {
        self.is_copy = self.is_copy || self.bytes.as_mut().is_none_or(replace_with_copy);
        self.is_copy
    }
}

/// What a link calls a body that it sends. Those that it receives have odd names.
pub(super) fn link_name(key: usize) -> BodyId {
    BodyId(key << 1)
}

pub(super) struct Replay {
    /// From the oldest that is not acknowledged, whose number is `first`.
    frames: VecDeque<KeptFrame>,
    first: u64,
    bytes: VecDeque<u8>,
    bytes_start: u64,
    bodies: Slab<KeptBody>,
    size: usize,
    copied_size: usize,
    space: Share,
    reservations: Vec<Reservation>,
    /// Those that no live rail has been given, oldest first.
    pub(super) unsent: VecDeque<u64>,
}

impl Replay {
    pub(super) fn new(space: Share) -> Self {
        Self {
            frames: VecDeque::new(),
            first: 0,
            bytes: VecDeque::new(),
            bytes_start: 0,
            bodies: Slab::new(),
            size: 0,
            copied_size: 0,
            space,
            reservations: Vec::new(),
            unsent: VecDeque::new(),
        }
    }

    /// Whether the endpoint has had no room for its copies, so that only an acknowledgement lets more go.
    #[inline]
    pub(super) fn is_short_of_space(&self) -> bool {
        self.copied_size > FREE + self.reservations.len() * STEP
    }

    /// Frames behind one that is lost count even if they are acknowledged, since the peer has to hold them.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.unsent.is_empty() && self.size < MAX_KEPT && !self.is_short_of_space()
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        self.frames
            .back()
            .into_iter()
            .for_each(rivelet_core::prefetch);
        self.bytes
            .back()
            .into_iter()
            .for_each(rivelet_core::prefetch);
    }

    /// Returns the frame's number.
    #[inline]
    pub(super) fn keep(&mut self, frame: &[u8], body: Option<OutgoingBody>) -> u64 {
        let mut kept = KeptFrame {
            start: self.bytes_start + self.bytes.len() as u64,
            len: frame.len() as u16,
            body_len: 0,
            body: 0,
            is_acknowledged: false,
        };
        if let Some(body) = body {
            kept.body_len = body.bytes.len() as u32;
            kept.body = self.bodies.insert(KeptBody {
                id: Some(body.id),
                bytes: Some(body.bytes),
                is_copy: false,
                is_push: body.is_push,
                holders: Slots::default(),
            }) as u32;
        }
        self.size += kept.size();
        self.copied_size += kept.copied_size();
        if self.is_short_of_space() {
            self.reservations.extend(self.space.reserve(STEP));
        }
        self.bytes.extend(frame);
        self.frames.push_back(kept);
        self.first + self.frames.len() as u64 - 1
    }

    #[inline]
    fn frame(&self, number: u64) -> &KeptFrame {
        &self.frames[(number - self.first) as usize]
    }

    #[inline]
    pub(super) fn body_len(&self, number: u64) -> usize {
        self.frame(number).body_len as usize
    }

    /// Replaces the contents of `out`.
    pub(super) fn read(&self, number: u64, out: &mut Vec<u8>) {
        let kept = self.frame(number);
        let start = (kept.start - self.bytes_start) as usize;
        out.clear();
        out.extend(self.bytes.range(start..start + usize::from(kept.len)));
    }

    /// The frame's body, for the link in `slot`.
    #[inline]
    pub(super) fn lend(&mut self, number: u64, slot: Slot) -> Option<OutgoingBody> {
        let kept = self.frame(number);
        let key = (kept.body_len > 0).then_some(kept.body as usize)?;
        let body = &mut self.bodies[key];
        body.holders.insert(slot);
        Some(OutgoingBody {
            id: link_name(key),
            bytes: body.bytes.clone()?,
            is_push: body.is_push,
        })
    }

    /// Returns the length of its body.
    #[inline]
    pub(super) fn acknowledge(&mut self, number: u64, session: &mut Session) -> usize {
        let kept = &mut self.frames[(number - self.first) as usize];
        kept.is_acknowledged = true;
        let (key, len) = (kept.body as usize, kept.body_len as usize);
        if len > 0 {
            self.bodies[key].bytes = None;
            self.settle(key, session);
        }
        len
    }

    /// Forgets the oldest frames, as far as they are acknowledged.
    pub(super) fn trim(&mut self) {
        let mut len = 0;
        while let Some(kept) = self.frames.pop_front_if(|it| it.is_acknowledged) {
            self.first += 1;
            self.size -= kept.size();
            self.copied_size -= kept.copied_size();
            len += usize::from(kept.len);
        }
        (self.reservations).truncate(self.copied_size.saturating_sub(FREE).div_ceil(STEP));
        self.bytes.drain(..len);
        self.bytes_start += len as u64;
    }

    pub(super) fn requeue(&mut self, numbers: impl Iterator<Item = u64>) -> u64 {
        let mut bytes = 0;
        for number in numbers {
            bytes += (self.frame(number).size() - FRAME_OVERHEAD) as u64;
            self.unsent.push_back(number);
        }
        self.unsent.make_contiguous().sort_unstable();
        bytes
    }

    /// Gives the session its memory back without waiting for the peer.
    pub(super) fn copy_body(&mut self, number: u64, session: &mut Session) -> bool {
        let kept = self.frame(number);
        let (key, has_body) = (kept.body as usize, kept.body_len > 0);
        let is_copied = !has_body || self.bodies[key].copy();
        if has_body {
            self.settle(key, session);
        }
        is_copied
    }

    /// The link in `slot` has dropped its views of a body.
    #[inline]
    pub(super) fn handle_released(&mut self, name: BodyId, slot: Slot, session: &mut Session) {
        let key = name.0 >> 1;
        if (self.bodies.get_mut(key)).is_some_and(|body| body.holders.remove(slot)) {
            self.settle(key, session);
        }
    }

    pub(super) fn handle_fenced(&mut self, slot: Slot, session: &mut Session) {
        for key in Vec::from_iter(self.bodies.iter().map(|(key, _)| key)) {
            self.handle_released(link_name(key), slot, session);
        }
    }

    fn settle(&mut self, key: usize, session: &mut Session) {
        let body = &mut self.bodies[key];
        if !body.holders.is_empty() {
            return;
        }
        let is_acknowledged = body.bytes.is_none();
        let id = body.id.take_if(|_| is_acknowledged || body.is_copy);
        if is_acknowledged {
            self.bodies.remove(key);
        }
        if let Some(id) = id {
            session.completed(id);
        }
    }

    /// Whether the memory of the session's body is free now, or nothing if it is not among these.
    pub(super) fn let_go(
        &mut self,
        id: BodyId,
        mut ask_link: impl FnMut(Slot, BodyId) -> bool,
    ) -> Option<bool> {
        let (key, body) = self.bodies.iter_mut().find(|it| it.1.id == Some(id))?;
        let mut holders = body.holders;
        Some(body.copy() && holders.all(|slot| ask_link(slot, link_name(key))))
    }

    pub(super) fn shrink(&mut self) {
        self.frames.shrink_to(4);
        self.bytes.shrink_to(128);
        self.bodies.shrink_to_fit();
        self.reservations.shrink_to_fit();
        self.unsent.shrink_to_fit();
    }
}
