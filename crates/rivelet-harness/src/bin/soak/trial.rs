//! Work that is measured in a process of its own.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rivelet::Transport;
use rivelet_harness::sandbox;
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::to_string;

use crate::{cancel, churn, crowd, flood, scale, stall, wakeups};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Trial {
    Cancel,
    Lender { host: SocketAddr },
    Churn { rounds: u32 },
    Crowd { peers: usize, idle: bool },
    Visitors { peers: usize, host: SocketAddr },
    Flood { senders: usize },
    Flooders { senders: usize, host: SocketAddr },
    Pulls { count: usize },
    Waiters { count: usize },
    Spans { count: usize },
    Blocks { count: usize },
    Message { size: usize },
    Stall { size: usize, seconds: u64 },
    Wakeups { seconds: u64 },
}

/// A trial under way, which is killed if this is dropped.
pub(crate) struct Running(Child, String);

impl Trial {
    pub(crate) fn start(self, link: Transport) -> Result<Running> {
        let child = Command::new(std::env::current_exe()?)
            .args(["--link", link.name(), "--trial", &to_string(&self)?])
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Running(child, format!("{self:?} on {link}")))
    }

    pub(crate) fn run<Figures: DeserializeOwned>(self, link: Transport) -> Result<Figures> {
        self.start(link)?.finish()
    }

    /// The child's part.
    pub(crate) fn perform(trial: &str, link: Transport) -> Result<()> {
        sandbox::die_with_parent()?;
        sandbox::abort_on_panic();
        let figures = match serde_json::from_str(trial)? {
            Self::Cancel => to_string(&cancel::cancel(link)?),
            Self::Lender { host } => to_string(&cancel::lend(link, host)?),
            Self::Churn { rounds } => to_string(&churn::trial(link, rounds)?),
            Self::Crowd { peers, idle } => to_string(&crowd::host(link, peers, idle)?),
            Self::Visitors { peers, host } => to_string(&crowd::visit(link, peers, host)?),
            Self::Flood { senders } => to_string(&flood::serve(link, senders)?),
            Self::Flooders { senders, host } => to_string(&flood::send(link, senders, host)?),
            Self::Pulls { count } => to_string(&scale::pulls(link, count)?),
            Self::Waiters { count } => to_string(&scale::waiters(link, count)?),
            Self::Spans { count } => to_string(&scale::spans(link, count)?),
            Self::Blocks { count } => to_string(&scale::blocks(link, count)?),
            Self::Message { size } => to_string(&scale::message(link, size)?),
            Self::Stall { size, seconds } => to_string(&stall::trial(link, size, seconds)?),
            Self::Wakeups { seconds } => to_string(&wakeups::trial(link, seconds)?),
        };
        println!("{}", figures?);
        Ok(())
    }
}

impl Running {
    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub(crate) fn finish<Figures: DeserializeOwned>(mut self) -> Result<Figures> {
        let output = std::io::read_to_string(self.0.stdout.take().context("it has no output")?)?;
        let status = self.0.wait()?;
        ensure!(status.success(), "{} failed ({status})", self.1);
        Ok(serde_json::from_str(&output)?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only if it has already ended and been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
