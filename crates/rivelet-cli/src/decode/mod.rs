//! `decode`.

mod hex;

use anyhow::Result;
use data_encoding::HEXLOWER;
use rivelet_blob::velo::{AM_ID_BASE, Blob, Version};
use rivelet_rudp::{Body, Header};
use serde_json::json;

use crate::args::{Decode, Format};
use crate::input::read_text;
use crate::output::Report;

pub(crate) fn run(args: &Decode) -> Result<Report> {
    let bytes = hex::parse(&read_text(args.file.as_deref())?)?;
    match args.format {
        Format::Blob => blob(&bytes),
        Format::Rudp => rudp(&bytes),
    }
}

fn blob(bytes: &[u8]) -> Result<Report> {
    let blob = Blob::decode_as(bytes, Version::ALL)?;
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

fn rudp(bytes: &[u8]) -> Result<Report> {
    let (header, rest) = Header::decode(bytes)?;
    let opcode = header.opcode();
    let mut fields: Vec<(_, u32)> = vec![
        ("opcode", opcode.number().into()),
        ("src_peer_id", header.src_peer_id.into()),
        ("msg_id", header.msg_id.get()),
    ];
    fields.extend(match header.body {
        Body::Data {
            offset,
            rkey,
            length,
            seqno,
            rdma_id,
            ..
        } => {
            vec![
                ("offset", offset),
                ("rkey", rkey.into()),
                ("length", length.into()),
                ("seqno", seqno.get().into()),
                ("rdma_id", rdma_id.into()),
            ]
        }
        Body::ConnectReq { dst_peer_id } | Body::ConnectResp { dst_peer_id } => {
            vec![("dst_peer_id", dst_peer_id.into())]
        }
        Body::Nak { nak_seq, seq_mask } => {
            vec![("nak_seq", nak_seq.get().into()), ("seq_mask", seq_mask)]
        }
        Body::Ack { ack_seq } => vec![("ack_seq", ack_seq.get().into())],
    });
    let lines = fields
        .iter()
        .map(|(name, value)| format!("\n{name:<12} {value} ({value:#x})"));
    Ok(Report {
        text: format!(
            "RUDP {opcode}, with {} bytes after the header{}",
            rest.len(),
            String::from_iter(lines)
        ),
        json: fields.into_iter().collect(),
    })
}
