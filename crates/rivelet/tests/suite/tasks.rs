//! Tasks on tokio, for which one driver task polls; and threads that share an endpoint.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{SinkExt, StreamExt, poll};
use rivelet::{Connection, Error};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::fixture::{Link, MOMENT, PATIENCE, Pair, assert_numbered, connect, numbered, pattern};

crate::tests! {
    runtime_that_is_blocked_holds_no_peer_up,
    waiter_outlives_the_runtime_that_it_began_on,
    tasks_of_two_runtimes_and_a_thread_share_an_endpoint,
    stream_that_is_often_out_of_budget_loses_no_wake_up,
    connection_that_its_caller_polled_is_served_once_it_stops,
    crowd_of_tasks_gets_every_message_and_then_the_end,
    task_in_a_crowd_is_served_before_a_later_caller,
    crowd_whose_runtime_is_blocked_holds_no_peer_up,
    recv_that_is_dropped_in_a_crowd_loses_nothing,
}

fn runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.enable_all().build().unwrap())
}

async fn echo(peer: Connection) -> Result<(), Error> {
    while let Some(message) = peer.recv().await? {
        peer.send(message).await?;
    }
    Ok(())
}

fn round_trips(connection: &Connection, count: u64) {
    for number in 0..count {
        connection.send(numbered(number)).wait().unwrap();
        assert_numbered(&connection.recv().wait().unwrap().unwrap(), number);
    }
}

fn runtime_that_is_blocked_holds_no_peer_up(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    let lease = pair.far.lend(pattern(1, 3 << 20)).unwrap();
    let [runtime, _] = runtimes();
    let waiting = runtime.spawn(pair.far.recv());
    runtime.block_on(async { tokio::time::sleep(MOMENT).await });

    // The runtime now runs nothing, and its driver task was left watching the links.
    pair.near.ping().wait().unwrap();
    assert!(pair.client.pull(lease.token()).wait().unwrap() == pattern(1, 3 << 20));
    pair.near.send(numbered(7)).wait().unwrap();
    assert_numbered(&runtime.block_on(waiting).unwrap().unwrap().unwrap(), 7);
}

fn waiter_outlives_the_runtime_that_it_began_on(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    for runtime in runtimes() {
        let mut waiting = pair.far.recv();
        let begin = async move {
            assert!(tokio::time::timeout(MOMENT, &mut waiting).await.is_err());
            Some(waiting)
        };
        let waiting = runtime.block_on(runtime.spawn(begin)).unwrap().unwrap();
        drop(runtime);
        thread::scope(|scope| {
            let received = scope.spawn(|| futures_executor::block_on(waiting));
            thread::sleep(MOMENT);
            pair.near.send(numbered(1)).wait().unwrap();
            assert_numbered(&received.join().unwrap().unwrap().unwrap(), 1);
        });
    }
}

fn tasks_of_two_runtimes_and_a_thread_share_an_endpoint(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    thread::scope(|scope| {
        for runtime in runtimes() {
            let (near, far) = connect(&pair.client, &pair.listener);
            scope.spawn(move || runtime.block_on(runtime.spawn(echo(far))).unwrap().unwrap());
            scope.spawn(move || round_trips(&near, 500));
        }
        scope.spawn(|| futures_executor::block_on(echo(pair.far.clone())).unwrap());
        round_trips(&pair.near, 500);
        pair.near.close().wait().unwrap();
    });
}

/// Each side is polled for its sink, too, and flushes after every message, as a framework does.
fn stream_that_is_often_out_of_budget_loses_no_wake_up(link: Link) {
    const COUNT: u64 = 3000;
    for runtime in runtimes() {
        let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
        let (sink, stream) = pair.far.into_message_stream().split();
        let served = runtime.spawn(stream.forward(sink));
        let (mut sink, mut stream) = pair.near.into_message_stream().split();
        let send = async move {
            for number in 0..COUNT {
                sink.send(numbered(number)).await.unwrap();
                tokio::task::consume_budget().await;
            }
            sink.close().await.unwrap();
        };
        let receive = async move {
            for number in 0..COUNT {
                assert_numbered(&stream.next().await.unwrap().unwrap(), number);
            }
        };
        let called = runtime.spawn(futures_util::future::join(send, receive));
        runtime.block_on(called).unwrap();
        runtime.block_on(served).unwrap().unwrap();
    }
}

fn connection_that_its_caller_polled_is_served_once_it_stops(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    let lease = pair.far.lend(pattern(1, 1 << 20)).unwrap();
    let (stop, stopped) = mpsc::channel();
    thread::scope(|scope| {
        let far = &pair.far;
        scope.spawn(move || {
            while stopped.try_recv().is_err() {
                far.try_recv().unwrap_err();
            }
        });
        thread::sleep(MOMENT);
        assert!(pair.client.pull(lease.token()).wait().unwrap() == pattern(1, 1 << 20));
        thread::sleep(MOMENT);
        stop.send(()).unwrap();
    });
    pair.near.ping().wait().unwrap();
    pair.client.release(lease.token()).wait().unwrap();
    assert!(lease.ended().wait_timeout(PATIENCE).is_some());
}

/// Connections that are all busy at once, so that on TCP each task comes to read its own socket.
/// Each far end echoes so many messages in a task, which then goes on with `then`.
fn crowd<T: Send + 'static, F: Future<Output = T> + Send>(
    pair: &Pair,
    runtime: &Runtime,
    count: u64,
    then: impl Fn(Connection) -> F + Send + Copy + 'static,
) -> Vec<(Connection, JoinHandle<T>)> {
    let ends = Vec::from_iter((0..6).map(|_| connect(&pair.client, &pair.listener)));
    let crowd = Vec::from_iter(ends.into_iter().map(|(near, far)| {
        let serve = async move {
            for _ in 0..count {
                let message = far.recv().await.unwrap().unwrap();
                far.send(message).await.unwrap();
            }
            then(far).await
        };
        (near, runtime.spawn(serve))
    }));
    let calls = crowd.iter().map(|(near, _)| {
        let near = near.clone();
        runtime.spawn(async move {
            for number in 0..count {
                near.send(numbered(number)).await.unwrap();
                assert_numbered(&near.recv().await.unwrap().unwrap(), number);
            }
        })
    });
    runtime.block_on(try_join_all(calls)).unwrap();
    crowd
}

fn crowd_of_tasks_gets_every_message_and_then_the_end(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    for runtime in runtimes() {
        for (near, served) in crowd(&pair, &runtime, 250, echo) {
            runtime.block_on(near.close()).unwrap();
            runtime.block_on(served).unwrap().unwrap();
        }
    }
}

fn task_in_a_crowd_is_served_before_a_later_caller(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    let receive_twice = async |far: Connection| {
        let (mut first, mut second) = (far.recv(), far.recv());
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        far.send("waiting").await.unwrap();
        let (second, first) = futures_util::future::join(second, first).await;
        [first, second].map(|received| received.unwrap().unwrap())
    };
    for runtime in runtimes() {
        for (near, served) in crowd(&pair, &runtime, 60, receive_twice) {
            runtime.block_on(near.recv()).unwrap().unwrap();
            for number in [1, 2] {
                near.send(numbered(number)).wait().unwrap();
            }
            let [first, second] = runtime.block_on(served).unwrap();
            assert_numbered(&first, 1);
            assert_numbered(&second, 2);
        }
    }
}

fn crowd_whose_runtime_is_blocked_holds_no_peer_up(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    let [runtime, _] = runtimes();
    let crowd = crowd(&pair, &runtime, 60, echo);
    for (near, _) in &crowd {
        near.ping().wait().unwrap();
        near.send(numbered(7)).wait().unwrap();
    }
    for (near, _) in &crowd {
        assert_numbered(&runtime.block_on(near.recv()).unwrap().unwrap(), 7);
    }
}

fn recv_that_is_dropped_in_a_crowd_loses_nothing(link: Link) {
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::MAX));
    let drop_one = async |far: Connection| {
        assert!(poll!(far.recv()).is_pending());
        far.send("dropped").await.unwrap();
        far.recv().await.unwrap().unwrap()
    };
    for runtime in runtimes() {
        for (near, served) in crowd(&pair, &runtime, 60, drop_one) {
            runtime.block_on(near.recv()).unwrap().unwrap();
            near.send(numbered(3)).wait().unwrap();
            assert_numbered(&runtime.block_on(served).unwrap(), 3);
        }
    }
}
