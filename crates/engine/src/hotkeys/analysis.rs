//! What a run of updates would do, worked out without a journal or a store.

use std::{collections::HashMap, time::Duration};

use coalescer_model::{Config, Record, RecordId, Result, Update, timestamp};

use super::{
    HotRecord, LargeRecord, Top,
    report::{self, TOP},
};

/// Counts updates exactly, and so keeps every record in memory.
pub struct Analysis {
    config: Config,
    rate: f64,
    updates: u64,
    records: HashMap<RecordId, Seen>,
}

#[derive(Default)]
struct Seen {
    record: Record,
    updates: u64,
    bytes: u64,
    flushes: u64,
    /// When its window ends, in seconds.
    due: f64,
    patch_bytes: u64,
}

/// What an [`Analysis`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Findings {
    /// Updates that fit their records.
    pub updates: u64,
    /// Distinct records: the fewest writes that any window could reach.
    pub records: u64,
    /// Writes with the configured windows, at the assumed rate.
    pub store_writes: u64,
    /// The hot and large records, at the assumed rate.
    pub top: Top,
}

impl Analysis {
    /// Supposes that `rate` updates arrive each second, and that the store starts empty.
    pub fn new(config: &Config, rate: std::num::NonZeroU32) -> Self {
        Self {
            config: config.clone(),
            rate: rate.get().into(),
            updates: 0,
            records: HashMap::new(),
        }
    }

    fn window(&self, record: &RecordId) -> Duration {
        let own = self.config.tables.get(&*record.table).and_then(|table| table.window);
        own.unwrap_or(self.config.window)
    }

    /// Takes the next update, unless it would be refused or rejected.
    pub fn add(&mut self, update: Update) -> Result<()> {
        let (id, now) = (update.record.clone(), self.updates as f64 / self.rate);
        let (window, time) = (self.window(&id).as_secs_f64(), timestamp((now * 1000.0) as i64));
        let patch = update.into_patch(time)?;
        let seen = self.records.entry(id).or_default();
        patch.apply(&mut seen.record, time)?;
        if now >= seen.due {
            seen.flushes += 1;
            seen.due = if patch.asks() { now } else { now + window };
        }
        let bytes = patch.encoded_bytes() as u64;
        (seen.updates, seen.bytes) = (seen.updates + 1, seen.bytes + bytes);
        seen.patch_bytes = seen.patch_bytes.max(bytes);
        self.updates += 1;
        Ok(())
    }

    /// The findings so far.
    pub fn findings(&self) -> Findings {
        let seconds = self.updates as f64 / self.rate;
        let records = || self.records.iter().filter(|(_, seen)| seen.updates > 0);
        let hottest = |measure: fn(&Seen) -> u64| {
            let mut all = Vec::from_iter(records().map(|(id, seen)| (id, measure(seen))));
            let total = all.iter().map(|(_, count)| count).sum();
            all.sort_unstable_by_key(|&(id, count)| (std::cmp::Reverse(count), id));
            let describe = |(id, count)| HotRecord {
                window: self.window(id),
                ..HotRecord::counted(id, count, total, seconds)
            };
            all.into_iter().take(TOP).map(describe).collect()
        };
        let sizes = records().map(|(id, seen)| LargeRecord {
            record: id.clone(),
            bytes: coalescer_model::json::to_string(&seen.record).len() as u64,
            members: seen.record.most_members(),
            patch_bytes: seen.patch_bytes,
        });
        let top = Top {
            period: Duration::from_secs_f64(seconds),
            writes: hottest(|seen| seen.updates),
            bytes: hottest(|seen| seen.bytes),
            large: report::largest(sizes.collect(), &self.config.monitor),
            ..Top::default()
        };
        let store_writes = records().map(|(_, seen)| seen.flushes).sum();
        Findings { updates: self.updates, records: records().count() as u64, store_writes, top }
    }
}
