//! Which ports the verbs link takes, and what it does when one fails.

use std::mem::MaybeUninit;
use std::thread;
use std::time::Duration;

use rivelet::{Builder, Endpoint, ErrorKind, Span, Transport};
use rustix::fs::inotify;

use crate::fixture::{Link, accept, assert_alive, connect, listen, pattern, recv};
use crate::lab_host::{TwoDevices, counter, shell};

crate::tests! {
    only_in_lab_fallback_says_why,
    only_in_lab_faster_port_that_leads_nowhere_is_tried_once,
    only_in_lab_dialled_address_chooses_among_subnets,
    only_in_lab_further_connections_open_no_device,
    only_in_lab_switch_with_a_smaller_mtu_is_found_while_connecting,
    only_in_lab_pause_of_seconds_is_survived,
    only_in_lab_removed_device_is_named,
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
        "verbs (rxe0:1, RoCE v2 GID 1, MTU 4096, bulk moved in place), in the clear"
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

fn only_in_lab_faster_port_that_leads_nowhere_is_tried_once(_: Link) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/rdma-host");
    shell(&format!("{script} two-devices true"));
    let any_device = Endpoint::builder().transports([Transport::Verbs]);
    let [client, server] = [(); 2].map(|()| any_device.clone().build().unwrap());
    let listener = listen(&server);
    let lost = [(); 2].map(|()| {
        let (near, far) = connect(&client, &listener);
        assert_alive(&near, &far);
        for path in [near.path(), far.path()] {
            assert!(
                path.to_string().starts_with("verbs (rxe0:1") && path.skipped().is_empty(),
                "{path}"
            );
        }
        counter("nowhere", "sent_pkts")
    });
    drop((client, server, listener));
    shell("ip link delete void");
    assert!(lost[0] > 0 && lost[1] == lost[0], "{lost:?}");
}

fn only_in_lab_dialled_address_chooses_among_subnets(link: Link) {
    shell("test -n \"$RDMA_VM_ADDR\"; ip address add 203.0.113.7/24 dev dummy0; sleep 0.5");
    let paths = ["192.0.2.1:0", "203.0.113.7:0"].map(|address| {
        let listener = link
            .builder()
            .admit_anyone(true)
            .build()
            .unwrap()
            .listen(address)
            .unwrap();
        let near = link.endpoint().connect(listener.address()).wait().unwrap();
        assert_alive(&near, &accept(&listener));
        near.path().lanes()[0].details()[1].clone()
    });
    shell("ip address delete 203.0.113.7/24 dev dummy0");
    assert_eq!(paths, ["RoCE v2 GID 1", "RoCE v2 GID 2"]);
}

fn only_in_lab_further_connections_open_no_device(link: Link) {
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(
        &watcher,
        "/dev/infiniband/uverbs0",
        inotify::WatchFlags::OPEN,
    )
    .unwrap();
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut events = inotify::Reader::new(&watcher, &mut buffer);
    let pair = link.pair();
    while events.next().is_ok() {}
    for _ in 0..2 {
        // By then the ports are looked at again.
        thread::sleep(Duration::from_millis(1100));
        connect(&pair.client, &pair.listener);
    }
    assert!(events.next().is_err());
    rivelet_verbs::Device::open("rxe0").unwrap();
    assert!(events.next().is_ok());
}

fn only_in_lab_switch_with_a_smaller_mtu_is_found_while_connecting(link: Link) {
    // The narrow hop is between two switches. If the sender's own veth refused the packet, Linux 6.1's
    // Soft-RoCE would send it again at once, and can loop on that for good.
    let _devices = TwoDevices::through(
        "ip link add left_trunk mtu 1500 type veth peer name right_trunk mtu 1500
         for end in left right; do
             ip link add ${end}_switch up type bridge
             ip link add $end mtu 9000 type veth peer name to_$end mtu 9000
             for port in to_$end ${end}_trunk; do ip link set $port master ${end}_switch up; done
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
        fallback.starts_with("tcp") && fallback.ends_with("no switch has a smaller MTU"),
        "{fallback}"
    );
    shell("ip link set left mtu 1500");
    let mended = path();
    assert!(
        mended.starts_with("verbs") && mended.contains("MTU 1024"),
        "{mended}"
    );
}

fn only_in_lab_pause_of_seconds_is_survived(link: Link) {
    let _devices = TwoDevices::through("ip link add left type veth peer name right");
    let patient = link.builder().liveness_timeout(Duration::from_secs(30));
    let [client, server] = TwoDevices::NAMES.map(|it| patient.clone().device(it).build().unwrap());
    let (near, far) = connect(&client, &listen(&server));
    shell("ip rule add iif right blackhole priority 1");
    near.send("late").wait().unwrap();
    thread::sleep(Duration::from_secs(3));
    let early = far.try_recv().map(drop).map_err(|error| error.kind());
    shell("ip rule delete priority 1");
    assert_eq!(early, Err(ErrorKind::WouldBlock));
    assert_eq!(recv(&far).payload(), b"late");
}

fn only_in_lab_removed_device_is_named(link: Link) {
    shell("test -n \"$RDMA_VM_ADDR\"; ip link add spare type dummy; ip address add 203.0.113.1/24 dev spare
           ip link set spare up; rdma link add rxe_spare type rxe netdev spare");
    let (pair, other) = (
        link.pair_with(|builder| builder.device("rxe_spare")),
        link.pair(),
    );
    // The same bytes again and again, which takes far longer than the removal.
    let bytes = rivelet::Frozen::from(pattern(1, 1 << 20));
    let lease = pair.server.lend(vec![bytes.clone(); 1000]).unwrap();
    let endless = (pair.client).pull_into(
        lease.token(),
        vec![0u8; 1000 << 20],
        [Span::whole(lease.token())],
    );
    assert_alive(&pair.near, &pair.far);
    // The removal ends only when the endpoints have let go of the device.
    let removal = thread::spawn(|| shell("ip link delete spare"));
    let failure = endless.wait().unwrap_err();
    assert!(matches!(
        failure.kind(),
        ErrorKind::Fabric | ErrorKind::Disconnected
    ));
    assert!(
        failure.to_string().contains("the RDMA device was removed"),
        "{failure}"
    );
    assert_eq!(failure.into_inner().unwrap().len(), 1000 << 20);
    drop(lease.reclaim(Duration::MAX).wait().unwrap());
    assert!(bytes.thaw().unwrap().bytes().unwrap() == pattern(1, 1 << 20));
    assert_alive(&other.near, &other.far);
    drop(pair);
    removal.join().unwrap();
}
