//! What holds on each link that needs both processes to be on one host.

use std::time::Duration;

use rivelet::{ErrorKind, Transport};

use crate::child::Child;
use crate::executor::Resolve;
use crate::fixture::{Link, listen};

crate::tests! {
    idle_peer_that_dialled_rudp_is_seen_to_die,
}

fn idle_peer_that_dialled_rudp_is_seen_to_die(link: Link) {
    let server = link.builder().transports([link.transport, Transport::Rudp]);
    let listener = listen(&server.liveness_timeout(Duration::MAX).build().unwrap());
    let (mut child, far) = Child::client(link, "idle-dialling-rudp", &listener);
    assert_eq!(far.path().transport(), link.transport);
    child.kill();
    assert_eq!(
        far.closed().resolve().unwrap_err().kind(),
        ErrorKind::Disconnected
    );
}
