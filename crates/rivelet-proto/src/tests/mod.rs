//! The protocol on a seeded, simulated link and a virtual clock.

mod budget;
mod handshake;
mod liar;
mod opening;
mod rail_sim;
mod rails;
mod sim;
mod traffic;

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
