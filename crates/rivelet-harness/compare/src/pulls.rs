//! Pulls from an arena in which each word holds its own index, so that every byte can be checked.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rivelet::{Endpoint, LeaseToken, Piece, Region, Span};

use crate::timing::mean_micros;
use crate::{Args, Outcome, net};

const MIB: f64 = (1 << 20) as f64;
const READS: usize = 5;

/// The arena is twice the size of its blocks, so that no two of those touch.
pub(crate) fn serve(args: &Args, at: &str) -> Result<()> {
    let mut arena = Region::zeroed(2 * args.blocks * args.size).into_piece();
    for (index, word) in (0u64..).zip(arena.bytes_mut()?.as_chunks_mut().0) {
        *word = index.to_le_bytes();
    }
    let client = net::accept_one(args, at)?;
    let lease = client.lend(arena).map_err(rivelet::Error::from)?;
    (client.send(lease.token().to_bytes()).wait()).map_err(rivelet::Error::from)?;
    client.recv().wait()?;
    Ok(())
}

fn borrow(address: &str) -> Result<(Endpoint, rivelet::Connection, LeaseToken)> {
    let endpoint = net::endpoint()?;
    let server = endpoint.connect(address).wait()?;
    let message = server.recv().wait()?.context("the server has closed")?;
    Ok((endpoint, server, LeaseToken::from_bytes(message.payload())?))
}

fn check(landing: &Piece, spans: &[Span]) -> Result<()> {
    for span in spans {
        let (remote, local, len) = span.parts();
        let words = landing.bytes()?[local as usize..][..len as usize]
            .as_chunks()
            .0;
        ensure!(
            (words.iter().zip(remote / 8..)).all(|(word, index)| *word == index.to_le_bytes()),
            "a pull gave the wrong bytes"
        );
    }
    Ok(())
}

/// The median of a few pulls of shuffled blocks, which land packed. Clearing and checking are not timed.
pub(crate) fn time_cold(args: &Args, address: &str) -> Result<Outcome> {
    let (endpoint, server, token) = borrow(address)?;
    let (mut order, size) = (Vec::from_iter(0..args.blocks as u64), args.size as u64);
    fastrand::Rng::with_seed(7).shuffle(&mut order);
    let span = |(place, block): (u64, u64)| Span::new(2 * block * size, place * size, size);
    let spans = Vec::from_iter((0..).zip(order).map(span));

    let (mut landing, mut times) = (
        Region::zeroed(args.blocks * args.size).into_piece(),
        Vec::new(),
    );
    for _ in 0..=READS {
        landing.bytes_mut()?.fill(0xff);
        let start = Instant::now();
        let pull = endpoint.pull_into(&token, landing, spans.iter().copied());
        landing = pull.wait().map_err(rivelet::Error::from)?;
        times.push(start.elapsed());
        check(&landing, &spans)?;
    }
    // The first only warms up.
    times[1..].sort();
    let rate = landing.len() as f64 / MIB / times[1 + READS / 2].as_secs_f64();
    Ok(Outcome::new(rate, server.path()))
}

/// Pulls one block again and again, into two buffers in turn. A word in each 64 KiB is spoilt before
/// every pull and checked after it, and all of both buffers at the end.
pub(crate) fn time_hot(args: &Args, address: &str) -> Result<Outcome> {
    const STRIDE: usize = 64 << 10;

    let (endpoint, server, token) = borrow(address)?;
    let whole = [Span::new(0, 0, args.size as u64)];
    let samples = Vec::from_iter(
        (0..args.size as u64)
            .step_by(STRIDE)
            .map(|at| Span::new(at, at, 8)),
    );
    let buffers = Region::zeroed(2 * args.size).split(args.size);
    let mut pulls = VecDeque::from_iter(
        buffers
            .into_iter()
            .map(|it| endpoint.pull_into(&token, it, whole)),
    );
    let micros = mean_micros(args.time(), 1, || {
        let oldest = pulls.pop_front().context("two are under way")?;
        let mut landing = oldest.wait().map_err(rivelet::Error::from)?;
        check(&landing, &samples)?;
        (landing.bytes_mut()?.iter_mut().step_by(STRIDE)).for_each(|byte| *byte = 0xff);
        pulls.push_back(endpoint.pull_into(&token, landing, whole));
        Ok(())
    })?;
    for pull in pulls {
        check(&pull.wait().map_err(rivelet::Error::from)?, &whole)?;
    }
    Ok(Outcome::new(
        args.size as f64 / MIB * 1e6 / micros,
        server.path(),
    ))
}
