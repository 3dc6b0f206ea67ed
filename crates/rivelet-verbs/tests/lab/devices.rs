//! Tests on the real device that `RIVELET_TEST_DEVICE` names. Those in `only_in_lab` make and break
//! devices, so `cargo xtask` leaves them out on a real card.

use std::process::Command;

use rivelet_verbs::{Device, Error, Gid, GidType, Port};

fn device() -> Device {
    Device::open(&std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`"))
        .unwrap()
}

fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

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
fn device_takes_the_chosen_path_as_an_address_handle() {
    let device = device();
    let port = device
        .ports()
        .unwrap()
        .into_iter()
        .find(|port| port.check().is_ok())
        .unwrap();
    let mut attributes = port
        .path_to(&port.summary(), None)
        .unwrap()
        .attributes()
        .with_service_level(0)
        .unwrap()
        .as_raw();
    // SAFETY: the device is open, and each handle is checked before it is used and destroyed once.
    unsafe {
        let domain = rdma_mummy_sys::ibv_alloc_pd(device.as_raw());
        assert!(!domain.is_null());
        let handle = rdma_mummy_sys::ibv_create_ah(domain, &mut attributes);
        assert!(!handle.is_null(), "{}", std::io::Error::last_os_error());
        assert_eq!(
            [
                rdma_mummy_sys::ibv_destroy_ah(handle),
                rdma_mummy_sys::ibv_dealloc_pd(domain)
            ],
            [0, 0]
        );
    }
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

    #[test]
    fn port_that_is_down_and_device_that_is_removed_say_so() {
        assert!(
            std::env::var_os("RDMA_VM_ADDR").is_some(),
            "this changes the machine's devices"
        );
        shell("ip link add spare type dummy; rdma link add rxe_spare type rxe netdev spare");
        let spare = Device::open("rxe_spare").unwrap();
        let port = spare.port(1).unwrap();
        let error = port.path_to(&port.summary(), None).unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("port rxe_spare:1 is down; check its cable"),
            "{error}"
        );

        // Removal waits for the device's users, or cuts them off.
        let removal =
            std::thread::spawn(|| shell("rdma link delete rxe_spare; ip link delete spare"));
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(20);
        while Device::names()
            .unwrap()
            .iter()
            .any(|name| name == "rxe_spare")
            && std::time::Instant::now() < deadline
        {
            std::thread::yield_now();
        }
        assert!(
            matches!(spare.ports(), Err(Error::DeviceRemoved(_))),
            "{:?}",
            spare.ports()
        );
        drop(spare);
        removal.join().unwrap();
    }
}
