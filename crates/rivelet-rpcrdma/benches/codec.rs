//! A header with three chunks, beside a general XDR crate. Each decoder visits every segment.
#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use rivelet_rpcrdma::{Body, Chunks, Header, ReadSegment, Segment, View};
use xdr_codec::unpack;

fn sum(segments: impl IntoIterator<Item = Segment>) -> u64 {
    segments
        .into_iter()
        .map(|segment| u64::from(segment.handle) + u64::from(segment.length) + segment.offset)
        .sum()
}

fn with_view(message: &[u8]) -> u64 {
    let view = View::decode(message).unwrap();
    sum(view.reads().map(|read| read.segment))
        + view.writes().map(sum).sum::<u64>()
        + view.reply().map_or(0, sum)
}

fn with_header(message: &[u8]) -> u64 {
    let Body::Msg(chunks) = View::decode(message).unwrap().to_header().body else {
        unreachable!()
    };
    total(chunks)
}

fn total(chunks: Chunks) -> u64 {
    sum(chunks.reads.iter().map(|read| read.segment))
        + chunks
            .writes
            .into_iter()
            .chain(chunks.reply)
            .map(sum)
            .sum::<u64>()
}

/// What generated code would do.
fn with_xdr_codec(mut message: &[u8]) -> xdr_codec::Result<u64> {
    fn segment(input: &mut &[u8]) -> xdr_codec::Result<Segment> {
        Ok(Segment {
            handle: unpack(input)?,
            length: unpack(input)?,
            offset: unpack(input)?,
        })
    }
    fn chunk(input: &mut &[u8]) -> xdr_codec::Result<Vec<Segment>> {
        (0..unpack::<_, u32>(input)?)
            .map(|_| segment(input))
            .collect()
    }

    let input = &mut message;
    let mut chunks = Chunks::default();
    for _ in 0..4 {
        unpack::<_, u32>(input)?;
    }
    while unpack(input)? {
        chunks.reads.push(ReadSegment {
            position: unpack(input)?,
            segment: segment(input)?,
        });
    }
    while unpack(input)? {
        chunks.writes.push(chunk(input)?);
    }
    if unpack(input)? {
        chunks.reply = Some(chunk(input)?);
    }
    Ok(total(chunks))
}

fn codec(c: &mut Criterion) {
    let segment = |handle| Segment {
        handle,
        length: 4096,
        offset: 1 << 40,
    };
    let chunks = Chunks {
        reads: vec![ReadSegment {
            position: 8,
            segment: segment(1),
        }],
        writes: vec![vec![segment(2)]],
        reply: Some(vec![segment(3)]),
    };
    let (header, mut message) = (Header::new(42, 16, Body::Msg(chunks)), Vec::new());
    header.encode(&mut message);
    assert_eq!(
        [with_header(&message), with_xdr_codec(&message).unwrap()],
        [with_view(&message); 2]
    );

    c.bench_function("decode/view", |b| b.iter(|| with_view(black_box(&message))));
    c.bench_function("decode/owned", |b| {
        b.iter(|| with_header(black_box(&message)))
    });
    c.bench_function("decode/xdr-codec", |b| {
        b.iter(|| with_xdr_codec(black_box(&message)))
    });
    c.bench_function("encode", |b| {
        b.iter(|| {
            message.clear();
            black_box(&header).encode(black_box(&mut message));
        });
    });
}

criterion_group!(benches, codec);
criterion_main!(benches);
