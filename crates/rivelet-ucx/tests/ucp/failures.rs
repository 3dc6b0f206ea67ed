//! A peer that goes away, and a caller that asks for too much.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::thread;

use rivelet_ucx::{Atomic, EndpointOptions, Error, Outgoing, WorkerAddress};

use crate::endpoints::{ANY_PORT, dialled};
use crate::support::{
    Finish, ID, LONG, Ledger, PATIENCE, Pair, greet, pattern, shared_memory, tcp, until, worker,
};

#[test]
fn peers_failure_reaches_every_operation_of_its_endpoint_and_no_other() {
    for pair in [Pair::new(tcp), dialled(tcp)] {
        let Pair {
            context,
            near,
            far,
            to_far,
            to_near,
        } = pair;
        let other = worker().build(&context).unwrap();
        let to_other = near
            .connect(&other.address().unwrap(), EndpointOptions::new())
            .unwrap();
        let from_other = other
            .connect(&near.address().unwrap(), EndpointOptions::new())
            .unwrap();
        let memory = context.allocate(8).unwrap();
        let remote = to_far.unpack(&memory.key().unwrap()).unwrap();

        let send = to_far.send_tagged(1, pattern(LONG));
        let receive = to_far.recv_stream(vec![0]);
        far.probe_tagged(0, 0).done();
        drop((far, to_near));
        let failure = to_far.failure().error();
        assert!(failure.status().is_some() && send.error().status().is_some());
        for error in [
            receive.error(),
            to_far.send_tagged(1, "").error(),
            to_far.send_stream("x").error(),
            to_far.send_message(Outgoing::new(ID, "", "")).error(),
            remote.put(0, [1]).error(),
            remote.put_implicit(0, [1]).unwrap_err(),
            remote.get(0, vec![0]).error(),
            remote.atomic(0, Atomic::Add(1u64)).error(),
            to_far.flush().error(),
            to_far.close().error(),
        ] {
            assert_eq!(error, failure);
        }
        greet(&to_other, &from_other);
    }
}

#[test]
fn process_that_dies_fails_its_endpoint_on_shared_memory() {
    const VICTIM: &str = "RIVELET_TEST_VICTIM";
    let worker = worker().build(&shared_memory()).unwrap();
    if std::env::var_os(VICTIM).is_some() {
        let mut address = Vec::new();
        std::io::stdin().read_to_end(&mut address).unwrap();
        let endpoint = worker
            .connect(
                // SAFETY: the other process of this test wrote it.
                &unsafe { WorkerAddress::from_bytes(&address) }.unwrap(),
                EndpointOptions::new(),
            )
            .unwrap();
        endpoint
            .send_tagged(0, worker.address().unwrap().to_bytes())
            .done();
        return drop(endpoint.failure().wait_timeout(PATIENCE));
    }

    let mut victim = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(VICTIM, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    victim
        .stdin
        .take()
        .unwrap()
        .write_all(&worker.address().unwrap().to_bytes())
        .unwrap();
    let address = worker.recv_tagged(0, 0, vec![0; 4096]).done().into_bytes();
    let endpoint = worker
        .connect(
            // SAFETY: the other process of this test wrote it.
            &unsafe { WorkerAddress::from_bytes(&address) }.unwrap(),
            EndpointOptions::new(),
        )
        .unwrap();
    let send = endpoint.send_tagged(1, pattern(LONG));
    endpoint.flush().done();
    victim.kill().unwrap();
    victim.wait().unwrap();
    for error in [send.error(), endpoint.failure().error()] {
        assert!(error.status().is_some(), "{error}");
    }
}

#[test]
fn dialling_a_port_that_nobody_listens_on_fails() {
    let pair = Pair::new(tcp);
    // Bound and not listening, so that nothing else can take the port.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&ANY_PORT.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let result = pair
        .near
        .dial(address, EndpointOptions::new())
        .and_then(|endpoint| endpoint.flush().ended());
    assert!(result.unwrap_err().status().is_some());
}

#[test]
fn buffers_of_failed_sends_are_parked_up_to_the_limit() {
    let (context, ledger) = (shared_memory(), Ledger::default());
    let [near, far] = [(); 2].map(|()| worker().queue_limit(2 * LONG).build(&context).unwrap());
    for tag in 0..5 {
        let endpoint = near
            .connect(&far.address().unwrap(), EndpointOptions::new())
            .unwrap();
        let _send = endpoint.send_tagged(tag, ledger.source(LONG));
        far.probe_tagged(tag, u64::MAX).done();
    }
    until(|| ledger.alive() == 2);
    drop(near);
    until(|| ledger.alive() == 0);
}

#[test]
fn unfinished_requests_have_a_limit() {
    let pair = Pair::new(shared_memory);
    let receive = |tag| pair.far.recv_tagged(tag, u64::MAX, Vec::<u8>::new());
    let mut waiting = Vec::from_iter((0..65_536).map(receive));
    assert_eq!(receive(0).error(), Error::TooManyRequests(65_536));
    pair.to_far.send_tagged(0, "").done();
    waiting.remove(0).done();
    drop(receive(0).pending());
}
