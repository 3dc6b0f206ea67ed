//! Turning the device's entries into completions, and stopping pairs that have failed.

use std::os::fd::AsFd;

use rdma_mummy_sys::{ibv_wc, ibv_wc_status};
use rustix::event::epoll;

use super::{BATCH, CompletionQueue, Side, WorkId};
use crate::{Completion, Error, Fault, Kind};

impl CompletionQueue {
    /// Takes what the device has.
    #[inline]
    pub(super) fn fetch(&mut self) {
        if self.fetch_batch() > 0 {
            self.has_fired = self.channel.is_armed;
        } else if self.has_fired {
            self.clear_channel();
        }
        if self.has_faults {
            self.stop_faulty();
        }
    }

    #[inline]
    fn fetch_batch(&mut self) -> usize {
        let Some(count) = self.channel.poll(&mut *self.entries) else {
            self.lose_device();
            return 0;
        };
        for index in 0..count {
            let entry = self.entries[index];
            self.report(&entry);
        }
        count
    }

    #[inline]
    fn report(&mut self, entry: &ibv_wc) {
        let id = WorkId::unpack(entry.wr_id);
        let slot = match id.side {
            Side::Shared => self.slots.get(&entry.qp_num).copied(),
            _ => Some(id.owner as usize),
        };
        let Some(pair) = slot.and_then(|slot| self.pairs.get_mut(slot)) else {
            return;
        };
        let mut shared = || {
            self.shared
                .get_mut(id.owner as usize)?
                .receives
                .finish(id.number)
        };
        if entry.status != ibv_wc_status::IBV_WC_SUCCESS {
            std::hint::cold_path();
            let fault = Fault::from_status(entry.status, entry.vendor_err);
            // A flush can be reported before the failure that caused it.
            if fault != Fault::Flushed && pair.fault.is_none_or(|known| known == Fault::Flushed) {
                pair.fault = Some(fault);
                pair.culprit = Some(id);
            }
            pair.fault.get_or_insert(fault);
            self.has_faults = true;
            // The pair's own memory stays until it has been destroyed.
            if id.side == Side::Shared
                && let Some(receive) = shared()
            {
                let completion =
                    Completion::new(pair.id, Kind::Receive, receive.token, receive.buffers);
                self.ready.push_back(Completion {
                    result: Err(fault),
                    ..completion
                });
            }
            return;
        }
        let receive = match id.side {
            Side::Send => {
                let count = pair.sends.place_of(id.number).map_or(0, |place| place + 1);
                return pair.finish_sends(count, Ok(()), &mut self.ready);
            }
            Side::Receive => pair.receives.finish(id.number),
            Side::Shared => shared(),
        };
        if let Some(receive) = receive {
            pair.finish_receive(receive, entry, &mut self.ready);
        }
    }

    /// It ends, since nothing is posted meanwhile.
    fn drain(&mut self) {
        while self.fetch_batch() == BATCH {}
    }

    #[cold]
    pub(super) fn stop(&mut self, slot: usize, fault: Fault) {
        self.drain();
        self.pairs[slot].fault.get_or_insert(fault);
        self.stop_faulty();
    }

    #[cold]
    fn stop_faulty(&mut self) {
        while let Some((slot, _)) = self
            .pairs
            .iter()
            .find(|(_, pair)| pair.fault.is_some() && !pair.is_destroyed())
        {
            self.pairs[slot].halt();
            // Some devices discard a pair's entries as it is destroyed. Others leave them, and they
            // must be gone before its slot is used again.
            self.drain();
            if let Some(connection) = &self.pairs[slot].connection {
                let _ = epoll::delete(&self.epoll, connection.as_fd());
            }
            let grants = self.pairs[slot].destroy();
            self.drain();

            let cause = self.diagnose(slot);
            let pair = &mut self.pairs[slot];
            pair.fault = Some(cause);
            pair.flush(cause, grants, &mut self.ready);
            self.unreserved += pair.reserved();
            self.slots.remove(&pair.number);
        }
        self.has_faults = false;
    }

    /// The device reports only what happened to the work, which may be the effect of something larger.
    fn diagnose(&self, slot: usize) -> Fault {
        let pair = &self.pairs[slot];
        let fault = pair.fault.unwrap_or(Fault::Closed);
        if !matches!(
            fault,
            Fault::Flushed | Fault::RetriesExhausted | Fault::NotPosted(_) | Fault::Other { .. }
        ) {
            return fault;
        }
        let check = || self.domain.device().port(pair.options.port)?.check();
        // While an interface goes down, work fails first. Soft-RoCE's `rxe_query_port` then copies the old
        // state, and waits for the RTNL lock until the change is done. So only a second query sees it.
        match check().and_then(|()| check()) {
            Err(Error::DeviceRemoved(_)) => Fault::DeviceRemoved,
            Err(Error::PortDown { .. }) => Fault::PortDown,
            // Nothing of ours failed, so the device stopped the pair over something that it received.
            _ if fault == Fault::Flushed => Fault::RefusedPeer,
            _ => fault,
        }
    }
}
