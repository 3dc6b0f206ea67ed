//! Listening on a socket address.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::rc::Rc;

use socket2::SockAddr;
use ucx1_sys::{
    ucp_conn_request_attr_field, ucp_conn_request_attr_t, ucp_conn_request_h,
    ucp_listener_attr_field, ucp_listener_attr_t, ucp_listener_h, ucp_listener_params_field,
    ucp_listener_params_t,
};

use super::event_sink::EventSink;
use super::events::WorkerEvent;
use super::socket::{all_listening, borrow_socket, peer_of, read_socket};
use super::{Key, Table, Worker};
use crate::error::set_up;
use crate::sys::{self, Params};
use crate::{Error, Status};

/// How many connection requests may wait to be looked at. Later ones are rejected.
const BACKLOG: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ListenerId(pub(super) Key);

/// A connection request that is not yet answered.
#[derive(Debug)]
pub(crate) struct ConnRequest {
    listener: ListenerId,
    key: Key,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) client_id: Option<u64>,
}

pub(super) struct Listener {
    raw: ucp_listener_h,
    /// Its TCP socket. Missing if it listens only through the RDMA connection manager.
    socket: Option<RawFd>,
    is_open: bool,
    state: Rc<ListenerState>,
    /// The requests that have been handed out as a [`ConnRequest`], and not yet answered.
    handed_out: Table<ucp_conn_request_h>,
}

/// UCX's handles for a connection request and its listener.
pub(super) struct RawConnRequest {
    listener: ucp_listener_h,
    pub(super) request: ucp_conn_request_h,
}

/// What a listener shares with its connection handler, whose `arg` it is.
struct ListenerState {
    sink: *const EventSink,
    token: u64,
    /// The requests that have arrived and not been handed out.
    backlog: RefCell<VecDeque<ucp_conn_request_h>>,
}

impl Worker {
    /// Prepares for peers that connect by socket. They have not seen this worker's address, which lists
    /// the message ids that it takes.
    pub(super) fn drop_unknown_message_ids(&mut self) -> Result<(), Error> {
        // SAFETY: the worker is live.
        unsafe { self.am_handlers.clear_other_ids(self.raw, &self.ids) }
    }

    /// Each connection request queues an event with `token`. Also returns the address that was bound.
    pub(crate) fn listen(
        &mut self,
        address: SocketAddr,
        token: u64,
    ) -> Result<(ListenerId, SocketAddr), Error> {
        use ucp_listener_params_field as Field;

        self.drop_unknown_message_ids()?;
        let state = Rc::new(ListenerState {
            sink: Rc::as_ptr(&self.sink),
            token,
            backlog: RefCell::default(),
        });
        let socket = SockAddr::from(address);
        let mut params = ucp_listener_params_t::empty();
        params.field_mask = (Field::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
            | Field::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
            .0
            .into();
        params.sockaddr = borrow_socket(&socket);
        params.conn_handler.cb = Some(on_request);
        params.conn_handler.arg = Rc::as_ptr(&state).cast_mut().cast();
        // The RDMA connection manager has its own port space, so a TCP socket with the same port may
        // belong to other code. The listener's is the one that is new after the call.
        let earlier = Vec::from_iter(all_listening());
        let mut raw = null_mut();
        // SAFETY: the worker is live, and `state` stays for as long as polling can reach the listener.
        let create = || unsafe { sys::ucp_listener_create(self.raw, &params, &mut raw) };
        set_up("listen", || sys::closing_on_exec(create)).map_err(|error| {
            match error.status() {
                Some(Status::BUSY) => Error::system("listen", format_args!("{address} is in use")),
                _ => error,
            }
        })?;

        let mut found = ucp_listener_attr_t::empty();
        found.field_mask = ucp_listener_attr_field::UCP_LISTENER_ATTR_FIELD_SOCKADDR
            .0
            .into();
        // SAFETY: the listener is live. A failure leaves the address empty.
        unsafe { sys::ucp_listener_query(raw, &mut found) };
        let address = read_socket(found.sockaddr).unwrap_or(address);
        let socket =
            all_listening().find(|socket| socket.address == address && !earlier.contains(socket));
        let key = self.listeners.insert(Listener {
            raw,
            socket: socket.map(|socket| socket.fd),
            is_open: true,
            state,
            handed_out: Table::default(),
        });
        Ok((ListenerId(key), address))
    }

    /// Rejects the requests that are over each listener's backlog.
    pub(super) fn trim_backlogs(&mut self) {
        for (_, listener) in self.listeners.iter_mut() {
            listener.trim_backlog();
        }
    }

    pub(crate) fn next_conn_request(
        &mut self,
        id: ListenerId,
    ) -> Result<Option<ConnRequest>, Error> {
        use ucp_conn_request_attr_field as Field;

        let listener = self
            .listeners
            .get_mut(id.0)
            .ok_or(Error::Stale("listener"))?;
        let Some(request) = listener.state.backlog.borrow_mut().pop_front() else {
            return Ok(None);
        };
        let mut found = ucp_conn_request_attr_t::empty();
        found.field_mask = (Field::UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR
            | Field::UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID)
            .0
            .into();
        // SAFETY: the request is not yet answered. A failure leaves both fields empty.
        unsafe { sys::ucp_conn_request_query(request, &mut found) };
        let address = read_socket(found.client_address);
        // UCX's own thread accepted the request's socket, without `FD_CLOEXEC`.
        if let Some(address) = address {
            sys::close_on_exec_if(|fd| peer_of(fd) == Some(address));
        }
        Ok(Some(ConnRequest {
            listener: id,
            key: listener.handed_out.insert(request),
            address,
            client_id: Some(found.client_id).filter(|&id| id != 0),
        }))
    }

    /// Takes a request out of its listener's table. It must then be accepted or rejected.
    pub(super) fn take_conn_request(
        &mut self,
        conn_request: &ConnRequest,
    ) -> Result<RawConnRequest, Error> {
        if let Some(listener) = self.listeners.get_mut(conn_request.listener.0)
            && let Some(request) = listener.handed_out.remove(conn_request.key)
        {
            return Ok(RawConnRequest {
                listener: listener.raw,
                request,
            });
        }
        Err(Error::Stale("listener"))
    }

    /// Does nothing to a request that has been answered.
    pub(crate) fn reject(&mut self, conn_request: &ConnRequest) {
        if let Ok(raw) = self.take_conn_request(conn_request)
            && let Some(_exit_guard) = sys::block_exit()
        {
            // SAFETY: the request is this listener's, and has left the table.
            unsafe { sys::ucp_listener_reject(raw.listener, raw.request) };
        }
    }

    /// Closes the port, and rejects every request that is unanswered or still to come.
    ///
    /// A TCP connection whose request has not been read yet points to its listener, and UCX follows
    /// that pointer even once the listener is destroyed. So a listener on TCP is never destroyed: we
    /// only close its socket, and a few hundred bytes leak.
    pub(crate) fn stop_listening(&mut self, id: ListenerId) {
        let Some(listener) = self.listeners.get_mut(id.0) else {
            return;
        };
        let Some(_exit_guard) = sys::block_exit() else {
            return;
        };
        if !listener.is_open {
            return;
        }
        listener.is_open = false;
        let mut handed_out = mem::take(&mut listener.handed_out);
        let mut backlog = listener.state.backlog.borrow_mut();
        backlog.extend(handed_out.iter_mut().map(|(_, request)| *request));
        drop(backlog);
        listener.trim_backlog();
        // SAFETY: the call touches only UCX's table of descriptors, and fails for one that is not
        // there: a socket that another thread bound just as the listener was made.
        let unwatch = |socket| unsafe { sys::ucs_async_remove_handler(socket, 1) };
        if let Some(socket) = listener.socket
            && unwatch(socket) == Status::OK
        {
            // SAFETY: the socket is the listener's, which will not use it again now that UCX's
            // thread has stopped watching it.
            unsafe { libc::close(socket) };
        } else {
            // SAFETY: the listener has no request left, and is not used again.
            unsafe { ucx1_sys::ucp_listener_destroy(listener.raw) };
            self.listeners.remove(id.0);
        }
    }
}

impl Listener {
    /// Rejects the newest requests that are over [`BACKLOG`], or all of them once it is closed.
    fn trim_backlog(&self) {
        let mut backlog = self.state.backlog.borrow_mut();
        let kept = backlog.len().min(if self.is_open { BACKLOG } else { 0 });
        for request in backlog.drain(kept..) {
            // SAFETY: the request is this listener's, and has left the queue.
            unsafe { sys::ucp_listener_reject(self.raw, request) };
        }
    }
}

unsafe extern "C" fn on_request(request: ucp_conn_request_h, state: *mut c_void) {
    // SAFETY: the worker that makes this call still has the listener's state, and the sink outlives it.
    let (state, sink) = unsafe {
        let state = &*state.cast::<ListenerState>();
        (state, &*state.sink)
    };
    state.backlog.borrow_mut().push_back(request);
    sink.push(WorkerEvent::ConnRequested { token: state.token });
}
