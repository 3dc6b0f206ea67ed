//! One process of a comparison: a server until it is killed, or a client that prints one figure.
#![deny(unsafe_code)]

mod bare;
mod blocking;
mod calls;
mod disturbance;
mod grpc;
mod load;
mod net;
mod pulls;
mod quic;
mod rpc;
mod threads;
mod timing;
mod tls;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use tokio::runtime;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Microseconds for a round trip through rivelet-ucx alone
    Ucx,
    /// Microseconds for a round trip on iceoryx2's publish and subscribe
    Iceoryx,
    /// Microseconds for a round trip with rivelet's blocking calls
    Echo,
    /// Messages a second with those, a call for each
    Stream,
    /// MiB a second for pulls of one block that stays in the cache
    HotPulls,
    /// MiB a second for pulls of shuffled blocks
    Pulls,
    /// Microseconds for a round trip on a TCP socket that spins
    Socket,
    /// Microseconds for a round trip on a QUIC stream
    QuicLatency,
    /// MiB a second on a QUIC stream
    QuicBandwidth,
    /// MiB a second on tokio-rustls
    TlsBandwidth,
    /// Calls a second, with one task for each connection
    Calls,
    /// Round trips a second of two threads in the client alone
    Threads,
    /// Calls a second of tarpc
    Tarpc,
    /// The percentage of a core that a tarpc server uses at a steady rate of calls
    TarpcLoad,
    /// Calls a second of tonic
    Tonic,
    /// The percentage of a core that the client uses while nothing is sent
    Idle,
    /// Microseconds that a small message is under way, at the 99th percentile
    Delay,
}

/// Both processes are given the same arguments, apart from their role.
#[derive(Parser)]
struct Args {
    workload: Workload,
    /// Be the server
    #[arg(long, requires = "address_file", required_unless_present = "dial")]
    listen: Option<String>,
    #[arg(long)]
    address_file: Option<PathBuf>,
    /// Be the client
    #[arg(long)]
    dial: Option<String>,
    #[arg(long, default_value_t = 0.4)]
    seconds: f64,
    /// Use tokio's TCP in place of rivelet
    #[arg(long)]
    tcp: bool,
    /// Use tokio-rustls in place of rivelet
    #[arg(long)]
    tls: bool,
    #[arg(long)]
    multi_thread: bool,
    /// Tasks that make calls: each on a connection of its own in `calls`, and otherwise all on one
    #[arg(long, default_value_t = 1)]
    clients: usize,
    /// Connections that stay idle
    #[arg(long, default_value_t = 0)]
    idle: usize,
    /// The bytes of a block, or of a request
    #[arg(long, default_value_t = 8)]
    size: usize,
    /// How many blocks a pull has
    #[arg(long, default_value_t = 1)]
    blocks: usize,
    /// Calls a second, where they are paced
    #[arg(long, default_value_t = 100)]
    rate: u32,
    /// How many microseconds a tarpc handler computes
    #[arg(long, default_value_t = 0)]
    work: u64,
    /// Give each thread an endpoint of its own
    #[arg(long)]
    separate: bool,
    /// Push large buffers meanwhile
    #[arg(long)]
    bulk: bool,
}

impl Args {
    fn time(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    /// Tells the client where to dial.
    fn announce(&self, address: impl ToString) -> Result<()> {
        let file = self.address_file.as_ref().context("no address file")?;
        let draft = file.with_extension("draft");
        fs::write(&draft, address.to_string())?;
        Ok(fs::rename(draft, file)?)
    }
}

/// What a client measured, and what it ran on.
#[derive(serde::Serialize)]
struct Outcome {
    figure: f64,
    path: String,
    p99_us: Option<f64>,
}

impl Outcome {
    fn new(figure: f64, path: impl ToString) -> Self {
        let path = path.to_string();
        Self {
            figure,
            path,
            p99_us: None,
        }
    }
}

async fn serve(args: &Args, at: &str) -> Result<()> {
    match args.workload {
        Workload::Ucx => bare::serve_ucx(args, at),
        Workload::Iceoryx => bare::serve_iceoryx(args),
        Workload::Echo => blocking::serve_echo(args, at),
        Workload::Stream => blocking::serve_stream(args, at),
        Workload::HotPulls | Workload::Pulls => pulls::serve(args, at),
        Workload::Socket => bare::serve_socket(args, at),
        Workload::QuicLatency | Workload::QuicBandwidth => quic::serve(args, at).await,
        Workload::Calls | Workload::Idle | Workload::Threads => calls::serve(args, at).await,
        Workload::Tarpc | Workload::TarpcLoad => rpc::serve(args, at).await,
        Workload::TlsBandwidth => tls::serve_blocks(args, at).await,
        Workload::Tonic => grpc::serve(args, at).await,
        Workload::Delay => disturbance::serve(args, at).await,
    }
}

async fn measure(args: &Args, address: &str) -> Result<Outcome> {
    match args.workload {
        Workload::Ucx => bare::time_ucx(args, address),
        Workload::Iceoryx => bare::time_iceoryx(args, address),
        Workload::Echo => blocking::time_echo(args, address),
        Workload::Stream => blocking::time_stream(args, address),
        Workload::HotPulls => pulls::time_hot(args, address),
        Workload::Pulls => pulls::time_cold(args, address),
        Workload::Socket => bare::time_socket(args, address),
        Workload::QuicLatency => quic::latency(args, address).await,
        Workload::QuicBandwidth => quic::bandwidth(args, address).await,
        Workload::TlsBandwidth => tls::bandwidth(args, address).await,
        Workload::Calls => calls::rate(args, address).await,
        Workload::Idle => calls::idle(args, address).await,
        Workload::Tarpc => rpc::rate(args, address).await,
        Workload::TarpcLoad => rpc::server_load(args, address).await,
        Workload::Threads => threads::rate(args),
        Workload::Tonic => grpc::rate(args, address).await,
        Workload::Delay => disturbance::delay(args, address).await,
    }
}

async fn play(args: Args) -> Result<()> {
    match (&args.listen, &args.dial) {
        (Some(at), _) => serve(&args, at).await,
        (None, address) => {
            let outcome = measure(&args, address.as_deref().context("no role")?).await?;
            println!("{}", serde_json::to_string(&outcome)?);
            // Closing hundreds of connections in turn would take longer than the measurement.
            std::process::exit(0)
        }
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut builder = match args.multi_thread {
        true => runtime::Builder::new_multi_thread(),
        false => runtime::Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    // As a task, so that a multi-thread runtime runs it on a worker like the rest.
    runtime.block_on(runtime.spawn(play(args)))?
}
