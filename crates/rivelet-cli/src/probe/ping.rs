use std::time::Instant;

use anyhow::{Result, ensure};
use rivelet::{Buffer, Message};
use serde_json::json;

use super::{RoundTrips, SERVICE, check_size, reserve, tag};
use crate::args::Ping;
use crate::network::{expect, hang_up};
use crate::output::Report;

pub(crate) fn ping(args: &Ping) -> Result<Report> {
    let (_endpoint, server) = args.peer.connect(&SERVICE)?;
    check_size(args.size, &server)?;
    reserve(args.size, &server)?;
    let mut times = RoundTrips::new();
    let mut payload = vec![0; args.size];
    for round in 1..=args.count {
        fastrand::fill(&mut payload);
        let message = Message::from(Buffer::copy_from_slice(&payload)).with_tag(tag::ECHO);
        let start = Instant::now();
        server.send(message).wait()?;
        let echo = expect(&server, tag::ECHO)?;
        times.record(start.elapsed());
        ensure!(
            echo.payload() == payload,
            "round trip {round} came back with other bytes than were sent"
        );
    }
    hang_up(&server);

    let (sent, received) = (args.count, times.0.len());
    Ok(Report::of(
        &server,
        format!(
            "{sent} sent, {received} received and checked, {} bytes each\n{}",
            args.size,
            times.text()
        ),
        json!({"sent": sent, "received": received, "rtt_us": times.json()}),
    ))
}
