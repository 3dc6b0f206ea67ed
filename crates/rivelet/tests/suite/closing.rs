//! Finishing, closing, aborting and shutting down.

use rivelet::{ErrorKind, LeaseEnd, Reason};

use crate::child::Child;
use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, PATIENCE, assert_alive, assert_numbered, connect, listen, numbered, pattern, recv,
};

crate::tests! {
    close_delivers_both_sides_messages_and_its_reason,
    finish_leaves_the_other_direction_open,
    both_sides_can_close_at_once,
    close_lets_transfers_finish,
    dropping_the_last_handle_closes_in_the_background,
    process_may_exit_right_after_close,
    process_may_exit_right_after_flush,
    abort_fails_both_sides_with_its_reason,
    shutdown_drains_and_reports,
    shutdown_gives_up_on_a_stopped_peer,
}

fn close_delivers_both_sides_messages_and_its_reason(link: Link) {
    let pair = link.pair();
    for end in [&pair.near, &pair.far] {
        (0..2000).for_each(|number| end.feed(numbered(number)).resolve().unwrap());
    }
    pair.near
        .close_with(Reason::new(7, "done"))
        .resolve()
        .unwrap();
    assert_eq!(pair.far.closed().resolve().unwrap(), Reason::new(7, "done"));
    for end in [&pair.near, &pair.far] {
        (0..2000).for_each(|number| assert_numbered(&recv(end), number));
        assert!(end.recv().resolve().unwrap().is_none());
        assert_eq!(
            end.send("late").resolve().unwrap_err().kind(),
            ErrorKind::Closed
        );
        assert_eq!(end.ping().resolve().unwrap_err().kind(), ErrorKind::Closed);
        let left = end.take_undelivered();
        assert_eq!((left.unconfirmed, left.unsent.len()), (0, 0));
        end.close().resolve().unwrap();
    }
}

fn finish_leaves_the_other_direction_open(link: Link) {
    let pair = link.pair();
    pair.near.send("request").resolve().unwrap();
    pair.near.finish().resolve().unwrap();
    assert_eq!(
        pair.near
            .send("more")
            .resolve()
            .unwrap_err()
            .into_inner()
            .unwrap()
            .payload(),
        b"more"
    );
    assert_eq!(recv(&pair.far).payload(), b"request");
    assert!(pair.far.recv().resolve().unwrap().is_none());
    assert_alive(&pair.far, &pair.near);
    assert_eq!(
        pair.client
            .pull(pair.far.lend(vec![1u8]).unwrap().token())
            .resolve()
            .unwrap(),
        [1]
    );
    assert!(pair.near.closed().wait_timeout(MOMENT).is_none());
}

fn both_sides_can_close_at_once(link: Link) {
    let pair = link.pair();
    for round in 0..20 {
        let (near, far) = connect(&pair.client, &pair.listener);
        near.send(pattern(round, 500_000)).resolve().unwrap();
        for close in [near.close(), far.close()] {
            close.resolve().unwrap();
        }
        assert!(recv(&far).payload() == pattern(round, 500_000));
    }
}

fn close_lets_transfers_finish(link: Link) {
    let pair = link.pair();
    let lease = pair.server.lend(pattern(1, 40 << 20)).unwrap();
    let pull = pair.client.pull(lease.token());
    pair.far.close().resolve().unwrap();
    assert!(pull.resolve().unwrap() == pattern(1, 40 << 20));
    assert_eq!(
        pair.client
            .pull(lease.token())
            .resolve()
            .unwrap_err()
            .kind(),
        ErrorKind::NotConnected
    );
}

fn dropping_the_last_handle_closes_in_the_background(link: Link) {
    let pair = link.pair();
    (0..2000).for_each(|number| pair.near.feed(numbered(number)).resolve().unwrap());
    drop((pair.near, pair.client));
    (0..2000).for_each(|number| assert_numbered(&recv(&pair.far), number));
    assert_eq!(pair.far.closed().resolve().unwrap(), Reason::default());
}

fn process_may_exit_right_after_close(link: Link) {
    let listener = listen(&link.builder().window_bytes(64 << 20).build().unwrap());
    for _ in 0..3 {
        let (mut child, far) = Child::client(link, "close-and-exit", &listener);
        (0..4000).for_each(|number| assert_numbered(&recv(&far), number));
        assert!(child.succeeds());
        (4000..5000).for_each(|number| assert_numbered(&recv(&far), number));
        assert!(far.recv().resolve().unwrap().is_none());
        far.closed().resolve().unwrap();
    }
}

fn process_may_exit_right_after_flush(link: Link) {
    let listener = listen(&link.endpoint());
    for _ in 0..3 {
        let (_child, far) = Child::client(link, "flush-and-exit", &listener);
        (0..5000).for_each(|number| assert_numbered(&recv(&far), number));
        assert!(recv(&far).payload() == pattern(1, 3 << 20));
        let end = far.recv().resolve().unwrap_err();
        assert_eq!(end.kind(), ErrorKind::Disconnected, "{end}");
    }
}

fn abort_fails_both_sides_with_its_reason(link: Link) {
    let pair = link.pair();
    pair.near.send("before").resolve().unwrap();
    pair.near.ping().resolve().unwrap();
    pair.near.abort(Reason::new(9, "enough"));
    assert_eq!(recv(&pair.far).payload(), b"before");
    for end in [&pair.near, &pair.far] {
        let error = end.recv().resolve().unwrap_err();
        assert_eq!(
            (error.kind(), error.reason()),
            (ErrorKind::Aborted, Some(&Reason::new(9, "enough")))
        );
        assert_eq!(
            std::io::Error::from(end.close().resolve().unwrap_err()).kind(),
            std::io::ErrorKind::ConnectionAborted
        );
    }
}

fn shutdown_drains_and_reports(link: Link) {
    let pair = link.pair();
    let lease = pair.server.lend(vec![0u8]).unwrap();
    (0..2000).for_each(|number| pair.far.feed(numbered(number)).resolve().unwrap());
    let accepting = pair.listener.accept();
    let report = pair.server.shutdown(PATIENCE).resolve();
    assert_eq!((report.closed, report.failed, report.leases), (1, 0, 1));
    assert!(accepting.resolve().unwrap().is_none());
    assert_eq!(lease.ended().resolve(), LeaseEnd::Withdrawn);
    (0..2000).for_each(|number| assert_numbered(&recv(&pair.near), number));
    assert_eq!(
        pair.server
            .connect(pair.near.local_addr())
            .resolve()
            .unwrap_err()
            .kind(),
        ErrorKind::Closed
    );
    assert_eq!(
        pair.server.listen("127.0.0.1:0").unwrap_err().kind(),
        ErrorKind::Closed
    );
    assert_eq!(
        pair.server
            .lend(vec![3u8])
            .unwrap_err()
            .into_inner()
            .unwrap(),
        [3]
    );
}

fn shutdown_gives_up_on_a_stopped_peer(link: Link) {
    let server = link.endpoint();
    let (child, far) = Child::client(link, "idle", &listen(&server));
    child.stop();
    far.send("unconfirmed").resolve().unwrap();
    let report = server.shutdown(MOMENT).resolve();
    assert_eq!(
        (report.closed, report.failed, report.undelivered.unconfirmed),
        (0, 1, 1)
    );
}
