//! Every kind of work, when it goes well.

use std::time::Duration;

use rivelet_verbs::{
    Access, AsyncQueue, CompletionQueue, Domain, Kind, Memory, PairOptions, Region, Work,
};

use crate::fixture::{
    PATIENCE, Side, connected, connected_on, device, join, moved, path_to_self, pattern,
};

#[test]
fn messages_of_every_size_arrive_inline_or_registered() {
    let (mut a, mut b) = connected();
    let most_inline = a.pair().max_inline();
    for len in [0, 1, most_inline, most_inline + 1, 4097, 300_001] {
        let bytes = pattern(1, len);
        b.post_receive(len + 1);
        let work = if len <= most_inline {
            Work::send(&bytes[..])
        } else {
            Work::send(a.memory(&*bytes))
        };
        let sent = a.run(work.token(9));
        assert_eq!(
            (sent.kind, sent.token, sent.result, sent.len),
            (Kind::Send, 9, Ok(()), len)
        );
        let received = b.expect(Kind::Receive);
        assert!(
            moved(&received) == bytes && received.immediate.is_none(),
            "{len}"
        );
    }
}

#[test]
fn scatter_lists_gather_and_scatter_and_skip_empty_buffers() {
    let (mut a, mut b) = connected();
    let targets = b.zeros(9000).split(3000);
    b.pair().post_receive(targets, 0).unwrap();
    let mut sources = a.memory(pattern(1, 12_000)).split(4000);
    sources[1].set_len(0);
    assert_eq!(
        a.run(Work::send_with_immediate(sources, 0x0102_0304))
            .buffers
            .len(),
        3
    );
    let (received, whole) = (b.expect(Kind::Receive), pattern(1, 12_000));
    assert!(moved(&received) == [&whole[..4000], &whole[8000..]].concat());
    assert_eq!(received.immediate, Some(0x0102_0304));
}

#[test]
fn peer_reads_writes_and_adds_through_a_grant() {
    let (mut a, mut b) = connected();
    let mut expected = pattern(1, 100_000);
    let memory = b.memory(&*expected);
    let at = b
        .pair()
        .grant(memory, Access::READ | Access::WRITE | Access::ATOMIC, 7)
        .unwrap();
    // The message follows the grant, as one that told the peer of it would.
    a.post_receive(1);
    assert_eq!(b.run(Work::send(&b""[..])).result, Ok(()));
    a.expect(Kind::Receive);

    assert!(
        moved(&a.run(Work::read(a.zeros(90_000).split(30_000), at.offset(5))))
            == expected[5..90_005]
    );
    assert_eq!(
        a.run(Work::write(a.memory(pattern(2, 50_000)), at.offset(16)))
            .result,
        Ok(())
    );
    expected[16..50_016].copy_from_slice(&pattern(2, 50_000));
    b.post_receive(1);
    assert_eq!(
        a.run(Work::write_with_immediate(&40u64.to_ne_bytes()[..], at, 77))
            .kind,
        Kind::Write
    );
    let told = b.expect(Kind::Written);
    assert_eq!((told.immediate, told.len), (Some(77), 8));

    assert_eq!(
        moved(&a.run(Work::fetch_and_add(a.zeros(8), at, 2))),
        40u64.to_ne_bytes()
    );
    assert_eq!(
        moved(&a.run(Work::compare_and_swap(a.zeros(8), at, 41, 0))),
        42u64.to_ne_bytes()
    );
    assert_eq!(
        moved(&a.run(Work::compare_and_swap(a.zeros(8), at, 42, 5))),
        42u64.to_ne_bytes()
    );
    expected[..8].copy_from_slice(&5u64.to_ne_bytes());

    b.pair().revoke(at.key).unwrap();
    b.pair().submit();
    let ended = b.expect(Kind::Grant);
    assert!(ended.token == 7 && ended.buffers[0].bytes().unwrap() == expected);
}

#[test]
fn send_with_invalidate_ends_the_grant_and_its_window_is_reused() {
    let (mut a, mut b) = connected_on(&device(), PairOptions::reliable().max_grants(1));
    let mut memory = b.zeros(64);
    for round in 0..300 {
        let at = b.pair().grant(memory, Access::WRITE, round).unwrap();
        a.post_receive(1);
        b.post_receive(1);
        b.run(Work::send(&b""[..]));
        a.expect(Kind::Receive);
        a.pair()
            .stage(Work::write(&round.to_le_bytes()[..], at).quiet(true))
            .unwrap();
        assert_eq!(
            a.run(Work::send_with_invalidate(&b"!"[..], at.key)).kind,
            Kind::Write
        );
        a.expect(Kind::Send);
        let mut ended = b.expect(Kind::Grant);
        assert_eq!(moved(&b.expect(Kind::Receive)), b"!");
        memory = ended.buffers.pop().unwrap();
        assert_eq!(
            (ended.token, &memory.bytes().unwrap()[..8]),
            (round, &round.to_le_bytes()[..])
        );
        b.pair().revoke(at.key).unwrap();
    }
}

#[test]
fn pages_that_are_mapped_read_only_can_be_sent_and_opened_but_not_granted() {
    static BYTES: [u8; 20_000] = [7; _];
    let (mut a, mut b) = connected();
    let (domain, bytes) = (
        b.queue.domain().clone(),
        rivelet_core::Frozen::from_owner(&BYTES[..]),
    );
    for _ in 0..2 {
        let refusal = domain.register_for_grant(bytes.clone()).unwrap_err();
        assert!(
            refusal.to_string().contains("mapped read-only"),
            "{refusal}"
        );
    }
    let memory = domain.register_cached(bytes.clone()).unwrap();
    let memory = b
        .pair()
        .grant(memory, Access::READ, 0)
        .unwrap_err()
        .into_inner();
    a.post_receive(BYTES.len());
    assert_eq!(b.run(Work::send(memory)).result, Ok(()));
    assert!(moved(&a.expect(Kind::Receive)) == BYTES);

    let open = domain.open(bytes, Access::READ).unwrap();
    assert!(moved(&a.run(Work::read(a.zeros(BYTES.len()), open.remote()))) == BYTES);
}

#[test]
fn open_region_serves_peers_until_it_is_closed() {
    let (mut a, b) = connected();
    let open = b.queue.domain().open(vec![0u8; 10], Access::WRITE).unwrap();
    assert_eq!(
        a.run(Work::write(&b"abc"[..], open.remote().offset(7)))
            .result,
        Ok(())
    );
    let at = open.remote();
    let Memory::Piece(piece) = open.close().unwrap() else {
        panic!()
    };
    assert_eq!(
        a.run(Work::write(&b"xyz"[..], at)).result,
        Err(rivelet_verbs::Fault::RemoteKey)
    );
    assert_eq!(piece.bytes().unwrap(), b"\0\0\0\0\0\0\0abc");
}

#[test]
fn quiet_work_is_reported_in_order_and_never_fills_the_queue() {
    let (mut a, b) = connected_on(&device(), PairOptions::reliable().send_depth(16));
    let open = b.queue.domain().open(vec![0u8; 1], Access::WRITE).unwrap();
    let mut tokens = Vec::new();
    for token in 0..200 {
        while a.pair().send_room() == 0 {
            a.pair().submit();
            tokens.push(a.expect(Kind::Write).token);
        }
        a.pair()
            .stage(
                Work::write(&[1][..], open.remote())
                    .token(token)
                    .quiet(token < 199),
            )
            .unwrap();
    }
    a.pair().submit();
    while tokens.len() < 200 {
        tokens.push(a.expect(Kind::Write).token);
    }
    assert_eq!(tokens, Vec::from_iter(0..200));
    assert!(a.queue.wait(Duration::from_millis(50)).is_none());
}

#[test]
fn shared_queue_serves_several_pairs_and_outlives_one() {
    let domain = Domain::new(&device()).unwrap();
    let mut server = CompletionQueue::new(&domain, 300).unwrap();
    let shared = server.create_shared_queue(3, 1).unwrap();
    for (token, buffer) in (0..).zip(domain.register(Region::zeroed(30)).unwrap().split(10)) {
        server.post_shared_receive(shared, buffer, token).unwrap();
    }
    let [(first, mut a), (second, mut b)] = [(); 2].map(|()| {
        let id = server
            .create_pair(PairOptions::reliable().shared_queue(shared))
            .unwrap();
        let mut client = Side::on(&device(), PairOptions::reliable());
        join(server.pair(id).unwrap(), client.pair());
        (id, client)
    });
    let hear = |server: &mut CompletionQueue, from: &mut Side, text: &[u8]| {
        from.run(Work::send(text));
        let received = server.wait(PATIENCE).unwrap();
        assert_eq!(moved(&received), text);
        (received.pair, received.token)
    };
    assert_eq!(hear(&mut server, &mut b, b"one"), (second, 0));
    assert_eq!(hear(&mut server, &mut a, b"two"), (first, 1));
    server.pair(first).unwrap().close();
    assert_eq!(server.poll().unwrap().kind, Kind::Stopped);
    assert_eq!(hear(&mut server, &mut b, b"three"), (second, 2));
}

#[test]
fn datagram_names_its_sender_and_needs_the_queue_key() {
    let [mut a, mut b] = [(); 2].map(|()| Side::on(&device(), PairOptions::datagram(0x1234)));
    let handle = a
        .queue
        .domain()
        .address_handle(path_to_self().attributes())
        .unwrap();
    b.post_receive(1040);
    let to = b.pair().number();
    assert_eq!(
        a.run(Work::send_to(&b"lost"[..], &handle, to, 0x4321))
            .result,
        Ok(())
    );
    let work = Work::send_to(a.memory(pattern(1, 1000)), &handle, to, 0x1234);
    drop(handle);
    a.run(work);
    let received = b.expect(Kind::Receive);
    assert!(moved(&received)[40..] == pattern(1, 1000));
    assert_eq!(received.sender, Some(a.pair().number()));
}

#[test]
fn region_is_registered_once_in_the_shared_domain() {
    let pinned_kib = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmPin:"))
            .unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let before = pinned_kib();
    let pieces = Region::zeroed(1 << 20).split(1 << 16).into_iter();
    let register = |piece| {
        Domain::shared(&device())
            .unwrap()
            .register_cached(piece)
            .unwrap()
            .into_memory()
    };
    let pieces = Vec::from_iter(pieces.map(register));
    assert!(
        (1024..1200).contains(&(pinned_kib() - before)),
        "{}",
        pinned_kib()
    );
    drop(pieces);
    assert_eq!(pinned_kib(), before);
}

#[test]
fn futures_finish_from_other_threads() {
    let (a, b) = connected();
    let [near, far] = [a.queue, b.queue].map(|queue| AsyncQueue::new(queue).unwrap());
    let memory = |driven: &AsyncQueue, bytes: Vec<u8>| {
        driven
            .with(|queue| queue.domain().register(bytes).unwrap())
            .unwrap()
    };
    let (at, ended) = far
        .grant(b.id, memory(&far, pattern(1, 5000)), Access::READ)
        .unwrap();
    let mut arrival = near.receive(a.id, memory(&near, vec![0; 10])).unwrap();
    assert!(arrival.wait_timeout(Duration::from_millis(20)).is_none());
    let waiter = std::thread::spawn(|| arrival.wait());
    far.post(b.id, Work::send(&b"ready"[..]))
        .unwrap()
        .wait()
        .result
        .unwrap();
    assert_eq!(moved(&waiter.join().unwrap()), b"ready");

    let mut read = near
        .post(a.id, Work::read(memory(&near, vec![0; 5000]), at))
        .unwrap();
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    let read =
        crate::fixture::eventually(|| match std::pin::Pin::new(&mut read).poll(&mut context) {
            std::task::Poll::Ready(read) => Some(read),
            std::task::Poll::Pending => None,
        });
    assert!(moved(&read) == pattern(1, 5000));
    far.with(|queue| queue.pair(b.id).unwrap().close()).unwrap();
    assert_eq!(ended.wait().buffers.len(), 1);
}
