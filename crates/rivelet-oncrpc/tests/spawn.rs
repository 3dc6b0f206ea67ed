//! A child that has its parent's descriptors until it execs. One test has the process to itself.

use std::net::{TcpListener, TcpStream};
use std::{io, ptr};

use rivelet_oncrpc::{Builder, Transport};

#[test]
fn child_that_has_yet_to_exec_keeps_no_port_listening() {
    let responder = Builder::new(Transport::Tcp).listen("127.0.0.1:0").unwrap();
    let (address, none) = (responder.local_addr(), ptr::null::<u8>());
    // SAFETY: the child makes only system calls. Like `posix_spawn`, this runs no handler of `fork`.
    let pid = unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, none, none, none, none) };
    if pid == 0 {
        // SAFETY: they take only numbers.
        unsafe {
            libc::sleep(60);
            libc::_exit(0);
        }
    }
    assert!(pid > 0);
    drop(responder);
    let (dialled, bound) = (TcpStream::connect(address), TcpListener::bind(address));
    // SAFETY: it takes only numbers.
    unsafe { libc::kill(pid as libc::pid_t, libc::SIGKILL) };
    assert_eq!(
        dialled.unwrap_err().kind(),
        io::ErrorKind::ConnectionRefused
    );
    bound.unwrap();
}
