//! The ids of recent updates, oldest first, in about 32 bytes each.

use std::collections::VecDeque;

use hashbrown::HashTable;

use super::{Now, Settings};
use crate::{journal::IdHash, model::RecordId};

/// What an id takes in a checkpoint.
pub const JOURNAL_BYTES: u64 = 22;
/// No id is forgotten to make room while it is younger than this: a retry may be on its way.
const PROTECTED_SECONDS: u32 = 30;

pub fn hash(record: &RecordId, id: &str) -> IdHash {
    let bytes = postcard::to_stdvec(&(record, id)).unwrap_or_default();
    xxhash_rust::xxh3::xxh3_128(&bytes).to_le_bytes()
}

pub fn second(now: Now) -> u32 {
    (now.wall / 1000).clamp(0, u32::MAX.into()) as u32
}

fn bucket(hash: &IdHash) -> u64 {
    u128::from_le_bytes(*hash) as u64
}

#[derive(Default)]
pub struct Ids {
    queue: VecDeque<(IdHash, u32)>,
    /// How many have left the queue. The index holds places counted from the very first, wrapping.
    forgotten: u64,
    index: HashTable<u32>,
}

impl Ids {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    fn at(queue: &VecDeque<(IdHash, u32)>, forgotten: u64, place: u32) -> &IdHash {
        &queue[place.wrapping_sub(forgotten as u32) as usize].0
    }

    pub fn contains(&self, hash: &IdHash) -> bool {
        let is_it = |&place: &u32| Self::at(&self.queue, self.forgotten, place) == hash;
        self.index.find(bucket(hash), is_it).is_some()
    }

    pub fn insert(&mut self, hash: IdHash, second: u32) {
        let place = self.end() as u32;
        self.queue.push_back((hash, second));
        let rehash = |&place: &u32| bucket(Self::at(&self.queue, self.forgotten, place));
        self.index.insert_unique(bucket(&hash), place, rehash);
    }

    /// Forgets the oldest id if it is more than `seconds` old.
    fn forget_oldest(&mut self, now: Now, seconds: u32) -> bool {
        let is_old = |(_, born): &mut (IdHash, u32)| second(now).saturating_sub(*born) > seconds;
        let Some((hash, _)) = self.queue.pop_front_if(is_old) else { return false };
        if let Ok(entry) =
            self.index.find_entry(bucket(&hash), |&place| place == self.forgotten as u32)
        {
            entry.remove();
        }
        self.forgotten += 1;
        true
    }

    pub fn expire(&mut self, settings: &Settings, now: Now) {
        while self.forget_oldest(now, settings.id_horizon_seconds) {}
    }

    pub fn make_room(&mut self, count: usize, settings: &Settings, now: Now) -> bool {
        while self.len() + count > settings.max_ids {
            if !self.forget_oldest(now, PROTECTED_SECONDS) {
                return false;
            }
        }
        true
    }

    pub fn horizon(&self, settings: &Settings, now: Now) -> u32 {
        let oldest = self.queue.front().filter(|_| self.len() >= settings.max_ids);
        let age = oldest.map(|(_, born)| second(now).saturating_sub(*born).max(PROTECTED_SECONDS));
        age.unwrap_or(u32::MAX).min(settings.id_horizon_seconds)
    }

    /// The place after the newest id.
    pub fn end(&self) -> u64 {
        self.forgotten + self.len() as u64
    }

    /// The first id at or after a place, with its own place.
    pub fn from(&self, place: u64) -> Option<(u64, IdHash, u32)> {
        let place = place.max(self.forgotten);
        self.queue
            .get((place - self.forgotten) as usize)
            .map(|&(hash, second)| (place, hash, second))
    }

    /// Rebuilds the order of age from replayed ids, among which a checkpoint has mixed old and new.
    pub fn restore(mut replayed: Vec<(IdHash, u32)>) -> Self {
        replayed.sort_unstable_by_key(|&(hash, second)| (hash, std::cmp::Reverse(second)));
        replayed.dedup_by_key(|(hash, _)| *hash);
        replayed.sort_unstable_by_key(|&(_, second)| second);
        let mut ids = Self::default();
        replayed.into_iter().for_each(|(hash, second)| ids.insert(hash, second));
        ids
    }
}
