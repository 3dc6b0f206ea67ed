//! The order in which pairs of ports are tried.

use std::cmp::Reverse;

use rivelet_proto::route::MAX_PAIRS;

/// A dialler's port and a listener's that may reach each other.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    /// Their places in the two sides' lists.
    pub(super) ports: [usize; 2],
    pub(super) merit: Merit,
}

/// More is better, and an earlier field counts for more than all later ones.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Merit {
    /// The slower port's. It comes first, since the dialled address is often a management network's.
    pub(super) megabits: u32,
    /// How many of the two have the control link's address.
    pub(super) dialled: u8,
    /// How many are on a NUMA node of their process.
    pub(super) near: u8,
    /// The leading bits that their GIDs share.
    pub(super) shared_bits: u32,
}

/// The best few. One dead port does not use up the tries: those that share no port with a better
/// one come first. The two ports that were dialled are known to be wired, so they are always among them.
pub(super) fn rank(mut rest: Vec<Candidate>) -> Vec<Candidate> {
    rest.sort_by_key(|it| Reverse(it.merit));
    let mut ranked = Vec::<Candidate>::new();
    while ranked.len() < MAX_PAIRS && !rest.is_empty() {
        let is_apart = |it: &Candidate| {
            (ranked.iter()).all(|known| (0..2).all(|side| known.ports[side] != it.ports[side]))
        };
        ranked.push(rest.remove(rest.iter().position(is_apart).unwrap_or(0)));
    }
    let is_dialled = |it: &&Candidate| it.merit.dialled == 2;
    if ranked.iter().find(is_dialled).is_none()
        && let Some(&dialled) = rest.iter().find(is_dialled)
    {
        ranked[MAX_PAIRS - 1] = dialled;
    }
    ranked
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two equal hosts, each port with its speed. Port 0 was dialled, and each port shares a subnet with its twin.
    fn order(speeds: &[u32]) -> Vec<[usize; 2]> {
        let all = (0..speeds.len()).flat_map(|a| (0..speeds.len()).map(move |b| [a, b]));
        let candidate = |ports @ [a, b]: [usize; 2]| Candidate {
            ports,
            merit: Merit {
                megabits: speeds[a].min(speeds[b]),
                dialled: u8::from(a == 0) + u8::from(b == 0),
                near: 2,
                shared_bits: if a == b { 120 } else { 104 },
            },
        };
        Vec::from_iter(rank(all.map(candidate).collect()).iter().map(|it| it.ports))
    }

    #[test]
    fn faster_fabric_comes_before_the_dialled_one_which_is_always_tried() {
        assert_eq!(order(&[25, 400])[..2], [[1, 1], [0, 0]]);
        assert_eq!(order(&[100, 100])[..2], [[0, 0], [1, 1]]);
        assert_eq!(
            order(&[25, 400, 400, 400, 400, 400]),
            [[1, 1], [2, 2], [3, 3], [0, 0]]
        );
        assert_eq!(order(&[25]), [[0, 0]]);
    }
}
