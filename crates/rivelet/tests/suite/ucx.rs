//! What holds only on UCX's shared memory. A test that fills `/dev/shm` has a small one of its own.

use std::fs::{self, File};

use rivelet::{Connection, Transport};
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::child::is_alone;
use crate::executor::Resolve;
use crate::fixture::{Link, accept, connect, eventually, listen, pattern, recv};
use crate::shortages::{Load, settle};

crate::tests! {
    each_lack_of_shared_memory_falls_back,
    connection_outlives_a_full_dev_shm,
}

const SMALL_SHM: &str = r#"unshare --map-root-user --mount sh -ec 'mount -t tmpfs -o size=32m tmpfs /dev/shm; exec "$@"' sh"#;

fn free_bytes() -> u64 {
    let shm = statvfs("/dev/shm").unwrap();
    shm.f_bavail * shm.f_frsize
}

/// Takes all of `/dev/shm` but `spare` bytes, for as long as the file is kept.
fn fill(spare: u64) -> File {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, free_bytes() - spare).unwrap();
    file
}

/// Enough, of every way of sending, to use all of a worker's buffers many times over.
fn exchange(near: &Connection, far: &Connection) {
    let message = |number| pattern(number, [10, 3000, 8000, 20_000][number as usize % 4]);
    for (from, to) in [(near, far), (far, near)] {
        (0..400).for_each(|number| from.send(message(number)).resolve().unwrap());
        (0..400).for_each(|number| assert!(recv(to).payload() == message(number)));
    }
}

fn each_lack_of_shared_memory_falls_back(link: Link) {
    if !is_alone(link, "each_lack_of_shared_memory", SMALL_SHM) {
        return;
    }
    let (builder, all) = (link.builder(), free_bytes());
    let builder = builder.transports([Transport::Ucx, Transport::Tcp]);
    for spare in [0, 4 << 10, 12 << 10]
        .into_iter()
        .chain((1..).map(|step| step * (192 << 10)))
    {
        let [client, server] = [(); 2].map(|()| builder.clone().build().unwrap());
        let (listener, filler) = (listen(&server), fill(spare));
        let near = client.connect(listener.address()).resolve().unwrap();
        exchange(&near, &accept(&listener));
        let path = near.path().to_string();
        let was_enough = near.path().transport() == Transport::Ucx;
        assert!(was_enough || path.contains("/dev/shm"), "{spare}: {path}");

        drop(filler);
        let path = connect(&client, &listener).0.path().to_string();
        assert_eq!(path, "ucx (posix, cma)", "after {spare} spare");
        drop((near, listener, client, server));
        settle();
        eventually(|| free_bytes() == all);
        if was_enough {
            assert!(spare > 0);
            break;
        }
    }
    assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
}

fn connection_outlives_a_full_dev_shm(link: Link) {
    if !is_alone(link, "connection_outlives_a_full", SMALL_SHM) {
        return;
    }
    let pair = link.pair();
    let _filler = fill(0);
    exchange(&pair.near, &pair.far);
    Load::open().assert_idle();
    pair.near.close().resolve().unwrap();
}
