//! Making and describing endpoints.

use std::mem;
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::rc::Rc;

use socket2::SockAddr;
use ucx1_sys::{
    ucp_ep_h, ucp_ep_params_field, ucp_ep_params_flags_field, ucp_ep_params_t,
    ucp_err_handler_cb_t, ucp_err_handling_mode_t,
};

use super::event_sink::EventSink;
use super::events::{EndpointFailure, WorkerEvent};
use super::socket::borrow_socket;
use super::stream::StreamReceiver;
use super::table::Key;
use super::{ConnRequest, Worker};
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Lane, Status, Version, WorkerAddress};

/// A worker's connection to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub(super) Key);

pub(super) struct Endpoint {
    pub(super) raw: ucp_ep_h,
    /// The message ids that the peer takes. UCX 1.12 reads out of bounds on receiving another.
    pub(super) ids: RangeInclusive<u16>,
    pub(super) error_handling: ErrorHandling,
    pub(super) failure: Option<Status>,
    /// Missing if the context has no streams, and once a graceful close has begun.
    pub(super) stream: Option<Rc<StreamReceiver>>,
    /// Whether a remote key has been unpacked on it, so that it may have remote-memory operations.
    pub(super) has_unpacked_key: bool,
    /// Whether each operation needs a newly unpacked key. The lanes of an endpoint that was made by
    /// socket change while it connects, and UCX 1.22 crashes on a key from before the change.
    pub(super) needs_fresh_keys: bool,
}

/// What UCX promises when a peer fails.
///
/// Both ends of a connection must choose the same. Accepting a caller that chose otherwise is an
/// error, and when two workers connect to each other with different choices, UCX aborts the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorHandling {
    /// The endpoint's operations fail.
    #[default]
    Peer,
    /// Nothing: operations may hang, and UCX may abort the process. In return it can use more
    /// transports. UCX cannot close such an endpoint by force, so its sends may still arrive.
    None,
}

/// What an endpoint is made from: a worker address, a socket address or a connection request.
#[derive(Clone, Copy)]
pub(crate) enum Destination<'a> {
    Worker(&'a WorkerAddress),
    Listener(&'a SockAddr),
    ConnRequest(&'a ConnRequest),
}

/// The settings that go into `ucp_ep_params_t`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EndpointParams {
    pub(crate) error_handling: ErrorHandling,
    pub(crate) no_loopback: bool,
    pub(crate) sends_client_id: bool,
}

impl Worker {
    /// Connects to another worker. The peer's failure is reported as [`Event::Failed`](crate::Event::Failed),
    /// though on shared memory only after many seconds.
    ///
    /// # Errors
    ///
    /// [`Error::Version`] if the peer runs another release of UCX, or UCX's own, as when no
    /// transport reaches it.
    pub fn connect(&mut self, address: &WorkerAddress) -> Result<EndpointId, Error> {
        self.open(Destination::Worker(address), EndpointParams::default())
    }

    pub(crate) fn open(
        &mut self,
        destination: Destination<'_>,
        endpoint_params: EndpointParams,
    ) -> Result<EndpointId, Error> {
        use ucp_ep_params_field as Field;
        use ucp_ep_params_flags_field as Flag;

        type Callback = unsafe extern "C" fn(*const EventSink, ucp_ep_h, Status);
        let mut params = ucp_ep_params_t::empty();
        let mut fields = Field::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | Field::UCP_EP_PARAM_FIELD_ERR_HANDLER
            | Field::UCP_EP_PARAM_FIELD_FLAGS;
        params.err_mode = match endpoint_params.error_handling {
            ErrorHandling::Peer => ucp_err_handling_mode_t::UCP_ERR_HANDLING_MODE_PEER,
            ErrorHandling::None => ucp_err_handling_mode_t::UCP_ERR_HANDLING_MODE_NONE,
        };
        // SAFETY: the two signatures differ only in a pointer type and in how a status is spelt.
        params.err_handler.cb =
            unsafe { mem::transmute::<Callback, ucp_err_handler_cb_t>(on_failure) };
        params.err_handler.arg = Rc::as_ptr(&self.sink).cast_mut().cast();
        if endpoint_params.no_loopback {
            params.flags |= Flag::UCP_EP_PARAMS_FLAGS_NO_LOOPBACK.0;
        }

        let mut ids = 0..=u16::MAX;
        match destination {
            Destination::Worker(address) => {
                address.version.check_peer()?;
                fields |= Field::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
                params.address = address.packed.as_ptr().cast();
                ids = address.ids.clone();
            }
            Destination::Listener(socket) => {
                self.drop_unknown_message_ids()?;
                fields |= Field::UCP_EP_PARAM_FIELD_SOCK_ADDR;
                params.sockaddr = borrow_socket(socket);
                params.flags |= Flag::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER.0;
                if endpoint_params.sends_client_id {
                    params.flags |= Flag::UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID.0;
                }
            }
            Destination::ConnRequest(conn_request) => {
                fields |= Field::UCP_EP_PARAM_FIELD_CONN_REQUEST;
                params.conn_request = self.take_conn_request(conn_request)?.request;
            }
        }
        params.field_mask = fields.0.into();
        let mut raw = null_mut();
        // SAFETY: a worker address has passed its checksum and version check, a connection request
        // is used once, and the sink outlives the worker.
        let mut create = || unsafe { sys::ucp_ep_create(self.raw, &params, &mut raw) };
        let opens_sockets =
            self.context.0.has_network || !matches!(destination, Destination::Worker(_));
        set_up("connect", || {
            if opens_sockets {
                return sys::closing_on_exec(create);
            }
            let status = create();
            // UCX 1.22 adds a keepalive timer to the worker's set.
            sys::close_members_on_exec(self.fd);
            status
        })
        .map_err(crate::resources::explain)?;
        let id = EndpointId(self.endpoints.insert(Endpoint {
            raw,
            ids,
            error_handling: endpoint_params.error_handling,
            failure: None,
            stream: None,
            has_unpacked_key: false,
            needs_fresh_keys: !matches!(destination, Destination::Worker(_))
                && Version::current().has_new_protocols(),
        }));
        self.endpoint_ids.insert(raw, id);
        Ok(id)
    }

    /// The lanes that UCX really chose for an endpoint.
    ///
    /// # Errors
    ///
    /// The endpoint is closed or has failed.
    pub fn lanes(&self, endpoint: EndpointId) -> Result<Vec<Lane>, Error> {
        let raw = self.live_endpoint(endpoint)?.raw;
        // SAFETY: the endpoint is live, and the stream is open.
        Ok(Lane::from_report("lane[", |stream| unsafe {
            ucx1_sys::ucp_ep_print_info(raw, stream)
        }))
    }

    /// Fails if the endpoint is closed or has failed, or if this is a forked child.
    #[inline]
    pub(super) fn live_endpoint(&self, endpoint: EndpointId) -> Result<&Endpoint, Error> {
        sys::check_process()?;
        let endpoint = self
            .endpoints
            .get(endpoint.0)
            .ok_or(Error::Stale("endpoint"))?;
        match endpoint.failure {
            Some(status) => Err(status.into_error("reach the peer")),
            None => Ok(endpoint),
        }
    }
}

unsafe extern "C" fn on_failure(sink: *const EventSink, raw: ucp_ep_h, status: Status) {
    // SAFETY: the sink outlives the worker that makes this call.
    unsafe { &*sink }.push(WorkerEvent::Failed(EndpointFailure { raw, status }));
}
