//! The device, made to refuse what other vendors' cards refuse.

use rivelet_verbs::{Access, Kind, PairOptions, Region, RemoteKey, Work};

use crate::fixture::{connected, connected_on, device, pattern, run_again_with};

/// Runs the calling test again on a device without `feature`. Returns whether this is that run.
fn lacks(feature: &str) -> bool {
    if std::env::var_os("RIVELET_TEST_LACKS").is_some() {
        return true;
    }
    run_again_with("RIVELET_TEST_LACKS", feature);
    false
}

#[test]
fn send_with_invalidate_stops_its_pair() {
    if lacks("invalidate") {
        let (mut a, mut b) = connected();
        b.post_receive(8);
        let _ = a
            .pair()
            .post(Work::send_with_invalidate(&b"x"[..], RemoteKey(1)));
        let (_, earlier) = a.until_stopped();
        assert!(earlier.iter().all(|it| it.result.is_err()));
        assert!(b.queue.poll().is_none());
    }
}

#[test]
fn nothing_goes_inline() {
    if lacks("inline") {
        assert_eq!(
            connected_on(&device(), PairOptions::reliable())
                .0
                .pair()
                .max_inline(),
            0
        );
    }
}

#[test]
fn read_target_is_refused_unless_it_is_open_and_comes_back_closed() {
    if !lacks("closed_read_targets") {
        return;
    }
    let (mut a, b) = connected();
    let source = b
        .queue
        .domain()
        .open(pattern(1, 5000), Access::READ)
        .unwrap();
    let closed = a.zeros(5000);
    let refusal = a
        .pair()
        .post(Work::read(closed, source.remote()))
        .unwrap_err();
    assert!(
        refusal.to_string().contains("register_read_target"),
        "{refusal}"
    );

    let target = Region::zeroed(5000).into_piece().expose();
    let open = a
        .queue
        .domain()
        .register_read_target(target.clone())
        .unwrap();
    a.pair().post(Work::read(open, source.remote())).unwrap();
    let done = a.expect(Kind::Read);
    let target = target.seal().unwrap_err();
    drop(done);
    assert!(target.seal().unwrap().bytes().unwrap() == pattern(1, 5000));
}
