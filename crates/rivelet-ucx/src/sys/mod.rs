//! The C side: linking, start-up, and the declarations that `ucx1-sys` lacks or gets wrong.

#[cfg(not(system_ucx))]
mod async_events;
#[cfg(not(system_ucx))]
mod bundled;
#[cfg(not(system_ucx))]
mod devices;
mod exec;
mod exit;
#[cfg(system_ucx)]
mod installed;
mod log;
#[cfg(not(system_ucx))]
mod mlx5;

use std::ffi::{c_char, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Once;

use ucx1_sys::{
    size_t, ucp_am_handler_param_t, ucp_config_t, ucp_conn_request_attr_t, ucp_conn_request_h,
    ucp_context_attr_t, ucp_context_h, ucp_ep_h, ucp_ep_params_t, ucp_listener_attr_t,
    ucp_listener_h, ucp_listener_params_t, ucp_mem_attr_t, ucp_mem_h, ucp_mem_map_params_t,
    ucp_params_t, ucp_rkey_h, ucp_worker_attr_t, ucp_worker_h, ucp_worker_params_t,
};

#[cfg(not(system_ucx))]
pub(crate) use self::devices::without_rdma_devices;
pub(crate) use self::exec::{close_members_on_exec, close_on_exec_if, closing_on_exec};
pub(crate) use self::exit::{block_exit, check_process, is_exiting_or_forked};
#[cfg(system_ucx)]
pub(crate) use self::installed::without_rdma_devices;
pub(crate) use self::log::capture_first_error;
use crate::Status;

// `ucx1-sys` declares a status as a Rust enum, and a value that it lacks would be undefined
// behaviour. So every call that returns a status is declared again here.
unsafe extern "C" {
    pub(crate) fn ucp_config_read(
        prefix: *const c_char,
        file: *const c_char,
        config: *mut *mut ucp_config_t,
    ) -> Status;
    pub(crate) fn ucp_config_modify(
        config: *mut ucp_config_t,
        key: *const c_char,
        value: *const c_char,
    ) -> Status;
    pub(crate) fn ucp_init_version(
        major: c_uint,
        minor: c_uint,
        params: *const ucp_params_t,
        config: *const ucp_config_t,
        context: *mut ucp_context_h,
    ) -> Status;
    pub(crate) fn ucp_context_query(
        context: ucp_context_h,
        attributes: *mut ucp_context_attr_t,
    ) -> Status;
    pub(crate) fn ucp_worker_create(
        context: ucp_context_h,
        params: *const ucp_worker_params_t,
        worker: *mut ucp_worker_h,
    ) -> Status;
    pub(crate) fn ucp_worker_query(
        worker: ucp_worker_h,
        attributes: *mut ucp_worker_attr_t,
    ) -> Status;
    pub(crate) fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut i32) -> Status;
    pub(crate) fn ucp_worker_arm(worker: ucp_worker_h) -> Status;
    pub(crate) fn ucp_worker_set_am_recv_handler(
        worker: ucp_worker_h,
        params: *const ucp_am_handler_param_t,
    ) -> Status;
    pub(crate) fn ucp_ep_create(
        worker: ucp_worker_h,
        params: *const ucp_ep_params_t,
        endpoint: *mut ucp_ep_h,
    ) -> Status;
    pub(crate) fn ucp_worker_fence(worker: ucp_worker_h) -> Status;
    pub(crate) fn ucp_request_check_status(request: *mut c_void) -> Status;
    pub(crate) fn ucp_listener_create(
        worker: ucp_worker_h,
        params: *const ucp_listener_params_t,
        listener: *mut ucp_listener_h,
    ) -> Status;
    pub(crate) fn ucp_listener_query(
        listener: ucp_listener_h,
        attributes: *mut ucp_listener_attr_t,
    ) -> Status;
    pub(crate) fn ucp_listener_reject(
        listener: ucp_listener_h,
        request: ucp_conn_request_h,
    ) -> Status;
    pub(crate) fn ucp_conn_request_query(
        request: ucp_conn_request_h,
        attributes: *mut ucp_conn_request_attr_t,
    ) -> Status;
    pub(crate) fn ucp_mem_map(
        context: ucp_context_h,
        params: *const ucp_mem_map_params_t,
        memory: *mut ucp_mem_h,
    ) -> Status;
    pub(crate) fn ucp_mem_query(memory: ucp_mem_h, attributes: *mut ucp_mem_attr_t) -> Status;
    pub(crate) fn ucp_mem_unmap(context: ucp_context_h, memory: ucp_mem_h) -> Status;
    pub(crate) fn ucp_rkey_pack(
        context: ucp_context_h,
        memory: ucp_mem_h,
        packed: *mut *mut c_void,
        len: *mut size_t,
    ) -> Status;
    pub(crate) fn ucp_ep_rkey_unpack(
        endpoint: ucp_ep_h,
        packed: *const c_void,
        key: *mut ucp_rkey_h,
    ) -> Status;
    pub(crate) fn ucs_async_remove_handler(fd: i32, wait: i32) -> Status;
    pub(crate) safe fn ucs_status_string(status: Status) -> *const c_char;
    fn ucs_global_opts_set_value(key: *const c_char, value: *const c_char) -> Status;
}

/// Prepares the library for the first context.
pub(crate) fn initialise() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::install();
        exit::install();
        #[cfg(not(system_ucx))]
        {
            devices::install();
            async_events::install();
        }
        if !cfg!(system_ucx) {
            // All modules are linked in. Left alone, UCX would load a second copy of itself from
            // the build directory.
            // SAFETY: both are C strings, and no context exists yet to read the options.
            unsafe { ucs_global_opts_set_value(c"MODULES".as_ptr(), c"none".as_ptr()) };
        }
    });
}

/// Decodes the `ucs_status_ptr_t` of a `*_nbx` call: complete at once (`None`), a pending request, or
/// an error.
#[inline]
pub(crate) fn classify(returned: *mut c_void) -> Result<Option<NonNull<c_void>>, Status> {
    const LAST_ERROR: isize = -100;
    match returned as isize {
        code @ LAST_ERROR..0 => Err(Status(code as i8)),
        _ => Ok(NonNull::new(returned)),
    }
}

/// Parameter structs, which UCX reads only as far as their field mask says.
///
/// # Safety
///
/// All zeros must be a valid value of the type.
pub(crate) unsafe trait Params: Sized {
    #[inline]
    fn empty() -> Self {
        // SAFETY: the trait's contract.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! params {
    ($($name:ty),*) => {$(
        // SAFETY: it holds integers, nullable pointers and enums that have a variant of 0.
        unsafe impl Params for $name {}
    )*};
}

params!(
    ucp_params_t,
    ucp_worker_params_t,
    ucp_worker_attr_t,
    ucp_am_handler_param_t,
    ucp_ep_params_t,
    ucp_conn_request_attr_t,
    ucp_listener_attr_t,
    ucp_listener_params_t,
    ucp_mem_attr_t,
    ucp_mem_map_params_t,
    ucx1_sys::ucp_request_param_t,
    ucp_context_attr_t,
    ucx1_sys::ucp_tag_recv_info_t
);
