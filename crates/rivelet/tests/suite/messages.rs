//! Order, credit and limits.

use std::thread;

use bytes::Bytes;
use rivelet::{Buffer, ErrorKind, Message, Span};

use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, assert_alive, assert_numbered, eventually, numbered, pattern, recv,
};

crate::tests! {
    messages_of_every_size_arrive_whole,
    parts_arrive_as_one_payload,
    batches_stop_at_the_window_and_keep_their_order,
    many_messages_arrive_once_and_in_order,
    sent_and_fed_messages_need_no_further_call,
    message_over_the_limit_is_given_back,
    slow_receiver_holds_the_sender_back,
    largest_message_passes_a_small_window,
    two_senders_that_also_receive_never_deadlock,
    dropped_futures_lose_and_repeat_nothing,
    held_messages_never_stall_the_link,
    control_and_bulk_flow_while_nobody_reads,
    small_message_passes_a_large_transfer,
    many_threads_share_one_connection,
}

fn messages_of_every_size_arrive_whole(link: Link) {
    let pair = link.pair();
    let sizes = [
        0,
        1,
        32,
        33,
        95,
        96,
        4095,
        4096,
        8179,
        8180,
        8181,
        16_383,
        16_384,
        100_000,
        1 << 20,
        (1 << 20) + 1,
        9_000_001,
    ];
    for (tag, len) in (0..).zip(sizes) {
        for header_len in [0, 5, Message::MAX_HEADER] {
            let (header, payload) = (pattern(1, header_len), pattern(tag.into(), len));
            pair.near
                .send(
                    Message::new(&header[..], &payload[..])
                        .with_tag(tag)
                        .with_id(9),
                )
                .resolve()
                .unwrap();
            let message = recv(&pair.far);
            assert_eq!(
                (message.tag(), message.id(), message.header()),
                (tag, 0, &header[..])
            );
            let bytes = Bytes::from(message.into_payload());
            assert!(bytes == payload, "{len} bytes were changed");
        }
    }
}

fn parts_arrive_as_one_payload(link: Link) {
    let pair = link.pair();
    for lens in [
        &[3, 0, 5][..],
        &[10, 300_000, 0, 7, 2_000_000, 9000, 0],
        &[50; 2000],
    ] {
        let parts = Vec::from_iter((0..).zip(lens).map(|(seed, &len)| pattern(seed, len)));
        let message = parts
            .iter()
            .cloned()
            .fold(Message::default(), Message::with_part);
        assert!(message.clone().into_payload() == parts.concat());
        pair.near.send(message).resolve().unwrap();
        assert!(recv(&pair.far).payload() == parts.concat());
    }
}

fn many_messages_arrive_once_and_in_order(link: Link) {
    let pair = link.pair();
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..60_000 {
                let send = if number / 1000 % 2 == 0 {
                    pair.near.send(numbered(number))
                } else {
                    pair.near.feed(numbered(number))
                };
                send.resolve().unwrap();
            }
            pair.near.flush().resolve().unwrap();
            pair.near.finish().resolve().unwrap();
        });
        (0..60_000).for_each(|number| assert_numbered(&recv(&pair.far), number));
        assert!(pair.far.recv().resolve().unwrap().is_none());
    });
}

fn sent_and_fed_messages_need_no_further_call(link: Link) {
    let pair = link.pair();
    // More than any link takes at once, with nobody receiving yet.
    (0..3000).for_each(|number| pair.near.send(numbered(number)).resolve().unwrap());
    pair.near.send(pattern(1, 30 << 20)).resolve().unwrap();
    (0..3000).for_each(|number| assert_numbered(&recv(&pair.far), number));
    assert!(recv(&pair.far).payload() == pattern(1, 30 << 20));
    pair.near.feed("fed").resolve().unwrap();
    assert_eq!(recv(&pair.far).payload(), b"fed");
}

fn message_over_the_limit_is_given_back(link: Link) {
    let pair = link.pair_with(|builder| builder.max_message(10_000));
    let refused = pair
        .near
        .send(Message::new("h", pattern(1, 10_000)).with_id(7))
        .resolve()
        .unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::TooLarge);
    assert_eq!(
        refused.to_string(),
        "a message of 10001 bytes is over this connection's limit of 10000"
    );
    let message = refused.into_inner().unwrap();
    assert_eq!(
        (message.id(), message.payload()),
        (7, &pattern(1, 10_000)[..])
    );
    let refused = pair
        .near
        .try_send(Message::new(pattern(1, 4097), ""))
        .unwrap_err();
    assert_eq!(
        refused.to_string(),
        "a header of 4097 bytes is over this connection's limit of 4096"
    );
    assert_alive(&pair.near, &pair.far);
}

fn slow_receiver_holds_the_sender_back(link: Link) {
    // First the window in messages is the tighter, then that in bytes.
    for (len, fit) in [(1, 40), (10_000, 10)] {
        let pair = link.pair_with(|builder| builder.window_messages(40).window_bytes(100_000));
        assert_eq!(
            pair.far.try_recv().unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
        (0..fit).for_each(|number| pair.near.try_send(vec![number; len]).unwrap());
        let refused = pair.near.try_send(vec![fit; len]).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::WouldBlock);
        let mut waiting = pair.near.send(refused.into_inner().unwrap());
        assert!(waiting.wait_timeout(MOMENT).is_none());
        (0..fit).for_each(|number| assert_eq!(recv(&pair.far).payload(), vec![number; len]));
        waiting.resolve().unwrap();
        eventually(|| {
            pair.far
                .try_recv()
                .is_ok_and(|message| message.unwrap().payload() == vec![fit; len])
        });
    }
}

fn largest_message_passes_a_small_window(link: Link) {
    let pair = link.pair_with(|builder| {
        builder
            .window_bytes(100)
            .window_messages(2)
            .max_message(3 << 20)
    });
    for len in [1, 3 << 20, 3 << 20, 1] {
        pair.near.send(pattern(1, len)).resolve().unwrap();
        assert!(recv(&pair.far).payload() == pattern(1, len));
    }
}

fn two_senders_that_also_receive_never_deadlock(link: Link) {
    let pair = link.pair();
    let payload = Buffer::from(pattern(1, 3 << 20));
    // The lab's processor takes over a second to encrypt each. Ten are still seven windows.
    let is_slow = link.transport == rivelet::Transport::Verbs && link.is_encrypted();
    let count = if is_slow { 10 } else { 40 };
    thread::scope(|scope| {
        for end in [&pair.near, &pair.far] {
            scope.spawn(|| (0..count).for_each(|_| end.send(payload.clone()).resolve().unwrap()));
            scope.spawn(|| (0..count).for_each(|_| assert!(payload == recv(end).payload())));
        }
    });
}

fn dropped_futures_lose_and_repeat_nothing(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(4));
    let brief = |round: u64| std::time::Duration::from_micros(round % 70);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..2000 {
                drop(pair.near.send("never polled"));
                while pair
                    .near
                    .send(numbered(number))
                    .wait_timeout(brief(number))
                    .map(Result::unwrap)
                    .is_none()
                {}
            }
        });
        for number in 0..2000 {
            let message = std::iter::repeat_with(|| pair.far.recv().wait_timeout(brief(number)))
                .flatten()
                .next();
            assert_numbered(&message.unwrap().unwrap().unwrap(), number);
        }
    });
    assert_alive(&pair.near, &pair.far);
}

fn held_messages_never_stall_the_link(link: Link) {
    let pair = link.pair_with(|builder| builder.pool_size(1 << 20));
    let held = Vec::from_iter((0..100).map(|seed| {
        pair.near.send(pattern(seed, 200_000)).resolve().unwrap();
        recv(&pair.far)
    }));
    assert!(
        (0..)
            .zip(held)
            .all(|(seed, message)| message.payload() == pattern(seed, 200_000))
    );
}

fn control_and_bulk_flow_while_nobody_reads(link: Link) {
    let pair = link.pair();
    for end in [&pair.near, &pair.far] {
        while end.try_send(pattern(1, 300_000)).is_ok() {}
    }
    pair.near.ping().resolve().unwrap();
    let lease = pair.server.lend_mut(pattern(2, 10 << 20)).unwrap();
    assert!(pair.client.pull(lease.token()).resolve().unwrap() == pattern(2, 10 << 20));
    pair.client
        .push_from(
            lease.token(),
            pattern(3, 10 << 20),
            [Span::new(0, 0, 10 << 20)],
        )
        .resolve()
        .unwrap();
    assert!(lease.reclaim(crate::fixture::PATIENCE).resolve().unwrap() == pattern(3, 10 << 20));
}

fn small_message_passes_a_large_transfer(link: Link) {
    let pair = link.pair();
    let lease = pair.server.lend(vec![1u8; 16 << 20]).unwrap();
    let small = pair.server.lend(vec![5u8]).unwrap();
    // Only if these two had to wait would the large one always have finished.
    crate::fixture::eventually(|| {
        let mut large = pair.client.pull(lease.token());
        assert_alive(&pair.far, &pair.near);
        assert_eq!(pair.client.pull(small.token()).resolve().unwrap(), [5]);
        large.wait_timeout(std::time::Duration::ZERO).is_none()
    });
}

fn many_threads_share_one_connection(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(16));
    let mut seen = thread::scope(|scope| {
        let take = || {
            Vec::from_iter(
                std::iter::from_fn(|| pair.far.recv().resolve().unwrap())
                    .map(|message| u64::from_le_bytes(message.header().try_into().unwrap())),
            )
        };
        let receivers = [(); 4].map(|()| scope.spawn(take));
        let near = &pair.near;
        let senders = [0, 1, 2, 3].map(|lane| {
            scope.spawn(move || {
                (0..1000).for_each(|n| near.send(numbered(lane * 1000 + n)).resolve().unwrap())
            })
        });
        senders
            .into_iter()
            .for_each(|sender| sender.join().unwrap());
        pair.near.close().resolve().unwrap();
        receivers.map(|receiver| receiver.join().unwrap()).concat()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..4000));
}

fn batches_stop_at_the_window_and_keep_their_order(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(10).max_message(100_000));
    let mut all =
        Vec::from_iter((0..25).map(|number| Message::from(pattern(number, 9 << (number % 12)))));
    all.push(vec![0; 100_001].into());
    assert_eq!(pair.near.try_feed_many(&all).unwrap(), 10);
    assert_eq!(pair.near.try_feed_many(&all[10..]).unwrap(), 0);

    let (mut fed, mut received) = (10, Vec::new());
    eventually(|| {
        assert!(pair.far.try_recv_many(&mut received, 3) <= 3);
        if fed < 25 {
            fed += pair.near.try_feed_many(&all[fed..]).unwrap();
        }
        received.len() == 25
    });
    assert!((received.iter().map(Message::payload)).eq(all[..25].iter().map(Message::payload)));
    let refusal = pair.near.try_feed_many(&all[fed..]).unwrap_err();
    assert_eq!((fed, refusal.kind()), (25, ErrorKind::TooLarge));
}
