//! The table of pending records.

mod open;
mod pages;
mod pending;
mod ticket;

use std::{
    hash::BuildHasher,
    ops::{Index, IndexMut},
    sync::LazyLock,
};

use coalescer_model::{Asker, Name, RecordId};
use hashbrown::HashTable;

use self::pages::Pages;
use crate::division::Tag;
pub use open::Open;
pub use pending::{Conflicted, Pending, Phase, Underway};
pub use ticket::{Claim, Loss, Ticket, fields, rejected, unsure};

/// Where a pending record lies in the table. It stays the same until the record is removed.
pub type Slot = u32;

/// A hash of a record's id, which callers work out before they take the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordHash(u32);

impl RecordHash {
    #[inline]
    pub fn of(record: &RecordId) -> Self {
        static HASHER: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);
        Self(HASHER.hash_one(record) as u32)
    }

    /// Tables keep 32 bits of each hash, so that they can grow without touching the records.
    #[inline]
    pub fn spread(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

const IN_USE: &str = "a slot is kept only while its record is";

/// Records by id and by slot. The index holds slots alone, so each key is stored once.
#[derive(Default)]
pub struct Records {
    slots: Pages<Pending>,
    index: HashTable<(Slot, RecordHash)>,
}

impl Records {
    pub fn find(&self, id: &RecordId) -> Option<Slot> {
        self.find_hashed(RecordHash::of(id), id)
    }

    #[inline]
    pub fn find_hashed(&self, hash: RecordHash, id: &RecordId) -> Option<Slot> {
        let is_it = |&(slot, own): &(Slot, RecordHash)| own == hash && self[slot].id == *id;
        self.index.find(hash.spread(), is_it).map(|&(slot, _)| slot)
    }

    /// Adds a record that is not here yet.
    #[inline]
    pub fn insert(&mut self, pending: Pending) -> Slot {
        let hash = pending.hash;
        let slot = self.slots.insert(pending);
        self.index.insert_unique(hash.spread(), (slot, hash), |(_, hash)| hash.spread());
        slot
    }

    #[inline]
    pub fn remove(&mut self, slot: Slot) -> Pending {
        let pending = self.slots.remove(slot).expect(IN_USE);
        if let Ok(entry) = self.index.find_entry(pending.hash.spread(), |entry| entry.0 == slot) {
            entry.remove();
        }
        if self.slots.is_empty() && self.slots.end() > 1 << 16 {
            *self = Self::default();
        }
        pending
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&Pending> {
        self.slots.get(slot)
    }

    /// Loads these records' places in the index into the processor's cache. In a loop of its own,
    /// the misses overlap. Among the other work of a removal, each is waited for.
    pub fn warm(&self, slots: impl Iterator<Item = Slot>) {
        for (slot, hash) in Vec::from_iter(slots.map(|slot| (slot, self[slot].hash))) {
            std::hint::black_box(self.index.find(hash.spread(), |entry| entry.0 == slot));
        }
    }

    /// Follows the record's open patch, for a caller who waits for these fields to be stored.
    #[inline]
    pub fn claim(
        &mut self,
        slot: Option<Slot>,
        index: usize,
        fields: Option<Vec<Name>>,
        tag: Option<Tag>,
        asker: Option<Asker>,
    ) -> Option<Claim> {
        let (fields, ticket) = (fields?, self[slot?].open_ticket()?);
        Some(Claim { index, fields, ticket, tag, may_lack_tag: false, asker })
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
