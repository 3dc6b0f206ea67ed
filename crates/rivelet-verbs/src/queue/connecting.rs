//! Taking a queue pair through its states, by exchanged addresses or with the connection manager.

use std::time::Duration;

use rdma_mummy_sys::{
    ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_state as state, rdma_conn_param,
};

use super::QueuePair;
use crate::manager::{Dialled, Id};
use crate::sys::{Deadline, zeroed};
use crate::{Access, Error, PairAddress, Path, Port, Request, Route, partition};

/// The code for 10.24 ms, which is how long a peer waits to retry when no receive is posted.
const NOT_READY_DELAY: u8 = 20;
/// More reads at once than this gain nothing.
const MOST_READS: u32 = 16;

impl QueuePair<'_> {
    fn modify(&mut self, mut attributes: ibv_qp_attr, mask: i32) -> Result<(), Error> {
        let code = self.queue.pairs[self.slot].modify(&mut attributes, mask);
        self.queue
            .domain
            .device()
            .check("set up a queue pair", code)
    }

    fn enter(
        &mut self,
        qp_state: u32,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), Error> {
        let mut attributes = ibv_qp_attr {
            qp_state,
            ..zeroed()
        };
        set(&mut attributes);
        self.modify(attributes, (mask | Mask::IBV_QP_STATE).0 as i32)
    }

    /// Lets it take receives, and lets a datagram pair send.
    pub(super) fn initialise(&mut self) -> Result<(), Error> {
        let (options, first_packet) = (self.state().options, self.state().first_packet);
        let port = self.port()?;
        port.check()?;
        let table = self.queue.domain.device().partition_keys(&port);
        let partition = match (
            partition::choose(table, options.partition_key)?,
            options.partition_key,
        ) {
            (None, Some(key)) => {
                return Err(Error::UnknownPartition {
                    port: port.name(),
                    key,
                });
            }
            // iWARP has no table.
            (found, _) => found.unwrap_or(0),
        };
        let mut access = Access::READ | Access::WRITE;
        if self.queue.domain.limits().has_atomics {
            access = access | Access::ATOMIC;
        }
        let own = options
            .queue_key
            .map_or(Mask::IBV_QP_ACCESS_FLAGS, |_| Mask::IBV_QP_QKEY);
        self.enter(
            state::IBV_QPS_INIT,
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | own,
            |to| {
                (to.port_num, to.qp_access_flags) = (options.port, access.0);
                to.pkey_index = partition;
                to.qkey = options.queue_key.unwrap_or_default();
            },
        )?;
        if options.queue_key.is_some() {
            self.enter(state::IBV_QPS_RTR, Mask(0), |_| ())?;
            self.enter(state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |to| {
                to.sq_psn = first_packet
            })?;
            self.queue.pairs[self.slot].is_ready = true;
        }
        Ok(())
    }

    fn port(&self) -> Result<Port, Error> {
        self.queue.domain.device().port(self.state().options.port)
    }

    /// How many reads it can have under way, and how many it can serve.
    fn reads(&self) -> (u8, u8) {
        let limits = self.queue.domain.limits();
        (
            limits.max_reads.min(MOST_READS) as u8,
            limits.max_served_reads.min(MOST_READS) as u8,
        )
    }

    fn check_unconnected(&self) -> Result<(), Error> {
        match self.fault() {
            Some(fault) => Err(fault.into()),
            None if self.state().is_ready => Err(Error::Invalid(
                "the queue pair is connected already, or is for datagrams",
            )),
            None => Ok(()),
        }
    }

    /// What to send the peer, by any means, for it to [connect](Self::connect).
    ///
    /// # Errors
    ///
    /// [`Error::UnknownGid`] if its options name a GID that the port lacks, or the port cannot be
    /// read.
    pub fn address(&self) -> Result<PairAddress, Error> {
        let (pair, port) = (self.state(), self.port()?);
        let mut summary = port.summary();
        if let Some(index) = pair.options.gid_index {
            let entry = port.gids().iter().find(|entry| entry.index() == index);
            summary = summary.with_only(entry.ok_or_else(|| Error::UnknownGid {
                port: port.name(),
                index,
            })?);
        }
        if let Some(mtu) = pair.options.max_mtu {
            summary = summary.with_mtu_at_most(mtu);
        }
        Ok(PairAddress {
            port: summary,
            number: pair.number,
            first_packet: pair.first_packet,
            served_reads: self.reads().1,
        })
    }

    /// Connects to a peer that does the same with this pair's [address](Self::address), and
    /// returns the path that was chosen. It does not wait. iWARP needs [`Self::dial`].
    ///
    /// # Errors
    ///
    /// It is connected already, there is [no path](crate::Port::path_to), or the device refuses.
    pub fn connect(&mut self, peer: &PairAddress) -> Result<Path, Error> {
        self.check_unconnected()?;
        self.queue.domain.device().check_connectable()?;
        let (options, first_packet, (reads, served_reads)) = (
            self.state().options,
            self.state().first_packet,
            self.reads(),
        );
        let port = options
            .max_mtu
            .into_iter()
            .fold(peer.port.clone(), crate::PortSummary::with_mtu_at_most);
        let path = self.port()?.path_to(&port, options.gid_index)?;
        let mut attributes = path
            .attributes()
            .with_service_level(options.service_level)?;
        if let Some(route) = attributes.global_route() {
            attributes =
                attributes.with_global_route(route.with_traffic_class(options.traffic_class));
        }

        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(state::IBV_QPS_RTR, receiving, |to| {
            (to.ah_attr, to.path_mtu) = (attributes.as_raw(), path.mtu().0.into());
            (to.dest_qp_num, to.rq_psn) = (peer.number, peer.first_packet);
            (to.max_dest_rd_atomic, to.min_rnr_timer) = (served_reads, NOT_READY_DELAY);
        })?;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(state::IBV_QPS_RTS, sending, |to| {
            (to.sq_psn, to.timeout) = (first_packet, options.ack_timeout_code());
            (to.retry_cnt, to.rnr_retry) = (options.retries, options.not_ready_retries);
            to.max_rd_atomic = reads.min(peer.served_reads);
        })?;
        self.queue.pairs[self.slot].is_ready = true;
        Ok(path)
    }

    /// Takes a state as the connection manager has worked it out.
    fn follow(&mut self, id: &Id, qp_state: u32, offer: &rdma_conn_param) -> Result<(), Error> {
        let (mut attributes, mask) = id.attributes(qp_state)?;
        attributes.max_rd_atomic = attributes.max_rd_atomic.min(offer.initiator_depth);
        attributes.max_dest_rd_atomic =
            attributes.max_dest_rd_atomic.min(offer.responder_resources);
        (attributes.min_rnr_timer, attributes.timeout) =
            (NOT_READY_DELAY, self.state().options.ack_timeout_code());
        self.modify(attributes, mask)
    }

    fn offer(&self, id: &Id, private_data: &[u8], most: u32) -> Result<rdma_conn_param, Error> {
        self.check_unconnected()?;
        let options = self.state().options;
        if (id.device_name().as_str(), id.port())
            != (self.queue.domain.device().name(), options.port)
        {
            return Err(Error::Invalid(
                "the queue pair is not on the connection's device and port",
            ));
        }
        let (initiator_depth, responder_resources) = self.reads();
        Ok(rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: crate::manager::private_len(private_data, most)?,
            responder_resources,
            initiator_depth,
            flow_control: 1,
            retry_count: options.retries,
            rnr_retry_count: options.not_ready_retries,
            srq: options.shared_queue.is_some().into(),
            qp_num: self.number(),
        })
    }

    /// Connects to a [`Listener`](crate::Listener), waiting for at most `timeout`. It sends up to
    /// 56 bytes of `private_data`, and returns the listener's, padded with zeros.
    ///
    /// The pair must be on the route's device and port. The connection manager chooses the GID,
    /// the MTU, the service level and the traffic class.
    ///
    /// # Errors
    ///
    /// [`Error::Rejected`] or [`Error::Unreachable`]; or it is connected already or on another
    /// port, or `private_data` is too long.
    pub fn dial(
        &mut self,
        route: Route,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, Error> {
        let id = route.0;
        let offer = self.offer(&id, private_data, 56)?;
        self.submit();
        // SAFETY: `offer` points at `private_data`.
        let Dialled {
            answer,
            needs_states,
        } = unsafe { id.dial(offer, Deadline::after(timeout)) }?;
        if needs_states {
            for qp_state in [state::IBV_QPS_INIT, state::IBV_QPS_RTR, state::IBV_QPS_RTS] {
                self.follow(&id, qp_state, &offer)?;
            }
            id.establish()?;
        }
        self.queue.watch(self.slot, id).map(|()| answer)
    }

    /// Accepts a request with up to 196 bytes of `private_data`. It does not wait. The pair must be
    /// on the request's device and port.
    ///
    /// # Errors
    ///
    /// It is connected already or on another port, `private_data` is too long, or the dialler has
    /// gone.
    pub fn accept(&mut self, request: Request, private_data: &[u8]) -> Result<(), Error> {
        let mut offer = self.offer(&request.id, private_data, 196)?;
        offer.initiator_depth = offer.initiator_depth.min(request.reads);
        offer.responder_resources = offer.responder_resources.min(request.served_reads);
        self.submit();
        for qp_state in [state::IBV_QPS_INIT, state::IBV_QPS_RTR, state::IBV_QPS_RTS] {
            self.follow(&request.id, qp_state, &offer)?;
        }
        // SAFETY: `offer` points at `private_data`.
        unsafe { request.id.accept(offer) }?;
        self.queue.watch(self.slot, request.id)
    }
}
