//! The devices and interfaces of the lab.

use std::process::Command;

pub(crate) fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The device caches its counters for a moment.
pub(crate) fn counter(device: &str, name: &str) -> u64 {
    let file = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    shell(&format!("sleep 0.1; cat {file}"))
        .trim()
        .parse()
        .unwrap()
}

/// Two devices of the lab, for as long as this lives. A device's packets to itself never reach an interface.
pub(crate) struct TwoDevices;

impl TwoDevices {
    pub(crate) const NAMES: [&str; 2] = ["rxe_left", "rxe_right"];

    /// `wiring` makes the interfaces `left` and `right`, and may give each a `_switch` and a `_trunk`.
    pub(crate) fn through(wiring: &str) -> Self {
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
             for name in left right left_trunk left_switch right_switch; do
                 if test -e /sys/class/net/$name; then ip link delete $name; fi
             done",
        );
    }
}
