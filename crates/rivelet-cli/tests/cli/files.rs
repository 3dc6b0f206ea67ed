//! `send` and `recv`.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rivelet::{Endpoint, Message, Transport};
use rustix::process::Signal;

use crate::relay::Relay;
use crate::support::{PATIENCE, Place, RIVELET, TRANSPORTS, assert_fails, json};

fn write_original(place: &Place, len: usize) -> Vec<u8> {
    let mut block = vec![0; 100_003];
    fastrand::fill(&mut block);
    let mut bytes = block.repeat(len.div_ceil(block.len()));
    bytes.truncate(len);
    fs::write(place.path("original"), &bytes).unwrap();
    bytes
}

#[test]
fn files_of_every_size_arrive_identical() {
    let place = Place::new();
    for len in [0, 1, 8191, 1_048_577, 200_000_003] {
        let bytes = write_original(&place, len);
        for transport in TRANSPORTS {
            let receiver = place.listen(
                &mut place.rivelet(&format!("recv --out copy --json --transport {transport}")),
            );
            let sent = json(
                place
                    .rivelet(&format!(
                        "send original @address --json --transport {transport}"
                    ))
                    .output()
                    .unwrap(),
            );
            // The sender succeeds only once the file is there.
            assert!(
                fs::read(place.path("copy")).unwrap() == bytes,
                "{len} bytes over {transport}"
            );
            assert!(sent["seconds"].as_f64().unwrap() > 0.0);
            for report in [sent, json(receiver.output())] {
                assert_eq!(
                    (&report["transport"], &report["bytes"]),
                    (&(*transport).into(), &len.into())
                );
            }
            assert_eq!(place.names(), ["address", "copy", "original"]);
            fs::remove_file(place.path("copy")).unwrap();
        }
    }
}

#[test]
fn two_gibibytes_take_under_128_mebibytes_in_each_process() {
    let place = Place::new();
    File::create(place.path("original"))
        .unwrap()
        .set_len(2 << 30)
        .unwrap();
    let measured = |name: &str, arguments: &str| {
        let mut command = place.command("time");
        command
            .args(["--format=%M", "--output", name, RIVELET])
            .args(arguments.split(' '));
        command
    };
    let receiver = place.listen(&mut measured("receiver", "recv --out copy --json"));
    json(
        measured("sender", "send original @address --json")
            .output()
            .unwrap(),
    );
    assert_eq!(json(receiver.output())["bytes"], 2u64 << 30);
    for name in ["sender", "receiver"] {
        let peak_kib: u64 = fs::read_to_string(place.path(name))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        assert!(peak_kib < 128 << 10, "the {name} took {peak_kib} KiB");
    }
}

#[test]
fn unreadable_file_fails_before_the_receiver_is_disturbed() {
    let place = Place::new();
    let receiver = place.listen(&mut place.rivelet("recv --out copy"));
    assert_fails(
        place.rivelet("send missing @address").output().unwrap(),
        "cannot read \"missing\": No such file",
    );
    assert_fails(
        place.rivelet("send . @address").output().unwrap(),
        "it is a directory",
    );
    assert_fails(
        place.rivelet("ping @address").output().unwrap(),
        "this is `rivelet recv`",
    );
    write_original(&place, 10);
    assert!(
        place
            .rivelet("send original @address")
            .output()
            .unwrap()
            .status
            .success()
            && receiver.output().status.success()
    );
}

#[test]
fn every_chunk_is_asked_for_before_the_first_has_arrived() {
    const CHUNK_TAG: u16 = 1;
    let place = Place::new();
    let _receiver = place.listen(&mut place.rivelet("recv --out copy"));
    // The handshake and the tokens pass, and no whole chunk does.
    let relay = Relay::new(&place, 6000);
    let builder = Endpoint::builder().transports([Transport::Tcp]);
    let endpoint = builder
        .secret_file(place.own_secret())
        .unwrap()
        .build()
        .unwrap();
    let connecting = endpoint.connect(relay.address).hello("rivelet file 1");
    let receiver = connecting.wait().unwrap();
    let leases = [(); 4].map(|()| receiver.lend(vec![0; 10_000]).unwrap());
    let tokens = leases
        .each_ref()
        .map(|lease| Message::from(lease.token().to_bytes()).with_tag(CHUNK_TAG));
    assert_eq!(receiver.try_feed_many(&tokens).unwrap(), tokens.len());
    receiver.flush().wait().unwrap();
    relay.wait_for_pause();
    let deadline = Instant::now() + PATIENCE;
    while receiver.stats().traffic.transfer_bytes_sent < 40_000 {
        assert!(Instant::now() < deadline, "{:?}", receiver.stats());
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn rate_of_a_slow_transfer_is_not_zero() {
    let place = Place::new();
    write_original(&place, 1);
    let _receiver = place.listen(&mut place.rivelet("recv --out copy"));
    let output = place.rivelet("send original @address").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let (_, rate) = text.rsplit_once(", ").unwrap();
    let (figure, _) = rate.split_once(' ').unwrap();
    assert!(figure.parse::<f64>().unwrap() > 0.0, "{text}");
}

#[test]
fn full_disk_fails_both_sides_and_leaves_no_file() {
    let place = Place::new();
    write_original(&place, 30 << 20);
    let script = r#"mkdir -p disk; mount -t tmpfs -o size=3m tmpfs disk; "$@" || status=$?; ls -A disk >left; exit $status"#;
    for transport in TRANSPORTS {
        let receiver = place.listen(&mut place.with_own_mounts(
            script,
            &format!("recv --out disk/copy --transport {transport}"),
        ));
        let sender = place
            .rivelet(&format!("send original @address --transport {transport}"))
            .output()
            .unwrap();
        for output in [sender, receiver.output()] {
            assert_fails(
                output,
                "cannot write \"disk/copy\": No space left on device",
            );
        }
        assert_eq!(fs::read_to_string(place.path("left")).unwrap(), "");
    }
}

#[test]
fn interrupted_transfer_keeps_the_old_file_and_leaves_nothing_else() {
    let place = Place::new();
    fs::write(place.path("copy"), "old").unwrap();
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let receiver = place.listen(&mut place.rivelet("recv --out copy"));
        let mut sender = place
            .rivelet("send /dev/stdin @address")
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        // More than the window, so some of it has been written when this returns.
        sender
            .stdin
            .as_mut()
            .unwrap()
            .write_all(&vec![1; 40 << 20])
            .unwrap();
        match signal {
            None => sender.kill().unwrap(),
            Some(signal) => receiver.signal(signal),
        }
        assert!(!receiver.output().status.success() && !sender.wait().unwrap().success());
        assert_eq!(
            (place.names(), fs::read(place.path("copy")).unwrap()),
            (vec!["address".into(), "copy".into()], b"old".into())
        );
    }
}

/// Only UDP gets through, and of that `$LOSS` % is dropped. The link has an Ethernet's MTU and no
/// offload, so that single datagrams are lost.
const LOSSY: &str = r#"
    ip link set lo mtu 1500 gso_max_segs 1
    nft "table inet lossy { chain input { type filter hook input priority 0;
        meta l4proto tcp drop; meta l4proto udp numgen random mod 100 < $LOSS counter drop; }; }"
    export RIVELET_SECRET="open sesame, if you please"
    timeout 60 "$1" recv --out copy --transport rudp --listen "$LISTEN" --address-file address >/dev/null &
    while [ ! -e address ]; do kill -0 $!; sleep 0.01; done
    "$1" send original "$DIAL" --transport rudp --json
    wait $!
    nft list ruleset >rules
"#;

#[test]
fn files_arrive_identical_over_lossy_udp_alone() {
    // The second dials an address that a wildcard listener would not answer from by itself.
    let cases = [
        (1, 20, "127.0.0.1:7400", "@address"),
        (5, 4, "[::]:7400", "127.0.0.2:7400"),
        (20, 1, "[::]:7400", "[::1]:7400"),
    ];
    for (loss, megabytes, listen, dial) in cases {
        let place = Place::new();
        let bytes = write_original(&place, megabytes * 1_000_000);
        let mut script = place.with_own_network(LOSSY);
        let report = json(
            script
                .env("LOSS", loss.to_string())
                .env("LISTEN", listen)
                .env("DIAL", dial)
                .output()
                .unwrap(),
        );
        assert!(
            report["transport"] == "rudp" && fs::read(place.path("copy")).unwrap() == bytes,
            "{loss} %"
        );
        assert!(
            !fs::read_to_string(place.path("rules"))
                .unwrap()
                .contains("packets 0 ")
        );
    }
}
