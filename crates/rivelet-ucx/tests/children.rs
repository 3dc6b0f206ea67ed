//! Children that are forked, or that run another program. One test has the process to itself.

use std::process::Command;

use rivelet_ucx::{AsyncWorker, Context, Endpoint, EndpointOptions, Error, Outgoing};

const ID: u16 = 1;

fn descriptors_after_exec() -> Vec<u8> {
    let listing = Command::new("ls").arg("/proc/self/fd").output();
    listing.unwrap().stdout
}

fn assert_carries(from: &Endpoint, to: &AsyncWorker) {
    from.send_message(Outgoing::new(ID, "", "x"))
        .wait()
        .unwrap();
    assert_eq!(to.recv_message().wait().unwrap().id(), ID);
}

#[test]
fn child_neither_keeps_nor_harms_what_its_parent_has() {
    let before = descriptors_after_exec();
    // A worker finds what UCX has opened for a peer when it next sleeps.
    let assert_clean = || assert!((0..1000).any(|_| descriptors_after_exec() == before));
    for is_tcp in [false, true] {
        let context = match is_tcp {
            true => Context::builder().tcp("lo"),
            false => Context::builder().shared_memory(),
        };
        let context = context.build().unwrap();
        let worker = || {
            AsyncWorker::builder()
                .message_ids(ID..=ID)
                .build(&context)
                .unwrap()
        };
        let (near, far) = (worker(), worker());
        let connect = |from: &AsyncWorker, to: &AsyncWorker| {
            from.connect(&to.address().unwrap(), EndpointOptions::new())
                .unwrap()
        };
        let mut ends = vec![connect(&near, &far)];
        assert_carries(&ends[0], &far);
        assert_clean();
        ends.push(connect(&far, &near));
        assert_carries(&ends[1], &near);
        let listener = is_tcp.then(|| far.listen("127.0.0.1:0".parse().unwrap()).unwrap());
        if let Some(listener) = &listener {
            ends.push(
                near.dial(listener.local_addr(), EndpointOptions::new())
                    .unwrap(),
            );
            let request = listener.next_request().wait().unwrap();
            ends.push(request.accept(EndpointOptions::new()).unwrap());
            assert_carries(&ends[2], &far);
        }
        assert_clean();

        // SAFETY: the other threads are those of this crate and of UCX.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let errors = [
                ends[0]
                    .send_message(Outgoing::new(ID, "", "x"))
                    .wait()
                    .err(),
                far.recv_message().wait().err(),
                near.address().err(),
                Context::builder().build().err(),
            ];
            drop((ends, listener, near, far, context));
            let is_right = errors.iter().all(|it| *it == Some(Error::Inherited));
            // SAFETY: it takes only a number.
            unsafe { libc::exit((!is_right).into()) };
        }
        let mut status = -1;
        // SAFETY: it writes only `status`.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        assert_eq!(status, 0);
        assert_carries(&ends[0], &far);
        assert_carries(&ends[1], &near);
    }
}
