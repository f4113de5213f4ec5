//! How a record is found.

use std::{hash::BuildHasher, sync::LazyLock};

use coalescer_model::RecordId;

pub const PARTITIONS: usize = 8;
/// A hash has its partition in these bits. A hash table goes by the lowest and the seven highest.
const SHIFT: u32 = 22;
const MASK: u32 = (PARTITIONS as u32 - 1) << SHIFT;

/// Where a pending record lies in the table. It stays the same until the record is removed.
pub type Slot = u32;

/// A hash of a record's id, which callers work out before they take the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordHash(u32);

impl RecordHash {
    #[inline]
    pub fn of(record: &RecordId) -> Self {
        static HASHER: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);
        // Slots follow from the partition, and a seed of the simulation must give the same run each time.
        let fixed = foldhash::fast::FixedState::default().hash_one(&record.key) as u32;
        Self(HASHER.hash_one(record) as u32 & !MASK | fixed & MASK)
    }

    #[inline]
    pub fn partition(self) -> usize {
        ((self.0 & MASK) >> SHIFT) as usize
    }

    /// Tables keep 32 bits of each hash, so that they can grow without touching the records.
    #[inline]
    pub fn spread(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}
