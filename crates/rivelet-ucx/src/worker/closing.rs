//! Closing endpoints, and tearing down a worker.
//!
//! Where UCX emulates remote memory access (RMA) with messages, the target queues its replies, and
//! can crash if it cannot deliver one: when its endpoint is forced closed at either end, or its worker
//! is destroyed. So where RMA is in use, we drain those replies first.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, thread};

use rivelet_core::log;
use ucx1_sys::{ucp_ep_close_flags_t, ucp_op_attr_t, ucp_request_param_t};

use super::buffers::RequestBuffers;
use super::completion::RequestKind;
use super::endpoint::Endpoint;
use super::{EndpointId, ErrorHandling, ListenerId, MatchId, Parked, PostedRequest, Table, Worker};
use crate::sys::{self, Params};
use crate::{Error, Status};

/// How many idle polls in a row end a teardown that has no request left. One is not enough: UCX
/// reports no progress for a poll in which it only schedules work.
const IDLE_POLLS_WHEN_EMPTY: usize = 8;

/// How many end one that is waiting for cancelled requests, some of which never complete.
const IDLE_POLLS_WITH_REQUESTS: usize = 1000;

/// The most polls in a teardown, in case a peer keeps sending. On shared memory each poll copies one
/// piece of one receive, and UCX aborts the process if the worker is destroyed with any left.
const MAX_FINAL_POLLS: usize = 1 << 20;

/// How long a teardown waits for draining closes and RMA replies.
const LINGER: Duration = Duration::from_secs(1);

impl Worker {
    fn may_owe_rma_replies(&self) -> bool {
        self.context.0.has_packed_key.load(Relaxed)
    }

    fn can_force(&self, endpoint: &Endpoint) -> bool {
        let may_lose_rma_replies = self.may_owe_rma_replies() || endpoint.has_unpacked_key;
        // UCX refuses to force an endpoint that has no error handling.
        endpoint.error_handling == ErrorHandling::Peer
            && (endpoint.failure.is_some() || !may_lose_rma_replies)
    }

    /// Takes an endpoint out of the tables, for the caller to close.
    fn remove(&mut self, endpoint: EndpointId) -> Option<Endpoint> {
        let endpoint = self.endpoints.remove(endpoint.0)?;
        self.endpoint_ids.remove(&endpoint.raw);
        self.sink.forget_failures_of(endpoint.raw);
        Some(endpoint)
    }

    /// Closes an endpoint at once. Its unfinished requests fail. Closing it again does nothing.
    pub fn close(&mut self, endpoint: EndpointId) {
        let Some(endpoint) = self.remove(endpoint) else {
            return;
        };
        let Some(_exit_guard) = sys::block_exit() else {
            return;
        };
        let mut params = ucp_request_param_t::empty();
        let is_forced = self.can_force(&endpoint);
        if is_forced {
            params.op_attr_mask = ucp_op_attr_t::UCP_OP_ATTR_FIELD_FLAGS as u32;
            params.flags = ucp_ep_close_flags_t::UCP_EP_CLOSE_FLAG_FORCE.0;
        }
        // SAFETY: the endpoint is live, and has left the table so that it is not used again.
        let closing = unsafe { ucx1_sys::ucp_ep_close_nbx(endpoint.raw, &params) };
        match sys::classify(closing) {
            // SAFETY: the request holds no buffer, so it can finish unobserved.
            Ok(Some(request)) if is_forced => unsafe {
                ucx1_sys::ucp_request_free(request.as_ptr())
            },
            Ok(Some(request)) => self.draining.push(request),
            _ => {}
        }
        self.free_drained();
    }

    /// Frees the draining requests that have finished.
    fn free_drained(&mut self) {
        self.draining.retain(|request| {
            // SAFETY: a request is live for as long as it is in the list.
            let status = unsafe { sys::ucp_request_check_status(request.as_ptr()) };
            if status == Status::IN_PROGRESS {
                return true;
            }
            // SAFETY: the request is complete, and now leaves the list.
            unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
            false
        });
    }

    /// Flushes an endpoint and then closes it. Nothing can turn this into a forced close later.
    pub(crate) fn close_flushed(
        &mut self,
        endpoint: EndpointId,
        token: u64,
    ) -> Result<PostedRequest, Error> {
        let raw = self.live_endpoint(endpoint)?.raw;
        self.remove(endpoint);
        // SAFETY: the endpoint is live, and has left the table so that it is not used again.
        self.requests.post(
            token,
            RequestKind::Close,
            RequestBuffers::Nothing,
            |_, params| unsafe { ucx1_sys::ucp_ep_close_nbx(raw, params) },
        )
    }

    /// Whether no send is pending. On shared memory arming succeeds only then, and on TCP a flush
    /// completes at once only then.
    fn is_flushed(&mut self) -> bool {
        if self.arm() != Ok(true) {
            return false;
        }
        // SAFETY: the worker is live, and a flush holds no buffer, so it can finish unobserved.
        let flush =
            unsafe { ucx1_sys::ucp_worker_flush_nbx(self.raw, &ucp_request_param_t::empty()) };
        if let Ok(Some(request)) = sys::classify(flush) {
            self.draining.push(request);
            return false;
        }
        true
    }

    /// Polls for up to [`LINGER`], until the draining closes have finished and every RMA reply has
    /// left. Returns whether it is safe to destroy the worker.
    fn drain(&mut self) -> bool {
        let deadline = Instant::now() + LINGER;
        let is_safe = loop {
            self.free_drained();
            // Nothing is polled while the process exits, so waiting would only delay the exit.
            let is_late = Instant::now() >= deadline || sys::is_exiting_or_forked();
            if self.draining.is_empty() || is_late {
                let is_safe = !self.may_owe_rma_replies() || self.is_flushed();
                if is_safe || is_late {
                    break is_safe;
                }
            }
            if !self.progress(|_| {}) {
                thread::sleep(Duration::from_micros(100));
            }
        };
        for request in self.draining.drain(..) {
            // SAFETY: the request is live and has left the list. It holds no buffer, so it can finish
            // unobserved.
            unsafe { ucx1_sys::ucp_request_free(request.as_ptr()) };
        }
        is_safe
    }

    /// Polls until the worker has been idle for a while, or [`MAX_FINAL_POLLS`] times.
    fn poll_until_idle(&mut self) {
        let mut idle_polls = 0;
        for _ in 0..MAX_FINAL_POLLS {
            if self.progress(|_| {}) {
                idle_polls = 0;
            } else {
                idle_polls += 1;
            }
            let enough = if self.requests.is_empty() {
                IDLE_POLLS_WHEN_EMPTY
            } else {
                IDLE_POLLS_WITH_REQUESTS
            };
            if idle_polls >= enough {
                return;
            }
        }
    }

    /// Ends the worker as dropping it does, but keeps the buffers of unfinished sends.
    ///
    /// On shared memory nothing can stop a live peer from reading those. Hold the result until the
    /// peer is dead or has destroyed its own worker, and it will read only the original bytes.
    pub fn destroy(mut self) -> Parked {
        self.tear_down()
    }

    pub(super) fn tear_down(&mut self) -> Parked {
        if self.raw.is_null() {
            return Parked::default();
        }
        // An exiting process or a forked child leaks the worker, and with it every buffer.
        let Some(_exit_guard) = sys::block_exit() else {
            return Parked::default();
        };
        self.sink.rejects_offers.set(true);
        for listener in self.listeners.keys() {
            self.stop_listening(ListenerId(listener));
        }
        for message in self.claimed.keys() {
            self.discard(MatchId(message));
        }
        for request in self.requests.ids() {
            self.cancel(request);
        }
        for endpoint in self.endpoints.keys() {
            self.close(EndpointId(endpoint));
        }
        for offer in self.sink.offers() {
            self.decline(offer);
        }
        self.poll_until_idle();
        if !self.drain() {
            if !sys::is_exiting_or_forked() {
                log!(
                    WARN,
                    "leaked a UCX worker that may still owe answers to a peer which has stopped reading"
                );
            }
            // The leaked worker still points to all of these.
            mem::forget((
                self.context.clone(),
                self.sink.clone(),
                mem::take(&mut self.am_handlers),
                mem::take(&mut self.keys),
            ));
            self.raw = null_mut();
            return Parked::default();
        }
        self.requests.abandon();
        self.keys = Table::default();
        let context = self.context.0.raw.lock();
        // SAFETY: the context is locked, and the null below keeps the worker from being used again.
        unsafe { ucx1_sys::ucp_worker_destroy(self.raw) };
        drop(context);
        self.raw = null_mut();
        self.requests.take_parked()
    }
}
