//! What is kept of records between reads of the store, and the reads that are under way.
//!
//! A read may or may not see a flush that lands meanwhile, so each read collects those, and its
//! fence tells which it lacks. Local answers keep their copies in one, and reads keep hot records
//! in another, outside the lock: a record can be large, and a copy is only its numbers.

use std::collections::HashMap;

use coalescer_model::{Flush, Key, RecordId, Text};
use indexmap::{
    IndexMap,
    map::{RawEntryApiV1, raw_entry_v1::RawEntryMut},
};

use crate::{records::RecordHash, time::Micros};

pub struct Held<Value> {
    pub value: Value,
    /// When the read began that it is from.
    pub read_at: Micros,
    /// Since somebody last looked whether it is worth keeping.
    pub uses: u32,
    pub weight: u64,
}

pub struct Read<End> {
    pub started: Micros,
    /// The flushes that have been stored meanwhile, or `None` if the read must start over.
    pub landed: Option<Vec<Flush>>,
    /// How those who wait learn of its end.
    pub end: End,
}

type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

pub struct Cache<Value, End> {
    /// Callers bring the hash, so it needs no hasher.
    held: IndexMap<RecordId, Held<Value>, ()>,
    weight: u64,
    /// Where the search for room goes on.
    hand: usize,
    reads: Map<Text, Map<Key, Read<End>>>,
    read_count: usize,
}

impl<Value, End> Default for Cache<Value, End> {
    fn default() -> Self {
        Self {
            held: IndexMap::with_hasher(()),
            weight: 0,
            hand: 0,
            reads: Map::default(),
            read_count: 0,
        }
    }
}

impl<Value, End> Cache<Value, End> {
    #[inline]
    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// Its index holds until the next removal.
    #[inline]
    pub fn find(&self, record: &RecordId, hash: RecordHash) -> Option<usize> {
        self.held.raw_entry_v1().index_from_hash(hash.spread(), |it| it == record)
    }

    #[inline]
    pub fn at(&mut self, index: usize) -> &mut Held<Value> {
        &mut self.held[index]
    }

    pub fn get(&mut self, record: &RecordId) -> Option<&mut Held<Value>> {
        self.find(record, RecordHash::of(record)).map(|index| self.at(index))
    }

    #[inline]
    pub fn grow(&mut self, index: usize, growth: i64) {
        let weight = &mut self.held[index].weight;
        *weight = weight.saturating_add_signed(growth);
        self.weight = self.weight.saturating_add_signed(growth);
    }

    /// For a record that is not held.
    pub fn insert(&mut self, record: &RecordId, held: Held<Value>) {
        let hash = RecordHash::of(record).spread();
        if let RawEntryMut::Vacant(entry) =
            self.held.raw_entry_mut_v1().from_hash(hash, |it| it == record)
        {
            self.weight += held.weight;
            entry.insert_hashed_nocheck(hash, record.clone(), held);
        }
    }

    pub fn remove(&mut self, record: &RecordId) -> Option<Held<Value>> {
        self.remove_at(self.find(record, RecordHash::of(record))?)
    }

    fn remove_at(&mut self, index: usize) -> Option<Held<Value>> {
        let (_, held) = self.held.swap_remove_index(index)?;
        self.weight -= held.weight;
        Some(held)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RecordId, &Held<Value>)> {
        self.held.iter()
    }

    /// Lets go of records in turn. One that was used since the last round gets one more.
    #[inline]
    pub fn shrink_to(&mut self, cap: u64) {
        while self.weight > cap && !self.held.is_empty() {
            self.hand %= self.held.len();
            if std::mem::take(&mut self.held[self.hand].uses) == 0 {
                self.remove_at(self.hand);
            }
            // A removal puts the newest record here, and that must outlast the others.
            self.hand += 1;
        }
    }

    /// For a record that has lost updates to a dead letter, or was changed in the store itself.
    pub fn discard(&mut self, record: &RecordId) {
        self.remove(record);
        self.read(record).into_iter().for_each(|read| read.landed = None);
    }

    pub fn discard_all(&mut self) {
        (self.held, self.weight) = (IndexMap::with_hasher(()), 0);
        self.reads.values_mut().flat_map(Map::values_mut).for_each(|read| read.landed = None);
    }

    #[inline]
    pub fn read(&mut self, record: &RecordId) -> Option<&mut Read<End>> {
        if self.read_count == 0 {
            return None;
        }
        self.reads.get_mut(&record.table)?.get_mut(&record.key)
    }

    /// How many reads there are, and how many of them are of this table.
    pub fn count_reads(&self, table: &Text) -> (usize, usize) {
        (self.read_count, self.reads.get(table).map_or(0, Map::len))
    }

    pub fn begin_read(&mut self, record: &RecordId, end: End, now: Micros) {
        let read = Read { started: now, landed: Some(Vec::new()), end };
        let table = self.reads.entry(record.table.clone()).or_default();
        self.read_count += usize::from(table.insert(record.key.clone(), read).is_none());
    }

    /// Takes a flush that has been stored.
    #[inline]
    pub fn landed(&mut self, flush: &Flush) {
        if let Some(Read { landed: Some(landed), .. }) = self.read(flush.record()) {
            landed.push(flush.clone());
        }
    }

    pub fn end_read(&mut self, record: &RecordId) -> Option<Read<End>> {
        let table = self.reads.get_mut(&record.table)?;
        let read = table.remove(&record.key)?;
        self.read_count -= 1;
        if table.is_empty() {
            self.reads.remove(&record.table);
        }
        Some(read)
    }

    pub fn retain_reads(&mut self, keeps: impl Fn(&Read<End>) -> bool) {
        self.reads.retain(|_, table| {
            table.retain(|_, read| keeps(read));
            !table.is_empty()
        });
        self.read_count = self.reads.values().map(Map::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_record_outlasts_the_others_though_all_were_used() {
        let mut cache = Cache::<(), ()>::default();
        for (key, weight) in (0..10).map(|key| (key, 1)).chain([(10, 3)]) {
            cache.insert(&key.into(), Held { value: (), read_at: 0, uses: 1, weight });
            cache.shrink_to(10);
        }
        assert_eq!((cache.get(&10.into()).is_some(), cache.weight()), (true, 10));
    }
}
