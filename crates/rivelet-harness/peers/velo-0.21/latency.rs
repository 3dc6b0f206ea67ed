//! Round trips of 8 bytes on velo's UCX transport, with none of velo's layers above it.
//!
//! Its arguments and its output are those of `compare`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use velo::ext::{InstanceId, PeerInfo, WorkerAddress};
use velo::transports::ucx::UcxTransportBuilder;
use velo::transports::{MessageType, Transport, TransportErrorHandler, make_channels};

struct Fatal;

impl TransportErrorHandler for Fatal {
    fn on_error(&self, _header: Bytes, _payload: Bytes, error: String) {
        eprintln!("velo: {error}");
        std::process::exit(1);
    }
}

fn flag(name: &str) -> Result<String> {
    let value = env::args().skip_while(|word| word != name).nth(1);
    value.with_context(|| format!("{name} is missing"))
}

/// A socket to the other process, for swapping addresses.
fn meet() -> Result<TcpStream> {
    if let Ok(address) = flag("--dial") {
        return Ok(TcpStream::connect(address)?);
    }
    let (listener, file) = (
        TcpListener::bind(flag("--listen")?)?,
        flag("--address-file")?,
    );
    let draft = format!("{file}.draft");
    fs::write(&draft, listener.local_addr()?.to_string())?;
    fs::rename(draft, file)?;
    Ok(listener.accept()?.0)
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();
    let transport = UcxTransportBuilder::new().build()?;
    let (adapter, streams) = make_channels();
    runtime.block_on(transport.start(InstanceId::new_v4(), adapter, runtime.handle().clone()))?;

    let (mut socket, mut address, peer) = (meet()?, Vec::new(), InstanceId::new_v4());
    socket.write_all(transport.address().as_bytes())?;
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(&mut address)?;
    transport.register(PeerInfo::new(
        peer,
        WorkerAddress::from_encoded(Bytes::from(address)),
    ))?;

    let on_error = Arc::new(Fatal);
    let send = |kind, payload| {
        let _ = transport.send_message(peer, Bytes::new(), payload, kind, on_error.clone());
    };
    let Ok(seconds) = flag("--seconds").and_then(|seconds| flag("--dial").map(|_| seconds)) else {
        for message in streams.message_stream {
            send(MessageType::Response, message.payload);
        }
        return Ok(());
    };
    let (time, mut mean) = (Duration::from_secs_f64(seconds.parse()?), 0.0);
    // The first, short run warms up.
    for time in [time / 10, time] {
        let (start, mut count) = (Instant::now(), 0.0);
        while start.elapsed() < time {
            send(MessageType::Message, Bytes::from_static(b"8 bytes."));
            ensure!(
                streams.response_stream.recv()?.1 == "8 bytes.",
                "the echo was changed"
            );
            count += 1.0;
        }
        mean = start.elapsed().as_secs_f64() * 1e6 / count;
    }
    // UCX was allowed these transports alone, so it has used them.
    println!(
        r#"{{"figure": {mean}, "path": "velo on {}"}}"#,
        env::var("UCX_TLS")?
    );
    transport.shutdown();
    Ok(())
}
