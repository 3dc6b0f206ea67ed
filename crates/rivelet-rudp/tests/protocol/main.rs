//! Connections on a simulated network and a virtual clock.

mod delivery;
mod fairness;
mod lifecycle;
mod memory;
mod mtu;
mod network;
mod strangers;
mod sweep;

/// Runs `case` for each seed, or only for the one in `RIVELET_SEED`. A failure names its seed.
fn each_seed(count: u64, case: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let chosen = std::env::var("RIVELET_SEED")
        .ok()
        .map(|seed| seed.parse().unwrap());
    for seed in chosen.map_or(0..count, |seed| seed..seed + 1) {
        assert!(
            std::panic::catch_unwind(|| case(seed)).is_ok(),
            "replay this with RIVELET_SEED={seed}"
        );
    }
}
