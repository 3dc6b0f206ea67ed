//! The command line. Scripts depend on every name here.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use rivelet::{DialPoint, Transport};
use rivelet_oncrpc::nfs3;

/// Ping, benchmark and move files over RDMA, shared memory, TCP or UDP.
#[derive(Parser)]
#[command(name = "rivelet", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Log each connection and its end
    #[arg(short, long, global = true)]
    pub(crate) verbose: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Answer `ping` and `bench` until interrupted
    Serve(Listening),
    /// Time round trips to `serve`, checking each payload
    Ping(Ping),
    /// Measure latency, message rate or bandwidth against `serve`
    Bench(Bench),
    /// Take one file from `send`, then exit
    Recv(Recv),
    /// Send a file to `recv`
    Send(Send),
    /// Show devices and limits, say how to fix what is missing, and try each route to a peer
    Doctor(Doctor),
    /// Explain a message that is given as hex
    Decode(Decode),
    /// Time ONC RPC NULL calls over RDMA, by default to an NFS version 3 server
    RpcPing(RpcPing),
    /// Print a script that completes this command in a shell
    Completions {
        /// The shell to write it for
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Network {
    /// `auto`, or a comma-separated list of shm, verbs, tcp, rudp and ucx, best first [default: auto]
    #[arg(long, value_name = "LIST", value_parser = Transport::parse_list)]
    pub(crate) transport: Option<Transports>,
    /// Make both sides prove that they have the secret in this file [default: ~/.config/rivelet/secret]
    #[arg(long, value_name = "PATH")]
    pub(crate) secret_file: Option<PathBuf>,
    /// Use no secret, and so let anyone in; both sides need it
    #[arg(long, conflicts_with = "secret_file")]
    pub(crate) no_secret: bool,
    /// Send in the clear after the handshake, with no copies; both sides need it
    #[arg(long)]
    pub(crate) trusted_network: bool,
}

/// An alias keeps clap from taking the list for a flag that repeats.
type Transports = Vec<Transport>;

#[derive(Args)]
pub(crate) struct Listening {
    /// Where to listen; port 0 picks one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    pub(crate) listen: DialPoint,
    /// Where peers should dial, if that differs; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) advertise: Vec<DialPoint>,
    /// Write the address to this file once ready; `-` is standard output
    #[arg(long, value_name = "PATH")]
    pub(crate) address_file: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) network: Network,
}

#[derive(Args)]
pub(crate) struct Dialling {
    /// HOST:PORT, the text of an address, or @PATH of a file that holds either
    pub(crate) address: String,
    #[command(flatten)]
    pub(crate) network: Network,
}

#[derive(Args)]
pub(crate) struct Ping {
    #[command(flatten)]
    pub(crate) peer: Dialling,
    /// How many round trips
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) count: u64,
    /// The payload's size, such as 64, 4k or 1MiB
    #[arg(long, value_name = "BYTES", default_value = "8", value_parser = size)]
    pub(crate) size: usize,
}

#[derive(Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    pub(crate) peer: Dialling,
    /// What to measure
    #[arg(long, ignore_case = true)]
    pub(crate) test: Test,
    /// The size of each message or transfer [default: 8, or 1MiB for bandwidth]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub(crate) size: Option<usize>,
    /// How long to measure, after a tenth of that to warm up
    #[arg(long, value_name = "S", default_value = "3", value_parser = seconds)]
    pub(crate) seconds: Duration,
    /// Measure bandwidth with messages, which arrive in pooled buffers, in place of pushes
    #[arg(long)]
    pub(crate) messages: bool,
    /// Measure the rate with a call for each message on both sides, in place of batches
    #[arg(long)]
    pub(crate) singly: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Test {
    Latency,
    Rate,
    Bandwidth,
}

#[derive(Args)]
pub(crate) struct Recv {
    /// The file to write; it appears only once it is whole, checked and synced. `-`, a pipe or a device gets a stream
    #[arg(long, value_name = "FILE")]
    pub(crate) out: PathBuf,
    #[command(flatten)]
    pub(crate) listening: Listening,
}

#[derive(Args)]
pub(crate) struct Send {
    /// The file to send
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) peer: Dialling,
}

#[derive(Args)]
pub(crate) struct Doctor {
    /// A running `serve` to try each transport against: HOST:PORT, an address or @PATH
    pub(crate) address: Option<String>,
    #[command(flatten)]
    pub(crate) network: Network,
}

#[derive(Args)]
pub(crate) struct RpcPing {
    /// The server; NFS over RDMA is on port 20049
    #[arg(value_name = "HOST:PORT")]
    pub(crate) address: DialPoint,
    /// The program's number
    #[arg(long, value_name = "N", default_value_t = nfs3::PROGRAM)]
    pub(crate) program: u32,
    /// The program's version
    #[arg(long, value_name = "N", default_value_t = nfs3::VERSION)]
    pub(crate) program_version: u32,
    /// How many calls
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) count: u64,
    /// Use TCP, to tell a fault of RDMA from one of the server
    #[arg(long)]
    pub(crate) tcp: bool,
}

#[derive(Args)]
pub(crate) struct Decode {
    /// What the bytes are
    #[arg(ignore_case = true)]
    pub(crate) format: Format,
    /// Plain hex, or a dump from xxd, hexdump -C or Wireshark [default: standard input]
    pub(crate) file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// velo's UCX blob
    Blob,
    /// An RPC-over-RDMA version 1 message
    Rpcrdma,
    /// A datagram with the usNIC RUDP header
    Rudp,
}

fn size(text: &str) -> anyhow::Result<usize> {
    Ok(parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())?
        .try_into()?)
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    let seconds: f64 = text.trim().parse()?;
    anyhow::ensure!(
        seconds > 0.0 && seconds <= 86_400.0,
        "it must be above 0 and at most 86400"
    );
    Ok(Duration::from_secs_f64(seconds))
}
