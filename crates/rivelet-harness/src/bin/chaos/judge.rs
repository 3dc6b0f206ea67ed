//! Holds what the processes saw against what was done to them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use crate::event::{Call, End, Event, Process, Time};
use crate::history::{Fault, Harm, History};
use crate::rails::Damage;

/// How soon the death of a process must be noticed.
const DEATH_BOUND: Duration = Duration::from_secs(1);
/// TCP's shortest wait before it sends again.
const RESEND: Duration = Duration::from_millis(200);

/// One side of a connection.
struct Side<'a> {
    process: Process,
    link: &'a str,
    opened: Time,
    end: Option<(Time, &'a End)>,
}

#[derive(Default)]
struct Tally {
    connections: u64,
    messages: u64,
    transfers: u64,
    bytes: u64,
    /// Faults that a connection lived through.
    outlived: u64,
    /// How long each death and each silence took to notice, where no other fault interfered.
    deaths: Vec<Duration>,
    silences: Vec<Duration>,
}

#[derive(Default)]
pub(crate) struct Verdict {
    pub(crate) problems: Vec<String>,
    faults: BTreeMap<&'static str, u32>,
    links: BTreeMap<String, Tally>,
    told_of_restart: u32,
}

struct Judge<'a> {
    faults: &'a [Fault],
    /// When each process did not run, because it was stopped or starved.
    pauses: BTreeMap<Process, Vec<Range<Time>>>,
    liveness: Duration,
    slack: Duration,
    verdict: Verdict,
}

pub(crate) fn judge(history: &History, liveness: Duration, slack: Duration) -> Verdict {
    let mut judge = Judge {
        faults: &history.faults,
        pauses: BTreeMap::new(),
        liveness,
        slack,
        verdict: Verdict::default(),
    };
    for fault in &history.faults {
        let name = match fault.harm {
            Harm::Kill(_) => "kills",
            Harm::Restart(_) => "restarts",
            Harm::Cut(_) => "cuts",
            Harm::Rail(_, _, Damage::Cut) => "rails cut",
            Harm::Rail(_, _, Damage::CutTowards(_)) => "rails cut one way",
            Harm::Rail(_, _, Damage::Down(_)) => "rails set down",
            Harm::Rail(_, _, Damage::Reset(_)) => "rails reset",
            Harm::Stop(process) => {
                (judge.pauses.entry(process).or_default()).push(fault.from..fault.until);
                "stops"
            }
        };
        *judge.verdict.faults.entry(name).or_default() += 1;
    }

    let (mut calls, mut mishaps) = (BTreeMap::<Call, Vec<Side<'_>>>::new(), Vec::new());
    for &(at, process, ref event) in &history.events {
        match event {
            Event::Opened { call, link } => calls.entry(*call).or_default().push(Side {
                process,
                link,
                opened: at,
                end: None,
            }),
            Event::Ended { call, end } => (calls.get_mut(call).into_iter().flatten())
                .filter(|side| side.process == process)
                .for_each(|side| side.end = Some((at, end))),
            Event::Mishap { call, since, error } => mishaps.push((*call, *since..at, error)),
            Event::Starved { since } => judge.pauses.entry(process).or_default().push(*since..at),
            Event::ToldOfRestart => judge.verdict.told_of_restart += 1,
            Event::Wrong(text) => judge.object(at, format!("in {process}: {text}")),
            Event::Listening { .. } | Event::Marked | Event::Drained => {}
        }
    }
    for (call, during, error) in mishaps {
        if !judge.has_excuse(call, during.clone(), true) {
            judge.object(during.end, format!("{call} had no cause to fail: {error}"));
        }
    }
    for (&call, sides) in &calls {
        judge.check_cause(call, sides);
        judge.check_counts(call, sides);
        (sides.iter()).for_each(|side| judge.check_noticing(call, side));
        judge.count(sides);
    }
    judge.verdict
}

fn overlap(one: &Range<Time>, other: &Range<Time>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Only the control link of these goes through the firewall.
fn is_fabric(link: &str) -> bool {
    matches!(link, "shm" | "ucx" | "verbs")
}

impl Judge<'_> {
    fn object(&mut self, at: Time, text: String) {
        self.verdict.problems.push(format!("{at:.3?} {text}"));
    }

    fn death_of(&self, process: Process) -> Option<&Fault> {
        let deaths = [Harm::Kill(process), Harm::Restart(process)];
        (self.faults.iter()).find(|fault| deaths.contains(&fault.harm))
    }

    fn pauses_of(&self, process: Process) -> impl Iterator<Item = Range<Time>> {
        self.pauses.get(&process).into_iter().flatten().cloned()
    }

    /// Each cut, with the time after it for which TCP's back-off may keep the link silent.
    fn outages(&self, call: Call) -> impl Iterator<Item = Range<Time>> {
        let cut = Harm::Cut((call.dialler.node, call.listener.node));
        (self.faults.iter())
            .filter(move |fault| fault.harm == cut)
            .map(|fault| {
                let back_off = (fault.until - fault.from).saturating_add(RESEND);
                fault.from..fault.until.saturating_add(back_off)
            })
    }

    /// Whether a process had died, or the two had been kept apart for half of the liveness timeout.
    /// Heartbeats go at each fifth of it and silence is counted in fifths, so no shorter gap may matter.
    fn has_excuse(&self, call: Call, during: Range<Time>, cuts_count: bool) -> bool {
        let pair = [call.dialler, call.listener];
        let has_died = |process| {
            self.death_of(process)
                .is_some_and(|it| it.from <= during.end)
        };
        let window = during.start.saturating_sub(self.liveness + self.slack)..during.end;
        let mut gaps = Vec::from_iter(
            (pair.into_iter().flat_map(|process| self.pauses_of(process)))
                .chain(self.outages(call).filter(|_| cuts_count))
                .filter(|gap| overlap(gap, &window)),
        );
        gaps.sort_by_key(|gap| gap.start);
        let (mut apart, mut reached) = (Duration::ZERO, Time::ZERO);
        for gap in gaps {
            let end = gap.end.min(window.end);
            apart += end.saturating_sub(gap.start.max(reached));
            reached = reached.max(end);
        }
        pair.into_iter().any(has_died) || apart >= self.liveness / 2
    }

    fn check_cause(&mut self, call: Call, sides: &[Side<'_>]) {
        let ends = || sides.iter().filter_map(|side| side.end);
        let failures = ends().filter_map(|(at, end)| Some((at, end.error.as_ref()?)));
        let Some((at, error)) = failures.min() else {
            return;
        };
        // A fabric needs its control link only to open and to close.
        let needs_dialled = sides.len() < 2
            || ends().any(|(_, end)| end.closed_at.is_some())
            || (sides.iter()).any(|side| at < side.opened + self.liveness + self.slack);
        let cuts_count = needs_dialled || !is_fabric(sides[0].link);
        if !ends().any(|(_, end)| end.aborted) && !self.has_excuse(call, at..at, cuts_count) {
            let link = sides[0].link;
            self.object(
                at,
                format!("{call} on {link} had no cause to fail: {error}"),
            );
        }
    }

    fn check_counts(&mut self, call: Call, sides: &[Side<'_>]) {
        let ends = Vec::from_iter(sides.iter().filter_map(|side| side.end));
        let [(at, one), (_, other)] = ends[..] else {
            return;
        };
        for (sender, receiver) in [(one, other), (other, one)] {
            let most = sender.accepted - sender.unsent;
            let least = match sender.error.is_none() || receiver.received_all {
                true => sender.accepted,
                false => most.saturating_sub(sender.unconfirmed),
            };
            if !(least..=most).contains(&receiver.received) {
                let text = format!("the accounts of {call} differ: {sender:?} and {receiver:?}");
                self.object(at, text);
            }
        }
    }

    /// Whether a fault keeps the peer of `side` from being heard.
    fn silences(fault: &Fault, call: Call, side: &Side<'_>) -> bool {
        match fault.harm {
            Harm::Kill(process) | Harm::Restart(process) | Harm::Stop(process) => {
                process == call.other_than(side.process)
            }
            Harm::Cut(edge) => {
                edge == (call.dialler.node, call.listener.node) && !is_fabric(side.link)
            }
            Harm::Rail(..) => false,
        }
    }

    fn check_noticing(&mut self, call: Call, side: &Side<'_>) {
        let own_death = self.death_of(side.process).map(|death| death.from);
        let Some(gone) = side.end.map(|end| end.0).or(own_death) else {
            let text = format!("{} never saw {call} end", side.process);
            return self.object(side.opened, text);
        };
        for fault in self.faults {
            if !Self::silences(fault, call, side)
                || gone < fault.from
                || fault.lifting < side.opened
            {
                continue;
            }
            let is_death = matches!(fault.harm, Harm::Kill(_) | Harm::Restart(_));
            let begun = fault.felt.max(side.opened);
            let mut deadline = begun + if is_death { DEATH_BOUND } else { self.liveness };

            // After its own pause or another cut, a side may yet hear old bytes, and counts anew.
            let other_cuts = self.outages(call).filter(|cut| cut.start != fault.from);
            let mut gaps = Vec::from_iter(self.pauses_of(side.process).chain(other_cuts));
            gaps.sort_by_key(|gap| gap.start);
            let mut is_plain = side.opened < fault.from;
            for gap in gaps {
                if overlap(&gap, &(fault.from..gone.min(deadline + self.slack))) {
                    deadline = deadline.max(gap.end + self.liveness.max(DEATH_BOUND));
                    is_plain = false;
                }
            }

            let (process, link, took) = (side.process, side.link, gone.saturating_sub(fault.felt));
            let end = side.end.map(|end| end.1);
            if deadline + self.slack < gone.min(fault.lifting) {
                let harm = fault.harm;
                let text = format!("{process} took {took:?} to see {harm:?} on {call} over {link}");
                self.object(gone, text);
            }
            let tally = self.verdict.links.entry(link.to_owned()).or_default();
            match end {
                _ if fault.until < gone.saturating_sub(self.liveness) => tally.outlived += 1,
                Some(end) if is_plain && is_death && end.error.is_some() => tally.deaths.push(took),
                Some(end) if is_plain && end.timed_out && gone < fault.lifting => {
                    tally.silences.push(took)
                }
                _ => {}
            }
        }
    }

    fn count(&mut self, sides: &[Side<'_>]) {
        let tally = (self.verdict.links.entry(sides[0].link.to_owned())).or_default();
        tally.connections += 1;
        for (_, end) in sides.iter().filter_map(|side| side.end) {
            tally.messages += end.received;
            tally.transfers += end.transfers;
            tally.bytes += end.bytes;
        }
    }
}

impl Verdict {
    /// Whether the run put `link` to any test.
    pub(crate) fn has_tried(&self, link: &str) -> bool {
        (self.links.get(link)).is_some_and(|tally| tally.messages > 0 && tally.transfers > 0)
    }
}

/// How many there were, their median and their worst.
pub(crate) fn spread(times: &[Duration]) -> String {
    let mut times = times.to_vec();
    times.sort();
    match times.last() {
        Some(worst) => format!(
            "{}: {}, {}",
            times.len(),
            times[times.len() / 2].as_millis(),
            worst.as_millis()
        ),
        None => "none".to_owned(),
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, count) in &self.faults {
            write!(f, "{count} {name}, ")?;
        }
        writeln!(f, "{} dials told of a restart", self.told_of_restart)?;
        writeln!(
            f,
            "link   connections  messages  transfers     MiB  outlived  deaths              silences"
        )?;
        for (link, tally) in &self.links {
            writeln!(
                f,
                "{link:<6}{:>12}{:>10}{:>11}{:>8}{:>10}  {:<20}{}",
                tally.connections,
                tally.messages,
                tally.transfers,
                tally.bytes >> 20,
                tally.outlived,
                spread(&tally.deaths),
                spread(&tally.silences),
            )?;
        }
        writeln!(
            f,
            "Deaths and silences: how many were noticed, then the median and the worst delay in ms."
        )?;
        (self.problems.iter()).try_for_each(|problem| writeln!(f, "BROKEN {problem}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rails::Pair;

    const A: Process = Process { node: 0, life: 0 };
    const B: Process = Process { node: 1, life: 0 };
    const CALL: Call = Call {
        dialler: A,
        listener: B,
        number: 0,
    };

    /// The one objection, if any, to a connection that opened at 0 s and met a fault at 10 s.
    fn objection(fault: Option<(Harm, f64)>, ends: &[(Process, f64, End)]) -> Option<String> {
        let time = |after: f64| Duration::from_secs_f64(10.0 + after);
        let mut history = History::default();
        history.faults.extend(fault.map(|(harm, length)| Fault {
            harm,
            from: time(0.0),
            felt: time(0.0),
            lifting: time(length),
            until: time(length),
        }));
        for process in [A, B] {
            let (call, link) = (CALL, "tcp".to_owned());
            (history.events).push((Time::ZERO, process, Event::Opened { call, link }));
        }
        for (process, at, end) in ends.iter().cloned() {
            (history.events).push((time(at), process, Event::Ended { call: CALL, end }));
        }
        let mut problems = judge(&history, Duration::from_secs(2), Duration::ZERO).problems;
        assert!(problems.len() < 2, "{problems:?}");
        problems.pop()
    }

    fn failed() -> End {
        End {
            error: Some("it failed".to_owned()),
            ..End::default()
        }
    }

    fn says(objection: Option<String>, words: &str) -> bool {
        objection.is_some_and(|text| text.contains(words))
    }

    #[test]
    fn death_must_be_noticed_within_a_second() {
        let kill = Some((Harm::Kill(B), 1e6));
        assert_eq!(objection(kill, &[(A, 0.9, failed())]), None);
        assert!(says(objection(kill, &[(A, 1.1, failed())]), "took 1.1s"));
        assert!(says(objection(kill, &[]), "never saw"));
    }

    #[test]
    fn long_silence_must_be_noticed_and_a_brief_one_outlived() {
        let ends = |at| [(A, at, failed()), (B, at, failed())];
        let cut = |length| Some((Harm::Cut((0, 1)), length));
        assert_eq!(objection(cut(3.0), &ends(1.9)), None);
        let late = [(A, 2.5, failed()), (B, 3.0, failed())];
        assert!(says(objection(Some((Harm::Stop(B), 3.0)), &late), "took"));
        assert!(says(objection(cut(0.2), &ends(1.9)), "no cause"));
        assert!(says(objection(None, &ends(1.9)), "no cause"));
    }

    #[test]
    fn fault_on_one_rail_is_no_cause_to_fail() {
        let cut = Some((Harm::Rail(Pair::of(0), 0, Damage::Cut), 3.0));
        let ends = [(A, 1.9, failed()), (B, 1.9, failed())];
        assert!(says(objection(cut, &ends), "no cause"));
    }

    #[test]
    fn only_unconfirmed_messages_may_be_missing() {
        let outcome = |received| {
            let sender = End {
                aborted: true,
                accepted: 10,
                unconfirmed: 3,
                unsent: 2,
                ..failed()
            };
            let receiver = End {
                received,
                ..failed()
            };
            objection(None, &[(A, 0.0, sender), (B, 0.0, receiver)])
        };
        assert_eq!([5, 8].map(outcome), [None, None]);
        assert!(says(outcome(4), "differ") && says(outcome(9), "differ"));
    }
}
