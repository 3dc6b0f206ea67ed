//! `doctor`: what this machine has, what is missing and how to fix it.

mod host;
#[cfg(feature = "verbs")]
mod rdma;
mod routes;
mod shm;

use anyhow::{Result, ensure};
use rivelet::{Endpoint, Transport};
use serde_json::{Map, Value, json};

use crate::args::{Doctor, Network};
use crate::output::Report;

/// The report, as each part adds to it.
#[derive(Default)]
struct Findings {
    lines: Vec<String>,
    json: Map<String, Value>,
    advice: Vec<String>,
    /// How many could carry traffic.
    rdma_ports: u64,
}

impl Findings {
    fn add(&mut self, key: &str, value: Value, lines: impl IntoIterator<Item = String>) {
        self.json.insert(key.to_owned(), value);
        self.lines.extend(lines);
    }
}

/// It prints the report itself, which is wanted most when it then fails.
pub(crate) fn run(args: &Doctor, as_json: bool) -> Result<()> {
    let mut findings = Findings::default();
    #[cfg(feature = "verbs")]
    rdma::examine(&mut findings);
    #[cfg(not(feature = "verbs"))]
    findings.add(
        "devices",
        json!([]),
        ["RDMA devices: unknown, as this build lacks the `verbs` feature".to_owned()],
    );
    shm::examine(&args.network, &mut findings);
    examine_secret(&args.network, &mut findings);
    examine_ucx(&mut findings);
    let is_ucx_named = (args.network.transport.iter().flatten()).any(|&it| it == Transport::Ucx);
    host::examine(is_ucx_named, &mut findings);
    let reached = args
        .address
        .as_deref()
        .map(|address| routes::examine(address, &args.network, &mut findings))
        .transpose()?;

    let advice = std::mem::take(&mut findings.advice);
    let heading = if advice.is_empty() {
        "Nothing needs fixing."
    } else {
        "What is missing:"
    };
    findings.add(
        "advice",
        json!(advice),
        [heading.to_owned()]
            .into_iter()
            .chain(advice.iter().map(|line| format!("  - {line}"))),
    );
    Report {
        text: findings.lines.join("\n"),
        json: findings.json.into(),
    }
    .print(as_json)?;
    ensure!(reached != Some(false), "no transport reaches the peer");
    Ok(())
}

fn examine_secret(network: &Network, findings: &mut Findings) {
    let (file, line) = match network
        .settings(Endpoint::builder())
        .map(|it| it.own_secret)
    {
        Ok(Some(path)) => (Some(path.display().to_string()), format!("{path:?}")),
        Ok(None) => (None, "as the flags or variables say".to_owned()),
        Err(error) => {
            findings.advice.push(format!("{error:#}"));
            (None, "cannot be used".to_owned())
        }
    };
    findings.add(
        "default_secret_file",
        json!(file),
        [format!("Secret: {line}")],
    );
}

#[cfg(feature = "ucx")]
fn examine_ucx(findings: &mut Findings) {
    let version = rivelet_ucx::Version::current().to_string();
    let lanes = rivelet_ucx::Context::builder()
        .build()
        .map(|context| context.lanes())
        .unwrap_or_else(|error| {
            findings.advice.push(error.to_string());
            Vec::new()
        });
    let transports = Vec::from_iter(
        lanes
            .iter()
            .map(|lane| format!("{}/{}", lane.transport(), lane.device())),
    );
    let line = format!("UCX {version}: {}", transports.join(", "));
    findings.add(
        "ucx",
        json!({"version": version, "transports": transports}),
        [line],
    );
}

#[cfg(not(feature = "ucx"))]
fn examine_ucx(findings: &mut Findings) {
    findings.add(
        "ucx",
        json!({"version": null, "transports": []}),
        ["UCX: this build lacks the `ucx` feature".to_owned()],
    );
}
