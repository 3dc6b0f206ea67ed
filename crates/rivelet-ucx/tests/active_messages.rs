//! Two workers, on shared memory and on TCP over loopback.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rivelet_ucx::Problem;
use rivelet_ucx::{Buffer, Exposed, Frozen, Region};
use rivelet_ucx::{
    Context, EndpointId, Error, Event, Offer, Posted, Protocol, Worker, WorkerAddress,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const ID: u16 = 9;

/// What one worker has seen.
#[derive(Default)]
struct Seen {
    messages: Vec<(Vec<u8>, Vec<u8>)>,
    offers: Vec<(Vec<u8>, Offer)>,
    completed: Vec<(u64, Result<(), Error>)>,
    failed: Vec<EndpointId>,
}

impl Seen {
    fn record(&mut self, event: Event<'_>) {
        match event {
            Event::Message {
                id: ID,
                header,
                data,
                ..
            } => self.messages.push((header.into(), data.into())),
            Event::Offer {
                id: ID,
                header,
                offer,
                ..
            } => self.offers.push((header.into(), offer)),
            Event::Completed { token, result, .. } => self.completed.push((token, result)),
            Event::Failed { endpoint, .. } => self.failed.push(endpoint),
            other => panic!("unexpected {other:?}"),
        }
    }
}

struct Pair {
    sender: Worker,
    receiver: Worker,
    endpoint: EndpointId,
    sent: Seen,
    received: Seen,
}

fn shared_memory() -> Context {
    Context::builder().transports("posix,cma").build().unwrap()
}

fn tcp() -> Context {
    Context::builder().tcp("lo").build().unwrap()
}

fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !done() {
        assert!(Instant::now() < deadline, "no progress");
        std::thread::yield_now();
    }
}

impl Pair {
    fn new(context: &Context) -> Self {
        let [mut sender, mut receiver] = [(); 2].map(|()| Worker::new(context, ID..=ID).unwrap());
        let bytes = receiver.address().unwrap().to_bytes();
        // SAFETY: the bytes are a real address's.
        let address = unsafe { WorkerAddress::from_bytes(&bytes) }.unwrap();
        let endpoint = sender.connect(&address).unwrap();
        receiver.connect(&sender.address().unwrap()).unwrap();
        let mut pair = Self {
            sender,
            receiver,
            endpoint,
            sent: Seen::default(),
            received: Seen::default(),
        };
        pair.send(Buffer::new(), Protocol::Eager);
        pair.run(|pair| pair.received.messages.pop().is_some());
        pair.sender.progress(|_| {});
        pair.sent = Seen::default();
        pair
    }

    fn on_each_transport() -> [Self; 2] {
        [Self::new(&shared_memory()), Self::new(&tcp())]
    }

    fn send(&mut self, data: Buffer, protocol: Protocol) -> Posted {
        self.sender
            .send(self.endpoint, ID, "head".into(), data, protocol, 1)
            .unwrap()
    }

    fn run(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            self.sender.progress(|event| self.sent.record(event));
            self.receiver.progress(|event| self.received.record(event));
            done(self)
        });
    }

    fn offer(&mut self, data: Buffer) -> Offer {
        assert_eq!(self.send(data, Protocol::Rendezvous), Posted::Pending);
        self.run(|pair| !pair.received.offers.is_empty());
        let (header, offer) = self.received.offers.remove(0);
        assert_eq!(header, b"head");
        offer
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn landing(len: usize) -> Exposed {
    Region::zeroed(len).into_piece().expose()
}

#[test]
fn default_context_really_chooses_shared_memory() {
    let pair = Pair::new(&Context::builder().build().unwrap());
    let lanes = pair.sender.lanes(pair.endpoint).unwrap();
    let names = Vec::from_iter(lanes.iter().map(|lane| (lane.transport(), lane.device())));
    assert!(
        names.contains(&("posix", "memory")) && names.contains(&("cma", "memory")),
        "{names:?}"
    );
    assert!(names.iter().all(|lane| lane.0 != "tcp"), "{names:?}");
}

#[test]
fn tcp_context_stays_on_its_interface() {
    let pair = Pair::new(&tcp());
    let lanes = pair.sender.lanes(pair.endpoint).unwrap();
    assert!(
        !lanes.is_empty()
            && lanes
                .iter()
                .all(|lane| (lane.transport(), lane.device()) == ("tcp", "lo"))
    );
}

#[test]
fn eager_messages_arrive_whole() {
    for mut pair in Pair::on_each_transport() {
        for len in [0, 1, 32, 100, 8192, 8300, 300_000] {
            pair.send(pattern(len).into(), Protocol::Eager);
            pair.run(|pair| !pair.received.messages.is_empty());
            assert_eq!(
                pair.received.messages.remove(0),
                (b"head".to_vec(), pattern(len))
            );
        }
    }
}

#[test]
fn queued_inline_buffers_stay_valid() {
    for mut pair in Pair::on_each_transport() {
        let posted = Vec::from_iter(
            (0..5000u32).map(|n| pair.send(n.to_le_bytes().into(), Protocol::Eager)),
        );
        let pending = posted
            .iter()
            .filter(|&&posted| posted == Posted::Pending)
            .count();
        pair.run(|pair| {
            pair.received.messages.len() == 5000 && pair.sent.completed.len() >= pending
        });
        let mut numbers = Vec::from_iter(
            pair.received
                .messages
                .iter()
                .map(|(_, data)| u32::from_le_bytes(data[..].try_into().unwrap())),
        );
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..5000));
    }
}

#[test]
fn try_send_sends_at_once_or_not_at_all() {
    let mut pair = Pair::new(&shared_memory());
    assert_eq!(
        pair.sender.try_send(pair.endpoint, ID, b"", &[0; 5000]),
        Ok(false)
    );
    let sent = (0..1000)
        .take_while(|_| pair.sender.try_send(pair.endpoint, ID, b"h", b"d").unwrap())
        .count();
    assert!((1..1000).contains(&sent), "{sent}");
    pair.run(|pair| pair.received.messages.len() == sent);
    assert!(
        pair.received
            .messages
            .iter()
            .all(|(header, data)| header == b"h" && data == b"d")
    );
}

#[test]
fn rendezvous_fills_one_target_or_several() {
    for mut pair in Pair::on_each_transport() {
        for (len, cut) in [(1, 0), (70_000, 0), (3_000_001, 0), (70_000, 12_345)] {
            let offer = pair.offer(pattern(len).into());
            let whole = landing(offer.size());
            let targets = if cut == 0 {
                vec![whole.clone()]
            } else {
                vec![whole.slice(..cut), whole.slice(cut..)]
            };
            if pair.receiver.receive(offer, targets, 2).unwrap() == Posted::Pending {
                pair.run(|pair| {
                    pair.received
                        .completed
                        .pop()
                        .inspect(|done| assert_eq!(done, &(2, Ok(()))))
                        .is_some()
                });
            }
            assert_eq!(whole.seal().unwrap().bytes().unwrap(), pattern(len));
            pair.run(|pair| {
                pair.sent
                    .completed
                    .pop()
                    .inspect(|done| assert_eq!(done, &(1, Ok(()))))
                    .is_some()
            });
        }
    }
}

#[test]
fn declined_offer_frees_the_sender_and_is_then_stale() {
    for mut pair in Pair::on_each_transport() {
        let offer = pair.offer(pattern(50_000).into());
        let error = pair
            .receiver
            .receive(offer, vec![landing(10)], 2)
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "the receive buffer has 10 bytes, but the data has 50000"
        );
        assert_eq!(
            pair.sender.receive(offer, vec![landing(50_000)], 2),
            Err(Error::Stale("offer"))
        );
        pair.receiver.decline(offer);
        pair.receiver.decline(offer);
        pair.run(|pair| !pair.sent.completed.is_empty());
        assert_eq!(
            pair.receiver.receive(offer, vec![landing(50_000)], 2),
            Err(Error::Stale("offer"))
        );
    }
}

#[test]
fn unfinished_send_is_parked_when_its_worker_is_destroyed() {
    for mut pair in Pair::on_each_transport() {
        let owner: Arc<[u8]> = pattern(50_000).into();
        pair.offer(Frozen::from_owner(owner.clone()).try_into().unwrap());
        let parked = pair.sender.destroy();
        assert_eq!((parked.size(), Arc::strong_count(&owner)), (50_000, 2));
        drop((pair.receiver, parked));
        assert_eq!(Arc::strong_count(&owner), 1);
    }
}

#[test]
fn parked_bytes_stay_where_the_peer_was_told_however_few() {
    let mut pair = Pair::new(&shared_memory());
    let offer = pair.offer("so few that they go inline".into());
    let parked = pair.sender.destroy();
    // Whatever the worker has freed is used again.
    let _litter = Vec::from_iter((0..4000).map(|at| vec![0xee_u8; 16 + at % 400]));
    let (target, mut seen) = (landing(offer.size()), Seen::default());
    let posted = pair.receiver.receive(offer, vec![target.clone()], 2);
    until(|| {
        pair.receiver.progress(|event| seen.record(event));
        posted == Ok(Posted::Done) || !seen.completed.is_empty()
    });
    let mut bytes = vec![0; parked.size()];
    target.copy_out(0, &mut bytes).unwrap();
    assert_eq!(bytes, b"so few that they go inline");
}

#[test]
fn peer_failure_reaches_the_endpoint_and_its_requests() {
    let mut pair = Pair::new(&tcp());
    pair.sender
        .send(
            pair.endpoint,
            ID,
            Buffer::new(),
            pattern(50_000).into(),
            Protocol::Rendezvous,
            5,
        )
        .unwrap();
    let Pair {
        mut sender,
        receiver,
        endpoint,
        mut sent,
        ..
    } = pair;
    drop(receiver);
    until(|| {
        sender.progress(|event| sent.record(event));
        !sent.failed.is_empty() && sent.completed.iter().any(|done| done.0 == 5)
    });
    assert_eq!(sent.failed, [endpoint]);
    assert!(
        sent.completed
            .iter()
            .any(|done| done.0 == 5 && done.1.is_err())
    );
    assert!(
        sender
            .try_send(endpoint, ID, b"", b"")
            .unwrap_err()
            .status()
            .is_some()
    );
}

#[test]
fn armed_descriptor_becomes_readable_on_a_message() {
    for mut pair in Pair::on_each_transport() {
        let readable = |worker: &Worker, tv_sec| {
            poll(
                &mut [PollFd::new(worker, PollFlags::IN)],
                Some(&Timespec { tv_sec, tv_nsec: 0 }),
            )
            .unwrap()
                == 1
        };
        pair.run(|pair| pair.receiver.arm().unwrap() && !readable(&pair.receiver, 0));
        pair.send("wake".into(), Protocol::Eager);
        pair.sender.progress(|_| {});
        assert!(readable(&pair.receiver, 30));
    }
}

#[test]
fn panic_in_a_handler_skips_c_and_loses_no_later_message() {
    let mut pair = Pair::new(&shared_memory());
    for text in ["first", "second"] {
        pair.send(text.into(), Protocol::Eager);
    }
    let panic = catch_unwind(AssertUnwindSafe(|| {
        until(|| pair.receiver.progress(|_| panic!("mine")) && pair.sent.failed.len() == 1)
    }));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"mine"));
    pair.run(|pair| !pair.received.messages.is_empty());
    assert_eq!(pair.received.messages[0].1, b"second");
}

#[test]
fn misuse_is_an_error() {
    let mut pair = Pair::new(&shared_memory());
    let Pair {
        sender,
        receiver,
        endpoint,
        ..
    } = &mut pair;
    assert_eq!(
        sender.try_send(*endpoint, ID + 1, b"", b""),
        Err(Error::MessageId(ID + 1))
    );
    let header = vec![0; sender.max_header() + 1];
    assert!(matches!(
        sender.try_send(*endpoint, ID, &header, b""),
        Err(Error::HeaderTooLong { .. })
    ));
    assert_eq!(
        receiver.try_send(*endpoint, ID, b"", b""),
        Err(Error::Stale("endpoint"))
    );
    sender.close(*endpoint);
    assert_eq!(
        sender.try_send(*endpoint, ID, b"", b""),
        Err(Error::Stale("endpoint"))
    );
    // SAFETY: UCX does not take the value.
    let error = unsafe { Context::builder().set("RNDV_SCHEME", "sideways") }
        .build()
        .unwrap_err();
    assert_eq!(error, Error::Setting("RNDV_SCHEME=sideways".into()));
}

#[test]
fn unreachable_peer_is_explained() {
    let far = Worker::new(&tcp(), ID..=ID).unwrap();
    let error = Worker::new(&shared_memory(), ID..=ID)
        .unwrap()
        .connect(&far.address().unwrap())
        .unwrap_err();
    assert!(
        error.to_string().contains("no active messages transport"),
        "{error}"
    );
}

#[test]
fn damaged_address_never_reaches_ucx() {
    let bytes = Worker::new(&shared_memory(), ID..=ID)
        .unwrap()
        .address()
        .unwrap()
        .to_bytes();
    let problem = |bytes: &[u8]| {
        // SAFETY: no result is connected to.
        unsafe { WorkerAddress::from_bytes(bytes) }
            .unwrap_err()
            .problem()
    };
    for at in 4..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x40;
        assert_eq!(problem(&damaged), Problem::Damaged);
        assert_eq!(problem(&bytes[..at]), Problem::Cut);
    }
}

#[test]
fn worker_can_end_with_thousands_of_copies_to_make() {
    const SIZE: usize = 20_000;
    let mut pair = Pair::new(&shared_memory());
    let data = Buffer::from(pattern(SIZE));
    let offers = Vec::from_iter((0..3000).map(|_| pair.offer(data.clone())));
    let landing = landing(SIZE);
    for offer in offers {
        let posted = pair.receiver.receive(offer, vec![landing.clone()], 0);
        assert_eq!(posted, Ok(Posted::Pending));
    }
    drop(pair.receiver);
    assert_eq!(landing.seal().unwrap().bytes().unwrap(), &data[..]);
}
