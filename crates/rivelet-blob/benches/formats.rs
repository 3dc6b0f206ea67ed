//! Writing and reading each format.
#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use rivelet_blob::velo::Blob;
use rivelet_blob::{Address, Incarnation, LeaseId, LeaseToken};

fn both_ways<T, Form>(
    c: &mut Criterion,
    name: &str,
    value: &T,
    write: impl Fn(&T) -> Form,
    read: impl Fn(&Form) -> T,
) {
    let (mut group, form) = (c.benchmark_group(name), write(value));
    group.bench_function("write", |b| b.iter(|| write(black_box(value))));
    group.bench_function("read", |b| b.iter(|| read(black_box(&form))));
    group.finish();
}

fn formats(c: &mut Criterion) {
    let owner = Incarnation::new(7);
    let token = LeaseToken::new(owner, LeaseId::from_bytes([9; 16]), 1 << 20);
    both_ways(c, "token", &token, LeaseToken::to_bytes, |bytes| {
        LeaseToken::from_bytes(bytes).unwrap()
    });

    let points = ["storage-1:7400", "192.0.2.1:7400"].map(|point| point.parse().unwrap());
    let address = Address::new(owner, points).unwrap();
    both_ways(c, "address as text", &address, Address::to_string, |text| {
        text.parse().unwrap()
    });

    let blob = Blob::new(owner, vec![0xa5; 300]).unwrap();
    both_ways(c, "velo's blob", &blob, Blob::to_bytes, |bytes| {
        Blob::from_bytes(bytes).unwrap()
    });
}

criterion_group!(benches, formats);
criterion_main!(benches);
