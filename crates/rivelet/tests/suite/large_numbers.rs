//! The default budget, and so many waiters that work which grew with their square would hang.
//!
//! The link plays no part in these, so they run on one.

use rivelet::{Buffer, LeaseEnd, Span};

use crate::child::{Child, is_alone};
use crate::executor::Resolve;
use crate::fixture::{Link, accept, begun, listen, recv};

crate::tests! {
    unaccepted_clients_cannot_fill_a_server_with_default_settings,
    half_a_million_queued_pulls_can_be_given_up,
    half_a_million_waiters_can_be_woken_or_dropped,
}

const MANY: usize = 500_000;

fn unaccepted_clients_cannot_fill_a_server_with_default_settings(link: Link) {
    // With an arena for each thread, the allocator alone would map more than this.
    let capped = "ulimit -v 800000; MALLOC_ARENA_MAX=1 exec";
    if !is_alone(link, "unaccepted_clients", capped) {
        return;
    }
    let (client, server) = (link.endpoint(), link.endpoint());
    let (listener, largest) = (listen(&server), Buffer::from(vec![7; 64 << 20]));
    let clients = [(); 24].map(|()| {
        let near = client.connect(listener.address()).resolve().unwrap();
        near.send(largest.clone()).resolve().unwrap();
        near.ping().resolve().unwrap();
        near
    });
    assert!(server.stats().receive_budget_bytes <= 256 << 20);
    for far in clients.each_ref().map(|_| accept(&listener)).iter().rev() {
        assert!(recv(far).payload() == &*largest);
    }
}

fn half_a_million_queued_pulls_can_be_given_up(link: Link) {
    let server = link.builder().liveness_timeout(std::time::Duration::MAX);
    let server = server.build().unwrap();
    let (owner, far) = Child::client(link, "lend", &listen(&server));
    let token = rivelet::LeaseToken::from_bytes(recv(&far).payload()).unwrap();
    owner.stop();
    let pull = |_| server.pull_into(&token, vec![0u8], [Span::new(0, 0, 1)]);
    drop(Vec::from_iter((0..MANY).map(pull)));
    owner.resume();
    pull(0).resolve().unwrap();
    assert!(far.stats().traffic.transfer_bytes_received < 2000);
}

fn half_a_million_waiters_can_be_woken_or_dropped(link: Link) {
    let pair = link.pair_with(|builder| builder.spin(std::time::Duration::ZERO));
    let lease = pair.far.lend(vec![0u8]).unwrap();
    let [woken, dropped] =
        [(); 2].map(|()| Vec::from_iter((0..MANY / 2).map(|_| begun(lease.ended()))));
    drop(dropped);
    pair.client.release(lease.token()).resolve().unwrap();
    assert!(woken.into_iter().all(|it| it.wait() == LeaseEnd::Released));

    drop(Vec::from_iter((0..MANY).map(|_| begun(pair.far.recv()))));
    crate::fixture::assert_alive(&pair.near, &pair.far);
}
