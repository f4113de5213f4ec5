//! What the buffer counts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Buffer, Now};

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
        Stats {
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

    pub fn count_refused(&mut self, count: usize) {
        self.stats.refused += count as u64;
    }
}
