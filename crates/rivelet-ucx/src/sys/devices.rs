//! Keeps the bundled UCX from opening RDMA devices that a context will not use.
//!
//! `ucp_add_component_resources` opens every device, whatever transports are allowed, and closes
//! those that prove needless. No setting prevents that, so the component is made to list none.

use std::cell::Cell;
use std::ffi::{c_char, c_uint, c_void};
use std::sync::OnceLock;

use super::async_events::MemoryDomain;
use crate::Status;

type ListDevices = unsafe extern "C" fn(*mut Component, *mut *mut c_void, *mut c_uint) -> Status;
pub(super) type OpenDomain = unsafe extern "C" fn(
    *mut Component,
    *const c_char,
    *const c_void,
    *mut *mut MemoryDomain,
) -> Status;

/// The first three fields of `struct uct_component`, in UCX 1.12's `uct/base/uct_component.h`.
#[repr(C)]
pub(super) struct Component {
    name: [c_char; 16],
    query_md_resources: ListDevices,
    pub(super) md_open: OpenDomain,
}

unsafe extern "C" {
    pub(super) static mut uct_ib_component: Component;
    fn uct_md_query_empty_md_resource(devices: *mut *mut c_void, count: *mut c_uint) -> Status;
}

static ORIGINAL: OnceLock<ListDevices> = OnceLock::new();

thread_local!(static ARE_HIDDEN: Cell<bool> = const { Cell::new(false) });

pub(super) fn install() {
    // SAFETY: this runs once, before any context exists to read the field.
    unsafe {
        let field = &raw mut uct_ib_component.query_md_resources;
        ORIGINAL.get_or_init(|| field.read());
        field.write(list_devices);
    }
}

unsafe extern "C" fn list_devices(
    component: *mut Component,
    devices: *mut *mut c_void,
    count: *mut c_uint,
) -> Status {
    // SAFETY: the arguments are UCX's own, for a function of this type.
    unsafe {
        match ORIGINAL.get() {
            Some(original) if !ARE_HIDDEN.get() => original(component, devices, count),
            _ => uct_md_query_empty_md_resource(devices, count),
        }
    }
}

/// Runs a call that makes a context, and hides every RDMA device from it.
pub(crate) fn without_rdma_devices<T>(call: impl FnOnce() -> T) -> T {
    ARE_HIDDEN.set(true);
    let result = call();
    ARE_HIDDEN.set(false);
    result
}
