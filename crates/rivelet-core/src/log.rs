//! Logging from code that may hold a driver's lock. It serves rivelet's own crates, and is no API.

pub use tracing;

/// Logs formatted text at a `tracing` level, as in `log!(WARN, "{error}")`.
///
/// A subscriber is the application's code, which may be slow or call back into rivelet. So only the
/// formatting happens here, and the event is sent once this thread holds no driver's lock.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $($format:tt)+) => {
        $crate::log!(target: module_path!(), $level, $($format)+)
    };
    (target: $target:expr, $level:ident, $($format:tt)+) => {{
        use $crate::log::tracing::{self, Level, level_filters::LevelFilter};

        // Unlike `tracing::enabled!`, this asks no subscriber.
        if Level::$level <= LevelFilter::current() {
            let text = format!($($format)+);
            $crate::drive::after_unlock(move || tracing::event!(target: $target, Level::$level, "{text}"));
        }
    }};
}
