//! Two endpoints in one process, and waits that fail where they would hang.

use anyhow::{Context, Result, ensure};
use rivelet::{Builder, Connection, Endpoint, Listener, Message, Transport};

use crate::PATIENCE;

/// Waits for one of rivelet's futures.
macro_rules! wait {
    ($future:expr) => {
        anyhow::Context::context(
            $future.wait_timeout($crate::PATIENCE),
            concat!("`", stringify!($future), "` hung"),
        )?
    };
}

pub(crate) use wait;

pub(crate) fn builder(link: Transport) -> Builder {
    Endpoint::builder()
        .transports([link])
        .connect_timeout(PATIENCE)
}

pub(crate) fn recv(connection: &Connection) -> Result<Message> {
    wait!(connection.recv())?.context("the peer closed too soon")
}

pub(crate) fn accept(listener: &Listener) -> Result<Connection> {
    let connection = wait!(listener.accept())?.context("the listener closed")?;
    let path = connection.path().to_string();
    ensure!(!path.starts_with("ucx (tcp"), "{path} is not shared memory");
    Ok(connection)
}

pub(crate) struct Pair {
    pub(crate) client: Endpoint,
    pub(crate) server: Endpoint,
    pub(crate) listener: Listener,
}

impl Pair {
    pub(crate) fn new(builder: Builder) -> Result<Self> {
        let server = builder.clone().build()?;
        Ok(Self {
            client: builder.build()?,
            listener: server.listen("127.0.0.1:0")?,
            server,
        })
    }

    /// The client's end of a new connection, and the server's.
    pub(crate) fn connect(&self) -> Result<(Connection, Connection)> {
        let near = wait!(self.client.connect(self.listener.address()))?;
        Ok((near, accept(&self.listener)?))
    }
}
