//! rivelet beside its peers, each side as two processes.
//!
//! The machine's speed drifts, so the two sides alternate in short runs, and a row's ratio is the
//! median of the ratios of its pairs.

mod chart;
mod long_path;
mod programs;
mod rows;
mod side;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use self::programs::Programs;
use self::rows::Row;
use self::side::Bench;
use crate::lab;
use crate::process::{self, command};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only this row; may be repeated
    #[arg(long, value_parser = clap::builder::PossibleValuesParser::new(rows::names()))]
    row: Vec<String>,
    /// Measure verbs on this RDMA device, in place of the other rows. Where there is no rxe0, that name is the lab's
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How many times each side of a row runs
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// The ucx_perftest to compare with; by default conda-forge's 1.22, which micromamba fetches
    #[arg(long, value_name = "PATH")]
    perftest: Option<PathBuf>,
    /// Print one JSON object in place of the table
    #[arg(long)]
    json: bool,
    /// Draw latency and bandwidth against size in this SVG file, in place of the rows
    #[arg(long, value_name = "FILE", conflicts_with_all = ["row", "device", "json"])]
    chart: Option<PathBuf>,
    /// Given only to the copy of xtask that runs in the network namespace or the lab
    #[arg(long, hide = true)]
    programs: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut rows = match args.device {
        Some(_) => rows::on_device(),
        None => rows::on_one_host(),
    };
    rows.retain(|row| args.row.is_empty() || args.row.contains(&row.name));
    ensure!(
        args.row
            .iter()
            .all(|name| rows.iter().any(|row| row.name == *name)),
        "the verbs rows need --device, and the others run without it"
    );
    let Some(programs) = &args.programs else {
        return prepare_and_run_again(args, rows);
    };
    if args.device.is_none() {
        process::run(&mut command("ip", "link set lo up"))?;
        // A peer that is killed leaves its files there.
        process::run(&mut command("mount", "-t tmpfs tmpfs /dev/shm"))?;
    }
    let programs = serde_json::from_str(programs)?;
    let mut bench = Bench::new(&programs, args.device.as_deref());
    if let Some(file) = &args.chart {
        return chart::draw(&mut bench, file);
    }
    if !args.json {
        println!(
            "{:<24}{:>12}{:>12}  {:<13}{:<28}{:<7}target",
            "row", "rivelet", "peer", "unit", "ratio (least to most)", "p99"
        );
    }
    let mut results = Map::new();
    for row in &rows {
        let result = run_row(args, &mut bench, row).with_context(|| format!("in {}", row.name))?;
        results.insert(row.name.clone(), result);
    }
    match args.json {
        true => println!("{}", json!(results)),
        false => println!(
            "Medians of {} alternating pairs. {}",
            args.pairs,
            remark(args)
        ),
    }
    Ok(())
}

fn run_row(args: &Args, bench: &mut Bench<'_>, row: &Row) -> Result<Value> {
    let (mut pairs, mut tails) = (Vec::new(), Vec::new());
    for _ in 0..args.pairs {
        let (ours, our_p99) = bench.measure_with_tail(&row.ours)?;
        let (peer, peer_p99) = bench.measure_with_tail(&row.peer)?;
        pairs.push((ours, peer));
        tails.extend(our_p99.zip(peer_p99).map(|(ours, peer)| ours / peer));
    }
    let p99_ratio = (!tails.is_empty()).then(|| spread(tails.into_iter())[1]);
    let [_, ours, _] = spread(pairs.iter().map(|pair| pair.0));
    let [_, peer, _] = spread(pairs.iter().map(|pair| pair.1));
    let [least, ratio, most] = spread(pairs.iter().map(|pair| pair.0 / pair.1));
    let met = row.target.is_met(ours, ratio);
    let lack = bench.take_lack();
    if !args.json {
        let digits = if ours < 100.0 { 3 } else { 0 };
        let (peer, comparison) = match &lack {
            Some(lack) => ("none".to_owned(), format!("{lack} ")),
            None => (
                format!("{peer:.digits$}"),
                format!("{ratio:.2} ({least:.2} to {most:.2})"),
            ),
        };
        println!(
            "{:<24}{ours:>12.digits$}{peer:>12}  {:<13}{:<28}{:<7}{}{}",
            row.name,
            row.unit,
            comparison,
            p99_ratio.map_or(String::new(), |ratio| format!("{ratio:.2}")),
            row.target,
            if met { "" } else { ": MISSED" }
        );
    }
    Ok(
        json!({"ours": ours, "peer": peer, "unit": row.unit, "ratio": ratio, "least": least, "most": most, "p99_ratio": p99_ratio, "met": met, "lack": lack}),
    )
}

fn remark(args: &Args) -> &'static str {
    match &args.device {
        None => {
            "docs/performance.md names each peer.\n\
             The column p99 is the ratio of the calls' 99th percentiles.\n\
             In shm-rate and shm-rate-fed rivelet packs messages into frames, and ucx_perftest does not. \
             The tcp rows are in the clear; the tls, rudp and rails rows are encrypted, and MPTCP is not."
        }
        Some(device) if device.starts_with("rxe") => {
            "The peers are ib_send_lat and ib_read_bw. This is emulated RDMA, and says nothing of a card."
        }
        Some(_) => "The peers are ib_send_lat and ib_read_bw.",
    }
}

fn prepare_and_run_again(args: &Args, rows: Vec<Row>) -> Result<()> {
    let sides = match args.chart {
        Some(_) => Vec::from_iter(chart::sides()),
        None => Vec::from_iter(rows.into_iter().flat_map(|row| [row.ours, row.peer])),
    };
    let wanted = sides.iter().map(side::Side::program);
    let programs = Programs::prepare(wanted, args.perftest.as_deref())?;
    let mut inner = match &args.device {
        // `ucx_perftest` listens on every interface, so it runs where there is only loopback.
        None => command("unshare", "--map-root-user --net --mount"),
        Some(device) if lab::provides(device) => {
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
            .args(["--programs", &serde_json::to_string(&programs)?]),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_is_the_middle() {
        assert_eq!(spread([3.0, 1.0, 9.0].into_iter()), [1.0, 3.0, 9.0]);
        assert_eq!(spread([4.0, 2.0].into_iter()), [2.0, 3.0, 4.0]);
    }
}
