//! velo's UCX transport, worked by lines of text. Bytes are hex, and a kind is velo's number.
//!
//! | Command | Answer |
//! | --- | --- |
//! | none, at the start | `address BYTES` |
//! | `register BYTES` | `limit NUMBER`, or `refused` |
//! | `send KIND HEADER PAYLOAD` | none, or `error TEXT` |
//! | `health` | `healthy`, or `unhealthy TEXT` |
//! | `drain` | `draining` |
//! | none, when a frame arrives | `STREAM HEADER PAYLOAD`, with the name of velo's stream |

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use velo::ext::{InstanceId, PeerInfo, WorkerAddress};
use velo::transports::ucx::UcxTransportBuilder;
use velo::transports::{MessageType, Transport, TransportErrorHandler, make_channels};

struct Report;

impl TransportErrorHandler for Report {
    fn on_error(&self, _header: Bytes, _payload: Bytes, error: String) {
        println!("error {error}");
    }
}

fn show(stream: &str, header: &[u8], payload: &[u8]) {
    let [header, payload] = [header, payload].map(|bytes| HEXLOWER.encode(bytes));
    println!("{stream} {header} {payload}");
}

fn bytes(hex: &str) -> Result<Bytes> {
    Ok(HEXLOWER.decode(hex.as_bytes())?.into())
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _inside = runtime.enter();
    let transport = UcxTransportBuilder::new().build()?;
    let (adapter, streams) = make_channels();
    runtime.block_on(transport.start(InstanceId::new_v4(), adapter, runtime.handle().clone()))?;
    println!(
        "address {}",
        HEXLOWER.encode(transport.address().as_bytes())
    );

    thread::spawn(move || {
        for message in streams.message_stream {
            show("message", &message.header, &message.payload);
        }
    });
    for (name, stream) in [
        ("response", streams.response_stream),
        ("event", streams.event_stream),
        ("shutdown", streams.shutdown_stream),
    ] {
        thread::spawn(move || {
            for (header, payload) in stream {
                show(name, &header, &payload);
            }
        });
    }

    let peer = InstanceId::new_v4();
    for line in io::stdin().lines() {
        match Vec::from_iter(line?.split(' '))[..] {
            ["register", address] => {
                let address = WorkerAddress::from_encoded(bytes(address)?);
                match transport.register(PeerInfo::new(peer, address)) {
                    Ok(()) => println!("limit {}", transport.max_message_size(peer).unwrap_or(0)),
                    Err(_) => println!("refused"),
                }
            }
            ["send", kind, header, payload] => {
                let kind = MessageType::from_u8(kind.parse()?).context("no such kind")?;
                let (header, payload) = (bytes(header)?, bytes(payload)?);
                let _ = transport.send_message(peer, header, payload, kind, Arc::new(Report));
            }
            ["health"] => {
                match runtime.block_on(transport.check_health(peer, Duration::from_secs(30))) {
                    Ok(()) => println!("healthy"),
                    Err(error) => println!("unhealthy {error}"),
                }
            }
            ["drain"] => {
                streams.shutdown_state.begin_drain();
                println!("draining");
            }
            ref other => bail!("unknown command {other:?}"),
        }
    }
    transport.shutdown();
    Ok(())
}
