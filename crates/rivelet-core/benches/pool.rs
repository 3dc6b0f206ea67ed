//! The pool and small buffers beside the allocator.
#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use rivelet_core::{Buffer, Pool};

fn receive_buffers(c: &mut Criterion) {
    let mut large = c.benchmark_group("1 MiB to receive into");
    let pool = Pool::new(64 << 20);
    large.bench_function("pool", |b| {
        b.iter(|| pool.take_uncleared(black_box(1 << 20)))
    });
    large.bench_function("allocator", |b| b.iter(|| vec![0u8; black_box(1 << 20)]));
    large.finish();

    let mut small = c.benchmark_group("copy of 2 KiB");
    let bytes = [7; 2048];
    small.bench_function("buffer", |b| {
        b.iter(|| Buffer::copy_from_slice(black_box(&bytes)))
    });
    small.bench_function("allocator", |b| b.iter(|| black_box(&bytes).to_vec()));
    small.finish();
}

criterion_group!(benches, receive_buffers);
criterion_main!(benches);
