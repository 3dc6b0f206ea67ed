//! Round trips of 8 bytes with no runtime, in which both sides spin.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use anyhow::{Result, ensure};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::{Config, LogLevel, Node, NodeBuilder, SemanticString, ipc, set_log_level};
use rivelet_ucx::{Context, EndpointId, Event, Protocol, Worker, WorkerAddress};

use crate::timing::mean_micros;
use crate::{Args, Outcome};

trait Channel {
    fn send(&mut self, number: u64) -> Result<()>;
    fn recv(&mut self) -> Result<u64>;
}

fn echo(mut channel: impl Channel) -> Result<()> {
    loop {
        let number = channel.recv()?;
        channel.send(number)?;
    }
}

fn round_trips(args: &Args, channel: &mut impl Channel) -> Result<f64> {
    let mut number = 0;
    mean_micros(args.time(), 100, || {
        number += 1;
        channel.send(number)?;
        ensure!(channel.recv()? == number, "the echo was changed");
        Ok(())
    })
}

fn accept(args: &Args, at: &str) -> Result<TcpStream> {
    let listener = TcpListener::bind(at)?;
    args.announce(listener.local_addr()?)?;
    Ok(listener.accept()?.0)
}

struct Socket(TcpStream);

impl Socket {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }
}

impl Channel for Socket {
    fn send(&mut self, number: u64) -> Result<()> {
        Ok(self.0.write_all(&number.to_le_bytes())?)
    }

    fn recv(&mut self) -> Result<u64> {
        let (mut bytes, mut filled) = ([0; 8], 0);
        while filled < bytes.len() {
            match self.0.read(&mut bytes[filled..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) => anyhow::bail!("the peer has gone"),
                read => filled += read?,
            }
        }
        Ok(u64::from_le_bytes(bytes))
    }
}

pub(crate) fn serve_socket(args: &Args, at: &str) -> Result<()> {
    echo(Socket::new(accept(args, at)?)?)
}

pub(crate) fn time_socket(args: &Args, address: &str) -> Result<Outcome> {
    Ok(Outcome::new(
        round_trips(args, &mut Socket::new(TcpStream::connect(address)?)?)?,
        "socket",
    ))
}

struct Ucx {
    worker: Worker,
    peer: EndpointId,
}

impl Ucx {
    /// The workers' addresses are swapped over `stream`.
    fn new(mut stream: TcpStream) -> Result<Self> {
        let mut worker = Worker::new(&Context::builder().build()?, 0..=0)?;
        stream.write_all(&worker.address()?.to_bytes())?;
        stream.shutdown(Shutdown::Write)?;
        let mut address = Vec::new();
        stream.read_to_end(&mut address)?;
        #[expect(unsafe_code, reason = "UCX trusts its peers")]
        // SAFETY: the peer is this program's other half.
        let address = unsafe { WorkerAddress::from_bytes(&address) }?;
        let peer = worker.connect(&address)?;
        Ok(Self { worker, peer })
    }
}

impl Channel for Ucx {
    #[inline]
    fn send(&mut self, number: u64) -> Result<()> {
        let bytes = number.to_le_bytes();
        if !self.worker.try_send(self.peer, 0, &[], &bytes)? {
            self.worker
                .send(self.peer, 0, [].into(), bytes.into(), Protocol::Eager, 0)?;
        }
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<u64> {
        let mut received = None;
        loop {
            self.worker.spin(u32::MAX, |event| {
                if let Event::Message { data, .. } = event {
                    received = Some(data.try_into());
                }
            });
            if let Some(bytes) = received {
                return Ok(u64::from_le_bytes(bytes?));
            }
        }
    }
}

pub(crate) fn serve_ucx(args: &Args, at: &str) -> Result<()> {
    echo(Ucx::new(accept(args, at)?)?)
}

pub(crate) fn time_ucx(args: &Args, address: &str) -> Result<Outcome> {
    let mut ucx = Ucx::new(TcpStream::connect(address)?)?;
    let figure = round_trips(args, &mut ucx)?;
    let lanes = ucx.worker.lanes(ucx.peer)?;
    let mut names = Vec::from_iter(lanes.iter().map(|lane| lane.transport()));
    names.dedup();
    Ok(Outcome::new(figure, format!("ucx ({})", names.join(", "))))
}

struct Iceoryx {
    publisher: Publisher<ipc::Service, u64, ()>,
    subscriber: Subscriber<ipc::Service, u64, ()>,
    _node: Node<ipc::Service>,
}

impl Iceoryx {
    /// Its files go under `root`.
    fn new(root: &str, [outward, inward]: [&str; 2]) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let mut config = Config::default();
        (config.global).set_root_path(&iceoryx2::prelude::Path::new(root.as_bytes())?);
        let node = NodeBuilder::new().config(&config).create()?;
        let service = |way: &str| -> Result<_> {
            let builder = node.service_builder(&format!("{root}/{way}").as_str().try_into()?);
            Ok(builder
                .publish_subscribe::<u64>()
                .history_size(0)
                .open_or_create()?)
        };
        Ok(Self {
            publisher: service(outward)?.publisher_builder().create()?,
            subscriber: service(inward)?.subscriber_builder().create()?,
            _node: node,
        })
    }
}

impl Channel for Iceoryx {
    #[inline]
    fn send(&mut self, number: u64) -> Result<()> {
        self.publisher.loan_uninit()?.write_payload(number).send()?;
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<u64> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                return Ok(*sample);
            }
        }
    }
}

pub(crate) fn serve_iceoryx(args: &Args) -> Result<()> {
    let root = format!("/dev/shm/iceoryx-{}", std::process::id());
    let channel = Iceoryx::new(&root, ["answers", "calls"])?;
    args.announce(root)?;
    echo(channel)
}

pub(crate) fn time_iceoryx(args: &Args, root: &str) -> Result<Outcome> {
    let mut channel = Iceoryx::new(root, ["calls", "answers"])?;
    Ok(Outcome::new(round_trips(args, &mut channel)?, "iceoryx2"))
}
