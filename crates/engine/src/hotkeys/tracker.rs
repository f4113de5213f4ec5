//! The heaviest records of a sliding period, in fixed memory.
//!
//! This is Space-Saving with eviction in bulk. A heavy record is never evicted, so its count is
//! all that was seen of it.

use std::collections::HashMap;

use coalescer_model::RecordId;

/// The period slides by one of these at a time.
pub const SLICES: usize = 10;
const CAPACITY: usize = 2048;
const LEAST_CAPACITY: usize = 48;

#[derive(Default)]
struct Counts {
    slices: [u64; SLICES],
    /// What it may have had before it was taken in. It gives a newcomer time to prove itself.
    credit: u64,
}

impl Counts {
    fn sum(&self) -> u64 {
        self.slices.iter().sum()
    }
}

pub struct Tracker {
    capacity: usize,
    records: HashMap<RecordId, Counts, foldhash::fast::RandomState>,
    totals: Counts,
    current: usize,
}

impl Tracker {
    /// Shards have a part of the records each, and so a part of the room.
    pub fn new(shards: u16) -> Self {
        let (capacity, (records, totals)) = (CAPACITY / usize::from(shards), Default::default());
        Self { capacity: capacity.max(LEAST_CAPACITY), records, totals, current: 0 }
    }

    pub fn add(&mut self, record: &RecordId, weight: u64) {
        self.totals.slices[self.current] += weight;
        if let Some(counts) = self.records.get_mut(record) {
            counts.slices[self.current] += weight;
            return;
        }
        if self.records.len() == self.capacity {
            let rank = |counts: &Counts| counts.sum() + counts.credit;
            let mut ranks: Vec<_> = self.records.values().map(rank).collect();
            let median = *ranks.select_nth_unstable(self.capacity / 2).1;
            self.records.retain(|_, counts| rank(counts) > median);
            self.totals.credit = median;
        }
        let mut counts = Counts { credit: self.totals.credit, ..Counts::default() };
        counts.slices[self.current] = weight;
        self.records.insert(record.clone(), counts);
    }

    /// Forgets the oldest slice.
    pub fn slide(&mut self) {
        self.current = (self.current + 1) % SLICES;
        for counts in self.records.values_mut().chain([&mut self.totals]) {
            counts.slices[self.current] = 0;
            counts.credit -= counts.credit.div_ceil(SLICES as u64);
        }
        self.records.retain(|_, counts| counts.sum() > 0);
    }

    pub fn total(&self) -> u64 {
        self.totals.sum()
    }

    pub fn count(&self, record: &RecordId) -> u64 {
        self.records.get(record).map_or(0, Counts::sum)
    }

    /// The heaviest first.
    pub fn top(&self, limit: usize) -> Vec<(&RecordId, u64)> {
        let mut all: Vec<_> = self.records.iter().map(|(id, counts)| (id, counts.sum())).collect();
        let order = |a: &(&RecordId, u64), b: &(&RecordId, u64)| b.1.cmp(&a.1).then(a.0.cmp(b.0));
        if all.len() > limit {
            all.select_nth_unstable_by(limit, order);
            all.truncate(limit);
        }
        all.sort_unstable_by(order);
        all
    }
}
