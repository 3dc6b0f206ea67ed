//! Sends UCX's log to `tracing`, in place of standard output.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::panic::catch_unwind;

use rivelet_core::log;

/// A `va_list` argument is passed as one pointer on x86-64, AArch64 and POWER.
type VaList = *mut c_void;
type Handler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_uint,
    *const c_void,
    *const c_char,
    VaList,
) -> c_uint;

unsafe extern "C" {
    fn ucs_log_push_handler(handler: Handler);
    fn vsnprintf(out: *mut c_char, size: usize, format: *const c_char, arguments: VaList) -> c_int;
}

// `ucs_log_level_t`.
const FATAL: c_uint = 0;
const ERROR: c_uint = 1;
const WARN: c_uint = 2;
const DIAG: c_uint = 3;
const INFO: c_uint = 4;
const DEBUG: c_uint = 5;

/// `UCS_LOG_FUNC_RC_STOP`: no later handler sees the line.
const STOP: c_uint = 0;

thread_local! {
    /// `Some` during [`capture_first_error`], and empty until UCX logs an error.
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(super) fn install() {
    // SAFETY: the handler has the signature of `ucs_log_func_t`, and no context exists yet to log.
    unsafe { ucs_log_push_handler(forward) };
}

/// Runs `call`, and also returns the first error that UCX logged during it. A status names only a
/// class of failure; the cause is in the log.
pub(crate) fn capture_first_error<T>(call: impl FnOnce() -> T) -> (T, String) {
    let _ = FIRST_ERROR.try_with(|error| error.replace(Some(String::new())));
    let result = call();
    let captured = FIRST_ERROR.try_with(RefCell::take).unwrap_or_default();
    (result, captured.unwrap_or_default())
}

/// Offers an error to [`capture_first_error`]. Returns whether this thread is inside that call.
fn try_capture(line: &str) -> bool {
    let capture = |slot: &RefCell<Option<String>>| {
        let Some(first) = &mut *slot.borrow_mut() else {
            return false;
        };
        if first.is_empty() {
            line.clone_into(first);
        }
        true
    };
    FIRST_ERROR.try_with(capture).unwrap_or(false)
}

unsafe extern "C" fn forward(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: c_uint,
    _component: *const c_void,
    format: *const c_char,
    arguments: VaList,
) -> c_uint {
    let mut line = [0u8; 1024];
    // SAFETY: UCX passes a format with its arguments, and the size is that of the array.
    unsafe { vsnprintf(line.as_mut_ptr().cast(), line.len(), format, arguments) };
    // Outside a driver's lock the subscriber runs at once, and its panic must not unwind into C.
    let _ = catch_unwind(|| {
        let line = CStr::from_bytes_until_nul(&line).unwrap_or_default();
        // A line can quote a peer's name, so control characters are replaced.
        emit(
            level,
            &line.to_string_lossy().replace(char::is_control, " "),
        );
    });
    STOP
}

fn emit(level: c_uint, line: &str) {
    // An error that is about to be returned to the caller need not alarm anyone twice.
    let level = if level == ERROR && try_capture(line) {
        DEBUG
    } else {
        level
    };
    match level {
        FATAL | ERROR => log!(target: "ucx", ERROR, "{line}"),
        WARN => log!(target: "ucx", WARN, "{line}"),
        DIAG | INFO => log!(target: "ucx", INFO, "{line}"),
        DEBUG => log!(target: "ucx", DEBUG, "{line}"),
        _ => log!(target: "ucx", TRACE, "{line}"),
    }
}
