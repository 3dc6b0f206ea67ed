use std::sync::mpsc;

use rivelet_ucx::{Buffer, Region};
use rivelet_ucx::{Error, Status};

use crate::support::{EXACT, Finish, LONG, Ledger, PATIENCE, Pair, SIZES, pattern};

#[test]
fn messages_arrive_whether_or_not_they_were_expected() {
    Pair::each().for_each(|pair| crate::exchanges::tagged(&pair));
}

#[test]
fn mask_chooses_the_bits_that_must_match() {
    for pair in Pair::each() {
        for tag in [0x1_01, 0x2_02, 0x2_03] {
            pair.to_far.send_tagged(tag, "x").done();
        }
        let tags = [(0x2_ff, 0xf_00), (0x2_00, 0xf_00), (7, 0)]
            .map(|(tag, mask)| pair.far.recv_tagged(tag, mask, vec![0; 1]).done().tag());
        assert_eq!(tags, [0x2_02, 0x2_03, 0x1_01].map(Some));
    }
}

#[test]
fn parts_are_joined_and_scattered() {
    for pair in Pair::each() {
        for len in SIZES {
            let whole = pattern(len);
            let (front, back) = whole.split_at(len.min(5));
            let send = pair
                .to_far
                .send_tagged_vectored(3, vec![front.into(), Buffer::new(), back.into()]);
            let pieces = Region::zeroed(len).split(len / 3 + 1);
            let pieces = pair.far.recv_tagged(3, EXACT, pieces).done().into_buffer();
            assert!(
                pieces
                    .iter()
                    .flat_map(|piece| piece.bytes().unwrap())
                    .eq(&whole)
            );
            send.done();
        }
    }
}

#[test]
fn claimed_message_is_hidden_from_receives_and_outlasts_a_short_buffer() {
    for pair in Pair::each() {
        for len in [100, LONG] {
            let waiting = pair.far.claim_tagged(4, EXACT).pending();
            let send = pair.to_far.send_tagged(4, pattern(len));
            let claim = waiting.done();
            assert_eq!((claim.tag(), claim.size()), (Some(4), len));
            drop(pair.far.probe_tagged(0, 0).pending());
            assert!(
                matches!(claim.recv(vec![0; 9]).error(), Error::BufferSize { buffer: 9, data, .. } if data == len)
            );
            assert!(claim.recv(vec![0; len]).done().into_bytes() == pattern(len));
            assert_eq!(
                claim.recv(vec![0; len]).error(),
                Error::Stale("tagged message")
            );
            send.done();
        }
    }
}

#[test]
fn long_send_waits_for_the_receiver_and_a_dropped_claim_frees_it() {
    for pair in Pair::each() {
        let send = pair.to_far.send_tagged(5, pattern(LONG));
        let claim = pair.far.claim_tagged(5, EXACT).done();
        let send = send.pending();
        drop(claim);
        send.done();
    }
}

#[test]
fn message_that_does_not_fit_is_an_error_with_both_sizes() {
    for pair in Pair::each() {
        for len in [11, 20_000, LONG] {
            let send = pair.to_far.send_tagged(6, pattern(len));
            assert_eq!(
                pair.far
                    .recv_tagged(6, EXACT, vec![0; 10])
                    .error()
                    .to_string(),
                format!("the receive buffer has 10 bytes, but the data has {len}")
            );
            send.done();
        }
    }
}

#[test]
fn cancelled_receive_frees_its_buffer_and_matches_nothing() {
    for pair in Pair::each() {
        let ledger = Ledger::default();
        let (results, result) = mpsc::channel();
        let receive = pair.far.recv_tagged(7, EXACT, ledger.target(10));
        let canceller = receive.canceller();
        receive.on_complete(move |result| results.send(result).unwrap());
        canceller.cancel();
        assert_eq!(
            result.recv_timeout(PATIENCE).unwrap().unwrap_err().status(),
            Some(Status::CANCELED)
        );
        crate::support::until(|| ledger.alive() == 0);

        // Once a message has matched, cancelling is too late and loses nothing.
        let receive = pair.far.recv_tagged(7, EXACT, vec![0; 4]);
        for tag in [7, 8] {
            pair.to_far.send_tagged(tag, "kept").done();
        }
        pair.far.probe_tagged(8, EXACT).done();
        canceller.cancel();
        receive.canceller().cancel();
        assert_eq!(receive.done().into_bytes(), b"kept");
    }
}
