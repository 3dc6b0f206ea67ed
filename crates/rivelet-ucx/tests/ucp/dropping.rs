//! Dropping every kind of operation before it completes. `cargo xtask interop valgrind` runs
//! these, with all the others, under Valgrind.

use std::any::Any;

use rivelet_ucx::Region;
use rivelet_ucx::{Atomic, Body, EndpointOptions, ErrorHandling, Memory, Outgoing, Protocol};

use crate::endpoints::{ANY_PORT, dialled};
use crate::support::{
    EXACT, Finish, ID, LONG, Ledger, Pair, pattern, shared_memory, tcp, until, worker,
};

/// Starts one of every operation. Returns their requests, and the handles that they came from.
fn start_everything(pair: &Pair, memory: Option<&Memory>, ledger: &Ledger) -> Vec<Box<dyn Any>> {
    let Pair {
        near, far, to_far, ..
    } = pair;
    let message =
        |protocol| Outgoing::new(ID, ledger.source(50), ledger.source(LONG)).protocol(protocol);
    let parts = || vec![ledger.source(9), ledger.source(LONG)];

    let mut all: Vec<Box<dyn Any>> = vec![
        Box::new(to_far.send_tagged(1, ledger.source(LONG))),
        Box::new(to_far.send_message(message(Protocol::Rendezvous))),
    ];
    let Body::Rendezvous(offer) = far.recv_message().done().into_body() else {
        panic!("the message was eager");
    };
    let claim = far.claim_tagged(1, EXACT).done();
    macro_rules! keep {
        ($($thing:expr),* $(,)?) => { $(all.push(Box::new($thing));)* };
    }
    keep!(
        offer.recv(ledger.target(LONG)),
        claim.recv(ledger.target(LONG)),
        far.recv_tagged(2, EXACT, ledger.target(LONG)),
        to_far.send_tagged_vectored(2, parts()),
        to_far.send_tagged(3, ledger.source(LONG)),
        to_far.send_tagged(4, ledger.source(20_000)),
        to_far.send_message(message(Protocol::Eager)),
        to_far.send_message(message(Protocol::Rendezvous)),
        to_far.send_stream(ledger.source(LONG)),
        to_far.send_stream_vectored(parts()),
        near.recv_tagged(5, EXACT, vec![ledger.target(9), ledger.target(LONG)]),
        near.probe_tagged(6, EXACT),
        near.claim_tagged(6, EXACT),
        near.recv_message(),
        to_far.recv_stream(ledger.target(9)),
        to_far.recv_stream_all(ledger.target(LONG)),
        to_far.failure(),
        offer,
        claim,
    );
    if let Some(memory) = memory {
        let remote = to_far.unpack(&memory.key().unwrap()).unwrap();
        remote
            .get_implicit(0, ledger.target(LONG).expose())
            .unwrap();
        remote.put_implicit(0, ledger.source(LONG)).unwrap();
        keep!(
            remote.get(0, ledger.target(LONG)),
            remote.put(0, ledger.source(LONG)),
            remote.atomic(0, Atomic::Add(1u64)),
            remote.atomic(0, Atomic::Xor(1u32)),
            remote,
        );
    }
    keep!(to_far.flush(), near.flush());
    all
}

/// It is not on the ledger, because memory that has a key outlives everything.
fn map(pair: &Pair, len: usize) -> Memory {
    pair.context
        .map(Region::zeroed(len).into_piece().expose())
        .unwrap()
}

fn pairs() -> impl Iterator<Item = Pair> {
    Pair::each().chain(std::iter::once_with(|| dialled(tcp)))
}

#[test]
fn dropped_operations_go_on_with_their_own_bytes() {
    for pair in pairs() {
        let ledger = Ledger::default();
        let memory = map(&pair, LONG);
        drop(start_everything(&pair, Some(&memory), &ledger));

        let mut expected = [pattern(LONG), pattern(9), pattern(LONG)].concat();
        assert!(
            pair.to_near
                .recv_stream_all(vec![0; expected.len()])
                .done()
                .into_bytes()
                == expected
        );
        assert!(
            pair.far
                .recv_tagged(3, EXACT, vec![0; LONG])
                .done()
                .into_bytes()
                == pattern(LONG)
        );
        pair.to_far.flush().done();
        expected.truncate(LONG);
        memory.copy_out(0, &mut expected).unwrap();
        assert!(expected[8..] == pattern(LONG)[8..]);

        drop((pair, memory));
        until(|| ledger.alive() == 0);
    }
}

#[test]
fn handles_can_be_dropped_in_any_order_under_unfinished_operations() {
    // Remote memory changes how an endpoint is closed.
    for (turn, with_memory) in (0..6).flat_map(|turn| [(turn, false), (turn, true)]) {
        for pair in pairs() {
            let ledger = Ledger::default();
            let memory = map(&pair, LONG);
            let requests = start_everything(&pair, with_memory.then_some(&memory), &ledger);
            let Pair {
                context,
                near,
                far,
                to_far,
                to_near,
            } = pair;
            let mut all: [Box<dyn Any>; 6] = [
                Box::new(requests),
                Box::new((context, memory)),
                Box::new(near),
                if turn % 2 == 0 {
                    Box::new(to_far)
                } else {
                    Box::new(to_far.close())
                },
                Box::new(far),
                Box::new(to_near),
            ];
            all.rotate_left(turn);
            drop(all);
            until(|| ledger.alive() == 0);
        }
    }
}

#[test]
fn endpoint_without_error_handling_can_be_dropped_under_a_send() {
    let options = EndpointOptions::new().error_handling(ErrorHandling::None);
    for context in [shared_memory, tcp] {
        let (pair, ledger) = (Pair::with(context, &worker(), &options), Ledger::default());
        let send = pair.to_far.send_tagged(1, ledger.source(LONG));
        pair.far.probe_tagged(1, EXACT).done();
        drop(pair);
        assert!(send.error().status().is_some());
        until(|| ledger.alive() == 0);
    }
}

#[test]
fn dropped_atomic_operation_still_happens() {
    for pair in [shared_memory, tcp].map(Pair::for_atomics) {
        let memory = map(&pair, 8);
        let remote = pair.to_far.unpack(&memory.key().unwrap()).unwrap();
        (0..200).for_each(|_| drop(remote.atomic(0, Atomic::Add(1u64))));
        drop(remote);
        pair.to_far.flush().done();
        let mut word = [0; 8];
        memory.copy_out(0, &mut word).unwrap();
        assert_eq!(u64::from_ne_bytes(word), 200);
    }
}

#[test]
fn connecting_can_be_dropped_at_each_step() {
    for steps in 0..3 {
        let (pair, ledger) = (Pair::new(tcp), Ledger::default());
        let listener = pair.far.listen(ANY_PORT).unwrap();
        drop(listener.next_request().pending());
        let caller = pair
            .near
            .dial(listener.local_addr(), EndpointOptions::new())
            .unwrap();
        drop(caller.send_stream(ledger.source(LONG)));
        let request = (steps > 0).then(|| listener.next_request().done());
        let accepted = request
            .filter(|_| steps > 1)
            .map(|request| request.accept(EndpointOptions::new()));
        drop((caller, listener, accepted, pair));
        until(|| ledger.alive() == 0);
    }
}
