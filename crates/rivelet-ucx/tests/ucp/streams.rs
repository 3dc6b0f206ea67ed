use rivelet_ucx::Region;
use rivelet_ucx::{EndpointOptions, Error};

use crate::support::{EXACT, Finish, LONG, Pair, pattern, shared_memory, tcp, worker};

#[test]
fn wait_for_all_fills_the_buffer() {
    Pair::each().for_each(|pair| crate::exchanges::streams(&pair));
}

#[test]
fn length_is_right_whether_the_bytes_come_before_or_after_the_call() {
    for pair in Pair::each() {
        let early = pair.to_near.recv_stream(vec![0; 100]).pending();
        pair.to_far.send_stream("abc").done();
        assert_eq!(early.done().into_bytes(), b"abc");

        pair.to_far.send_stream("defgh").done();
        assert_eq!(
            pair.to_near.recv_stream(vec![0; 1]).done().into_bytes(),
            b"d"
        );
        let at_once = pair
            .to_near
            .recv_stream(vec![0; 100])
            .wait_timeout(Default::default());
        assert_eq!(at_once.unwrap().unwrap().into_bytes(), b"efgh");
    }
}

#[test]
fn dropped_receive_takes_nothing() {
    for pair in Pair::each() {
        let [short, long] = [2, 6].map(|len| pair.to_near.recv_stream_all(vec![0; len]).pending());
        pair.to_far.send_stream("abc").done();
        pair.to_far.send_tagged(1, "").done();
        pair.far.probe_tagged(1, EXACT).done();
        drop((short, long.pending()));
        pair.to_far.send_stream("def").done();
        assert_eq!(
            pair.to_near.recv_stream_all(vec![0; 6]).done().into_bytes(),
            b"abcdef"
        );
    }
}

#[test]
fn parts_are_joined_and_scattered() {
    for pair in Pair::each() {
        let whole = pattern(LONG);
        let send = pair
            .to_far
            .send_stream_vectored(vec![whole[..7].into(), whole[7..].into()]);
        let pieces = pair
            .to_near
            .recv_stream_all(Region::zeroed(LONG).split(70_000))
            .done();
        assert!(
            pieces
                .into_buffer()
                .iter()
                .flat_map(|piece| piece.bytes().unwrap())
                .eq(&whole)
        );
        send.done();
    }
}

#[test]
fn full_queue_slows_the_sender_and_loses_nothing() {
    const LIMIT: usize = 100_000;
    for context in [shared_memory, tcp] {
        let pair = Pair::with(
            context,
            &worker().queue_limit(LIMIT),
            &EndpointOptions::new(),
        );
        let error = pair.to_near.recv_stream_all(vec![0; LIMIT + 1]).error();
        assert!(
            matches!(error, Error::TooLong { limit: LIMIT, .. }),
            "{error}"
        );

        let whole = pattern(20 * LIMIT);
        let send = pair.to_far.send_stream(whole.clone());
        let marker = pair.to_far.send_tagged(1, "");
        let mut behind = pair.far.probe_tagged(1, EXACT);
        assert!(
            behind
                .wait_timeout(std::time::Duration::from_millis(50))
                .is_none()
        );
        let mut arrived = Vec::new();
        while arrived.len() < whole.len() {
            let more = pair
                .to_near
                .recv_stream(vec![0; whole.len()])
                .done()
                .into_bytes();
            assert!(more.len() < whole.len() / 2);
            arrived.extend(more);
        }
        assert!(arrived == whole);
        behind.done();
        [send, marker].into_iter().for_each(Finish::done);
    }
}
