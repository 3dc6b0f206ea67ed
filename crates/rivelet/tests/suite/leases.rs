//! Lending, pulling and pushing.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rivelet::{ErrorKind, Frozen, LeaseEnd, LeaseToken, Piece, Region, Span};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, PATIENCE, assert_alive, connect, eventually, pattern, recv};

crate::tests! {
    whole_leases_of_every_size_are_pulled,
    spans_cross_the_pieces_of_both_sides,
    lease_of_100_000_pieces_is_one_run,
    finished_push_is_visible_before_a_later_message,
    owner_checks_what_a_forged_token_claims,
    bad_spans_are_refused_before_anything_moves,
    pulls_and_leases_over_their_limits_are_refused,
    stale_token_fails_that_one_call,
    token_travels_and_outlives_a_reconnect,
    lease_to_one_peer_is_that_peers_alone,
    lease_expires_unless_it_is_renewed,
    pull_across_the_end_gets_original_bytes_or_an_error,
    dropped_and_leaked_transfers_are_harmless,
    one_frozen_piece_is_lent_many_times,
}

fn whole(len: usize) -> [Span; 1] {
    [Span::new(0, 0, len as u64)]
}

fn joined(pieces: &[Piece]) -> Vec<u8> {
    Vec::from_iter(pieces.iter().map(|piece| piece.bytes().unwrap())).concat()
}

fn whole_leases_of_every_size_are_pulled(link: Link) {
    let pair = link.pair();
    for len in [0, 1, 4095, 4096, 8192, 16_384, (1 << 20) + 1, 20_000_003] {
        let bytes = pattern(1, len);
        let address = bytes.as_ptr();
        let lease = pair.server.lend(bytes).unwrap();
        assert!(
            pair.client.pull(lease.token()).resolve().unwrap() == pattern(1, len),
            "{len}"
        );
        let reclaimed = lease.reclaim(PATIENCE).resolve().unwrap();
        assert_eq!(reclaimed.as_ptr(), address);
    }
}

fn spans_cross_the_pieces_of_both_sides(link: Link) {
    const LEN: usize = 3 << 20;
    let pair = link.pair();
    let mut random = fastrand::Rng::with_seed(1);
    for (owner_piece, local_piece) in [
        (LEN, LEN),
        (32 << 10, 32 << 10),
        (50_001, 777),
        (999, 100_003),
    ] {
        // Each span has a slot of its own on both sides, so the order of writing cannot matter.
        let mut slots = Vec::from_iter((0..LEN).step_by(LEN / 24));
        random.shuffle(&mut slots);
        let spans = Vec::from_iter(slots.iter().zip((0..LEN).step_by(LEN / 24)).map(
            |(&remote, local)| {
                (
                    remote + 9,
                    local + 5,
                    random.usize(..LEN / 24 - 9) >> random.u8(..12),
                )
            },
        ));
        let listed = || {
            spans
                .iter()
                .map(|&(remote, local, len)| (remote as u64, local as u64, len as u64))
        };
        let (mut remote_bytes, mut local_bytes) = (pattern(1, LEN), pattern(2, LEN));

        let lease = pair
            .server
            .lend(Region::new(remote_bytes.clone()).split(owner_piece))
            .unwrap();
        let local = pair
            .client
            .pull_into(
                lease.token(),
                Region::new(local_bytes.clone()).split(local_piece),
                listed(),
            )
            .resolve()
            .unwrap();
        spans.iter().for_each(|&(remote, local, len)| {
            local_bytes[local..][..len].copy_from_slice(&remote_bytes[remote..][..len])
        });
        assert!(joined(&local) == local_bytes);

        let lease = pair
            .server
            .lend_mut(lease.reclaim(PATIENCE).resolve().unwrap())
            .unwrap();
        let source = pattern(3, LEN);
        pair.client
            .push_from(
                lease.token(),
                Region::new(source.clone()).split(local_piece),
                listed(),
            )
            .resolve()
            .unwrap();
        spans.iter().for_each(|&(remote, local, len)| {
            remote_bytes[remote..][..len].copy_from_slice(&source[local..][..len])
        });
        assert!(pair.client.pull(lease.token()).resolve().unwrap() == remote_bytes);
        assert!(joined(&lease.reclaim(PATIENCE).resolve().unwrap()) == remote_bytes);
    }
}

fn lease_of_100_000_pieces_is_one_run(link: Link) {
    let pair = link.pair();
    let bytes = pattern(1, 6_400_000);
    let lease = pair
        .server
        .lend(Region::new(bytes.clone()).split(64))
        .unwrap();
    let backwards = (0..100_000).map(|block| Span::new((99_999 - block) * 64, block * 64, 64));
    let pulled = pair
        .client
        .pull_into(lease.token(), vec![0u8; bytes.len()], backwards)
        .resolve()
        .unwrap();
    assert!(pulled.chunks(64).eq(bytes.chunks(64).rev()));
    assert_eq!(lease.reclaim(PATIENCE).resolve().unwrap().len(), 100_000);
}

fn finished_push_is_visible_before_a_later_message(link: Link) {
    let pair = link.pair();
    let lease = pair.far.lend_mut(vec![0u8; 600_000]).unwrap();
    for round in 0..30 {
        let len = 1 + 20_000 * round as usize;
        pair.client
            .push_from(lease.token(), Bytes::from(pattern(round, len)), whole(len))
            .resolve()
            .unwrap();
        pair.near.send("pushed").resolve().unwrap();
        recv(&pair.far);
        let mut seen = vec![0; len];
        lease.copy_out(0, &mut seen).unwrap();
        assert!(seen == pattern(round, len));
    }
    assert_eq!(
        lease.copy_out(599_999, &mut [0; 2]).unwrap_err().kind(),
        ErrorKind::OutOfRange
    );
}

fn owner_checks_what_a_forged_token_claims(link: Link) {
    let pair = link.pair();
    let mut pieces = Region::new(pattern(1, 200_000)).split(100_000);
    let (neighbour, lent) = (pieces.pop().unwrap(), pieces.pop().unwrap());
    let inflated = |token: &LeaseToken| {
        LeaseToken::new(token.owner(), token.id(), u64::MAX).with_writable(true)
    };

    let lease = pair.server.lend(lent).unwrap();
    let token = inflated(lease.token());
    for span in [
        Span::new(100_000, 0, 1),
        Span::new(50_000, 0, 50_001),
        Span::new(u64::MAX - 1, 0, 1),
    ] {
        let refused = pair
            .client
            .pull_into(&token, vec![0u8; 60_000], [span])
            .resolve()
            .unwrap_err();
        assert_eq!(
            (refused.kind(), refused.into_inner().unwrap()),
            (ErrorKind::OutOfRange, vec![0; 60_000])
        );
    }
    for len in [1, 60_000] {
        assert_eq!(
            pair.client
                .push_from(&token, vec![0u8; len], whole(len))
                .resolve()
                .unwrap_err()
                .kind(),
            ErrorKind::Denied
        );
    }
    assert_eq!(
        pair.client.pull(&token).resolve().unwrap_err().kind(),
        ErrorKind::TooLarge
    );

    let lease = pair
        .server
        .lend_mut(lease.reclaim(PATIENCE).resolve().unwrap())
        .unwrap();
    let refused = pair
        .client
        .push_from(
            &inflated(lease.token()),
            // A link that cuts it into frames writes those that are inside the lease.
            [
                &pattern(1, 100_000)[40_001..],
                &[!pattern(1, 100_001)[100_000]],
            ]
            .concat(),
            [Span::new(40_001, 0, 60_000)],
        )
        .resolve();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfRange);
    assert!(
        joined(&[lease.reclaim(PATIENCE).resolve().unwrap(), neighbour]) == pattern(1, 200_000)
    );
    assert_alive(&pair.near, &pair.far);
}

fn bad_spans_are_refused_before_anything_moves(link: Link) {
    let pair = link.pair_with(|builder| builder.max_spans(3).max_leases(1));
    let lease = pair.server.lend_mut(vec![0u8; 10]).unwrap();
    let push = |spans: &[(u64, u64, u64)]| {
        pair.client
            .push_from(lease.token(), vec![1u8; 4], spans.to_vec())
            .resolve()
            .unwrap_err()
    };
    assert_eq!(
        push(&[(0, 0, 4), (7, 0, 4)]).to_string(),
        "span 1, of 4 bytes at 7, lies outside the lease, which has 10"
    );
    assert_eq!(push(&[(0, u64::MAX, 2)]).kind(), ErrorKind::OutOfRange);
    let refused = push(&[(0, 0, 1); 4]);
    assert_eq!(
        (refused.kind(), refused.into_inner().unwrap()),
        (ErrorKind::TooLarge, vec![1; 4])
    );
    assert_eq!(
        pair.server.lend(vec![0u8]).unwrap_err().kind(),
        ErrorKind::Limit
    );
    assert_eq!(lease.reclaim(PATIENCE).resolve().unwrap(), [0; 10]);
}

fn pulls_and_leases_over_their_limits_are_refused(link: Link) {
    let pair = link.pair_with(|builder| builder.max_pull(100).max_leases(2));
    let [fits, over] = [100, 101].map(|len| pair.server.lend(pattern(1, len)).unwrap());
    assert!(pair.client.pull(fits.token()).resolve().unwrap() == pattern(1, 100));
    assert_eq!(
        pair.client
            .pull(over.token())
            .resolve()
            .unwrap_err()
            .to_string(),
        "a lease of 101 bytes is over the limit of 100 for `pull`; use `pull_into`, or raise `max_pull`"
    );
    let into = pair
        .client
        .pull_into(over.token(), vec![0u8; 101], [Span::new(0, 0, 101)]);
    assert_eq!(into.resolve().unwrap(), pattern(1, 101));

    let refused = pair.server.lend(vec![7u8]).unwrap_err();
    assert_eq!(
        refused.to_string(),
        "the endpoint has reached its limit of 2 leases"
    );
    drop(fits);
    pair.server.lend(refused.into_inner().unwrap()).unwrap();
}

fn stale_token_fails_that_one_call(link: Link) {
    let pair = link.pair();
    let live = pair.server.lend(pattern(1, 5 << 20)).unwrap();
    for len in [0, 10, 5 << 20] {
        let stale = pair
            .server
            .lend_mut(pattern(2, len))
            .unwrap()
            .token()
            .clone();
        let beside = pair.client.pull(live.token());
        assert_eq!(
            pair.client.pull(&stale).resolve().unwrap_err().kind(),
            ErrorKind::LeaseEnded
        );
        let refused = pair
            .client
            .push_from(&stale, pattern(3, len), whole(len))
            .resolve()
            .unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::LeaseEnded);
        assert!(refused.into_inner().unwrap() == pattern(3, len));
        assert!(beside.resolve().unwrap() == pattern(1, 5 << 20));
    }
}

fn token_travels_and_outlives_a_reconnect(link: Link) {
    let pair = link.pair();
    let lease = pair.server.lend(pattern(1, 100_000)).unwrap();
    let token: LeaseToken = lease.token().to_string().to_uppercase().parse().unwrap();
    let third = link.endpoint();
    for _ in 0..2 {
        assert_eq!(
            third.pull(&token).resolve().unwrap_err().kind(),
            ErrorKind::NotConnected
        );
        let (near, _far) = connect(&third, &pair.listener);
        assert!(third.pull(&token).resolve().unwrap() == pattern(1, 100_000));
        assert_eq!(
            third.release(&token).resolve().unwrap_err().kind(),
            ErrorKind::Denied
        );
        near.close().resolve().unwrap();
    }
}

fn lease_to_one_peer_is_that_peers_alone(link: Link) {
    let pair = link.pair();
    let lease = pair.far.lend(vec![1u8]).unwrap();
    let third = link.endpoint();
    let _other = connect(&third, &pair.listener);
    assert_eq!(
        third.pull(lease.token()).resolve().unwrap_err().kind(),
        ErrorKind::Denied
    );
    assert_eq!(
        third.release(lease.token()).resolve().unwrap_err().kind(),
        ErrorKind::Denied
    );

    pair.near.close().resolve().unwrap();
    let _again = connect(&pair.client, &pair.listener);
    assert_eq!(pair.client.pull(lease.token()).resolve().unwrap(), [1]);
    let mut ended = lease.ended();
    assert_eq!(ended.wait_timeout(MOMENT), None);
    pair.client.release(lease.token()).resolve().unwrap();
    assert_eq!(ended.resolve(), LeaseEnd::Released);
    assert_eq!(
        pair.client
            .pull(lease.token())
            .resolve()
            .unwrap_err()
            .kind(),
        ErrorKind::LeaseEnded
    );
}

fn lease_expires_unless_it_is_renewed(link: Link) {
    let pair = link.pair();
    let [renewed, forgotten] = [(); 2].map(|()| pair.server.lend(vec![1u8]).unwrap());
    renewed.expire_after(Duration::from_secs(1)).unwrap();
    renewed.expire_after(Duration::MAX).unwrap();
    forgotten.expire_after(Duration::from_secs(1)).unwrap();
    assert_eq!(forgotten.ended().resolve(), LeaseEnd::Expired);
    assert_eq!(
        forgotten.expire_after(PATIENCE).unwrap_err().kind(),
        ErrorKind::LeaseEnded
    );
    assert_eq!(
        pair.client
            .pull(forgotten.token())
            .resolve()
            .unwrap_err()
            .kind(),
        ErrorKind::LeaseEnded
    );
    assert_eq!(pair.client.pull(renewed.token()).resolve().unwrap(), [1]);
    assert_eq!(forgotten.reclaim(Duration::ZERO).resolve().unwrap(), [1]);
}

fn pull_across_the_end_gets_original_bytes_or_an_error(link: Link) {
    let pair = link.pair();
    let mut memory = vec![0u8; 6 << 20];
    for round in 0..40 {
        memory.fill(1);
        let lease = pair.server.lend(memory).unwrap();
        let mut pull = pair.client.pull(lease.token());
        let early = pull.wait_timeout(Duration::from_micros(round * round * 5));
        memory = lease.reclaim(PATIENCE).resolve().unwrap();
        memory.fill(2);
        match early.unwrap_or_else(|| pull.resolve()) {
            Ok(bytes) => assert!(!bytes.contains(&2) && !bytes.contains(&0)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::LeaseEnded),
        }
    }
}

fn dropped_and_leaked_transfers_are_harmless(link: Link) {
    let pair = link.pair();
    let owner: Arc<[u8]> = pattern(1, 8 << 20).into();
    let lease = pair.server.lend_mut(pattern(1, 8 << 20)).unwrap();
    for round in 0..20 {
        let pause = Duration::from_micros(round * 40);
        pair.client.pull(lease.token()).wait_timeout(pause);
        pair.client
            .push_from(
                lease.token(),
                Frozen::from_owner(owner.clone()),
                whole(8 << 20),
            )
            .wait_timeout(pause);
    }
    eventually(|| Arc::strong_count(&owner) == 1);
    std::mem::forget(
        pair.client
            .pull_into(lease.token(), vec![0u8; 1 << 20], whole(1 << 20)),
    );
    assert!(pair.client.pull(lease.token()).resolve().unwrap() == pattern(1, 8 << 20));
    pair.near.close().resolve().unwrap();
}

fn one_frozen_piece_is_lent_many_times(link: Link) {
    let pair = link.pair();
    let shared = Region::new(pattern(1, 100_000)).into_piece().freeze();
    let (here, there) = (
        pair.server.lend(shared.clone()).unwrap(),
        pair.client
            .lend(vec![shared.slice(50..), shared.slice(..50)])
            .unwrap(),
    );
    assert!(pair.client.pull(here.token()).resolve().unwrap() == pattern(1, 100_000));
    assert!(pair.server.pull(there.token()).resolve().unwrap()[99_950..] == pattern(1, 50));
    drop((
        here.reclaim(PATIENCE).resolve().unwrap(),
        there.reclaim(PATIENCE).resolve().unwrap(),
    ));
    assert!(shared.thaw().is_ok());
}
