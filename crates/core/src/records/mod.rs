//! The table of pending records.

mod deadlines;
mod open;
mod pages;
mod partition;
mod pending;
mod place;
mod ticket;

use std::{
    hint::black_box,
    ops::{Index, IndexMut},
};

use arrayvec::ArrayVec;
use coalescer_model::{Asker, Expiry, Millis, Name, Patch, RecordId};

use self::{deadlines::Deadlines, partition::warm_patches};
use crate::{division::Tag, unread::Unread};
pub use open::Open;
pub use partition::{Partition, WARMED, warm_open};
pub use pending::{Conflicted, Pending, Phase, Underway};
pub use place::{PARTITIONS, RecordHash, Slot};
pub use ticket::{Claim, Loss, Ticket, fields, rejected, unsure};

const IN_USE: &str = "a slot is kept only while its record is";

pub struct Records {
    /// They are empty while they are [lent out](crate::partitions).
    pub partitions: [Partition; PARTITIONS],
    pub deadlines: Deadlines,
    pub unread: Unread,
}

impl Records {
    pub fn new(deadline_bytes: u64) -> Self {
        let (partitions, unread) = Default::default();
        Self { partitions, deadlines: Deadlines::new(deadline_bytes), unread }
    }

    /// The updates that follow a flush are judged by what it does to the expiry, before the store
    /// has answered. Where it only sets a missing one, that is a guess until then.
    #[inline]
    pub fn expect_deadline(&mut self, slot: Slot) {
        let pending = &self[slot];
        let Some(flush) = pending.underway().map(|it| &it.flush) else { return };
        let patch = flush.timing().ending.as_ref().map_or(flush.patch(), |it| &it.after);
        if patch.pieces().all(Patch::is_timeless) {
            return;
        }
        let is_alive =
            self.deadlines.of(&pending.id, pending.hash).is_some_and(|it| it > pending.accepted);
        let deadline = match patch.lapsed.as_deref().unwrap_or(patch).expiry {
            _ if patch.asks() => None,
            Expiry::IfNone(_) if is_alive => return,
            Expiry::At(_) if is_alive && patch.lapsed.is_some() => return,
            Expiry::At(deadline) | Expiry::IfNone(deadline) => Some(deadline),
            Expiry::Keep | Expiry::Never => None,
        };
        self.set_deadline(slot, deadline);
    }

    #[inline]
    pub fn set_deadline(&mut self, slot: Slot, deadline: Option<Millis>) {
        let Pending { id, hash, .. } =
            self.partitions[Partition::of(slot)].get(slot).expect(IN_USE);
        self.deadlines.set(id, *hash, deadline);
    }

    pub fn expire_deadlines(&mut self, now: Millis) {
        let Self { partitions, deadlines, .. } = self;
        deadlines.expire(now, |hash, id| partitions[hash.partition()].find(hash, id).is_some());
    }

    pub fn find(&self, id: &RecordId) -> Option<Slot> {
        self.find_hashed(RecordHash::of(id), id)
    }

    #[inline]
    pub fn find_hashed(&self, hash: RecordHash, id: &RecordId) -> Option<Slot> {
        self.partitions[hash.partition()].find(hash, id)
    }

    /// Adds a record that is not here yet.
    #[inline]
    pub fn insert(&mut self, pending: Pending) -> Slot {
        self.partitions[pending.hash.partition()].insert(pending)
    }

    #[inline]
    pub fn remove(&mut self, slot: Slot) -> Pending {
        self.partitions[Partition::of(slot)].remove(slot).expect(IN_USE)
    }

    #[inline]
    pub fn get(&self, slot: Slot) -> Option<&Pending> {
        self.partitions[Partition::of(slot)].get(slot)
    }

    #[inline]
    fn guess(&self, hash: RecordHash) -> Option<Slot> {
        self.partitions[hash.partition()].guess(hash)
    }

    /// Loads what the end of these records' flushes will meet into the processor's cache. In a loop of
    /// its own, the misses overlap. Among the other work of a removal, each is waited for.
    pub fn warm(&self, slots: impl Iterator<Item = Slot>) {
        let mut hashes = ArrayVec::<_, WARMED>::new();
        hashes.extend(slots.take(WARMED).filter_map(|slot| self.get(slot)).map(|pending| {
            black_box(pending.underway().map(|it| (it.weight, it.since, it.failures)));
            pending.hash
        }));
        hashes.iter().for_each(|&hash| _ = black_box(self.guess(hash)));
    }

    #[inline]
    pub fn outgrows_cache(&self) -> bool {
        self.partitions[0].outgrows_cache()
    }

    pub fn warm_slots(&self, slots: impl Iterator<Item = Slot>) {
        for pending in slots.take(WARMED).filter_map(|slot| self.get(slot)) {
            black_box((pending.phase, pending.due, pending.id.table.len()));
        }
    }

    pub fn warm_patches(&self, slots: impl IntoIterator<Item = Slot>) {
        warm_patches(slots.into_iter().take(WARMED).filter_map(|slot| self.get(slot)));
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
        let (fields, slot) = (fields?, slot?);
        let ticket = self[slot].open_ticket()?;
        let version = ticket.version();
        Some(Claim { index, slot, fields, ticket, version, tag, may_lack_tag: false, asker })
    }

    /// No slot in use is this high.
    pub fn end(&self) -> Slot {
        self.partitions.iter().map(Partition::end).fold(0, Slot::max)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.partitions.iter().flat_map(Partition::iter)
    }
}

impl Index<Slot> for Records {
    type Output = Pending;
    #[inline]
    fn index(&self, slot: Slot) -> &Pending {
        self.get(slot).expect(IN_USE)
    }
}

impl IndexMut<Slot> for Records {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Pending {
        self.partitions[Partition::of(slot)].get_mut(slot).expect(IN_USE)
    }
}
