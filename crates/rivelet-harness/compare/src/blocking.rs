//! Messages of 8 bytes on rivelet's ordinary blocking calls. Every one is checked.

use anyhow::{Context, Result, ensure};
use rivelet::Connection;

use crate::timing::mean_micros;
use crate::{Args, Outcome, net};

/// The receiver of a stream confirms this many messages at a time.
const CONFIRMED: u64 = 1 << 16;

#[inline]
fn send(connection: &Connection, number: u64) -> Result<()> {
    (connection.send(number.to_le_bytes()).wait()).map_err(rivelet::Error::from)?;
    Ok(())
}

#[inline]
fn expect(connection: &Connection, number: u64) -> Result<()> {
    let message = connection.recv().wait()?.context("the peer has closed")?;
    ensure!(
        message.payload() == number.to_le_bytes(),
        "a message was changed"
    );
    Ok(())
}

/// Answers every message whose number is a multiple of `interval`.
fn answer(args: &Args, at: &str, interval: u64) -> Result<()> {
    let client = net::accept_one(args, at)?;
    for number in 1.. {
        expect(&client, number)?;
        if number & (interval - 1) == 0 {
            send(&client, number)?;
        }
    }
    Ok(())
}

pub(crate) fn serve_echo(args: &Args, at: &str) -> Result<()> {
    answer(args, at, 1)
}

pub(crate) fn serve_stream(args: &Args, at: &str) -> Result<()> {
    answer(args, at, CONFIRMED)
}

pub(crate) fn time_echo(args: &Args, address: &str) -> Result<Outcome> {
    let (server, mut number) = (net::endpoint()?.connect(address).wait()?, 0);
    let micros = mean_micros(args.time(), 100, || {
        number += 1;
        send(&server, number)?;
        expect(&server, number)
    })?;
    Ok(Outcome::new(micros, server.path()))
}

pub(crate) fn time_stream(args: &Args, address: &str) -> Result<Outcome> {
    let (server, mut number) = (net::endpoint()?.connect(address).wait()?, 0);
    let micros = mean_micros(args.time(), 1, || {
        for _ in 0..CONFIRMED {
            number += 1;
            send(&server, number)?;
        }
        expect(&server, number)
    })?;
    Ok(Outcome::new(CONFIRMED as f64 * 1e6 / micros, server.path()))
}
