//! The other half of `peers/ucp.c`. A step's number is its tag, and the seed of its bytes.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use data_encoding::HEXLOWER;
use rivelet_ucx::{AsyncWorker, EndpointOptions, MemoryKey, Version, WorkerAddress};

use crate::peer::{Fabric, Process};
use crate::{finish, pattern};

const LONG: usize = 1 << 20;

pub(crate) fn converse(program: &Path, fabric: Fabric) -> Result<String> {
    let mut peer = Process::start(program, fabric)?;
    let version = Version::current();
    peer.expect(&format!("version {version}"))?;
    // SAFETY: the one peer keeps to the range that it is given, and flushes before it goes on.
    let context = unsafe { fabric.context().tags().streams().remote_memory() }.build()?;
    let worker = AsyncWorker::new(&context)?;
    // SAFETY: the address came through a pipe from this release of UCX, and the range is empty.
    let address =
        unsafe { WorkerAddress::from_raw(peer.hear_address()?, RangeInclusive::new(1, 0)) };
    peer.tell(&HEXLOWER.encode(worker.address()?.as_raw()))?;
    let endpoint = worker.connect(&address, EndpointOptions::new())?;
    let receive =
        |tag| anyhow::Ok(finish(worker.recv_tagged(tag, u64::MAX, vec![0; LONG]))?.into_bytes());

    for len in [8, LONG] {
        finish(endpoint.send_tagged(1, pattern(1, len)))?;
        ensure!(receive(2)? == pattern(2, len), "a tagged message is wrong");
        finish(endpoint.send_stream(pattern(3, len)))?;
        let streamed = finish(endpoint.recv_stream_all(vec![0; len]))?;
        ensure!(
            streamed.into_bytes() == pattern(4, len),
            "the stream is wrong"
        );
    }

    // Each side gets the first half of the other's memory, and puts the second.
    let memory = context.allocate(2 * LONG)?;
    memory.copy_in(0, &pattern(5, LONG))?;
    let key = memory.key()?;
    finish(endpoint.send_tagged(5, [&key.address().to_ne_bytes(), key.as_raw()].concat()))?;
    let theirs = receive(6)?;
    let (start, packed) = theirs
        .split_first_chunk()
        .context("the peer's key is cut short")?;
    // SAFETY: the peer packed this key for that much memory, with this release of UCX.
    let theirs =
        unsafe { MemoryKey::from_raw(u64::from_ne_bytes(*start), 2 * LONG, packed.to_vec()) };
    let remote = endpoint.unpack(&theirs)?;
    ensure!(
        finish(remote.get(0, vec![0; LONG]))? == pattern(6, LONG),
        "our get is wrong"
    );
    finish(remote.put(LONG, pattern(7, LONG)))?;
    finish(endpoint.flush())?;
    finish(endpoint.send_tagged(7, ""))?;
    receive(8)?;
    let mut put = vec![0; LONG];
    memory.copy_out(LONG, &mut put)?;
    ensure!(put == pattern(8, LONG), "the peer's put is wrong");
    peer.expect("all correct")?;
    Ok(format!(
        "tags, streams, put and get both ways with UCX {version}"
    ))
}
