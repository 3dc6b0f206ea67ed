//! Which fault comes when. It depends on the seed and the flags alone.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;

use crate::Args;
use crate::rails::Pair;

/// A dialler and a listener.
pub(crate) type Edge = (u8, u8);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    Surge(u8),
    /// The node stays down until a later `Start`.
    Kill(u8),
    Start(u8),
    /// A new process takes the port at once.
    Restart(u8),
    Stop(u8),
    Resume(u8),
    Cut(Edge),
    Heal(Edge),
}

/// The nodes that `node` dials. No two nodes dial each other.
pub(crate) fn listeners(node: u8, args: &Args) -> Vec<u8> {
    if args.rails {
        let pair = Pair::of(node);
        return Vec::from_iter((node == pair.dialler()).then(|| pair.listener()));
    }
    let (node, nodes) = (u16::from(node), u16::from(args.nodes));
    (1..=2)
        .filter(move |step| 2 * step < nodes)
        .map(move |step| ((node + step) % nodes) as u8)
        .collect()
}

/// The steps in order, each with its time from the start.
pub(crate) fn draw(args: &Args, seed: u64) -> Vec<(Duration, Step)> {
    let mut random = Rng::with_seed(seed);
    let mut node_free_at = vec![Duration::ZERO; args.nodes.into()];
    let mut edge_free_at = HashMap::new();
    let (mut steps, mut now, mut faults) = (Vec::new(), Duration::ZERO, 0);
    while faults < args.faults {
        let node = random.u8(..args.nodes);
        let peers = listeners(node, args);
        let edge = (node, peers[random.usize(..peers.len())]);
        if node_free_at[usize::from(node)] > now || edge_free_at.get(&edge) > Some(&now) {
            now += args.pace / 20;
            continue;
        }
        now += args.pace.mul_f64(0.2 + 1.6 * random.f64());
        // A connection must outlive a brief fault, and must not outlive a long one.
        let brief = args.liveness.mul_f64(0.02 + 0.13 * random.f64());
        let long = args.liveness.mul_f64(1.1 + 0.3 * random.f64()) + args.slack;
        let length = if random.u8(..5) < 2 { long } else { brief };
        let at = now + Duration::from_micros(random.u64(2_000..25_000));
        let kinds = if args.device.is_some() { 7 } else { 20 };
        let script = match random.u8(..kinds) {
            0..4 => vec![(at, Step::Kill(node)), (at + 4 * brief, Step::Start(node))],
            4..7 => vec![(at, Step::Restart(node))],
            7 if faults + 2 <= args.faults => {
                faults += 1;
                vec![(at, Step::Stop(node)), (at + length, Step::Restart(node))]
            }
            // The peer times out, and then nothing tells it of the death.
            8 if faults + 3 <= args.faults => {
                faults += 2;
                let cut = at + long;
                edge_free_at.insert(edge, cut + 2 * brief);
                steps.extend([(cut, Step::Cut(edge)), (cut + 2 * brief, Step::Heal(edge))]);
                vec![(at, Step::Stop(node)), (cut + brief, Step::Restart(node))]
            }
            7..13 => vec![(at, Step::Stop(node)), (at + length, Step::Resume(node))],
            _ => vec![(at, Step::Cut(edge)), (at + length, Step::Heal(edge))],
        };
        match script[script.len() - 1] {
            (end, Step::Heal(_)) => _ = edge_free_at.insert(edge, end),
            // Time to connect again, so that the next fault has something to hit.
            (end, _) => node_free_at[usize::from(node)] = end + args.pace,
        }
        steps.push((now, Step::Surge(node)));
        steps.extend(script);
        faults += 1;
    }
    steps.sort_by_key(|step| step.0);
    steps
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn seed_decides_exactly_the_faults_that_were_asked_for() {
        let args = Args::parse_from(["chaos"]);
        let steps = draw(&args, 1);
        assert_eq!(steps, draw(&args, 1));
        assert_ne!(steps, draw(&args, 2));
        let faults = steps.iter().filter(|(_, step)| {
            matches!(
                step,
                Step::Kill(_) | Step::Restart(_) | Step::Stop(_) | Step::Cut(_)
            )
        });
        assert_eq!(faults.count(), 1000);
    }
}
