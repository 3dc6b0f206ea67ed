//! What the driver knows of one waiter: its phase, its turn, and the lists that it sleeps on.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

use super::sleepers::{Sleepers, Ticket};
use super::state::{Shared, State};
use super::{Operation, Signal, Source};

#[derive(Clone, Copy, Default)]
pub(super) struct Waiter {
    pub(super) phase: Phase,
    /// Its name as the leader, and its place in the lists of sleepers.
    pub(super) ticket: Ticket,
    /// Whether it fell asleep on the descriptor.
    pub(super) is_on_descriptor: bool,
    /// The list that it fell asleep on.
    pub(super) list: List,
    /// For an operation that takes turns: its place in the queue, from its first failure on.
    pub(super) place: Option<Ticket>,
    /// Whether it was behind another in that queue when it last looked.
    pub(super) is_behind: bool,
    /// Whether its last poll found it hosted and unwoken. One that the runtime cut short found nothing.
    pub(super) is_undisturbed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum List {
    #[default]
    Bystanders,
    Followers,
    Hosted,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    New,
    /// The clock is first read after a fruitless round, which the fastest waits never have.
    Spinning(Option<Instant>),
    Asleep,
    Done,
}

impl Waiter {
    #[inline]
    pub(super) fn is_leader<S>(&self, state: &State<S>) -> bool {
        state.leader == Some(self.ticket)
    }

    #[cold]
    pub(super) fn wake_up<O: Operation>(
        &self,
        shared: &Shared<O::Source>,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
    ) {
        if let Some(signal) = operation.signal(handle, &mut state.source) {
            signal.sleepers.remove(self.ticket);
        }
        self.sleepers(state).remove(self.ticket);
        if self.is_leader(state) {
            shared.is_leader_asleep.store(false, Relaxed);
            state.sweep_next();
        }
    }

    /// Becomes the leader, unless it was already spinning when another did. Returns false for a
    /// follower that was woken although another waiter is driving, and should go back to sleep.
    #[inline]
    pub(super) fn try_to_lead<S>(&mut self, shared: &Shared<S>, state: &mut State<S>) -> bool {
        let has_other_leader = state.leader.is_some() && !self.is_leader(state);
        match self.phase {
            Phase::Spinning(_) if has_other_leader => return true,
            Phase::Spinning(_) => {}
            Phase::Asleep if has_other_leader && !shared.is_leader_asleep.load(Relaxed) => {
                state.is_promotion_futile = true;
                return false;
            }
            _ => {
                *self = Self {
                    phase: Phase::Spinning(None),
                    ticket: state.tickets.advance(),
                    is_on_descriptor: false,
                    ..*self
                }
            }
        }
        state.leader = Some(self.ticket);
        shared.is_leader_asleep.store(false, Relaxed);
        true
    }

    /// The driver's list that it is on while it sleeps.
    pub(super) fn sleepers<'a, S>(&self, state: &'a mut State<S>) -> &'a mut Sleepers {
        match self.list {
            List::Bystanders => &mut state.bystanders,
            List::Followers => &mut state.followers,
            List::Hosted => &mut state.hosting.waiters,
        }
    }

    /// Registers `waker` with the operation's signal. The caller adds it to the driver's list.
    pub(super) fn sleep_on_signal<O: Operation>(
        &mut self,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
        waker: &Waker,
    ) {
        (self.phase, self.ticket) = (Phase::Asleep, state.tickets.advance());
        let Some(signal) = operation.signal(handle, &mut state.source) else {
            return;
        };
        if let Some(place) = self.place_in_tail() {
            signal.queue.sleep(place, waker);
        } else {
            signal.sleepers.add(self.ticket, waker);
            if self.place.is_some() {
                signal.queue.set_head_asleep(true);
            }
        }
    }

    /// Gives a sleeper its latest waker. Returns false if it has been woken.
    pub(super) fn refresh<O: Operation>(
        &self,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
        waker: &Waker,
    ) -> bool {
        let on_signal = |signal: &mut Signal| match self.place_in_tail() {
            Some(place) => signal.queue.refresh(place, waker),
            None => signal.sleepers.refresh(self.ticket, waker),
        };
        (operation.signal(handle, &mut state.source)).is_some_and(on_signal)
            && self.sleepers(state).refresh(self.ticket, waker)
    }

    fn place_in_tail(&self) -> Option<Ticket> {
        self.place.filter(|_| self.is_behind)
    }

    /// Returns whether the operation may be attempted now.
    #[inline(always)]
    pub(super) fn enter_queue<O: Operation>(
        &mut self,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
    ) -> bool {
        self.is_behind = false;
        if operation.takes_turns()
            && let Some(signal) = operation.signal(handle, &mut state.source)
            && !signal.queue.is_empty()
        {
            let place = *self.place.get_or_insert_with(|| state.tickets.advance());
            self.is_behind = !signal.queue.enter(Some(place), &state.turn_timers);
        }
        !self.is_behind
    }

    /// Makes a waiter whose attempt has failed the head of its queue.
    #[inline(always)]
    pub(super) fn hold_turn<O: Operation>(
        &mut self,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
    ) {
        if operation.takes_turns()
            && !self.is_behind
            && let Some(signal) = operation.signal(handle, &mut state.source)
        {
            let place = *self.place.get_or_insert_with(|| state.tickets.advance());
            signal.queue.hold(place);
        }
    }

    #[inline(always)]
    pub(super) fn leave_queue<O: Operation>(
        &mut self,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
    ) {
        if let Some(place) = self.place.take()
            && let Some(signal) = operation.signal(handle, &mut state.source)
        {
            signal.queue.leave(place);
        }
    }

    #[inline(always)]
    pub(super) fn finish<O: Operation>(
        &mut self,
        shared: &Shared<O::Source>,
        state: &mut State<O::Source>,
        operation: &O,
        handle: &O::Handle,
    ) {
        if operation.takes_turns() && !O::KEEPS_TURN {
            self.leave_queue(state, operation, handle);
        }
        self.leave(shared, state);
    }

    /// Ends the wait, and promotes a follower if this waiter was the leader or was itself promoted.
    #[inline(always)]
    pub(super) fn leave<S: Source>(&mut self, shared: &Shared<S>, state: &mut State<S>) {
        let was_promoted = self.phase == Phase::Asleep && state.leader.is_none();
        if self.is_leader(state) || was_promoted {
            state.leader = None;
            if !state.is_promotion_futile {
                state.followers.wake_latest();
            }
            shared.wake_watching_task(state);
        } else {
            shared.wake_sleeping_leader(state);
        }
        self.phase = Phase::Done;
    }
}
