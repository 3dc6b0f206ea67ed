//! Alone in its process, because it sets the global `tracing` subscriber.

use std::io::Write;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use rivelet_oncrpc::{Builder, Responder, Transport};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// At each warning it takes the responder's lock, and then reports that it could.
struct Reentrant {
    responder: Responder,
    has_returned: mpsc::Sender<()>,
}

impl<S: Subscriber> Layer<S> for Reentrant {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::WARN {
            let call = self.responder.next_call().wait_timeout(Duration::ZERO);
            assert!(call.is_none());
            self.has_returned.send(()).unwrap();
        }
    }
}

#[test]
fn subscriber_may_call_the_responder_that_logged() {
    let responder = Builder::new(Transport::Framed)
        .listen("127.0.0.1:0")
        .unwrap();
    let address = responder.local_addr();
    let (has_returned, returns) = mpsc::channel();
    let subscriber = tracing_subscriber::registry().with(Reentrant {
        responder,
        has_returned,
    });
    tracing::subscriber::set_global_default(subscriber).unwrap();

    // The background thread finds the bad frame, and warns of it, while it holds the lock.
    let mut client = TcpStream::connect(address).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    returns
        .recv_timeout(Duration::from_secs(60))
        .expect("nothing was logged, or the subscriber deadlocked");
}
