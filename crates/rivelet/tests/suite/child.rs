//! A peer in a process of its own, which is this program again.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use futures_executor::block_on;
use futures_util::{AsyncWriteExt, SinkExt};
use rivelet::{Connection, LeaseToken, Listener, Span};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{Link, accept, eventually, numbered, pattern, recv};
use crate::streams::LAST_WORDS;

const ROLE: &str = "RIVELET_SUITE_ROLE";
pub(crate) const LENT: usize = 24 << 20;

pub(crate) struct Child(std::process::Child);

impl Child {
    fn start(link: Link, role: &str, address: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(ROLE, format!("{role} {link} {address}"));
        Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// A child that connects to `listener` and plays `role`, and this side of that connection.
    pub(crate) fn client(link: Link, role: &str, listener: &Listener) -> (Self, Connection) {
        (
            Self::start(link, role, &listener.address().to_string()),
            accept(listener),
        )
    }

    /// A child that listens at `host:port`, and the text of its address.
    pub(crate) fn server(link: Link, at: &str) -> (Self, String) {
        let mut child = Self::start(link, "listen", at);
        let mut address = String::new();
        BufReader::new(child.0.stdout.as_mut().unwrap())
            .read_line(&mut address)
            .unwrap();
        (child, address)
    }

    pub(crate) fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }

    pub(crate) fn stop(&self) {
        kill_process(Pid::from_child(&self.0), Signal::STOP).unwrap();
        let is_stopped = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("stat"))
                .unwrap()
                .contains(") T ")
        };
        eventually(|| {
            fs::read_dir(format!("/proc/{}/task", self.0.id()))
                .unwrap()
                .flatten()
                .all(is_stopped)
        });
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }

    pub(crate) fn succeeds(&mut self) -> bool {
        let _keep_open = self.0.stdin.take();
        self.0.wait().unwrap().success()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Like [`run_alone`]. Returns whether this is that process.
pub(crate) fn is_alone(link: Link, test: &str, wrapper: &str) -> bool {
    run_alone(link, test, wrapper).is_none()
}

/// Runs the test whose name begins with `test` again in a process of its own, which the shell
/// words `wrapper` start. Returns its standard error, or `None` in that process.
pub(crate) fn run_alone(link: Link, test: &str, wrapper: &str) -> Option<String> {
    const ALONE: &str = "RIVELET_SUITE_ALONE";
    if env::var_os(ALONE).is_some() {
        return None;
    }
    let output = Command::new("sh")
        .args(["-ec", &format!(r#"{wrapper} "$@""#), "sh"])
        .arg(env::current_exe().unwrap())
        .args([&format!("{link}::{test}"), "--skip", "on-"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let [report, errors] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(
        output.status.success() && report.contains(" 1 passed"),
        "{report}{errors}"
    );
    Some(errors)
}

pub(crate) fn play_role_if_given() -> bool {
    let Ok(role) = env::var(ROLE) else {
        return false;
    };
    let [role, transport, address] = Vec::from_iter(role.split(' '))[..] else {
        panic!("bad role {role}")
    };
    let is_plain = transport.ends_with("-plain");
    let transport = transport.trim_end_matches("-plain").parse().unwrap();
    let builder = Link {
        transport,
        is_plain,
    }
    .builder();
    let (builder, role) = match role.strip_suffix("-dialling-rudp") {
        Some(role) => (
            builder.transports([transport, rivelet::Transport::Rudp]),
            role,
        ),
        None => (builder, role),
    };
    let (builder, role) = match role.strip_suffix("-patiently") {
        Some(role) => (builder.liveness_timeout(std::time::Duration::MAX), role),
        None => (builder, role),
    };
    let endpoint = builder.build().unwrap();
    // The parent holds the other end of standard input, so no child outlives it.
    let orphaned = thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    });

    if role == "listen" {
        let listener = endpoint.listen(address).unwrap();
        std::io::stdout()
            .write_all(format!("{}\n", listener.address()).as_bytes())
            .unwrap();
        return orphaned.join().is_ok();
    }
    // Over RUDP it then dials from that port.
    let own_port = role
        .strip_prefix("from-")
        .map(|at| endpoint.listen(at).unwrap());
    let role = if own_port.is_some() { "idle" } else { role };
    let parent = endpoint.connect(address).wait().unwrap();
    let token = || LeaseToken::from_bytes(recv(&parent).payload()).unwrap();
    let mut _lease = None;
    match role {
        "idle" => {}
        "flood" => _ = (0..).try_for_each(|number| parent.send(numbered(number)).wait()),
        "stop-while-sending" => {
            // A fabric's receiver can read all that was offered even from a stopped process, so the
            // message has many more parts than are ever offered at once.
            let whole = pattern(1, LENT);
            let parts = whole.chunks(32 << 10).map(<[u8]>::to_vec);
            let message = parts.fold(rivelet::Message::default(), rivelet::Message::with_part);
            parent.send(message).wait().unwrap();
            // The first pong comes with the quota. The second ping follows the message's first piece,
            // and passes the rest.
            let _ = (parent.ping().wait(), parent.ping().wait());
            kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        }
        "lend" | "lend-and-die-slowly" => {
            if role != "lend" {
                crate::forks::keep_descriptors_after_death();
            }
            let lease = _lease.insert(parent.lend_mut(pattern(1, LENT)).unwrap());
            parent.send(lease.token().to_bytes()).wait().unwrap();
        }
        // These two say when they are under way, and go on until something fails.
        "pull" => {
            let token = token();
            while let Ok(bytes) = endpoint.pull(&token).wait() {
                assert!(
                    bytes == pattern(1, LENT),
                    "a pull gave bytes that were never lent"
                );
                let _ = parent.try_send("pulled");
            }
            return true;
        }
        "push" => {
            let (token, source) = (token(), rivelet::Frozen::from(pattern(2, LENT)));
            while endpoint
                .push_from(&token, source.clone(), [Span::new(0, 0, LENT as u64)])
                .wait()
                .is_ok()
            {
                let _ = parent.try_send("pushed");
            }
            return true;
        }
        "receive-one" => {
            recv(&parent);
            parent.send("received").wait().unwrap();
        }
        "fork-and-idle" => {
            crate::forks::leave_a_child_behind();
            parent.send("forked").wait().unwrap();
        }
        "flush-and-exit" => {
            for number in 0..5000 {
                parent.feed(numbered(number)).wait().unwrap();
            }
            parent.feed(pattern(1, 3 << 20)).wait().unwrap();
            parent.flush().wait().unwrap();
            kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        "close-and-exit" => {
            (0..5000).for_each(|number| parent.send(numbered(number)).wait().unwrap());
            parent.close().wait().unwrap();
            return true;
        }
        // These two never drop the connection, so only the half-close protects what they sent.
        "close-sink-and-exit" => {
            let sink = Box::leak(Box::new(parent.clone().into_message_stream()));
            for chunk in pattern(1, LAST_WORDS).chunks(5000) {
                block_on(sink.feed(chunk.into())).unwrap();
            }
            block_on(sink.close()).unwrap();
            return true;
        }
        "close-bytes-and-exit" => {
            let bytes = Box::leak(Box::new(parent.clone().into_byte_stream()));
            block_on(bytes.write_all(&pattern(1, LAST_WORDS))).unwrap();
            block_on(bytes.close()).unwrap();
            return true;
        }
        _ => panic!("unknown role {role}"),
    }
    orphaned.join().is_ok()
}
