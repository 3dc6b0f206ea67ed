//! What the verbs link pins, and what it copies.

use std::time::Duration;

use rivelet::{Connection, ErrorKind, Frozen, Region, Span, Transport};
use rivelet_verbs::pinned_bytes;

use crate::child::is_alone;
use crate::fixture::{
    Link, Pair, assert_alive, assert_numbered, connect, eventually, listen, numbered, pattern, recv,
};
use crate::lab_host::{counter, shell};
use crate::shortages::Load;

crate::tests! {
    bodies_move_under_any_locked_memory_limit,
    listener_out_of_locked_memory_falls_back_until_there_is_room,
    device_without_windows_or_inline_sends_copies_no_bulk,
    pages_that_are_mapped_read_only_are_read_in_place,
    medium_buffer_is_copied_until_reuse_pays_for_pinning_it,
    only_in_lab_first_pull_from_a_large_lease_pins_one_segment,
    only_in_lab_transfers_are_one_sided,
}

pub(crate) const ALSO_ENCRYPTED: &[crate::Test] = &[(
    "connection_pins_more_than_64_kib_only_while_it_is_busy",
    connection_pins_more_than_64_kib_only_while_it_is_busy,
)];

const MIB: usize = 1 << 20;
/// What the two ends of an idle connection may pin.
const IDLE: u64 = 2 * (64 << 10);
/// Fewer copied bytes than this include no body, since none is so small. The rest are headers and the
/// rail's probes, of which a slow machine sends more.
const SMALLEST_BODY: usize = 32 << 10;

fn copied(connection: &Connection) -> usize {
    connection.stats().traffic.copied_bytes as usize
}

/// Pulls all of `bytes`, and returns how many both ends copied for that.
fn copies_for_pull(pair: &Pair, bytes: &Frozen) -> usize {
    let both = || copied(&pair.near) + copied(&pair.far);
    let (lease, before) = (pair.server.lend(bytes.clone()).unwrap(), both());
    assert!(*pair.client.pull(lease.token()).wait().unwrap() == *bytes.bytes().unwrap());
    both() - before
}

/// The usual limit pins only ranges. The lower one leaves nothing beside the two sides' rings.
fn bodies_move_under_any_locked_memory_limit(link: Link) {
    let (program, tests) = (
        std::env::current_exe().unwrap(),
        [
            "whole_leases_of_every_size",
            "spans_cross_the_pieces",
            "messages_of_every_size",
        ],
    );
    for (kib, test) in [8192, 200]
        .into_iter()
        .flat_map(|kib| tests.map(|test| (kib, test)))
    {
        let report = shell(&format!(
            "ulimit -l {kib}; unshare --user {program:?} {link}::{test}"
        ));
        assert!(report.contains("1 passed"), "{report}");
    }
}

fn listener_out_of_locked_memory_falls_back_until_there_is_room(link: Link) {
    // The second leaves room for the dialler's rings and not for the listener's.
    for kib in [280, 340] {
        let wrapper = format!("ulimit -l {kib}; unshare --user");
        if is_alone(link, "listener_out_of_locked_memory", &wrapper) {
            return run_out_of_locked_memory(link);
        }
    }
}

fn run_out_of_locked_memory(link: Link) {
    let either = link
        .builder()
        .transports([Transport::Verbs, Transport::Tcp]);
    let [client, server] = [(); 2].map(|()| either.clone().build().unwrap());
    let listener = listen(&server);
    let pairs = [(); 4].map(|()| connect(&client, &listener));
    let (verbs, tcp) = (Transport::Verbs, Transport::Tcp);
    assert_eq!(
        pairs.each_ref().map(|pair| pair.0.path().transport()),
        [verbs, verbs, tcp, tcp]
    );
    let path = pairs[3].0.path().to_string();
    assert!(
        path.contains("cannot pin") && path.contains("ulimit -l"),
        "{path}"
    );

    let refusal = link
        .endpoint()
        .connect(listener.address())
        .wait()
        .unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::NoRoute && refusal.to_string().contains("cannot pin"),
        "{refusal}"
    );
    Load::open().assert_idle();
    for (near, far) in pairs {
        assert_alive(&near, &far);
        near.close().wait().unwrap();
        far.closed().wait().unwrap();
    }
    assert_eq!(connect(&client, &listener).0.path().transport(), verbs);
}

fn connection_pins_more_than_64_kib_only_while_it_is_busy(link: Link) {
    if !is_alone(link, "connection_pins_more_than", "") {
        return;
    }
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::from_secs(6)));
    assert!((1..=IDLE).contains(&pinned_bytes()), "{}", pinned_bytes());
    for seed in 0..2 {
        eventually(|| {
            pair.near.send(pattern(seed, 3000)).wait().unwrap();
            assert!(recv(&pair.far).payload() == pattern(seed, 3000));
            pinned_bytes() > 5 * IDLE
        });
        eventually(|| pinned_bytes() <= IDLE);
    }
    assert_alive(&pair.far, &pair.near);
}

fn device_without_windows_or_inline_sends_copies_no_bulk(link: Link) {
    let wrapper = "RIVELET_TEST_LACKS=windows,inline,invalidate";
    if !is_alone(link, "device_without_windows", wrapper) {
        return;
    }
    let pair = link.pair();
    let path = pair.far.path().to_string();
    assert!(
        path.contains("bulk moved in place, without windows"),
        "{path}"
    );
    let bytes = Frozen::from(pattern(1, MIB));
    assert!(copies_for_pull(&pair, &bytes) < SMALLEST_BODY);
    assert!(copies_for_pull(&pair, &bytes.slice(..100_000)) > 200_000);
    // No key outlives its request, and so no registration of the source does.
    eventually(|| pinned_bytes() < (2 * MIB) as u64);
    let (lease, before) = (
        pair.far.lend_mut(vec![0u8; MIB]).unwrap(),
        copied(&pair.far),
    );
    (pair
        .client
        .push_from(lease.token(), bytes, [Span::whole(lease.token())])
        .wait())
    .unwrap();
    assert!(copied(&pair.far) - before < SMALLEST_BODY);
    assert!(lease.reclaim(Duration::MAX).wait().unwrap() == pattern(1, MIB));
    (0..202).for_each(|number| pair.near.send(numbered(number)).wait().unwrap());
    (0..202).for_each(|number| assert_numbered(&recv(&pair.far), number));
}

fn pages_that_are_mapped_read_only_are_read_in_place(link: Link) {
    static BYTES: [u8; 300_000] = [7; _];
    if !is_alone(link, "pages_that_are_mapped", "") {
        return;
    }
    let (pair, bytes) = (link.pair(), Frozen::from_owner(&BYTES[..]));
    for _ in 0..2 {
        assert!(copies_for_pull(&pair, &bytes) < SMALLEST_BODY);
    }
}

fn medium_buffer_is_copied_until_reuse_pays_for_pinning_it(link: Link) {
    const LEN: usize = 64 << 10;
    if !is_alone(link, "medium_buffer_is_copied", "") {
        return;
    }
    let pair = link.pair();
    let fresh = |seed| copies_for_pull(&pair, &pattern(seed, LEN).into());
    assert!((0..8).map(fresh).all(|copies| copies > 2 * LEN));

    let (lease, mut target) = (
        pair.server.lend(pattern(1, LEN)).unwrap(),
        Region::zeroed(LEN).into_piece(),
    );
    let mut were_copied = Vec::new();
    for _ in 0..10 {
        let (before, whole) = (copied(&pair.near), [Span::new(0, 0, LEN as u64)]);
        target = pair
            .client
            .pull_into(lease.token(), target, whole)
            .wait()
            .unwrap();
        assert!(target.bytes().unwrap() == pattern(1, LEN));
        were_copied.push(copied(&pair.near) - before > LEN);
    }
    assert_eq!(
        (were_copied[0], were_copied[9]),
        (true, false),
        "{were_copied:?}"
    );
}

fn only_in_lab_first_pull_from_a_large_lease_pins_one_segment(link: Link) {
    if !is_alone(link, "only_in_lab_first_pull", "") {
        return;
    }
    let pair = link.pair();
    let lease = pair
        .server
        .lend(Region::zeroed(1000 * MIB).into_piece().freeze())
        .unwrap();
    let span = [Span::new(500 * MIB as u64, 0, MIB as u64)];
    let pulled = pair
        .client
        .pull_into(lease.token(), vec![1u8; MIB], span)
        .wait()
        .unwrap();
    assert!(pulled == vec![0; MIB] && copied(&pair.near) < SMALLEST_BODY);
    assert!(
        (65..68).contains(&(pinned_bytes() >> 20)),
        "{}",
        pinned_bytes()
    );
}

fn only_in_lab_transfers_are_one_sided(link: Link) {
    const LEN: usize = 8 << 20;
    let pair = link.pair();
    let (source, target) = (
        pair.server.lend(pattern(1, LEN)).unwrap(),
        pair.server.lend_mut(vec![0u8; LEN]).unwrap(),
    );
    let before = counter("rxe0", "rdma_sends");
    let pulled = pair.client.pull(source.token()).wait().unwrap();
    pair.client
        .push_from(
            target.token(),
            Frozen::from(pulled),
            [Span::new(0, 0, LEN as u64)],
        )
        .wait()
        .unwrap();
    // Copying either would take over 1,024. Requests take under 100, and probes the more, the slower the machine is.
    let sends = counter("rxe0", "rdma_sends") - before;
    assert!(sends < 1024, "{sends}");
    for end in [&pair.near, &pair.far] {
        assert!(copied(end) < SMALLEST_BODY, "{}", copied(end));
    }
    assert!(target.reclaim(Duration::MAX).wait().unwrap() == pattern(1, LEN));
}
