//! Who may call a responder that listens beyond loopback, in a network namespace of the test's own.

use std::process::Command;
use std::time::Duration;

use rivelet_oncrpc::{Builder, Request, Transport};

const INSIDE: &str = "RIVELET_TEST_HAS_OWN_NETWORK";
const SETUP: &str = r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
    for host in 192.0.2.1 192.0.2.200 198.51.100.1 203.0.113.1; do ip address add $host/32 dev lo; done
    exec "$0""#;

#[test]
fn only_allowed_peers_are_answered() {
    if std::env::var_os(INSIDE).is_none() {
        let output = Command::new("unshare")
            .args(["--map-root-user", "--net", "sh", "-ec", SETUP])
            .arg(std::env::current_exe().unwrap())
            .env(INSIDE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(
            output.status.success() && report.contains(" 1 passed"),
            "{output:?}"
        );
    }
    let builder = Builder::new(Transport::Tcp).call_timeout(Duration::from_secs(60));
    let allowing = builder
        .clone()
        .allow(" 192.0.2.0/25\r\n")
        .allow("203.0.113.1");
    let responder = allowing.listen("0.0.0.0:0").unwrap();
    let port = responder.local_addr().port();
    std::thread::spawn(move || {
        while let Ok(call) = responder.next_call().wait() {
            call.reply_status(rivelet_oncrpc::Status::Success).unwrap();
        }
    });
    // A connection to an address of this host comes from that address.
    let is_answered = |host| {
        let requester = builder.connect(format!("{host}:{port}")).unwrap().wait();
        // A NULL call, with no credentials.
        let words = [1u32, 0, 2, 100_000, 1, 0, 0, 0, 0, 0].map(u32::to_be_bytes);
        let call = Request::new(words.concat());
        requester.is_ok_and(|it| it.call(call).wait().is_ok())
    };
    let hosts = [
        "127.0.0.1",
        "192.0.2.1",
        "203.0.113.1",
        "192.0.2.200",
        "198.51.100.1",
    ];
    assert_eq!(hosts.map(is_answered), [true, true, true, false, false]);
}
