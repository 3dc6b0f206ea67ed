//! Silence, death and resets.

use std::time::Duration;

use rivelet_rudp::{Config, ConnectionError, SendError, reset_for};

use crate::network::{CLIENT, Network, SERVER};

const SECOND: Duration = Duration::from_secs(1);

fn sent_by(network: &mut Network, side: usize, time: Duration) -> Vec<Vec<u8>> {
    network.log = Some(Vec::new());
    network.run_for(time);
    network
        .log
        .take()
        .unwrap()
        .into_iter()
        .filter(|sent| sent.0 == side)
        .map(|sent| sent.1)
        .collect()
}

#[test]
fn idle_connection_lives_and_a_cut_one_fails_with_no_partial_message() {
    let mut network = Network::connected(Config::default());
    network.run_for(100 * SECOND);
    network.end(CLIENT).send(&[&[1; 900_000]]).unwrap();
    network.run_for(Duration::from_millis(4));
    network.path.loss = 1.0;
    network.run_for(10 * SECOND + Duration::from_millis(2));
    for side in [CLIENT, SERVER] {
        assert_eq!(
            network.end(side).error(),
            Some(&ConnectionError::TimedOut(10 * SECOND))
        );
        assert!(!network.end(side).has_message() && network.end(side).poll_timeout().is_none());
    }
}

#[test]
fn close_with_unacknowledged_data_and_a_silent_peer_times_out() {
    let mut network = Network::connected(Config::default());
    network.path.loss = 1.0;
    network.end(CLIENT).send(&[b"lost"]).unwrap();
    network.end(CLIENT).close(0);
    assert_eq!(network.end(CLIENT).send(&[b"late"]), Err(SendError::Closed));
    network.run_for(11 * SECOND);
    assert!(
        !network.end(CLIENT).is_closed()
            && matches!(
                network.end(CLIENT).error(),
                Some(ConnectionError::TimedOut(_))
            )
    );
}

#[test]
fn waiting_side_pings_every_250_ms_and_heeds_only_its_own_icmp_error() {
    let mut network = Network::connected(Config::default().idle_timeout(None));
    network.path.loss = 1.0;
    assert!(sent_by(&mut network, CLIENT, 5 * SECOND).is_empty());
    network.end(CLIENT).set_expecting(true);
    let mut pings = sent_by(&mut network, CLIENT, SECOND);
    assert_eq!(pings.len(), 4);

    pings[0][19] ^= 1;
    assert!(
        !network.end(CLIENT).handle_unreachable(&pings[0])
            && !network.end(CLIENT).handle_unreachable(&[])
    );
    assert!(network.end(CLIENT).handle_unreachable(&pings[1]));
    assert_eq!(
        network.end(CLIENT).error(),
        Some(&ConnectionError::Unreachable)
    );
}

#[test]
fn restarted_peer_resets_the_old_connection_even_of_tiny_messages() {
    let mut network = Network::connected(Config::default());
    network.path.loss = 1.0;
    network.end(CLIENT).send(&[b"x"]).unwrap();
    let mut reset = sent_by(&mut network, CLIENT, SECOND)
        .iter()
        .find_map(|datagram| reset_for(datagram))
        .unwrap();
    assert_eq!(reset_for(&reset), None);
    let now = network.now;
    reset[27] ^= 1;
    assert!(!network.end(CLIENT).handle_datagram(now, &reset));
    reset[27] ^= 1;
    assert!(network.end(CLIENT).handle_datagram(now, &reset));
    assert_eq!(network.end(CLIENT).error(), Some(&ConnectionError::Reset));
}
