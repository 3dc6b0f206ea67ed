//! What the verbs link puts on the wire. Tests named `only_in_lab` need Soft-RoCE, or break devices.

use std::io::Read;

use rivelet::Connection;
use socket2::{Domain, Socket, Type};

use crate::fixture::{Link, PATIENCE, accept, assert_numbered, listen, numbered, recv};
use crate::lab_host::{TwoDevices, counter};
use crate::privacy::{HELLO, MARKERS, send_markers};
use crate::relay::contains;

crate::tests! {
    only_in_lab_flood_never_finds_the_receiver_unready,
}

pub(crate) const CAPTURE: &[crate::Test] = &[(
    "only_in_lab_capture_holds_markers_only_on_a_trusted_network",
    only_in_lab_capture_holds_markers_only_on_a_trusted_network,
)];

fn only_in_lab_flood_never_finds_the_receiver_unready(link: Link) {
    let (pair, before) = (link.pair(), counter("rxe0", "send_rnr_err"));
    let flood =
        |from: &Connection| (0..512).for_each(|number| from.send(numbered(number)).wait().unwrap());
    flood(&pair.near);
    flood(&pair.far);
    for end in [&pair.near, &pair.far] {
        (0..512).for_each(|number| assert_numbered(&recv(end), number));
    }
    assert_eq!(counter("rxe0", "send_rnr_err"), before);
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
