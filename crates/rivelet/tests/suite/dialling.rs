//! Racing the addresses of one target.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rivelet::{
    Address, DialPoint, DialProtocol, ErrorKind, Incarnation, ListenOptions, Listener,
    RefusedHandshakes, Transport,
};

use crate::executor::Resolve;
use crate::fixture::{Link, MOMENT, accept, assert_alive, closed_port, listen, silent_port};

crate::tests! {
    silent_addresses_do_not_hold_up_a_live_one,
    slow_listener_has_the_whole_timeout_however_many_addresses_follow,
    two_addresses_of_one_listener_make_one_connection,
    stranger_at_one_address_is_no_restart_while_another_is_silent,
    stranger_at_one_address_does_not_hide_the_listener_at_another,
    restart_is_told_at_once_by_a_listener_that_has_every_address,
}

const HOURS: Duration = Duration::from_secs(100_000);

fn address(
    link: Link,
    incarnation: Incarnation,
    points: impl IntoIterator<Item: Into<DialPoint>>,
) -> Address {
    let protocol = match link.transport {
        Transport::Rudp => DialProtocol::Rudp,
        _ => DialProtocol::Tcp,
    };
    let points = points
        .into_iter()
        .map(|point| point.into().with_protocol(protocol));
    Address::new(incarnation, Vec::from_iter(points)).unwrap()
}

/// A listener that takes `delay` to let each dialler in.
fn slow_listener(link: Link, delay: Duration) -> (rivelet::Endpoint, Listener) {
    let server = link.builder().connect_timeout(HOURS).build().unwrap();
    let options = ListenOptions::new().filter(move |_| {
        thread::sleep(delay);
        Ok(())
    });
    let listener = server.listen_with("127.0.0.1:0", options).unwrap();
    (server, listener)
}

fn silent_addresses_do_not_hold_up_a_live_one(link: Link) {
    let (server, silent) = (link.endpoint(), [(); 3].map(|()| silent_port()));
    let listener = listen(&server);
    let points = silent
        .iter()
        .map(|port| port.0)
        .chain([listener.local_addr()]);
    let dial = link.endpoint().connect(address(link, server.id(), points));
    assert_alive(&dial.timeout(HOURS).resolve().unwrap(), &accept(&listener));
}

fn slow_listener_has_the_whole_timeout_however_many_addresses_follow(link: Link) {
    let ((server, listener), (silent, _kept)) =
        (slow_listener(link, Duration::from_secs(2)), silent_port());
    let points = [listener.local_addr()].into_iter().chain([silent; 31]);
    let dial = link.endpoint().connect(address(link, server.id(), points));
    let near = dial.timeout(Duration::from_secs(48)).resolve().unwrap();
    assert_alive(&near, &accept(&listener));
}

fn two_addresses_of_one_listener_make_one_connection(link: Link) {
    let (server, listener) = slow_listener(link, Duration::from_millis(2200));
    let dial = link
        .endpoint()
        .connect(address(link, server.id(), [listener.local_addr(); 2]));
    let (near, far) = (dial.timeout(HOURS).resolve().unwrap(), accept(&listener));
    assert_alive(&near, &far);
    assert!(listener.accept().wait_timeout(MOMENT).is_none());
    let stats = server.stats();
    assert_eq!(
        (stats.connections, stats.refused_handshakes),
        (1, RefusedHandshakes::default())
    );
}

fn stranger_at_one_address_is_no_restart_while_another_is_silent(link: Link) {
    let (stranger, (silent, _kept)) = (listen(&link.endpoint()), silent_port());
    let (client, old) = (link.endpoint(), Incarnation::new(1));
    let dial = client.connect(address(link, old, [silent, stranger.local_addr()]));
    let error = dial.timeout(Duration::from_secs(3)).resolve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    let ending = format!("; another endpoint answers at {}", stranger.local_addr());
    assert!(error.to_string().ends_with(&ending), "{error}");

    let (refusing, _kept) = closed_port();
    let dial = client.connect(address(link, old, [refusing, stranger.local_addr().into()]));
    assert_eq!(dial.resolve().unwrap_err().kind(), ErrorKind::Restarted);
}

fn stranger_at_one_address_does_not_hide_the_listener_at_another(link: Link) {
    let server = link.endpoint();
    let listeners = [listen(&link.endpoint()), listen(&server)];
    let points = listeners.iter().map(Listener::local_addr);
    let dial = link.endpoint().connect(address(link, server.id(), points));
    assert_eq!(dial.resolve().unwrap().peer_id(), server.id());
}

/// The listener is on a wildcard, in a network of its own where one of its addresses cannot be reached.
fn restart_is_told_at_once_by_a_listener_that_has_every_address(link: Link) {
    let network = "ip link set lo up; ip address add 198.51.100.1/32 dev lo; \
        ip route delete table local 198.51.100.1; exec \"$@\"";
    let wrapper = format!(
        "PATH=$PATH:/usr/sbin:/sbin exec unshare --map-root-user --net sh -ec '{network}' sh"
    );
    if !crate::child::is_alone(link, "restart_is_told_at_once", &wrapper) {
        return;
    }
    let listener = link
        .builder()
        .admit_anyone(true)
        .build()
        .unwrap()
        .listen("0.0.0.0:0")
        .unwrap();
    let port = listener.local_addr().port();
    let points = [[198, 51, 100, 1], [127, 0, 0, 1]].map(|ip| SocketAddr::from((ip, port)));
    let dial = link
        .endpoint()
        .connect(address(link, Incarnation::new(1), points));
    let error = dial.timeout(HOURS).resolve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Restarted, "{error}");
}
