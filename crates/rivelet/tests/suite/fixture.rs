//! Endpoints and data for the tests.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use rivelet::{Builder, Connection, DialPoint, Endpoint, Listener, Message, Transport};
use socket2::{Domain, Socket, Type};

use crate::executor::Resolve;

/// Far longer than anything should take. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough to see that something is not happening.
pub(crate) const MOMENT: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) transport: Transport,
    /// Whether its endpoints trust the network.
    pub(crate) is_plain: bool,
}

impl From<Transport> for Link {
    fn from(transport: Transport) -> Self {
        Self {
            transport,
            is_plain: false,
        }
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}{}",
            self.transport,
            if self.is_plain { "-plain" } else { "" }
        )
    }
}

pub(crate) struct Pair {
    pub(crate) client: Endpoint,
    pub(crate) server: Endpoint,
    pub(crate) listener: Listener,
    /// The client's end of the connection.
    pub(crate) near: Connection,
    /// The server's end.
    pub(crate) far: Connection,
}

impl Link {
    pub(crate) fn plain(transport: Transport) -> Self {
        Self {
            transport,
            is_plain: true,
        }
    }

    pub(crate) fn is_encrypted(self) -> bool {
        !self.is_plain
            && matches!(
                self.transport,
                Transport::Tcp | Transport::Rudp | Transport::Verbs
            )
    }

    pub(crate) fn builder(self) -> Builder {
        let builder = Endpoint::builder()
            .transports([self.transport])
            .trusted_network(self.is_plain);
        let Ok(device) = std::env::var("RIVELET_TEST_DEVICE") else {
            return builder;
        };
        match self.transport {
            Transport::Verbs if std::env::var_os("RIVELET_TEST_ANY_DEVICE").is_none() => {
                builder.device(&device)
            }
            // An emulated processor takes seconds to make a worker, and must not spin beside its peer.
            Transport::Ucx => (builder.device(&device).spin(Duration::ZERO))
                .connect_timeout(4 * PATIENCE)
                .liveness_timeout(PATIENCE),
            _ => builder,
        }
    }

    pub(crate) fn endpoint(self) -> Endpoint {
        self.builder().build().unwrap()
    }

    pub(crate) fn pair(self) -> Pair {
        self.pair_with(|builder| builder)
    }

    pub(crate) fn pair_with(self, set: impl Fn(Builder) -> Builder) -> Pair {
        let [client, server] = [(); 2].map(|()| set(self.builder()).build().unwrap());
        let listener = listen(&server);
        let (near, far) = connect(&client, &listener);
        assert_eq!(
            [&near, &far].map(|end| (end.path().transport(), end.path().is_encrypted())),
            [(self.transport, self.is_encrypted()); 2]
        );
        Pair {
            client,
            server,
            listener,
            near,
            far,
        }
    }
}

pub(crate) fn listen(endpoint: &Endpoint) -> Listener {
    endpoint.listen("127.0.0.1:0").unwrap()
}

/// A port that refuses connections, for as long as its socket is kept. That never listens, since a
/// child that another test is spawning could keep it doing so.
pub(crate) fn closed_port() -> (DialPoint, Socket) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any_port = SocketAddr::from(([127, 0, 0, 97], 0));
    socket.bind(&any_port.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (address.into(), socket)
}

/// A port that answers nothing, for as long as its sockets are kept.
pub(crate) fn silent_port() -> (SocketAddr, (TcpListener, UdpSocket)) {
    let tcp = TcpListener::bind("127.0.0.96:0").unwrap();
    let address = tcp.local_addr().unwrap();
    (address, (tcp, UdpSocket::bind(address).unwrap()))
}

pub(crate) fn accept(listener: &Listener) -> Connection {
    listener.accept().resolve().unwrap().unwrap()
}

pub(crate) fn connect(client: &Endpoint, listener: &Listener) -> (Connection, Connection) {
    (
        client.connect(listener.address()).resolve().unwrap(),
        accept(listener),
    )
}

pub(crate) fn recv(connection: &Connection) -> Message {
    connection.recv().resolve().unwrap().unwrap()
}

pub(crate) fn assert_alive(from: &Connection, to: &Connection) {
    from.send("alive").resolve().unwrap();
    assert_eq!(recv(to).payload(), b"alive");
}

/// Bytes that differ with the seed and with the position.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut block = [0; 4093];
    fastrand::Rng::with_seed(seed).fill(&mut block);
    let mut bytes = block.repeat(len.div_ceil(block.len()));
    bytes.truncate(len);
    bytes
}

/// A message whose size and bytes follow from its number. Some are too large for one frame.
pub(crate) fn numbered(number: u64) -> Message {
    let len = if number % 101 == 100 {
        70_000
    } else {
        number as usize % 300
    };
    Message::new(number.to_le_bytes(), vec![number as u8; len]).with_id(number)
}

#[track_caller]
pub(crate) fn assert_numbered(message: &Message, number: u64) {
    assert_eq!(message.header(), number.to_le_bytes());
    assert!(
        message.payload() == numbered(number).payload(),
        "message {number} was changed"
    );
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Polls a future once, which must leave it waiting.
#[track_caller]
pub(crate) fn begun<F: Future + Unpin>(mut future: F) -> F {
    let polled = Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
    future
}

/// Fails a test that hangs.
pub(crate) fn within_time(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _running = running;
        test();
    });
    assert_eq!(
        ended.recv_timeout(2 * PATIENCE),
        Err(mpsc::RecvTimeoutError::Disconnected),
        "the test hangs"
    );
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
