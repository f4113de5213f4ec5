//! What the buffer counts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Buffer, Now, pending::Pending};
use crate::hotkeys::Top;

/// Totals since the start, and the present state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Updates accepted.
    pub accepted: u64,
    /// Updates skipped, because their id or sequence number was accepted before.
    pub duplicates: u64,
    /// Updates refused, for good or for now.
    pub refused: u64,
    /// Flushes applied.
    pub store_writes: u64,
    /// Flushes answered *busy*.
    pub busy: u64,
    /// Flushes answered *unavailable*.
    pub unavailable: u64,
    /// Flushes answered *in doubt*.
    pub in_doubt: u64,
    /// Flushes answered *rejected*.
    pub rejected: u64,
    /// Dead letters made.
    pub dead_letters_made: u64,
    /// Takes granted.
    pub takes_granted: u64,
    /// Takes that found too little.
    pub takes_denied: u64,
    /// Reads of a record.
    pub reads: u64,
    /// Reads that went to the store, refreshes of the cache included.
    pub store_reads: u64,
    /// How long writers have waited for a record's cap, summed over writers.
    pub record_wait: Duration,
    /// How long writers have waited for a global cap, summed over writers.
    pub buffer_wait: Duration,
    /// Records past a threshold of traffic.
    pub hot_records: u64,
    /// Records past a threshold of size, up to 100.
    pub large_records: u64,
    /// Memory that the read cache takes.
    pub cache_bytes: u64,
    /// Dead letters held now.
    pub dead_letters: u64,
    /// Records with something unstored.
    pub pending_records: u64,
    /// Records whose window busy answers have widened.
    pub widened_records: u64,
    /// Memory that pending records and dead letters take.
    pub memory_bytes: u64,
    /// The cap on `memory_bytes`.
    pub max_memory_bytes: u64,
    /// The journal's size on disk.
    pub journal_bytes: u64,
    /// The cap on `journal_bytes`.
    pub max_journal_bytes: u64,
    /// How long ago the oldest unstored update was accepted, or recovered.
    pub oldest_age: Duration,
    /// How long an update's id is really remembered: less than configured, once the ids are at their cap.
    pub id_horizon: Duration,
    /// Nodes of the store whose breaker is not closed.
    pub open_breakers: u64,
    /// Calls to the store under way.
    pub in_flight: u64,
    /// How many such calls are allowed now, over all nodes.
    pub in_flight_limit: u64,
    /// The last error of a node that has not recovered since.
    pub store_error: Option<String>,
    /// Why the journal cannot be written, while that lasts.
    pub journal_error: Option<String>,
}

impl Buffer {
    pub fn stats(&self, now: Now) -> Stats {
        let oldest = self.timers.oldest().map_or(0, |since| now.steady.saturating_sub(since));
        let (hot_records, large_records) = self.detector.counts();
        Stats {
            hot_records,
            large_records,
            cache_bytes: self.cache.weight(),
            dead_letters: self.letters.len() as u64,
            memory_bytes: self.memory(),
            max_memory_bytes: self.settings.max_memory,
            journal_bytes: self.checkpoints.journal_bytes,
            max_journal_bytes: self.settings.max_journal,
            oldest_age: Duration::from_micros(oldest),
            id_horizon: Duration::from_secs(self.ids.horizon(&self.settings, now).into()),
            journal_error: self.checkpoints.fault.as_ref().map(ToString::to_string),
            ..self.stats.clone()
        }
    }

    /// The hot and large records, each with its window and its lag.
    pub fn top(&mut self, now: Now) -> Top {
        let mut top = self.detector.top(now.steady);
        for hot in
            [&mut top.writes, &mut top.reads, &mut top.bytes, &mut top.busy].into_iter().flatten()
        {
            let pending = self.records.find(&hot.record).map(|slot| &self.records[slot]);
            let (steps, asks) = pending.map_or((0, false), |it| (it.widened, it.open.asks()));
            let since = pending.filter(|it| !it.is_idle()).map(Pending::unstored_since);
            hot.window = Duration::from_micros(
                self.settings.rules(&hot.record.table).hurried_if(asks).widened(steps),
            );
            hot.lag =
                Duration::from_micros(since.map_or(0, |since| now.steady.saturating_sub(since)));
        }
        top
    }

    pub fn count_wait(&mut self, on_records: bool, time: Duration) {
        *(if on_records { &mut self.stats.record_wait } else { &mut self.stats.buffer_wait }) +=
            time;
    }

    pub fn count_refused(&mut self, count: usize) {
        self.stats.refused += count as u64;
    }
}
