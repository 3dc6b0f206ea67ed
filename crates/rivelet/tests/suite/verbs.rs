//! What only the verbs link does. Tests named `only_in_lab` need Soft-RoCE, or break devices.

use std::io::Read;
use std::process::Command;
use std::time::Duration;

use rivelet::{Builder, Connection, ErrorKind, Frozen, Message, Span, Transport};
use socket2::{Domain, Socket, Type};

use crate::child::is_alone;
use crate::fixture::{
    Link, PATIENCE, accept, assert_alive, assert_numbered, connect, listen, numbered, pattern, recv,
};
use crate::privacy::{HELLO, MARKERS, send_markers};
use crate::relay::contains;
use crate::shortages::Load;

crate::tests! {
    bodies_move_under_any_locked_memory_limit,
    listener_out_of_locked_memory_falls_back_until_there_is_room,
    device_without_windows_or_inline_sends_carries_everything,
    pages_that_are_mapped_read_only_can_be_lent,
    only_in_lab_fallback_says_why,
    only_in_lab_switch_with_a_smaller_mtu_is_found_while_connecting,
    only_in_lab_ucx_suits_a_small_mtu_and_pins_little,
    only_in_lab_transfers_are_one_sided,
    only_in_lab_flood_never_finds_the_receiver_unready,
    only_in_lab_removed_device_is_named,
}

pub(crate) const CAPTURE: &[crate::Test] = &[(
    "only_in_lab_capture_holds_markers_only_on_a_trusted_network",
    only_in_lab_capture_holds_markers_only_on_a_trusted_network,
)];

fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The device caches its counters for a moment.
fn counter(name: &str) -> u64 {
    let file = format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}");
    shell(&format!("sleep 0.1; cat {file}"))
        .trim()
        .parse()
        .unwrap()
}

/// The usual limit pins only ranges. The lower one leaves nothing beside the two sides' rings.
fn bodies_move_under_any_locked_memory_limit(link: Link) {
    let (program, tests) = (
        std::env::current_exe().unwrap(),
        [
            "whole_leases_of_every_size",
            "spans_cross_the_pieces",
            "messages_of_every_size",
        ],
    );
    for (kib, test) in [8192, 900]
        .into_iter()
        .flat_map(|kib| tests.map(|test| (kib, test)))
    {
        let report = shell(&format!(
            "ulimit -l {kib}; unshare --user {program:?} {link}::{test}"
        ));
        assert!(report.contains("1 passed"), "{report}");
    }
}

fn listener_out_of_locked_memory_falls_back_until_there_is_room(link: Link) {
    // The second leaves room for the dialler's rings and not for the listener's.
    for kib in [1700, 2100] {
        let wrapper = format!("ulimit -l {kib}; unshare --user");
        if is_alone(link, "listener_out_of_locked_memory", &wrapper) {
            return run_out_of_locked_memory(link);
        }
    }
}

fn run_out_of_locked_memory(link: Link) {
    let either = link
        .builder()
        .transports([Transport::Verbs, Transport::Tcp]);
    let [client, server] = [(); 2].map(|()| either.clone().build().unwrap());
    let listener = listen(&server);
    let pairs = [(); 4].map(|()| connect(&client, &listener));
    let (verbs, tcp) = (Transport::Verbs, Transport::Tcp);
    assert_eq!(
        pairs.each_ref().map(|pair| pair.0.path().transport()),
        [verbs, verbs, tcp, tcp]
    );
    let path = pairs[3].0.path().to_string();
    assert!(
        path.contains("cannot pin") && path.contains("ulimit -l"),
        "{path}"
    );

    let refusal = link
        .endpoint()
        .connect(listener.address())
        .wait()
        .unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::NoRoute && refusal.to_string().contains("cannot pin"),
        "{refusal}"
    );
    Load::open().assert_idle();
    for (near, far) in pairs {
        assert_alive(&near, &far);
        near.close().wait().unwrap();
        far.closed().wait().unwrap();
    }
    assert_eq!(connect(&client, &listener).0.path().transport(), verbs);
}

fn device_without_windows_or_inline_sends_carries_everything(link: Link) {
    let wrapper = "RIVELET_TEST_LACKS=windows,inline";
    if !is_alone(link, "device_without_windows", wrapper) {
        return;
    }
    let pair = link.pair();
    (0..202).for_each(|number| pair.near.send(numbered(number)).wait().unwrap());
    (0..202).for_each(|number| assert_numbered(&recv(&pair.far), number));
    let pinned = rivelet_verbs::pinned_bytes();
    let lease = pair.server.lend(pattern(1, 300_000)).unwrap();
    let pulled = pair.client.pull(lease.token()).wait().unwrap();
    assert!(*pulled == pattern(1, 300_000));
    assert_eq!(
        rivelet_verbs::pinned_bytes(),
        pinned,
        "a copy needs no pinning"
    );
}

fn pages_that_are_mapped_read_only_can_be_lent(link: Link) {
    static BYTES: [u8; 100_000] = [7; _];
    let pair = link.pair();
    let lease = pair.server.lend(Frozen::from_owner(&BYTES[..])).unwrap();
    for _ in 0..2 {
        assert!(*pair.client.pull(lease.token()).wait().unwrap() == BYTES);
    }
}

fn only_in_lab_switch_with_a_smaller_mtu_is_found_while_connecting(link: Link) {
    let _devices = TwoDevices::through(
        "ip link add switch up type bridge
         for end in left right; do
             ip link add $end mtu 9000 type veth peer name to_$end mtu 1500
             ip link set to_$end master switch up
         done",
    );
    let path = || {
        let either = link
            .builder()
            .transports([Transport::Verbs, Transport::Tcp]);
        let [client, server] =
            TwoDevices::NAMES.map(|it| either.clone().device(it).build().unwrap());
        let (near, far) = connect(&client, &listen(&server));
        near.send(pattern(1, 20_000)).wait().unwrap();
        assert!(recv(&far).payload() == pattern(1, 20_000));
        near.path().to_string()
    };
    let fallback = path();
    assert!(
        fallback.contains("verbs skipped: it carried no test frame in time"),
        "{fallback}"
    );
    shell("ip link set left mtu 1500");
    let mended = path();
    assert!(
        mended.starts_with("verbs") && mended.contains("MTU 1024"),
        "{mended}"
    );
}

/// Such a port leaves UCX under 1,000 bytes for the frame beside a body.
fn only_in_lab_ucx_suits_a_small_mtu_and_pins_little(link: Link) {
    let wrapper = "PATH=$PATH:/usr/sbin:/sbin; test -n \"$RDMA_VM_ADDR\"
        ip link add small mtu 1500 up type dummy; trap 'ip link delete small' EXIT
        ip address add 203.0.113.1/24 dev small; rdma link add rxe_small type rxe netdev small
        UCX_TLS=rc_verbs,ud_verbs";
    if !is_alone(link, "only_in_lab_ucx_suits", wrapper) {
        return;
    }
    let pair = Link::from(Transport::Ucx).pair_with(|builder| {
        let builder = builder.device("rxe_small");
        (builder
            .connect_timeout(4 * PATIENCE)
            .liveness_timeout(PATIENCE))
        .spin(Duration::ZERO)
    });
    for len in [0, 900, 1200, 1900] {
        let (header, payload) = (pattern(1, len), pattern(2, 100_000));
        pair.near
            .send(Message::new(header.clone(), payload.clone()))
            .wait()
            .unwrap();
        let message = recv(&pair.far);
        assert!(message.header() == header && message.payload() == payload);
    }
    let pinned = rivelet_core::memlock::pinned().unwrap();
    assert!(
        (1 << 20..32 << 20).contains(&pinned),
        "two workers pin {pinned} bytes"
    );
}

fn only_in_lab_fallback_says_why(link: Link) {
    let path = |client: fn(Builder) -> Builder, server: fn(Builder) -> Builder| {
        let either = link
            .builder()
            .transports([Transport::Verbs, Transport::Tcp]);
        let (near, far) = connect(
            &client(either.clone()).build().unwrap(),
            &listen(&server(either).build().unwrap()),
        );
        assert_alive(&near, &far);
        near.path().to_string()
    };
    assert_eq!(
        path(
            |set| set.device("dummy0").traffic_class(104),
            |set| set.device("rxe0:1").partition_key(0x7fff)
        ),
        "verbs (rxe0:1, RoCE v2 GID 1, MTU 4096), in the clear"
    );
    assert_eq!(
        path(|set| set.device("absent"), |set| set),
        "tcp, in the clear; verbs skipped: no RDMA device, port or interface is called \"absent\"; this machine has rxe0"
    );
    let outsider = path(|set| set.partition_key(0x8012), |set| set);
    assert!(
        outsider.contains("port rxe0:1 is not in the partition 0x8012"),
        "{outsider}"
    );
    let mismatch = path(|set| set.gid_index(0), |set| set.gid_index(1));
    assert!(
        mismatch
            .ends_with("this side has RoCE v2 on IPv4, and the peer RoCE v2 on link-local IPv6"),
        "{mismatch}"
    );
}

fn only_in_lab_transfers_are_one_sided(link: Link) {
    const LEN: usize = 8 << 20;
    let pair = link.pair();
    let (source, target) = (
        pair.server.lend(pattern(1, LEN)).unwrap(),
        pair.server.lend_mut(vec![0u8; LEN]).unwrap(),
    );
    let before = counter("rdma_sends");
    let pulled = pair.client.pull(source.token()).wait().unwrap();
    pair.client
        .push_from(
            target.token(),
            Frozen::from(pulled),
            [Span::new(0, 0, LEN as u64)],
        )
        .wait()
        .unwrap();
    // Copying would take 2,048.
    assert!(counter("rdma_sends") - before < 100);
    assert!(target.reclaim(Duration::MAX).wait().unwrap() == pattern(1, LEN));
}

fn only_in_lab_flood_never_finds_the_receiver_unready(link: Link) {
    let (pair, before) = (link.pair(), counter("send_rnr_err"));
    let flood =
        |from: &Connection| (0..512).for_each(|number| from.send(numbered(number)).wait().unwrap());
    flood(&pair.near);
    flood(&pair.far);
    for end in [&pair.near, &pair.far] {
        (0..512).for_each(|number| assert_numbered(&recv(end), number));
    }
    assert_eq!(counter("send_rnr_err"), before);
}

fn only_in_lab_removed_device_is_named(link: Link) {
    shell("test -n \"$RDMA_VM_ADDR\"; ip link add spare type dummy; ip address add 203.0.113.1/24 dev spare
           ip link set spare up; rdma link add rxe_spare type rxe netdev spare");
    let (pair, other) = (
        link.pair_with(|builder| builder.device("rxe_spare")),
        link.pair(),
    );
    let lease = pair.server.lend(pattern(1, 1 << 20)).unwrap();
    let endless = pair.client.pull_into(
        lease.token(),
        vec![0u8; 1 << 20],
        vec![Span::new(0, 0, 1 << 20); 100_000],
    );
    assert_alive(&pair.near, &pair.far);
    // The removal ends only when the endpoints have let go of the device.
    let removal = std::thread::spawn(|| shell("ip link delete spare"));
    let failure = endless.wait().unwrap_err();
    assert!(matches!(
        failure.kind(),
        ErrorKind::Fabric | ErrorKind::Disconnected
    ));
    assert!(
        failure.to_string().contains("the RDMA device was removed"),
        "{failure}"
    );
    assert_eq!(failure.into_inner().unwrap().len(), 1 << 20);
    assert!(lease.reclaim(Duration::MAX).wait().unwrap() == pattern(1, 1 << 20));
    assert_alive(&other.near, &other.far);
    drop(pair);
    removal.join().unwrap();
}

/// Runs `traffic`, and returns every frame that any interface of the lab carried meanwhile.
fn capture(traffic: impl FnOnce()) -> Vec<Vec<u8>> {
    const EVERY_PROTOCOL: u16 = 3;
    let protocol = i32::from(EVERY_PROTOCOL.to_be()).into();
    let mut socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol)).unwrap();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
    traffic();
    let mut buffer = vec![0; 1 << 17];
    Vec::from_iter(std::iter::from_fn(|| {
        socket
            .read(&mut buffer)
            .ok()
            .map(|len| buffer[..len].to_vec())
    }))
}

/// Two devices of the lab, for as long as this lives. A device's packets to itself never reach an interface.
struct TwoDevices;

impl TwoDevices {
    const NAMES: [&str; 2] = ["rxe_left", "rxe_right"];

    /// `wiring` makes the interfaces `left` and `right`, and may join them by one called `switch`.
    fn through(wiring: &str) -> Self {
        shell(&format!(
            "test -n \"$RDMA_VM_ADDR\"; {wiring}
             ip address add 198.51.100.1/24 dev left; ip address add 198.51.100.2/24 dev right
             for end in left right; do
                 ip link set $end up; echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
                 rdma link add rxe_$end type rxe netdev $end
             done
             ip route del local 198.51.100.1 table local; ip route del local 198.51.100.2 table local
             ip route add local 198.51.100.1 dev left table 100; ip route add local 198.51.100.2 dev right table 100
             ip rule add iif left table 100; ip rule add iif right table 100"
        ));
        Self
    }
}

impl Drop for TwoDevices {
    fn drop(&mut self) {
        shell(
            "ip rule del iif left table 100; ip rule del iif right table 100
             for name in left right switch; do
                 if test -e /sys/class/net/$name; then ip link delete $name; fi
             done",
        );
    }
}

fn only_in_lab_capture_holds_markers_only_on_a_trusted_network(link: Link) {
    /// The opcodes of RDMA WRITE and READ on a reliable connection (IBTA, table 35).
    const ONE_SIDED: std::ops::RangeInclusive<u8> = 6..=16;

    let devices = TwoDevices::through("ip link add left type veth peer name right");
    let frames = capture(|| {
        let [client, server] =
            TwoDevices::NAMES.map(|it| link.builder().device(it).build().unwrap());
        let listener = listen(&server);
        let near = client
            .connect(listener.address())
            .hello(HELLO)
            .wait()
            .unwrap();
        assert_eq!(
            near.path().to_string().contains("on a trusted network"),
            !link.is_plain
        );
        send_markers([(&client, &near), (&server, &accept(&listener))]);
        for endpoint in [client, server] {
            endpoint.shutdown(PATIENCE).wait();
        }
    });
    drop(devices);

    let is_seen = |marker: &str| frames.iter().any(|it| contains(it, marker.as_bytes()));
    assert_eq!(MARKERS.map(is_seen), [link.is_plain; 4]);
    assert!(!is_seen(HELLO));
    // After the Ethernet and IPv4 headers, UDP to RoCE's port 4791, and then the opcode.
    let roce = frames
        .iter()
        .filter(|it| it.get(36..38) == Some(&[0x12, 0xb7]) && it[23] == 17);
    let opcodes = Vec::from_iter(roce.map(|it| it[42]));
    assert!(
        opcodes.len() > 200,
        "the capture has only {} packets of RoCE",
        opcodes.len()
    );
    assert_eq!(
        opcodes.iter().any(|it| ONE_SIDED.contains(it)),
        link.is_plain
    );
}
