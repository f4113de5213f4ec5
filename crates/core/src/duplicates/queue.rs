//! Ids in memory, oldest first, in about 40 bytes each.

use std::collections::{BTreeMap, VecDeque};

use coalescer_model::{
    Fingerprint,
    bytes::{Input, Stored},
};
use hashbrown::{HashTable, hash_table::Entry};

use crate::journal::{IdHash, Note};

/// What an id takes in a checkpoint or on the shelf.
pub const STORED_BYTES: usize = 24;

/// What it takes in memory, with its part of the index and of the room to grow.
pub const HELD_BYTES: usize = 40;
/// What a note takes besides its load.
const NOTE_BYTES: usize = 48;

#[derive(Clone, Copy)]
pub struct Id {
    pub hash: IdHash,
    /// In seconds, on the clock of ages.
    pub born: u32,
    pub fingerprint: Fingerprint,
    /// It has been added again since.
    is_replaced: bool,
}

impl Id {
    pub fn new(hash: IdHash, born: u32, fingerprint: Fingerprint) -> Self {
        Self { hash, born, fingerprint, is_replaced: false }
    }
}

pub fn low_half(hash: &IdHash) -> u64 {
    u128::from_le_bytes(*hash) as u64
}

/// A note as its bytes, which take a tenth of the room.
#[derive(Clone)]
pub struct Noted(Box<[u8]>);

impl Noted {
    pub fn new(note: &Note) -> Self {
        let mut bytes = Vec::new();
        note.put(&mut bytes);
        Self(bytes[..].into())
    }

    pub fn read(&self) -> Option<Note> {
        Note::take(&mut Input::new(&self.0)).ok()
    }

    /// As how many ids it counts against the caps.
    pub fn load(&self) -> usize {
        1 + self.0.len().div_ceil(STORED_BYTES)
    }
}

/// A place counts ids from the very first.
#[derive(Default)]
pub struct Queue {
    ids: VecDeque<Id>,
    start: u64,
    /// The latest place of each, wrapping.
    index: HashTable<u32>,
    notes: BTreeMap<IdHash, Noted>,
    note_load: usize,
}

impl Queue {
    #[inline]
    pub fn load(&self) -> usize {
        self.ids.len() + self.note_load
    }

    #[inline]
    pub fn weight(&self) -> usize {
        self.load() * HELD_BYTES + self.notes.len() * NOTE_BYTES
    }

    /// Frees the room that it has grown to, once half of that is unused.
    pub fn shrink(&mut self) {
        if self.ids.len() < self.ids.capacity() / 2 {
            self.ids.shrink_to_fit();
            let offset = |place: &u32| place.wrapping_sub(self.start as u32) as usize;
            self.index.shrink_to_fit(|it| low_half(&self.ids[offset(it)].hash));
        }
    }

    #[inline]
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.ids.len() as u64
    }

    pub fn place(&self, hash: &IdHash) -> Option<u64> {
        let offset = |place: &u32| place.wrapping_sub(self.start as u32) as usize;
        let place = self.index.find(low_half(hash), |it| self.ids[offset(it)].hash == *hash)?;
        Some(self.start + offset(place) as u64)
    }

    pub fn get(&self, hash: &IdHash) -> Option<(Id, Option<&Noted>)> {
        Some((self.ids[(self.place(hash)? - self.start) as usize], self.notes.get(hash)))
    }

    /// There is none where it has been forgotten, or added again since.
    pub fn at(&self, place: u64) -> Option<(Id, Option<&Noted>)> {
        let id = *self.ids.get(place.checked_sub(self.start)? as usize)?;
        (!id.is_replaced).then(|| (id, self.notes.get(&id.hash)))
    }

    /// It takes the place of an earlier one with its hash, whose note goes.
    pub fn push(&mut self, id: Id) {
        let place = self.end() as u32;
        if self.ids.len() == self.ids.capacity() {
            self.ids.reserve_exact(16 + self.ids.len() / 4);
        }
        self.ids.push_back(id);
        let hash_at = |it: &u32| &self.ids[it.wrapping_sub(self.start as u32) as usize].hash;
        let is_it = |it: &u32| *hash_at(it) == id.hash;
        match self.index.entry(low_half(&id.hash), is_it, |it| low_half(hash_at(it))) {
            Entry::Vacant(entry) => _ = entry.insert(place),
            Entry::Occupied(mut entry) => {
                let earlier = std::mem::replace(entry.get_mut(), place);
                self.ids[earlier.wrapping_sub(self.start as u32) as usize].is_replaced = true;
                self.take_note(&id.hash);
            }
        }
    }

    pub fn take_note(&mut self, hash: &IdHash) -> Option<Noted> {
        self.notes.remove(hash).inspect(|note| self.note_load -= note.load())
    }

    /// For an id that is here.
    pub fn set_note(&mut self, hash: IdHash, note: &Note) {
        let note = Noted::new(note);
        self.note_load += note.load();
        self.note_load -= self.notes.insert(hash, note).as_ref().map_or(0, Noted::load);
    }

    #[inline]
    pub fn forget_oldest_if(&mut self, is_due: impl FnOnce(&Id) -> bool) -> bool {
        let Some(Id { hash, .. }) = self.ids.pop_front_if(|id| is_due(id)) else { return false };
        if let Ok(entry) = self.index.find_entry(low_half(&hash), |&it| it == self.start as u32) {
            entry.remove();
            self.take_note(&hash);
        }
        self.start += 1;
        true
    }

    /// Brings back the order of age after a replay, in which a checkpoint has mixed old and new.
    pub fn sort(&mut self) {
        let mut ids =
            Vec::from_iter((self.start..self.end()).filter_map(|it| Some(self.at(it)?.0)));
        ids.sort_unstable_by_key(|id| id.born);
        self.ids.clear();
        self.index.clear();
        ids.into_iter().for_each(|id| self.push(id));
    }
}
