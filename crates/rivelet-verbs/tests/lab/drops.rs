//! Dropping and leaking everything, in many orders, while a peer keeps the device busy.
//!
//! "Freeing" a buffer here poisons it and keeps it. So a late write shows as damaged poison, and a
//! late read as poison in the peer's hands.

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rivelet_verbs::{
    Access, AsyncQueue, CompletionQueue, Domain, Kind, PairOptions, Region, Work, pinned_bytes,
};

use crate::fixture::{connected_on, device, shell};

const LEN: usize = 96 << 10;
const POISON: u8 = 0xdd;

type Graveyard = Arc<Mutex<Vec<Vec<u8>>>>;

struct Watched(Vec<u8>, Graveyard);

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.0.fill(POISON);
        self.1.lock().unwrap().push(std::mem::take(&mut self.0));
    }
}

#[test]
fn nothing_is_freed_while_the_device_can_touch_it() {
    let options = PairOptions::reliable()
        .ack_timeout(Duration::from_millis(16))
        .retries(1);
    let (clean, mut freed, mut interrupted) = (vec![POISON; LEN], 0, 0);
    for seed in 0..60 {
        let (mut random, graveyard) = (fastrand::Rng::with_seed(seed), Graveyard::default());
        let watched = || Region::new(Watched(vec![1; LEN], graveyard.clone()));
        let (ours, mut peer) = connected_on(&device(), options);
        let (id, domain) = (ours.id, ours.queue.domain().clone());
        let memory = || domain.register(watched()).unwrap();
        let driven = AsyncQueue::new(ours.queue).unwrap();

        let theirs = peer
            .queue
            .domain()
            .open(vec![2; LEN], Access::READ)
            .unwrap();
        let open = domain.open(watched(), Access::WRITE).unwrap();
        let (readable, read_grant) = driven.grant(id, memory(), Access::READ).unwrap();
        let (writable, write_grant) = driven.grant(id, memory(), Access::WRITE).unwrap();
        peer.post_receive(1);
        peer.post_receive(LEN);
        let receive = driven.receive(id, memory()).unwrap();
        drop(driven.post(id, Work::send(&b""[..])).unwrap());
        peer.expect(Kind::Receive);

        let mut theirs_to_post = vec![Work::send(peer.zeros(LEN))];
        for _ in 0..2 {
            theirs_to_post.extend([
                Work::read(peer.zeros(LEN), readable),
                Work::write(peer.zeros(LEN), writable),
                Work::write(peer.zeros(LEN), open.remote()),
            ]);
        }
        random.shuffle(&mut theirs_to_post);
        let (outgoing, target) = (memory(), memory());
        let send = driven.post(id, Work::send(outgoing)).unwrap();
        let read = driven
            .post(id, Work::read(target, theirs.remote()))
            .unwrap();
        let (closer, revoker) = (driven.clone(), driven.clone());
        let revoke = OnDrop(move || {
            revoker.with(|queue| {
                queue
                    .pair(id)
                    .map(|mut pair| pair.revoke(writable.key).map(|()| pair.submit()))
            })
        });
        let close = OnDrop(move || closer.with(|queue| queue.pair(id).map(|pair| pair.close())));
        let mut things: Vec<Box<dyn Any>> = vec![
            Box::new(open),
            Box::new(read_grant),
            Box::new(write_grant),
            Box::new(receive),
            Box::new(send),
            Box::new(read),
            Box::new(driven),
            Box::new(domain),
            Box::new(revoke),
            Box::new(close),
        ];
        random.shuffle(&mut things);
        for thing in things {
            // A pair that has stopped refuses the work.
            let _ = theirs_to_post.pop().map(|work| peer.pair().post(work));
            // Each leak keeps pinned memory and perhaps a thread, so there are few.
            if random.u8(..40) == 0 {
                std::mem::forget(thing)
            } else {
                drop(thing)
            }
        }

        let mut seen = Vec::from_iter(std::iter::from_fn(|| {
            peer.queue.wait(Duration::from_millis(40))
        }));
        peer.pair().close();
        seen.extend(std::iter::from_fn(|| peer.queue.poll()));
        interrupted += seen
            .iter()
            .filter(|done| done.kind != Kind::Stopped && done.result.is_err())
            .count();
        for buffer in seen.iter().flat_map(|done| done.buffers.iter()) {
            assert!(
                !buffer.bytes().unwrap().contains(&POISON),
                "seed {seed}: freed memory was read"
            );
        }
        let graveyard = graveyard.lock().unwrap();
        assert!(
            graveyard.iter().all(|bytes| *bytes == clean),
            "seed {seed}: freed memory was written"
        );
        freed += graveyard.len();
    }
    assert!(
        freed > 300 && interrupted > 60,
        "the test missed its aim: {freed} freed, {interrupted} interrupted"
    );
}

struct OnDrop<T, F: FnMut() -> T>(F);

impl<T, F: FnMut() -> T> Drop for OnDrop<T, F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn work_goes_on_after_its_future_is_dropped() {
    let (ours, mut peer) = connected_on(&device(), PairOptions::reliable());
    let (graveyard, domain) = (Graveyard::default(), ours.queue.domain().clone());
    let driven = AsyncQueue::new(ours.queue).unwrap();
    for round in 0..20 {
        peer.post_receive(LEN);
        let memory = domain
            .register(Region::new(Watched(vec![round; LEN], graveyard.clone())))
            .unwrap();
        let mut sending = driven.post(ours.id, Work::send(memory)).unwrap();
        if round > 0 {
            sending.wait_timeout(Duration::from_micros(u64::from(round) * 100));
        }
        drop(sending);
        assert!(peer.expect(Kind::Receive).buffers[0].bytes().unwrap() == vec![round; LEN]);
    }
    crate::fixture::eventually(|| (graveyard.lock().unwrap().len() == 20).then_some(()));
}

#[test]
fn unpinning_waits_for_the_unlock_unless_peers_have_rights() {
    // Other tests' threads change the count of pinned bytes.
    if std::env::var_os("IS_ALONE").is_none() {
        let program = std::env::current_exe().unwrap();
        let report = shell(&format!("IS_ALONE=1 {program:?} unpinning_waits"));
        return assert!(report.contains("1 passed"), "{report}");
    }
    /// Records how much was pinned when it was freed.
    struct Counted(Vec<u8>, Arc<Mutex<Option<u64>>>);

    impl AsMut<[u8]> for Counted {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            *self.1.lock().unwrap() = Some(pinned_bytes());
        }
    }

    let queue = CompletionQueue::new(&Domain::new(&device()).unwrap(), 16).unwrap();
    let driven = AsyncQueue::new(queue).unwrap();
    let (domain, pinned_at_free) = (Domain::new(&device()).unwrap(), Arc::default());
    let memory = Region::new(Counted(vec![0; LEN], Arc::clone(&pinned_at_free)));
    let registered = domain.register(memory).unwrap();
    let registered_bytes = pinned_bytes();
    let open = domain.open(vec![0; LEN], Access::WRITE).unwrap();
    let under_lock = |_: &mut CompletionQueue| {
        drop((domain, registered, open));
        assert_eq!(pinned_bytes(), registered_bytes);
    };
    driven.with(under_lock).unwrap();
    assert_eq!(*pinned_at_free.lock().unwrap(), Some(0));
}
