//! Each fault has its own error, and gives every buffer back.

use std::time::Duration;

use rivelet_verbs::{
    Access, AsyncQueue, CompletionQueue, DeviceEvent, Domain, Error, Fault, Frozen, Kind, Memory,
    PairOptions, RemoteAddress, Work, pinned_bytes,
};

use crate::fixture::{PATIENCE, Side, connected, connected_on, device, moved, pattern, shell};

fn impatient() -> PairOptions {
    PairOptions::reliable()
        .ack_timeout(Duration::from_millis(30))
        .retries(2)
        .not_ready_retries(1)
}

/// Grants `b`'s memory, and makes sure that the device has done so.
fn grant(a: &mut Side, b: &mut Side, access: Access) -> RemoteAddress {
    let memory = b.memory(pattern(1, 100));
    let at = b.pair().grant(memory, access, 0).unwrap();
    a.post_receive(1);
    b.run(Work::send(&b""[..]));
    a.expect(Kind::Receive);
    at
}

#[test]
fn device_refuses_the_key_of_a_finished_grant() {
    for by_peer in [false, true] {
        let (mut a, mut b) = connected();
        let at = grant(&mut a, &mut b, Access::READ);
        assert_eq!(moved(&a.run(Work::read(a.zeros(100), at))), pattern(1, 100));
        b.post_receive(1);
        if by_peer {
            a.run(Work::send_with_invalidate(&b""[..], at.key));
        } else {
            b.pair().revoke(at.key).unwrap();
            b.pair().submit();
        }
        // The memory is still registered. Only the window has closed.
        let _ended = b.expect(Kind::Grant);
        let refused = a.run(Work::read(a.zeros(100), at));
        assert_eq!(refused.result, Err(Fault::RemoteKey));
        assert_eq!(refused.buffers[0].bytes().unwrap(), [0; 100]);
    }
}

#[test]
fn grant_allows_only_its_range_and_its_access() {
    type Misuse = fn(&Side, RemoteAddress) -> Work<'static>;
    let misuses: [Misuse; 3] = [
        |a, at| Work::read(a.zeros(100), at.offset(1)),
        |a, at| Work::write(a.zeros(1), at),
        |a, at| {
            Work::read(
                a.zeros(1),
                RemoteAddress {
                    key: rivelet_verbs::RemoteKey(at.key.0 ^ 0x80),
                    ..at
                },
            )
        },
    ];
    for misuse in misuses {
        let (mut a, mut b) = connected();
        let at = grant(&mut a, &mut b, Access::READ);
        b.post_receive(1);
        assert_eq!(a.run(misuse(&a, at)).result, Err(Fault::RemoteKey));
        let (cause, returned) = b.until_stopped();
        assert_eq!(cause, Fault::RefusedPeer);
        assert_eq!(returned[1].buffers[0].bytes().unwrap(), pattern(1, 100));
    }
}

#[test]
fn flushed_work_comes_back_in_order_after_the_work_that_failed() {
    let (mut a, b) = connected();
    let open = b.queue.domain().open(vec![0u8; 10], Access::WRITE).unwrap();
    a.post_receive(7);
    for (token, offset) in [(1, 0), (2, 11), (3, 0), (4, 0)] {
        let work = Work::write(a.zeros(token), open.remote().offset(offset));
        a.pair()
            .stage(work.token(token as u64).quiet(true))
            .unwrap();
    }
    a.pair().submit();
    let (cause, returned) = a.until_stopped();
    let seen = Vec::from_iter(
        returned
            .iter()
            .map(|done| (done.token, done.result.err(), done.buffers[0].len())),
    );
    let flushed = Some(Fault::Flushed);
    assert_eq!(
        seen,
        [
            (1, None, 1),
            (2, Some(cause), 2),
            (3, flushed, 3),
            (4, flushed, 4),
            (0, flushed, 7)
        ]
    );
    let work = Work::send(a.zeros(5));
    let refused = a.pair().post(work).unwrap_err();
    assert!(matches!(refused.error(), Error::Stopped(Fault::RemoteKey)));
    assert_eq!(refused.into_inner()[0].len(), 5);
}

#[test]
fn missing_peer_missing_receive_and_short_receive_are_told_apart() {
    let (mut a, b) = connected_on(&device(), impatient());
    drop(b);
    assert_eq!(
        a.run(Work::send(&b"x"[..])).result,
        Err(Fault::RetriesExhausted)
    );

    let (mut a, _b) = connected_on(&device(), impatient().retries(7));
    assert_eq!(
        a.run(Work::send(&b"x"[..])).result,
        Err(Fault::ReceiverNotReady)
    );

    let (mut a, mut b) = connected();
    b.post_receive(1);
    assert_eq!(
        a.run(Work::send(&b"xy"[..])).result,
        Err(Fault::RemoteRefusal)
    );
    // Soft-RoCE gives the receiver only a general status.
    assert!(matches!(
        b.until_stopped().0,
        Fault::TooLong | Fault::Other { status: 2, .. }
    ));
}

#[test]
fn senseless_calls_are_refused_and_harm_nothing() {
    let (mut a, mut b) = connected_on(&device(), PairOptions::reliable().receive_depth(1));
    let at = RemoteAddress {
        key: rivelet_verbs::RemoteKey(1),
        address: 4,
    };
    let frozen = || {
        a.queue
            .domain()
            .register(Frozen::from(vec![0u8; 8]))
            .unwrap()
    };
    let (target, granted) = (frozen(), frozen());
    let cases = [
        (Work::send(b.zeros(1)), "another protection domain"),
        (Work::read(target, at), "frozen memory"),
        (Work::send(&[0; 5000][..]), "too many to go inline"),
        (Work::send(a.zeros(2).split(1)), "scatter list is longer"),
        (Work::fetch_and_add(a.zeros(8), at, 1), "multiple of 8"),
    ];
    for (work, words) in cases {
        let error = a.pair().post(work).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert!(a.pair().grant(granted, Access::WRITE, 0).is_err());
    assert!(a.queue.domain().register(Vec::new()).is_err() && a.queue.pair(b.id).is_err());
    assert!(
        a.queue
            .create_pair(PairOptions::reliable().send_depth(1000))
            .is_err()
    );
    assert!(
        a.queue
            .create_pair(PairOptions::reliable().retries(8))
            .is_err()
    );
    let mut lone = Side::on(&device(), PairOptions::reliable().gid_index(250));
    assert!(lone.pair().post(Work::send(&b""[..])).is_err());
    assert!(matches!(
        lone.pair().address(),
        Err(Error::UnknownGid { .. })
    ));

    b.post_receive(1);
    let second = b.zeros(1);
    assert_eq!(
        b.pair().post_receive(second, 0).unwrap_err().to_string(),
        "the receive queue is full"
    );
    a.run(Work::send(&b"k"[..]));
    assert_eq!(moved(&b.expect(Kind::Receive)), b"k");
}

#[test]
fn low_locked_memory_limit_is_named_and_cached_memory_leaves_room() {
    // Other tests leak pinned memory. In a user namespace, not even root is exempt.
    if std::env::var_os("IS_LIMITED").is_none() {
        let (program, test) = (std::env::current_exe().unwrap(), "low_locked_memory_limit");
        let report = shell(&format!(
            "ulimit -l 1024; IS_LIMITED=1 unshare --map-root-user {program:?} {test}"
        ));
        return assert!(report.contains("1 passed"), "{report}");
    }
    let domain = Domain::new(&device()).unwrap();
    let refused = domain.register(pattern(1, 2 << 20)).unwrap_err();
    let expected =
        "cannot pin 2097152 bytes: the locked-memory limit is 1048576; raise it with `ulimit -l`";
    assert!(refused.to_string().starts_with(expected), "{refused}");
    let Memory::Piece(whole) = refused.into_inner() else {
        panic!()
    };
    let whole = whole.freeze();
    assert!(whole.bytes().unwrap() == pattern(1, 2 << 20));

    let parts =
        Vec::from_iter((0..20).map_while(|_| domain.register_cached(whole.slice(..100_000)).ok()));
    assert!((3..=5).contains(&parts.len()), "{}", parts.len());
    domain.register(vec![0; 400_000]).unwrap();
}

#[test]
fn dropped_registration_counts_for_nothing_at_the_limit() {
    if std::env::var_os("IS_LIMITED").is_none() {
        let (program, test) = (std::env::current_exe().unwrap(), "dropped_registration");
        let report = shell(&format!(
            "ulimit -l 1024; IS_LIMITED=1 unshare --map-root-user {program:?} {test}"
        ));
        return assert!(report.contains("1 passed"), "{report}");
    }
    let domain = Domain::new(&device()).unwrap();
    let driven = AsyncQueue::new(CompletionQueue::new(&domain, 16).unwrap()).unwrap();
    // The limit has room for one of these.
    let register = || domain.register(vec![0; 600_000]).unwrap();
    let under_lock = |_: &mut CompletionQueue| {
        drop(register());
        drop(register());
        std::thread::scope(|scope| drop(scope.spawn(register).join().unwrap()));
    };
    driven.with(under_lock).unwrap();
    assert_eq!(pinned_bytes(), 0);
}

mod only_in_lab {
    use rivelet_verbs::Device;

    use super::*;
    use crate::fixture::eventually;

    /// A device that lives for one test. Its removal waits for its users, so it is dropped last.
    struct Spare(Option<std::thread::JoinHandle<String>>);

    impl Spare {
        fn new() -> (Self, Device) {
            assert!(
                std::env::var_os("RDMA_VM_ADDR").is_some(),
                "this changes the machine's devices"
            );
            shell("ip link add spare type dummy; ip address add 203.0.113.1/24 dev spare; ip link set spare up
                   rdma link add rxe_spare type rxe netdev spare");
            (Self(None), Device::open("rxe_spare").unwrap())
        }

        fn remove(&mut self) {
            self.0
                .get_or_insert_with(|| std::thread::spawn(|| shell("ip link delete spare")));
            eventually(|| Device::open("rxe_spare").err());
        }
    }

    impl Drop for Spare {
        fn drop(&mut self) {
            self.remove();
            self.0.take().unwrap().join().unwrap();
        }
    }

    /// Keeps writes going while `harm` is done, and returns why they stop. Every buffer must come back.
    fn under_load(device: &Device, harm: impl FnOnce()) -> Fault {
        let (mut a, b) = connected_on(device, PairOptions::reliable());
        let open = b
            .queue
            .domain()
            .open(vec![0u8; 1 << 16], Access::WRITE)
            .unwrap();
        let (mut idle, at) = (a.zeros(4 << 16).split(1 << 16), open.remote());
        std::thread::scope(|scope| {
            let writer = scope.spawn(move || {
                loop {
                    for buffer in std::mem::take(&mut idle) {
                        idle.extend(
                            a.pair()
                                .post(Work::write(buffer, at))
                                .err()
                                .and_then(|refused| refused.into_inner().pop()),
                        );
                    }
                    let mut done = a.next();
                    idle.extend(done.buffers.pop());
                    if done.kind == Kind::Stopped {
                        assert_eq!(idle.len(), 4);
                        return done.result.unwrap_err();
                    }
                }
            });
            harm();
            writer.join().unwrap()
        })
    }

    #[test]
    fn port_that_goes_down_says_so_in_work_events_and_new_pairs() {
        let (_spare, device) = Spare::new();
        assert_eq!(
            under_load(&device, || drop(shell(
                "ip link set spare down; ip address flush spare"
            ))),
            Fault::PortDown
        );
        while device.next_event(PATIENCE).unwrap().unwrap() != DeviceEvent::PortDown(1) {}
        let mut queue = CompletionQueue::new(&Domain::new(&device).unwrap(), 256).unwrap();
        let error = queue
            .create_pair(PairOptions::reliable())
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("port rxe_spare:1 is down; check its cable"),
            "{error}"
        );
        shell("ip link set spare up");
        while device.next_event(PATIENCE).unwrap().unwrap() != DeviceEvent::PortUp(1) {}
        while device.next_event(Duration::ZERO).unwrap().is_some() {}
    }

    #[test]
    fn cached_registration_lets_go_of_a_removed_device_that_nothing_uses() {
        let (mut spare, device) = Spare::new();
        let region = Frozen::from(vec![0; 1 << 20]);
        let domain = Domain::shared(&device).unwrap();
        drop(domain.register_cached(region.clone()).unwrap());
        drop((domain, device));
        spare.remove();
        eventually(|| {
            Domain::shared_on("rxe0").unwrap();
            spare.0.as_ref().unwrap().is_finished().then_some(())
        });
    }

    #[test]
    fn device_that_is_removed_under_load_says_so() {
        let (mut spare, device) = Spare::new();
        assert_eq!(under_load(&device, || spare.remove()), Fault::DeviceRemoved);
        assert!(matches!(Domain::new(&device), Err(Error::DeviceRemoved(_))));
    }
}
