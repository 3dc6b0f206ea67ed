//! rivelet beside `ucx_perftest`, both as two pinned processes on shared memory.
//!
//! The machine's speed drifts, so the two sides alternate in short runs, and a row's ratio is the
//! median of the ratios of its pairs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, json};

use crate::process::{self, Background, command};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this row; may be repeated
    #[arg(long, value_parser = clap::builder::PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    row: Vec<String>,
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
    /// The command to measure. Given only to the copy of xtask that runs in the network namespace
    #[arg(long, hide = true)]
    rivelet: Option<PathBuf>,
}

struct Row {
    name: &'static str,
    unit: &'static str,
    /// Arguments of `rivelet bench`, and where its figure is.
    ours: (&'static str, &'static str),
    /// Arguments of `ucx_perftest`, which number of its result line to take, and what to scale that by.
    peer: (&'static str, usize, f64),
}

const BANDWIDTH_PEER: (&str, usize, f64) = ("-t ucp_am_bw -s 1048576 -n 3000 -w 300", 5, 1.0);

const ROWS: &[Row] = &[
    // Both figures are means, and `ucx_perftest` reports half a round trip.
    Row {
        name: "shm-latency",
        unit: "µs",
        ours: ("--test latency --size 8", "/rtt_us/mean"),
        peer: ("-t ucp_am_lat -s 8 -n 1000000 -w 100000", 3, 2.0),
    },
    Row {
        name: "shm-rate",
        unit: "messages/s",
        ours: ("--test rate --size 8", "/msgs_per_s"),
        peer: ("-t ucp_am_bw -s 8 -n 4000000 -w 400000", 7, 1.0),
    },
    Row {
        name: "shm-bandwidth",
        unit: "MiB/s",
        ours: ("--test bandwidth --size 1MiB", "/mib_per_s"),
        peer: BANDWIDTH_PEER,
    },
    Row {
        name: "shm-bandwidth-messages",
        unit: "MiB/s",
        ours: ("--test bandwidth --size 1MiB --messages", "/mib_per_s"),
        peer: BANDWIDTH_PEER,
    },
];

pub(crate) fn run(args: &Args) -> Result<()> {
    let Some(rivelet) = &args.rivelet else {
        return enter_namespace();
    };
    process::run(&mut command("ip", "link set lo up"))?;
    let mut results = Map::new();
    if !args.json {
        println!(
            "{:<24}{:>14}{:>14}  {:<12}ratio (least to most)",
            "row", "rivelet", "ucx_perftest", "unit"
        );
    }
    for (row, port) in ROWS
        .iter()
        .zip((20_000..).step_by(1000))
        .filter(|(row, _)| args.row.is_empty() || args.row.iter().any(|name| name == row.name))
    {
        let pair = |n| {
            Ok((
                measure_ours(rivelet, row)?,
                measure_peer(&args.perftest, row, port + n % 1000)?,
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
    if args.json {
        println!("{}", json!(results));
    } else {
        println!(
            "Medians of {} alternating pairs. In shm-rate rivelet packs messages into frames, and ucx_perftest does not.",
            args.pairs
        );
    }
    Ok(())
}

/// `ucx_perftest` listens on every interface, so everything runs where there is only loopback.
fn enter_namespace() -> Result<()> {
    process::install("build bench")?;
    let rivelet = process::build_rivelet()?;
    let mut inner = command("unshare", "--map-root-user --net");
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

fn measure_ours(rivelet: &Path, row: &Row) -> Result<f64> {
    let (_server, address) =
        Background::listen(on_core(0, rivelet, "serve").stderr(Stdio::null()))?;
    let result = process::json(&mut on_core(
        1,
        rivelet,
        &format!("bench {address} --json --seconds 0.4 {}", row.ours.0),
    ))?;
    let path = result["path"].as_str().unwrap_or_default();
    ensure!(
        path.starts_with("ucx (posix, cma)"),
        "rivelet did not use shared memory, but {path}"
    );
    result
        .pointer(row.ours.1)
        .and_then(|figure| figure.as_f64())
        .context("rivelet printed no figure")
}

fn measure_peer(perftest: &Path, row: &Row, port: u32) -> Result<f64> {
    let (arguments, column, scale) = row.peer;
    // With only these transports, it runs on shared memory or fails.
    let side = |core, arguments: &str| {
        let mut side = on_core(core, perftest, &format!("{arguments} -p {port} -c {core}"));
        side.env("UCX_TLS", "posix,sysv,cma")
            .env("UCX_LOG_LEVEL", "error");
        side
    };
    let listening = format!(":{port:04X} 00000000:0000 0A");
    let is_listening =
        || std::fs::read_to_string("/proc/net/tcp").is_ok_and(|table| table.contains(&listening));
    let server = Background::start(side(0, "").stdout(Stdio::null()), is_listening)?;
    let report = process::output(&mut side(1, &format!("127.0.0.1 -f {arguments}")))?;
    server.finish()?;
    Ok(figure(&report, column)
        .with_context(|| format!("ucx_perftest printed no result:\n{report}"))?
        * scale)
}

/// A result line is the iterations; median, recent and overall latency; then recent and overall
/// bandwidth and message rate.
fn figure(report: &str, column: usize) -> Option<f64> {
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
        .find(|numbers| numbers.len() == 8)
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
            [3, 5, 7].map(|column| figure(report, column)),
            [Some(0.3), Some(50.0), Some(700.0)]
        );
        assert_eq!(figure("no result", 3), None);
    }

    #[test]
    fn median_is_the_middle() {
        assert_eq!(spread([3.0, 1.0, 9.0].into_iter()), [1.0, 3.0, 9.0]);
        assert_eq!(spread([4.0, 2.0].into_iter()), [2.0, 3.0, 4.0]);
    }
}
