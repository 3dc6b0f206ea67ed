//! One side of a row: two processes, and the figure that the second prints.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::long_path::{FAR, LongPath, NEAR};
use super::programs::{Program, Programs};
use crate::process::{self, Background, command};

/// How long a side measures, unless its arguments say. An emulated device needs longer.
const SECONDS: f64 = 0.4;
const SECONDS_ON_DEVICE: f64 = 1.5;

/// What each side moves on the long path.
const LONG_PATH_BYTES: u64 = 256 << 20;

const NIXL_SCRIPT: &str = "crates/rivelet-harness/peers/nixl_reads.py";

const LOOPBACK: &str = "127.0.0.1";

/// With only these transports, UCX runs on shared memory or fails.
const SHARED_MEMORY: &str = "posix,sysv,cma";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    Shm,
    /// Encrypted, as by default.
    Tcp,
    TrustedTcp,
    Rudp,
    TrustedVerbs,
    /// On a device that is made to refuse memory windows.
    VerbsWithoutWindows,
}

impl Link {
    /// How the path that rivelet reports must begin.
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp, encrypted",
            Self::TrustedTcp => "tcp, in the clear",
            Self::Rudp => "rudp, encrypted",
            Self::TrustedVerbs | Self::VerbsWithoutWindows => "verbs (",
        }
    }

    fn variables(self) -> [(&'static str, &'static str); 4] {
        let (transports, is_trusted) = match self {
            Self::Shm => ("auto", "false"),
            Self::Tcp => ("tcp", "false"),
            Self::TrustedTcp => ("tcp", "true"),
            Self::Rudp => ("rudp", "false"),
            Self::TrustedVerbs | Self::VerbsWithoutWindows => ("verbs", "true"),
        };
        let lacks = match self {
            Self::VerbsWithoutWindows => "windows",
            _ => "",
        };
        [
            ("RIVELET_TRANSPORTS", transports),
            ("RIVELET_TRUSTED_NETWORK", is_trusted),
            ("RIVELET_TEST_LACKS", lacks),
            process::SECRET,
        ]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Cores {
    OneEach,
    Same,
    /// Both processes may use both cores.
    Any,
}

impl Cores {
    /// The server's command and the client's.
    fn pin(self, program: &Path) -> [Command; 2] {
        let lists = match self {
            Self::OneEach => ["0", "1"],
            Self::Same => ["0", "0"],
            Self::Any => ["0,1", "0,1"],
        };
        lists.map(|cores| {
            let mut pinned = command("taskset", &format!("--cpu-list {cores}"));
            pinned.arg(program);
            pinned
        })
    }
}

/// Whether `compare` has rivelet's `tokio` feature.
#[derive(Clone, Copy)]
pub(super) enum Build {
    Adapters,
    Plain,
}

/// Every latency is the mean of a whole round trip.
pub(super) enum Side {
    /// `rivelet bench`, and where in its JSON the figure is.
    Rivelet {
        link: Link,
        arguments: String,
        figure: &'static str,
    },
    /// The harness's `compare`, and how the path that it reports must begin.
    Compare {
        arguments: String,
        link: Option<Link>,
        path: &'static str,
        cores: Cores,
        build: Build,
    },
    UcxLatency(usize),
    UcxRate,
    UcxBandwidth(usize),
    Velo,
    /// With the arguments of `compare pulls`.
    Nixl(String),
    Iperf,
    /// `rivelet send` to `rivelet recv`, at a round trip of 50 ms.
    FileOnLongPath,
    IperfOnLongPath,
    /// The harness's `rails`, on MPTCP if there is no link, and where in its JSON the figure is.
    Rails {
        link: Option<Link>,
        arguments: String,
        figure: &'static str,
    },
    IbSendLatency,
    IbReadBandwidth,
}

impl Side {
    pub(super) fn latency(link: Link, size: usize) -> Self {
        Self::Rivelet {
            link,
            arguments: format!("--test latency --size {size}"),
            figure: "/rtt_us/mean",
        }
    }

    pub(super) fn pushes(link: Link, size: usize) -> Self {
        Self::Rivelet {
            link,
            arguments: format!("--test bandwidth --size {size}"),
            figure: "/mib_per_s",
        }
    }

    pub(super) fn program(&self) -> Program {
        match self {
            Self::Rivelet {
                link: Link::TrustedVerbs | Link::VerbsWithoutWindows,
                ..
            } => Program::RiveletWithSwitches,
            Self::Rivelet { .. } | Self::FileOnLongPath => Program::Rivelet,
            Self::Compare {
                build: Build::Adapters,
                ..
            } => Program::Compare,
            Self::Compare {
                build: Build::Plain,
                ..
            } => Program::ComparePlain,
            Self::UcxLatency(_) | Self::UcxRate | Self::UcxBandwidth(_) => Program::UcxPerftest,
            Self::Rails { .. } => Program::Rails,
            Self::Velo => Program::Velo,
            Self::Nixl(_) => Program::Nixl,
            Self::Iperf | Self::IperfOnLongPath => Program::Iperf,
            Self::IbSendLatency => Program::IbSendLat,
            Self::IbReadBandwidth => Program::IbReadBw,
        }
    }
}

/// Runs sides.
pub(super) struct Bench<'a> {
    programs: &'a Programs,
    device: Option<&'a str>,
    /// A port that a server has just left cannot be bound again, so each takes the next.
    port: u16,
    last_p99: Option<f64>,
    lack: Option<String>,
}

impl<'a> Bench<'a> {
    pub(super) fn new(programs: &'a Programs, device: Option<&'a str>) -> Self {
        Self {
            programs,
            device,
            port: 0,
            last_p99: None,
            lack: None,
        }
    }

    /// Why a peer could not run on this machine, if one could not. Its figure was then NaN.
    pub(super) fn take_lack(&mut self) -> Option<String> {
        self.lack.take()
    }

    /// The figure, and where `compare` timed each call, their 99th percentile in microseconds.
    pub(super) fn measure_with_tail(&mut self, side: &Side) -> Result<(f64, Option<f64>)> {
        Ok((self.measure(side)?, self.last_p99.take()))
    }

    pub(super) fn measure(&mut self, side: &Side) -> Result<f64> {
        let program = self.programs.path(side.program())?;
        // The result line of `ucx_perftest` is the iterations; median, recent and overall latency;
        // then recent and overall bandwidth and message rate. Both kinds of perftest give half a round trip.
        match side {
            Side::Rivelet {
                link,
                arguments,
                figure,
            } => self.rivelet(program, *link, arguments, figure),
            Side::Compare {
                arguments,
                link,
                path,
                cores,
                ..
            } => {
                let variables = link.map(Link::variables);
                self.compare(
                    cores.pin(program),
                    arguments,
                    variables.as_slice().as_flattened(),
                    path,
                )
            }
            // It has two threads a side, which would only take turns on one core.
            Side::Velo => self.compare(
                Cores::Any.pin(program),
                "",
                &[("UCX_TLS", "posix,sysv"), ("UCX_MM_ERROR_HANDLING", "y")],
                "velo on posix,sysv",
            ),
            Side::Nixl(arguments) => self.compare(
                Cores::OneEach.pin(program),
                &format!("{NIXL_SCRIPT} {arguments}"),
                &[("NIXL_LOG_LEVEL", "WARN"), ("OPENBLAS_NUM_THREADS", "1")],
                "nixl on shared memory",
            ),
            Side::UcxLatency(size) => {
                Ok(self.ucx(program, "ucp_am_lat", *size, 1_000_000, 3)? * 2.0)
            }
            Side::UcxRate => self.ucx(program, "ucp_am_bw", 8, 4_000_000, 7),
            Side::UcxBandwidth(size) => self.ucx(program, "ucp_am_bw", *size, 3_000_000, 5),
            Side::Iperf => self.iperf(program, "--time 1", [LOOPBACK; 2]),
            Side::FileOnLongPath => self.file_on_long_path(program),
            Side::IperfOnLongPath => {
                let _path = LongPath::new()?;
                self.iperf(program, &format!("--bytes {LONG_PATH_BYTES}"), [NEAR, FAR])
            }
            Side::Rails {
                link,
                arguments,
                figure,
            } => self.rails(program, *link, arguments, figure),
            // Bytes, iterations; least, most, typical and mean latency; deviation and two percentiles.
            Side::IbSendLatency => Ok(self.verbs(program, "-s 8 -n 10000", 9, 5)? * 2.0),
            // Bytes, iterations; peak and mean bandwidth; message rate. A push is read by its receiver.
            Side::IbReadBandwidth => self.verbs(program, "-s 1048576 -n 200", 5, 3),
        }
    }

    fn rivelet(&self, program: &Path, link: Link, arguments: &str, figure: &str) -> Result<f64> {
        let [mut server, mut client] = Cores::OneEach.pin(program);
        for (side, verb) in [(&mut server, "serve"), (&mut client, "bench")] {
            side.arg(verb)
                .envs(link.variables())
                .envs(self.device.map(|device| ("RIVELET_DEVICE", device)));
        }
        let (_server, address) = Background::listen(server.stderr(Stdio::null()))?;
        let seconds = self.device.map_or(SECONDS, |_| SECONDS_ON_DEVICE);
        let arguments = format!("{address} --json --seconds {seconds} {arguments}");
        let result = process::json(client.args(arguments.split_whitespace()))?;
        let device = self
            .device
            .map_or(String::new(), |device| format!("{device}:"));
        let lacks_windows = result["path"].to_string().contains("without windows");
        ensure!(
            lacks_windows || link != Link::VerbsWithoutWindows,
            "the device still had windows: {}",
            result["path"]
        );
        checked(&result, &format!("{}{device}", link.path()), figure)
    }

    /// `small` is the number of iterations for small messages. Larger ones get as long.
    fn ucx(
        &mut self,
        program: &Path,
        test: &str,
        size: usize,
        small: usize,
        column: usize,
    ) -> Result<f64> {
        let count = small / (1 + size / 1000);
        let mut sides = Cores::OneEach.pin(program);
        for (core, side) in sides.iter_mut().enumerate() {
            let arguments = format!(
                "-t {test} -s {size} -n {count} -w {} -c {core} -f",
                count / 10
            );
            side.args(arguments.split(' '))
                .env("UCX_TLS", SHARED_MEMORY)
                .env("UCX_LOG_LEVEL", "error");
        }
        figure(&self.converse(sides, LOOPBACK)?, 8, column)
    }

    fn verbs(
        &mut self,
        program: &Path,
        arguments: &str,
        numbers: usize,
        column: usize,
    ) -> Result<f64> {
        let device = self.device.context("this row needs --device")?;
        let mut sides = Cores::OneEach.pin(program);
        for side in &mut sides {
            side.args(arguments.split(' ')).args(["-F", "-d", device]);
        }
        figure(&self.converse(sides, LOOPBACK)?, numbers, column)
    }

    /// The time includes reading the file twice, hashing it and syncing the copy.
    fn file_on_long_path(&mut self, program: &Path) -> Result<f64> {
        let (_path, port) = (LongPath::new()?, self.next_port());
        // iperf3 touches no disk, so neither does this.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        let [original, copy, address] =
            ["original", "copy", "address"].map(|name| folder.path().join(name));
        std::fs::write(&original, vec![0xa5; LONG_PATH_BYTES as usize])?;
        let [mut server, mut client] = Cores::OneEach.pin(program);
        server.args(["recv", "--listen", &format!("{NEAR}:{port}"), "--out"]);
        server.arg(copy).arg("--address-file").arg(&address);
        server.stdout(Stdio::null()).stderr(Stdio::null());
        client.args(["send", "--json"]).arg(original);
        client.arg(format!("{FAR}:{port}"));
        for side in [&mut server, &mut client] {
            side.envs(Link::Tcp.variables());
        }
        let server = Background::start(&mut server, || address.exists())?;
        let seconds = checked(&process::json(&mut client)?, Link::Tcp.path(), "/seconds")?;
        server.finish()?;
        Ok(LONG_PATH_BYTES as f64 / f64::from(1 << 20) / seconds)
    }

    /// rivelet is given a secret and no other setting, so it finds `link` by itself.
    fn rails(
        &mut self,
        program: &Path,
        link: Option<Link>,
        arguments: &str,
        figure: &str,
    ) -> Result<f64> {
        let [mut both, _] = Cores::Any.pin(program);
        let result = process::json(both.args(arguments.split(' ')).envs([process::SECRET]))?;
        if let Some(lack) = result["lack"].as_str() {
            self.lack = Some(lack.to_owned());
            return Ok(f64::NAN);
        }
        checked(&result, link.map_or("mptcp", Link::path), figure)
    }

    fn iperf(&mut self, program: &Path, amount: &str, [bound, dialled]: [&str; 2]) -> Result<f64> {
        let [mut server, mut client] = Cores::OneEach.pin(program);
        server.args(["--server", "--one-off", "--bind", bound]);
        client.args(amount.split(' '));
        client.args(["--json", "--length", "1M", "--client"]);
        let report: Value = serde_json::from_str(&self.converse([server, client], dialled)?)?;
        let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
        Ok(bits.context("iperf3 printed no figure")? / f64::from(8 << 20))
    }

    fn next_port(&mut self) -> u16 {
        self.port = (self.port + 1) % 10_000;
        20_000 + self.port
    }

    /// Runs a C benchmark whose client takes a host, and returns what that prints.
    fn converse(&mut self, [mut server, mut client]: [Command; 2], host: &str) -> Result<String> {
        let port = self.next_port();
        let listening = format!(":{port:04X} 00000000:0000 0A");
        let is_listening = || {
            std::fs::read_to_string("/proc/net/tcp").is_ok_and(|table| table.contains(&listening))
        };
        let port = ["-p", &port.to_string()];
        let server = Background::start(server.args(port).stdout(Stdio::null()), is_listening)?;
        let report = process::output(client.arg(host).args(port))?;
        server.finish().map(|()| report)
    }

    fn compare(
        &mut self,
        mut sides: [Command; 2],
        arguments: &str,
        variables: &[(&str, &str)],
        path: &str,
    ) -> Result<f64> {
        for side in &mut sides {
            side.args(arguments.split_whitespace())
                .envs(variables.iter().copied());
            if !arguments.contains("--seconds") {
                side.args(["--seconds", &SECONDS.to_string()]);
            }
        }
        let [mut server, mut client] = sides;
        // It complains when its client exits.
        let (_server, address) = Background::listen(server.stderr(Stdio::null()))?;
        let result = process::json(client.args(["--dial", &address]))?;
        self.last_p99 = result["p99_us"].as_f64();
        checked(&result, path, "/figure")
    }
}

/// The figure in `result`, if that was measured on the `expected` path.
fn checked(result: &Value, expected: &str, figure: &str) -> Result<f64> {
    let path = result["path"].as_str().unwrap_or_default();
    ensure!(
        path.starts_with(expected),
        "it did not use {expected}, but {path}"
    );
    let figure = result.pointer(figure).and_then(Value::as_f64);
    figure.context("it printed no figure")
}

/// The result line is the last that has `count` numbers.
fn figure(report: &str, count: usize, column: usize) -> Result<f64> {
    let numbers = |line: &str| {
        Vec::from_iter(
            line.split_whitespace()
                .filter_map(|word| word.parse::<f64>().ok()),
        )
    };
    let line = report
        .lines()
        .rev()
        .map(numbers)
        .find(|numbers| numbers.len() == count);
    Ok(line.with_context(|| format!("the peer printed no result:\n{report}"))?[column])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figure_comes_from_the_result_line() {
        let report =
            "| # iterations | 50.0%ile | average |\n  1000  0.1  0.2  0.3  40.0  50.0  600  700\n";
        assert_eq!(
            [3, 5, 7].map(|column| figure(report, 8, column).unwrap()),
            [0.3, 50.0, 700.0]
        );
        assert!(figure("no result", 8, 3).is_err());
    }

    #[test]
    fn figure_from_another_path_is_refused() {
        let result = serde_json::json!({"path": "tcp; shm skipped", "figure": 2.5});
        assert_eq!(checked(&result, "tcp", "/figure").unwrap(), 2.5);
        assert!(checked(&result, Link::Shm.path(), "/figure").is_err());
    }
}
