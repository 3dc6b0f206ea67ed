//! Two hosts that are joined by two cards each.

use serde_json::Value;

use crate::support::{Place, json};

/// It starts `$1 $SERVER` on the other host. The cards' subnets are 192.0.2.0 and 198.51.100.0.
const TWO_HOSTS: &str = r#"
    export HOST=$$
    unshare --net sh -ec '
        ip link set lo up
        ip link add left up type veth peer name left netns $HOST
        ip link add right up type veth peer name right netns $HOST
        ip address add 192.0.2.1/24 dev left
        ip address add 192.0.2.9/24 dev left
        ip address add 198.51.100.1/24 dev right
        exec $1 $SERVER --listen 0.0.0.0:7400 --address-file address
    ' sh "$1" >report 2>log &
    server=$!
    trap 'kill -KILL $server 2>/dev/null || true' EXIT
    until [ -e address ]; do kill -0 $server; sleep 0.05; done
    ip address add 192.0.2.2/24 dev left
    ip address add 198.51.100.2/24 dev right
    ip link set left up
    ip link set right up
    count_up() { nsenter -t "$1" -n ip link show | grep -c 'state UP'; }
    until [ "$(count_up $$)$(count_up $server)" = 22 ]; do kill -0 $server; sleep 0.05; done
    sent() { awk -v card="$1:" '$1 == card { print $10 }' /proc/net/dev; }
"#;

fn between_hosts(place: &Place, server: &str, script: &str) -> Value {
    let mut command = place.with_own_network(&format!("{TWO_HOSTS}{script}"));
    json(command.env("SERVER", server).output().unwrap())
}

fn peers(rails: &Value) -> Vec<&str> {
    let rails = rails.as_array().unwrap().iter();
    Vec::from_iter(rails.map(|it| it["peer"].as_str().unwrap()))
}

#[test]
fn file_uses_both_cards_and_outlives_the_loss_of_the_one_that_was_dialled() {
    let place = Place::new();
    let script = r#"
        head -c 4M /dev/urandom >part
        {
            for _ in $(seq 100); do [ "$(sent right)" -gt 1000000 ] || { cat part; sleep 0.1; }; done
            test "$(sent right)" -gt 1000000
            if "$1" send part 192.0.2.1:7400 2>second; then exit 1; fi
            ip link set left down
            cat part part
        } | tee whole | "$1" send /dev/stdin 192.0.2.1:7400 --json 2>sender-log
        wait $server
        cmp whole received
        grep -q 'already receiving' second
        grep -q 'failed over from tcp from 192.0.2.1:7400 to .* silent' log
        grep -q 'failed over from tcp from .* to 192.0.2.1:7400: .* silent' sender-log
    "#;
    let report = between_hosts(&place, "recv --out received", script);
    assert!(report["failovers"].as_u64().unwrap() >= 1, "{report}");
    assert_eq!(peers(&report["rails"]), ["198.51.100.1:7400"], "{report}");
    assert!(report["rails"][0]["bytes_sent"].as_u64().unwrap() >= 8 << 20);
}

#[test]
fn file_outlives_its_sender_getting_another_address() {
    let script = r#"
        head -c 4M /dev/urandom >part
        {
            cat part part
            ip address delete 192.0.2.2/24 dev left
            ip address add 192.0.2.3/24 dev left
            cat part
        } | tee whole | RIVELET_DEVICE=left "$1" send /dev/stdin 192.0.2.1:7400 --json 2>sender-log
        wait $server
        cmp whole received
    "#;
    let report = between_hosts(&Place::new(), "recv --out received", script);
    let local = report["rails"][0]["local"].as_str().unwrap();
    assert!(local.starts_with("192.0.2.3:"), "{report}");
}

#[test]
fn doctor_shows_each_rail_and_settings_limit_them() {
    let both = ["192.0.2.1:7400", "198.51.100.1:7400"];
    for (setting, expected) in [
        ("RIVELET_DEVICE=left,right", &both[..]),
        ("RIVELET_DEVICE=left", &both[..1]),
        ("RIVELET_MAX_RAILS=1", &both[..1]),
    ] {
        let script = format!(r#"{setting} "$1" doctor 192.0.2.1:7400 --transport tcp --json"#);
        let report = between_hosts(&Place::new(), "serve", &script);
        assert_eq!(peers(&report["routes"][0]["rails"]), expected, "{setting}");
    }
}

#[test]
fn small_messages_open_no_second_rail() {
    let script = r#""$1" ping 192.0.2.1:7400 --json --count 100"#;
    let report = between_hosts(&Place::new(), "serve", script);
    assert_eq!(peers(&report["rails"]), ["192.0.2.1:7400"]);
}
