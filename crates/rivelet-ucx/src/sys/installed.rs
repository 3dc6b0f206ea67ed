//! Links an installed UCX dynamically.

// `ucx1-sys` names only `ucp`.
#[link(name = "ucs")]
unsafe extern "C" {
    fn ucs_debug_disable_signals();
}

/// A shared library's constructors run before any of ours, so its signal handlers can only be
/// removed again. Doing that before `main` leaves Rust's runtime free to install its own.
#[used]
#[unsafe(link_section = ".init_array")]
static AFTER_UCX: extern "C" fn() = restore_signals;

extern "C" fn restore_signals() {
    let settings = ["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"];
    if settings.iter().all(|name| std::env::var_os(name).is_none()) {
        // SAFETY: UCX's constructors have run, and this only puts back what they replaced.
        unsafe { ucs_debug_disable_signals() };
    }
}

/// Hides nothing, because the layout of an installed UCX's components is not known. It opens every
/// RDMA device while it makes a context, and closes those that the context does not use.
pub(crate) fn without_rdma_devices<T>(call: impl FnOnce() -> T) -> T {
    call()
}
