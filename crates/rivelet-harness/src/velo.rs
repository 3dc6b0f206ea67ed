//! A conversation with `peers/velo.rs`.

use std::path::Path;

use anyhow::{Result, ensure};
use data_encoding::HEXLOWER;
use rivelet_ucx::Error;
use rivelet_ucx::velo::{Blob, Kind, Peer, Transport, Version};

use crate::peer::{Fabric, Process};
use crate::{finish, pattern};

/// Less than velo's own, so that both sides must come down to it.
const EAGER_MAX: usize = 300_000;
const HEADER: &[u8] = b"header";

/// The kinds that velo shows to its user, each with the stream that it arrives on.
const KINDS: [(Kind, &str); 5] = [
    (Kind::Message, "message"),
    (Kind::Response, "response"),
    (Kind::Ack, "event"),
    (Kind::Event, "event"),
    (Kind::ShuttingDown, "shutdown"),
];

struct Velo {
    process: Process,
    blob: Blob,
}

fn in_hex(payload: &[u8]) -> String {
    format!("{} {}", HEXLOWER.encode(HEADER), HEXLOWER.encode(payload))
}

impl Velo {
    fn start(program: &Path, version: Version, fabric: Fabric) -> Result<Self> {
        let mut process = Process::start(program, fabric)?;
        let blob = Blob::from_worker_address(&process.hear_address()?, &[version])?;
        Ok(Self { process, blob })
    }

    fn registered_by(&self, ours: &Transport) -> Result<Peer, Error> {
        // SAFETY: the blob came through a pipe, and `xtask` gives both sides one release of UCX.
        unsafe { ours.register(&self.blob) }
    }

    fn register(&mut self, blob: &Blob) -> Result<()> {
        self.process.tell(&format!(
            "register {}",
            HEXLOWER.encode(&blob.to_worker_address())
        ))
    }

    fn send(&mut self, kind: Kind, payload: &[u8]) -> Result<()> {
        self.process
            .tell(&format!("send {} {}", kind as u8, in_hex(payload)))
    }

    fn expect(&mut self, stream: &str, payload: &[u8]) -> Result<()> {
        self.process
            .expect(&format!("{stream} {}", in_hex(payload)))
    }

    fn ask(&mut self, command: &str, answer: &str) -> Result<()> {
        self.process.tell(command)?;
        self.process.expect(answer)
    }

    fn expect_from(&self, ours: &Transport, kind: Kind, payload: &[u8]) -> Result<()> {
        let frame = finish(ours.recv())?;
        let sender = (self.blob.version() != Version::V1).then(|| self.blob.incarnation());
        ensure!(
            (
                frame.kind(),
                frame.sender(),
                frame.header(),
                frame.payload()
            ) == (kind, sender, HEADER, payload),
            "expected {kind:?} with {} bytes, and got {frame:?}",
            payload.len()
        );
        Ok(())
    }
}

pub(crate) fn converse(program: &Path, version: Version, fabric: Fabric) -> Result<String> {
    let context = fabric.context().build()?;
    let builder = Transport::builder()
        .version(version)
        .eager_max(EAGER_MAX as u32);
    let ours = builder.build(&context)?;
    let mut velo = Velo::start(program, version, fabric)?;
    let limit = format!("limit {EAGER_MAX}");

    for &other in Version::ALL.iter().filter(|&&other| other != version) {
        velo.register(&ours.blob().clone().with_version(other))?;
        velo.process.expect("refused")?;
    }
    velo.register(ours.blob())?;
    velo.process.expect(&limit)?;
    let mut peer = velo.registered_by(&ours)?;
    for (seed, (kind, stream)) in KINDS.into_iter().enumerate() {
        for payload in [0, 100, EAGER_MAX - HEADER.len()].map(|len| pattern(seed, len)) {
            velo.send(kind, &payload)?;
            velo.expect_from(&ours, kind, &payload)?;
            finish(peer.send(kind, HEADER, &payload[..]))?;
            velo.expect(stream, &payload)?;
        }
    }
    velo.ask("health", "healthy")?;
    finish(peer.ping())?;

    // A new velo, which has never registered us, turns us away as it drains.
    let mut restarted = Velo::start(program, version, fabric)?;
    // SAFETY: as in `registered_by`.
    unsafe { ours.update(&mut peer, &restarted.blob) }?;
    let refusal = velo.registered_by(&ours).err();
    ensure!(
        refusal == Some(Error::DeadIncarnation(velo.blob.incarnation())),
        "a dead incarnation gave {refusal:?}"
    );
    finish(peer.ping())?;
    restarted.ask("drain", "draining")?;
    finish(peer.send(Kind::Message, HEADER, "late"))?;
    restarted.expect_from(&ours, Kind::ShuttingDown, b"")?;

    // And so does a new worker of ours, to a velo that it has never registered.
    let draining = builder.build(&context)?;
    draining.drain();
    restarted.register(draining.blob())?;
    restarted.process.expect(&limit)?;
    restarted.send(Kind::Message, b"late")?;
    restarted.expect("shutdown", b"")?;
    restarted.ask("health", "healthy")?;
    Ok(format!(
        "protocol {}: every kind both ways, health, draining and a restart",
        version.number()
    ))
}
