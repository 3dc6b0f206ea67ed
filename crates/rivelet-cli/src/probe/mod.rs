//! The commands that time a peer, and `serve`, which answers two of them.

mod bench;
mod budget;
mod ping;
mod rpc_ping;
mod serve;

use std::time::Duration;

use hdrhistogram::Histogram;
use rivelet::{Connection, Message};
use serde_json::json;

pub(crate) use self::bench::bench;
pub(crate) use self::ping::ping;
pub(crate) use self::rpc_ping::rpc_ping;
pub(crate) use self::serve::serve;
use crate::network::{Service, expect};

pub(crate) static SERVICE: Service = Service {
    hello: "rivelet probe 1",
    refusal: "this is `rivelet serve`, which answers only `ping` and `bench`",
};

/// The largest echo that needs no reservation.
const SMALL_ECHO: usize = 4096;

mod tag {
    /// Comes back as it is. A large one must follow a `RESERVE`.
    pub(super) const ECHO: u16 = 1;
    /// Is counted and dropped.
    pub(super) const SINK: u16 = 2;
    /// Is answered with how many have been dropped since the last of these.
    pub(super) const COUNT: u16 = 3;
    /// Names a size, and is answered with the token of a writable buffer of that size.
    pub(super) const LEND: u16 = 4;
    /// Like `SINK`, and is received in batches.
    pub(super) const SINK_MANY: u16 = 5;
    /// Names the size of later echoes, and is answered once the server has the memory for them.
    pub(super) const RESERVE: u16 = 6;
}

/// Round-trip times, in nanoseconds.
struct RoundTrips(Histogram<u64>);

impl RoundTrips {
    fn new() -> Self {
        Self(Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are valid"))
    }

    #[inline]
    fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    fn microseconds(&self) -> [f64; 5] {
        let [p50, p99] = [0.5, 0.99].map(|quantile| self.0.value_at_quantile(quantile));
        [self.0.min(), p50, p99, self.0.max(), self.0.mean() as u64]
            .map(|time| time as f64 / 1000.0)
    }

    fn text(&self) -> String {
        let [min, p50, p99, max, _] = self.microseconds();
        format!("round trip in µs: min {min:.2}, median {p50:.2}, p99 {p99:.2}, max {max:.2}")
    }

    fn json(&self) -> serde_json::Value {
        let [min, p50, p99, max, mean] = self.microseconds();
        json!({"min": min, "p50": p50, "p99": p99, "max": max, "mean": mean})
    }
}

/// Sends enough bulk for a connection to open every rail, and waits until no more come.
pub(crate) fn call_for_rails(server: &Connection) -> anyhow::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(1);

    let size = server.limits().max_message.min(64 << 10);
    let message = Message::from(vec![0; size]).with_tag(tag::SINK);
    for _ in 0..64 {
        server.send(message.clone()).wait()?;
    }
    request(tag::COUNT, 0, server)?;
    let mut known = 0;
    while std::mem::replace(&mut known, server.rails().len()) < known {
        std::thread::sleep(PATIENCE);
    }
    Ok(())
}

/// Refuses a size before any memory is allocated for it.
fn check_size(size: usize, connection: &Connection) -> anyhow::Result<()> {
    let limit = connection.limits().max_message;
    anyhow::ensure!(
        size <= limit,
        "a message of {size} bytes is over this connection's limit of {limit}; raise RIVELET_MAX_MESSAGE on both sides"
    );
    Ok(())
}

/// Waits until the server can echo messages of `size` bytes.
fn reserve(size: usize, server: &Connection) -> anyhow::Result<()> {
    if size > SMALL_ECHO {
        request(tag::RESERVE, size, server)?;
    }
    Ok(())
}

/// Asks the server for memory, and waits for this client's turn.
fn request(tag: u16, size: usize, server: &Connection) -> anyhow::Result<Message> {
    let request = Message::new((size as u64).to_le_bytes(), []).with_tag(tag);
    server.send(request).wait()?;
    expect(server, tag)
}
