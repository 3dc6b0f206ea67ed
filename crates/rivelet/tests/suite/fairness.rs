//! Waiters are served in the order in which they came.

use std::collections::BTreeMap;
use std::thread;

use futures_util::future::join_all;
use futures_util::{AsyncWriteExt, FutureExt};
use rivelet::{ErrorKind, Message};

use crate::executor::{Resolve, block_on};
use crate::fixture::{Link, PATIENCE, begun, eventually, listen, recv};

crate::tests! {
    senders_share_a_slow_reader,
    waiting_senders_go_in_order_and_no_newcomer_passes,
    writers_of_bytes_go_in_order,
    receivers_get_messages_in_order,
    acceptors_and_inbox_readers_go_in_order,
    waiter_that_is_never_polled_again_loses_its_turn,
    flush_does_not_wait_for_later_messages,
}

/// Polls the futures once each in order, and from then on last first, which would reverse the order
/// of any that did not queue. The outputs are in the first order.
fn queued<F>(
    futures: impl Iterator<Item = F>,
) -> impl Future<Output = Vec<F::Output>> + Send + 'static
where
    F: Future<Output: Send> + Unpin + Send + 'static,
{
    let futures = Vec::from_iter(futures.map(begun));
    join_all(futures.into_iter().rev()).map(|outputs| outputs.into_iter().rev().collect())
}

/// A thread that is kept off its core for a tenth of a second loses its turn, so on a busy machine
/// the order may take more than one try.
fn in_some_try(is_in_order: impl FnMut() -> bool) {
    eventually(is_in_order);
}

fn senders_share_a_slow_reader(link: Link) {
    const TURNS: usize = 400;
    let pair = link.pair_with(|builder| builder.window_bytes(256 << 10));
    let payload = rivelet::Buffer::from(vec![0; 64 << 10]);
    in_some_try(|| {
        let (near, far) = crate::fixture::connect(&pair.client, &pair.listener);
        while near
            .try_send(Message::from(payload.clone()).with_tag(8))
            .is_ok()
        {}
        let senders = Vec::from_iter((0..8).map(|tag| {
            let (near, message) = (near.clone(), Message::from(payload.clone()).with_tag(tag));
            let first = begun(near.send(message.clone()));
            thread::spawn(move || {
                let mut sent = first.resolve();
                while sent.is_ok() {
                    sent = near.send(message.clone()).resolve();
                }
            })
        }));
        let mut turns = BTreeMap::<u16, usize>::new();
        for _ in 0..TURNS {
            *turns.entry(recv(&far).tag()).or_default() += 1;
            thread::sleep(std::time::Duration::from_micros(200));
        }
        near.abort(Default::default());
        senders.into_iter().for_each(|it| it.join().unwrap());
        (0..8).all(|tag| turns.get(&tag) >= Some(&(TURNS / 8 * 3 / 4)))
    });
}

fn waiting_senders_go_in_order_and_no_newcomer_passes(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(1));
    in_some_try(|| {
        pair.near.send([0]).resolve().unwrap();
        let senders = queued((1..=20).map(|number| pair.near.send([number])));
        recv(&pair.far);
        // The credit has come when the pong has.
        pair.far.ping().resolve().unwrap();
        let passed = pair.near.try_send([99]).is_ok()
            || pair.near.try_feed_many(&[[99].into()]).unwrap() > 0;
        let senders = thread::spawn(|| block_on(senders));
        let count = 20 + usize::from(passed);
        let order = Vec::from_iter((0..count).map(|_| recv(&pair.far).payload()[0]));
        assert!(senders.join().unwrap().iter().all(Result::is_ok));
        order.into_iter().eq(1..=20)
    });
}

fn writers_of_bytes_go_in_order(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(1));
    in_some_try(|| {
        pair.near.send([0]).resolve().unwrap();
        let writers = queued((1..=10).map(|number| {
            let mut stream = pair.near.clone().into_byte_stream();
            async move { stream.write_all(&[number]).await.unwrap() }.boxed()
        }));
        let writers = thread::spawn(|| block_on(writers));
        let order = Vec::from_iter((0..=10).map(|_| recv(&pair.far).payload()[0]));
        writers.join().unwrap();
        order.into_iter().eq(0..=10)
    });
}

fn receivers_get_messages_in_order(link: Link) {
    let pair = link.pair();
    in_some_try(|| {
        let receivers = queued((0..20).map(|_| pair.far.recv()));
        (0..20).for_each(|number| pair.near.send([number]).resolve().unwrap());
        let received = block_on(receivers).into_iter();
        received
            .map(|it| it.unwrap().unwrap().payload()[0])
            .eq(0..20)
    });
}

fn acceptors_and_inbox_readers_go_in_order(link: Link) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let (listener, inbox) = (listen(&server), server.inbox());
    in_some_try(|| {
        let acceptors = queued((0..3).map(|_| listener.accept()));
        let acceptors = thread::spawn(|| block_on(acceptors));
        let dial = |number| client.connect(listener.address()).hello([number]).resolve();
        let near = Vec::from_iter((0..3).map(|number| dial(number).unwrap()));
        let far = acceptors
            .join()
            .unwrap()
            .into_iter()
            .map(|it| it.unwrap().unwrap());
        let far = Vec::from_iter(far);
        far.iter().for_each(|end| inbox.add(end).unwrap());

        let readers = queued((0..10).map(|_| inbox.recv()));
        (0..10).for_each(|number| near[0].send([number]).resolve().unwrap());
        let read = block_on(readers).into_iter();
        far.iter().for_each(|end| assert!(inbox.remove(end)));
        far.iter().map(|end| end.peer_hello()[0]).eq(0..3)
            && read
                .map(|it| it.unwrap().1.unwrap().unwrap().payload()[0])
                .eq(0..10)
    });
}

fn waiter_that_is_never_polled_again_loses_its_turn(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(1));
    let forgotten = Vec::from_iter((0..1000).map(|_| begun(pair.far.recv())));
    pair.near.send("first").resolve().unwrap();
    let mut late = begun(pair.near.send("late"));
    assert_eq!(recv(&pair.far).payload(), b"first");
    eventually(|| match pair.near.try_send("second") {
        Ok(()) => true,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            false
        }
    });
    assert_eq!(recv(&pair.far).payload(), b"second");
    late.wait_timeout(PATIENCE).unwrap().unwrap();
    let last = forgotten.into_iter().next_back().unwrap();
    assert_eq!(last.resolve().unwrap().unwrap().payload(), b"late");
}

fn flush_does_not_wait_for_later_messages(link: Link) {
    let size = 100_000;
    let pair = link.pair_with(|builder| builder.max_message(size).receive_budget(size));
    pair.near.send(vec![1; size]).resolve().unwrap();
    let flush = begun(pair.near.flush());
    pair.near.send(vec![2; size]).resolve().unwrap();
    assert_eq!(recv(&pair.far).payload()[0], 1);
    flush.resolve().unwrap();
}
