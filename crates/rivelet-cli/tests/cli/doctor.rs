//! `doctor`, on whatever this machine has.

use crate::support::{Place, TRANSPORTS, json};

#[test]
fn it_works_without_rdma_and_says_what_is_missing() {
    let place = Place::new();
    let script = r#"mount -t tmpfs -o size=16m tmpfs /dev/shm; exec "$@""#;
    let report = json(
        place
            .with_own_mounts(script, "doctor --json --transport ucx")
            .output()
            .unwrap(),
    );
    assert_eq!(report["shm"]["works"], true);
    assert_eq!(report["limits"]["free_shared_memory"], 16 << 20);
    assert_eq!(report["ucx"]["version"].is_string(), cfg!(feature = "ucx"));
    assert!(
        report["advice"]
            .to_string()
            .contains("/dev/shm has 16.00 MiB free"),
        "{report}"
    );
    if report["devices"].as_array().unwrap().is_empty() && cfg!(feature = "verbs") {
        assert!(
            report["advice"].to_string().contains("no RDMA device"),
            "{report}"
        );
    }
}

#[test]
fn shared_memory_that_fails_is_given_its_cause() {
    let place = Place::new();
    let script = r#"mount -t tmpfs -o ro tmpfs /mnt; RIVELET_SHM_DIRECTORY=/mnt exec "$@""#;
    let report = json(
        place
            .with_own_mounts(script, "doctor --json")
            .output()
            .unwrap(),
    );
    assert_eq!(report["shm"]["works"], false);
    let cause = "cannot make a socket in the shared directory: Read-only file system";
    assert!(report["advice"].to_string().contains(cause), "{report}");
}

#[cfg(feature = "verbs")]
#[test]
fn command_runs_without_libibverbs_and_names_it() {
    let place = Place::new();
    let script = r#"for library in /usr/lib/*/libibverbs.so.1; do mount --bind /dev/null "$library"; done; exec "$@""#;
    let report = json(
        place
            .with_own_mounts(script, "doctor --json")
            .output()
            .unwrap(),
    );
    assert!(
        report["advice"]
            .to_string()
            .contains("libibverbs is not installed"),
        "{report}"
    );
}

#[test]
fn each_route_is_tried_alone_with_both_ends_reasons() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve --transport shm,ucx,tcp,rudp"));
    let report = json(place.rivelet("doctor @address --json").output().unwrap());
    for route in report["routes"].as_array().unwrap() {
        assert_eq!(
            route["works"],
            TRANSPORTS.contains(&route["transport"].as_str().unwrap()),
            "{route}"
        );
    }

    let _server = place.listen(&mut place.rivelet("serve --transport rudp"));
    let output = place
        .rivelet("doctor @address --transport tcp")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("tcp skipped by the peer")
    );
}
