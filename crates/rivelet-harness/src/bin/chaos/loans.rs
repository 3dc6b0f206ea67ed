//! Leases that are pulled from, pushed to and taken back, with every byte checked.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rivelet::{Connection, Error, ErrorKind, Lease, LeaseToken, Span};
use rivelet_harness::noise;
use serde::{Deserialize, Serialize};

use crate::event::Event;
use crate::node::{Node, report};

const MAX_LOANS: usize = 3;
/// What memory is filled with once it is back.
const REUSED: u8 = 0xEE;

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    token: String,
    /// Names the loan, and the bytes that it holds or is to be given.
    pub(crate) seed: u64,
    pub(crate) writable: bool,
    /// Whether the owner will not wait for the borrower.
    fleeting: bool,
}

/// What one side of a connection has lent.
pub(crate) struct Loans<'a> {
    node: &'a Node,
    max_len: usize,
    leases: HashMap<u64, Lease<Vec<u8>>>,
    fleeting: Option<u64>,
    /// Memory that came back, and that nothing may write any more.
    reused: Option<Vec<u8>>,
}

impl<'a> Loans<'a> {
    pub(crate) fn new(node: &'a Node, small: bool) -> Self {
        Self {
            node,
            max_len: noise::MAX_LEN / if small { 8 } else { 1 },
            leases: HashMap::new(),
            fleeting: None,
            reused: None,
        }
    }

    pub(crate) fn lend(&mut self, connection: &Connection, random: &mut Rng) -> Option<Offer> {
        if self.leases.len() >= MAX_LOANS {
            return None;
        }
        let max_len = self.max_len / if self.node.is_surging() { 1 } else { 16 };
        let (seed, len) = (random.u64(..), random.usize(1..=max_len));
        let (writable, fleeting) = (random.bool(), random.u8(..5) == 0);
        let lease = match writable {
            true => connection.lend_mut(vec![0; len]),
            false => connection.lend(noise::bytes(seed, len).to_vec()),
        };
        // Only an endpoint that is shutting down refuses.
        let lease = lease.ok()?;
        let token = lease.token().to_string();
        self.leases.insert(seed, lease);
        if fleeting {
            self.fleeting = Some(seed);
        }
        Some(Offer {
            token,
            seed,
            writable,
            fleeting,
        })
    }

    /// Races the borrower for a lease that was offered as fleeting.
    pub(crate) fn end_one_early(&mut self) {
        if let Some(seed) = self.fleeting.take() {
            thread::sleep(Duration::from_micros(seed % 2000));
            if let Some(lease) = self.leases.remove(&seed) {
                // The borrower may be stopped, and the sender has to go on.
                if let Ok(memory) = lease.reclaim(Duration::from_millis(10)).wait() {
                    self.reuse(memory);
                }
            }
        }
    }

    /// `written` is whether the borrower has said, in a message, that its push finished.
    pub(crate) fn take_back(&mut self, seed: u64, written: bool) {
        let Some(lease) = self.leases.get(&seed) else {
            return;
        };
        if written {
            let mut seen = vec![0; lease.token().size() as usize];
            if lease.copy_out(0, &mut seen).is_err() || seen != noise::bytes(seed, seen.len()) {
                wrong("a finished push was not visible before the next message");
            }
        }
        let lease = self.leases.remove(&seed).expect("it was just seen");
        match lease.reclaim(Duration::from_millis(10)).wait() {
            Ok(memory) => self.reuse(memory),
            Err(failure) => match failure.into_inner() {
                // The fabric may not have said yet that it is done. This is left for the end.
                Some(lease) => _ = self.leases.insert(seed, lease),
                None => wrong("a lease's memory was lost"),
            },
        }
        self.retry_ended();
    }

    /// Keeps ended leases from filling every place.
    fn retry_ended(&mut self) {
        let has_ended = |lease: &mut Lease<_>| lease.ended().wait_timeout(Duration::ZERO).is_some();
        let ended = Vec::from_iter(self.leases.extract_if(|_, lease| has_ended(lease)));
        for (seed, lease) in ended {
            match lease.reclaim(Duration::ZERO).wait() {
                Ok(memory) => self.reuse(memory),
                Err(failure) => self
                    .leases
                    .extend(failure.into_inner().map(|it| (seed, it))),
            }
        }
    }

    pub(crate) fn take_all_back(mut self) {
        for (_, lease) in std::mem::take(&mut self.leases) {
            let mut reclaim = lease.reclaim(Duration::MAX);
            match (self.node).patiently("reclaim", |limit| reclaim.wait_timeout(limit)) {
                Ok(memory) => self.reuse(memory),
                Err(failure) => wrong(&format!("a lease's memory was lost: {failure}")),
            }
        }
        self.reuse(Vec::new());
    }

    /// A peer that could still read this memory would now see the wrong bytes.
    fn reuse(&mut self, mut memory: Vec<u8>) {
        memory.fill(REUSED);
        let earlier = self.reused.replace(memory).unwrap_or_default();
        if earlier != vec![REUSED; earlier.len()] {
            wrong("memory was written after it had been reclaimed");
        }
    }
}

fn wrong(text: &str) {
    report(Event::Wrong(text.to_owned()));
}

/// Pulls or pushes a whole lease. Returns its size, or `None` if its owner was free to end it and did.
pub(crate) fn borrow(node: &Node, offer: &Offer) -> Result<Option<u64>, Error> {
    let token: LeaseToken = offer.token.parse()?;
    let (endpoint, size) = (&node.endpoint, token.size());
    let bytes = noise::bytes(offer.seed, size as usize);
    let mut random = Rng::with_seed(offer.seed);
    let step = size.div_ceil(1 << random.u8(..7));
    let starts = (0..size).step_by(step as usize);
    let mut spans = Vec::from_iter(starts.map(|at| Span::new(at, at, step.min(size - at))));
    random.shuffle(&mut spans);

    let is_right = if offer.writable {
        let mut push = endpoint.push_from(&token, bytes.to_vec(), spans);
        (node.patiently("push", |limit| push.wait_timeout(limit)))
            .map(|source| source == bytes)
            .map_err(Error::from)
    } else if random.bool() {
        let mut pull = endpoint.pull_into(&token, vec![0; bytes.len()], spans);
        (node.patiently("pull_into", |limit| pull.wait_timeout(limit)))
            .map(|pulled| pulled == bytes)
            .map_err(Error::from)
    } else {
        let mut pull = endpoint.pull(&token);
        (node.patiently("pull", |limit| pull.wait_timeout(limit))).map(|pulled| *pulled == *bytes)
    };
    match is_right {
        Ok(true) => {}
        Ok(false) => wrong("a transfer succeeded with bytes that were never lent"),
        Err(error) if error.kind() == ErrorKind::LeaseEnded && offer.fleeting => return Ok(None),
        Err(error) => return Err(error),
    }
    Ok(Some(size))
}
