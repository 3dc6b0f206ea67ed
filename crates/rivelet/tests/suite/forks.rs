//! Children that are forked, or that run another program, while connections are open.

use std::collections::BTreeSet;
use std::net::{TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Duration;
use std::{io, ptr, thread};

use rivelet::{Endpoint, ErrorKind, LeaseEnd, Transport};

use crate::child::{Child, is_alone};
use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, PATIENCE, Pair, assert_alive, begun, connect, listen, pattern, recv,
};

crate::tests! {
    child_that_drops_everything_harms_nothing,
    child_gets_errors_from_what_it_inherited_and_can_start_afresh,
    child_that_lives_on_does_not_hide_its_parents_death,
    child_that_has_yet_to_exec_keeps_no_port_listening,
    no_descriptor_survives_exec,
}

/// Runs `work` in a forked child, which must then exit as any program does.
fn in_child<T>(inherited: T, work: impl FnOnce(T)) -> T {
    // SAFETY: the test runs alone, so other threads are only rivelet's own and idle ones.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let failed = catch_unwind(AssertUnwindSafe(|| work(inherited))).is_err();
        // SAFETY: it takes only a number.
        unsafe { libc::exit(failed.into()) };
    }
    let mut status = -1;
    // SAFETY: it writes only `status`.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    assert_eq!(status, 0);
    inherited
}

fn assert_unharmed(pair: &Pair) {
    assert!(pair.far.closed().wait_timeout(MOMENT).is_none());
    assert_alive(&pair.near, &pair.far);
    pair.far.send(pattern(1, 1 << 20)).resolve().unwrap();
    assert!(recv(&pair.near).payload() == pattern(1, 1 << 20));
    let (near, far) = connect(&pair.client, &pair.listener);
    assert_alive(&near, &far);
}

fn child_that_drops_everything_harms_nothing(link: Link) {
    if !is_alone(link, "child_that_drops", "exec") {
        return;
    }
    let pair = link.pair();
    pair.near.send(pattern(2, 1 << 20)).resolve().unwrap();
    let (message, lease) = (recv(&pair.far), pair.far.lend(pattern(3, 1 << 20)).unwrap());
    let pulled = pair.client.pull(lease.token()).resolve().unwrap();
    let (waiting, inbox) = (begun(pair.far.closed()), pair.server.inbox());
    let inherited = (pair, lease, (message, pulled, waiting, inbox));
    let (pair, lease, rest) = in_child(inherited, drop);
    drop(rest);
    assert_unharmed(&pair);
    assert!(pair.client.pull(lease.token()).resolve().unwrap() == pattern(3, 1 << 20));
}

fn child_gets_errors_from_what_it_inherited_and_can_start_afresh(link: Link) {
    if !is_alone(link, "child_gets_errors", "exec") {
        return;
    }
    let pair = link.pair();
    let lease = pair.far.lend(vec![1u8; 100]).unwrap();
    let waiting = begun(pair.far.recv());
    let (pair, _, waiting) = in_child((pair, lease, waiting), |(pair, lease, waiting)| {
        let Pair { client, near, .. } = &pair;
        let errors = [
            waiting.wait().unwrap_err(),
            near.send("x").wait().unwrap_err().into(),
            near.try_send("x").unwrap_err().into(),
            near.try_recv().unwrap_err(),
            near.flush().wait().unwrap_err(),
            near.ping().wait().unwrap_err(),
            near.close().wait().unwrap_err(),
            near.lend(vec![0u8]).unwrap_err().into(),
            client.pull(lease.token()).wait().unwrap_err(),
            client.connect(pair.listener.address()).wait().unwrap_err(),
            client.listen("127.0.0.1:0").unwrap_err(),
            pair.listener.accept().wait().unwrap_err(),
            lease.copy_out(0, &mut [0]).unwrap_err(),
        ];
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::Inherited, "{error}");
        }
        assert_eq!(lease.ended().wait(), LeaseEnd::Withdrawn);
        assert_eq!(client.shutdown(PATIENCE).wait().closed, 0);

        // UCX cannot start again in a child, so there the connection takes TCP.
        let fresh = || {
            link.builder()
                .transports([link.transport, Transport::Tcp])
                .build()
                .unwrap()
        };
        let listener = listen(&fresh());
        let near = fresh().connect(listener.address()).wait().unwrap();
        let far = listener.accept().wait().unwrap().unwrap();
        near.send(pattern(4, 1 << 20)).wait().unwrap();
        assert!(far.recv().wait().unwrap().unwrap().payload() == pattern(4, 1 << 20));
        let path = near.path().to_string();
        let is_on_ucx = link.transport == Transport::Ucx;
        assert_eq!(
            near.path().transport() == link.transport,
            !is_on_ucx,
            "{path}"
        );
        assert_eq!(
            path.contains("works only in the parent"),
            is_on_ucx,
            "{path}"
        );
    });
    drop(waiting);
    assert_unharmed(&pair);
}

/// Forks a child that lives until the test closes its end of standard output.
pub(crate) fn leave_a_child_behind() {
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            libc::poll(
                &mut libc::pollfd {
                    fd: 1,
                    events: 0,
                    revents: 0,
                },
                1,
                -1,
            );
            libc::_exit(0);
        }
    }
}

/// Makes this process's descriptors stay open for a moment after it has died.
pub(crate) fn keep_descriptors_after_death() {
    // SAFETY: the child makes only system calls. A bare `clone` runs no handler of `fork`.
    unsafe {
        let (parent, none) = (libc::getpid(), ptr::null::<u8>());
        if libc::syscall(libc::SYS_clone, libc::SIGCHLD, none, none, none, none) == 0 {
            while libc::getppid() == parent {
                thread::sleep(Duration::from_millis(10));
            }
            thread::sleep(Duration::from_millis(400));
            libc::_exit(0);
        }
    }
}

fn child_that_lives_on_does_not_hide_its_parents_death(link: Link) {
    let server = link.builder().liveness_timeout(Duration::MAX);
    let listener = listen(&server.build().unwrap());
    let (mut parent, far) = Child::client(link, "fork-and-idle", &listener);
    assert_eq!(recv(&far).payload(), b"forked");
    parent.kill();
    // On UDP a death shows only when something is sent.
    let error = far.ping().resolve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
}

fn child_that_has_yet_to_exec_keeps_no_port_listening(link: Link) {
    if !is_alone(link, "child_that_has_yet_to_exec", "exec") {
        return;
    }
    // An address of its own keeps other tests from taking the port in between.
    let listener = link.endpoint().listen("127.0.0.93:0").unwrap();
    let address = listener.local_addr();
    keep_descriptors_after_death();
    drop(listener);
    let refusal = TcpStream::connect(address).unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
    TcpListener::bind(address).unwrap();
}

fn descriptors_after_exec() -> BTreeSet<String> {
    let output = Command::new("ls").arg("/proc/self/fd").output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    listing.lines().map(str::to_owned).collect()
}

fn no_descriptor_survives_exec(link: Link) {
    if !is_alone(link, "no_descriptor_survives", "exec") {
        return;
    }
    let before = descriptors_after_exec();
    let pair = link.pair();
    let auto = connect(
        &Endpoint::new().unwrap(),
        &listen(&Endpoint::new().unwrap()),
    );
    assert_unharmed(&pair);
    assert_alive(&auto.0, &auto.1);
    assert_eq!(descriptors_after_exec(), before);
}
