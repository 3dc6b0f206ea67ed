//! Who gets in, and what the log says of those who do not.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Output;
use std::time::Instant;

use rivelet::Address;
use rustix::process::Signal;

use crate::support::{Place, RIVELET, Server, TRANSPORTS, assert_fails, json};

const SECRET: &str = "correct horse battery staple";
const WRONG: &str = "correct horse, wrong battery";

fn place_with_secrets() -> Place {
    let place = Place::new();
    fs::write(place.path("unix"), format!("{SECRET}\n")).unwrap();
    fs::write(place.path("windows"), format!("\u{feff}{SECRET}\r\n")).unwrap();
    fs::write(place.path("wrong"), WRONG).unwrap();
    place
}

fn run(place: &Place, arguments: &str) -> Output {
    place.rivelet(arguments).output().unwrap()
}

fn log_of(server: Server) -> String {
    server.signal(Signal::TERM);
    let output = server.output();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn stranger(place: &Place) -> TcpStream {
    let address: Address = fs::read_to_string(place.path("address"))
        .unwrap()
        .parse()
        .unwrap();
    TcpStream::connect(address.dial_points()[0].to_string()).unwrap()
}

#[test]
fn every_command_proves_the_secret_and_none_logs_it() {
    let place = place_with_secrets();
    for transport in TRANSPORTS {
        let on = |arguments: &str| place.rivelet(&format!("{arguments} --transport {transport}"));
        let server = place.listen(&mut on("serve --secret-file unix --verbose"));
        for command in [
            "ping --count 1",
            "bench --test rate --seconds 0.01",
            "doctor",
        ] {
            let mut command = on(&format!(
                "{command} @address --secret-file windows --verbose"
            ));
            let output = command.output().unwrap();
            assert!(
                output.status.success() && !format!("{output:?}").contains("horse"),
                "{output:?}"
            );
        }
        assert_fails(
            on("ping @address --secret-file wrong").output().unwrap(),
            "the dialler's secret is not the listener's",
        );
        assert_fails(
            on("ping @address --no-secret").output().unwrap(),
            "the dialler has none",
        );
        let log = log_of(server);
        let causes = [
            "connected with",
            "is not the listener's",
            "the dialler has none",
        ];
        assert!(
            causes.iter().all(|cause| log.contains(cause)) && !log.contains("horse"),
            "{log}"
        );

        let receiver = place.listen(&mut on("recv --out copy --secret-file unix"));
        assert_fails(
            on("send wrong @address --no-secret").output().unwrap(),
            "the dialler has none",
        );
        json(
            on("send unix @address --secret-file windows --json")
                .output()
                .unwrap(),
        );
        assert!(receiver.output().status.success());
        assert_eq!(
            fs::read(place.path("copy")).unwrap(),
            fs::read(place.path("unix")).unwrap()
        );
    }
}

#[test]
fn variables_give_a_secret_and_the_flag_wins() {
    let place = place_with_secrets();
    let _server = place.listen(place.rivelet("serve").env("RIVELET_SECRET", SECRET));
    let ping = |flag: &str, name, value| {
        let mut ping = place.rivelet(&format!("ping @address --count 1 --json {flag}"));
        ping.env(name, value).output().unwrap()
    };
    json(ping("", "RIVELET_SECRET_FILE", "windows"));
    json(ping("--secret-file unix", "RIVELET_SECRET", WRONG));
    assert_fails(ping("", "RIVELET_SECRET", WRONG), "is not the listener's");
    assert_fails(ping("", "RIVELET_SECRET", "short"), "shorter than 16 bytes");
    assert_fails(
        ping("--no-secret", "RIVELET_SECRET", SECRET),
        "the dialler has none",
    );
    assert_fails(ping("", "RIVELET_SECRET", ""), "the secret is empty");
}

#[test]
fn unusable_secret_file_stops_the_command() {
    let place = Place::new();
    for command in ["serve --listen 127.0.0.1:0", "doctor 127.0.0.98:1"] {
        for (file, words) in [
            ("absent", "cannot read the secret file \"absent\""),
            ("/dev/null", "the secret is empty"),
            ("/dev/zero", "over the limit of 4096 bytes"),
        ] {
            assert_fails(
                run(&place, &format!("{command} --secret-file {file}")),
                words,
            );
        }
    }
}

#[test]
fn listener_beyond_loopback_lets_only_its_own_user_in_unless_told() {
    const SERVE: &str = r#"
        "$1" serve --listen 0.0.0.0:7400 --address-file address $SERVER >log 2>&1 &
        trap "kill $!" EXIT
        while [ ! -e address ]; do kill -0 $!; sleep 0.01; done
        XDG_CONFIG_HOME=${CONFIG:+$PWD/$CONFIG} "$1" ping 127.0.0.1:7400 --json --count 1 $CLIENT
    "#;
    let ping = |server, client, config| {
        let (place, variables) = (
            Place::new(),
            [("SERVER", server), ("CLIENT", client), ("CONFIG", config)],
        );
        place
            .with_own_network(SERVE)
            .envs(variables)
            .output()
            .unwrap()
    };
    json(ping("", "", ""));
    json(ping("--no-secret", "--no-secret", "other"));
    assert_fails(
        ping("", "", "other"),
        "copy the listener's secret file to \"/",
    );
    assert_fails(
        ping("", "--no-secret", ""),
        "pass --no-secret on both sides",
    );
}

#[test]
fn trusted_network_takes_both_sides() {
    let place = Place::new();
    for (server, client, is_encrypted) in [
        ("", "", true),
        ("--trusted-network", "", true),
        ("", "--trusted-network", true),
        ("--trusted-network", "--trusted-network", false),
    ] {
        let _server = place.listen(&mut place.rivelet(&format!("serve {server}")));
        let on_tcp = |command| {
            json(run(
                &place,
                &format!("{command} @address --json --transport tcp {client}"),
            ))
        };
        for report in [&on_tcp("ping --count 1"), &on_tcp("doctor")["routes"][0]] {
            let path = if is_encrypted {
                "tcp, encrypted"
            } else {
                "tcp, in the clear"
            };
            assert!(
                report["encrypted"] == is_encrypted && report["path"] == path,
                "{report}"
            );
        }
    }
}

#[test]
fn refusals_are_logged_at_a_bounded_rate_and_empty_connections_never() {
    let place = place_with_secrets();
    let knock = |bytes: &[u8]| {
        let mut stranger = stranger(&place);
        stranger.write_all(bytes).unwrap();
        let _ = stranger.shutdown(Shutdown::Write);
        let _ = stranger.read_to_end(&mut Vec::new());
    };
    let server = place.listen(&mut place.rivelet("serve --verbose"));
    (0..20).for_each(|_| knock(b""));
    let log = log_of(server);
    assert_eq!(log.lines().count(), 2, "more than its start and end: {log}");

    let (server, start) = (
        place.listen(&mut place.rivelet("serve --no-secret")),
        Instant::now(),
    );
    (0..200).for_each(|_| knock(b"GET /\x1b[2J"));
    assert_fails(
        run(&place, "ping @address --secret-file unix"),
        "the listener has none",
    );
    let log = log_of(server);
    let lines = log.matches(r#"its first bytes are "GET /\x1b[2J""#).count() as u64;
    assert!(
        (5..=6 + start.elapsed().as_secs()).contains(&lines),
        "{log}"
    );
    assert!(log.contains("the listener has none"), "{log}");
}

#[test]
fn strangers_cannot_hold_all_of_a_servers_descriptors() {
    let place = Place::new();
    let mut serve = place.command("sh");
    serve.args(["-ec", r#"ulimit -n 40; exec "$@""#, "sh", RIVELET, "serve"]);
    let server = place.listen(serve.env("RIVELET_CONNECT_TIMEOUT", "1h"));
    let _strangers = [(); 100].map(|()| stranger(&place));
    let mut ping = place.rivelet("ping @address --transport tcp --json");
    let report = json(ping.env("RIVELET_CONNECT_TIMEOUT", "1m").output().unwrap());
    assert_eq!(report["received"], 100);
    assert!(log_of(server).contains("raise the limit with `ulimit -n`"));
}
