//! `rpc-ping`. The lab has it over RDMA.

use rivelet_oncrpc::{Builder, CallHeader, Status, Transport};

use crate::support::{Place, assert_fails, json};

#[test]
fn null_calls_are_timed_and_a_refusal_is_explained() {
    let responder = Builder::new(Transport::Tcp).listen("127.0.0.1:0").unwrap();
    let address = responder.local_addr();
    std::thread::spawn(move || {
        while let Ok(call) = responder.next_call().wait() {
            let status = match CallHeader::decode(call.bytes()).unwrap().0 {
                header if header == CallHeader::new(100_003, 3, 0) => Status::Success,
                CallHeader {
                    program: 100_003, ..
                } => Status::ProgramMismatch { low: 3, high: 3 },
                _ => Status::ProgramUnavailable,
            };
            call.reply_status(status).unwrap();
        }
    });
    let ping = |flags| {
        Place::new()
            .rivelet(&format!("rpc-ping {address} --tcp {flags}"))
            .output()
            .unwrap()
    };
    assert!(json(ping("--json"))["rtt_us"]["p50"].as_f64().unwrap() > 0.0);
    assert_fails(
        ping("--program-version 4"),
        "version 4: the server has only versions 3 to 3",
    );
    assert_fails(ping("--program 7"), "does not have that program");
}
