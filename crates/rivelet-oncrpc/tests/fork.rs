//! A forked child of a requester and a responder. One test has the process to itself.

use rivelet_oncrpc::{Builder, CallHeader, ErrorKind, Status, Transport};

#[test]
fn child_gets_errors_and_its_drops_harm_nothing() {
    let builder = Builder::new(Transport::Tcp);
    let responder = builder.listen("127.0.0.1:0").unwrap();
    let requester = builder.connect(responder.local_addr()).unwrap();
    let requester = requester.wait().unwrap();
    let request = || requester.request(&CallHeader::new(1, 1, 0), &[]).unwrap();
    let response = requester.call(request());
    let call = responder.next_call().wait().unwrap();

    // SAFETY: the other threads are this crate's own.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let errors = [
            requester.call(request()).wait().err(),
            responder.next_call().wait().err(),
            call.reply_status(Status::SystemError).err(),
        ];
        drop((response, requester, responder));
        let kinds = errors.map(|error| error.map(|error| error.kind()));
        // SAFETY: it takes only a number.
        unsafe { libc::_exit((kinds != [Some(ErrorKind::Invalid); 3]).into()) };
    }
    let mut status = -1;
    // SAFETY: it writes only `status`.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    assert_eq!(status, 0);
    call.reply_status(Status::Success).unwrap();
    assert_eq!(response.wait().unwrap().results().unwrap(), b"");
    builder
        .connect(responder.local_addr())
        .unwrap()
        .wait()
        .unwrap();
}
