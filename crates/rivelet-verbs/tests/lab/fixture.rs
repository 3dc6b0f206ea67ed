//! Queue pairs and memory for the tests.

use std::net::{IpAddr, Ipv6Addr};
use std::process::Command;
use std::time::{Duration, Instant};

use rivelet_verbs::{
    Completion, CompletionQueue, Device, Domain, Fault, Kind, PairAddress, PairId, PairOptions,
    Path, Port, QueuePair, Registered, Work,
};

/// Far longer than anything should take. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn device() -> Device {
    Device::open(&std::env::var("RIVELET_TEST_DEVICE").expect("run these through `cargo xtask`"))
        .unwrap()
}

pub(crate) fn port() -> Port {
    device().port(1).unwrap()
}

pub(crate) fn path_to_self() -> Path {
    port().path_to(&port().summary(), None).unwrap()
}

/// An IP address of the device. InfiniBand's GIDs hold none, so there `RIVELET_TEST_ADDRESS` gives it.
pub(crate) fn ip() -> IpAddr {
    let of_gid = |_| {
        Ipv6Addr::from(
            path_to_self()
                .gid()
                .expect("set RIVELET_TEST_ADDRESS")
                .gid(),
        )
        .to_canonical()
    };
    std::env::var("RIVELET_TEST_ADDRESS").map_or_else(of_gid, |text| text.parse().unwrap())
}

pub(crate) fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(Instant::now() < deadline, "it never happened"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Bytes that differ with the seed and with the position.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The bytes that a completion moved.
pub(crate) fn moved(completion: &Completion) -> Vec<u8> {
    let all = Vec::from_iter(
        completion
            .buffers
            .iter()
            .map(|buffer| buffer.bytes().unwrap()),
    )
    .concat();
    all[..completion.len].to_vec()
}

/// A queue pair, with a domain and a completion queue of its own.
pub(crate) struct Side {
    pub(crate) queue: CompletionQueue,
    pub(crate) id: PairId,
}

impl Side {
    pub(crate) fn on(device: &Device, options: PairOptions) -> Self {
        let mut queue = CompletionQueue::new(&Domain::new(device).unwrap(), 1024).unwrap();
        let id = queue.create_pair(options).unwrap();
        Self { queue, id }
    }

    pub(crate) fn pair(&mut self) -> QueuePair<'_> {
        self.queue.pair(self.id).unwrap()
    }

    pub(crate) fn memory(&self, bytes: impl Into<Vec<u8>>) -> Registered {
        self.queue.domain().register(bytes.into()).unwrap()
    }

    pub(crate) fn zeros(&self, len: usize) -> Registered {
        self.memory(vec![0; len])
    }

    pub(crate) fn post_receive(&mut self, len: usize) {
        let buffer = self.zeros(len);
        self.pair().post_receive(buffer, 0).unwrap();
    }

    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        self.queue.wait(PATIENCE).expect("nothing completed")
    }

    /// The next completion, which must be a success of this kind.
    #[track_caller]
    pub(crate) fn expect(&mut self, kind: Kind) -> Completion {
        let completion = self.next();
        assert_eq!((completion.kind, completion.result), (kind, Ok(())));
        completion
    }

    /// Posts work, and waits for its end.
    #[track_caller]
    pub(crate) fn run(&mut self, work: Work<'_>) -> Completion {
        self.pair().post(work).unwrap();
        self.next()
    }

    /// Why the pair stops, and all that completes before that.
    pub(crate) fn until_stopped(&mut self) -> (Fault, Vec<Completion>) {
        let mut earlier = Vec::new();
        loop {
            match self.next() {
                Completion {
                    kind: Kind::Stopped,
                    result,
                    ..
                } => return (result.unwrap_err(), earlier),
                other => earlier.push(other),
            }
        }
    }
}

pub(crate) fn join(mut a: QueuePair<'_>, mut b: QueuePair<'_>) {
    let [to_a, to_b] =
        [&a, &b].map(|pair| PairAddress::from_bytes(&pair.address().unwrap().to_bytes()).unwrap());
    a.connect(&to_b).unwrap();
    b.connect(&to_a).unwrap();
}

pub(crate) fn connected_on(device: &Device, options: PairOptions) -> (Side, Side) {
    let (mut a, mut b) = (Side::on(device, options), Side::on(device, options));
    join(a.pair(), b.pair());
    (a, b)
}

pub(crate) fn connected() -> (Side, Side) {
    connected_on(&device(), PairOptions::reliable().max_scatter(3))
}

/// Runs the calling test in a process of its own, which has this variable.
pub(crate) fn run_again_with(variable: &str, value: &str) {
    run_again(Command::new(std::env::current_exe().unwrap()).env(variable, value));
}

/// Runs the calling test through a command that starts this program.
pub(crate) fn run_again(command: &mut Command) {
    let output = command
        .args(["--exact", std::thread::current().name().unwrap()])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{output:?}"
    );
}
