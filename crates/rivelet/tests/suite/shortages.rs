//! Running out of descriptors, and getting them back. Each test has a process of its own.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use rivelet::{Endpoint, ErrorKind, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::child::{Child, is_alone};
use crate::executor::Resolve;
use crate::fixture::{Link, accept, assert_alive, connect, eventually, listen, pattern};

crate::tests! {
    each_lack_of_descriptors_fails_one_call_or_falls_back,
    listener_without_descriptors_rests_and_lives,
    close_frees_everything_whether_it_succeeds_or_times_out,
}

/// Takes all descriptors but `spare`, for as long as they are kept.
fn take_descriptors(spare: usize) -> Vec<File> {
    let limit = Rlimit {
        current: Some(200),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut taken = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    taken.truncate(taken.len() - spare);
    taken
}

/// What is open, less the event counter that each thread makes when it first sleeps.
fn descriptors() -> usize {
    count_open(|target| target != "anon_inode:[eventfd]")
}

/// Every link has some, and unlike its poller's descriptors an endpoint makes none on first use.
fn sockets() -> usize {
    count_open(|target| target.starts_with("socket:"))
}

fn count_open(counts: fn(&str) -> bool) -> usize {
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = open.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.filter(|to| counts(&to.to_string_lossy())).count()
}

/// Waits until every endpoint that has been dropped is gone.
pub(crate) fn settle() {
    eventually(|| {
        let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
        !threads
            .any(|task| fs::read(task.path().join("comm")).is_ok_and(|name| name == b"rivelet\n"))
    });
}

/// This process's use of the processor. It is opened while there are descriptors.
pub(crate) struct Load(File);

impl Load {
    pub(crate) fn open() -> Self {
        Self(File::open("/proc/self/stat").unwrap())
    }

    /// User and system time, in hundredths of a second.
    fn ticks(&self) -> u64 {
        let mut line = [0; 1024];
        let len = self.0.read_at(&mut line, 0).unwrap();
        let (_, fields) = str::from_utf8(&line[..len])
            .unwrap()
            .rsplit_once(") ")
            .unwrap();
        let times = fields.split(' ').skip(11).take(2);
        times.map(|time| time.parse::<u64>().unwrap()).sum()
    }

    #[track_caller]
    pub(crate) fn assert_idle(&self) {
        let before = self.ticks();
        thread::sleep(Duration::from_secs(1));
        assert!(self.ticks() - before < 25, "it spins");
    }
}

fn each_lack_of_descriptors_fails_one_call_or_falls_back(link: Link) {
    if !is_alone(link, "each_lack_of_descriptors", "") {
        return;
    }
    let best = link.pair().near.path().to_string();
    settle();
    let before = descriptors();
    let builder = match link.transport {
        Transport::Rudp => link.builder(),
        fabric => link.builder().transports([fabric, Transport::Tcp]),
    };
    for spare in 0.. {
        let [client, server] = [(); 2].map(|()| builder.clone().build().unwrap());
        let listener = listen(&server);
        let taken = take_descriptors(spare);
        if spare == 0 {
            let errors = [
                Endpoint::new().unwrap_err(),
                server.listen("127.0.0.1:0").unwrap_err(),
            ];
            assert!(
                errors
                    .iter()
                    .all(|error| error.to_string().ends_with("`ulimit -n`")),
                "{errors:?}"
            );
        }
        // A listener that cannot accept leaves the dialler waiting.
        let mut dial = client.connect(listener.address());
        let early = dial.wait_timeout(Duration::from_secs(2));
        drop(taken);
        let was_enough = matches!(&early, Some(Ok(near)) if near.path().to_string() == best);
        match early.unwrap_or_else(|| dial.resolve()) {
            Ok(near) => assert_alive(&near, &accept(&listener)),
            Err(error) => assert!(
                error.kind() == ErrorKind::Io && error.to_string().ends_with("`ulimit -n`"),
                "{spare} spare: {error:?}"
            ),
        }
        let (near, far) = connect(&client, &listener);
        assert_eq!(near.path().to_string(), best, "after {spare} spare");
        assert_alive(&near, &far);
        drop((near, far, listener, client, server));
        settle();
        if was_enough {
            assert!(spare > 0);
            break;
        }
    }
    eventually(|| descriptors() <= before);
}

fn listener_without_descriptors_rests_and_lives(link: Link) {
    if !is_alone(link, "listener_without_descriptors", "") {
        return;
    }
    let (pair, load) = (link.pair(), Load::open());
    let waiting = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let taken = take_descriptors(0);
    waiting.connect(&pair.listener.local_addr().into()).unwrap();
    load.assert_idle();
    assert_alive(&pair.near, &pair.far);
    assert_alive(&pair.far, &pair.near);

    drop(taken);
    std::io::Write::write_all(&mut TcpStream::from(waiting), b"GET /").unwrap();
    eventually(|| pair.server.stats().refused_handshakes != Default::default());
    let (near, far) = connect(&pair.client, &pair.listener);
    assert_alive(&near, &far);
}

fn close_frees_everything_whether_it_succeeds_or_times_out(link: Link) {
    if !is_alone(link, "close_frees_everything", "") {
        return;
    }
    let server = link.builder().liveness_timeout(Duration::from_secs(3));
    let server = server.build().unwrap();
    let listener = listen(&server);
    let mut counts = Vec::new();
    // The first round opens what the endpoint keeps for good.
    for is_silent in [false, false, true] {
        let (child, far) = Child::client(link, "idle", &listener);
        let payload = Arc::<[u8]>::from(pattern(1, 1 << 20));
        if is_silent {
            child.stop();
        }
        far.send(Bytes::from_owner(payload.clone()))
            .resolve()
            .unwrap();
        let outcome = far.close().resolve().map_err(|error| error.kind());
        assert_eq!(outcome.err(), is_silent.then_some(ErrorKind::TimedOut));
        let left = far.take_undelivered();
        assert_eq!(
            left.unconfirmed as usize + left.unsent.len(),
            usize::from(is_silent)
        );

        drop((left, far, child));
        eventually(|| Arc::strong_count(&payload) == 1);
        eventually(|| counts.first().is_none_or(|&first| sockets() <= first));
        let stats = server.stats();
        assert_eq!((stats.connections, stats.parked_bytes), (0, 0));
        // A socket lingers for at most two seconds.
        if counts.is_empty() {
            thread::sleep(Duration::from_millis(2100));
            counts.push(sockets());
        }
    }
}
