//! What holds only on our own shared memory. Each test that looks at mappings has a process of its own.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rivelet::{ErrorKind, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::child::is_alone;
use crate::executor::Resolve;
use crate::fixture::{Link, assert_alive, connect, eventually, listen, numbered, pattern, recv};
use crate::shortages::settle;

crate::tests! {
    scribbling_ends_its_own_connection_and_no_other,
    lack_of_address_space_skips_the_route,
    nothing_is_left_in_dev_shm_or_mapped,
    directory_that_cannot_be_used_is_named,
}

fn mappings() -> Vec<Range<u64>> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|at| u64::from_str_radix(at, 16).unwrap());
        start..end
    };
    let ours = maps.lines().filter(|line| line.contains("memfd:rivelet"));
    ours.map(range).collect()
}

fn scribbling_ends_its_own_connection_and_no_other(link: Link) {
    if !is_alone(link, "scribbling_ends_its_own", "") {
        return;
    }
    let pair = link.pair_with(|builder| builder.liveness_timeout(Duration::from_secs(2)));
    let memory = OpenOptions::new().write(true).open("/proc/self/mem");
    let (memory, spared) = (memory.unwrap(), mappings());
    for fill in [Some(0), Some(0xff), None] {
        eventually(|| mappings() == spared);
        let (near, far) = connect(&pair.client, &pair.listener);
        let lease = far.lend(pattern(1, 32 << 20)).unwrap();
        (0..2000).for_each(|number| near.send(numbered(number)).resolve().unwrap());
        near.ping().resolve().unwrap();
        let pull = pair.client.pull(lease.token());

        let target = mappings().into_iter().find(|it| !spared.contains(it));
        let target = target.unwrap();
        let len = (target.end - target.start) as usize;
        let noise = fill.map_or_else(|| pattern(2, len), |byte| vec![byte; len]);
        // Zeroes do no harm until they happen to wipe out something unread.
        while near.closed().wait_timeout(Duration::ZERO).is_none() {
            let _ = near.try_send("more");
            let _ = memory.write_all_at(&noise, target.start);
        }
        for end in [near, far] {
            let error = end.closed().resolve().unwrap_err();
            let kinds = [
                ErrorKind::Protocol,
                ErrorKind::Disconnected,
                ErrorKind::TimedOut,
            ];
            assert!(kinds.contains(&error.kind()), "{error:?}");
        }
        drop(pull.resolve());
        assert!(lease.reclaim(crate::fixture::PATIENCE).resolve().unwrap() == pattern(1, 32 << 20));
        assert_alive(&pair.near, &pair.far);
    }
    assert_eq!(pair.server.stats().parked_bytes, 0);
}

fn lack_of_address_space_skips_the_route(link: Link) {
    if !is_alone(link, "lack_of_address_space", "") {
        return;
    }
    // The first connection starts the threads, whose stacks and heaps need room too.
    let pair = link.pair_with(|builder| builder.transports([link.transport, Transport::Tcp]));
    assert_alive(&pair.near, &pair.far);
    let statm = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    let before = getrlimit(Resource::As);
    let current = Some(pages * rustix::param::page_size() as u64 + (512 << 10));
    setrlimit(Resource::As, Rlimit { current, ..before }).unwrap();
    let (near, far) = connect(&pair.client, &pair.listener);
    setrlimit(Resource::As, before).unwrap();

    let (path, cause) = (near.path().to_string(), "cannot map shared memory");
    assert!(
        path.starts_with("tcp, encrypted; shm skipped") && path.contains(cause),
        "{path}"
    );
    assert_alive(&near, &far);
    let (near, _far) = connect(&pair.client, &pair.listener);
    assert_eq!(near.path().to_string(), "shm");
}

fn nothing_is_left_in_dev_shm_or_mapped(link: Link) {
    const READ_ONLY: &str = r#"unshare --map-root-user --mount sh -ec 'mount -t tmpfs -o ro tmpfs /dev/shm; exec "$@"' sh"#;
    if !is_alone(link, "nothing_is_left_in_dev_shm", READ_ONLY) {
        return;
    }
    let pair = link.pair();
    pair.near.send(pattern(1, 3 << 20)).resolve().unwrap();
    assert!(recv(&pair.far).payload() == pattern(1, 3 << 20));
    assert_eq!(mappings().len(), 2);
    drop(pair);
    settle();
    assert_eq!(mappings(), []);
}

fn directory_that_cannot_be_used_is_named(link: Link) {
    let folder = tempfile::tempdir().unwrap();
    let builder = link.builder().transports([link.transport, Transport::Tcp]);
    let builder = builder.shm_directory(folder.path());
    let (client, listener) = (
        builder.clone().build().unwrap(),
        listen(&builder.clone().build().unwrap()),
    );
    assert_eq!(connect(&client, &listener).0.path().to_string(), "shm");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    drop(folder);
    let path = connect(&client, &listener).0.path().to_string();
    let cause =
        "tcp, encrypted; shm skipped: cannot make a socket in the shared directory: No such file";
    assert!(path.starts_with(cause), "{path}");
    let error = builder.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains("as shm_directory: No such file"));
}
