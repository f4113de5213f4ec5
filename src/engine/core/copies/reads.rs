//! The reads that local copies wait for, and those that have just failed.

use std::collections::HashMap;

use tokio::sync::watch::Sender;

use crate::{
    Error,
    engine::core::Micros,
    model::{Flush, RecordId, Text},
};

/// How long a failure stands. It outlasts a client's longest pause, so that the client sees it.
const FAILURE_LIFE: Micros = 1_000_000;
/// A table whose reads hang or fail takes no more than its part.
pub const READS_A_TABLE: usize = 2048;
const READS: usize = 4 * READS_A_TABLE;

pub enum Read {
    Running {
        started: Micros,
        /// The flushes that have been stored meanwhile, or `None` once some are dead letters.
        landed: Option<Vec<Flush>>,
        /// Those who wait see it dropped.
        end: Sender<()>,
    },
    Failed(Error, Micros),
}

type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

#[derive(Default)]
pub struct Reads {
    tables: Map<Text, Map<crate::Key, Read>>,
    count: usize,
    swept_at: Micros,
}

impl Reads {
    #[inline]
    pub fn get_mut(&mut self, record: &RecordId) -> Option<&mut Read> {
        if self.count == 0 {
            return None;
        }
        self.tables.get_mut(&record.table)?.get_mut(&record.key)
    }

    pub fn has_room(&self, record: &RecordId) -> bool {
        self.count < READS && self.tables.get(&record.table).map_or(0, Map::len) < READS_A_TABLE
    }

    pub fn begin(&mut self, record: &RecordId, now: Micros) {
        let end = Sender::new(());
        self.insert(record, Read::Running { started: now, landed: Some(Vec::new()), end });
    }

    pub fn insert(&mut self, record: &RecordId, read: Read) {
        let table = self.tables.entry(record.table.clone()).or_default();
        self.count += usize::from(table.insert(record.key.clone(), read).is_none());
    }

    pub fn remove(&mut self, record: &RecordId) -> Option<Read> {
        let table = self.tables.get_mut(&record.table)?;
        let read = table.remove(&record.key)?;
        self.count -= 1;
        if table.is_empty() {
            self.tables.remove(&record.table);
        }
        Some(read)
    }

    #[cfg(feature = "resp")]
    pub fn start_over(&mut self) {
        for read in self.tables.values_mut().flat_map(Map::values_mut) {
            if let Read::Running { landed, .. } = read {
                *landed = None;
            }
        }
    }

    /// Forgets old failures, a few times a second.
    #[inline]
    pub fn sweep(&mut self, now: Micros) {
        if self.count == 0 || now < self.swept_at + FAILURE_LIFE / 8 {
            return;
        }
        self.swept_at = now;
        self.tables.retain(|_, table| {
            table.retain(
                |_, read| !matches!(read, Read::Failed(_, at) if *at + FAILURE_LIFE <= now),
            );
            !table.is_empty()
        });
        self.count = self.tables.values().map(Map::len).sum();
    }
}
