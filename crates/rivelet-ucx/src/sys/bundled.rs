//! Links the bundled UCX statically, so that a program runs without its build directory.

// Its stubs load libibverbs and librdmacm on first use, so a program starts without them.
use rdma_mummy_sys as _;

/// Transports register themselves from constructors that nothing refers to, so each archive must
/// be linked whole.
macro_rules! link_whole {
    ($($archive:literal),*) => {$(
        #[link(name = $archive, kind = "static", modifiers = "-bundle,+whole-archive,+verbatim")]
        unsafe extern "C" {}
    )*};
}

link_whole!(
    "libucm.a",
    "libucs.a",
    "libuct.a",
    "libucp.a",
    "ucx/libuct_ib.a",
    "ucx/libuct_rdmacm.a",
    "ucx/libuct_cma.a"
);

#[link(name = "numa")]
unsafe extern "C" {}

/// UCX's constructors read these settings, so only an earlier constructor can change them.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static BEFORE_UCX: extern "C" fn() = set_load_time_defaults;

extern "C" fn set_load_time_defaults() {
    let defaults = [
        // Otherwise UCX tries to `dlopen` the executable, and prints a warning.
        (c"UCX_MEM_MODULE_UNLOAD_PREVENT_MODE", c"none"),
        // Signals are the application's.
        (c"UCX_HANDLE_ERRORS", c"none"),
        (c"UCX_ERROR_SIGNALS", c""),
        (c"UCX_DEBUG_SIGNO", c"0"),
    ];
    for (name, value) in defaults {
        // SAFETY: both are C strings, and before `main` no other thread reads the environment.
        unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), 0) };
    }
}
