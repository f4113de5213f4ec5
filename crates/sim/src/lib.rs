//! A deterministic simulation of the promises. A seed replays a run:
//!
//! `COALESCER_SEEDS=17..18 cargo test -p coalescer-sim`
#![cfg(test)]
#![allow(clippy::unwrap_used)]

#[macro_use]
extern crate coalescer_deadline;

mod callers;
mod deposed;
mod disk;
mod fixture;
mod history;
mod instance;
mod isolation;
mod model;
mod reads;
mod sabotage;
mod setback;
mod store;
mod topic;
mod turns;
mod world;

use self::{sabotage::Sabotage, world::World};

fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("COALESCER_SEEDS").unwrap_or_else(|_| "0..300".into());
    let (first, end) = seeds.split_once("..").expect("COALESCER_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn the_promises_hold_under_faults() {
    for seed in seeds() {
        assert_eq!(World::new(seed, None).run(), Ok(()), "seed {seed}");
    }
}

#[test]
fn answers_survive_a_restart_after_the_clock_has_gone_back() {
    for seed in [3615, 16018] {
        assert_eq!(World::new(seed, None).run(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_healthy_table_does_not_notice_stuck_ones() {
    for seed in seeds().step_by(20) {
        assert_eq!(isolation::run(seed), Ok(()), "seed {seed}");
    }
}

#[test]
fn each_missing_safeguard_is_caught() {
    use Sabotage::*;
    for sabotage in [
        Sync,
        FenceCheck,
        DurableSeal,
        Wakes,
        CacheNews,
        LinkedTables,
        CopyFence,
        ClaimCheck,
        OwnerCheck,
        HistoryOrder,
        History,
        RepeatOrder,
    ] {
        let mut caught = (0..300).filter(|&seed| World::new(seed, Some(sabotage)).run().is_err());
        assert!(caught.nth(2).is_some(), "{sabotage:?} was caught in under 3 of 300 runs");
    }
}
