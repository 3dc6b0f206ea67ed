//! The two examples, against the Linux kernel's NFS server and client.

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/nfs_client.rs"]
mod nfs_client;
#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/nfs_relay.rs"]
mod nfs_relay;

use std::fs;
use std::path::{Path, PathBuf};

use crate::shared::pattern;
use crate::{place, shell};

const SIZES: [usize; 5] = [0, 1, 5001, 65_537, 8_388_611];

/// Starts the kernel's server, and returns its export.
fn export() -> PathBuf {
    shell(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../scripts/nfs-rdma-up"
    ))
    .trim()
    .into()
}

#[test]
fn our_client_writes_and_reads_back_on_the_kernels_server() {
    let export = export();
    for size in SIZES {
        let (name, bytes) = (format!("from-our-client-{size}"), pattern(size, size));
        let local = std::env::temp_dir().join(&name);
        fs::write(&local, &bytes).unwrap();
        assert_eq!(
            nfs_client::copy_and_compare("192.0.2.1", export.to_str().unwrap(), &local).unwrap(),
            size
        );
        assert!(fs::read(export.join(name)).unwrap() == bytes, "{size}");
    }
}

#[test]
fn kernels_client_mounts_through_our_relay() {
    let (export, responder) = (export(), place().listen(|set| set));
    let port = responder.local_addr().port();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    std::thread::spawn(move || {
        runtime
            .block_on(nfs_relay::relay(responder, "127.0.0.1:2049"))
            .unwrap()
    });
    let mounted = Path::new("/run/through-relay");
    let mount = || {
        shell(&format!(
            "mount --mkdir -t nfs -o vers=3,nolock,soft,proto=rdma,port={port} 192.0.2.1:{export:?} {mounted:?}"
        ))
    };
    // The counts of read, write and reply chunks, and of replies that the kernel found bad.
    let unmount = || {
        let stats = shell(&format!(
            "grep -A20 {mounted:?} /proc/self/mountstats | grep 'xprt:.rdma'; umount {mounted:?}"
        ));
        let numbers = Vec::from_iter(
            stats
                .split_whitespace()
                .skip(2)
                .map(|word| word.parse::<u64>().unwrap()),
        );
        assert_eq!(
            (numbers[2], numbers[19]),
            (1, 0),
            "it reconnected, or had bad replies: {stats}"
        );
        [numbers[10], numbers[11], numbers[12]]
    };

    mount();
    for size in SIZES {
        fs::write(mounted.join(format!("relayed-{size}")), pattern(size, size)).unwrap();
    }
    // It is too long to go inline either way.
    let target = format!("{}relayed-5001", "./".repeat(2035));
    std::os::unix::fs::symlink(&target, mounted.join("link")).unwrap();
    assert!(unmount()[0] > 8);
    let names = Vec::from_iter((0..300).map(|number| format!("{number:0>100}")));
    fs::create_dir(export.join("crowd")).unwrap();
    names
        .iter()
        .for_each(|name| fs::write(export.join("crowd").join(name), "").unwrap());

    // A new mount has nothing cached.
    mount();
    for size in SIZES {
        for root in [mounted, &export] {
            assert!(
                fs::read(root.join(format!("relayed-{size}"))).unwrap() == pattern(size, size),
                "{size}"
            );
        }
    }
    assert_eq!(
        fs::read_link(mounted.join("link")).unwrap().as_os_str(),
        &*target
    );
    assert!(fs::read(mounted.join("link")).unwrap() == pattern(5001, 5001));
    let mut listed = Vec::from_iter(
        fs::read_dir(mounted.join("crowd"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    listed.sort();
    assert_eq!(listed, names);
    let [_, write_chunks, reply_chunks] = unmount();
    assert!(write_chunks > 8 && reply_chunks > 0);
}
