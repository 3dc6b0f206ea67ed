//! Tests on the real device that `RIVELET_TEST_DEVICE` names. Those named `only_in_lab` need the
//! lab's kernel, so `cargo xtask` leaves them out on a real card.

mod chunks;
mod only_in_lab_kernel;
mod raw;
#[path = "../shared/mod.rs"]
mod shared;

use std::net::Ipv6Addr;
use std::process::Command;

use rivelet_oncrpc::Transport;

use crate::shared::{Place, call_tests_on};

/// On the device's IP address. InfiniBand's GIDs hold none, so there `RIVELET_TEST_ADDRESS` gives it.
fn place() -> Place {
    let host = std::env::var("RIVELET_TEST_ADDRESS").unwrap_or_else(|_| {
        let name = std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`");
        let port = rivelet_verbs::Device::open(&name).unwrap().port(1).unwrap();
        let path = port.path_to(&port.summary(), None).unwrap();
        Ipv6Addr::from(path.gid().expect("set RIVELET_TEST_ADDRESS").gid())
            .to_canonical()
            .to_string()
    });
    Place::new(Transport::Rdma, &host)
}

fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

call_tests_on!(place());
shared::tests_on!(place(), calls: server_that_drops_calls_does_not_wedge_its_client);

#[test]
fn device_that_claims_windows_and_has_none_moves_chunks() {
    if shared::is_alone("export RIVELET_TEST_LACKS=windows,invalidate") {
        let name = std::env::var("RIVELET_TEST_DEVICE").unwrap();
        let device = rivelet_verbs::Device::open(&name).unwrap();
        assert!(
            !rivelet_verbs::Domain::new(&device)
                .unwrap()
                .limits()
                .has_windows
        );
        shared::calls::held_call_keeps_its_bytes(&place());
    }
}

#[test]
fn device_that_needs_read_targets_open_like_iwarp_moves_chunks() {
    if shared::is_alone("export RIVELET_TEST_LACKS=closed_read_targets") {
        shared::calls::held_call_keeps_its_bytes(&place());
    }
}

mod other_settings {
    use super::*;

    fn with(set: impl Fn(rivelet_oncrpc::Builder) -> rivelet_oncrpc::Builder) -> Place {
        let Place(builder, host) = place();
        Place(set(builder), host)
    }

    shared::tests_on!(with(|set| set.windows(false).inline_size(1024)), calls: late_server_harms_no_later_call, repeated_call_is_answered_from_a_cache);
    shared::tests_on!(with(|set| set.remote_invalidation(false)), calls: held_call_keeps_its_bytes);
}
