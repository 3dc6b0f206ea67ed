//! The `mlx5dv_*` functions that UCX calls, forwarded to libmlx5 if the machine has it.
//!
//! `rdma-mummy-sys` has no stubs for these, and linking the real library would keep a program from
//! starting on a machine without rdma-core. The signatures are those of `infiniband/mlx5dv.h`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libc::EOPNOTSUPP;

type Ptr = *mut c_void;
type Nothing = ();

/// The address of a function in libmlx5, or 0. `name` ends with a NUL.
fn look_up(name: &str) -> usize {
    // SAFETY: the argument is a C string, and libmlx5 is made to be loaded this way.
    let library = unsafe { libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW) };
    if library.is_null() {
        return 0;
    }
    // SAFETY: the library is open and stays so, and `name` is a C string.
    unsafe { libc::dlsym(library, name.as_ptr().cast()) as usize }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty = $when_absent:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $output {
            type Function = unsafe extern "C" fn($($type),*) -> $output;
            static ADDRESS: LazyLock<usize> = LazyLock::new(|| look_up(concat!(stringify!($name), "\0")));
            if *ADDRESS == 0 {
                // SAFETY: every thread has its own `errno`.
                unsafe { *libc::__errno_location() = EOPNOTSUPP };
                return $when_absent;
            }
            // SAFETY: the address is libmlx5's function of this name and signature, and the caller
            // follows that function's rules.
            unsafe { std::mem::transmute::<usize, Function>(*ADDRESS)($($argument),*) }
        }
    )*};
}

forward! {
    mlx5dv_is_supported(device: Ptr) -> bool = false;
    mlx5dv_open_device(device: Ptr, attributes: Ptr) -> Ptr = null_mut();
    mlx5dv_create_cq(context: Ptr, attributes: Ptr, mlx5_attributes: Ptr) -> Ptr = null_mut();
    mlx5dv_init_obj(object: Ptr, kind: u64) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_obj_create(context: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> Ptr = null_mut();
    mlx5dv_devx_obj_query(object: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_obj_modify(object: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_obj_destroy(object: Ptr) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_general_cmd(context: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_qp_query(queue_pair: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_qp_modify(queue_pair: Ptr, input: Ptr, input_len: usize, output: Ptr, output_len: usize) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_umem_reg(context: Ptr, address: Ptr, len: usize, access: u32) -> Ptr = null_mut();
    mlx5dv_devx_umem_dereg(memory: Ptr) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_alloc_uar(context: Ptr, flags: u32) -> Ptr = null_mut();
    mlx5dv_devx_free_uar(region: Ptr) -> Nothing = Nothing::default();
    mlx5dv_devx_create_event_channel(context: Ptr, flags: u32) -> Ptr = null_mut();
    mlx5dv_devx_destroy_event_channel(channel: Ptr) -> Nothing = Nothing::default();
    mlx5dv_devx_subscribe_devx_event(channel: Ptr, object: Ptr, events_size: u16, events: Ptr, cookie: u64) -> c_int = EOPNOTSUPP;
    mlx5dv_devx_get_event(channel: Ptr, event: Ptr, event_len: usize) -> isize = -1;
}
