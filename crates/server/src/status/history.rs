//! The last five minutes of this instance.

use std::{collections::VecDeque, time::Instant};

use coalescer_engine::Stats;
use parking_lot::Mutex;
use serde_json::json;

const SAMPLES: usize = 301;
const RATE_SAMPLES: usize = 11;

type Sample = (Instant, Stats);

fn rates((before, old): &Sample, (at, new): &Sample) -> (f64, f64) {
    let seconds = at.duration_since(*before).as_secs_f64().max(0.001);
    let rate = |old: u64, new: u64| new.saturating_sub(old) as f64 / seconds;
    (rate(old.accepted, new.accepted), rate(old.store_writes, new.store_writes))
}

/// A sample a second, so that a page opened in an incident shows how it began.
#[derive(Default)]
pub struct History(Mutex<VecDeque<Sample>>);

impl History {
    pub fn add(&self, stats: &Stats) {
        let mut samples = self.0.lock();
        samples.push_back((Instant::now(), stats.clone()));
        if samples.len() > SAMPLES {
            samples.pop_front();
        }
    }

    /// Updates and store writes a second, lately.
    pub fn rates(&self) -> (f64, f64) {
        let samples = self.0.lock();
        let ends = samples.get(samples.len().saturating_sub(RATE_SAMPLES)).zip(samples.back());
        ends.map(|(old, new)| rates(old, new)).unwrap_or_default()
    }

    pub fn points(&self) -> Vec<serde_json::Value> {
        let samples = self.0.lock();
        let point = |(before, sample): (&Sample, &Sample)| {
            let ((updates, writes), (at, new)) = (rates(before, sample), sample);
            let percent = |part: u64, cap: u64| 100.0 * part as f64 / cap.max(1) as f64;
            json!({
                "ago": at.elapsed().as_secs_f64(),
                "updates": updates,
                "writes": writes,
                "lag": new.oldest_age.as_secs_f64(),
                "memory": percent(new.memory_bytes, new.max_memory_bytes),
                "journal": percent(new.journal_bytes, new.max_journal_bytes),
            })
        };
        samples.iter().zip(samples.iter().skip(1)).map(point).collect()
    }
}
