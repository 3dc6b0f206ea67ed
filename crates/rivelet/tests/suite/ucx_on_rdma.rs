//! What UCX does only on an RDMA device.

use std::ptr::null_mut;
use std::slice;

use rivelet::{Frozen, Message, Region, Span, Transport};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::child::is_alone;
use crate::fixture::{Link, Pair, pattern, recv};

crate::tests! {
    only_in_lab_ucx_suits_a_small_mtu_and_pins_little,
    only_in_lab_ucx_keeps_shared_memory_beside_a_port_that_fails_its_worker,
    ucx_moves_memory_that_it_cannot_pin_or_cannot_track,
    ucx_copies_under_a_locked_memory_limit,
}

const ON_RDMA: &str = "UCX_TLS=rc_verbs,ud_verbs";
const LEN: usize = 300_000;

fn ucx_pair() -> Pair {
    let pair = Link::from(Transport::Ucx).pair();
    assert!(pair.near.path().to_string().contains("rc_verbs"));
    pair
}

/// Such a port leaves UCX under 1,000 bytes for the frame beside a body.
fn only_in_lab_ucx_suits_a_small_mtu_and_pins_little(link: Link) {
    let wrapper = "PATH=$PATH:/usr/sbin:/sbin; test -n \"$RDMA_VM_ADDR\"
        ip link add small mtu 1500 up type dummy; trap 'ip link delete small' EXIT
        ip address add 203.0.113.1/24 dev small; rdma link add rxe_small type rxe netdev small
        UCX_TLS=rc_verbs,ud_verbs";
    if !is_alone(link, "only_in_lab_ucx_suits", wrapper) {
        return;
    }
    let pair = Link::from(Transport::Ucx).pair_with(|builder| builder.device("rxe_small"));
    for len in [0, 900, 1200, 1900] {
        let (header, payload) = (pattern(1, len), pattern(2, 100_000));
        pair.near
            .send(Message::new(header.clone(), payload.clone()))
            .wait()
            .unwrap();
        let message = recv(&pair.far);
        assert!(message.header() == header && message.payload() == payload);
    }
    let pinned = rivelet_core::memlock::pinned().unwrap();
    assert!(
        (1 << 20..32 << 20).contains(&pinned),
        "two workers pin {pinned} bytes"
    );
}

/// On a card the cause is a lack of shared receive queues. Here it is a completion queue that is too long.
fn only_in_lab_ucx_keeps_shared_memory_beside_a_port_that_fails_its_worker(link: Link) {
    let wrapper = "unset UCX_TLS; UCX_IB_RX_QUEUE_LEN=1000000";
    if !is_alone(link, "only_in_lab_ucx_keeps", wrapper) {
        return;
    }
    let pair = Link::from(Transport::Ucx).pair();
    assert_eq!(pair.near.path().to_string(), "ucx (posix, cma)");
    pair.near.send(pattern(1, LEN)).wait().unwrap();
    assert!(recv(&pair.far).payload() == pattern(1, LEN));
}

/// Fresh pages at an address that is always the same. rustix makes its system calls itself, so UCX
/// never learns of them.
struct Pages(usize);

impl Pages {
    fn at(address: &mut usize, bytes: &[u8]) -> Self {
        let flags = MapFlags::PRIVATE
            | if *address == 0 {
                MapFlags::empty()
            } else {
                MapFlags::FIXED
            };
        let place = null_mut::<std::ffi::c_void>().with_addr(*address);
        // SAFETY: the address is none, or that of this test's own pages, which have no owner any more.
        let start =
            unsafe { mmap_anonymous(place, LEN, ProtFlags::READ | ProtFlags::WRITE, flags) };
        *address = start.unwrap().expose_provenance();
        let mut pages = Self(*address);
        pages.as_mut().copy_from_slice(bytes);
        pages
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: they are mapped, and have one owner at a time.
        unsafe { slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.0), LEN) }
    }
}

fn ucx_moves_memory_that_it_cannot_pin_or_cannot_track(link: Link) {
    static BYTES: [u8; LEN] = [7; _];
    if !is_alone(link, "ucx_moves_memory", ON_RDMA) {
        return;
    }
    let pair = ucx_pair();
    let lease = pair.server.lend(Frozen::from_owner(&BYTES[..])).unwrap();
    assert!(*pair.client.pull(lease.token()).wait().unwrap() == BYTES);

    let (mut from, mut to) = (0, 0);
    for seed in 0..3 {
        let source = Region::new(Pages::at(&mut from, &pattern(seed, LEN)));
        let target = Region::new(Pages::at(&mut to, &[0; LEN])).into_piece();
        let lease = pair.server.lend(source.into_piece()).unwrap();
        let pulled = pair
            .client
            .pull_into(lease.token(), target, [Span::new(0, 0, LEN as u64)]);
        assert!(
            pulled.wait().unwrap().bytes().unwrap() == pattern(seed, LEN),
            "round {seed}"
        );
        lease.reclaim(crate::fixture::PATIENCE).wait().unwrap();
    }
}

/// The source and the target together are more than can be locked.
fn ucx_copies_under_a_locked_memory_limit(link: Link) {
    if !is_alone(
        link,
        "ucx_copies_under",
        &format!("ulimit -l 32768; {ON_RDMA} unshare --user"),
    ) {
        return;
    }
    let pair = ucx_pair();
    let path = pair.near.path().to_string();
    assert!(
        path.contains("bulk copied: a side has a locked-memory limit"),
        "{path}"
    );
    let lease = pair.server.lend(pattern(1, 17 << 20)).unwrap();
    assert!(*pair.client.pull(lease.token()).wait().unwrap() == pattern(1, 17 << 20));
}
