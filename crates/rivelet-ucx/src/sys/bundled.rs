//! Links the bundled UCX statically, so that a program runs without its build directory.

use std::ffi::{CStr, c_char};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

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

const DEFAULTS: [&CStr; 4] = [
    // Otherwise UCX tries to `dlopen` the executable, and prints a warning.
    c"UCX_MEM_MODULE_UNLOAD_PREVENT_MODE=none",
    // Signals are the application's.
    c"UCX_HANDLE_ERRORS=none",
    c"UCX_ERROR_SIGNALS=",
    c"UCX_DEBUG_SIGNO=0",
];

unsafe extern "C" {
    safe static environ: AtomicPtr<*const c_char>;
}

/// Keeps our copy of the environment reachable after a `setenv`, so that no leak checker reports it.
#[used]
static COPY: AtomicPtr<*const c_char> = AtomicPtr::new(null_mut());

/// Under `dlopen` other threads may be reading the environment, whose array `setenv` could free. So this
/// puts a longer copy in its place, and frees nothing.
extern "C" fn set_load_time_defaults() {
    let old = environ.load(Acquire);
    let entry = |index| {
        // SAFETY: the environment is null, or else an array that a null ends.
        let entry = unsafe { NonNull::new(old)?.add(index).read() };
        // SAFETY: each entry before that is a C string.
        (!entry.is_null()).then(|| unsafe { CStr::from_ptr(entry) })
    };
    let present = || (0..).map_while(entry);
    let name = |entry: &'static CStr| entry.to_bytes().split(|&byte| byte == b'=').next();
    let missing =
        (DEFAULTS.into_iter()).filter(|default| present().all(|it| name(it) != name(default)));
    let new = Vec::from_iter(present().chain(missing).map(CStr::as_ptr).chain([null()]));
    let new = new.leak().as_mut_ptr();
    COPY.store(new, Release);
    environ.store(new, Release);
}
