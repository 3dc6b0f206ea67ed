use anyhow::Result;
use rivelet_rpcrdma::{Segment, Segments, TransportError, View};
use serde_json::{Value, json};

use crate::output::Report;

pub(super) fn explain(bytes: &[u8]) -> Result<Report> {
    let view = View::decode(bytes)?;
    let violations = Vec::from_iter(view.violations().iter().map(ToString::to_string));
    Ok(Report {
        text: text(&view, &violations),
        json: fields(&view, &violations),
    })
}

fn text(view: &View<'_>, violations: &[String]) -> String {
    let segment = |segment: Segment| {
        format!(
            "{} bytes at {:#x}, handle {:#x}",
            segment.length, segment.offset, segment.handle
        )
    };
    let chunk = |name: &str, chunk: Segments<'_>| {
        format!(
            "{name} of {} bytes{}",
            chunk.total(),
            String::from_iter(chunk.map(|one| format!("\n  {}", segment(one))))
        )
    };
    let mut lines = vec![format!(
        "{}, version {}, XID {:#010x}, credit {}",
        view.procedure(),
        view.version(),
        view.xid(),
        view.credit()
    )];
    lines.extend(view.error().map(|error| error.to_string()));
    lines.extend(view.reads().map(|read| {
        format!(
            "read at position {}: {}",
            read.position,
            segment(read.segment)
        )
    }));
    lines.extend(view.writes().map(|write| chunk("write chunk", write)));
    lines.extend(view.reply().map(|reply| chunk("reply chunk", reply)));
    lines.push(format!("payload of {} bytes", view.payload().len()));
    lines.extend(
        violations
            .iter()
            .map(|violation| format!("violation: {violation}")),
    );
    lines.join("\n")
}

fn fields(view: &View<'_>, violations: &[String]) -> Value {
    let segment = |segment: Segment| json!({"handle": segment.handle, "length": segment.length, "offset": segment.offset});
    let chunk = |chunk: Segments<'_>| Value::from_iter(chunk.map(segment));
    let reads = view.reads().map(|read| {
        let mut fields = segment(read.segment);
        fields["position"] = read.position.into();
        fields
    });
    let mut fields = json!({
        "xid": view.xid(),
        "version": view.version(),
        "credit": view.credit(),
        "proc": view.procedure() as u32,
        "reads": Value::from_iter(reads),
        "writes": Value::from_iter(view.writes().map(chunk)),
        "reply": view.reply().map(chunk),
        "payload_len": view.payload().len(),
        "violations": violations,
    });
    match view.error() {
        Some(TransportError::Version { low, high }) => {
            fields["error"] = json!({"code": 1, "low": low, "high": high})
        }
        Some(TransportError::Chunk) => fields["error"] = json!({"code": 2}),
        None => {}
    }
    fields
}
