//! The service under test.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use rivelet::{Connection, Listener};
use rivelet_tarpc::{Incoming, Transport};
use serde_bytes::ByteBuf;
use tarpc::context::Context;
use tarpc::server::{BaseChannel, Channel};
use tokio::sync::watch;

#[tarpc::service]
pub(crate) trait Probe {
    async fn echo(bytes: ByteBuf) -> ByteBuf;
    async fn caller() -> SocketAddr;
    /// Answers with `number` once `count` such calls have arrived.
    async fn gather(number: usize, count: usize) -> usize;
    async fn hang();
    /// Answers once exactly `count` calls of `hang` are running.
    async fn await_hanging(count: usize);
}

#[derive(Clone)]
struct Server {
    caller: SocketAddr,
    gathered: watch::Sender<usize>,
    hanging: Arc<()>,
}

impl Probe for Server {
    async fn echo(self, _: Context, bytes: ByteBuf) -> ByteBuf {
        bytes
    }

    async fn caller(self, _: Context) -> SocketAddr {
        self.caller
    }

    async fn gather(self, _: Context, number: usize, count: usize) -> usize {
        self.gathered.send_modify(|gathered| *gathered += 1);
        let mut gathered = self.gathered.subscribe();
        gathered
            .wait_for(|&gathered| gathered >= count)
            .await
            .unwrap();
        number
    }

    async fn hang(self, _: Context) {
        let _running = Arc::downgrade(&self.hanging);
        std::future::pending().await
    }

    async fn await_hanging(self, _: Context, count: usize) {
        while Arc::weak_count(&self.hanging) != count {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }
}

pub(crate) fn spawn_server(listener: Listener) {
    tokio::spawn(Incoming::from(listener).for_each(|transport| async {
        let transport = transport.unwrap();
        let server = Server {
            caller: transport.peer_addr().unwrap(),
            gathered: watch::Sender::new(0),
            hanging: Arc::default(),
        };
        let calls = BaseChannel::with_defaults(transport).execute(server.serve());
        tokio::spawn(calls.for_each(|call| async { drop(tokio::spawn(call)) }));
    }));
}

pub(crate) fn client(connection: Connection) -> ProbeClient {
    ProbeClient::new(Default::default(), Transport::from(connection)).spawn()
}
