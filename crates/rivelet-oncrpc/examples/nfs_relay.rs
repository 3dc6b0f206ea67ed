//! Gives RDMA to an unmodified NFSv3 server on TCP.
//!
//! ```text
//! cargo run -p rivelet-oncrpc --features verbs --example nfs_relay -- 192.0.2.1:20049 127.0.0.1:2049 192.0.2.0/24
//! mount -t nfs -o vers=3,proto=rdma,port=20049 192.0.2.1:/export /mnt
//! ```
//!
//! The server sees every call come from the relay's address and an unprivileged port. So the export
//! needs the `insecure` option, and each of the allowed clients has the relay's rights.

use anyhow::{Result, bail};
use rivelet_oncrpc::{Builder, Request, Requester, Responder, Transport, nfs3};

#[expect(clippy::print_stderr, reason = "it is a command")]
pub(crate) async fn relay(responder: Responder, server: &str) -> Result<()> {
    let connect = async || Builder::new(Transport::Tcp).connect(server)?.await;
    let mut upstream: Requester = connect().await?;
    loop {
        let call = responder.next_call().await?;
        if upstream.failure().is_some() {
            upstream = connect()
                .await
                .inspect_err(|error| eprintln!("{error}"))
                .unwrap_or(upstream);
        }
        // The call keeps its XID, by which the server knows a repeat.
        let response = upstream.call(Request::new(call.bytes().clone()));
        tokio::spawn(async move {
            let outcome = match response.await {
                Ok(reply) => {
                    let reply = nfs3::mark_reply(call.bytes(), reply.into_bytes());
                    call.reply(reply)
                }
                Err(error) => {
                    // An NFS client reconnects, and sends the call again.
                    call.disconnect();
                    Err(error)
                }
            };
            outcome.unwrap_or_else(|error| eprintln!("{error}"));
        });
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [listen, server, clients] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("usage: nfs_relay RDMA_HOST:PORT TCP_HOST:PORT ALLOWED_CLIENTS")
    };
    relay(
        Builder::new(Transport::Rdma)
            .allow(clients)
            .listen(listen)?,
        server,
    )
    .await
}
