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

use super::inbox::{Inbox, Notice};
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
pub(crate) struct Caller {
    listener: ListenerId,
    key: Key,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) client_id: Option<u64>,
}

pub(super) struct Listener {
    raw: ucp_listener_h,
    /// Missing if it listens only through the RDMA connection manager.
    socket: Option<RawFd>,
    is_open: bool,
    door: Rc<Door>,
    /// The requests that have become a [`Caller`].
    callers: Table<ucp_conn_request_h>,
}

/// The argument of a listener's callback.
struct Door {
    inbox: *const Inbox,
    token: u64,
    waiting: RefCell<VecDeque<ucp_conn_request_h>>,
}

impl Worker {
    /// Prepares for peers that have not seen this worker's address.
    pub(super) fn expect_strangers(&mut self) -> Result<(), Error> {
        // SAFETY: the worker is live.
        unsafe { self.inbox.clear_other_ids(self.raw, &self.ids) }
    }

    /// Each connection request is announced with `token`. Also returns the address that was bound.
    pub(crate) fn listen(
        &mut self,
        address: SocketAddr,
        token: u64,
    ) -> Result<(ListenerId, SocketAddr), Error> {
        use ucp_listener_params_field as Field;

        self.expect_strangers()?;
        let door = Rc::new(Door {
            inbox: self.inbox.as_ptr(),
            token,
            waiting: RefCell::default(),
        });
        let socket = SockAddr::from(address);
        let mut params = ucp_listener_params_t::empty();
        params.field_mask = (Field::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
            | Field::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
            .0
            .into();
        params.sockaddr = borrow_socket(&socket);
        params.conn_handler.cb = Some(on_request);
        params.conn_handler.arg = Rc::as_ptr(&door).cast_mut().cast();
        // The RDMA connection manager has its own ports, so a socket on this one may be a stranger's.
        let strangers = Vec::from_iter(all_listening());
        let mut raw = null_mut();
        // SAFETY: the worker is live, and the door stays for as long as polling can reach the listener.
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
            all_listening().find(|socket| socket.address == address && !strangers.contains(socket));
        let key = self.listeners.insert(Listener {
            raw,
            socket: socket.map(|socket| socket.fd),
            is_open: true,
            door,
            callers: Table::default(),
        });
        Ok((ListenerId(key), address))
    }

    /// Rejects the requests that are over each listener's backlog.
    pub(super) fn trim_backlogs(&mut self) {
        for (_, listener) in self.listeners.iter_mut() {
            listener.trim_backlog();
        }
    }

    pub(crate) fn next_caller(&mut self, id: ListenerId) -> Result<Option<Caller>, Error> {
        use ucp_conn_request_attr_field as Field;

        let listener = self
            .listeners
            .get_mut(id.0)
            .ok_or(Error::Stale("listener"))?;
        let Some(request) = listener.door.waiting.borrow_mut().pop_front() else {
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
        // UCX's own thread has accepted its socket.
        if let Some(address) = address {
            sys::close_on_exec_if(|fd| peer_of(fd) == Some(address));
        }
        Ok(Some(Caller {
            listener: id,
            key: listener.callers.insert(request),
            address,
            client_id: Some(found.client_id).filter(|&id| id != 0),
        }))
    }

    /// Takes a request out of its listener's table, for the caller to answer.
    pub(super) fn take_call(
        &mut self,
        caller: &Caller,
    ) -> Result<(ucp_listener_h, ucp_conn_request_h), Error> {
        self.listeners
            .get_mut(caller.listener.0)
            .and_then(|listener| Some((listener.raw, listener.callers.remove(caller.key)?)))
            .ok_or(Error::Stale("listener"))
    }

    /// Does nothing to a request that has been answered.
    pub(crate) fn reject(&mut self, caller: &Caller) {
        if let (Ok((listener, request)), Some(_running)) =
            (self.take_call(caller), sys::hold_exit())
        {
            // SAFETY: the request is this listener's, and has left the table.
            unsafe { sys::ucp_listener_reject(listener, request) };
        }
    }

    /// Closes the port, and rejects every request that is unanswered or still to come.
    ///
    /// A TCP connection whose request has not been read yet points to its listener, and UCX follows
    /// that pointer even once the listener is destroyed. So a listener on TCP never is: it only
    /// loses its socket, and a few hundred bytes leak.
    pub(crate) fn stop_listening(&mut self, id: ListenerId) {
        let (Some(listener), Some(_running)) = (self.listeners.get_mut(id.0), sys::hold_exit())
        else {
            return;
        };
        if !mem::replace(&mut listener.is_open, false) {
            return;
        }
        let mut callers = mem::take(&mut listener.callers);
        let mut waiting = listener.door.waiting.borrow_mut();
        waiting.extend(callers.iter_mut().map(|(_, request)| *request));
        drop(waiting);
        listener.trim_backlog();
        // SAFETY: the call touches only UCX's table of descriptors, and fails for one that is not
        // there: a socket that another thread bound just as the listener was made.
        let unwatch = |&socket: &RawFd| unsafe { sys::ucs_async_remove_handler(socket, 1) };
        match listener
            .socket
            .filter(|socket| unwatch(socket) == Status::OK)
        {
            // SAFETY: the socket is the listener's, which will not use it again now that UCX's
            // thread has stopped watching it.
            Some(socket) => _ = unsafe { libc::close(socket) },
            None => {
                // SAFETY: the listener has no request left, and is not used again.
                unsafe { ucx1_sys::ucp_listener_destroy(listener.raw) };
                self.listeners.remove(id.0);
            }
        }
    }
}

impl Listener {
    fn trim_backlog(&self) {
        let mut waiting = self.door.waiting.borrow_mut();
        let kept = waiting.len().min(if self.is_open { BACKLOG } else { 0 });
        for request in waiting.drain(kept..) {
            // SAFETY: the request is this listener's, and has left the queue.
            unsafe { sys::ucp_listener_reject(self.raw, request) };
        }
    }
}

unsafe extern "C" fn on_request(request: ucp_conn_request_h, door: *mut c_void) {
    // SAFETY: the worker that makes this call still has the door, and the inbox outlives it.
    let (door, inbox) = unsafe {
        let door = &*door.cast::<Door>();
        (door, &*door.inbox)
    };
    door.waiting.borrow_mut().push_back(request);
    inbox.push(Notice::Dialled { token: door.token });
}
