//! Starts the processes, and inflicts the planned faults on them.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender};
use rivelet::Incarnation;
use rivelet_harness::sandbox::Sandbox;
use rustix::process::{Pid, Signal, kill_process};

use crate::Args;
use crate::event::{Event, Order, Process, Time, now};
use crate::history::{Fault, Harm, History};
use crate::node::edge_address;
use crate::plan::{Edge, Step, listeners};

const FIREWALL: &str = "
    table ip chaos {
        set cut { type ipv4_addr; }
        chain input {
            type filter hook input priority 0;
            ip saddr @cut drop
            ip daddr @cut drop
        }
    }";

type Report = (Time, Process, Event);

struct Node {
    process: Process,
    child: Child,
    incarnation: Option<Incarnation>,
}

struct Cluster<'a> {
    args: &'a Args,
    seed: u64,
    sandbox: Option<Sandbox>,
    nodes: Vec<Node>,
    reporter: Sender<Report>,
    reports: Receiver<Report>,
    drained: HashSet<u8>,
    history: History,
}

pub(crate) fn run(
    args: &Args,
    seed: u64,
    steps: &[(Duration, Step)],
    sandbox: Option<Sandbox>,
) -> Result<History> {
    sandbox.iter().try_for_each(|inside| inside.nft(FIREWALL))?;
    let (reporter, reports) = crossbeam_channel::unbounded();
    let mut cluster = Cluster {
        args,
        seed,
        sandbox,
        nodes: Vec::new(),
        reporter,
        reports,
        drained: HashSet::new(),
        history: History::default(),
    };
    for node in 0..args.nodes {
        let node = cluster.spawn(Process { node, life: 0 })?;
        cluster.nodes.push(node);
    }
    cluster.wait_for_each("listen", |node, _| node.incarnation.is_some());

    let start = Instant::now() + 2 * args.pace;
    for &(at, step) in steps {
        while cluster.hear(start + at) {}
        cluster.take(step)?;
    }
    cluster.finish()
}

impl Cluster<'_> {
    fn spawn(&self, process: Process) -> Result<Node> {
        let mut child = Command::new(env::current_exe()?)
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
        Ok(Node {
            process,
            child,
            incarnation: None,
        })
    }

    fn order(&mut self, node: u8, order: &Order) {
        let line = serde_json::to_string(order).expect("an order is plain data") + "\n";
        if let Some(input) = &mut self.nodes[usize::from(node)].child.stdin {
            // If it has died, its exit status will tell.
            let _ = input.write_all(line.as_bytes());
        }
    }

    fn introduce(&mut self, dialler: u8, listener: u8) {
        if let Node {
            process,
            incarnation: Some(incarnation),
            ..
        } = self.nodes[usize::from(listener)]
        {
            let order = Order::Meet {
                process,
                incarnation,
            };
            self.order(dialler, &order);
        }
    }

    /// Takes one report, and returns whether there was one before the deadline.
    fn hear(&mut self, deadline: Instant) -> bool {
        let Ok((at, process, event)) = self.reports.recv_deadline(deadline) else {
            return false;
        };
        let (node, nodes) = (&mut self.nodes[usize::from(process.node)], self.args.nodes);
        match event {
            Event::Listening { incarnation } if node.process == process => {
                node.incarnation = Some(incarnation);
                for dialler in 0..nodes {
                    listeners(dialler, nodes)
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

    fn blame(&mut self, process: Process, text: String) {
        (self.history.events).push((now(), process, Event::Wrong(text)));
    }

    fn wait_for_each(&mut self, what: &str, is_done: impl Fn(&Node, &Self) -> bool) {
        let deadline = Instant::now() + 2 * self.args.patience();
        let late = |cluster: &Self| {
            let late = cluster.nodes.iter().filter(|node| !is_done(node, cluster));
            Vec::from_iter(late.map(|node| node.process))
        };
        while !late(self).is_empty() && self.hear(deadline) {}
        for process in late(self) {
            self.blame(process, format!("it did not {what}"));
        }
    }

    fn take(&mut self, step: Step) -> Result<()> {
        let process = |node: u8| self.nodes[usize::from(node)].process;
        match step {
            Step::Surge(node) => self.order(node, &Order::Surge),
            Step::Kill(node) => self.kill(node, Harm::Kill(process(node)))?,
            Step::Start(node) => {
                let life = process(node).life + 1;
                self.nodes[usize::from(node)] = self.spawn(Process { node, life })?;
            }
            Step::Restart(node) => {
                self.kill(node, Harm::Restart(process(node)))?;
                self.take(Step::Start(node))?;
            }
            Step::Stop(node) => self.inflict(Harm::Stop(process(node)), |it| {
                it.signal(node, Signal::STOP)
            })?,
            Step::Resume(node) => self.lift(Harm::Stop(process(node)), |it| {
                it.signal(node, Signal::CONT)
            })?,
            Step::Cut(edge) => self.inflict(Harm::Cut(edge), |it| it.firewall("add", edge))?,
            Step::Heal(edge) => self.lift(Harm::Cut(edge), |it| it.firewall("delete", edge))?,
        }
        Ok(())
    }

    fn signal(&self, node: u8, signal: Signal) -> Result<()> {
        let child = &self.nodes[usize::from(node)].child;
        Ok(kill_process(Pid::from_child(child), signal)?)
    }

    fn firewall(&self, verb: &str, edge: Edge) -> Result<()> {
        let sandbox = self.sandbox.as_ref().context("a cut needs a namespace")?;
        let address = edge_address(edge);
        sandbox.nft(&format!("{verb} element ip chaos cut {{ {address} }}"))
    }

    fn inflict(&mut self, harm: Harm, act: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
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

    fn lift(&mut self, harm: Harm, act: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let is_in_force = |fault: &&mut Fault| fault.harm == harm && fault.until == Time::MAX;
        let lifting = now();
        act(self)?;
        if let Some(fault) = (self.history.faults.iter_mut()).rfind(is_in_force) {
            (fault.lifting, fault.until) = (lifting, now());
        }
        Ok(())
    }

    fn kill(&mut self, node: u8, harm: Harm) -> Result<()> {
        self.inflict(harm, |it| it.signal(node, Signal::KILL))?;
        let node = &mut self.nodes[usize::from(node)];
        let (process, status) = (node.process, node.child.wait()?);
        if status.signal() != Some(Signal::KILL.as_raw()) {
            self.blame(process, format!("it ended by itself ({status})"));
        }
        self.lift(Harm::Stop(process), |_| Ok(()))
    }

    /// With every fault lifted, each pair must connect once more, talk and close.
    fn finish(mut self) -> Result<History> {
        self.wait_for_each("listen", |node, _| node.incarnation.is_some());
        (0..self.args.nodes).for_each(|node| self.order(node, &Order::Drain));
        self.wait_for_each("drain", |node, cluster| {
            cluster.drained.contains(&node.process.node)
        });

        let mut nodes = std::mem::take(&mut self.nodes);
        (nodes.iter_mut()).for_each(|node| node.child.stdin = None);
        let deadline = Instant::now() + 2 * self.args.patience();
        for mut node in nodes {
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
