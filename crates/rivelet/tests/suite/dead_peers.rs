//! Peers that are killed, stopped and restarted, each a real process.
//!
//! Where a death must be noticed at once, the liveness timeout is too long to be what notices it.

use std::thread;
use std::time::Duration;

use rivelet::{
    Address, Connection, Endpoint, ErrorKind, LeaseToken, Listener, Reason, Span, Transport,
};

use crate::child::{Child, LENT};
use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, PATIENCE, assert_alive, assert_numbered, connect, eventually, listen, numbered,
    pattern, recv,
};

crate::tests! {
    killed_peer_fails_every_waiting_call_and_no_other_connection,
    killed_sender_leaves_a_whole_prefix_and_an_error,
    torn_message_is_never_delivered_and_its_memory_is_freed,
    killed_owner_fails_transfers_and_gives_memory_back,
    owner_whose_sockets_outlast_its_memory_is_still_disconnected,
    killed_borrower_lets_the_lease_be_reclaimed,
    stopped_peer_times_out_and_unsent_messages_come_back,
    stopped_borrower_never_reads_reused_memory,
    memory_parked_for_a_silent_peer_is_limited,
    idle_connection_outlasts_the_liveness_timeout,
    restarted_listener_is_told_from_the_old_one,
}

const SHORT_LIVENESS: Duration = Duration::from_secs(2);

fn server(link: Link, liveness: Duration) -> (Endpoint, Listener) {
    let endpoint = link.builder().liveness_timeout(liveness).build().unwrap();
    let listener = listen(&endpoint);
    (endpoint, listener)
}

fn token_from(connection: &Connection) -> LeaseToken {
    LeaseToken::from_bytes(recv(connection).payload()).unwrap()
}

fn killed_peer_fails_every_waiting_call_and_no_other_connection(link: Link) {
    let (server, listener) = server(link, Duration::MAX);
    let (near, far) = connect(&link.endpoint(), &listener);
    let (mut child, doomed) = Child::client(link, "lend", &listener);
    let token = token_from(&doomed);
    child.stop();
    while doomed.try_send(pattern(1, 100_000)).is_ok() {}
    thread::scope(|scope| {
        let calls = [
            scope.spawn(|| doomed.recv().resolve().unwrap_err()),
            scope.spawn(|| doomed.send("no credit").resolve().unwrap_err().into()),
            scope.spawn(|| doomed.ping().resolve().unwrap_err()),
            scope.spawn(|| doomed.closed().resolve().unwrap_err()),
            scope.spawn({
                let pull = server.pull(&token);
                || pull.resolve().unwrap_err()
            }),
        ];
        thread::sleep(MOMENT);
        child.kill();
        calls
            .into_iter()
            .for_each(|call| assert_eq!(call.join().unwrap().kind(), ErrorKind::Disconnected));
    });
    assert_eq!(
        doomed.close().resolve().unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    assert_alive(&near, &far);
    assert_alive(&far, &near);
}

fn killed_sender_leaves_a_whole_prefix_and_an_error(link: Link) {
    let (_server, listener) = server(link, Duration::MAX);
    for round in 0..12 {
        let (mut child, far) = Child::client(link, "flood", &listener);
        let error = (0..).find_map(|number| {
            if number == round * 317 {
                child.kill();
            }
            far.recv()
                .resolve()
                .map(|message| assert_numbered(&message.unwrap(), number))
                .err()
        });
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
    }
}

fn torn_message_is_never_delivered_and_its_memory_is_freed(link: Link) {
    for kind in [ErrorKind::Disconnected, ErrorKind::TimedOut] {
        // On a busy machine the child can stop or be killed too late, and then it tries again.
        eventually(|| {
            let (server, listener) = server(link, SHORT_LIVENESS);
            let (mut child, far) = Child::client(link, "stop-while-sending", &listener);
            let mut pending = far.recv();
            eventually(|| server.stats().pool_bytes >= LENT || server.stats().connections == 0);
            let held = server.stats().pool_bytes;
            if kind == ErrorKind::Disconnected {
                child.kill();
            }
            let error = match pending.wait_timeout(PATIENCE).unwrap() {
                Ok(whole) => {
                    assert!(whole.unwrap().payload() == pattern(1, LENT));
                    return false;
                }
                Err(error) => error,
            };
            child.kill();
            // It waits for the fabric to be destroyed, after which memory is either free or parked.
            server.shutdown(PATIENCE).resolve();
            eventually(|| server.stats().parked_bytes == 0);
            // The pool has room for a second block, and makes one unless the first is free.
            let _again = far.buffer(LENT);
            assert!(held < LENT || server.stats().pool_bytes == held);
            held >= LENT && error.kind() == kind
        });
    }
}

/// Kills an owner after `pause`, while two transfers at a time keep it busy.
fn kill_owner_during(link: Link, role: &str, is_push: bool, pause: Duration) {
    let (server, listener) = server(link, Duration::MAX);
    // On a busy machine both can finish before the next begins, and then it tries again.
    eventually(|| {
        let (mut child, far) = Child::client(link, role, &listener);
        let token = token_from(&far);
        let start = |memory| match is_push {
            true => server.push_from(&token, memory, [Span::whole(&token)]),
            false => server.pull_into(&token, memory, [Span::whole(&token)]),
        };
        let (mut first, mut second) = (start(vec![0u8; LENT]), start(vec![0u8; LENT]));
        let failure = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(pause);
                child.kill();
            });
            loop {
                match first.resolve() {
                    Ok(memory) => (first, second) = (second, start(memory)),
                    Err(failure) => break failure,
                }
            }
        });
        let (kind, text) = (failure.kind(), failure.to_string());
        assert!(
            matches!(kind, ErrorKind::Disconnected | ErrorKind::NotConnected),
            "{text}"
        );
        assert_eq!(failure.into_inner().unwrap().len(), LENT);
        kind == ErrorKind::Disconnected
    });
}

fn killed_owner_fails_transfers_and_gives_memory_back(link: Link) {
    for round in 0..8 {
        kill_owner_during(
            link,
            "lend",
            round % 2 == 1,
            Duration::from_millis(3 * round),
        );
    }
}

/// A process with much memory takes long to die, and closes its sockets last.
fn owner_whose_sockets_outlast_its_memory_is_still_disconnected(link: Link) {
    for round in 0..3 {
        kill_owner_during(
            link,
            "lend-and-die-slowly",
            false,
            Duration::from_millis(20 + round),
        );
    }
}

fn killed_borrower_lets_the_lease_be_reclaimed(link: Link) {
    let (_server, listener) = server(link, Duration::MAX);
    for role in ["pull", "push", "pull", "push"] {
        let (mut child, far) = Child::client(link, role, &listener);
        let lease = if role == "pull" {
            far.lend(pattern(1, LENT))
        } else {
            far.lend_mut(pattern(1, LENT))
        }
        .unwrap();
        far.send(lease.token().to_bytes()).resolve().unwrap();
        recv(&far);
        child.kill();
        let memory = lease.reclaim(PATIENCE).resolve().unwrap();
        assert!(memory == pattern(if role == "pull" { 1 } else { 2 }, LENT));
    }
}

fn stopped_peer_times_out_and_unsent_messages_come_back(link: Link) {
    let (_server, listener) = server(link, SHORT_LIVENESS);
    let (child, far) = Child::client(link, "idle", &listener);
    child.stop();
    // No link holds this much, so the messages behind it never leave.
    far.send(numbered(0)).resolve().unwrap();
    let large = (0..600).fold(rivelet::Message::default().with_id(1), |message, _| {
        message.with_part(vec![0u8; 100_000])
    });
    far.send(large).resolve().unwrap();
    let refused = far.send(numbered(2)).resolve().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::TimedOut);
    assert_numbered(&refused.into_inner().unwrap(), 2);
    let left = far.take_undelivered();
    assert_eq!((left.unconfirmed, left.unsent.len()), (1, 1));
    assert_eq!(
        (left.unsent[0].id(), left.unsent[0].size()),
        (1, 60_000_000)
    );
}

fn stopped_borrower_never_reads_reused_memory(link: Link) {
    let (_server, listener) = server(link, SHORT_LIVENESS);
    let (mut child, far) = Child::client(link, "pull", &listener);
    let lease = far.lend(pattern(1, LENT)).unwrap();
    far.send(lease.token().to_bytes()).resolve().unwrap();
    recv(&far);
    recv(&far);
    child.stop();
    assert_eq!(
        far.closed().resolve().unwrap_err().kind(),
        ErrorKind::TimedOut
    );

    // Either the peer can reach nothing and the memory comes back, or it stays lent until it cannot.
    let mut memory = match lease.reclaim(MOMENT).resolve() {
        Ok(memory) => memory,
        Err(failure) => {
            assert_eq!(failure.kind(), ErrorKind::TimedOut);
            child.resume();
            failure
                .into_inner()
                .unwrap()
                .reclaim(PATIENCE)
                .resolve()
                .unwrap()
        }
    };
    memory.fill(0);
    child.resume();
    assert!(child.succeeds());
}

fn memory_parked_for_a_silent_peer_is_limited(link: Link) {
    let server = link.builder().max_pinned(1000).build().unwrap();
    let (client, listener) = (link.endpoint(), listen(&server));
    let (mut child, far) = Child::client(link, "receive-one", &listener);
    // The first message gets the connection a quota, so that the second is offered at once.
    far.send(pattern(1, 100_000)).resolve().unwrap();
    far.flush().resolve().unwrap();
    assert_eq!(recv(&far).payload(), b"received");
    far.ping().resolve().unwrap();
    child.stop();
    far.send(pattern(1, 100_000)).resolve().unwrap();
    far.abort(Reason::default());

    // Only on a fabric can a peer still reach what was sent to it.
    let refusal = client.connect(listener.address()).resolve().err();
    assert_eq!(refusal.is_some(), link.transport == Transport::Ucx);
    assert_eq!(refusal.is_some(), server.stats().parked_bytes >= 100_000);
    assert!(refusal.is_none_or(|error| error.to_string().ends_with("the pinned limit is 1000")));
    child.kill();
    eventually(|| client.connect(listener.address()).resolve().is_ok());
}

fn idle_connection_outlasts_the_liveness_timeout(link: Link) {
    // The child keeps the default of 10 s, so it must heed this side's.
    let (_server, listener) = server(link, SHORT_LIVENESS);
    let (_child, far) = Child::client(link, "idle", &listener);
    assert!(far.closed().wait_timeout(2 * SHORT_LIVENESS).is_none());
    far.ping().resolve().unwrap();
}

fn restarted_listener_is_told_from_the_old_one(link: Link) {
    // An address of its own keeps other tests from taking the port in between.
    let (mut first, old) = Child::server(link, "127.0.0.99:0");
    let client = link.endpoint();
    let near = client.connect(&old).resolve().unwrap();
    first.kill();
    assert_eq!(
        near.recv().resolve().unwrap_err().kind(),
        ErrorKind::Disconnected
    );

    let (_second, new) = Child::server(
        link,
        &old.parse::<Address>().unwrap().dial_points()[0].to_string(),
    );
    let error = client.connect(&old).resolve().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Restarted && error.to_string().contains("has restarted"),
        "{error}"
    );
    assert_ne!(
        client.connect(&new).resolve().unwrap().peer_id(),
        near.peer_id()
    );
}
