//! The C side: linking, start-up, and the declarations that `ucx1-sys` lacks or gets wrong.

mod exit;
mod link;
mod log;
mod mlx5;

use std::ffi::{c_char, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Once;

use ucx1_sys::{
    ucp_am_handler_param_t, ucp_config_t, ucp_context_h, ucp_ep_h, ucp_ep_params_t, ucp_params_t,
    ucp_worker_attr_t, ucp_worker_h, ucp_worker_params_t,
};

pub(crate) use self::exit::{hold_exit, is_exiting};
pub(crate) use self::log::explained;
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
    pub(crate) safe fn ucs_status_string(status: Status) -> *const c_char;
    fn ucs_global_opts_set_value(key: *const c_char, value: *const c_char) -> Status;
}

/// Prepares the library for the first context.
pub(crate) fn initialise() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::install();
        exit::install();
        // All modules are linked in. Left alone, UCX would load a second copy of itself from the
        // build directory.
        // SAFETY: both are C strings, and no context exists yet to read the options.
        unsafe { ucs_global_opts_set_value(c"MODULES".as_ptr(), c"none".as_ptr()) };
    });
}

/// Sorts the three exits of a `*_nbx` call: done (`None`), failed, or a request that calls back.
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
    ucx1_sys::ucp_request_param_t
);
