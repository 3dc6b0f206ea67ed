use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rivelet_oncrpc::{Builder, CallHeader, Transport};
use serde_json::json;

use super::RoundTrips;
use crate::args::RpcPing;
use crate::output::Report;

pub(crate) fn rpc_ping(args: &RpcPing) -> Result<Report> {
    let RpcPing {
        address,
        program,
        program_version: version,
        count,
        tcp,
    } = args;
    let (transport, name) = if *tcp {
        (Transport::Tcp, "tcp")
    } else {
        (Transport::Rdma, "rdma")
    };
    let server = Builder::new(transport)
        .credits(1)
        .call_timeout(Duration::from_secs(10))
        .connect(address)?
        .wait()?;
    let (null, mut times) = (CallHeader::new(*program, *version, 0), RoundTrips::new());
    for _ in 0..*count {
        let (request, start) = (server.request(&null, &[])?, Instant::now());
        let reply = server.call(request).wait()?;
        times.record(start.elapsed());
        reply.results().with_context(|| {
            format!("{address} answers, but not for program {program} version {version}")
        })?;
    }
    Ok(Report {
        text: format!(
            "program {program} version {version} answered {count} NULL calls over {name}\n{}",
            times.text()
        ),
        json: json!({"transport": name, "encrypted": false, "rtt_us": times.json()}),
    })
}
