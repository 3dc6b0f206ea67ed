//! rivelet beside the C benchmarks of UCX and of verbs, each as two pinned processes.
//!
//! The machine's speed drifts, so the two sides alternate in short runs, and a row's ratio is the
//! median of the ratios of its pairs.

mod rows;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, json};

use self::rows::{ROWS, Row};
use crate::lab;
use crate::process::{self, Background, command};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this row; may be repeated
    #[arg(long, value_parser = clap::builder::PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    row: Vec<String>,
    /// Measure verbs on this RDMA device, in place of shared memory. Where there is no rxe0, that name is the lab's
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How many times each side of a row runs
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// The ucx_perftest to compare with; by default that of the UCX which rivelet links
    #[arg(
        long,
        value_name = "PATH",
        default_value = "target/ucx/bin/ucx_perftest"
    )]
    perftest: PathBuf,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
    /// The command to measure. Given only to the copy of xtask that runs in the network namespace or the lab
    #[arg(long, hide = true)]
    rivelet: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Some(rivelet) = &args.rivelet else {
        return build_and_run_again(args);
    };
    if args.device.is_none() {
        process::run(&mut command("ip", "link set lo up"))?;
    }
    let mut results = Map::new();
    if !args.json {
        println!(
            "{:<24}{:>14}{:>14}  {:<12}ratio (least to most)",
            "row", "rivelet", "peer", "unit"
        );
    }
    for (row, port) in ROWS
        .iter()
        .zip((20_000..).step_by(1000))
        .filter(|(row, _)| row.peer.program.is_some() == args.device.is_some())
        .filter(|(row, _)| args.row.is_empty() || args.row.iter().any(|name| name == row.name))
    {
        let pair = |n| {
            Ok((
                measure_ours(rivelet, args.device.as_deref(), row)?,
                measure_peer(args, row, port + n % 1000)?,
            ))
        };
        let pairs = (0..args.pairs)
            .map(pair)
            .collect::<Result<Vec<(f64, f64)>>>()?;
        let [_, ours, _] = spread(pairs.iter().map(|pair| pair.0));
        let [_, peer, _] = spread(pairs.iter().map(|pair| pair.1));
        let [least, ratio, most] = spread(pairs.iter().map(|pair| pair.0 / pair.1));
        if !args.json {
            let digits = if ours < 100.0 { 3 } else { 0 };
            println!(
                "{:<24}{ours:>14.digits$}{peer:>14.digits$}  {:<12}{ratio:.2} ({least:.2} to {most:.2})",
                row.name, row.unit
            );
        }
        results.insert(
            row.name.to_owned(),
            json!({"ours": ours, "peer": peer, "unit": row.unit, "ratio": ratio}),
        );
    }
    ensure!(
        !results.is_empty(),
        "the verbs rows need --device, and the others run without it"
    );
    if args.json {
        println!("{}", json!(results));
        return Ok(());
    }
    let remark = match &args.device {
        None => {
            "The peer is ucx_perftest. In shm-rate rivelet packs messages into frames, and it does not."
        }
        Some(device) if device.starts_with("rxe") => {
            "The peers are ib_send_lat and ib_read_bw. This is emulated RDMA, and says nothing of a card."
        }
        Some(_) => "The peers are ib_send_lat and ib_read_bw.",
    };
    println!("Medians of {} alternating pairs. {remark}", args.pairs);
    Ok(())
}

fn build_and_run_again(args: &Args) -> Result<()> {
    process::install("build bench")?;
    let rivelet = process::build_rivelet()?;
    let mut inner = match &args.device {
        // `ucx_perftest` listens on every interface, so it runs where there is only loopback.
        None => command("unshare", "--map-root-user --net"),
        Some(device)
            if device == lab::VM_DEVICE
                && !Path::new("/sys/class/infiniband").join(device).exists() =>
        {
            let mut vm = lab::vm()?;
            vm.env("RDMA_VM_CPUS", "2");
            vm
        }
        Some(_) => command("env", ""),
    };
    process::run(
        inner
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg("--rivelet")
            .arg(rivelet),
    )
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [
        values[0],
        f64::midpoint(values[last / 2], values[last.div_ceil(2)]),
        values[last],
    ]
}

fn on_core(core: u8, program: &Path, arguments: &str) -> Command {
    let mut pinned = command("taskset", &format!("--cpu-list {core}"));
    pinned.arg(program).args(arguments.split_whitespace());
    pinned
}

fn measure_ours(rivelet: &Path, device: Option<&str>, row: &Row) -> Result<f64> {
    let (expected, seconds) = device.map_or(("ucx (posix, cma)".to_owned(), 0.4), |device| {
        (format!("verbs ({device}:"), 1.5)
    });
    let side = |core, arguments: &str| {
        let mut side = on_core(core, rivelet, arguments);
        if let Some(device) = device {
            side.args(["--transport", "verbs"])
                .env("RIVELET_DEVICE", device);
        }
        side
    };
    let (_server, address) = Background::listen(side(0, "serve").stderr(Stdio::null()))?;
    let result = process::json(&mut side(
        1,
        &format!("bench {address} --json --seconds {seconds} {}", row.ours.0),
    ))?;
    let path = result["path"].as_str().unwrap_or_default();
    ensure!(
        path.starts_with(&expected),
        "rivelet did not use {expected}, but {path}"
    );
    result
        .pointer(row.ours.1)
        .and_then(|figure| figure.as_f64())
        .context("rivelet printed no figure")
}

fn measure_peer(args: &Args, row: &Row, port: u32) -> Result<f64> {
    let (arguments, (numbers, column, scale)) = (row.peer.arguments, row.peer.figure);
    let side = |core, host: &str| match row.peer.program.zip(args.device.as_ref()) {
        Some((program, device)) => on_core(
            core,
            Path::new(program),
            &format!("{host} {arguments} -p {port} -d {device} -F"),
        ),
        None => {
            let mut side = on_core(
                core,
                &args.perftest,
                &format!("{host} {arguments} -p {port} -c {core} -f"),
            );
            // With only these transports, it runs on shared memory or fails.
            side.env("UCX_TLS", "posix,sysv,cma")
                .env("UCX_LOG_LEVEL", "error");
            side
        }
    };
    let listening = format!(":{port:04X} 00000000:0000 0A");
    let is_listening =
        || std::fs::read_to_string("/proc/net/tcp").is_ok_and(|table| table.contains(&listening));
    let server = Background::start(side(0, "").stdout(Stdio::null()), is_listening)?;
    let report = process::output(&mut side(1, "127.0.0.1"))?;
    server.finish()?;
    Ok(figure(&report, numbers, column)
        .with_context(|| format!("the peer printed no result:\n{report}"))?
        * scale)
}

/// The result line is the last that has `count` numbers.
fn figure(report: &str, count: usize, column: usize) -> Option<f64> {
    let numbers = |line: &str| {
        Vec::from_iter(
            line.split_whitespace()
                .filter_map(|word| word.parse::<f64>().ok()),
        )
    };
    report
        .lines()
        .rev()
        .map(numbers)
        .find(|numbers| numbers.len() == count)
        .map(|numbers| numbers[column])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figure_comes_from_the_result_line() {
        let report =
            "| # iterations | 50.0%ile | average |\n  1000  0.1  0.2  0.3  40.0  50.0  600  700\n";
        assert_eq!(
            [3, 5, 7].map(|column| figure(report, 8, column)),
            [Some(0.3), Some(50.0), Some(700.0)]
        );
        assert_eq!(figure("no result", 8, 3), None);
    }

    #[test]
    fn median_is_the_middle() {
        assert_eq!(spread([3.0, 1.0, 9.0].into_iter()), [1.0, 3.0, 9.0]);
        assert_eq!(spread([4.0, 2.0].into_iter()), [2.0, 3.0, 4.0]);
    }
}
