//! All that was done to the processes, and all that they said.

use std::fmt;

use crate::event::{Event, Process, Time};
use crate::plan::Edge;
use crate::rails::{Damage, Pair};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Harm {
    Kill(Process),
    Restart(Process),
    Stop(Process),
    Cut(Edge),
    /// Another rail is whole, so it excuses nothing.
    Rail(Pair, u8, Damage),
}

/// It took hold between `from` and `felt`, and was lifted between `lifting` and `until`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) harm: Harm,
    pub(crate) from: Time,
    pub(crate) felt: Time,
    pub(crate) lifting: Time,
    pub(crate) until: Time,
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) faults: Vec<Fault>,
    pub(crate) events: Vec<(Time, Process, Event)>,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = (self.faults.iter()).map(|fault| (fault.from, format!("{fault:?}")));
        let events =
            (self.events.iter()).map(|(at, process, event)| (*at, format!("{process} {event:?}")));
        let mut lines = Vec::from_iter(faults.chain(events));
        lines.sort();
        (lines.iter()).try_for_each(|(at, line)| writeln!(f, "{at:.3?} {line}"))
    }
}
