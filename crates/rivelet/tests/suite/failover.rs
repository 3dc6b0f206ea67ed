//! A connection's one path goes through a middlebox, which forgets it: on TCP with a reset, and on RUDP
//! by giving it another outside port.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use rivelet::{Connection, Credentials, Endpoint, ErrorKind, Listener, Span, Transport};

use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, PATIENCE, accept, assert_alive, assert_numbered, eventually, listen, numbered,
    pattern, recv,
};
use crate::relay::read_frame;
use crate::secrets::knowing;

crate::tests! {
    messages_transfers_and_leases_outlive_a_changed_address,
    rejoining_needs_no_credentials_of_today,
}

pub(crate) const TCP_TESTS: &[crate::Test] = &[
    (
        "forged_or_replayed_join_harms_nobody",
        forged_or_replayed_join_harms_nobody,
    ),
    (
        "reset_is_final_once_the_listener_is_dropped",
        reset_is_final_once_the_listener_is_dropped,
    ),
];

#[derive(Default)]
struct Mappings {
    streams: Vec<TcpStream>,
    outside: Option<Arc<UdpSocket>>,
    /// What the dialler has said on the latest stream.
    said: Vec<u8>,
    /// Put in place of the opening of the next stream.
    opening: Option<Vec<u8>>,
}

struct Middlebox {
    address: SocketAddr,
    mappings: Arc<Mutex<Mappings>>,
}

impl Middlebox {
    fn new(link: Link, server: SocketAddr) -> Self {
        let mappings = Arc::default();
        let address = match link.transport {
            Transport::Rudp => translate_datagrams(server, Arc::downgrade(&mappings)),
            _ => translate_streams(server, Arc::downgrade(&mappings)),
        };
        Self { address, mappings }
    }

    fn forget(&self) {
        let mut mappings = self.mappings.lock().unwrap();
        mappings.outside = None;
        (mappings.streams.drain(..)).for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

fn translate_streams(server: SocketAddr, mappings: Weak<Mutex<Mappings>>) -> SocketAddr {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap();
    let pump = |mut from: &TcpStream, mut to: &TcpStream, record: &dyn Fn(&[u8])| {
        let mut buffer = [0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            record(&buffer[..len]);
            let _ = to.write_all(&buffer[..len]);
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    let serve = move |mut inside: TcpStream, mappings: Arc<Mutex<Mappings>>| {
        let (mut outside, mut preamble) = (TcpStream::connect(server)?, [0; 8]);
        inside.read_exact(&mut preamble)?;
        let opening = read_frame(&inside)?;
        let mut state = mappings.lock().unwrap();
        state.said = [&preamble, &state.opening.take().unwrap_or(opening)[..]].concat();
        outside.write_all(&state.said)?;
        state
            .streams
            .extend([inside.try_clone()?, outside.try_clone()?]);
        drop(state);
        let record = |bytes: &[u8]| mappings.lock().unwrap().said.extend(bytes);
        thread::scope(|scope| {
            scope.spawn(|| pump(&inside, &outside, &record));
            pump(&outside, &inside, &|_| ());
        });
        std::io::Result::Ok(())
    };
    thread::spawn(move || {
        while let (Ok((inside, _)), Some(mappings)) = (port.accept(), mappings.upgrade()) {
            thread::spawn(move || serve(inside, mappings));
        }
    });
    address
}

fn translate_datagrams(server: SocketAddr, mappings: Weak<Mutex<Mappings>>) -> SocketAddr {
    let bind = || {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(MOMENT)).unwrap();
        Arc::new(socket)
    };
    let inside = bind();
    let address = inside.local_addr().unwrap();
    let answer = |outside: Weak<UdpSocket>, inside: Arc<UdpSocket>, client| {
        let mut buffer = [0; 1 << 16];
        while let Some(outside) = outside.upgrade() {
            if let Ok(len) = outside.recv(&mut buffer) {
                let _ = inside.send_to(&buffer[..len], client);
            }
        }
    };
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Some(mappings) = mappings.upgrade() {
            let Ok((len, client)) = inside.recv_from(&mut buffer) else {
                continue;
            };
            let mut mappings = mappings.lock().unwrap();
            let outside = mappings.outside.get_or_insert_with(|| {
                let (outside, inside) = (bind(), inside.clone());
                let weak = Arc::downgrade(&outside);
                thread::spawn(move || answer(weak, inside, client));
                outside
            });
            let _ = outside.send_to(&buffer[..len], server);
        }
    });
    address
}

struct Behind {
    client: Endpoint,
    server: Endpoint,
    listener: Listener,
    middlebox: Middlebox,
    near: Connection,
    far: Connection,
}

impl Behind {
    fn new(link: Link) -> Self {
        let [client, server] = [(); 2].map(|()| knowing(link).build().unwrap());
        let listener = listen(&server);
        let middlebox = Middlebox::new(link, listener.local_addr());
        let near = client.connect(middlebox.address).resolve().unwrap();
        Self {
            far: accept(&listener),
            client,
            server,
            listener,
            middlebox,
            near,
        }
    }

    /// A side waits only so long for the other to rejoin. On a busy machine that can be too short, and
    /// then this starts again.
    fn after_a_failover(link: Link, before: impl Fn(&Self)) -> Self {
        let mut last = None;
        eventually(|| {
            let this = last.insert(Self::new(link));
            before(this);
            this.middlebox.forget();
            this.near.ping().resolve().is_ok()
        });
        last.unwrap()
    }
}

fn messages_transfers_and_leases_outlive_a_changed_address(link: Link) {
    const LEN: usize = 3 << 20;
    const BATCH: u64 = 300;

    let Behind {
        client,
        server,
        listener: _listener,
        middlebox,
        near,
        far,
    } = Behind::new(link);
    let (readable, writable) = (far.lend(pattern(1, LEN)), near.lend_mut(vec![0u8; LEN]));
    let (readable, writable) = (readable.unwrap(), writable.unwrap());
    for round in 0..2 {
        let whole = [Span::new(0, 0, LEN as u64)];
        let pull = client.pull(readable.token());
        let push = server.push_from(writable.token(), pattern(round, LEN), whole);
        let numbers = round * BATCH..(round + 1) * BATCH;
        for number in numbers.clone() {
            if number % BATCH == BATCH / 2 {
                middlebox.forget();
            }
            for end in [&near, &far] {
                end.send(numbered(number)).resolve().unwrap();
            }
        }
        for number in numbers {
            [&near, &far]
                .iter()
                .for_each(|end| assert_numbered(&recv(end), number));
        }
        assert!(pull.resolve().unwrap() == pattern(1, LEN));
        push.resolve().unwrap();
        eventually(|| {
            [&near, &far]
                .iter()
                .all(|it| it.stats().traffic.failovers > round)
        });
    }
    assert!(writable.reclaim(PATIENCE).resolve().unwrap() == pattern(1, LEN));
    eventually(|| far.rails().len() == 1);
    let rail = &far.rails()[0];
    assert!(rail.is_active && rail.bytes_sent > 0 && rail.peer_addr != far.peer_addr());
    assert_eq!(far.live_path().is_encrypted(), link.is_encrypted());
    assert_eq!(server.stats().refused_handshakes, Default::default());
    near.close().resolve().unwrap();
}

fn rejoining_needs_no_credentials_of_today(link: Link) {
    let pair = Behind::after_a_failover(link, |pair| {
        let other = Credentials::secret("another secret altogether").unwrap();
        pair.server.set_credentials(other).unwrap();
    });
    assert_alive(&pair.far, &pair.near);
    assert!(
        pair.listener
            .accept()
            .wait_timeout(Duration::ZERO)
            .is_none()
    );
}

fn forged_or_replayed_join_harms_nobody(link: Link) {
    let pair = Behind::after_a_failover(link, |_| ());
    let join = pair.middlebox.mappings.lock().unwrap().said.clone();
    let mut replayer = TcpStream::connect(pair.listener.local_addr()).unwrap();
    replayer.write_all(&join).unwrap();
    let _ = replayer.read_to_end(&mut Vec::new());
    assert_eq!(pair.server.stats().refused_handshakes.protocol, 1);

    // Neither a stranger that has the endpoint's secret, nor the peer without the connection's own.
    let opening = read_frame(&join[8..]).unwrap();
    for forger in [&knowing(link).build().unwrap(), &pair.client] {
        pair.middlebox.mappings.lock().unwrap().opening = Some(opening.clone());
        let error = forger
            .connect(pair.middlebox.address)
            .resolve()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unauthenticated, "{error}");
    }
    assert_alive(&pair.near, &pair.far);
    assert_alive(&pair.far, &pair.near);
    assert_eq!(pair.far.stats().traffic.failovers, 1);
    eventually(|| pair.far.rails().len() == 1);
}

fn reset_is_final_once_the_listener_is_dropped(link: Link) {
    let pair = Behind::new(link);
    drop(pair.listener);
    assert_alive(&pair.near, &pair.far);
    pair.middlebox.forget();
    for end in [&pair.near, &pair.far] {
        let error = end.recv().resolve().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
        assert_eq!(end.stats().traffic.failovers, 0);
    }
}
