//! From a name to a connection or a listener.

use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rivelet_blob::DialPoint;
use rivelet_core::race::Race;

use crate::{Error, ErrorKind};

/// There is at least one.
pub(crate) fn resolve(point: &DialPoint) -> Result<Vec<SocketAddr>, Error> {
    let unknown = |why: &dyn Display| {
        let text = format_args!("the name {} is unknown: {why}", point.host());
        Error::new(ErrorKind::Unreachable, text)
    };
    let found = (point.host(), point.port()).to_socket_addrs();
    let addresses = Vec::from_iter(found.map_err(|cause| unknown(&cause))?);
    if addresses.is_empty() {
        return Err(unknown(&"it has no address"));
    }
    Ok(addresses)
}

/// Blocks until `dial` succeeds for one of the addresses. It blocks too, for at most the time that
/// it is given, so each attempt has a thread. What a loser makes is dropped.
pub(crate) fn race<T: Send + 'static>(
    addresses: Vec<SocketAddr>,
    deadline: Instant,
    dial: impl Fn(SocketAddr, Duration) -> Result<T, Error> + Send + Sync + 'static,
) -> Result<T, Error> {
    let mut race = Race::new(Instant::now(), deadline);
    race.extend(addresses, |&address| address);
    let (dial, (report, results)) = (Arc::new(dial), mpsc::channel());
    let mut failure = None;
    loop {
        let now = Instant::now();
        if let Some(address) = race.poll_start(now) {
            let (dial, reporter) = (dial.clone(), report.clone());
            let attempt = move || {
                // Nobody listens once the race is over.
                let _ = reporter.send(dial(address, deadline - now));
            };
            if let Err(cause) = thread::Builder::new().spawn(attempt) {
                report
                    .send(Err(Error::io("start a thread", cause)))
                    .expect("this function has the receiver");
            }
        }
        if race.is_lost(now) || now >= deadline {
            let late = || Error::new(ErrorKind::TimedOut, "nothing answered in time");
            return Err(failure.unwrap_or_else(late));
        }
        let wake_at = race.poll_timeout().unwrap_or(deadline);
        match results.recv_timeout(wake_at.saturating_duration_since(now)) {
            Ok(Ok(winner)) => return Ok(winner),
            Ok(Err(error)) => {
                race.handle_failure(Instant::now());
                failure.get_or_insert(error);
            }
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn slow_attempt_is_overlapped_and_kept_alive() {
        let addresses =
            Vec::from_iter((1..=3).map(|port| SocketAddr::from(([192, 0, 2, 1], port))));
        let (all_started, hour) = (Barrier::new(3), Duration::from_secs(3600));
        let winner = race(addresses, Instant::now() + hour, move |address, time| {
            assert!(time > hour * 9 / 10);
            all_started.wait();
            match address.port() {
                1 => Ok(1),
                _ => Err(Error::invalid("no")),
            }
        });
        assert_eq!(winner.unwrap(), 1);
    }
}
