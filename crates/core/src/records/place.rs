//! How a record is found.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    sync::LazyLock,
};

use coalescer_model::{Key, RecordId};
use foldhash::fast::SeedableRandomState;

pub const PARTITIONS: usize = 8;
/// A hash table goes by the lowest bits and the seven highest, so a partition goes by others.
const PARTITION_SHIFT: u32 = 22;

/// Where a pending record lies in the table. It stays the same until the record is removed.
pub type Slot = u32;

/// A hash of a record's id, which callers work out before they take the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordHash(u32);

impl RecordHash {
    #[inline]
    pub fn of(record: &RecordId) -> Self {
        // Callers must not be able to aim at a bucket or a partition. But the order of slots follows
        // from the hash, and a seeded test must take the same course each time.
        static HASHER: LazyLock<SeedableRandomState> =
            LazyLock::new(|| match cfg!(debug_assertions) {
                true => SeedableRandomState::fixed(),
                false => SeedableRandomState::random(),
            });
        let mut hasher = HASHER.build_hasher();
        // This hasher takes in the length of what it is given, so texts need no mark at their end.
        hasher.write(record.table.as_bytes());
        match &record.key {
            Key::Int(number) => hasher.write_i64(*number),
            Key::Text(text) => hasher.write(text.as_bytes()),
            key => key.hash(&mut hasher),
        }
        Self(hasher.finish() as u32)
    }

    #[inline]
    pub fn partition(self) -> usize {
        (self.0 >> PARTITION_SHIFT) as usize % PARTITIONS
    }

    /// Tables keep 32 bits of each hash, so that they can grow without touching the records.
    #[inline]
    pub fn spread(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}
