//! What the engine counts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Core, Micros, Now, records::Pending, schedule::Aside};
use crate::{
    RecordId,
    engine::diagnosis::{Backlog, Facts, Refusals},
    model::Reply,
};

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
    /// Updates with limits, takes included, that were granted.
    pub takes_granted: u64,
    /// Those of which a limit failed.
    pub takes_denied: u64,
    /// Updates that changed nothing, because their row does not exist and may not be made.
    pub missing_rows: u64,
    /// How often another writer was seen to have changed a field that local answers judge.
    pub outside_changes: u64,
    /// Memory of the copies that local answers are given from.
    pub copy_bytes: u64,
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
    /// Why no update can be accepted: the journal cannot be written, or the engine has failed.
    pub journal_error: Option<String>,
}

impl Stats {
    pub(super) fn count_reply(&mut self, reply: &Reply) {
        self.takes_granted += u64::from(reply.granted == Some(true));
        self.takes_denied += u64::from(reply.is_denial());
    }

    /// Two engines or instances taken as one.
    pub(crate) fn join(self, other: Self) -> Self {
        macro_rules! joined {
            ($($sum:ident),+) => {
                Self {
                    $($sum: self.$sum.saturating_add(other.$sum),)+
                    oldest_age: self.oldest_age.max(other.oldest_age),
                    id_horizon: self.id_horizon.min(other.id_horizon),
                    store_error: self.store_error.or(other.store_error),
                    journal_error: self.journal_error.or(other.journal_error),
                }
            };
        }
        joined! {
            accepted, duplicates, refused, store_writes, busy, unavailable, in_doubt, rejected,
            dead_letters_made, takes_granted, takes_denied, reads, store_reads, record_wait,
            buffer_wait, hot_records, large_records, cache_bytes, dead_letters, pending_records,
            widened_records, memory_bytes, max_memory_bytes, journal_bytes, max_journal_bytes,
            open_breakers, in_flight, in_flight_limit, outside_changes, copy_bytes, missing_rows
        }
    }
}

impl Core {
    /// Without what the runtime counts: reads, and hot and large records.
    pub fn stats(&self, now: Now) -> Stats {
        let ages = &self.schedule.ages;
        let oldest = ages.oldest().into_iter().chain(ages.oldest_aside(Aside::Letters)).min();
        let mut stats = Stats {
            copy_bytes: self.copies.weight(),
            dead_letters: self.letters.len() as u64,
            memory_bytes: self.budgets.memory(),
            max_memory_bytes: self.settings.max_memory,
            journal_bytes: self.staging.journal_bytes(),
            max_journal_bytes: self.settings.max_journal,
            oldest_age: Duration::from_micros(
                oldest.map_or(0, |since| now.steady.saturating_sub(since)),
            ),
            id_horizon: Duration::from_secs(self.duplicates.ids.horizon(now).into()),
            journal_error: self.staging.fault().map(ToString::to_string),
            ..self.totals.clone()
        };
        self.schedule.lanes.report(&mut stats);
        stats.store_error =
            stats.store_error.or_else(|| Some(self.letters.blockage()?.to_string()));
        stats
    }

    /// Adds what it knows. Updates with a stamp below `recovered_before` are from before the start.
    pub fn report(&self, facts: &mut Facts, recovered_before: Micros, now: Now) {
        facts.backlogs.extend(self.schedule.ages.oldest_by_share().map(|(share, stamp)| {
            let table = self.shares.table(share);
            let window =
                table.map(|table| Duration::from_micros(self.settings.rules(table).window));
            Backlog {
                table: table.cloned(),
                age: Duration::from_micros(now.steady.saturating_sub(stamp)),
                window: window.unwrap_or_else(|| self.settings.longest_window()),
                is_recovered: stamp < recovered_before,
            }
        }));
        facts.waiting_writers += self.budgets.line.waiting() as u64;
        Refusals::add(&mut facts.held_back, self.refusals.held_back.report(now.steady));
        Refusals::add(&mut facts.invalid, self.refusals.invalid.report(now.steady));
        if let Some(oldest) = self.letters.after(0).next() {
            let age = u64::try_from(now.wall - oldest.time.as_millisecond()).unwrap_or(0);
            facts.oldest_letter = facts.oldest_letter.max(Duration::from_millis(age));
        }
        if let Some(why) = self.letters.blockage() {
            facts.letters_blockage = Some(why.to_string());
        }
    }

    /// A record's window, and the age of its oldest unstored update.
    pub fn window_and_lag(&self, record: &RecordId, now: Now) -> [Duration; 2] {
        let pending = self.records.find(record).map(|slot| &self.records[slot]);
        let (steps, asks) = pending.map_or((0, false), |it| (it.widened, it.open.asks()));
        let since = pending.filter(|it| !it.is_idle()).map(Pending::unstored_since);
        let window = self.settings.rules(&record.table).hurried_if(asks).widened(steps);
        [window, since.map_or(0, |since| now.steady.saturating_sub(since))]
            .map(Duration::from_micros)
    }

    pub fn count_wait(&mut self, on_records: bool, time: Duration) {
        *(if on_records { &mut self.totals.record_wait } else { &mut self.totals.buffer_wait }) +=
            time;
    }

    /// What no update would set off while there are none. Says whether more is to do.
    pub fn tick(&mut self, now: Now) -> bool {
        if self.budgets.wants_hurry() {
            self.hurry();
        }
        self.duplicates.expire(4096, now)
    }
}
