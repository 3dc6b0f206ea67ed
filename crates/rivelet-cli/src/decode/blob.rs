use anyhow::Result;
use data_encoding::HEXLOWER;
use rivelet_blob::velo::{AM_ID_BASE, Blob, Version};
use serde_json::json;

use crate::output::Report;

pub(super) fn explain(bytes: &[u8]) -> Result<Report> {
    let blob = Blob::from_bytes_as(bytes, Version::ALL)?;
    let (version, eager_max, incarnation) = (
        blob.version().number(),
        blob.eager_max(),
        blob.incarnation().get(),
    );
    let address = HEXLOWER.encode(blob.worker_addr());
    let lines = [
        format!("velo UCX blob, version {version}"),
        format!("message id base  {AM_ID_BASE:#06x}"),
        format!("eager limit      {eager_max} bytes"),
        format!("incarnation      {incarnation:#x}"),
        format!(
            "worker address   {address} ({} bytes)",
            blob.worker_addr().len()
        ),
    ];
    Ok(Report {
        text: lines.join("\n"),
        json: json!({"v": version, "am_id_base": AM_ID_BASE, "eager_max": eager_max, "incarnation": incarnation, "worker_addr": address}),
    })
}
