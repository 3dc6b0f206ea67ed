//! Connecting by IP address.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rivelet_verbs::{Error, Fault, Kind, Listener, PairOptions, Route, Work};

use crate::fixture::{PATIENCE, Side, ip, moved, run_again_with, shell};

pub(crate) fn dial(address: SocketAddr, private_data: &[u8]) -> Result<(Side, Vec<u8>), Error> {
    let route = Route::resolve(address, PATIENCE)?;
    let mut side = Side::on(&route.device()?, PairOptions::reliable().port(route.port()));
    side.post_receive(64);
    let answer = side.pair().dial(route, private_data, PATIENCE)?;
    Ok((side, answer))
}

pub(crate) fn accept(listener: &mut Listener, private_data: &[u8]) -> (Side, Vec<u8>) {
    let request = listener.next_request(PATIENCE).unwrap().unwrap();
    assert!(request.peer_addr().ip() == ip() && request.allows_reads());
    let mut side = Side::on(
        &request.device().unwrap(),
        PairOptions::reliable().port(request.port()),
    );
    let said = request.private_data().to_vec();
    side.post_receive(64);
    side.pair().accept(request, private_data).unwrap();
    (side, said)
}

pub(crate) fn listen() -> (Listener, SocketAddr) {
    let listener = Listener::bind((ip(), 0).into()).unwrap();
    let address = listener.local_addr();
    (listener, address)
}

#[test]
fn private_data_and_messages_travel_and_a_disconnect_is_heard() {
    let (mut listener, address) = listen();
    let dialler = thread::spawn(move || dial(address, &[7; 56]).unwrap());
    let (mut server, said) = accept(&mut listener, &[9; 196]);
    drop(listener);
    let (mut client, answer) = dialler.join().unwrap();
    assert_eq!((said, answer), (vec![7; 56], vec![9; 196]));
    assert_eq!(client.run(Work::send(&b"last words"[..])).result, Ok(()));
    drop(client);
    assert_eq!(moved(&server.expect(Kind::Receive)), b"last words");
    assert_eq!(server.until_stopped().0, Fault::Disconnected);
}

#[test]
fn each_way_of_not_connecting_says_so() {
    let (mut listener, address) = listen();
    let dialler = thread::spawn(move || dial(address, b"").err());
    listener
        .next_request(PATIENCE)
        .unwrap()
        .unwrap()
        .reject(b"busy")
        .unwrap();
    let rejection = dialler.join().unwrap();
    assert!(
        matches!(&rejection, Some(Error::Rejected { private_data, .. }) if private_data.starts_with(b"busy\0")),
        "{rejection:?}"
    );

    let why =
        |result: Result<_, Error>| result.map(drop::<(Side, Vec<u8>)>).unwrap_err().to_string();
    assert_eq!(
        why(dial(address, &[0; 57])),
        "a private data length of 57 is not from 0 to 56"
    );
    assert!(
        Listener::bind(address)
            .unwrap_err()
            .to_string()
            .contains("must be free")
    );
    let route = Route::resolve(address, PATIENCE).unwrap();
    let mut side = Side::on(&route.device().unwrap(), PairOptions::reliable());
    let silence = side
        .pair()
        .dial(route, b"", Duration::from_millis(100))
        .unwrap_err();
    assert!(
        silence.to_string().ends_with("nothing answered in time"),
        "{silence}"
    );
    drop(listener);
    assert!(why(dial(address, b"")).contains("connection refused"));
}

#[test]
fn only_in_lab_loopback_has_no_route() {
    let error = Route::resolve(([127, 0, 0, 1], 7).into(), PATIENCE).unwrap_err();
    assert!(
        error.to_string().ends_with("which loopback is not"),
        "{error}"
    );
}

#[test]
fn only_in_lab_failover_of_a_bond_ends_the_connection() {
    const HAS_BOND: &str = "RIVELET_TEST_HAS_BOND";
    // librdmacm keeps a device open until its process ends, and the removal waits for that.
    if std::env::var_os(HAS_BOND).is_none() {
        shell(
            "test -n \"$RDMA_VM_ADDR\"; modprobe bonding max_bonds=0
             ip link add bond type bond mode active-backup fail_over_mac active
             for leg in first second; do ip link add $leg type dummy; ip link set $leg master bond; done
             ip address add 198.18.0.1/24 dev bond; ip link set bond up; rdma link add rxe_bond type rxe netdev bond",
        );
        run_again_with(HAS_BOND, "1");
        shell("for name in bond first second; do ip link delete $name; done");
        return;
    }
    let mut listener = Listener::bind(([198, 18, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr();
    let dialler = thread::spawn(move || dial(address, b"").unwrap().0);
    let request = listener.next_request(PATIENCE).unwrap().unwrap();
    let mut server = Side::on(&request.device().unwrap(), PairOptions::reliable());
    server.pair().accept(request, b"").unwrap();
    let mut client = dialler.join().unwrap();
    shell("ip link set bond type bond active_slave second");
    assert_eq!(client.until_stopped().0, Fault::AddressMoved);
}
