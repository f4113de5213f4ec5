//! Dead letters by id. The newest and the large ones lie as they are, and the others are compressed
//! in packs: letters come in floods of nearly equal ones, which then take a twentieth of the room.

use std::{borrow::Cow, cell::RefCell, collections::BTreeMap, sync::Arc};

use coalescer_model::{
    DeadLetter, Text,
    bytes::{Input, Stored},
    layouts,
};

use crate::{
    division::Tag,
    journal::{Entry, Pack},
};

/// One heavier than this would hold the lock for too long.
const LARGE: u64 = 16 << 10;
const PACK_WEIGHT: u64 = 128 << 10;
/// Far above what letters of that weight take.
const MOST_BYTES: usize = 4 << 20;
/// What a packed letter takes in the index of records.
const INDEX_BYTES: u64 = 16;

#[derive(Clone)]
pub struct Letter {
    pub letter: DeadLetter,
    /// If it is known to be one update, with that update's tag.
    pub sender: Option<Option<Tag>>,
}

layouts! {
    struct Letter { letter, sender }
}

impl Pack {
    fn of(letters: &[Letter]) -> Self {
        let mut bytes = Vec::new();
        letters.iter().for_each(|it| it.put(&mut bytes));
        let bytes = miniz_oxide::deflate::compress_to_vec(&bytes, 3)[..].into();
        Self { bytes, present: u128::MAX >> (u128::BITS as usize - letters.len()) }
    }

    /// With those that are gone.
    fn open(&self) -> Vec<Letter> {
        let bytes = miniz_oxide::inflate::decompress_to_vec_with_limit(&self.bytes, MOST_BYTES);
        let bytes = bytes.unwrap_or_default();
        let mut input = Input::new(&bytes);
        std::iter::from_fn(|| Letter::take(&mut input).ok()).take(u128::BITS as usize).collect()
    }

    fn has(&self, place: usize) -> bool {
        self.present >> place & 1 == 1
    }

    fn weight_of_each(&self, all: &[Letter]) -> u64 {
        INDEX_BYTES + (self.bytes.len() + size_of::<Self>()).div_ceil(all.len().max(1)) as u64
    }

    pub(super) fn letters(&self) -> Vec<Letter> {
        let all = self.open().into_iter().enumerate();
        all.filter(|(place, _)| self.has(*place)).map(|(_, letter)| letter).collect()
    }
}

#[derive(Default)]
pub struct Packs {
    plain: BTreeMap<u64, Letter>,
    /// Of the plain ones that are not large, and the most that those may take.
    loose: u64,
    most_loose: u64,
    /// By last id, each with its first. No two overlap, and no loose letter lies within one.
    packs: BTreeMap<u64, (u64, Pack)>,
    /// Commands go through letters in order, so the last pack that was opened stays open.
    opened: RefCell<Option<(u64, Arc<[Letter]>)>>,
    pub weight: u64,
    pub weight_by_table: BTreeMap<Text, u64>,
}

fn weigh(letter: &Letter) -> u64 {
    letter.letter.weight() as u64
}

impl Packs {
    pub fn new(cap: u64) -> Self {
        Self { most_loose: (cap / 8).clamp(32 << 10, 256 << 10), ..Self::default() }
    }

    fn count(&mut self, letter: &Letter, growth: i64) {
        let table = &letter.letter.record.table;
        self.weight = self.weight.saturating_add_signed(growth);
        match self.weight_by_table.get(table).unwrap_or(&0).saturating_add_signed(growth) {
            0 => self.weight_by_table.remove(table),
            weight => self.weight_by_table.insert(table.clone(), weight),
        };
    }

    fn opened(&self, last: u64, pack: &Pack) -> Arc<[Letter]> {
        let mut opened = self.opened.borrow_mut();
        opened.take_if(|(own, _)| *own != last);
        opened.get_or_insert_with(|| (last, pack.open().into())).1.clone()
    }

    /// The last id of the pack that reaches into these ids.
    fn pack_within(&self, first: u64, last: u64) -> Option<u64> {
        self.packs.range(first..).next().filter(|(_, pack)| pack.0 <= last).map(|(last, _)| *last)
    }

    /// The first of a pack's letters that is wanted, from its start or from its end.
    fn in_pack(&self, last: u64, is_back: bool, wants: impl Fn(u64) -> bool) -> Option<Letter> {
        let pack = &self.packs.get(&last)?.1;
        let all = self.opened(last, pack);
        let mut found =
            all.iter().enumerate().filter(|(place, it)| pack.has(*place) && wants(it.letter.id));
        Some(if is_back { found.next_back() } else { found.next() }?.1.clone())
    }

    pub fn get(&self, id: u64) -> Option<Cow<'_, Letter>> {
        let packed = || self.in_pack(self.pack_within(id, id)?, false, |it| it == id);
        self.plain.get(&id).map(Cow::Borrowed).or_else(|| packed().map(Cow::Owned))
    }

    pub fn after(&self, id: u64) -> Option<Cow<'_, Letter>> {
        let from = id.checked_add(1)?;
        let plain = self.plain.range(from..).next().map(|(_, it)| Cow::Borrowed(it));
        let packed =
            self.packs.range(from..).find_map(|(last, _)| self.in_pack(*last, false, |it| it > id));
        plain.into_iter().chain(packed.map(Cow::Owned)).min_by_key(|it| it.letter.id)
    }

    pub fn before(&self, id: u64) -> Option<Cow<'_, Letter>> {
        let plain = self.plain.range(..id).next_back().map(|(_, it)| Cow::Borrowed(it));
        let packs = self.pack_within(id, id).into_iter();
        let mut packs = packs.chain(self.packs.range(..id).rev().map(|(last, _)| *last));
        let packed = packs.find_map(|last| self.in_pack(last, true, |it| it < id));
        plain.into_iter().chain(packed.map(Cow::Owned)).max_by_key(|it| it.letter.id)
    }

    /// What a checkpoint carries next after an id, and the id after which it goes on.
    pub fn carried(&self, id: u64) -> Option<(u64, Vec<Entry<'_>>)> {
        let from = id.checked_add(1)?;
        let (plain, pack) = (self.plain.range(from..).next(), self.packs.range(from..).next());
        match (plain, pack) {
            (Some((&id, it)), _) if pack.is_none_or(|(last, _)| id < *last) => {
                let sender = it.sender.map(|tag| Entry::Sender(id, tag));
                let letter = Entry::Letter(Cow::Borrowed(&it.letter));
                Some((id, [letter].into_iter().chain(sender).collect()))
            }
            _ => pack.map(|(last, (_, pack))| (*last, vec![Entry::Letters(Cow::Borrowed(pack))])),
        }
    }

    /// For one that is not here. It stays plain until the next call, so its sender can be set.
    pub fn insert(&mut self, letter: Letter) {
        while self.loose > self.most_loose && self.pack_oldest() {}
        let id = letter.letter.id;
        if let Some(last) = self.pack_within(id, id) {
            self.take_pack(last).into_iter().for_each(|it| self.add_plain(it));
        }
        self.add_plain(letter);
    }

    /// Takes a whole pack with these letters, unless others lie among them.
    pub fn adopt(&mut self, pack: &Pack, letters: &[Letter]) -> bool {
        let Some((first, last)) = letters.first().zip(letters.last()) else { return true };
        let (first, last) = (first.letter.id, last.letter.id);
        let is_clear = letters.is_sorted_by(|a, b| a.letter.id < b.letter.id)
            && self.pack_within(first, last).is_none()
            && self.plain.range(first..=last).all(|(_, it)| weigh(it) > LARGE);
        if is_clear && pack.present == u128::MAX >> (u128::BITS as usize - letters.len()) {
            self.add_pack(pack.clone(), &pack.open());
        } else if is_clear {
            self.add_pack(Pack::of(letters), letters);
        }
        is_clear
    }

    pub fn set_sender(&mut self, id: u64, tag: Option<Tag>) {
        self.plain.get_mut(&id).into_iter().for_each(|it| it.sender = Some(tag));
    }

    pub fn remove(&mut self, id: u64) -> Option<Letter> {
        if self.plain.contains_key(&id) {
            return self.take_plain(id);
        }
        let last = self.pack_within(id, id)?;
        let all = self.opened(last, &self.packs.get(&last)?.1);
        let pack = &mut self.packs.get_mut(&last)?.1;
        let place = all.iter().position(|it| it.letter.id == id).filter(|&it| pack.has(it))?;
        pack.present &= !(1 << place);
        let (each, is_sparse) =
            (pack.weight_of_each(&all), pack.present.count_ones() as usize <= all.len() / 2);
        self.count(&all[place], -(each as i64));
        if is_sparse {
            let left = self.take_pack(last);
            if !left.is_empty() {
                self.add_pack(Pack::of(&left), &left);
            }
        }
        Some(all[place].clone())
    }

    fn add_plain(&mut self, letter: Letter) {
        let weight = weigh(&letter);
        self.count(&letter, weight as i64);
        self.loose += if weight <= LARGE { weight } else { 0 };
        self.plain.insert(letter.letter.id, letter);
    }

    fn take_plain(&mut self, id: u64) -> Option<Letter> {
        let letter = self.plain.remove(&id)?;
        let weight = weigh(&letter);
        self.count(&letter, -(weight as i64));
        self.loose -= if weight <= LARGE { weight } else { 0 };
        Some(letter)
    }

    /// `all` are those that its bytes hold.
    fn add_pack(&mut self, pack: Pack, all: &[Letter]) {
        let present = all.iter().enumerate().filter(|(place, _)| pack.has(*place));
        let (mut ids, each) = (None, pack.weight_of_each(all));
        for (_, it) in present {
            self.count(it, each as i64);
            ids = Some((ids.map_or(it.letter.id, |(first, _)| first), it.letter.id));
        }
        self.packs.extend(ids.map(|(first, last)| (last, (first, pack))));
    }

    fn take_pack(&mut self, last: u64) -> Vec<Letter> {
        let Some((_, pack)) = self.packs.remove(&last) else { return Vec::new() };
        let all = self.opened(last, &pack);
        self.opened.take();
        let present = all.iter().enumerate().filter(|(place, _)| pack.has(*place));
        let present = Vec::from_iter(present.map(|(_, letter)| letter.clone()));
        present.iter().for_each(|it| self.count(it, -(pack.weight_of_each(&all) as i64)));
        present
    }

    fn pack_oldest(&mut self) -> bool {
        let mut loose = self.plain.iter().filter(|(_, it)| weigh(it) <= LARGE).peekable();
        let Some(&(&first, _)) = loose.peek() else { return false };
        let end = self.packs.range(first..).next().map_or(u64::MAX, |(_, pack)| pack.0);
        let mut weight = 0;
        let fits = |(id, it): &(&u64, &Letter)| {
            weight += weigh(it);
            **id == first || **id < end && weight <= PACK_WEIGHT
        };
        let ids = Vec::from_iter(loose.take_while(fits).take(u128::BITS as usize).map(|it| *it.0));
        let letters = Vec::from_iter(ids.into_iter().filter_map(|id| self.take_plain(id)));
        self.add_pack(Pack::of(&letters), &letters);
        true
    }
}
