//! The example's service, watched from the server's side.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{Stream, stream};
use rivelet_tonic::{ConnectionLayer, Connector, Incoming};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Server};
use tonic::{Extensions, Request};
use tower::util::{MapFutureLayer, MapRequestLayer};

use crate::runner::Link;
use crate::service::{GreeterClient, GreeterServer, Guest, Host, guest};

pub(crate) type Client = GreeterClient<Channel>;

pub(crate) struct Served {
    pub(crate) at: SocketAddr,
    pub(crate) task: JoinHandle<Result<(), tonic::transport::Error>>,
    /// Each running handler has a weak reference to it.
    running: Arc<()>,
    last_extensions: Arc<Mutex<Extensions>>,
}

impl Served {
    pub(crate) async fn await_running(&self, count: usize) {
        while Arc::weak_count(&self.running) != count {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub(crate) fn last_request(&self) -> Request<()> {
        let extensions = self.last_extensions.lock().unwrap().clone();
        Request::from_parts(Default::default(), extensions, ())
    }
}

pub(crate) fn spawn_server(
    incoming: Incoming,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Served {
    // It knows no connection of this listener.
    let other = rivelet::Endpoint::new()
        .unwrap()
        .listen("127.0.0.1:0")
        .unwrap();
    spawn_with(
        Server::builder(),
        (incoming, Incoming::from(other).with_connections().1),
        stop,
    )
}

pub(crate) fn spawn_with(
    server: Server,
    (incoming, connections): (Incoming, ConnectionLayer),
    stop: impl Future<Output = ()> + Send + 'static,
) -> Served {
    let (running, last_extensions) = (Arc::new(()), Arc::<Mutex<Extensions>>::default());
    let (counter, last) = (running.clone(), last_extensions.clone());
    let count = MapFutureLayer::new(move |handler| {
        let running = Arc::downgrade(&counter);
        async move {
            let _running = running;
            handler.await
        }
    });
    let record = MapRequestLayer::new(move |request: tonic::codegen::http::Request<_>| {
        *last.lock().unwrap() = request.extensions().clone();
        request
    });
    let service = GreeterServer::new(Host).max_decoding_message_size(usize::MAX);
    let server = server
        .max_concurrent_streams(1000)
        .layer(connections)
        .layer(count)
        .layer(record)
        .add_service(service);
    Served {
        at: incoming.listener().local_addr(),
        task: tokio::spawn(server.serve_with_incoming_shutdown(incoming, stop)),
        running,
        last_extensions,
    }
}

pub(crate) fn client(connector: Connector, at: impl Display) -> Client {
    let endpoint = Channel::from_shared(format!("http://{at}")).unwrap();
    GreeterClient::new(endpoint.connect_with_connector_lazy(connector))
        .max_decoding_message_size(usize::MAX)
}

pub(crate) fn start(link: Link) -> (Client, Served) {
    let incoming = rivelet_tonic::listen(&link.endpoint(), "127.0.0.1:0").unwrap();
    let served = spawn_server(incoming, std::future::pending());
    (client(Connector::new(&link.endpoint()), served.at), served)
}

pub(crate) async fn assert_greets(client: &mut Client, name: &str) {
    let greeting = client.greet(guest(name)).await.unwrap().into_inner();
    assert!(greeting.text.strip_prefix("Welcome, ") == Some(name));
}

/// A stream of one guest, who comes when the test says.
pub(crate) fn late_guest() -> (oneshot::Sender<Guest>, impl Stream<Item = Guest>) {
    let (arrive, arrived) = oneshot::channel();
    (arrive, stream::once(async { arrived.await.unwrap() }))
}
