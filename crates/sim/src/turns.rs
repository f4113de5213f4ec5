//! Who is sent next, where the store cannot take everyone at once.

use std::time::Duration;

use coalescer_core::Micros;
use coalescer_model::{Config, Key, Outcome, Rejection, Update};

use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    store::ORDERED,
};

const SECOND: Micros = 1_000_000;

/// An instance with a patch for each key, the lowest being the oldest.
struct Backlog {
    instance: Instance,
    steady: Micros,
}

impl Backlog {
    fn new(records: i64, max_writes_per_second: Option<u32>) -> Self {
        let window = Duration::from_millis(1);
        let mut config = Config::default();
        config.window = window;
        config.max_window = window;
        config.max_writes_per_second = max_writes_per_second;
        let mut instance = Instance::start(&SimulatedDisk::default(), &config, 1, at(0)).unwrap();
        for key in 0..records {
            instance.write(Update::new(key).incr("n", 1), at(key as Micros * 1000));
        }
        Self { instance, steady: SECOND }
    }

    /// Runs for a while, and gives the keys that were applied, in order.
    fn run(&mut self, time: Micros, answer: impl Fn(i64) -> Outcome) -> Vec<i64> {
        let (end, mut applied) = (self.steady + time, Vec::new());
        while self.steady < end {
            self.steady += 1000;
            let now = at(self.steady);
            let Some(batch) = self.instance.poll(now) else { continue };
            let mut outcomes = Vec::new();
            for flush in &batch.flushes {
                let Key::Int(key) = flush.record().key else { unreachable!() };
                if flush.cancels().is_some() {
                    outcomes.push(Outcome::Applied);
                    continue;
                }
                outcomes.push(answer(key));
                applied.extend(matches!(outcomes.last(), Some(Outcome::Applied)).then_some(key));
            }
            self.instance.settle(&batch, outcomes, 100, now);
        }
        applied
    }
}

fn down(_: i64) -> Outcome {
    Outcome::Unavailable("down".into())
}

#[test]
fn records_that_keep_failing_do_not_use_up_the_cap_on_writes() {
    for failure in [Outcome::Busy, down(0), Outcome::InDoubt("no reply".into())] {
        let answer = |key| if key < 40 { failure.clone() } else { Outcome::Applied };
        let applied = Backlog::new(50, Some(10)).run(300 * SECOND, answer);
        assert_eq!(applied.len(), 10, "{failure:?}");
    }
}

#[test]
fn records_that_keep_failing_do_not_take_every_probe() {
    let mut backlog = Backlog::new(50, None);
    backlog.run(20 * SECOND, down);
    let applied =
        backlog.run(120 * SECOND, |key| if key < 40 { down(key) } else { Outcome::Applied });
    assert_eq!(applied.len(), 10);
}

#[test]
fn after_the_probes_the_backlog_drains_oldest_first() {
    let mut backlog = Backlog::new(500, None);
    backlog.run(60 * SECOND, down);
    // The last probes are out of their backoff by the time that the breaker closes.
    backlog.steady += 3 * SECOND;
    let applied = backlog.run(10 * SECOND, |_| Outcome::Applied);
    assert_eq!(applied.len(), 500);
    assert!(applied[12..].is_sorted(), "{applied:?}");
}

#[test]
fn good_records_behind_thousands_of_forbidden_ones_are_stored_within_seconds() {
    for forbidden in [200, 2000, 20_000] {
        let mut backlog = Backlog::new(forbidden, None);
        backlog.steady = 30 * SECOND;
        backlog.run(10 * SECOND, down);
        for key in 1..=1000 {
            backlog.instance.write(Update::new(-key).incr("n", 1), at(backlog.steady));
        }
        let time = if forbidden <= 2000 { SECOND / 20 } else { 5 * SECOND };
        let applied = backlog.run(time, |key| if key < 0 { Outcome::Applied } else { down(key) });
        assert_eq!(applied.len(), 1000, "behind {forbidden}");
    }
}

#[test]
fn a_record_that_fails_every_call_that_it_is_in_ends_up_alone() {
    let mut backlog = Backlog::new(1000, None);
    backlog.steady = 2 * SECOND;
    for _ in 0..60_000 {
        backlog.steady += 1000;
        let now = at(backlog.steady);
        let Some(batch) = backlog.instance.poll(now) else { continue };
        let has_it = batch.flushes.iter().any(|flush| flush.record().key == 7.into());
        let outcome = if has_it { Outcome::InDoubt("no reply".into()) } else { Outcome::Applied };
        backlog.instance.settle(&batch, vec![outcome; batch.flushes.len()], 100, now);
    }
    assert_eq!(backlog.instance.core.view().stats(at(backlog.steady)).pending_records, 1);
}

#[test]
fn rows_of_another_shape_pass_a_flood_whose_lone_updates_need_no_history() {
    let mut backlog = Backlog::new(20_000, None);
    backlog.steady = 30 * SECOND;
    for key in 1..=10 {
        backlog.instance.write(Update::new(-key).incr("n", -1), at(backlog.steady - SECOND));
    }
    let answer =
        |key| if key < 0 { Outcome::Applied } else { Outcome::Rejected(Rejection::new("no")) };
    // Timers come due 2,048 at a time, and the flood alone would take 40 calls.
    assert_eq!(backlog.run(SECOND / 50, answer).len(), 10);
    backlog.run(SECOND, answer);
    // The journal was never written, so a search of it would have found no update.
    let letters = backlog.instance.core.view().letters();
    assert_eq!(letters.after(0).filter(|it| letters.sender(it.id).is_some()).count(), 20_000);
}

#[test]
fn a_backlog_goes_in_the_order_of_its_keys_and_ahead_of_newer_records() {
    let mut backlog = Backlog::new(0, None);
    let mut write = |keys: std::ops::Range<i64>| {
        for key in keys.rev() {
            let update = Update::new(key).table(ORDERED).incr("n", 1);
            backlog.instance.write(update, at(backlog.steady));
        }
        backlog.run(1000, |_| Outcome::Applied)
    };
    let mut applied = write(5000..7000);
    assert_eq!(applied.len(), 1000);
    applied.extend(write(0..1500));
    applied.extend(backlog.run(SECOND, |_| Outcome::Applied));
    assert_eq!(applied, Vec::from_iter((5000..7000).chain(0..1500)));
}
