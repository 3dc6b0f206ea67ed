//! tarpc's own client and server, with the adapter between them.

mod runner;
mod service;

use std::io::ErrorKind as IoKind;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{SinkExt, StreamExt};
use rivelet::{Builder, Connection};
use rivelet_tarpc::Transport;
use serde::{Deserialize, Serialize};
use tarpc::client::RpcError;
use tarpc::context::{self, Context};

use crate::runner::{Link, PATIENCE, pattern, tests};
use crate::service::{ProbeClient, client, spawn_server};

fn main() -> ExitCode {
    let tests: &[runner::Test] = tests![
        thousand_calls_run_at_once,
        calls_flow_through_a_window_of_one,
        message_of_32_mib_goes_both_ways,
        request_over_the_limit_fails_alone,
        client_without_credit_sleeps,
        cancelled_call_stops_on_the_server,
        deadline_ends_a_call,
        server_knows_its_caller,
        dropping_the_client_closes_cleanly,
        killed_server_fails_calls_and_its_successor_answers,
        bad_messages_are_errors_and_good_ones_follow,
    ];
    runner::run(tests, spawn_server)
}

/// Twice the test's own limit, so that no deadline can stand in for what a test waits for.
fn patient() -> Context {
    let mut context = context::current();
    context.deadline = Instant::now() + 2 * PATIENCE;
    context
}

async fn start(link: Link, settings: Builder) -> (ProbeClient, Connection) {
    let listener = link.endpoint().listen("127.0.0.1:0").unwrap();
    spawn_server(listener.clone());
    let endpoint = settings.build().unwrap();
    let connection = endpoint.connect(listener.address()).await.unwrap();
    assert_eq!(connection.path().transport(), link.0);
    (client(connection.clone()), connection)
}

async fn assert_echoes(client: &ProbeClient, len: usize) {
    let echoed = client.echo(patient(), pattern(len).into()).await.unwrap();
    assert!(echoed == pattern(len));
}

async fn gather(client: ProbeClient, count: usize) {
    let calls = (0..count).map(|number| client.gather(patient(), number, count));
    assert_eq!(try_join_all(calls).await.unwrap(), Vec::from_iter(0..count));
}

async fn thousand_calls_run_at_once(link: Link) {
    gather(start(link, link.builder()).await.0, 1000).await;
}

async fn calls_flow_through_a_window_of_one(link: Link) {
    let (client, connection) = start(link, link.builder().window_messages(1)).await;
    gather(client, 200).await;
    assert!(!connection.stats().traffic.stalled.is_zero());
}

async fn client_without_credit_sleeps(link: Link) {
    let listener = link.endpoint().listen("127.0.0.1:0").unwrap();
    let endpoint = link.builder().window_messages(1).build().unwrap();
    let transport = rivelet_tarpc::connect(&endpoint, listener.address())
        .await
        .unwrap();
    let new = ProbeClient::new(Default::default(), transport);
    let (mut dispatch, polls) = (Box::pin(new.dispatch), Arc::new(AtomicUsize::new(0)));
    let counter = polls.clone();
    tokio::spawn(std::future::poll_fn(move |cx| {
        counter.fetch_add(1, Relaxed);
        dispatch.as_mut().poll(cx)
    }));
    let calls = tokio::spawn(gather(new.client, 5));

    while endpoint.stats().traffic.stalled.is_zero() {
        tokio::task::yield_now().await;
    }
    while polls.swap(0, Relaxed) > 0 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    spawn_server(listener);
    calls.await.unwrap();
}

async fn message_of_32_mib_goes_both_ways(link: Link) {
    assert_echoes(&start(link, link.builder()).await.0, 32 << 20).await;
}

async fn request_over_the_limit_fails_alone(link: Link) {
    let (client, _) = start(link, link.builder().max_message(1000)).await;
    let refused = client.echo(patient(), pattern(1000).into()).await;
    assert!(
        matches!(refused, Err(RpcError::Send(error)) if error.to_string().contains("limit of 1000"))
    );
    assert_echoes(&client, 500).await;
}

async fn cancelled_call_stops_on_the_server(link: Link) {
    let (client, _) = start(link, link.builder()).await;
    tokio::select! {
        ended = client.hang(patient()) => panic!("{ended:?}"),
        begun = client.await_hanging(patient(), 1) => begun.unwrap(),
    }
    client.await_hanging(patient(), 0).await.unwrap();
}

async fn deadline_ends_a_call(link: Link) {
    let (client, _) = start(link, link.builder()).await;
    let mut hurried = patient();
    hurried.deadline = Instant::now() + Duration::from_millis(50);
    assert!(matches!(
        client.hang(hurried).await,
        Err(RpcError::DeadlineExceeded)
    ));
    client.await_hanging(patient(), 0).await.unwrap();
}

async fn server_knows_its_caller(link: Link) {
    let (client, connection) = start(link, link.builder()).await;
    assert_eq!(
        client.caller(patient()).await.unwrap(),
        connection.local_addr()
    );
}

async fn dropping_the_client_closes_cleanly(link: Link) {
    let (client, connection) = start(link, link.builder()).await;
    assert_echoes(&client, 1).await;
    drop(client);
    connection.closed().await.unwrap();
}

async fn killed_server_fails_calls_and_its_successor_answers(link: Link) {
    let (endpoint, server) = (link.endpoint(), link.server_process(runner::OWN_HOST));
    let at = server.address.dial_points()[0].to_string();
    let old = client(endpoint.connect(&at).await.unwrap());
    let kill = async {
        old.await_hanging(patient(), 1).await.unwrap();
        drop(server);
    };
    let (cut, ()) = tokio::join!(old.hang(patient()), kill);
    assert!(matches!(cut, Err(RpcError::Channel(_))), "{cut:?}");
    let refused = rivelet_tarpc::connect::<(), ()>(&endpoint, &at).await;
    assert_eq!(refused.unwrap_err().kind(), IoKind::ConnectionRefused);

    let server = link.server_process(&at);
    assert!(old.caller(patient()).await.is_err());
    assert_echoes(&client(endpoint.connect(&at).await.unwrap()), 100).await;
    server.stop().unwrap();
}

async fn bad_messages_are_errors_and_good_ones_follow(link: Link) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf,
        In(Box<Tree>),
    }

    let mut incoming = rivelet_tarpc::listen::<Tree, ()>(&link.endpoint(), "127.0.0.1:0").unwrap();
    let raw = link
        .endpoint()
        .connect(incoming.listener().address())
        .await
        .unwrap();
    let mut server = incoming.next().await.unwrap().unwrap();
    let bad = [
        Vec::new(),
        // A variant whose name would clear a terminal.
        b"\x64\x1b[2J".to_vec(),
        // A name that claims to be of 2^63 bytes.
        b"\x7b\x80\0\0\0\0\0\0\0".to_vec(),
        // Deeper than any stack.
        b"\xa1\x62In".repeat(200_000),
    ];
    for bytes in bad {
        raw.send(bytes).await.unwrap();
        let error = server.next().await.unwrap().unwrap_err();
        assert_eq!(error.kind(), IoKind::InvalidData);
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
    let good = || Tree::In(Box::new(Tree::Leaf));
    Transport::<(), _>::from(raw).send(good()).await.unwrap();
    assert_eq!(server.next().await.unwrap().unwrap(), good());
}
