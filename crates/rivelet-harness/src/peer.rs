//! A peer's process, which speaks in lines on its standard input and output.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use anyhow::{Context as _, Result, ensure};
use crossbeam_channel::Receiver;
use data_encoding::HEXLOWER;
use rivelet_ucx::{Context, ContextBuilder};

use crate::PATIENCE;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fabric {
    SharedMemory,
    Tcp,
}

impl Fabric {
    pub(crate) fn context(self) -> ContextBuilder {
        match self {
            Self::SharedMemory => Context::builder().transports("posix,cma"),
            Self::Tcp => Context::builder().tcp("lo"),
        }
    }

    /// Left alone, a peer's UCX would listen on every interface.
    fn environment(self) -> [(&'static str, &'static str); 2] {
        match self {
            Self::SharedMemory => [("UCX_TLS", "sm"), ("UCX_MM_ERROR_HANDLING", "y")],
            Self::Tcp => [("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")],
        }
    }
}

/// It is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub(crate) fn start(program: &Path, fabric: Fabric) -> Result<Self> {
        let mut child = Command::new(program)
            .envs(fabric.environment())
            .env("UCX_LOG_FILE", "stderr")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {program:?}"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = crossbeam_channel::bounded(1);
        thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    pub(crate) fn tell(&mut self, line: &str) -> Result<()> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}").context("the peer has gone")
    }

    /// Returns the rest of the next line, which must begin with `start`.
    pub(crate) fn hear(&mut self, start: &str) -> Result<String> {
        let line = self
            .lines
            .recv_timeout(PATIENCE)
            .with_context(|| format!("the peer never said \"{start:.80}\""))?;
        let rest = line.strip_prefix(start).map(str::to_owned);
        rest.with_context(|| {
            format!(
                "the peer said \"{:.200}\" and not \"{start:.80}\"",
                line.escape_debug().to_string()
            )
        })
    }

    pub(crate) fn expect(&mut self, line: &str) -> Result<()> {
        ensure!(
            self.hear(line)?.is_empty(),
            "the peer said more than \"{line:.80}\""
        );
        Ok(())
    }

    pub(crate) fn hear_address(&mut self) -> Result<Vec<u8>> {
        Ok(HEXLOWER.decode(self.hear("address ")?.as_bytes())?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has already ended and been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
