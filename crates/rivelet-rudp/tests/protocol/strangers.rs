//! Short, foreign, stale and lying datagrams.

use std::time::{Duration, Instant};

use rivelet_rudp::{Acceptor, Admission, Config, Connection, ConnectionError, Identity, reset_for};

use crate::each_seed;
use crate::network::{CLIENT, Network, Path, SERVER, address};

fn transmit(connection: &mut Connection, now: Instant) -> Option<Vec<u8>> {
    let mut buffer = [0; Config::MAX_DATAGRAM];
    connection
        .poll_transmit(now, &mut buffer)
        .map(|len| buffer[..len].to_vec())
}

fn answer(admission: Admission) -> Vec<u8> {
    let Admission::Answer(answer) = admission else {
        panic!("{admission:?}")
    };
    answer
}

#[test]
fn no_state_is_made_until_the_cookie_comes_back_from_its_address_in_time() {
    let now = Instant::now();
    let acceptor = Acceptor::new(now, [1; 16]);
    let mut client = Connection::connect(now, Config::default(), Identity::from_random([2; 16]));
    let first = transmit(&mut client, now).unwrap();
    assert!(matches!(
        acceptor.handle_request(now, address(0), &first[..1199]),
        Admission::Ignore
    ));
    let retry = answer(acceptor.handle_request(now, address(0), &first));
    assert_eq!((first.len(), retry.len()), (1200, 66));

    client.handle_datagram(now, &retry);
    let second = transmit(&mut client, now).unwrap();
    answer(acceptor.handle_request(now, address(1), &second));
    answer(acceptor.handle_request(now + Duration::from_secs(11), address(0), &second));
    answer(Acceptor::new(now, [3; 16]).handle_request(now, address(0), &second));
    let Admission::Proven(request) = acceptor.handle_request(now, address(0), &second) else {
        panic!()
    };

    // Replaying the request draws the same small answer each time, and opens nothing.
    let mut server = Connection::accept(
        now,
        Config::default(),
        Identity::from_random([4; 16]),
        &request,
    );
    server.send(&[&[0; 5000]]).unwrap();
    let response = transmit(&mut server, now).unwrap();
    assert!(server.handle_datagram(now, &second));
    assert_eq!(
        [transmit(&mut server, now), transmit(&mut server, now)],
        [Some(response), None]
    );
    assert!(!server.is_established());
}

#[test]
fn other_version_and_refusal_are_reported() {
    let now = Instant::now();
    for (status, error) in [
        (3, ConnectionError::Version(2)),
        (2, ConnectionError::Refused),
    ] {
        let mut client =
            Connection::connect(now, Config::default(), Identity::from_random([2; 16]));
        let mut request = transmit(&mut client, now).unwrap();
        request[24] = 1;
        let mut response =
            answer(Acceptor::new(now, [1; 16]).handle_request(now, address(0), &request));
        assert_eq!(response[25], 3);
        response[25] = status;
        client.handle_datagram(now, &response);
        assert_eq!(client.error(), Some(&error));
    }
}

/// A connection in use, and every datagram that it has seen.
fn recorded(seed: u64) -> (Network, Vec<(usize, Vec<u8>)>) {
    let mut network = Network::new(
        seed,
        Config::default(),
        Path {
            loss: 0.1,
            ..Path::default()
        },
    );
    network.log = Some(Vec::new());
    network.end(CLIENT).send(&[&[1; 40_000]]).unwrap();
    network.run_for(Duration::from_secs(5));
    assert_eq!(network.end(SERVER).recv(<[u8]>::len), Some(40_000));
    network.path.loss = 0.0;
    network.run_for(Duration::from_millis(100));
    let log = network.log.take().unwrap();
    (network, log)
}

fn assert_works(network: &mut Network) {
    network.end(CLIENT).send(&[b"still here"]).unwrap();
    network.run_for(Duration::from_secs(1));
    assert_eq!(
        network.end(SERVER).recv(<[u8]>::to_vec).unwrap(),
        b"still here"
    );
    assert!(!network.end(SERVER).has_message() && network.end(CLIENT).unacknowledged() == 0);
}

#[test]
fn stale_and_foreign_datagrams_disturb_nothing_and_draw_nothing_larger() {
    each_seed(20, |seed| {
        let ((mut network, own), (_, foreign)) = (recorded(seed), recorded(seed + 1000));
        let (now, acceptor) = (network.now, Acceptor::new(network.now, [5; 16]));
        let cuts = Vec::from_iter(
            own.iter()
                .map(|(from, datagram)| (*from, datagram[..network.random.usize(..20)].to_vec())),
        );
        let before = [CLIENT, SERVER]
            .map(|side| network.end(side).stats().dropped_datagrams)
            .iter()
            .sum::<u64>();
        for (from, datagram) in foreign.iter().chain(&cuts) {
            assert!(!network.end(1 - from).handle_datagram(now, datagram));
            assert_eq!(transmit(network.end(1 - from), now), None);
            assert!(reset_for(datagram).is_none_or(|reset| reset.len() < datagram.len()));
            match acceptor.handle_request(now, address(0), datagram) {
                Admission::Answer(answer) => assert!(answer.len() < datagram.len()),
                admission => assert!(matches!(admission, Admission::Ignore)),
            }
        }
        let after = [CLIENT, SERVER]
            .map(|side| network.end(side).stats().dropped_datagrams)
            .iter()
            .sum::<u64>();
        assert_eq!(after - before, (foreign.len() + cuts.len()) as u64);

        // The first time round, a datagram that was lost is news.
        for (index, (from, datagram)) in own.iter().chain(&own).enumerate() {
            network.end(1 - from).handle_datagram(now, datagram);
            let drawn = std::iter::from_fn(|| transmit(network.end(1 - from), now))
                .map(|answer| answer.len())
                .sum::<usize>();
            assert!(index < own.len() || drawn <= datagram.len());
        }
        assert_works(&mut network);
    });
}

#[test]
fn lies_under_the_right_mark_are_dropped() {
    let mut network = Network::connected(Config::default());
    network.log = Some(Vec::new());
    network.end(CLIENT).send(&[b"one"]).unwrap();
    network.run_for(Duration::from_millis(10));
    network.end(SERVER).recv(|_| ()).unwrap();
    let [(CLIENT, data), (SERVER, ack)] = &network.log.take().unwrap()[..] else {
        panic!()
    };
    // Adds to the 32-bit number whose halves are at these offsets.
    let add = |datagram: &[u8], [high, low]: [usize; 2], amount: u32| {
        let mut changed = datagram.to_vec();
        let [a, b, c, d] = u32::from_be_bytes([
            changed[high],
            changed[high + 1],
            changed[low],
            changed[low + 1],
        ])
        .wrapping_add(amount)
        .to_be_bytes();
        [
            changed[high],
            changed[high + 1],
            changed[low],
            changed[low + 1],
        ] = [a, b, c, d];
        changed
    };
    let (sequence, offset, acknowledged) = ([12, 16], [8, 10], [10, 8]);
    let next = add(data, sequence, 1);
    let lies = [
        (SERVER, add(&next, sequence, 256)),
        (SERVER, add(&next, offset, 1)),
        (SERVER, [&next[..], b"longer"].concat()),
        (CLIENT, add(ack, acknowledged, 1)),
        (CLIENT, [&ack[..], &[0, 1, 0, 4, 0, 40, 0, 1]].concat()),
        (CLIENT, [&ack[..], &[0, 2, 0, 9, 0]].concat()),
    ];
    let now = network.now;
    for (side, lie) in lies {
        assert!(!network.end(side).handle_datagram(now, &lie), "{lie:02x?}");
        assert_eq!(transmit(network.end(side), now), None);
    }
    assert!(
        network
            .end(CLIENT)
            .handle_datagram(now, &[&ack[..], &[0, 99, 0, 1, 0]].concat()),
        "an unknown record is skipped"
    );
    assert_works(&mut network);
}

#[test]
fn changed_datagrams_never_panic() {
    each_seed(300, |seed| {
        let mut network = Network::new(
            seed,
            Config::default().window(64),
            Path {
                loss: 0.1,
                ..Path::default()
            },
        );
        network.log = Some(Vec::new());
        network.end(CLIENT).send(&[&[1; 200_000]]).unwrap();
        network.run(Duration::from_secs(2), |network| {
            // Half of the paths shrink, so that there are fragments too.
            if seed % 2 == 1 && network.end(CLIENT).stats().max_datagram == 1452 {
                (network.path.mtu, network.path.mtu_is_local) = (1000, true);
            }
            if let Some((from, mut datagram)) = network.log.as_mut().unwrap().pop() {
                let (at, now) = (network.random.usize(..datagram.len().min(70)), network.now);
                datagram[at] ^= 1 << network.random.u8(..8);
                network
                    .side(0, 1 - from)
                    .map(|end| end.handle_datagram(now, &datagram));
            }
            false
        });
        let longest = std::iter::from_fn(|| network.side(0, SERVER)?.recv(<[u8]>::len)).max();
        assert!(longest.unwrap_or(0) <= 200_000);
    });
}
