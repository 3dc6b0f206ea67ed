//! Shared memory between processes that share as little as containers do.

use serde_json::Value;

use crate::support::{Place, json};

/// The server has network, PID, IPC and mount namespaces of its own, and sees `shared` as `/mnt`.
const TWO_PODS: &str = r#"
    mkdir shared other
    export HOST=$$
    unshare --net sh -ec '
        ip link add inner type veth peer name outer netns $HOST
        ip address add 192.0.2.1/24 dev inner
        ip link set inner up
        exec unshare --ipc --mount --pid --kill-child sh -ec "
            mount --bind shared /mnt
            RIVELET_SHM_DIRECTORY=$SERVER exec $1 serve --listen 192.0.2.1:7400 --address-file address"
    ' sh "$1" >log 2>&1 &
    server=$!
    trap 'kill -KILL $server' EXIT
    until [ -e address ]; do kill -0 $server; sleep 0.05; done
    ip address add 192.0.2.2/24 dev outer
    ip link set outer up
    RIVELET_SHM_DIRECTORY=$CLIENT "$1" ping @address --json --size 1MiB --count 3
    test -z "$(ls shared)"
"#;

fn between_pods(client_directory: &str, server_directory: &str) -> String {
    let place = Place::new();
    let mut command = place.with_own_network(TWO_PODS);
    command.envs([("CLIENT", client_directory), ("SERVER", server_directory)]);
    let report = json(command.output().unwrap());
    report["path"].as_str().unwrap().to_owned()
}

#[test]
fn pods_that_share_only_a_directory_use_shared_memory() {
    let path = between_pods("shared", "/mnt");
    assert!(path.starts_with("shm"), "{path}");
}

#[test]
fn pods_that_share_no_directory_are_told_the_cause_and_the_fix() {
    for (client, server, cause) in [
        (
            "",
            "",
            "shm skipped: the peer is on another host, or in another network namespace; on one host, name a directory",
        ),
        (
            "shared",
            "",
            "shm skipped by the peer: the peer is on another host, or in another",
        ),
        (
            "other",
            "/mnt",
            "its `shm_directory` is not the same directory",
        ),
    ] {
        let path = between_pods(client, server);
        assert!(path.starts_with("tcp") && path.contains(cause), "{path}");
    }
}

#[test]
fn sidecar_that_shares_only_the_network_uses_shared_memory() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve"));
    let script = r#"mount -t tmpfs tmpfs /dev/shm; exec unshare --ipc --pid --fork "$@""#;
    let mut ping = place.with_own_mounts(script, "ping @address --json --size 1MiB --count 3");
    let report: Value = json(ping.output().unwrap());
    assert_eq!(report["transport"], "shm");
}

#[test]
fn wildcard_with_no_interface_up_is_given_its_cause() {
    let script = r#"ip address flush dev lo; exec timeout 60 "$1" serve --listen 0.0.0.0:7400"#;
    let output = Place::new().with_own_network(script).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(text.contains("no network interface is up"), "{text}");
}
