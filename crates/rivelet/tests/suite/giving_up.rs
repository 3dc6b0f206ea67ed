//! Deadlines, cancelling, and peers that are frozen in the middle of a transfer.

use std::thread;
use std::time::Duration;

use rivelet::{BlockPool, Connection, Endpoint, ErrorKind, LeaseToken, Span, Transport};

use crate::child::{Child, LENT};
use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, PATIENCE, eventually, listen, pattern, recv};

crate::tests! {
    transfers_that_are_given_up_return_their_memory_while_the_owner_is_frozen,
    deadline_holds_unawaited_and_spares_what_has_finished,
    frozen_borrower_keeps_no_memory_and_on_ucx_all_of_it_is_counted,
    large_pulls_finish_in_order,
}

const BLOCK: usize = 32 << 10;

/// A connection to a child that lends, which no silence ends.
fn lender(link: Link) -> (Endpoint, Child, Connection, LeaseToken) {
    let endpoint = link
        .builder()
        .liveness_timeout(Duration::MAX)
        .build()
        .unwrap();
    let (child, far) = Child::client(link, "lend-patiently", &listen(&endpoint));
    let token = LeaseToken::from_bytes(recv(&far).payload()).unwrap();
    (endpoint, child, far, token)
}

fn transfers_that_are_given_up_return_their_memory_while_the_owner_is_frozen(link: Link) {
    let (endpoint, child, far, token) = lender(link);
    let pool = BlockPool::over(rivelet::Region::zeroed(LENT), BLOCK).unwrap();
    let moved =
        || far.stats().traffic.transfer_bytes_sent + far.stats().traffic.transfer_bytes_received;
    let mut failed = 0;
    for round in 0..12 {
        let (is_push, mut blocks) = (round % 2 == 1, pool.try_take(pool.capacity()).unwrap());
        if is_push {
            // So the lease keeps its bytes, however much is written.
            for (block, bytes) in blocks.iter_mut().zip(pattern(1, LENT).chunks(BLOCK)) {
                block.bytes_mut().unwrap().copy_from_slice(bytes);
            }
        }
        // The owner freezes in the middle, or in the later rounds before the start.
        let (before, is_early) = (moved(), round >= 6);
        is_early.then(|| child.stop());
        let transfer = match is_push {
            true => endpoint.push_from(&token, blocks, [Span::whole(&token)]),
            false => endpoint.pull_into(&token, blocks, [Span::whole(&token)]),
        };
        while !is_early && moved() == before {
            thread::yield_now();
        }
        child.stop();
        let ended = match round % 3 {
            0 => Some((transfer.cancel(), ErrorKind::Cancelled)),
            1 => Some((
                transfer.timeout(Duration::from_millis(5)),
                ErrorKind::TimedOut,
            )),
            _ => {
                drop(transfer);
                None
            }
        };
        if link.transport == Transport::Ucx {
            child.resume();
        }
        match ended.map(|(transfer, kind)| (transfer.resolve(), kind)) {
            Some((Err(failure), kind)) => {
                assert_eq!(failure.kind(), kind, "{failure}");
                assert_eq!(failure.into_inner().unwrap().len(), pool.capacity());
                failed += 1;
            }
            // It finished before the owner froze, or on UCX, between its waking and the deadline.
            Some((Ok(_), _)) => assert!(!is_early || link.transport == Transport::Ucx),
            None => {}
        }
        eventually(|| pool.available() == pool.capacity());
        assert_eq!(endpoint.stats().transfers, 0);

        // What the owner answers late must not reach the blocks' next user.
        let next = pool.try_take(pool.capacity()).unwrap();
        child.resume();
        let last = [Span::new(LENT as u64 - 9, 0, 9)];
        endpoint
            .pull_into(&token, vec![0u8; 9], last)
            .resolve()
            .unwrap();
        assert!(
            next.iter()
                .all(|block| block.bytes().unwrap() == [0; BLOCK])
        );
    }
    assert!(endpoint.pull(&token).resolve().unwrap() == pattern(1, LENT));
    assert!((failed + 2..=failed + 4).contains(&endpoint.stats().traffic.failed_transfers));
}

fn deadline_holds_unawaited_and_spares_what_has_finished(link: Link) {
    let (endpoint, child, _far, token) = lender(link);
    let start = || endpoint.pull_into(&token, vec![0u8; 5], [Span::new(0, 0, 5)]);
    let finished = start();
    eventually(|| endpoint.stats().transfers == 0);
    let finished = finished.timeout(Duration::ZERO).cancel();
    assert_eq!(finished.resolve().unwrap(), pattern(1, 5));

    child.stop();
    let (renewed, late) = (
        start().timeout(PATIENCE).timeout(Duration::MAX),
        start().timeout(MOMENT),
    );
    eventually(|| endpoint.stats().transfers == 1);
    assert_eq!(
        late.cancel().resolve().unwrap_err().to_string(),
        "the transfer's deadline has passed"
    );
    let release = endpoint.release(&LeaseToken::new(
        token.owner(),
        rivelet_blob::LeaseId::from_bytes([0; 16]),
        0,
    ));
    assert_eq!(
        release
            .timeout(Duration::ZERO)
            .resolve()
            .unwrap_err()
            .kind(),
        ErrorKind::TimedOut
    );
    child.resume();
    assert_eq!(renewed.resolve().unwrap(), pattern(1, 5));
}

fn frozen_borrower_keeps_no_memory_and_on_ucx_all_of_it_is_counted(link: Link) {
    let server = link
        .builder()
        .liveness_timeout(Duration::from_secs(3))
        .build()
        .unwrap();
    let listener = listen(&server);
    let mut parked = 0;
    // On UCX it goes on until the peer has frozen with something to read.
    for (round, role) in (0..40).zip(["pull", "push"].into_iter().cycle()) {
        if round >= 2 && (link.transport != Transport::Ucx || parked > 0) {
            break;
        }
        let (mut child, far) = Child::client(link, role, &listener);
        let pieces = rivelet::Region::new(pattern(1, LENT)).split(1 << 20);
        let lease = if role == "pull" {
            far.lend(pieces)
        } else {
            far.lend_mut(pieces)
        }
        .unwrap();
        far.send(lease.token().to_bytes()).resolve().unwrap();
        recv(&far);
        let before = far.stats().traffic.transfer_bytes_sent;
        while role == "pull" && far.stats().traffic.transfer_bytes_sent == before {
            thread::yield_now();
        }
        child.stop();
        if link.transport != Transport::Ucx {
            lease.reclaim(PATIENCE).resolve().unwrap();
            continue;
        }
        far.abort(Default::default());
        let mut reclaim = lease.reclaim(Duration::MAX);
        let mut is_back = false;
        eventually(|| {
            is_back = reclaim.wait_timeout(Duration::ZERO).is_some();
            is_back || server.stats().parked_bytes >= LENT
        });
        parked += usize::from(!is_back);
        // A few frames may be parked beside the lease, which counts once.
        assert!(server.stats().parked_bytes < LENT + (1 << 20));
        child.kill();
        eventually(|| server.stats().parked_bytes == 0);
    }
    assert_eq!(parked > 0, link.transport == Transport::Ucx);
}

fn large_pulls_finish_in_order(link: Link) {
    const LEN: usize = 6 << 20;
    let (endpoint, child, far, token) = lender(link);
    child.stop();
    let start = |_| endpoint.pull_into(&token, vec![0u8; LEN], [Span::new(0, 0, LEN as u64)]);
    let pulls = [0, 1, 2, 3].map(start);
    assert_eq!((far.stats().transfers, endpoint.stats().transfers), (4, 4));
    child.resume();
    // Whenever it is looked at, all but the window's worth of what has come is in finished pulls.
    loop {
        let stats = far.stats();
        let come = stats.traffic.transfer_bytes_received as usize;
        assert!(
            come <= (4 - stats.transfers + 1) * LEN + (5 << 20),
            "{stats:?}"
        );
        if stats.transfers == 0 {
            break;
        }
        thread::yield_now();
    }
    for pull in pulls {
        assert!(pull.resolve().unwrap() == pattern(1, LEN));
    }
}
