use std::fmt;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustix::io::Errno;

use crate::allowance::Allowance;
use crate::doorbell::Doorbell;
use crate::duplex::Duplex;
use crate::layout::Side;
use crate::mapping::Mapping;
use crate::rendezvous::{self, BACKLOG, Entry, Socket};
use crate::{Channel, Error};

const NAME: usize = 8;
const TOKEN: usize = 16;

/// Names a [`Listener`]'s socket, and holds the token that admits one peer to it.
///
/// Anyone on the host may be able to find the socket, so only the token keeps strangers out.
#[derive(Clone, Copy)]
pub struct Ticket([u8; Self::LEN]);

impl Ticket {
    /// How many bytes it has.
    pub const LEN: usize = NAME + TOKEN;

    /// The ticket that gave these bytes.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(bytes)
    }

    /// Its bytes, to send to the peer.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        self.0
    }

    /// Whatever a peer puts in a ticket, it names no socket of another program.
    fn name(&self) -> String {
        let name = self.0.first_chunk::<NAME>().expect("it is longer");
        format!("rivelet-{:016x}", u64::from_be_bytes(*name))
    }

    fn token(&self) -> [u8; TOKEN] {
        *self.0.last_chunk().expect("it is longer")
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ticket({})", self.name())
    }
}

/// Makes channels. Those of one connector and its clones share a limit on their growth.
#[derive(Clone, Debug)]
#[must_use]
pub struct Connector {
    directory: Option<PathBuf>,
    spare: Arc<AtomicUsize>,
}

impl Default for Connector {
    fn default() -> Self {
        Self::new()
    }
}

impl Connector {
    /// One that reaches the processes of this network namespace, and whose rings grow by at most 32 MiB.
    pub fn new() -> Self {
        Self {
            directory: None,
            spare: Arc::new(AtomicUsize::new(32 << 20)),
        }
    }

    /// Also reaches the processes that name the same directory, wherever they have it mounted.
    pub fn directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.directory = Some(path.into());
        self
    }

    /// Sets how many bytes the rings that this side writes may grow by, all together.
    pub fn growth_limit(mut self, bytes: usize) -> Self {
        self.spare = Arc::new(AtomicUsize::new(bytes));
        self
    }

    /// Opens a socket for one peer.
    ///
    /// # Errors
    ///
    /// The system refused a socket, or the directory cannot be written.
    pub fn listen(&self) -> Result<Listener, Error> {
        let mut ticket = Ticket([0; Ticket::LEN]);
        getrandom::fill(&mut ticket.0).map_err(Error::io("get random bytes"))?;
        let socket = rendezvous::listen_in_namespace(&ticket.name());
        let mut listener = Listener {
            connector: self.clone(),
            ticket,
            sockets: vec![socket.map_err(Error::io("open a Unix socket"))?],
            _entry: None,
        };
        if let Some(path) = &self.directory {
            let (socket, entry) = rendezvous::listen_in_directory(path, &ticket.name())
                .map_err(Error::io("make a socket in the shared directory"))?;
            listener.sockets.push(socket);
            listener._entry = Some(entry);
        }
        Ok(listener)
    }

    /// Makes the memory, and leaves it at the ticket's socket. Records can be sent at once.
    ///
    /// # Errors
    ///
    /// [`Error::Unreachable`] if the socket is in another network namespace or has gone, and
    /// [`Error::Io`] if the system refuses memory or a descriptor.
    pub fn connect(&self, ticket: Ticket) -> Result<Channel, Error> {
        let name = ticket.name();
        let connected = match (rendezvous::connect_in_namespace(&name), &self.directory) {
            (Err(Errno::CONNREFUSED), Some(path)) => rendezvous::connect_in_directory(path, &name),
            (connected, _) => connected,
        };
        let socket = connected.map_err(|error| match error {
            Errno::CONNREFUSED | Errno::NOENT => Error::Unreachable,
            error => Error::io("connect to the peer's Unix socket")(error),
        })?;
        let (mapping, file) = Mapping::create()?;
        rendezvous::send_file(&socket, &ticket.token(), file.as_fd())
            .map_err(Error::io("pass shared memory to the peer"))?;
        Ok(self.channel(mapping, socket, Side::Maker))
    }

    fn channel(&self, mapping: Mapping, socket: Socket, side: Side) -> Channel {
        let allowance = Allowance::new(self.spare.clone());
        Channel::new(Duplex::new(mapping, Doorbell::new(socket), side, allowance))
    }
}

/// A socket that waits for the one peer that has its ticket.
#[derive(Debug)]
pub struct Listener {
    connector: Connector,
    ticket: Ticket,
    sockets: Vec<Socket>,
    _entry: Option<Entry>,
}

impl Listener {
    /// What the peer needs to connect.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Takes the channel, once the peer has said that it has connected. Strangers are sent nothing.
    ///
    /// # Errors
    ///
    /// [`Error::NoPeer`] if it has not, [`Error::Violation`] if it sent unsound memory, and
    /// [`Error::Io`] if the system refuses memory or a descriptor.
    pub fn accept(self) -> Result<Channel, Error> {
        let socket = self.find_peer()?;
        let file = rendezvous::receive_file::<TOKEN>(&socket)
            .map_err(Error::io("receive shared memory"))?
            .ok_or(Error::Violation("sent no memory"))?;
        let mapping = Mapping::adopt(file)?;
        Ok(self.connector.channel(mapping, socket, Side::Acceptor))
    }

    fn find_peer(&self) -> Result<Socket, Error> {
        // As numbers they are compared in constant time.
        let token = u128::from_ne_bytes(self.ticket.token());
        for listener in &self.sockets {
            for _ in 0..=BACKLOG {
                let accepted = rendezvous::accept(listener);
                let Some(socket) = accepted.map_err(Error::io("accept on a Unix socket"))? else {
                    break;
                };
                if rendezvous::peek(&socket).map(u128::from_ne_bytes) == Some(token) {
                    return Ok(socket);
                }
            }
        }
        Err(Error::NoPeer)
    }
}
