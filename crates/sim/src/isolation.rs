//! A healthy table beside stuck ones that are flooded: it is never refused, its lag stays bounded,
//! and the caps hold.

use std::time::Duration;

use coalescer_core::{Batch, Micros};
use coalescer_model::{Config, Conflict, Flush, Key, Outcome, RecordId, Rejection, Update};
use fastrand::Rng;

use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    sabotage::Verdict,
};

const TICK: Micros = 5000;
const SECOND: Micros = 1_000_000;
/// As long as the names of the stuck tables, so that all are on one node.
const HEALTHY: &str = "fit";
/// Keys of the healthy table that the store forbids, sent before any other.
const FORBIDDEN: i64 = 4;

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Missing,
    Hangs,
    Busy,
    Rejects,
    Conflicts,
}

struct Scene {
    troubles: Vec<Trouble>,
    instance: Instance,
    /// Each with the time at which the store answers.
    calls: Vec<(Batch, Micros)>,
    /// The healthy records that are not stored yet, with the time of their acceptance.
    unstored: Vec<(RecordId, Micros)>,
}

impl Scene {
    fn trouble(&self, flush: &Flush) -> Option<Trouble> {
        let RecordId { table, key, .. } = flush.record();
        let is_forbidden = matches!(key, Key::Int(..0));
        table[1..]
            .parse()
            .ok()
            .map(|number: usize| self.troubles[number])
            .or(is_forbidden.then_some(Trouble::Missing))
    }

    fn answer(&self, flush: &Flush) -> Outcome {
        match self.trouble(flush) {
            Some(Trouble::Missing) => Outcome::Unavailable("missing".into()),
            Some(Trouble::Hangs) => Outcome::InDoubt("no answer".into()),
            Some(Trouble::Busy) => Outcome::Busy,
            _ if flush.cancels().is_some() => Outcome::Applied,
            Some(Trouble::Rejects) => Outcome::Rejected(Rejection::new("a check fails")),
            Some(Trouble::Conflicts) => {
                Outcome::Conflict(Conflict::new(Rejection::new("no parent"), [].into()))
            }
            None => Outcome::Applied,
        }
    }

    /// Does all that can be done at this time.
    fn work(&mut self, steady: Micros) {
        let now = at(steady);
        for (batch, _) in Vec::from_iter(self.calls.extract_if(.., |(_, end)| *end <= steady)) {
            let outcomes = batch.flushes.iter().map(|flush| self.answer(flush)).collect();
            self.unstored
                .retain(|(record, _)| batch.flushes.iter().all(|flush| flush.record() != record));
            self.instance.settle(&batch, outcomes, TICK, now);
        }
        for _ in 0..20 {
            self.instance.journal(now);
            if let Some(batch) = self.instance.poll(now) {
                let hangs = batch
                    .flushes
                    .iter()
                    .any(|flush| matches!(self.trouble(flush), Some(Trouble::Hangs)));
                self.calls.push((batch, steady + if hangs { 8 * SECOND } else { TICK }));
            }
        }
    }
}

pub fn run(seed: u64) -> Verdict {
    use Trouble::*;
    let mut rng = Rng::with_seed(seed);
    let window = Duration::from_millis(rng.u64(..100));
    let mut config = Config::default();
    config.window = window;
    config.max_memory = 1 << rng.u8(20..22);
    config.max_batch = rng.u32(50..200);
    let troubles = Vec::from_iter(
        (0..rng.usize(1..6)).map(|_| [Missing, Hangs, Busy, Rejects, Conflicts][rng.usize(..5)]),
    );
    let instance = Instance::start(&SimulatedDisk::default(), &config, seed, at(0)).unwrap();
    let mut scene = Scene { troubles, instance, calls: Vec::new(), unstored: Vec::new() };
    for key in 1..=FORBIDDEN * i64::from(rng.bool()) {
        scene.instance.write(Update::new(-key).table(HEALTHY).incr("n", 1), at(0));
    }
    let text = "x".repeat(rng.usize(..2000));
    let longest_lag = window.as_micros() as Micros + 400_000;
    for steady in (0..10 * SECOND).step_by(TICK as usize) {
        for _ in 0..10 {
            let table = format!("t{:02}", rng.usize(..scene.troubles.len()));
            scene
                .instance
                .write(Update::new(rng.i64(0..)).table(table).set("text", &text), at(steady));
        }
        if rng.u8(..10) == 0 {
            let record = RecordId::new(HEALTHY, steady as i64);
            let written = scene.instance.write(Update::new(&record).incr("n", 1), at(steady));
            written.results[0]
                .as_ref()
                .map_err(|error| format!("{:?}: refused: {error}", scene.troubles))?;
            scene.unstored.push((record, steady));
        }
        scene.work(steady);
        let core = &scene.instance.core;
        let is_late =
            scene.unstored.first().is_some_and(|(_, accepted)| steady > accepted + longest_lag);
        // Each stuck table may have some hundred records sealed past the cap.
        let seals = 600 * (256 + u64::from(config.max_batch)) * scene.troubles.len() as u64;
        let is_over = core.view().stats(at(steady)).memory_bytes
            > config.max_memory + core.view().letters().weight() + seals
            || core.view().letters().weight() > core.view().settings().max_letters;
        if is_late || is_over {
            return Err(format!(
                "{:?}: late: {is_late}, at {steady}: {:?}",
                scene.troubles,
                core.view().stats(at(steady))
            ));
        }
    }
    Ok(())
}
