//! Two threads, each of which drives both ends of a connection of its own.

use std::thread;

use anyhow::{Context, Result, ensure};
use rivelet::{Connection, Endpoint};

use crate::timing::mean_micros;
use crate::{Args, Outcome, net};

fn pair(endpoint: &Endpoint) -> Result<[Connection; 2]> {
    let listener = endpoint.listen("127.0.0.1:0")?;
    let near = endpoint.connect(listener.address()).wait()?;
    Ok([near, listener.accept().wait()?.context("it has closed")?])
}

fn round_trips_a_second(args: &Args, [near, far]: &[Connection; 2]) -> Result<f64> {
    let mut number = 0u64;
    let micros = mean_micros(args.time(), 100, || {
        number += 1;
        for (from, to) in [(near, far), (far, near)] {
            (from.send(number.to_le_bytes()).wait()).map_err(rivelet::Error::from)?;
            let message = to.recv().wait()?.context("the peer has closed")?;
            ensure!(message.payload() == number.to_le_bytes(), "it was changed");
        }
        Ok(())
    })?;
    Ok(1e6 / micros)
}

pub(crate) fn rate(args: &Args) -> Result<Outcome> {
    let first = net::endpoint()?;
    let second = if args.separate {
        net::endpoint()?
    } else {
        first.clone()
    };
    let pairs = [pair(&first)?, pair(&second)?];
    let rates = thread::scope(|scope| {
        let threads = pairs
            .each_ref()
            .map(|pair| scope.spawn(|| round_trips_a_second(args, pair)));
        threads.map(|thread| thread.join().expect("it does not panic"))
    });
    Ok(Outcome::new(
        rates.into_iter().sum::<Result<f64>>()?,
        pairs[0][0].path(),
    ))
}
