//! `serve`, `ping` and `bench`.

use std::fs;
use std::net::SocketAddr;

use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::support::{Place, TRANSPORTS, assert_fails, json};

#[test]
fn ping_reports_checked_round_trips() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve --transport shm,ucx,tcp,rudp"));
    for (transport, size) in TRANSPORTS
        .iter()
        .flat_map(|transport| ["0", "4k", "1MiB"].map(|size| (transport, size)))
    {
        let report = json(
            place
                .rivelet(&format!(
                    "ping @address --json --count 7 --size {size} --transport {transport}"
                ))
                .output()
                .unwrap(),
        );
        assert_eq!(
            [&report["transport"], &report["sent"], &report["received"]],
            [&(*transport).into(), &7.into(), &7.into()] as [&serde_json::Value; 3]
        );
        let times = ["min", "p50", "p99", "max"].map(|key| report["rtt_us"][key].as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    }
}

#[test]
fn bench_reports_each_figure() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve --transport shm,ucx,tcp,rudp"));
    let tests = [
        ("latency", "/rtt_us/p50"),
        ("Rate", "/msgs_per_s"),
        ("rate --singly", "/msgs_per_s"),
        ("bandwidth", "/mib_per_s"),
        ("bandwidth --messages", "/mib_per_s"),
    ];
    for (transport, (test, figure)) in TRANSPORTS
        .iter()
        .flat_map(|transport| tests.map(|test| (transport, test)))
    {
        let report = json(
            place
                .rivelet(&format!(
                    "bench @address --json --seconds 0.1 --transport {transport} --test {test}"
                ))
                .output()
                .unwrap(),
        );
        assert!(
            report["transport"] == *transport
                && report.pointer(figure).unwrap().as_f64().unwrap() > 0.0,
            "{report}"
        );
    }
}

#[test]
fn serve_drains_and_exits_0_on_either_signal() {
    let place = Place::new();
    for signal in [Signal::INT, Signal::TERM] {
        let server = place.listen(&mut place.rivelet("serve"));
        let address = fs::read_to_string(place.path("address")).unwrap();
        let client = rivelet::Endpoint::builder()
            .secret_file(place.own_secret())
            .unwrap()
            .build()
            .unwrap()
            .connect(address)
            .hello("rivelet probe 1")
            .wait()
            .unwrap();
        client
            .send(rivelet::Message::from("echo").with_tag(1))
            .wait()
            .unwrap();
        assert_eq!(client.recv().wait().unwrap().unwrap().payload(), b"echo");
        server.signal(signal);
        client.closed().wait().unwrap();
        assert_eq!(server.output().status.code(), Some(0));
    }
}

#[test]
fn address_is_taken_as_people_save_it() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve"));
    let text = fs::read_to_string(place.path("address"))
        .unwrap()
        .trim()
        .to_owned();
    let socket = text.parse::<rivelet::Address>().unwrap().dial_points()[0].to_string();
    let utf16 = format!("\u{feff}{text}\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for saved in [
        format!("\u{feff}\r\n{}\r\n\r\n", text.to_uppercase()).into_bytes(),
        format!("{socket}\r\n").into_bytes(),
        utf16,
    ] {
        fs::write(place.path("saved"), saved).unwrap();
        assert_eq!(
            json(
                place
                    .rivelet("ping @saved --json --count 1")
                    .output()
                    .unwrap()
            )["received"],
            1
        );
    }
    for given in [&text, &socket] {
        assert_eq!(
            json(
                place
                    .rivelet(&format!(
                        "ping {given} --json --count 1 --transport TCP,ucx"
                    ))
                    .output()
                    .unwrap()
            )["transport"],
            "tcp"
        );
    }
}

#[test]
fn each_failure_is_one_line_and_status_1() {
    let place = Place::new();
    let _server = place.listen(&mut place.rivelet("serve --transport tcp"));
    let text = fs::read_to_string(place.path("address")).unwrap();
    // It never listens, since a child that another test is spawning could keep it doing so.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
    socket.bind(&any_port.into()).unwrap();
    let closed = socket.local_addr().unwrap().as_socket().unwrap();
    let cases = [
        (format!("ping {closed}"), "connection refused"),
        (format!("send address {closed}"), "connection refused"),
        (
            format!("ping {}", &text[..50]),
            "the rivelet address is cut short",
        ),
        (
            format!("ping {}", text.replace("3132372e", "3132382e")),
            "the rivelet address is damaged",
        ),
        ("ping @nowhere".into(), "cannot read \"nowhere\""),
        (
            "ping @address --size 1GiB".into(),
            "1073741824 bytes is over this connection's limit of 67108864",
        ),
        (
            "ping @address --transport ucx".into(),
            "no transport works for both sides",
        ),
        ("send address @address".into(), "this is `rivelet serve`"),
    ];
    for (arguments, words) in cases {
        assert_fails(place.rivelet(&arguments).output().unwrap(), words);
    }
}

#[test]
fn wrong_usage_is_status_2() {
    let place = Place::new();
    for arguments in [
        "",
        "ping",
        "ping h:1 --count 0",
        "ping h:1 --size much",
        "ping h:1 --transport pigeon",
        "bench h:1",
        "bench h:1 --test rate --seconds 0",
        "serve --listen 7400",
    ] {
        assert_eq!(
            place.rivelet(arguments).output().unwrap().status.code(),
            Some(2),
            "{arguments}"
        );
    }
}

#[cfg(feature = "ucx")]
mod ucx {
    use super::{Place, json};

    fn path_of(command: &mut std::process::Command) -> String {
        let output = command
            .args(["--json", "--count", "3", "--size", "3MiB"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["path"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    #[test]
    fn auto_leaves_it_out_and_naming_it_gives_its_shared_memory() {
        let place = Place::new();
        let _server = place.listen(&mut place.rivelet("serve --transport ucx,tcp"));
        assert!(path_of(&mut place.rivelet("ping @address")).starts_with("tcp"));
        let named = path_of(&mut place.rivelet("ping @address --transport ucx"));
        assert_eq!(named, "ucx (posix, cma)");
    }

    #[test]
    fn settings_in_the_environment_win_and_stay_on_the_dialled_interface() {
        let place = Place::new();
        let _server = place.listen(place.rivelet("serve --transport ucx").env("UCX_TLS", "tcp"));
        assert_eq!(
            path_of(
                place
                    .rivelet("ping @address --transport ucx")
                    .env("UCX_TLS", "tcp")
            ),
            "ucx (tcp on lo), in the clear"
        );
    }

    #[test]
    fn without_shared_memory_it_falls_back_to_tcp_and_alone_to_its_own() {
        let place = Place::new();
        let _server = place.listen(&mut place.rivelet("serve --transport ucx"));
        let cramped = |arguments| {
            place.with_own_mounts(
                r#"mount -t tmpfs -o size=4k tmpfs /dev/shm; exec "$@""#,
                arguments,
            )
        };
        let path = path_of(&mut cramped("ping @address --transport ucx"));
        assert!(
            path.starts_with("ucx (tcp on lo), in the clear; ucx skipped: "),
            "{path}"
        );

        let _server = place.listen(&mut place.rivelet("serve --transport ucx,tcp"));
        let path = path_of(&mut cramped("ping @address --transport ucx,tcp"));
        assert!(
            path.starts_with("tcp, encrypted; ucx skipped: UCX could not make a worker"),
            "{path}"
        );
    }

    /// As two containers that share all but their network.
    #[test]
    fn shared_memory_is_skipped_between_network_namespaces() {
        const SCRIPT: &str = r#"
            export HOST=$$ RIVELET_TRANSPORTS=ucx,tcp
            unshare --net sh -ec '
                ip link add inner type veth peer name outer netns $HOST
                ip address add 192.0.2.1/24 dev inner
                ip link set inner up
                exec "$1" serve --listen 192.0.2.1:7400 --address-file address
            ' sh "$1" >log 2>&1 &
            server=$!
            trap 'kill $server' EXIT
            until [ -e address ]; do kill -0 $server; sleep 0.05; done
            ip address add 192.0.2.2/24 dev outer
            ip link set outer up
            "$1" ping @address --json
        "#;
        let report = json(Place::new().with_own_network(SCRIPT).output().unwrap());
        let reason = "shared memory cannot wake a process in another network namespace";
        assert!(
            report["transport"] == "tcp" && report.to_string().contains(reason),
            "{report}"
        );
    }
}
