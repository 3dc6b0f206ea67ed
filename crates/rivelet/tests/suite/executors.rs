//! The same calls as futures.

use std::thread;
use std::time::Duration;

use futures_executor::block_on;
use rivelet::{Connection, Endpoint, Error, Lease, LeaseToken, Listener, future};

use crate::fixture::{Link, PATIENCE, assert_numbered, listen, numbered, pattern};

crate::tests! {
    handles_and_futures_can_be_shared_and_stored,
    futures_run_on_a_bare_executor,
    futures_run_on_tokios_current_thread,
    futures_run_on_tokios_thread_pool,
}

fn handles_and_futures_can_be_shared_and_stored(link: Link) {
    fn shared<T: Clone + Send + Sync>() {}
    fn stored<T: Send + Sync + Unpin + 'static>() {}
    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    let _ = (
        unwind_safe::<rivelet::Builder>,
        shared::<Endpoint>,
        shared::<Listener>,
        shared::<Connection>,
        shared::<Error>,
        shared::<rivelet::Inbox>,
        stored::<rivelet::MessageStream>,
        stored::<rivelet::ByteStream>,
        stored::<Lease<Vec<u8>>>,
    );
    let _ = (
        stored::<future::Connect>,
        stored::<future::SendMessage>,
        stored::<future::Transfer<Vec<u8>>>,
        stored::<future::Reclaim<Vec<u8>>>,
    );

    // A future borrows nothing, and keeps its connection open.
    let pair = link.pair();
    let stored: future::Recv = pair.far.recv();
    drop((pair.far, pair.server, pair.listener));
    pair.near.send("kept").wait().unwrap();
    assert_eq!(stored.wait().unwrap().unwrap().payload(), b"kept");
}

async fn serve(server: Endpoint, listener: Listener) -> Result<(), Error> {
    let client = listener.accept().await?.unwrap();
    while let Some(message) = client.recv().await? {
        match LeaseToken::from_bytes(message.payload()) {
            Ok(token) => client.send(server.pull(&token).await?).await?,
            Err(_) => client.send(message).await?,
        }
    }
    Ok(())
}

async fn call(client: Endpoint, listener: Listener) -> Result<(), Error> {
    let server = client.connect(listener.address()).await?;
    for number in 0..300 {
        if number % 50 == 0 {
            // Long enough for the other side to fall asleep.
            thread::sleep(Duration::from_millis(3));
        }
        server.send(numbered(number)).await?;
        assert_numbered(&server.recv().await?.unwrap(), number);
    }
    let lease = server.lend(pattern(1, 3 << 20))?;
    server.send(lease.token().to_bytes()).await?;
    assert!(server.recv().await?.unwrap().payload() == lease.reclaim(PATIENCE).await?);
    server.close().await
}

fn futures_run_on_a_bare_executor(link: Link) {
    let server = link.endpoint();
    let listener = listen(&server);
    let serving = serve(server, listener.clone());
    let serving = thread::spawn(|| block_on(serving));
    block_on(call(link.endpoint(), listener)).unwrap();
    serving.join().unwrap().unwrap();
}

fn on_tokio(link: Link, mut runtime: tokio::runtime::Builder) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let listener = listen(&server);
    runtime.enable_all().build().unwrap().block_on(async {
        let mut tasks = tokio::task::JoinSet::new();
        for _ in 0..6 {
            tasks.spawn(serve(server.clone(), listener.clone()));
            // Each has an endpoint of its own or shares one, in turn.
            tasks.spawn(call(
                if tasks.len() % 4 == 1 {
                    link.endpoint()
                } else {
                    client.clone()
                },
                listener.clone(),
            ));
        }
        tasks.join_all().await.into_iter().for_each(Result::unwrap);
    });
}

fn futures_run_on_tokios_current_thread(link: Link) {
    on_tokio(link, tokio::runtime::Builder::new_current_thread());
}

fn futures_run_on_tokios_thread_pool(link: Link) {
    on_tokio(link, tokio::runtime::Builder::new_multi_thread());
}
