//! Keeps a `fork` from moving registered memory away from the device.
//!
//! Before 5.9 (70e806e4e645), Linux shares pinned pages with the child, copy-on-write. The parent's next
//! write then gives it a new page, while the device goes on using the old one. The cure leaves those
//! pages out of the child, which can crash for want of them, so no other kernel gets it.

use std::ffi::{c_int, c_uint};
use std::io;
use std::sync::Once;

/// Of `enum ibv_fork_status`: the kernel says that it gives a child copies of pinned pages.
const IBV_FORK_UNNEEDED: c_uint = 2;

// `rdma-mummy-sys` links stubs of these, and does not declare them.
unsafe extern "C" {
    fn ibv_is_fork_initialized() -> c_uint;
    fn ibv_fork_init() -> c_int;
}

fn is_before_5_9(release: &str) -> bool {
    let mut numbers = release.split('.').map(|it| it.parse::<u32>().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    version.is_some_and(|it| it < (5, 9))
}

fn shares_pinned_pages() -> bool {
    // Vendors have backported the copying. Asking is not enough, since the answer needs 5.13 and netlink.
    is_before_5_9(&rustix::system::uname().release().to_string_lossy())
        // SAFETY: the call takes nothing, and only queries the kernel.
        && unsafe { ibv_is_fork_initialized() } != IBV_FORK_UNNEEDED
}

/// On an old kernel, has libibverbs leave registered pages out of a child. It must precede every registration.
pub(crate) fn protect_registered_memory() {
    static ONCE: Once = Once::new();
    let mut code = 0;
    ONCE.call_once(|| {
        if shares_pinned_pages() {
            // SAFETY: the call takes nothing, and no device of this crate is open yet.
            code = unsafe { ibv_fork_init() };
        }
    });
    if code != 0 {
        let cause = io::Error::from_raw_os_error(code);
        rivelet_core::log!(
            WARN,
            "on this kernel a `fork` can corrupt RDMA transfers, and libibverbs cannot prevent it ({cause}), \
             perhaps since another library has registered memory: set RDMAV_FORK_SAFE=1"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_by_number() {
        for old in ["3.10.0-1160.el7.x86_64", "4.18.0-305.el8", "5.8.18"] {
            assert!(is_before_5_9(old), "{old}");
        }
        for new in ["5.9.0", "5.10.0-32-amd64", "6.1.0", "6.12-rc1", ""] {
            assert!(!is_before_5_9(new), "{new}");
        }
    }
}
