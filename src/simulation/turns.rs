//! Who is sent next, where the store cannot take everyone at once.

use std::{sync::Arc, time::Duration};

use super::{disk::SimulatedDisk, store::Layout, world::now};
use crate::{
    Config, Key, Update,
    buffer::{self, Buffer, Micros, Settings, Submission},
    flush::Scheduler,
    sink::Outcome,
};

const SECOND: Micros = 1_000_000;

/// A buffer with a patch for each key, the lowest being the oldest.
struct Backlog {
    buffer: Buffer,
    scheduler: Scheduler,
    steady: Micros,
}

impl Backlog {
    fn new(records: i64, max_writes_per_second: Option<u32>) -> Self {
        let window = Duration::from_millis(1);
        let config =
            Config { window, max_window: window, max_writes_per_second, ..Config::default() };
        let settings = Settings::new(&config, "simulated".into());
        let recovered =
            buffer::recover(&SimulatedDisk::default(), settings, Arc::new(Layout), 1, now(0));
        let mut buffer = recovered.unwrap().checked(false).unwrap();
        for key in 0..records {
            let (update, now) = (Update::new(key).incr("n", 1), now(key as Micros * 1000));
            let mut submission =
                Submission::new([Ok(update)], &Layout, &Default::default(), now.wall);
            buffer.submit(&mut submission, now);
        }
        Self { buffer, scheduler: Scheduler::new(&config, 1), steady: SECOND }
    }

    /// Runs for a while, and gives the keys that were applied, in order.
    fn run(&mut self, time: Micros, answer: impl Fn(i64) -> Outcome) -> Vec<i64> {
        let (end, mut applied) = (self.steady + time, Vec::new());
        while self.steady < end {
            self.steady += 1000;
            let now = now(self.steady);
            let Some(batch) = self.scheduler.poll(&mut self.buffer, now) else { continue };
            let mut outcomes = Vec::new();
            for flush in &batch.flushes {
                let Key::Int(key) = flush.record().key else { unreachable!() };
                outcomes.push(answer(key));
                applied.extend(matches!(outcomes.last(), Some(Outcome::Applied)).then_some(key));
            }
            self.scheduler.settle(&mut self.buffer, &batch, outcomes, 100, now);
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
