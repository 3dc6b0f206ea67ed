//! The drive loop, over a source that signals its descriptor only when it was armed, as fabrics do.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rivelet_core::drive::{Arm, Driver, Operation, Signal, Source, Sweep, Unusable, Wait};
use rivelet_core::{Buffer, Frozen};
use rustix::event::{EventfdFlags, eventfd};

const PATIENCE: Duration = Duration::from_secs(30);
const LANES: usize = 8;

/// The far side of the source.
struct Fabric {
    /// Arrivals by lane, and whether the next one should signal.
    inbox: Mutex<(VecDeque<usize>, bool)>,
    fd: OwnedFd,
    polls: AtomicUsize,
}

impl Fabric {
    fn deliver(&self, lane: usize) {
        let mut inbox = self.inbox.lock();
        inbox.0.push_back(lane);
        if std::mem::take(&mut inbox.1) {
            rustix::io::write(&self.fd, &1u64.to_ne_bytes()).unwrap();
        }
    }
}

struct Mailbox {
    fabric: Arc<Fabric>,
    lanes: [(usize, Signal); LANES],
    /// An arrival that no descriptor will announce.
    timer: Option<Instant>,
    is_broken: bool,
}

impl Source for Mailbox {
    fn poll(&mut self, sweep: Sweep) -> bool {
        self.fabric.polls.fetch_add(1, SeqCst);
        let is_in_background = thread::current().name() == Some("test");
        assert!(!(self.is_broken && is_in_background), "it is broken");
        let due = sweep == Sweep::All && self.timer.take_if(|at| *at <= Instant::now()).is_some();
        let arrival = if due {
            Some(0)
        } else {
            self.fabric.inbox.lock().0.pop_front()
        };
        arrival
            .inspect(|&lane| {
                self.lanes[lane].0 += 1;
                self.lanes[lane].1.notify();
            })
            .is_some()
    }

    fn arm(&mut self) -> Arm {
        let mut inbox = self.fabric.inbox.lock();
        let _ = rustix::io::read(&self.fabric.fd, &mut [0; 8]);
        inbox.1 = inbox.0.is_empty();
        if inbox.1 {
            Arm::Sleep(self.timer)
        } else {
            Arm::Ready
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fabric.fd.as_fd()
    }

    fn is_settled(&self) -> bool {
        self.timer.is_none()
    }
}

struct Take(usize);

impl Operation for Take {
    type Source = Mailbox;
    type Handle = Driver<Mailbox>;
    type Output = ();

    fn attempt(&mut self, _: &Self::Handle, mailbox: &mut Mailbox) -> Option<()> {
        let count = &mut mailbox.lanes[self.0].0;
        count.checked_sub(1).map(|left| *count = left)
    }

    fn signal<'a>(&self, _: &Self::Handle, mailbox: &'a mut Mailbox) -> Option<&'a mut Signal> {
        Some(&mut mailbox.lanes[self.0].1)
    }

    fn fail(&mut self, _: Unusable) -> Self::Output {
        unreachable!("only `Watch` meets a panic")
    }
}

fn start(spin: Duration) -> (Driver<Mailbox>, Arc<Fabric>) {
    let fd = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    let fabric = Arc::new(Fabric {
        inbox: Mutex::default(),
        fd,
        polls: 0.into(),
    });
    let mailbox = Mailbox {
        fabric: fabric.clone(),
        lanes: Default::default(),
        timer: None,
        is_broken: false,
    };
    (Driver::spawn("test", mailbox, spin).unwrap(), fabric)
}

fn take(driver: &Driver<Mailbox>, lane: usize) -> Wait<Take> {
    Wait::new(driver.clone(), Take(lane))
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

#[test]
fn background_thread_drives_when_nobody_waits() {
    let (driver, fabric) = start(Duration::ZERO);
    fabric.deliver(3);
    eventually("the arrival is taken in", || {
        driver.peek(|mailbox| mailbox.lanes[3].0).unwrap() == 1
    });
}

#[test]
fn idle_source_is_not_polled() {
    let (driver, fabric) = start(Driver::<Mailbox>::DEFAULT_SPIN);
    let sleeper = thread::spawn(move || take(&driver, 0).wait_timeout(PATIENCE));
    eventually("polling stops", || {
        let before = fabric.polls.load(SeqCst);
        thread::sleep(Duration::from_millis(200));
        before > 0 && fabric.polls.load(SeqCst) == before
    });
    fabric.deliver(0);
    assert_eq!(sleeper.join().unwrap(), Some(()));
}

#[test]
fn work_left_behind_an_armed_source_is_still_done() {
    let (driver, fabric) = start(Duration::ZERO);
    let mut waiting = take(&driver, 0);
    let sleeper = thread::spawn(move || waiting.wait_timeout(PATIENCE));
    eventually("the source is armed", || fabric.inbox.lock().1);
    thread::sleep(Duration::from_millis(20));
    driver
        .with_if_usable(|mailbox| mailbox.timer = Some(Instant::now() + Duration::from_millis(10)));
    assert_eq!(sleeper.join().unwrap(), Some(()));
}

#[test]
fn no_wake_up_is_lost_among_many_threads_and_dropped_waits() {
    for spin in [Duration::ZERO, Duration::from_micros(50)] {
        let (driver, fabric) = start(spin);
        thread::scope(|scope| {
            for lane in 0..LANES {
                let (driver, fabric) = (&driver, &fabric);
                let (ask, asked) = mpsc::channel();
                scope.spawn(move || {
                    for round in asked {
                        // Pauses on both sides of the background thread's tick.
                        thread::sleep(Duration::from_micros(round * 37 % 2500));
                        fabric.deliver(lane);
                    }
                });
                scope.spawn(move || {
                    for round in 0..300 {
                        assert_eq!(
                            take(driver, lane).wait_timeout(Duration::from_micros(round % 90)),
                            None
                        );
                        ask.send(round).unwrap();
                        assert_eq!(take(driver, lane).wait_timeout(PATIENCE), Some(()));
                    }
                });
            }
        });
    }
}

#[test]
fn future_that_is_never_polled_again_blocks_nobody() {
    let (driver, fabric) = start(PATIENCE);
    let mut forgotten = take(&driver, 1);
    assert!(
        Pin::new(&mut forgotten)
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    std::mem::forget(forgotten);
    fabric.deliver(2);
    eventually("the arrival is taken in", || {
        driver.peek(|mailbox| mailbox.lanes[2].0).unwrap() == 1
    });
}

#[test]
fn wakers_run_after_unlocking() {
    let (driver, fabric) = start(Duration::ZERO);
    let (woken, was_woken) = mpsc::channel();
    let inner = driver.clone();
    let waker = Waker::from(Arc::new(OnWake(move || {
        woken
            .send(inner.peek(|mailbox| mailbox.lanes[0].0).unwrap())
            .unwrap();
    })));
    let mut future = take(&driver, 0);
    assert!(
        Pin::new(&mut future)
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    fabric.deliver(0);
    assert_eq!(was_woken.recv_timeout(PATIENCE), Ok(1));
}

#[test]
fn panicking_waker_does_not_end_the_background_thread() {
    let (driver, fabric) = start(Duration::ZERO);
    let waker = Waker::from(Arc::new(OnWake(|| std::panic::resume_unwind(Box::new(())))));
    let mut future = take(&driver, 0);
    assert!(
        Pin::new(&mut future)
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    for lane in [0, 1] {
        fabric.deliver(lane);
        eventually("the arrival is taken in", || {
            driver.peek(|mailbox| mailbox.lanes[lane].0).unwrap() == 1
        });
    }
}

#[test]
fn destructors_of_buffers_run_after_unlocking() {
    struct Reentrant(Driver<Mailbox>);

    impl AsRef<[u8]> for Reentrant {
        fn as_ref(&self) -> &[u8] {
            b"bytes"
        }
    }

    impl Drop for Reentrant {
        fn drop(&mut self) {
            self.0.with_if_usable(|mailbox| mailbox.lanes[0].0 += 1);
        }
    }

    let (driver, _fabric) = start(Duration::ZERO);
    let frozen = Frozen::from_owner(Reentrant(driver.clone()));
    let buffer = Buffer::from(Bytes::from_owner(Reentrant(driver.clone())));
    driver.with_if_usable(|_| drop((frozen, buffer)));
    assert_eq!(driver.peek(|mailbox| mailbox.lanes[0].0).unwrap(), 2);
}

#[test]
fn source_is_dropped_once_it_is_abandoned_and_settled() {
    let (driver, fabric) = start(Duration::ZERO);
    let settles = Instant::now() + Duration::from_millis(100);
    driver.with_if_usable(|mailbox| mailbox.timer = Some(settles));
    drop(driver);
    eventually("the source is dropped", || Arc::strong_count(&fabric) == 1);
    assert!(Instant::now() >= settles);
}

#[test]
fn futures_finish_on_tokio_with_and_without_its_reactor() {
    let (driver, fabric) = start(Driver::<Mailbox>::DEFAULT_SPIN);
    for with_reactor in [true, false, true] {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if with_reactor {
            builder.enable_io();
        }
        let runtime = builder.build().unwrap();
        let tasks = Vec::from_iter((0..LANES).map(|lane| runtime.spawn(take(&driver, lane))));
        thread::scope(|scope| {
            scope.spawn(|| {
                for lane in 0..LANES {
                    thread::sleep(Duration::from_millis(3));
                    fabric.deliver(lane);
                }
            });
            tasks
                .into_iter()
                .for_each(|task| runtime.block_on(task).unwrap());
        });
        assert!(
            driver
                .peek(|mailbox| mailbox.lanes.iter().all(|lane| lane.0 == 0))
                .unwrap()
        );
    }
}

#[test]
fn waiters_that_share_a_task_let_it_sleep_and_still_wake() {
    let sources = [50, 300].map(|spin| start(Duration::from_micros(spin)));
    let mut waits = Vec::from_iter(
        [(0, 0), (0, 1), (1, 0)].map(|(source, lane)| take(&sources[source].0, lane)),
    );
    let polls = AtomicUsize::new(0);
    let task = std::future::poll_fn(|cx| {
        polls.fetch_add(1, SeqCst);
        // A framework may poll its transport several times before it rests.
        for _ in 0..3 {
            waits.retain_mut(|wait| Pin::new(wait).poll(cx).is_pending());
        }
        match waits.len() {
            0 => std::task::Poll::Ready(()),
            _ => std::task::Poll::Pending,
        }
    });
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_io().build().unwrap();
    let slept = thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(task));
        let slept = (0..300).any(|_| {
            let before = polls.load(SeqCst);
            thread::sleep(Duration::from_millis(100));
            before > 0 && polls.load(SeqCst) == before
        });
        for (source, lane) in [(0, 1), (1, 0), (0, 0)] {
            sources[source].1.deliver(lane);
        }
        slept
    });
    assert!(slept, "the task never stopped spinning");
}

/// Waits for nothing but a failure.
struct Watch<const NEVER_SPINS: bool>;

impl<const NEVER_SPINS: bool> Operation for Watch<NEVER_SPINS> {
    type Source = Mailbox;
    type Handle = Driver<Mailbox>;
    type Output = Unusable;
    const NEVER_SPINS: bool = NEVER_SPINS;

    fn takes_turns(&self) -> bool {
        true
    }

    fn attempt(&mut self, _: &Self::Handle, _: &mut Mailbox) -> Option<Unusable> {
        None
    }

    fn signal<'a>(&self, _: &Self::Handle, mailbox: &'a mut Mailbox) -> Option<&'a mut Signal> {
        Some(&mut mailbox.lanes[0].1)
    }

    fn fail(&mut self, error: Unusable) -> Unusable {
        error
    }
}

#[test]
fn panic_on_the_background_thread_fails_every_call() {
    let (driver, _fabric) = start(Duration::ZERO);
    let errors = thread::scope(|scope| {
        let mut waiters = Vec::new();
        for _ in 0..2 {
            waiters.push(scope.spawn(|| Wait::new(driver.clone(), Watch::<true>).wait()));
            waiters.push(scope.spawn(|| Wait::new(driver.clone(), Watch::<false>).wait()));
        }
        thread::sleep(Duration::from_millis(50));
        driver.with(|mailbox| mailbox.is_broken = true).unwrap();
        Vec::from_iter(waiters.into_iter().map(|waiter| waiter.join().unwrap()))
    });
    let expected = Unusable::Panicked("it is broken".into());
    assert_eq!(errors, [(); 4].map(|()| expected.clone()));
    assert_eq!(driver.with(|_| ()), Err(expected));
}

#[test]
fn source_that_settles_while_it_is_armed_is_dropped() {
    struct Sweeper {
        fd: OwnedFd,
        litter: Arc<AtomicUsize>,
        swept: mpsc::Sender<()>,
    }

    impl Source for Sweeper {
        fn poll(&mut self, _: Sweep) -> bool {
            false
        }

        fn arm(&mut self) -> Arm {
            self.litter.store(0, SeqCst);
            self.swept.send(()).unwrap();
            Arm::Sleep(None)
        }

        fn fd(&self) -> BorrowedFd<'_> {
            self.fd.as_fd()
        }

        fn is_settled(&self) -> bool {
            self.litter.load(SeqCst) == 0
        }
    }

    let (litter, (swept, sweeps)) = (Arc::new(AtomicUsize::new(0)), mpsc::channel());
    let sweeper = Sweeper {
        fd: eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
        litter: litter.clone(),
        swept,
    };
    let driver = Driver::spawn("sweeper", sweeper, Duration::ZERO).unwrap();
    sweeps.recv_timeout(PATIENCE).unwrap();
    litter.store(1, SeqCst);
    drop(driver);
    let end = std::iter::repeat_with(|| sweeps.recv_timeout(PATIENCE)).find_map(Result::err);
    assert_eq!(end, Some(mpsc::RecvTimeoutError::Disconnected));
}

/// It is always ready and never has work, like a source of which a descheduled caller holds a part.
struct Held(OwnedFd, usize);

impl Source for Held {
    fn poll(&mut self, _: Sweep) -> bool {
        false
    }

    fn arm(&mut self) -> Arm {
        self.1 += 1;
        Arm::Ready
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[test]
fn background_thread_naps_beside_a_source_that_it_cannot_arm() {
    let (start, fd) = (Instant::now(), eventfd(0, EventfdFlags::NONBLOCK).unwrap());
    let driver = Driver::spawn("test", Held(fd, 0), Duration::ZERO).unwrap();
    let armings = || driver.peek(|held| held.1).unwrap();
    while armings() < 60 {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(1));
    }
    assert!(armings() as u128 <= 3 * (start.elapsed().as_millis() + 2));
}
