//! Devices, ports and GIDs.

use rivelet_verbs::{Device, Error, Gid, GidType, Port};

use crate::fixture::{device, shell};

/// The values of each line of `ibv_devinfo -v` whose key begins with `key`.
fn values<'a>(report: &'a str, key: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    report
        .lines()
        .filter_map(move |line| line.trim().strip_prefix(key)?.split_once(':'))
        .map(|(rest, value)| (rest, value.trim()))
}

#[test]
fn gid_table_and_limits_agree_with_ibv_devinfo() {
    let device = device();
    let report = shell(&format!("ibv_devinfo -v -d {}", device.name()));
    let theirs = values(&report, "GID[").map(|(index, value)| {
        let (gid, kind) = value.split_once(", ").unwrap_or((value, "InfiniBand"));
        (
            index.trim_matches([' ', ']']).parse::<u32>().unwrap(),
            gid.parse::<Gid>().unwrap(),
            kind.parse::<GidType>().unwrap(),
        )
    });
    let ports = device.ports().unwrap();
    let ours = Vec::from_iter(
        ports
            .iter()
            .flat_map(Port::gids)
            .map(|entry| (entry.index(), entry.gid(), entry.gid_type())),
    );
    assert!(!ours.is_empty());
    assert_eq!(ours, Vec::from_iter(theirs));

    let limits = device.limits().unwrap();
    let stated = |key| {
        values(&report, key)
            .find(|line| line.0.is_empty())
            .unwrap()
            .1
            .split(' ')
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let ours = [
        limits.max_queue_pairs,
        limits.max_queue_depth,
        limits.max_scatter,
        limits.max_windows,
        limits.max_reads,
        ports[0].mtu().bytes(),
    ];
    assert_eq!(
        ours,
        [
            "max_qp",
            "max_qp_wr",
            "max_sge",
            "max_mw",
            "max_qp_init_rd_atom",
            "active_mtu"
        ]
        .map(stated)
    );
}

#[test]
fn unknown_device_and_port_are_named() {
    let device = device();
    let error = Device::open("absent").unwrap_err().to_string();
    assert!(
        error.starts_with("there is no RDMA device called \"absent\"")
            && error.contains(device.name()),
        "{error}"
    );
    assert!([0, 200].iter().all(|&number| matches!(
        device.port(number),
        Err(Error::OutOfRange { what: "port", .. })
    )));
}

mod only_in_lab {
    use super::*;

    #[test]
    fn routable_gid_is_chosen_and_knows_its_interface() {
        let port = device().port(1).unwrap();
        let path = port.path_to(&port.summary(), None).unwrap();
        let entry = path.gid().unwrap();
        assert_eq!(
            (entry.gid(), entry.gid_type(), entry.netdev_name()),
            (
                "192.0.2.1".parse().unwrap(),
                GidType::RoceV2,
                Some("dummy0")
            )
        );
        assert_eq!(
            entry.netdev_index().unwrap().to_string(),
            shell("cat /sys/class/net/dummy0/ifindex").trim()
        );
    }
}
