//! Closing endpoints and ending a worker.
//!
//! Where UCX emulates remote memory with messages, the target queues its answers, and can crash if
//! it cannot deliver one: when its endpoint is forced closed at either end, or its worker is
//! destroyed. So there we let them drain first.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ucx1_sys::{ucp_ep_close_flags_t, ucp_op_attr_t, ucp_request_param_t};

use super::completion::Verb;
use super::endpoint::Endpoint;
use super::held::Held;
use super::ports::Pinned;
use super::{EndpointId, ErrorHandling, ListenerId, MatchId, Parked, Started, Table, Worker};
use crate::sys::{self, Params};
use crate::{Error, Status};

/// How many times an ending worker polls in vain for its cancelled requests. Some never complete.
const IDLE_POLLS: usize = 1000;

/// How many times it polls in all, in case a peer keeps sending. On shared memory each poll copies one
/// piece of one receive, and UCX aborts the process if the worker is destroyed with any left.
const FINAL_POLLS: usize = 1 << 20;

/// How long an ending worker waits for what could not be forced.
const LINGER: Duration = Duration::from_secs(1);

impl Worker {
    fn may_owe_answers(&self) -> bool {
        self.context.0.has_packed_key.load(Relaxed)
    }

    fn can_force(&self, endpoint: &Endpoint) -> bool {
        let may_strand_answers = self.may_owe_answers() || endpoint.reaches_memory;
        // UCX refuses to force an endpoint that has no error handling.
        endpoint.error_handling == ErrorHandling::Peer
            && (endpoint.failure.is_some() || !may_strand_answers)
    }

    /// Takes an endpoint out of the tables, for the caller to close.
    fn remove(&mut self, endpoint: EndpointId) -> Option<Endpoint> {
        let endpoint = self.endpoints.remove(endpoint.0)?;
        self.endpoint_ids.remove(&endpoint.raw);
        self.inbox.forget_failures_of(endpoint.raw);
        Some(endpoint)
    }

    /// Closes an endpoint at once. Its unfinished requests fail. Closing it again does nothing.
    pub fn close(&mut self, endpoint: EndpointId) {
        let (Some(endpoint), Some(_running)) = (self.remove(endpoint), sys::hold_exit()) else {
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
        self.free_drained(false);
    }

    /// Frees the requests of closes that have finished, or if `all` is set, of every one.
    fn free_drained(&mut self, all: bool) {
        // SAFETY: each request is live until it is freed, and holds no buffer.
        self.draining.retain(|request| unsafe {
            let keep =
                !all && sys::ucp_request_check_status(request.as_ptr()) == Status::IN_PROGRESS;
            if !keep {
                ucx1_sys::ucp_request_free(request.as_ptr());
            }
            keep
        });
    }

    /// Flushes an endpoint and then closes it. Nothing can turn this into a forced close later.
    pub(crate) fn close_flushed(
        &mut self,
        endpoint: EndpointId,
        token: u64,
    ) -> Result<Started, Error> {
        let raw = self.live(endpoint)?.raw;
        self.remove(endpoint);
        // SAFETY: the endpoint is live, and has left the table so that it is not used again.
        self.requests
            .post(token, Verb::Close, Held::Nothing, |_, params| unsafe {
                ucx1_sys::ucp_ep_close_nbx(raw, params)
            })
    }

    /// Whether nothing waits to be sent. Shared memory shows that by arming, and TCP by a flush.
    fn is_quiet(&mut self) -> bool {
        matches!(self.arm(), Ok(true)) && {
            // SAFETY: the worker is live, and a flush holds no buffer, so it can finish unobserved.
            let flush =
                unsafe { ucx1_sys::ucp_worker_flush_nbx(self.raw, &ucp_request_param_t::empty()) };
            let pending = sys::classify(flush).ok().flatten();
            self.draining.extend(pending);
            pending.is_none()
        }
    }

    /// Gives what could not be forced some time to finish. Returns whether it is safe to destroy
    /// the worker.
    fn wind_down(&mut self) -> bool {
        let deadline = Instant::now() + LINGER;
        let is_safe = loop {
            self.free_drained(false);
            // Nothing is polled during the exit, so waiting would only hold that up.
            let is_late = Instant::now() >= deadline || sys::is_off_limits();
            if self.draining.is_empty() || is_late {
                let is_safe = !self.may_owe_answers() || self.is_quiet();
                if is_safe || is_late {
                    break is_safe;
                }
            }
            if !self.progress(|_| {}) {
                thread::sleep(Duration::from_micros(100));
            }
        };
        self.free_drained(true);
        is_safe
    }

    /// Ends the worker as dropping it does, but keeps the buffers of unfinished sends.
    ///
    /// On shared memory nothing can stop a live peer from reading those. Hold the result until the
    /// peer is dead or has destroyed its own worker, and it will read only the original bytes.
    pub fn destroy(mut self) -> Parked {
        self.tear_down()
    }

    pub(super) fn tear_down(&mut self) -> Parked {
        // An exiting process keeps its worker, and with it every buffer.
        let Some(_running) = sys::hold_exit().filter(|_| !self.raw.is_null()) else {
            return Parked::default();
        };
        self.inbox.refusing.set(true);
        for listener in self.listeners.keys() {
            self.stop_listening(ListenerId(listener));
        }
        for message in self.matches.keys() {
            self.discard(MatchId(message));
        }
        for request in self.requests.ids() {
            self.cancel(request);
        }
        for endpoint in self.endpoints.keys() {
            self.close(EndpointId(endpoint));
        }
        for offer in self.inbox.offers() {
            self.decline(offer);
        }
        let mut idle = 0;
        for _ in 0..FINAL_POLLS {
            idle = if self.progress(|_| {}) { 0 } else { idle + 1 };
            // One quiet poll is not enough: UCX reports none in which it only schedules work.
            let enough = match self.requests.is_empty() {
                true => 8,
                false => IDLE_POLLS,
            };
            if idle >= enough {
                break;
            }
        }
        if !self.wind_down() {
            if !sys::is_off_limits() {
                tracing::warn!(
                    "leaked a UCX worker that may still owe answers to a peer which has stopped reading"
                );
            }
            mem::forget((
                self.context.clone(),
                mem::replace(&mut self.inbox, Pinned::new(0..=0)),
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
