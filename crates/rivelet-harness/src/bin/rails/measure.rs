//! Runs the sender and the receiver, and turns the receiver's progress into figures.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::Receiver;
use rivelet_harness::clock::{Time, now};
use rivelet_harness::network::{Host, Network};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::progress::Progress;

/// Only a run that has failed is silent for this long.
const PATIENCE: Duration = Duration::from_secs(30);
/// Pulls are timed until they have taken this long together.
const PULLING: Duration = Duration::from_secs(1);
/// How long a stream runs before its rails are compared, and for how long they are.
const WARM_UP: Duration = Duration::from_millis(700);
const COMPARING: Duration = Duration::from_millis(300);
/// A run ends once the stream has flowed for this long after the cut without a stall.
const RECOVERED: Duration = Duration::from_millis(1500);
/// A longer gap between blocks is a stall. Shorter ones come from queues and the scheduler too.
const STALL: Duration = Duration::from_millis(20);

/// A sender or a receiver, which is killed when this is dropped.
struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    fn start(network: &Network, host: Host, role: &str) -> Result<Self> {
        let mut child = (network.command(host, env::current_exe()?))
            .args(env::args_os().skip(1))
            .args(["--role", role])
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("the child has no output")?);
        let (sender, lines) = crossbeam_channel::unbounded();
        thread::spawn(move || {
            (output.lines().map_while(Result::ok)).try_for_each(|it| sender.send(it))
        });
        Ok(Self { child, lines })
    }

    fn next(&self) -> Result<Progress> {
        let line = self.lines.recv_timeout(PATIENCE);
        Ok(serde_json::from_str(
            &line.context("a process failed or hung")?,
        )?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has already ended and been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Flow<'a> {
    network: &'a Network,
    /// It is dropped first, since it would complain of the sender's death.
    receiver: Process,
    sender: Process,
    path: String,
}

impl<'a> Flow<'a> {
    fn start(network: &'a Network) -> Result<Self> {
        let sender = Process::start(network, Host::Listener, "sender")?;
        sender.next()?;
        let receiver = Process::start(network, Host::Dialler, "receiver")?;
        let Progress::Connected { path } = receiver.next()? else {
            bail!("the receiver named no path");
        };
        Ok(Self {
            network,
            receiver,
            sender,
            path,
        })
    }

    /// Does `work`, and returns also the bytes that each rail carried meanwhile.
    fn counting<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<u64>)> {
        let carried = || self.network.carried(self.sender.child.id());
        let (before, output, after) = (carried()?, work()?, carried()?);
        let bytes = after
            .iter()
            .zip(before)
            .map(|(after, before)| after - before);
        Ok((output, bytes.collect()))
    }

    fn next_pull(&self) -> Result<(usize, Duration)> {
        match self.receiver.next()? {
            Progress::Pulled { bytes, during } => Ok((bytes, during.end - during.start)),
            other => bail!("the receiver reported {other:?} in place of a pull"),
        }
    }

    fn next_block(&self) -> Result<Time> {
        match self.receiver.next()? {
            Progress::BlockArrived(at) => Ok(at),
            other => bail!("the receiver reported {other:?} in place of a block"),
        }
    }

    /// Returns when the first block after `length` from now arrived.
    fn stream_for(&self, length: Duration) -> Result<Time> {
        let end = now() + length;
        loop {
            let at = self.next_block()?;
            if at >= end {
                return Ok(at);
            }
        }
    }
}

impl Drop for Flow<'_> {
    /// A stopped sender does not complain of the receiver's death.
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.sender.child), Signal::STOP);
    }
}

/// The first pull opens the rails, and is not timed.
pub(crate) fn bulk(network: &Network) -> Result<Value> {
    let flow = Flow::start(network)?;
    flow.next_pull()?;
    let (mib_per_s, carried) = flow.counting(|| {
        let (mut bytes, mut time) = (0, Duration::ZERO);
        while time < PULLING {
            let pull = flow.next_pull()?;
            (bytes, time) = (bytes + pull.0, time + pull.1);
        }
        Ok(bytes as f64 / f64::from(1 << 20) / time.as_secs_f64())
    })?;
    Ok(json!({"path": flow.path, "mib_per_s": mib_per_s, "bytes_on_rails": carried}))
}

/// MPTCP falls back to one path without a word, so with `must_stripe` every rail has to be in use.
pub(crate) fn stall(network: &Network, must_stripe: bool) -> Result<Value> {
    let flow = Flow::start(network)?;
    flow.stream_for(WARM_UP)?;
    let (last, carried) = flow.counting(|| flow.stream_for(COMPARING))?;
    let rails = (0..network.rails()).zip(&carried);
    let (busy, most) = rails
        .max_by_key(|rail| rail.1)
        .context("there is no rail")?;
    ensure!(
        !must_stripe || carried.iter().all(|bytes| *bytes > most / 100),
        "it did not use every rail: they carried {carried:?} bytes"
    );

    // The data is cut first, so that none arrives between the two commands.
    for host in [Host::Dialler, Host::Listener] {
        network.drop_arrivals(host, busy)?;
    }
    let (cut, mut gaps) = (now(), Gaps::after(last));
    while gaps.last < cut.max(gaps.resumed) + RECOVERED {
        ensure!(gaps.last < cut + PATIENCE, "the stream keeps stalling");
        gaps.record(
            flow.next_block()
                .context("the stream did not survive the cut")?,
        );
    }
    let millis = |time: Duration| time.as_secs_f64() * 1e3;
    Ok(json!({
        "path": flow.path,
        "longest_ms": millis(gaps.longest),
        "lost_ms": millis(gaps.lost()),
        "stalls": gaps.stalls,
        "cut_rail": busy,
        "bytes_on_rails": carried,
    }))
}

/// The gaps between arrivals.
#[derive(Default)]
struct Gaps {
    last: Time,
    /// When the latest stall ended.
    resumed: Time,
    longest: Duration,
    stalls: u32,
    stalled: Duration,
}

impl Gaps {
    fn after(last: Time) -> Self {
        Self {
            last,
            ..Self::default()
        }
    }

    fn record(&mut self, arrival: Time) {
        let gap = arrival - self.last;
        (self.last, self.longest) = (arrival, self.longest.max(gap));
        if gap > STALL {
            self.resumed = arrival;
            self.stalls += 1;
            self.stalled += gap;
        }
    }

    /// All the stalls together, or where there was none, the longest gap.
    fn lost(&self) -> Duration {
        self.stalled.max(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_lost_is_every_stall_and_no_ordinary_gap() {
        let millis = Duration::from_millis;
        let mut gaps = Gaps::after(millis(1000));
        for at in [1002, 1005] {
            gaps.record(millis(at));
        }
        assert_eq!((gaps.stalls, gaps.lost()), (0, millis(3)));
        for at in [1205, 1207, 1257, 1260] {
            gaps.record(millis(at));
        }
        assert_eq!((gaps.longest, gaps.lost()), (millis(200), millis(250)));
        assert_eq!(gaps.resumed, millis(1257));
    }
}
