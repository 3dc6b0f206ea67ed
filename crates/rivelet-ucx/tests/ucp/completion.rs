//! The three ways to learn that a request has ended.

use std::fmt::Debug;
use std::sync::{Arc, mpsc};

use rivelet_ucx::{Atomic, Endpoint, EndpointOptions, Outgoing, Request, Status};

use crate::endpoints::ANY_PORT;
use crate::support::{EXACT, Finish, ID, LONG, PATIENCE, Pair, pattern, shared_memory, tcp};

#[derive(Clone, Copy)]
enum Way {
    Blocking,
    Callback,
    PlainExecutor,
    Tokio,
}

const WAYS: [Way; 4] = [Way::Blocking, Way::Callback, Way::PlainExecutor, Way::Tokio];

impl Way {
    fn finish<T: Debug + Send + 'static>(self, request: Request<T>) -> T {
        match self {
            Self::Blocking => request.wait(),
            Self::Callback => {
                let (results, result) = mpsc::channel();
                request.on_complete(move |result| results.send(result).unwrap());
                result.recv_timeout(PATIENCE).unwrap()
            }
            Self::PlainExecutor => futures_executor::block_on(request),
            Self::Tokio => {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_io()
                    .build()
                    .unwrap();
                runtime.block_on(runtime.spawn(request)).unwrap()
            }
        }
        .unwrap()
    }
}

#[test]
fn every_operation_finishes_in_every_way() {
    for (way, context) in WAYS
        .into_iter()
        .flat_map(|way| [shared_memory, tcp].map(|context| (way, context)))
    {
        let Pair {
            context,
            near,
            far,
            to_far,
            to_near,
        } = Pair::for_atomics(context);
        let data = pattern(LONG);

        let receive = far.recv_tagged(1, EXACT, vec![0; LONG]);
        way.finish(to_far.send_tagged(1, data.clone()));
        assert!(way.finish(receive).into_bytes() == data);
        let _send = to_far.send_tagged(2, data.clone());
        assert_eq!(way.finish(far.probe_tagged(0, 0)), (2, LONG));
        let claim = way.finish(far.claim_tagged(0, 0));
        assert!(way.finish(claim.recv(vec![0; LONG])).into_bytes() == data);

        way.finish(to_far.send_stream(data.clone()));
        assert!(
            way.finish(to_near.recv_stream_all(vec![0; LONG]))
                .into_bytes()
                == data
        );
        way.finish(to_far.send_message(Outgoing::new(ID, "head", "")));
        assert_eq!(way.finish(far.recv_message()).header(), b"head");

        let memory = context.allocate(LONG).unwrap();
        let remote = to_far.unpack(&memory.key().unwrap()).unwrap();
        way.finish(remote.put(0, data.clone()));
        way.finish(to_far.flush());
        assert!(way.finish(remote.get(0, vec![0; LONG])) == data);
        assert_eq!(
            way.finish(remote.atomic(0, Atomic::Swap(0u32)))
                .to_ne_bytes(),
            [0, 1, 2, 3]
        );
        way.finish(near.flush());
        way.finish(to_far.close());
    }
}

#[test]
fn connection_request_arrives_in_every_way() {
    let Pair { near, far, .. } = Pair::new(tcp);
    for way in WAYS {
        let listener = far.listen(ANY_PORT).unwrap();
        let _caller = near
            .dial(listener.local_addr(), EndpointOptions::new())
            .unwrap();
        assert!(way.finish(listener.next_request()).peer_addr().is_some());
    }
}

#[test]
fn panic_in_a_callback_harms_nothing_else() {
    for pair in Pair::each() {
        let (started, has_started) = mpsc::channel();
        pair.far
            .recv_tagged(1, EXACT, vec![0])
            .on_complete(move |_| {
                started.send(()).unwrap();
                panic!("this panic is the test's own");
            });
        pair.to_far.send_tagged(1, "x").done();
        has_started.recv_timeout(PATIENCE).unwrap();
        // Only the thread that ran the callback can finish these.
        let _send = pair.to_far.send_tagged(2, "y");
        assert_eq!(
            Way::Callback
                .finish(pair.far.recv_tagged(2, EXACT, vec![0]))
                .into_bytes(),
            b"y"
        );
    }
}

#[test]
fn callback_can_start_the_next_receive_without_growing_the_stack() {
    const COUNT: usize = 20_000;
    fn read(endpoint: Arc<Endpoint>, mut so_far: Vec<u8>, finished: mpsc::Sender<Vec<u8>>) {
        if so_far.len() == COUNT {
            return finished.send(so_far).unwrap();
        }
        endpoint.recv_stream(vec![0]).on_complete(move |received| {
            so_far.extend(received.unwrap().into_bytes());
            read(endpoint, so_far, finished);
        });
    }
    let pair = Pair::new(shared_memory);
    pair.to_far.send_stream(pattern(COUNT)).done();
    let (finished, result) = mpsc::channel();
    read(Arc::new(pair.to_near), Vec::new(), finished);
    assert!(result.recv_timeout(PATIENCE).unwrap() == pattern(COUNT));
}

#[test]
fn stream_callbacks_are_served_in_order() {
    let pair = Pair::new(shared_memory);
    let (results, result) = mpsc::channel();
    for len in [4, 1] {
        let results = results.clone();
        pair.to_near
            .recv_stream_all(vec![0; len])
            .on_complete(move |received| results.send(received.unwrap().into_bytes()).unwrap());
    }
    pair.to_far.send_stream("ab").done();
    drop(pair.to_near.failure().pending());
    pair.to_far.send_stream("cde").done();
    let mut parts = [(); 2].map(|()| result.recv_timeout(PATIENCE).unwrap());
    parts.sort();
    assert_eq!(parts, [&b"abcd"[..], b"e"]);
}

#[test]
fn callback_runs_when_what_it_waits_on_is_dropped() {
    fn report<T: Send + 'static>(request: Request<T>, results: &mpsc::Sender<Option<Status>>) {
        let results = results.clone();
        request.on_complete(move |result| {
            results
                .send(result.err().and_then(|error| error.status()))
                .unwrap()
        });
    }
    let (results, result) = mpsc::channel();
    let pair = Pair::new(tcp);
    let listener = pair.near.listen(ANY_PORT).unwrap();
    report(pair.near.recv_tagged(0, 0, vec![0]), &results);
    report(pair.near.probe_tagged(0, 0), &results);
    report(pair.near.recv_message(), &results);
    report(pair.to_far.recv_stream(vec![0]), &results);
    report(pair.to_far.send_tagged(1, pattern(LONG)), &results);
    report(listener.next_request(), &results);
    drop((pair.near, pair.to_far, listener));
    for _ in 0..6 {
        assert_eq!(result.recv_timeout(PATIENCE), Ok(Some(Status::CANCELED)));
    }
}

#[test]
fn threads_share_an_endpoint() {
    for pair in Pair::each() {
        std::thread::scope(|scope| {
            for tag in 0..4 {
                let pair = &pair;
                scope.spawn(move || {
                    for len in (0..60_000).step_by(3001) {
                        let send = pair.to_far.send_tagged(tag, pattern(len));
                        assert!(
                            pair.far
                                .recv_tagged(tag, EXACT, vec![0; len])
                                .done()
                                .into_bytes()
                                == pattern(len)
                        );
                        send.done();
                    }
                });
            }
        });
    }
}
