//! The ids of recent updates, oldest first, in about 36 bytes each.

use std::collections::{BTreeMap, VecDeque};

use coalescer_model::{Fingerprint, Millis, RecordId, Reply, Text, bytes::Stored};
use hashbrown::HashTable;

use crate::{
    Now,
    journal::{Entry, IdHash},
};

/// What an id takes in a checkpoint.
const JOURNAL_BYTES: u64 = 24;
/// No id is forgotten to make room while it is younger than this: a retry may be on its way.
const PROTECTED_SECONDS: u32 = 30;

/// `scratch` is left as it was.
pub fn hash_id(record: &RecordId, id: &Text, scratch: &mut Vec<u8>) -> IdHash {
    let start = scratch.len();
    record.put(scratch);
    id.put(scratch);
    let hash = xxhash_rust::xxh3::xxh3_128(&scratch[start..]);
    scratch.truncate(start);
    hash.to_le_bytes()
}

fn second(time: Millis) -> u32 {
    (time / 1000).clamp(0, u32::MAX.into()) as u32
}

#[derive(Clone, Copy)]
pub struct Id {
    pub hash: IdHash,
    /// In seconds: on the clock of ages, or on the wall's until it is restored.
    pub born: u32,
    pub fingerprint: Fingerprint,
}

impl Id {
    pub fn accepted(&self, now: Now) -> Millis {
        now.to_wall(Millis::from(self.born) * 1000)
    }

    pub fn entry(&self, now: Now) -> Entry<'static> {
        Entry::Id(self.hash, second(self.accepted(now) + 999), self.fingerprint)
    }

    fn age(&self, now: Now) -> u32 {
        second(now.age_clock()).saturating_sub(self.born)
    }
}

fn bucket(hash: &IdHash) -> u64 {
    u128::from_le_bytes(*hash) as u64
}

#[derive(Default)]
pub struct Ids {
    cap: usize,
    horizon_seconds: u32,
    queue: VecDeque<Id>,
    /// How many have left the queue. The index holds places counted from the very first, wrapping.
    forgotten: u64,
    index: HashTable<u32>,
    /// What the updates that asked were told.
    replies: BTreeMap<IdHash, Reply>,
    /// As how many ids the replies count against the cap.
    reply_load: usize,
}

fn load(reply: &Reply) -> usize {
    1 + reply.bytes().div_ceil(JOURNAL_BYTES as usize)
}

impl Ids {
    /// They take at most a twentieth of the journal.
    pub fn cap(max_ids: u32, max_journal: u64) -> usize {
        (max_journal / 20 / JOURNAL_BYTES).min(max_ids.into()) as usize
    }

    pub fn new(cap: usize, horizon_seconds: u32) -> Self {
        Self { cap, horizon_seconds, ..Self::default() }
    }

    /// What counts against the cap.
    #[inline]
    fn len(&self) -> usize {
        self.queue.len() + self.reply_load
    }

    #[inline]
    pub fn journal_bytes(&self) -> u64 {
        self.len() as u64 * JOURNAL_BYTES
    }

    pub fn reply(&self, hash: &IdHash) -> Option<&Reply> {
        self.replies.get(hash)
    }

    /// Adds to an id's reply, and says whether the id is remembered.
    pub fn keep_reply(&mut self, hash: IdHash, reply: &Reply) -> bool {
        let is_known = self.contains(&hash);
        if is_known {
            self.reply_load -= self.replies.get(&hash).map_or(0, load);
            let kept = self.replies.entry(hash).or_default();
            kept.absorb(reply.clone());
            self.reply_load += load(kept);
        }
        is_known
    }

    fn at(queue: &VecDeque<Id>, forgotten: u64, place: u32) -> &IdHash {
        &queue[place.wrapping_sub(forgotten as u32) as usize].hash
    }

    pub fn get(&self, hash: &IdHash) -> Option<&Id> {
        let is_it = |&place: &u32| Self::at(&self.queue, self.forgotten, place) == hash;
        let place = self.index.find(bucket(hash), is_it)?;
        Some(&self.queue[place.wrapping_sub(self.forgotten as u32) as usize])
    }

    pub fn contains(&self, hash: &IdHash) -> bool {
        self.get(hash).is_some()
    }

    /// Gives its entry for the journal.
    pub fn add(&mut self, hash: IdHash, fingerprint: Fingerprint, now: Now) -> Entry<'static> {
        self.insert(Id { hash, born: second(now.age_clock()), fingerprint });
        Entry::Id(hash, second(now.wall), fingerprint)
    }

    fn insert(&mut self, id: Id) {
        let (place, hash) = (self.end() as u32, id.hash);
        self.queue.push_back(id);
        let rehash = |&place: &u32| bucket(Self::at(&self.queue, self.forgotten, place));
        self.index.insert_unique(bucket(&hash), place, rehash);
    }

    /// Forgets the oldest id if it is more than `seconds` old.
    fn forget_oldest(&mut self, now: Now, seconds: u32) -> bool {
        let is_old = |id: &mut Id| id.age(now) > seconds;
        let Some(Id { hash, .. }) = self.queue.pop_front_if(is_old) else { return false };
        if let Ok(entry) =
            self.index.find_entry(bucket(&hash), |&place| place == self.forgotten as u32)
        {
            entry.remove();
        }
        self.reply_load -= self.replies.remove(&hash).as_ref().map_or(0, load);
        self.forgotten += 1;
        true
    }

    /// Says whether it ran out of steps.
    #[inline]
    pub fn expire(&mut self, steps: usize, now: Now) -> bool {
        !self.queue.is_empty() && (0..steps).all(|_| self.forget_oldest(now, self.horizon_seconds))
    }

    pub fn make_room(&mut self, count: usize, now: Now) -> bool {
        while self.len() + count > self.cap {
            if !self.forget_oldest(now, PROTECTED_SECONDS) {
                return false;
            }
        }
        true
    }

    pub fn horizon(&self, now: Now) -> u32 {
        let oldest = self.queue.front().filter(|_| self.len() >= self.cap);
        let age = oldest.map(|id| id.age(now).max(PROTECTED_SECONDS));
        age.unwrap_or(u32::MAX).min(self.horizon_seconds)
    }

    /// The place after the newest id.
    pub fn end(&self) -> u64 {
        self.forgotten + self.queue.len() as u64
    }

    /// The first id at or after a place, with its own place.
    pub fn from(&self, place: u64) -> Option<(u64, Id)> {
        let place = place.max(self.forgotten);
        self.queue.get((place - self.forgotten) as usize).map(|&id| (place, id))
    }

    /// Rebuilds the order of age from replayed ids, among which a checkpoint has mixed old and new.
    /// Each comes with how many of the replies were journaled before it.
    pub fn restore(
        &mut self,
        mut replayed: Vec<(Id, usize)>,
        replies: Vec<(IdHash, Reply)>,
        now: Now,
    ) {
        replayed.sort_by_key(|(id, _)| id.hash);
        // An id that was forgotten and then used again does not inherit the old reply. Only the
        // journal's order tells which is the later use, since the clock can go back.
        replayed.dedup_by(|later, kept| {
            if later.0.hash == kept.0.hash && later.0.born != kept.0.born {
                *kept = *later;
            }
            later.0.hash == kept.0.hash
        });
        let is_current = |(place, (hash, _)): &(usize, (IdHash, Reply))| {
            let id = replayed.binary_search_by_key(hash, |(id, _)| id.hash);
            id.is_ok_and(|id| replayed[id].1 <= *place)
        };
        let replies = Vec::from_iter(replies.into_iter().enumerate().filter(is_current));
        replayed.sort_unstable_by_key(|(id, _)| id.born);
        for (id, _) in replayed {
            let born = second(now.to_age_clock(Millis::from(id.born) * 1000 + 999));
            self.insert(Id { born, ..id });
        }
        replies.into_iter().for_each(|(_, (hash, reply))| _ = self.keep_reply(hash, &reply));
    }
}
