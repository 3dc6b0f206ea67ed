//! The cache of an inference server, and its readers in another process.
//!
//! A request is a message that holds a prompt's number. The answer is the token of a lease on that
//! prompt's 1,024 scattered blocks, which the reader pulls in one call. The cache evicts whenever
//! it likes: a reader gets the right bytes or `LeaseEnded`, and never another prompt's.
//!
//! `cargo run --example block_store`

#![expect(clippy::print_stdout, reason = "it is a program")]

mod cache;
#[path = "../common/mod.rs"]
mod common;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rivelet::{Address, Connection, Endpoint, ErrorKind, LeaseToken, Piece, Reason, Region, Span};

use crate::cache::{BLOCK, BLOCKS_PER_PROMPT, Cache, PROMPTS, block_of};
use crate::common::ServerProcess;

const READERS: u64 = 3;
const ROUNDS: usize = 4;

fn main() -> Result<()> {
    if let Some(at) = common::serve_at() {
        return serve(&at);
    }
    let server = ServerProcess::start("127.0.0.1:0", &[])?;
    let mut reader = Reader::connect(&server.address)?;
    println!("connected over {}", reader.server.path());

    let token = reader.ask(0)?;
    ensure!(reader.read(0, &token)?, "a prompt was evicted for nothing");
    println!("pulled {BLOCKS_PER_PROMPT} scattered blocks of {BLOCK} bytes in one call");

    let stale = reader.ask(1)?;
    let fresh = reader.ask(1 + PROMPTS)?;
    ensure!(!reader.read(1, &stale)?, "an evicted prompt was read");
    ensure!(reader.read(1 + PROMPTS, &fresh)?, "its successor was not");
    println!("a token that outlived its blocks failed that one call");

    // These prompts all want the same blocks, so each request evicts from under the other readers.
    let compete = |prompt| {
        let mut reader = Reader::connect(&server.address)?;
        (0..ROUNDS).try_fold(0, |whole, _| {
            let token = reader.ask(prompt)?;
            anyhow::Ok(whole + usize::from(reader.read(prompt, &token)?))
        })
    };
    let whole = thread::scope(|scope| {
        let readers =
            Vec::from_iter((0..READERS).map(|n| scope.spawn(move || compete(2 + n * PROMPTS))));
        let counts = readers
            .into_iter()
            .map(|reader| reader.join().expect("a reader panicked"));
        counts.sum::<Result<usize>>()
    })?;
    ensure!(whole > 0, "even the last request was evicted");
    let evicted = READERS as usize * ROUNDS - whole;
    println!(
        "{READERS} competing readers: {whole} whole pulls, {evicted} cut short by eviction, none wrong"
    );

    reader.server.close().wait()?;
    Ok(server.stop()?)
}

fn serve(at: &str) -> Result<()> {
    let endpoint = Endpoint::builder().from_env()?.build()?;
    let mut cache = Cache::new()?;
    let (listener, inbox) = (endpoint.listen(at)?, endpoint.inbox());
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok(Some(reader)) = listener.accept().wait() {
                inbox.add(&reader).expect("the connection is new");
            }
        });
        scope.spawn(|| {
            while let Some((reader, received)) = inbox.recv().wait() {
                if let Ok(Some(request)) = received
                    && let Err(error) = answer(&mut cache, &reader, request.payload())
                {
                    reader.abort(Reason::new(1, &error.to_string()));
                }
            }
        });
        let waited = common::announce_and_wait(listener.address());
        endpoint.shutdown(Duration::from_secs(5)).wait();
        Ok(waited?)
    })
}

fn answer(cache: &mut Cache, reader: &Connection, request: &[u8]) -> Result<()> {
    let prompt = u64::from_le_bytes(request.try_into().context("a request is 8 bytes")?);
    // Waiting for a reader that takes no answers would hold up all the others.
    Ok(reader.try_send(cache.lend(prompt, reader)?.to_bytes())?)
}

struct Reader {
    endpoint: Endpoint,
    server: Connection,
    blocks: Vec<Piece>,
}

impl Reader {
    fn connect(address: &Address) -> Result<Self> {
        let endpoint = Endpoint::builder().from_env()?.build()?;
        Ok(Self {
            server: endpoint.connect(address).wait()?,
            endpoint,
            blocks: Region::zeroed(BLOCKS_PER_PROMPT * BLOCK).split(BLOCK),
        })
    }

    fn ask(&self, prompt: u64) -> Result<LeaseToken> {
        self.server.send(prompt.to_le_bytes()).wait()?;
        let answer = self.server.recv().wait()?.context("the server closed")?;
        Ok(LeaseToken::from_bytes(answer.payload())?)
    }

    /// Pulls a prompt's blocks and checks them. Returns false if they were evicted first.
    fn read(&mut self, prompt: u64, token: &LeaseToken) -> Result<bool> {
        let (blocks, all) = (
            std::mem::take(&mut self.blocks),
            [Span::new(0, 0, token.size())],
        );
        match self.endpoint.pull_into(token, blocks, all).wait() {
            Ok(blocks) => self.blocks = blocks,
            Err(failure) if failure.kind() == ErrorKind::LeaseEnded => {
                self.blocks = failure.into_inner().context("the blocks are lost")?;
                return Ok(false);
            }
            Err(failure) => return Err(rivelet::Error::from(failure).into()),
        }
        for (index, block) in self.blocks.iter().enumerate() {
            ensure!(
                block.bytes()? == block_of(prompt, index),
                "block {index} of prompt {prompt} is wrong"
            );
        }
        match self.endpoint.release(token).wait() {
            Err(error) if error.kind() != ErrorKind::LeaseEnded => Err(error.into()),
            _ => Ok(true),
        }
    }
}
