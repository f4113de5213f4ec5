//! What is pending for one record, and the table of all such records.

use std::{
    hash::BuildHasher,
    ops::{Index, IndexMut},
    sync::Arc,
};

use hashbrown::HashTable;

use super::{Micros, pages::Pages, ticket::Ticket};
use crate::model::{Flush, Millis, Patch, RecordId, Rejection};

/// Where a pending record lies in the table. It stays the same until the record is removed.
pub type Slot = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Waits for `due`. With nothing open, it is kept only to remember its pace.
    Gathering,
    /// In the scheduler's hands: queued or being sent.
    Scheduled,
    /// Waits to send its flush again.
    BackingOff,
}

pub struct Pending {
    pub id: RecordId,
    /// The updates accepted since the last seal. Empty if there are none.
    pub open: Patch,
    pub open_weight: u64,
    pub open_updates: u32,
    /// When the first of them was accepted.
    pub since: Micros,
    /// When their window ends.
    pub due: Micros,
    pub phase: Phase,
    /// How often the window has doubled.
    pub widened: u8,
    /// Boxed, because most pending records have neither.
    pub rare: Option<Box<Rare>>,
}

#[derive(Default)]
pub struct Rare {
    pub open_ticket: Option<Arc<Ticket>>,
    pub underway: Option<Underway>,
}

/// A sealed patch, until every part of it is stored or a dead letter.
pub struct Underway {
    pub flush: Flush,
    /// Set while `flush` is the empty one that cancels this rejected one.
    pub rejected: Option<(Flush, Rejection)>,
    /// The parts of a divided patch that follow `flush`, last first.
    pub parts: Vec<Patch>,
    pub since: Micros,
    pub updates: u32,
    pub weight: u64,
    /// Since when `flush` may have been applied unbeknown to us.
    pub doubt_since: Option<Millis>,
    pub failures: u8,
    pub ticket: Option<Arc<Ticket>>,
}

impl Underway {
    pub fn new(flush: Flush, since: Micros) -> Self {
        Self {
            flush,
            rejected: None,
            parts: Vec::new(),
            since,
            updates: 0,
            weight: 0,
            doubt_since: None,
            failures: 0,
            ticket: None,
        }
    }

    /// The flush that carries the patch, which is not the one being sent while it is cancelled.
    pub fn original(&self) -> &Flush {
        self.rejected.as_ref().map_or(&self.flush, |(rejected, _)| rejected)
    }

    pub fn overhead(record: &RecordId) -> u64 {
        (size_of::<Rare>() + 224 + record.weight()) as u64
    }

    pub fn weigh(&self) -> u64 {
        let parts = self.parts.iter().map(|part| size_of::<Patch>() + part.weight());
        Self::overhead(self.flush.record())
            + (self.original().patch().weight() + parts.sum::<usize>()) as u64
    }
}

impl Pending {
    pub fn new(id: RecordId) -> Self {
        Self {
            id,
            open: Patch::default(),
            open_weight: 0,
            open_updates: 0,
            since: 0,
            due: 0,
            phase: Phase::Gathering,
            widened: 0,
            rare: None,
        }
    }

    /// A record's weight without its patches: its slot, its index entry and its timer.
    #[inline]
    pub fn overhead(id: &RecordId) -> u64 {
        (size_of::<Self>() + 48 + id.weight()) as u64
    }

    #[inline]
    pub fn has_open(&self) -> bool {
        self.open_updates > 0
    }

    pub fn underway(&self) -> Option<&Underway> {
        self.rare.as_ref()?.underway.as_ref()
    }

    pub fn underway_mut(&mut self) -> Option<&mut Underway> {
        self.rare.as_mut()?.underway.as_mut()
    }

    pub fn set_underway(&mut self, underway: Underway) {
        self.rare.get_or_insert_default().underway = Some(underway);
    }

    pub fn take_underway(&mut self) -> Option<Underway> {
        let underway = self.rare.as_mut()?.underway.take();
        self.rare.take_if(|rare| rare.open_ticket.is_none());
        underway
    }

    pub fn open_ticket(&mut self) -> Option<Arc<Ticket>> {
        self.has_open()
            .then(|| self.rare.get_or_insert_default().open_ticket.get_or_insert_default().clone())
    }

    pub fn underway_ticket(&mut self) -> Option<Arc<Ticket>> {
        Some(self.underway_mut()?.ticket.get_or_insert_default().clone())
    }

    /// When the oldest of its pending updates was accepted.
    pub fn unstored_since(&self) -> Micros {
        self.underway().map_or(self.since, |underway| underway.since)
    }

    pub fn is_idle(&self) -> bool {
        !self.has_open() && self.underway().is_none()
    }
}

const IN_USE: &str = "a slot is kept only while its record is";

/// Records by id and by slot. The index holds slots alone, so each key is stored once.
#[derive(Default)]
pub struct Records {
    slots: Pages<Pending>,
    index: HashTable<(Slot, u32)>,
    hasher: foldhash::fast::RandomState,
}

/// The index keeps 32 bits of each hash, so that it can grow without touching the records.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Records {
    #[inline]
    fn hash(&self, id: &RecordId) -> u32 {
        self.hasher.hash_one(id) as u32
    }

    #[inline]
    pub fn find(&self, id: &RecordId) -> Option<Slot> {
        let is_it = |&(slot, _): &(Slot, u32)| self[slot].id == *id;
        self.index.find(spread(self.hash(id)), is_it).map(|&(slot, _)| slot)
    }

    /// Adds a record that is not here yet.
    pub fn insert(&mut self, id: RecordId) -> Slot {
        let hash = self.hash(&id);
        let slot = self.slots.insert(Pending::new(id));
        self.index.insert_unique(spread(hash), (slot, hash), |&(_, hash)| spread(hash));
        slot
    }

    pub fn remove(&mut self, slot: Slot) -> Pending {
        let pending = self.slots.remove(slot).expect(IN_USE);
        if let Ok(entry) = self.index.find_entry(spread(self.hash(&pending.id)), |e| e.0 == slot) {
            entry.remove();
        }
        if self.slots.is_empty() && self.slots.end() > 1 << 16 {
            *self = Self::default();
        }
        pending
    }

    pub fn get(&self, slot: Slot) -> Option<&Pending> {
        self.slots.get(slot)
    }

    /// No slot in use is this high.
    pub fn end(&self) -> Slot {
        self.slots.end()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.slots.iter()
    }
}

impl Index<Slot> for Records {
    type Output = Pending;
    #[inline]
    fn index(&self, slot: Slot) -> &Pending {
        self.slots.get(slot).expect(IN_USE)
    }
}

impl IndexMut<Slot> for Records {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Pending {
        self.slots.get_mut(slot).expect(IN_USE)
    }
}
