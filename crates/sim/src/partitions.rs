//! Calls that merge in the partitions, against the same calls under the lock.

use std::time::Duration;

use coalescer_core::{Now, Origin, Receipt, Route, Terms};
use coalescer_model::{Config, Decimal, ErrorKind, RecordId, Update};
use fastrand::Rng;

use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    store::Store,
};

struct Side {
    config: Config,
    disk: SimulatedDisk,
    instance: Instance,
    store: Store,
    /// How many calls have merged in the partitions, whole and in part. The other side has none.
    passed: Option<[u32; 2]>,
}

impl Side {
    fn new(seed: u64, passed: Option<[u32; 2]>) -> Self {
        let (mut config, disk) = (Config::default(), SimulatedDisk::default());
        config.window = Duration::from_millis(5);
        config.flush_size = [4000, 1 << 20][seed as usize % 2];
        let mut instance = Instance::start(&disk, &config, seed, at(0)).unwrap();
        instance.uses_partitions = false;
        Self { config, disk, instance, store: Store::default(), passed }
    }

    /// Unlike the rest of the simulation, it leaves the records lent out for the next call.
    fn call(&mut self, (updates, terms): Call, now: Now) -> Vec<Result<Receipt, ErrorKind>> {
        let mut submission = self.instance.check(updates, terms, now);
        submission.encode(now.wall);
        let Instance { core, partitions, .. } = &mut self.instance;
        if let Some(passed) = &mut self.passed
            && let Some(route) = Route::of(&submission, now)
            && let Some(passage) = core.enter(partitions, &mut submission, route)
        {
            passage.run(&mut submission);
            passed[usize::from(submission.is_held_back())] += 1;
        }
        if submission.is_held_back() {
            self.instance.offer(&mut submission, false, now);
        }
        Vec::from_iter(submission.results.into_iter().map(|it| it.map_err(|why| why.kind())))
    }

    fn sync(&mut self, now: Now) {
        self.instance.with(|_| ());
        (0..4).for_each(|_| _ = self.instance.journal(now));
    }

    /// Stores what is due, and gives what it then has pending.
    fn flush(&mut self, now: Now) -> [u64; 3] {
        self.sync(now);
        while let Some(batch) = self.instance.poll(now) {
            self.sync(now);
            let apply = |flush| self.store.apply(flush, &mut Rng::with_seed(1));
            let outcomes = batch.flushes.iter().map(apply).collect();
            self.instance.settle(&batch, outcomes, 0, now);
        }
        let stats = self.instance.core.view().stats(now);
        [stats.accepted, stats.pending_records, stats.memory_bytes]
    }

    fn restart(&mut self, seed: u64, now: Now) {
        self.sync(now);
        self.instance = Instance::start(&self.disk, &self.config, seed, now).unwrap();
        self.instance.uses_partitions = false;
    }
}

type Call = (Vec<Update>, Terms);

fn update(rng: &mut Rng, number: i64) -> Update {
    let update = Update::new(RecordId::new(["a", "bb"][rng.usize(..2)], rng.i64(0..40)));
    match rng.u32(..200) {
        0 => update.append("n", [number]),
        1 => update,
        // Under the smaller `flush_size` it is left behind, and no lighter one may pass it.
        2..6 => update.append("order", ["x".repeat(2500)]),
        6..80 => update.incr("n", 1),
        80..100 => update.max("top", number).set("last", number),
        100..120 => update.incr("spend", Decimal::new(number, 2)),
        _ => update.append_capped("order", [number], 50),
    }
}

/// A new call of one of three senders, of which the last has a position, or else a recent one again.
fn next_call(rng: &mut Rng, calls: &mut Vec<Call>) -> Call {
    if !calls.is_empty() && rng.u32(..5) == 0 {
        return calls[rng.usize(calls.len().saturating_sub(4)..calls.len())].clone();
    }
    let first = 1 + 100 * calls.len() as u64;
    let sequences = Vec::from_iter(first..first + rng.u64(1..60));
    let updates = Vec::from_iter(sequences.iter().map(|&number| update(rng, number as i64)));
    let origin = match rng.u32(..3) {
        0 => None,
        1 => Some(("client", first.saturating_sub(100 * rng.u64(..4)), None)),
        _ => Some(("file", first, Some(first.to_string().into()))),
    };
    let origin = origin.map(|(name, floor, position)| Origin {
        producer: name.into(),
        sequences,
        floor,
        position,
        ..Origin::default()
    });
    calls.push((updates, Terms { origin, ..Terms::default() }));
    // One that is lost on its way comes late or never.
    if rng.u32(..10) == 0 { next_call(rng, calls) } else { calls[calls.len() - 1].clone() }
}

#[test]
fn results_memory_journal_and_store_are_the_same_either_way() {
    let mut passed = [0; 2];
    for seed in 0..20 {
        let (rng, calls) = (&mut Rng::with_seed(seed), &mut Vec::new());
        let (mut own, mut other) = (Side::new(seed, Some(passed)), Side::new(seed, None));
        for step in 0..200 {
            let now = at(step * 300);
            match rng.u32(..40) {
                0 => [&mut own, &mut other].into_iter().for_each(|it| it.restart(step, now)),
                1..4 => assert_eq!(own.flush(now), other.flush(now), "seed {seed}, step {step}"),
                _ => {
                    let call = next_call(rng, calls);
                    let results = own.call(call.clone(), now);
                    assert_eq!(results, other.call(call, now), "seed {seed}, step {step}");
                }
            }
        }
        for second in 1..20 {
            assert_eq!(own.flush(at(second * 1_000_000)), other.flush(at(second * 1_000_000)));
        }
        assert_eq!(own.flush(at(20_000_000))[1], 0);
        assert_eq!(own.store.records, other.store.records, "seed {seed}");
        passed = own.passed.unwrap();
    }
    assert!(passed[0] > 500 && passed[1] > 200, "{passed:?}");
}

#[test]
fn a_call_with_more_gaps_than_a_producer_may_have_is_accepted_whole() {
    let mut side = Side::new(1, Some([0; 2]));
    let numbered = |numbers: std::ops::Range<u64>| {
        let (producer, sequences) = ("client".into(), numbers.collect());
        Terms {
            origin: Some(Origin { producer, sequences, ..Origin::default() }),
            ..Terms::default()
        }
    };
    side.call((vec![Update::new("deleted").delete()], numbered(1..2)), at(0));
    let update = |n: i64| if n % 2 == 0 { Update::new("deleted") } else { Update::new(n) };
    let updates = Vec::from_iter((0..10_000).map(|n| update(n).set("n", n)));
    let results = side.call((updates, numbered(2..10_002)), at(0));
    assert_eq!(results, vec![Ok(Receipt::default()); 10_000]);
}

#[test]
fn records_leave_in_the_order_of_their_arrival_also_after_a_crash() {
    for has_crashed in [false, true] {
        let mut side = Side::new(1, Some([0; 2]));
        let updates = Vec::from_iter((0..500).map(|key| Update::new(key).incr("n", 1)));
        side.call((updates.clone(), Terms::default()), at(0));
        side.sync(at(0));
        if has_crashed {
            side.restart(2, at(0));
        }
        let batch = side.instance.poll(at(1_000_000)).unwrap();
        assert!(batch.flushes.iter().map(|it| it.record()).eq(updates.iter().map(Update::record)));
        assert_eq!(side.passed, Some([1, 0]));
    }
}

#[test]
fn an_increment_passes_no_set_however_late_in_its_call_folding_begins() {
    for others in [0, 10, 40, 400] {
        let mut side = Side::new(1, Some([0; 2]));
        let incr = |key: &str| Update::new(key).incr("n", 1);
        let mut updates = vec![incr("a")];
        updates.extend((0..others).map(|key| Update::new(key).incr("n", 1)));
        updates.extend([Update::new("a").set("n", 5), incr("b"), incr("b"), incr("a")]);
        side.call((updates, Terms::default()), at(0));
        side.flush(at(1_000_000));
        let stored = ["a", "b"].map(|key| side.store.records[&key.into()].int("n"));
        assert_eq!(stored, [Some(6), Some(2)], "{others}");
    }
}
