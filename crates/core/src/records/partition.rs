//! The pending records whose keys hash to one partition.

use std::hint::black_box;

use arrayvec::ArrayVec;
use coalescer_model::RecordId;
use hashbrown::HashTable;

use super::{PARTITIONS, Pending, RecordHash, Slot, pages::Pages};

/// So many records are loaded into the cache together.
pub const WARMED: usize = 64;
const STRIDE: Slot = PARTITIONS as Slot;

/// Records by id and by slot. The index holds slots alone, so each key is stored once.
#[derive(Default)]
pub struct Partition {
    pages: Pages<Pending>,
    index: HashTable<(Slot, RecordHash)>,
}

/// Has the processor load the open patches. In a loop of its own, the misses overlap.
#[inline]
pub fn warm_patches<'a>(records: impl Iterator<Item = &'a Pending>) {
    let patches = records.take(WARMED).filter_map(|pending| {
        black_box((pending.hash, pending.id.table.len()));
        pending.open.boxed()
    });
    let mut found = ArrayVec::<_, WARMED>::new();
    found.extend(patches);
    for patch in &found {
        black_box(patch.only_changes_fields());
        patch.fields.warm();
    }
}

/// Loads what updates to these records will meet, one step of the way at a time.
#[inline]
pub fn warm_open<'a>(
    hashes: impl Iterator<Item = RecordHash>,
    partition: impl Fn(usize) -> &'a Partition,
) {
    let mut slots = ArrayVec::<_, WARMED>::new();
    slots.extend(hashes.take(WARMED).filter_map(|hash| partition(hash.partition()).guess(hash)));
    warm_patches(slots.iter().filter_map(|&slot| partition(Partition::of(slot)).get(slot)));
}

impl Partition {
    /// The number of the one that has this slot.
    #[inline]
    pub fn of(slot: Slot) -> usize {
        (slot % STRIDE) as usize
    }

    #[inline]
    pub fn find(&self, hash: RecordHash, id: &RecordId) -> Option<Slot> {
        let is_it = |&(slot, own): &(Slot, RecordHash)| {
            own == hash && self.get(slot).is_some_and(|it| it.id == *id)
        };
        self.index.find(hash.spread(), is_it).map(|&(slot, _)| slot)
    }

    /// The likely slot, without a look at the record.
    #[inline]
    pub fn guess(&self, hash: RecordHash) -> Option<Slot> {
        self.index.find(hash.spread(), |entry| entry.1 == hash).map(|&(slot, _)| slot)
    }

    /// Adds a record that is not here yet.
    #[inline]
    pub fn insert(&mut self, pending: Pending) -> Slot {
        let hash = pending.hash;
        let slot = self.pages.insert(pending) * STRIDE + hash.partition() as Slot;
        self.index.insert_unique(hash.spread(), (slot, hash), |(_, hash)| hash.spread());
        slot
    }

    #[inline]
    pub fn remove(&mut self, slot: Slot) -> Option<Pending> {
        let pending = self.pages.remove(slot / STRIDE)?;
        if let Ok(entry) = self.index.find_entry(pending.hash.spread(), |entry| entry.0 == slot) {
            entry.remove();
        }
        if self.pages.is_empty() && self.end() > 1 << 12 {
            *self = Self::default();
        }
        Some(pending)
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&Pending> {
        self.pages.get(slot / STRIDE)
    }

    #[inline]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Pending> {
        self.pages.get_mut(slot / STRIDE)
    }

    /// Whether all partitions together are likely too large for the processor's cache.
    #[inline]
    pub fn outgrows_cache(&self) -> bool {
        self.index.len() > 2048 / PARTITIONS
    }

    /// No slot in use is this high.
    pub fn end(&self) -> Slot {
        self.pages.end() * STRIDE
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.pages.iter()
    }
}
