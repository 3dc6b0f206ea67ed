//! tonic's own client and server, with the adapter between them.

mod fixture;
mod lending;
#[path = "../../../rivelet-tarpc/tests/calls/runner.rs"]
mod runner;
#[path = "../../examples/greeter/service.rs"]
mod service;

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use rivelet_tonic::{Connector, Incoming};
use tokio::sync::oneshot;
use tonic::transport::Channel;
use tonic::{Code, Request};

use crate::fixture::{Served, assert_greets, client, late_guest, spawn_server, start};
use crate::lending::{
    client_pulls_what_it_is_lent_also_after_reconnecting,
    handler_sees_its_own_connection_beside_addresses_and_certificates,
};
use crate::runner::{Link, pattern, tests};
use crate::service::{GreeterClient, guest};

fn main() -> ExitCode {
    let tests: &[runner::Test] = tests![
        all_four_kinds_of_call_work,
        thousand_calls_run_at_once,
        message_of_32_mib_goes_both_ways,
        cancelled_call_stops_on_the_server,
        deadline_ends_a_call,
        handler_sees_the_addresses,
        handler_sees_its_own_connection_beside_addresses_and_certificates,
        client_pulls_what_it_is_lent_also_after_reconnecting,
        graceful_shutdown_lets_a_call_finish,
        channel_follows_a_killed_server_through_its_restart,
        uri_needs_a_port_and_may_have_a_user,
    ];
    runner::run(tests, |listener| {
        drop(spawn_server(
            Incoming::from(listener),
            std::future::pending(),
        ))
    })
}

async fn all_four_kinds_of_call_work(link: Link) {
    let (mut client, _) = start(link);
    assert_greets(&mut client, "Ada").await;

    let endless = client.greet_repeatedly(guest("Ada")).await.unwrap();
    let some: Vec<_> = endless.into_inner().take(5000).try_collect().await.unwrap();
    assert!(some.len() == 5000 && some.iter().all(|one| one.text == "Welcome, Ada"));

    let together = client.greet_together(stream::iter(["Ada", "Alan"].map(guest)));
    assert_eq!(
        together.await.unwrap().get_ref().text,
        "Welcome, Ada and Alan"
    );

    // The second guest comes only after the first is answered.
    let (arrive, late) = late_guest();
    let guests = stream::iter([guest("Ada")]).chain(late);
    let mut each = client.greet_each(guests).await.unwrap().into_inner();
    assert_eq!(each.message().await.unwrap().unwrap().text, "Welcome, Ada");
    arrive.send(guest("Alan")).unwrap();
    assert_eq!(each.message().await.unwrap().unwrap().text, "Welcome, Alan");
    assert_eq!(each.message().await.unwrap(), None);
}

async fn thousand_calls_run_at_once(link: Link) {
    let (client, served) = start(link);
    let (arrivals, calls): (Vec<_>, Vec<_>) = (0..1000)
        .map(|_| {
            let ((arrive, late), mut client) = (late_guest(), client.clone());
            (arrive, async move { client.greet_together(late).await })
        })
        .unzip();
    let calls = tokio::spawn(try_join_all(calls));
    served.await_running(1000).await;
    for (number, arrive) in arrivals.into_iter().enumerate() {
        arrive.send(guest(&number.to_string())).unwrap();
    }
    for (number, answer) in calls.await.unwrap().unwrap().iter().enumerate() {
        assert_eq!(answer.get_ref().text, format!("Welcome, {number}"));
    }
}

async fn message_of_32_mib_goes_both_ways(link: Link) {
    let text = String::from_iter(pattern(4093).into_iter().map(char::from));
    assert_greets(
        &mut start(link).0,
        &text.repeat((32usize << 20).div_ceil(text.len())),
    )
    .await;
}

async fn cancelled_call_stops_on_the_server(link: Link) {
    let (mut client, served) = start(link);
    tokio::select! {
        ended = client.greet_together(stream::pending()) => panic!("{ended:?}"),
        () = served.await_running(1) => {}
    }
    served.await_running(0).await;
    assert_greets(&mut client, "Ada").await;
}

async fn deadline_ends_a_call(link: Link) {
    let (mut client, served) = start(link);
    let mut request = Request::new(stream::pending());
    request.set_timeout(Duration::from_millis(50));
    let status = client.greet_together(request).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::Cancelled, "Timeout expired")
    );
    served.await_running(0).await;
    assert_greets(&mut client, "Ada").await;
}

async fn handler_sees_the_addresses(link: Link) {
    let (mut plain, served) = start(link);
    assert_greets(&mut plain, "Ada").await;
    let request = served.last_request();
    assert_eq!(request.local_addr(), Some(served.at));
    assert!(
        request
            .remote_addr()
            .is_some_and(|from| from.ip().is_loopback() && from != served.at)
    );
}

async fn graceful_shutdown_lets_a_call_finish(link: Link) {
    let (stop, stopped) = oneshot::channel();
    let incoming = rivelet_tonic::listen(&link.endpoint(), "127.0.0.1:0").unwrap();
    let served = spawn_server(incoming, async { stopped.await.unwrap() });
    let endpoint = link.endpoint();
    let mut client = client(Connector::new(&endpoint), served.at);
    let (arrive, late) = late_guest();
    let mut each = client.greet_each(late).await.unwrap().into_inner();

    stop.send(()).unwrap();
    while endpoint.connect(served.at).await.is_ok() {}
    let Served { task, .. } = served;
    assert!(!task.is_finished());
    arrive.send(guest("Ada")).unwrap();
    assert_eq!(each.message().await.unwrap().unwrap().text, "Welcome, Ada");
    assert_eq!(each.message().await.unwrap(), None);
    task.await.unwrap().unwrap();
}

async fn channel_follows_a_killed_server_through_its_restart(link: Link) {
    let (connector, server) = (
        Connector::new(&link.endpoint()),
        link.server_process(runner::OWN_HOST),
    );
    let at = server.address.dial_points()[0].to_string();
    let mut pinned = client(
        connector.clone().target(&server.address),
        "elsewhere.invalid:1",
    );
    let mut client = client(connector, &at);
    assert_greets(&mut pinned, "Ada").await;
    let mut each = client
        .greet_each(stream::pending())
        .await
        .unwrap()
        .into_inner();

    drop(server);
    each.message().await.unwrap_err();
    // A call may yet find the old connection.
    while client.greet(guest("Ada")).await.unwrap_err().code() != Code::Unavailable {}

    let server = link.server_process(&at);
    assert_greets(&mut client, "Alan").await;
    while !(pinned.greet(guest("Ada")).await.unwrap_err().message()).contains("restarted") {}
    server.stop().unwrap();
}

async fn uri_needs_a_port_and_may_have_a_user(link: Link) {
    let ((_, served), connector) = (start(link), Connector::new(&link.endpoint()));
    let connect = async |uri: String| {
        let endpoint = Channel::from_shared(uri).unwrap();
        endpoint.connect_with_connector(connector.clone()).await
    };
    let error = connect("http://127.0.0.1".to_owned()).await.unwrap_err();
    assert!(
        error
            .source()
            .unwrap()
            .to_string()
            .contains("is not HOST:PORT"),
        "{error:?}"
    );
    let channel = connect(format!("http://user@{}", served.at)).await.unwrap();
    assert_greets(&mut GreeterClient::new(channel), "Ada").await;
}
