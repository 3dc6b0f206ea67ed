//! What the processes and their supervisor tell each other, as lines of JSON.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use rivelet::Incarnation;
pub(crate) use rivelet_harness::clock::{Time, now};
use serde::{Deserialize, Serialize};

/// One life of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) node: u8,
    pub(crate) life: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.node, self.life)
    }
}

impl FromStr for Process {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (node, life) = text.split_once('.').context("it is not NODE.LIFE")?;
        Ok(Self {
            node: node.parse()?,
            life: life.parse()?,
        })
    }
}

/// Names one attempt to connect, and the connection that came of it. It is the dialler's hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) dialler: Process,
    pub(crate) listener: Process,
    pub(crate) number: u32,
}

impl Call {
    pub(crate) fn other_than(self, process: Process) -> Process {
        if process == self.dialler {
            self.listener
        } else {
            self.dialler
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}>{}#{}", self.dialler, self.listener, self.number)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// A node that this one dials has started.
    Meet {
        process: Process,
        incarnation: Incarnation,
    },
    /// Send flat out for a moment, so that the coming fault finds bytes on their way.
    Surge,
    /// Send a message whose arrival the peer reports.
    Mark,
    /// Close each connection that this node dialled, and dial again.
    Redial,
    /// Close each connection once it has carried traffic both ways.
    Drain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Listening {
        incarnation: Incarnation,
    },
    Opened {
        call: Call,
        link: String,
    },
    Ended {
        call: Call,
        end: End,
    },
    /// A dial or a transfer failed, which only a fault may cause.
    Mishap {
        call: Call,
        since: Time,
        error: String,
    },
    /// Dialling the address of a node's earlier life said that it has restarted.
    ToldOfRestart,
    /// The message that the peer was ordered to mark has arrived.
    Marked,
    /// The machine did not run this process.
    Starved {
        since: Time,
    },
    /// A promise was broken, whatever the faults.
    Wrong(String),
    Drained,
}

/// One side's account of a connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) error: Option<String>,
    pub(crate) timed_out: bool,
    /// When this side began to close it or abort it.
    pub(crate) closed_at: Option<Time>,
    pub(crate) aborted: bool,
    pub(crate) accepted: u64,
    pub(crate) unconfirmed: u64,
    pub(crate) unsent: u64,
    pub(crate) received: u64,
    /// Whether receiving ended with `None`, and not with an error.
    pub(crate) received_all: bool,
    pub(crate) transfers: u64,
    /// The bytes of received messages and of finished transfers.
    pub(crate) bytes: u64,
}
