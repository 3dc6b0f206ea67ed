use anyhow::Result;
use rivelet_rudp::{Body, Header};

use crate::output::Report;

pub(super) fn explain(bytes: &[u8]) -> Result<Report> {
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
