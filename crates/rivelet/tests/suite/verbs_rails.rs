//! A connection on RDMA that loses its devices, or the socket beside them.

use std::thread;
use std::time::Instant;

use rivelet::{Connection, Reason, Span, Transport};

use crate::fixture::{Link, PATIENCE, accept, assert_alive, eventually, listen, pattern};
use crate::lab_host::shell;
use crate::relay::Relay;

crate::tests! {
    only_in_lab_transfer_outlives_the_removal_of_each_device_and_of_both,
}

pub(crate) const ALSO_ENCRYPTED: &[crate::Test] = &[(
    "close_and_abort_reach_the_peer_after_the_socket_is_lost",
    close_and_abort_reach_the_peer_after_the_socket_is_lost,
)];

const LEN: usize = 6 << 20;

fn add(number: usize) {
    shell(&format!(
        "test -n \"$RDMA_VM_ADDR\"; ip link add rail{number} up type dummy
         ip address add 198.18.{number}.1/24 dev rail{number}
         rdma link add rxe_rail{number} type rxe netdev rail{number}"
    ));
}

/// It ends only when the endpoints have let go of the device.
fn remove(number: usize) -> thread::JoinHandle<String> {
    thread::spawn(move || shell(&format!("ip link delete rail{number}")))
}

/// The ports, or else the transports, of the active rails that have brought bulk.
fn in_use(connection: &Connection) -> Vec<String> {
    let rails = connection.rails().into_iter();
    let lanes = rails
        .filter(|it| it.is_active && it.bytes_received > 1 << 16)
        .map(|it| it.lane);
    let mut names =
        Vec::from_iter(lanes.map(|it| it.details().first().cloned().unwrap_or(it.to_string())));
    names.sort();
    names
}

fn only_in_lab_transfer_outlives_the_removal_of_each_device_and_of_both(link: Link) {
    (0..2).for_each(add);
    let pair = link.pair_with(|builder| {
        let builder = builder.transports([Transport::Verbs, Transport::Tcp]);
        builder
            .device("rxe_rail0, rxe_rail1")
            .liveness_timeout(PATIENCE)
            // The emulated processor takes seconds to encrypt bulk for TCP, and a join waits behind that.
            .connect_timeout(PATIENCE)
    });
    let lease = pair.server.lend(pattern(1, LEN)).unwrap();
    let written = pair.client.lend_mut(vec![0u8; LEN]).unwrap();
    let mut rounds = 0;
    let mut transfer_until = |expected: &[&str], removed: Option<usize>| {
        let (mut removal, deadline) = (None, Instant::now() + PATIENCE);
        loop {
            rounds += 1;
            let (pull, whole) = (
                pair.client.pull(lease.token()),
                [Span::new(0, 0, LEN as u64)],
            );
            let push = pair
                .server
                .push_from(written.token(), pattern(rounds, LEN), whole);
            removal = removal.take().or_else(|| removed.map(remove));
            assert!(pull.wait().unwrap() == pattern(1, LEN));
            push.wait().unwrap();
            assert_alive(&pair.near, &pair.far);
            let found = in_use(&pair.near);
            if found == expected {
                break;
            }
            assert!(
                Instant::now() < deadline,
                "it uses {found:?}, not {expected:?}"
            );
        }
        removal.map(|it| it.join().unwrap());
    };
    let [first, second] = ["rxe_rail0:1", "rxe_rail1:1"];
    transfer_until(&[first, second], None);
    transfer_until(&[second], Some(0));
    add(0);
    transfer_until(&[first, second], None);
    transfer_until(&[first], Some(1));
    // Trust covers only the transport that the connection opened on.
    transfer_until(&["tcp, encrypted"], Some(0));
    assert!(written.reclaim(PATIENCE).wait().unwrap() == pattern(rounds, LEN));
    assert_eq!(pair.far.live_path().transport(), Transport::Tcp);
    eventually(|| pair.near.stats().traffic.failovers >= 3);
    pair.near.close().wait().unwrap();
}

fn close_and_abort_reach_the_peer_after_the_socket_is_lost(link: Link) {
    let builder = (link.builder()).transports([Transport::Verbs, Transport::Tcp]);
    let [client, server] = [(); 2].map(|()| builder.clone().build().unwrap());
    let (listener, reason) = (listen(&server), Reason::new(7, "done"));
    for (leaver, aborts) in [(0, false), (1, false), (0, true), (1, true)] {
        let relay = Relay::new(link, listener.local_addr());
        let ends = [
            client.connect(relay.address).wait().unwrap(),
            accept(&listener),
        ];
        relay.cut();
        eventually(|| ends.iter().all(|end| end.rails().len() == 1));
        assert_alive(&ends[0], &ends[1]);

        let (leaver, other) = (&ends[leaver], &ends[1 - leaver]);
        if aborts {
            leaver.abort(reason.clone());
            let error = other.closed().wait().unwrap_err();
            assert_eq!(error.reason(), Some(&reason), "{error}");
        } else {
            leaver.close_with(reason.clone()).wait().unwrap();
            assert_eq!(other.closed().wait().unwrap(), reason);
        }
    }
}
