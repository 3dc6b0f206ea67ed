//! The command on the real device that `RIVELET_TEST_DEVICE` names.

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "cli/support.rs"]
mod support;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{Place, RIVELET, assert_fails, json};

fn device() -> String {
    std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`")
}

/// Writes the file `original`, and returns its bytes.
fn original(place: &Place, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    fs::write(place.path("original"), &bytes).unwrap();
    bytes
}

fn advice(command: &mut Command) -> String {
    json(command.output().unwrap())["advice"].to_string()
}

#[test]
fn doctor_lists_the_device_and_ucx_finds_it() {
    let report = json(Place::new().rivelet("doctor --json").output().unwrap());
    let found = report["devices"]
        .as_array()
        .unwrap()
        .iter()
        .find(|found| found["name"] == device())
        .unwrap();
    let gid = &found["ports"][0]["gids"][0];
    assert!(
        gid["index"].is_u64()
            && gid["gid"].as_str().unwrap().len() == 39
            && gid["type"].is_string(),
        "{gid}"
    );
    assert!(
        report["ucx"]["transports"]
            .to_string()
            .contains(&format!("rc_verbs/{}:1", device())),
        "{report}"
    );
}

#[test]
fn doctor_knows_a_containers_faults() {
    let place = Place::new();
    let hidden = advice(&mut place.with_own_mounts(
        r#"mount -t tmpfs tmpfs /dev/infiniband; exec "$@""#,
        "doctor --json",
    ));
    assert!(hidden.contains("/dev/infiniband is missing"), "{hidden}");
    let low = advice(&mut place.with_own_mounts(r#"ulimit -l 32768; exec "$@""#, "doctor --json"));
    assert!(
        low.contains("the locked-memory limit is 32.00 MiB"),
        "{low}"
    );
}

#[test]
fn file_moves_over_ucx_on_the_device() {
    let place = Place::new();
    let bytes = original(&place, 5_000_003);
    let port = rivelet_verbs::Device::open(&device())
        .unwrap()
        .port(1)
        .unwrap();
    let path = port.path_to(&port.summary(), None).unwrap();
    let gid_index = path
        .gid()
        .map_or(0, rivelet_verbs::GidEntry::index)
        .to_string();
    let on_device = |arguments| {
        let mut command = place.rivelet(arguments);
        command
            .env("UCX_TLS", "rc_verbs,ud_verbs")
            .env("RIVELET_DEVICE", device())
            .env("RIVELET_CONNECT_TIMEOUT", "2min");
        command
            .env("RIVELET_SERVICE_LEVEL", "0")
            .env("RIVELET_GID_INDEX", &gid_index)
            .env("RIVELET_TRAFFIC_CLASS", "0")
            .env("RIVELET_PARTITION_KEY", "0xffff")
            .env("RIVELET_LIVENESS_TIMEOUT", "2min");
        command
    };
    let receiver = place.listen(&mut on_device("recv --out copy --transport ucx --json"));
    let sent = json(
        on_device("send original @address --transport ucx --json")
            .output()
            .unwrap(),
    );
    assert!(
        sent["path"]
            .as_str()
            .unwrap()
            .starts_with(&format!("ucx (rc_verbs on {}:1", device())),
        "{sent}"
    );
    assert_eq!(json(receiver.output())["bytes"], bytes.len());
    assert!(fs::read(place.path("copy")).unwrap() == bytes);
}

/// Runs the command as a user with no capabilities, and `kib` of lockable memory.
fn unprivileged(place: &Place, kib: u32, arguments: &str) -> Command {
    let script = format!(r#"ulimit -l {kib}; exec unshare --map-user 1000 "$@""#);
    let mut command = place.with_own_mounts(&script, arguments);
    // Only then is bulk pinned.
    command.env("RIVELET_TRUSTED_NETWORK", "true");
    command.env("RIVELET_DEVICE", device());
    command
}

#[test]
fn file_moves_over_verbs_under_the_usual_locked_memory_limit() {
    let place = Place::new();
    let bytes = original(&place, 21_000_003);
    let receiver = place.listen(&mut unprivileged(
        &place,
        8192,
        "recv --out copy --transport verbs --json",
    ));
    let sent = json(
        unprivileged(
            &place,
            8192,
            "send original @address --transport verbs --json",
        )
        .output()
        .unwrap(),
    );
    assert_eq!(
        [&sent["transport"], &json(receiver.output())["transport"]],
        ["verbs"; 2]
    );
    assert!(fs::read(place.path("copy")).unwrap() == bytes);
}

/// Both ends run in one shell, since UCX's shared memory needs them in one user namespace.
fn beside_a_server(place: &Place, transports: &str, script: &str) -> Value {
    let script = format!(
        r#"export RIVELET_SPIN=0s RIVELET_CONNECT_TIMEOUT=2min RIVELET_LIVENESS_TIMEOUT=2min
        export RIVELET_TRANSPORTS={transports}
        ulimit -l 8192
        "$@" serve --listen 127.0.0.1:0 --address-file address >/dev/null 2>&1 & started=$!
        trap 'kill -KILL $started' EXIT
        until test -s address; do sleep 0.1; done
        {script}"#
    );
    json(place.with_own_mounts(&script, "").output().unwrap())
}

#[test]
fn second_client_gets_shared_memory_under_the_usual_locked_memory_limit() {
    let script = r#""$@" --verbose ping @address --count 100000000 >first 2>&1 & started="$started $!"
        until grep -q connected first; do sleep 0.1; done
        kill -STOP $!
        "$@" ping @address --count 1 --json 2>second"#;
    for transports in ["ucx,verbs,tcp", "ucx,tcp"] {
        let place = Place::new();
        assert_eq!(
            beside_a_server(&place, transports, script)["path"],
            "ucx (posix, cma)"
        );
        let first = fs::read_to_string(place.path("first")).unwrap();
        assert!(first.contains("over ucx (posix, cma)"), "{first}");
        let is_told = first.contains("UCX goes without RDMA") && first.contains("limit is 8388608");
        assert_eq!(is_told, transports == "ucx,tcp", "{first}");
    }
}

#[test]
fn ucx_beside_verbs_opens_no_device() {
    let script = r#"strace -f -o trace -e trace=open,openat "$@" ping @address --count 1 --json"#;
    let place = Place::new();
    assert_eq!(
        beside_a_server(&place, "ucx,verbs,tcp", script)["path"],
        "ucx (posix, cma)"
    );
    let trace = fs::read_to_string(place.path("trace")).unwrap();
    assert!(trace.contains("/dev/shm/") && !trace.contains("/dev/infiniband/uverbs"));
}

/// It needs no device, but only in the lab is a test sure to be able to become another user.
#[test]
fn only_in_lab_another_user_in_other_namespaces_gets_shared_memory() {
    const SCRIPT: &str = r#"cp "$1" rivelet; chmod 755 . rivelet; chmod 644 address
        exec unshare --pid --fork --ipc --mount --mount-proc sh -ec '
            mount -t tmpfs tmpfs /dev/shm
            exec setpriv --reuid 1234 --regid 1234 --clear-groups ./rivelet ping @address --json --count 3 --size 300KiB'"#;
    let place = Place::new();
    let patience = [
        ("RIVELET_CONNECT_TIMEOUT", "2min"),
        ("RIVELET_LIVENESS_TIMEOUT", "2min"),
        ("RIVELET_SECRET", "one that both users know"),
    ];
    let _server = place.listen(place.rivelet("serve").envs(patience));
    let mut sidecar = place.command("sh");
    sidecar.args(["-ec", SCRIPT, "sh", RIVELET]).envs(patience);
    assert_eq!(json(sidecar.output().unwrap())["path"], "shm");
}

#[test]
fn tiny_locked_memory_limit_is_named_by_a_fallback_and_by_doctor() {
    let place = Place::new();
    let _server = place.listen(&mut unprivileged(&place, 32, "serve --transport verbs,tcp"));
    let report = |arguments| {
        serde_json::from_slice::<Value>(&place.rivelet(arguments).output().unwrap().stdout).unwrap()
    };
    let (ping, doctor) = (
        report("ping @address --count 1 --json"),
        report("doctor @address --transport verbs,tcp --json"),
    );
    assert_eq!(ping["transport"], "tcp");
    for said in [&ping["path"], &doctor["routes"][0]["error"]] {
        let said = said.as_str().unwrap();
        assert!(
            said.contains("verbs skipped by the peer: cannot pin")
                && said.contains("limit is 32768; raise it"),
            "{said}"
        );
    }
}

#[test]
fn falling_back_beside_a_device_warns_once() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve --transport tcp"));
    let output = place
        .rivelet("ping @address --count 1 --json")
        .output()
        .unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["transport"],
        "tcp"
    );
    assert_eq!(
        String::from_utf8(output.stderr)
            .unwrap()
            .matches("has an RDMA device, but")
            .count(),
        1
    );
}

#[test]
fn only_in_lab_rpc_ping_reaches_the_kernels_nfs_server() {
    let place = Place::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/nfs-rdma-up");
    assert!(Command::new(script).output().unwrap().status.success());
    let ping = |arguments| {
        place
            .rivelet(&format!("rpc-ping {arguments}"))
            .output()
            .unwrap()
    };
    assert!(
        json(ping("192.0.2.1:20049 --json"))["rtt_us"]["min"]
            .as_f64()
            .unwrap()
            > 0.0
    );
    assert_fails(
        ping("192.0.2.1:20049 --program-version 9"),
        "has only versions 3 to 4",
    );
    assert_fails(ping("192.0.2.1:20048"), "connection refused");
    assert_fails(ping("127.0.0.1:20049"), "which loopback is not");
}

/// Only in the lab is a test sure to be able to give a file away.
#[test]
fn only_in_lab_secret_that_another_user_owns_is_refused() {
    let place = Place::new();
    let script = r#"mount -t tmpfs tmpfs "$HOME"; "$@" doctor >/dev/null
        chown 1234 "$HOME/.config/rivelet/secret"; exec "$@" serve --listen 127.0.0.1:0"#;
    let mut serve = place.command("unshare");
    serve.args(["--mount", "sh", "-ec", script, "sh", RIVELET]);
    assert_fails(serve.output().unwrap(), "is not a file of your own");
}
