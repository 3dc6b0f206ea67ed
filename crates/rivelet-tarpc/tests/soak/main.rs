//! The example `block_store`, while a third of its requests are late, and its readers and its owner are
//! killed and frozen at random. No byte may be wrong, and every block must be back at the end.
//!
//! `RIVELET_SOAK_FAULTS` says how many faults there are, and `RIVELET_SEED` which.

#![expect(clippy::print_stdout, reason = "it reports its figures")]

#[path = "../../examples/block_store/model.rs"]
mod model;
#[path = "../../examples/block_store/reader.rs"]
mod reader;
mod roles;
#[path = "../../examples/block_store/server.rs"]
mod server;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, thread};

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, kill_process};

const ROLE: &str = "RIVELET_SOAK_ROLE";
const READERS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(120);

/// It is killed when this is dropped.
struct Process(Child);

impl Process {
    fn start(role: &str, link: &str, at: &str, lines: &Sender<String>) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .env(ROLE, format!("{role} {at}"))
            .envs([
                ("RIVELET_TRANSPORTS", link),
                ("RIVELET_LIVENESS_TIMEOUT", "1s"),
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, lines) = (BufReader::new(child.stdout.take().unwrap()), lines.clone());
        thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| lines.send(line))
        });
        Self(child)
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| {
        text.trim().parse().expect("it must be a number")
    })
}

/// Keeps what is said until so many more reads have been whole.
fn await_reads(count: usize, lines: &Receiver<String>, heard: &mut Vec<String>) {
    heard.extend(lines.try_iter());
    for _ in 0..count {
        while *heard.push_mut(lines.recv_timeout(PATIENCE).unwrap()) != "whole" {
            assert_ne!(heard.last().unwrap(), "wrong");
        }
    }
}

fn soak(link: &str, host: &str) {
    let mut random = fastrand::Rng::with_seed(setting("RIVELET_SEED", 1));
    let ((sender, lines), mut heard) = (mpsc::channel(), Vec::new());
    let mut all = vec![Process::start("owner", link, &format!("{host}:0"), &sender)];
    let at = lines.recv_timeout(PATIENCE).unwrap();
    let start = |index| {
        Process::start(
            if index == 0 { "owner" } else { "reader" },
            link,
            &at,
            &sender,
        )
    };
    all.extend((1..=READERS).map(start));

    let faults = setting("RIVELET_SOAK_FAULTS", 12);
    for fault in 0..faults {
        await_reads(8, &lines, &mut heard);
        let victim = random.usize(..all.len());
        assert_eq!(
            all[victim].0.try_wait().unwrap(),
            None,
            "a process has ended by itself"
        );
        // The last owner sees the second half of the faults, since only its pool can be checked.
        if random.bool() && (victim > 0 || fault < faults / 2) {
            drop(all.remove(victim));
            all.insert(victim, start(victim));
        } else {
            // Some of these outlast the liveness timeout.
            all[victim].signal(Signal::STOP);
            thread::sleep(Duration::from_millis(random.u64(..1500)));
            all[victim].signal(Signal::CONT);
        }
    }
    await_reads(30, &lines, &mut heard);

    // One reader stays frozen, and must hold none of the owner's blocks.
    let frozen = all.remove(1);
    frozen.signal(Signal::STOP);
    while let Some(mut process) = all.pop() {
        assert!(process.0.wait().unwrap().success());
    }
    heard.extend(lines.try_iter());
    let [whole, late, cut, wrong] =
        ["whole", "late", "cut", "wrong"].map(|word| heard.iter().filter(|it| *it == word).count());
    let report =
        format!("{link}, {faults} faults: {whole} whole, {late} late, {cut} cut, {wrong} wrong");
    println!("{report}");
    assert!(wrong == 0 && 3 * late >= whole);
}

fn main() -> ExitCode {
    if let Some((role, at)) = env::var(ROLE)
        .ok()
        .as_deref()
        .and_then(|it| it.split_once(' '))
    {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let outcome = runtime.block_on(roles::play(role, at));
        runtime.shutdown_background();
        outcome.unwrap();
        return ExitCode::SUCCESS;
    }
    // An address of its own keeps other tests from taking the owner's port between its lives.
    let trials = [("shm", "127.0.0.94"), ("tcp", "127.0.0.95")].map(|(link, host)| {
        Trial::test(
            format!("{link}::block_store_keeps_every_block"),
            move || {
                soak(link, host);
                Ok(())
            },
        )
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
