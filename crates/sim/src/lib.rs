//! A deterministic simulation of the promises. A seed replays a run:
//!
//! `COALESCER_SEEDS=17..18 cargo test -p coalescer-sim`
#![cfg(test)]
#![allow(clippy::unwrap_used)]

#[macro_use]
extern crate coalescer_deadline;

mod budgets;
mod callers;
mod deposed;
mod disk;
mod expiry;
mod fixture;
mod history;
mod input;
mod instance;
mod isolation;
mod model;
mod partitions;
mod reads;
mod sabotage;
mod setback;
mod shelf;
mod store;
mod topic;
mod turns;
mod unread;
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

/// A test for each planted bug. Those of the history show only in seeds that keep all of it.
macro_rules! planted {
    ($($name:ident: $sabotage:ident in every $step:literal,)+) => {$(
        #[test]
        fn $name() {
            let is_caught = |&seed: &u64| World::new(seed, Some(Sabotage::$sabotage)).run().is_err();
            assert!((0..).step_by($step).take(300).filter(is_caught).nth(2).is_some());
        }
    )+};
}

planted! {
    a_sync_that_does_nothing_is_caught: Sync in every 1,
    a_fence_that_is_ignored_is_caught: FenceCheck in every 1,
    a_send_before_its_seal_is_durable_is_caught: DurableSeal in every 1,
    a_lost_wake_is_caught: Wakes in every 1,
    a_cache_without_news_is_caught: CacheNews in every 1,
    a_conflict_without_its_parent_is_caught: LinkedTables in every 1,
    a_copy_without_its_fence_is_caught: CopyFence in every 1,
    an_unseen_claim_is_caught: ClaimCheck in every 1,
    an_answer_of_a_deposed_owner_is_caught: OwnerCheck in every 1,
    ids_on_disk_before_their_updates_are_caught: EarlyShelf in every 3,
    an_input_that_is_numbered_anew_is_caught: Numbers in every 1,
    a_history_out_of_order_is_caught: HistoryOrder in every 4,
    a_history_that_goes_too_soon_is_caught: History in every 4,
    a_repair_out_of_order_is_caught: RepeatOrder in every 4,
    a_withdrawal_of_what_was_applied_is_caught: Doubt in every 1,
}
