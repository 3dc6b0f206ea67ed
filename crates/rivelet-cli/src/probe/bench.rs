use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use rivelet::{Buffer, Connection, Endpoint, LeaseToken, Message, Span};
use serde_json::json;

use super::{RoundTrips, SERVICE, check_size, request, reserve, tag};
use crate::args::{Bench, Test};
use crate::network::{expect, hang_up, number};
use crate::output::Report;
use crate::units::{byte_rate, significant};

/// How many bytes of pushes are kept under way, so that the link never waits for this thread.
const PUSH_WINDOW: usize = 4 << 20;

pub(crate) fn bench(args: &Bench) -> Result<Report> {
    let (endpoint, server) = args.peer.connect(&SERVICE)?;
    let size = args.size.unwrap_or(if args.test == Test::Bandwidth {
        1 << 20
    } else {
        8
    });
    check_size(size, &server)?;
    let payload = Buffer::copy_from_slice(&vec![0xa5; size]);
    let time = args.seconds;

    let (text, key, value) = match args.test {
        Test::Latency => {
            reserve(size, &server)?;
            let times = warmed_up(time, |time| round_trips(&server, &payload, time))?;
            (times.text(), "rtt_us", times.json())
        }
        Test::Rate => {
            let rate = warmed_up(time, |time| {
                messages_per_second(&server, &payload, args.singly, time)
            })?;
            (
                format!("{} messages a second", significant(rate)),
                "msgs_per_s",
                rate.into(),
            )
        }
        Test::Bandwidth => {
            let rate = if args.messages {
                warmed_up(time, |time| {
                    messages_per_second(&server, &payload, true, time)
                })?
            } else {
                let token = LeaseToken::from_bytes(request(tag::LEND, size, &server)?.payload())?;
                warmed_up(time, |time| {
                    pushes_per_second(&endpoint, &token, &payload, time)
                })?
            };
            let bytes = rate * size as f64;
            let mib = bytes / f64::from(1 << 20);
            (byte_rate(bytes), "mib_per_s", mib.into())
        }
    };
    hang_up(&server);

    Ok(Report::of(
        &server,
        format!("{size} bytes each: {text}"),
        json!({"size": size, key: value}),
    ))
}

fn warmed_up<T>(time: Duration, measure: impl Fn(Duration) -> Result<T>) -> Result<T> {
    measure(time / 10)?;
    measure(time)
}

fn round_trips(server: &Connection, payload: &Buffer, time: Duration) -> Result<RoundTrips> {
    let mut times = RoundTrips::new();
    let start = Instant::now();
    let (mut last, end) = (start, start + time);
    while last < end {
        server
            .send(Message::from(payload.clone()).with_tag(tag::ECHO))
            .wait()?;
        expect(server, tag::ECHO)?;
        let now = Instant::now();
        times.record(now - std::mem::replace(&mut last, now));
    }
    Ok(times)
}

/// Counts what the server says that it received, over the time until it says so.
fn messages_per_second(
    server: &Connection,
    payload: &Buffer,
    singly: bool,
    time: Duration,
) -> Result<f64> {
    let tag = if singly { tag::SINK } else { tag::SINK_MANY };
    let message = Message::from(payload.clone()).with_tag(tag);
    let batch = vec![message; (65_536 / (payload.len() + 256)).max(1)];
    let start = Instant::now();
    while start.elapsed() < time {
        let fed = if singly {
            0
        } else {
            server.try_feed_many(&batch)?
        };
        // One that waits is enough to bring credit.
        for message in batch[fed..]
            .iter()
            .take(if singly { usize::MAX } else { 1 })
        {
            server.feed(message.clone()).wait()?;
        }
    }
    server
        .send(Message::default().with_tag(tag::COUNT))
        .wait()?;
    Ok(number(&expect(server, tag::COUNT)?)? as f64 / start.elapsed().as_secs_f64())
}

/// A push finishes only when the server has confirmed it.
fn pushes_per_second(
    endpoint: &Endpoint,
    token: &LeaseToken,
    payload: &Buffer,
    time: Duration,
) -> Result<f64> {
    let (source, depth) = (
        payload.clone().share(),
        (PUSH_WINDOW / payload.len().max(1)).clamp(2, 256),
    );
    let (mut under_way, mut finished) = (VecDeque::new(), 0u64);
    let start = Instant::now();
    loop {
        while under_way.len() < depth && start.elapsed() < time {
            under_way.push_back(endpoint.push_from(
                token,
                source.clone(),
                [Span::new(0, 0, source.len() as u64)],
            ));
        }
        let Some(oldest) = under_way.pop_front() else {
            return Ok(finished as f64 / start.elapsed().as_secs_f64());
        };
        oldest.wait()?;
        finished += 1;
    }
}
