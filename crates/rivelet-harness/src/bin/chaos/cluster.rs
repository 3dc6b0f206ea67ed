//! Starts and ends the processes, gives them orders, and records what they say and suffer.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use rivelet::Incarnation;
use rustix::process::{Pid, Signal, kill_process};

use crate::Args;
use crate::event::{Event, Order, Process, Time, now};
use crate::history::{Fault, Harm, History};
use crate::plan::listeners;

type Report = (Time, Process, Event);

/// Makes the command that runs a program where a node lives.
type Launch<'a> = &'a dyn Fn(u8, &OsStr) -> Command;

struct Node {
    process: Process,
    child: Child,
    incarnation: Option<Incarnation>,
}

pub(crate) struct Cluster<'a> {
    args: &'a Args,
    seed: u64,
    launch: Launch<'a>,
    nodes: BTreeMap<u8, Node>,
    reporter: Sender<Report>,
    reports: Receiver<Report>,
    drained: HashSet<u8>,
    history: History,
}

impl<'a> Cluster<'a> {
    /// Returns once each of `nodes` is listening.
    pub(crate) fn start(
        args: &'a Args,
        seed: u64,
        nodes: Range<u8>,
        launch: Launch<'a>,
    ) -> Result<Self> {
        let (reporter, reports) = crossbeam_channel::unbounded();
        let mut cluster = Self {
            args,
            seed,
            launch,
            nodes: BTreeMap::new(),
            reporter,
            reports,
            drained: HashSet::new(),
            history: History::default(),
        };
        for node in nodes {
            cluster.spawn(Process { node, life: 0 })?;
        }
        cluster.wait_for_each("listen", |node, _| node.incarnation.is_some());
        Ok(cluster)
    }

    /// The latest life of a node.
    pub(crate) fn process(&self, node: u8) -> Process {
        self.nodes[&node].process
    }

    pub(crate) fn pid(&self, node: u8) -> u32 {
        self.nodes[&node].child.id()
    }

    /// All that has been heard so far.
    pub(crate) fn events(&self) -> &[Report] {
        &self.history.events
    }

    fn node(&mut self, node: u8) -> &mut Node {
        self.nodes.get_mut(&node).expect("it is in the cluster")
    }

    pub(crate) fn spawn(&mut self, process: Process) -> Result<()> {
        let mut child = (self.launch)(process.node, env::current_exe()?.as_os_str())
            .args(env::args_os().skip(1))
            .args([format!("--seed={}", self.seed), format!("--node={process}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("the child has no output")?);
        let reporter = self.reporter.clone();
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                let (at, event) = serde_json::from_str(&line)
                    .unwrap_or_else(|_| (now(), Event::Wrong(format!("it printed {line:?}"))));
                let _ = reporter.send((at, process, event));
            }
        });
        let node = Node {
            process,
            child,
            incarnation: None,
        };
        self.nodes.insert(process.node, node);
        Ok(())
    }

    pub(crate) fn order(&mut self, node: u8, order: &Order) {
        let line = serde_json::to_string(order).expect("an order is plain data") + "\n";
        if let Some(input) = &mut self.node(node).child.stdin {
            // If it has died, its exit status will tell.
            let _ = input.write_all(line.as_bytes());
        }
    }

    fn introduce(&mut self, dialler: u8, listener: u8) {
        if let Node {
            process,
            incarnation: Some(incarnation),
            ..
        } = self.nodes[&listener]
        {
            let order = Order::Meet {
                process,
                incarnation,
            };
            self.order(dialler, &order);
        }
    }

    /// Takes one report, and returns whether there was one before the deadline.
    pub(crate) fn hear(&mut self, deadline: Instant) -> bool {
        let Ok((at, process, event)) = self.reports.recv_deadline(deadline) else {
            return false;
        };
        let node = self.node(process.node);
        match event {
            Event::Listening { incarnation } if node.process == process => {
                node.incarnation = Some(incarnation);
                for dialler in Vec::from_iter(self.nodes.keys().copied()) {
                    listeners(dialler, self.args)
                        .into_iter()
                        .filter(|&listener| [dialler, listener].contains(&process.node))
                        .for_each(|listener| self.introduce(dialler, listener));
                }
            }
            Event::Drained => _ = self.drained.insert(process.node),
            _ => {}
        }
        self.history.events.push((at, process, event));
        true
    }

    pub(crate) fn blame(&mut self, process: Process, text: String) {
        (self.history.events).push((now(), process, Event::Wrong(text)));
    }

    fn wait_for_each(&mut self, what: &str, is_done: impl Fn(&Node, &Self) -> bool) {
        let deadline = Instant::now() + 2 * self.args.patience();
        let late = |cluster: &Self| {
            let late = cluster
                .nodes
                .values()
                .filter(|node| !is_done(node, cluster));
            Vec::from_iter(late.map(|node| node.process))
        };
        while !late(self).is_empty() && self.hear(deadline) {}
        for process in late(self) {
            self.blame(process, format!("it did not {what}"));
        }
    }

    pub(crate) fn signal(&self, node: u8, signal: Signal) -> Result<()> {
        let child = &self.nodes[&node].child;
        Ok(kill_process(Pid::from_child(child), signal)?)
    }

    pub(crate) fn inflict(
        &mut self,
        harm: Harm,
        act: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let from = now();
        act(self)?;
        self.history.faults.push(Fault {
            harm,
            from,
            felt: now(),
            lifting: Time::MAX,
            until: Time::MAX,
        });
        Ok(())
    }

    pub(crate) fn lift(&mut self, harm: Harm, act: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let is_in_force = |fault: &&mut Fault| fault.harm == harm && fault.until == Time::MAX;
        let lifting = now();
        act(self)?;
        if let Some(fault) = (self.history.faults.iter_mut()).rfind(is_in_force) {
            (fault.lifting, fault.until) = (lifting, now());
        }
        Ok(())
    }

    pub(crate) fn kill(&mut self, node: u8, harm: Harm) -> Result<()> {
        self.inflict(harm, |it| it.signal(node, Signal::KILL))?;
        let node = self.node(node);
        let (process, status) = (node.process, node.child.wait()?);
        if status.signal() != Some(Signal::KILL.as_raw()) {
            self.blame(process, format!("it ended by itself ({status})"));
        }
        self.lift(Harm::Stop(process), |_| Ok(()))
    }

    /// With every fault lifted, each pair must connect once more, talk and close.
    pub(crate) fn finish(mut self) -> Result<History> {
        self.wait_for_each("listen", |node, _| node.incarnation.is_some());
        for node in Vec::from_iter(self.nodes.keys().copied()) {
            self.order(node, &Order::Drain);
        }
        self.wait_for_each("drain", |node, cluster| {
            cluster.drained.contains(&node.process.node)
        });

        let mut nodes = std::mem::take(&mut self.nodes);
        (nodes.values_mut()).for_each(|node| node.child.stdin = None);
        let deadline = Instant::now() + 2 * self.args.patience();
        for mut node in nodes.into_values() {
            while node.child.try_wait()?.is_none() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(10));
            }
            node.child.kill()?;
            let status = node.child.wait()?;
            if !status.success() {
                self.blame(node.process, format!("it did not exit well ({status})"));
            }
        }
        drop(self.reporter);
        self.history.events.extend(self.reports);
        Ok(self.history)
    }
}
