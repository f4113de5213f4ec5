//! Dead letters, under their cap. Checkpoints carry them along until they are retried or dropped.

use std::collections::{BTreeMap, BTreeSet};

use coalescer_model::{DeadLetter, Error, RecordId, Result, Text, route::MOST_SHARDS};

use crate::{budgets::Divided, division::Tag, records::Slot};

pub struct Letters {
    cap: Divided,
    by_id: BTreeMap<u64, DeadLetter>,
    by_record: BTreeSet<(RecordId, u64)>,
    bytes_by_table: BTreeMap<Text, u64>,
    /// The letters that are known to be one update.
    senders: BTreeMap<u64, Option<Tag>>,
    /// By table, the records whose rejected flush has found no room here.
    held: BTreeMap<Text, Vec<Slot>>,
    /// Ids are never used twice, so that a stale command cannot hit another letter.
    last_id: u64,
    shard: Option<u16>,
    weight: u64,
    /// Kept until the letters change, since the status page asks each second.
    groups: Option<Vec<crate::LetterGroup>>,
}

impl Letters {
    pub fn new(cap: u64, shard: Option<u16>) -> Self {
        Self {
            cap: Divided(cap),
            by_id: BTreeMap::new(),
            by_record: BTreeSet::new(),
            bytes_by_table: BTreeMap::new(),
            senders: BTreeMap::new(),
            held: BTreeMap::new(),
            last_id: 0,
            shard,
            weight: 0,
            groups: None,
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// In a cluster they end in the shard, so that no two shards give out the same.
    pub fn new_ids(&self) -> impl Iterator<Item = u64> + use<> {
        let (step, end) = self.shard.map_or((1, 0), |shard| (MOST_SHARDS.into(), shard.into()));
        (self.last_id / step + 1..).map(move |count| count * step + end)
    }

    pub fn skip_ids_to(&mut self, id: u64) {
        self.last_id = self.last_id.max(id);
    }

    pub fn insert(&mut self, letter: DeadLetter) {
        self.remove(letter.id);
        self.changed();
        self.skip_ids_to(letter.id);
        let weight = letter.weight() as u64;
        self.weight += weight;
        *self.bytes_by_table.entry(letter.record.table.clone()).or_default() += weight;
        self.by_record.insert((letter.record.clone(), letter.id));
        self.by_id.insert(letter.id, letter);
    }

    pub fn remove(&mut self, id: u64) -> Option<DeadLetter> {
        let letter = self.by_id.remove(&id)?;
        self.changed();
        let (table, weight) = (&letter.record.table, letter.weight() as u64);
        self.weight -= weight;
        match self.bytes_of(table) - weight {
            0 => self.bytes_by_table.remove(table),
            left => self.bytes_by_table.insert(table.clone(), left),
        };
        self.by_record.remove(&(letter.record.clone(), id));
        self.senders.remove(&id);
        Some(letter)
    }

    pub fn set_sender(&mut self, id: u64, tag: Option<Tag>) {
        if self.by_id.contains_key(&id) {
            self.senders.insert(id, tag);
        }
    }

    /// The tag of the letter's update, if it is known to be one.
    pub fn sender(&self, id: u64) -> Option<Option<Tag>> {
        self.senders.get(&id).copied()
    }

    fn changed(&mut self) {
        self.groups.take();
    }

    pub fn groups(&mut self) -> Vec<crate::LetterGroup> {
        let ids = || Vec::from_iter(self.by_record.iter().map(|(record, id)| (record, *id)));
        let group = || crate::LetterGroup::candidates(&ids(), |id| self.by_id.get(&id));
        self.groups.get_or_insert_with(group).clone()
    }

    pub fn get(&self, id: u64) -> Result<&DeadLetter> {
        self.by_id
            .get(&id)
            .ok_or_else(|| Error::invalid(format_args!("there is no dead letter {id}")))
    }

    pub fn after(&self, id: u64) -> impl DoubleEndedIterator<Item = &DeadLetter> {
        self.by_id.range(id.saturating_add(1)..).map(|(_, letter)| letter)
    }

    pub fn of(&self, record: &RecordId) -> impl Iterator<Item = &DeadLetter> {
        let ids = self.by_record.range((record.clone(), 0)..=(record.clone(), u64::MAX));
        ids.filter_map(|(_, id)| self.by_id.get(id))
    }

    #[inline]
    pub fn bytes_of(&self, table: &Text) -> u64 {
        self.bytes_by_table.get(table).copied().unwrap_or(0)
    }

    /// As with memory, one table cannot take the last of the cap.
    pub fn has_room(&self, table: &Text, bytes: u64) -> bool {
        self.cap.admits(self.weight, self.bytes_of(table), bytes, 0)
    }

    pub fn hold(&mut self, table: &Text, slot: Slot) {
        self.held.entry(table.clone()).or_default().push(slot);
    }

    pub fn release(&mut self) -> impl Iterator<Item = Slot> + use<> {
        std::mem::take(&mut self.held).into_values().flatten()
    }

    /// Why some table's rejected flushes wait, if any do.
    pub fn blockage(&self) -> Option<Error> {
        self.held.keys().next().map(|table| at_cap(format_args!("table {table:?} has more to add")))
    }

    /// Refuses the writers who would make more: first of records that hold one, then of the table.
    #[inline]
    pub fn check(&self, record: &RecordId) -> Result<()> {
        let table = &record.table;
        if !self.held.is_empty() && self.held.contains_key(table) {
            return Err(at_cap(format_args!("table {table:?} has more to add")));
        }
        if self.weight > self.cap.0 / 4 * 3
            && self.bytes_of(table) > self.cap.reserve() / 4
            && self.of(record).next().is_some()
        {
            return Err(at_cap(format_args!("this record holds one")));
        }
        Ok(())
    }
}

pub fn at_cap(detail: std::fmt::Arguments<'_>) -> Error {
    Error::unavailable(format_args!(
        "the dead letters are at their cap, max_dead_letters, and {detail}; retry or drop them"
    ))
}
