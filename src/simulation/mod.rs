//! A deterministic simulation of the promises. A seed replays a run:
//!
//! `COALESCER_SEEDS=17..18 cargo test --lib simulation`
#![allow(clippy::unwrap_used)]

mod disk;
mod fixture;
mod model;
mod reads;
mod store;
mod turns;
mod world;

use world::World;

/// A safeguard taken away, to show that the simulation notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sabotage {
    Sync,
    FenceCheck,
    DurableSeal,
}

#[test]
fn the_promises_hold_under_faults() {
    let seeds = std::env::var("COALESCER_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (first, end) = seeds.split_once("..").expect("COALESCER_SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        assert_eq!(World::new(seed, None).run(), Ok(()), "seed {seed}");
    }
}

#[test]
fn each_missing_safeguard_is_caught() {
    for sabotage in [Sabotage::Sync, Sabotage::FenceCheck, Sabotage::DurableSeal] {
        let caught =
            (0..20).filter(|&seed| World::new(seed, Some(sabotage)).run().is_err()).count();
        assert!(caught >= 5, "{sabotage:?} was caught in only {caught} of 20 runs");
    }
}
