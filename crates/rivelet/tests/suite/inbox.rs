//! Receiving from many connections at once.

use std::time::Duration;

use rivelet::{Connection, ErrorKind, Inbox, Message, Reason};

use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, assert_alive, assert_numbered, connect, listen, numbered, recv,
};

crate::tests! {
    inbox_gives_each_connection_a_turn,
    inbox_reports_each_end_once,
    inbox_wakes_for_a_newcomer_and_for_shutdown,
    connection_is_in_one_inbox_of_its_own_endpoint,
}

fn next(inbox: &Inbox) -> (Connection, Message) {
    let (from, received) = inbox.recv().resolve().unwrap();
    (from, received.unwrap().unwrap())
}

fn inbox_gives_each_connection_a_turn(link: Link) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let (listener, inbox) = (listen(&server), server.inbox());
    let senders = [50, 2, 3].map(|count| {
        let (near, far) = connect(&client, &listener);
        (0..count).for_each(|number| near.send(numbered(number)).resolve().unwrap());
        near.finish().resolve().unwrap();
        inbox.add(&far).unwrap();
        far
    });
    let turns = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 2)];
    for (sender, number) in turns {
        let (from, message) = next(&inbox);
        assert_eq!(from, senders[sender]);
        assert_numbered(&message, number);
    }
    assert!(inbox.remove(&senders[0]));
    assert_numbered(&recv(&senders[0]), 3);
    assert!(matches!(inbox.recv().resolve(), Some((from, Ok(None))) if from == senders[1]));
    assert_eq!(next(&inbox).0, senders[2]);
}

fn inbox_reports_each_end_once(link: Link) {
    let pair = link.pair();
    let (other, other_far) = connect(&pair.client, &pair.listener);
    let inbox = pair.server.inbox();
    // The inbox alone keeps them open.
    for far in [pair.far, other_far] {
        inbox.add(&far).unwrap();
    }

    other.abort(Reason::default());
    let (from, end) = inbox.recv().resolve().unwrap();
    assert_eq!(end.unwrap_err().kind(), ErrorKind::Aborted);
    assert!(!inbox.remove(&from));

    pair.near.send(numbered(1)).resolve().unwrap();
    pair.near.close().resolve().unwrap();
    assert_numbered(&next(&inbox).1, 1);
    assert!(matches!(inbox.recv().resolve(), Some((_, Ok(None)))));
    assert!(inbox.recv().wait_timeout(MOMENT).is_none());
}

fn inbox_wakes_for_a_newcomer_and_for_shutdown(link: Link) {
    let pair = link.pair();
    let inbox = pair.server.inbox();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_numbered(&next(&inbox).1, 1);
            assert_numbered(&next(&inbox).1, 2);
            inbox.remove(&pair.far);
            pair.far.send("emptied").resolve().unwrap();
            assert!(inbox.recv().resolve().is_none());
        });
        pair.near.send(numbered(1)).resolve().unwrap();
        std::thread::sleep(MOMENT);
        inbox.add(&pair.far).unwrap();
        std::thread::sleep(MOMENT);
        pair.near.send(numbered(2)).resolve().unwrap();
        recv(&pair.near);
        std::thread::sleep(MOMENT);
        pair.server.shutdown(Duration::ZERO).resolve();
    });
}

fn connection_is_in_one_inbox_of_its_own_endpoint(link: Link) {
    let pair = link.pair();
    let [first, second] = [(); 2].map(|()| pair.server.inbox());
    first.add(&pair.far).unwrap();
    for (inbox, connection) in [(&first, &pair.near), (&second, &pair.far)] {
        assert_eq!(
            inbox.add(connection).unwrap_err().kind(),
            ErrorKind::Invalid
        );
        assert!(!inbox.remove(connection));
    }
    drop(first);
    assert_alive(&pair.near, &pair.far);

    second.add(&pair.far).unwrap();
    drop((pair.far, second));
    pair.near.closed().resolve().unwrap();
}
