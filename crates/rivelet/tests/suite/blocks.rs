//! Blocks of a pool in leases and transfers, and leases that are left with their endpoint.

use std::time::Duration;

use rivelet::{BlockPool, ErrorKind, Frozen, LeaseEnd, Piece, Reason, Span};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, PATIENCE, assert_alive, connect, eventually};

crate::tests! {
    shared_blocks_return_after_their_last_detached_lease,
    lease_to_one_peer_ends_when_that_peer_stays_away,
    refused_pull_gives_its_blocks_back,
}

const BLOCK: usize = 32 << 10;

fn filled(pool: &BlockPool, count: usize, byte: u8) -> Vec<Frozen> {
    let fill = |mut block: Piece| {
        block.bytes_mut().unwrap().fill(byte);
        block.freeze()
    };
    pool.try_take(count)
        .unwrap()
        .into_iter()
        .map(fill)
        .collect()
}

fn shared_blocks_return_after_their_last_detached_lease(link: Link) {
    let (pair, pool) = (link.pair(), BlockPool::new(8, BLOCK).unwrap());
    let prefix = filled(&pool, 2, 1);
    let [released, expiring, kept] = [2, 3, 4].map(|byte| {
        pair.far
            .lend([prefix.clone(), filled(&pool, 2, byte)].concat())
            .unwrap()
    });
    drop(prefix);
    let lent = || {
        (
            pair.server.stats().leases,
            pair.server.stats().lent_bytes as usize / BLOCK,
        )
    };
    assert_eq!((lent(), pool.available()), ((3, 12), 0));

    let ended = released.ended();
    let (released, kept) = (released.detach(Duration::MAX), kept.detach(Duration::MAX));
    assert!(pair.client.pull(&released).resolve().unwrap() == [[1; 2 * BLOCK], [2; _]].concat());
    pair.client.release(&released).resolve().unwrap();
    assert_eq!(ended.resolve(), LeaseEnd::Released);
    let expiring = expiring.detach(MOMENT);

    // Nothing but the endpoint frees these, and a peer sees nothing of what they held.
    let reused = pair.server.lend(pool.take(4).wait().unwrap()).unwrap();
    assert!(pair.client.pull(reused.token()).resolve().unwrap() == [0; 4 * BLOCK]);
    assert_eq!(
        pair.client.pull(&expiring).resolve().unwrap_err().kind(),
        ErrorKind::LeaseEnded
    );
    assert!(pair.client.pull(&kept).resolve().unwrap() == [[1; 2 * BLOCK], [4; _]].concat());
    drop(reused);
    assert_eq!(pair.server.shutdown(PATIENCE).resolve().leases, 1);
    eventually(|| pool.available() == 8);
    assert_eq!(lent(), (0, 0));
}

fn lease_to_one_peer_ends_when_that_peer_stays_away(link: Link) {
    let pair = link.pair_with(|builder| builder.borrower_timeout(MOMENT));
    let pool = BlockPool::new(1, BLOCK).unwrap();
    let (own, open) = (
        pair.far.lend(vec![1u8]).unwrap(),
        pair.server.lend(vec![1u8]).unwrap(),
    );
    pair.far
        .lend(filled(&pool, 1, 1))
        .unwrap()
        .detach(Duration::MAX);
    let (second, _far) = connect(&pair.client, &pair.listener);
    pair.near.close().resolve().unwrap();
    assert_eq!(own.ended().wait_timeout(2 * MOMENT), None);

    second.abort(Reason::default());
    assert_eq!(own.ended().resolve(), LeaseEnd::BorrowerLost);
    eventually(|| pool.available() == 1);
    let afterwards = pair.far.lend(vec![1u8]).unwrap();
    assert_eq!(afterwards.ended().resolve(), LeaseEnd::BorrowerLost);
    assert_eq!(open.ended().wait_timeout(Duration::ZERO), None);
}

fn refused_pull_gives_its_blocks_back(link: Link) {
    let (pair, pool) = (link.pair(), BlockPool::new(2, 10).unwrap());
    let live = pair.far.lend_mut(vec![1u8; 20]).unwrap();
    let stale = pair.far.lend(vec![1u8; 20]).unwrap().token().clone();
    let cases: [(_, &[_], _); 4] = [
        (&stale, &[(0, 0, 20)], "the lease has ended"),
        (
            live.token(),
            &[(1, 0, 20)],
            "outside the lease, which has 20",
        ),
        (
            live.token(),
            &[(0, 1, 20)],
            "outside the local memory, which has 20",
        ),
        (
            live.token(),
            &[(0, 12, 5), (0, 3, 0), (0, 0, 5), (9, 8, 5)],
            "spans 0 and 3 both write byte 12 of the local memory",
        ),
    ];
    for (token, spans, words) in cases {
        let pull = (pair.client).pull_into(token, pool.try_take(2).unwrap(), spans.to_vec());
        let failure = pull.resolve().unwrap_err();
        assert!(failure.to_string().ends_with(words), "{failure}");
        assert_eq!(failure.into_inner().unwrap().len(), 2);
    }
    let push = |spans: [Span; 2]| {
        pair.client
            .push_from(live.token(), vec![2u8; 10], spans)
            .resolve()
    };
    let refusal = push([Span::new(0, 0, 5), Span::new(4, 5, 5)]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Invalid);
    push([Span::new(5, 0, 5), Span::new(0, 0, 5)]).unwrap();
    assert_eq!(
        rivelet::Error::from(pool.try_take(3).unwrap_err()).kind(),
        ErrorKind::TooLarge
    );
    assert_alive(&pair.near, &pair.far);
}
