//! When records expire in the store, as far as this start's flushes have told.

use coalescer_model::{Millis, RecordId};
use hashbrown::HashTable;

use super::RecordHash;

struct Known {
    record: RecordId,
    hash: RecordHash,
    deadline: Millis,
}

/// A hash table is half empty at worst.
fn weigh(record: &RecordId) -> usize {
    2 * size_of::<Known>() + record.weight()
}

pub struct Deadlines {
    all: HashTable<Known>,
    weight: usize,
    cap: usize,
    /// None is earlier.
    soonest: Millis,
}

impl Deadlines {
    pub fn new(cap: u64) -> Self {
        Self { all: HashTable::new(), weight: 0, cap: cap as usize, soonest: Millis::MAX }
    }

    #[inline]
    pub fn weight(&self) -> u64 {
        self.weight as u64
    }

    #[inline]
    pub fn of(&self, record: &RecordId, hash: RecordHash) -> Option<Millis> {
        if self.all.is_empty() {
            return None;
        }
        Some(self.all.find(hash.spread(), |it| it.record == *record)?.deadline)
    }

    #[inline]
    pub fn set(&mut self, record: &RecordId, hash: RecordHash, deadline: Option<Millis>) {
        if deadline.is_some() || !self.all.is_empty() {
            self.change(record, hash, deadline);
        }
    }

    fn change(&mut self, record: &RecordId, hash: RecordHash, deadline: Option<Millis>) {
        self.soonest = self.soonest.min(deadline.unwrap_or(Millis::MAX));
        match (self.all.find_entry(hash.spread(), |it| it.record == *record), deadline) {
            (Ok(mut known), Some(deadline)) => known.get_mut().deadline = deadline,
            (Ok(known), None) => self.weight -= weigh(&known.remove().0.record),
            // The Redis port has Redis judge the expiry of its keys.
            (Err(_), Some(deadline)) if !record.is_raw() => {
                let known = Known { record: record.clone(), hash, deadline };
                self.all.insert_unique(hash.spread(), known, |it| it.hash.spread());
                self.weight += weigh(record);
                if self.weight > self.cap {
                    self.keep_sooner_half();
                }
            }
            (Err(_), _) => {}
        }
    }

    fn keep_sooner_half(&mut self) {
        let mut deadlines = Vec::from_iter(self.all.iter().map(|it| it.deadline));
        let median = *deadlines.select_nth_unstable(self.all.len() / 2).1;
        self.retain(|it| it.deadline < median);
    }

    /// Forgets those that have passed, but for records with pending updates.
    pub fn expire(&mut self, now: Millis, is_pending: impl Fn(RecordHash, &RecordId) -> bool) {
        if self.soonest <= now {
            self.retain(|it| it.deadline > now || is_pending(it.hash, &it.record));
        }
    }

    fn retain(&mut self, keeps: impl Fn(&Known) -> bool) {
        self.all.retain(|it| keeps(it));
        self.weight = self.all.iter().map(|it| weigh(&it.record)).sum();
        self.soonest = self.all.iter().map(|it| it.deadline).min().unwrap_or(Millis::MAX);
    }
}
