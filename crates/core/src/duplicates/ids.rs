//! The ids of the updates within the horizon: the newest in memory, and the others on the shelf.

use std::{borrow::Cow, ops::Range};

use coalescer_model::{Fingerprint, Millis, RecordId, Reply, Result, Text, bytes::Stored};

use super::{
    bundle::{Bundle, Draft},
    queue::{HELD_BYTES, Id, Noted, Queue, STORED_BYTES},
    racks::Racks,
};
use crate::{
    Now, Settings,
    journal::{Entry, IdHash, Note, Shelf, Tail},
    time::second,
};

/// No answer is forgotten to make room while it is younger than this: a resend may be on its way.
const PROTECTED_SECONDS: u32 = 30;
/// Bounds how long writers wait for the lock.
const COPIED_AT_ONCE: usize = 4096;

/// `scratch` is left as it was.
pub fn hash_id(record: &RecordId, id: &Text, scratch: &mut Vec<u8>) -> IdHash {
    let start = scratch.len();
    record.put(scratch);
    id.put(scratch);
    let hash = xxhash_rust::xxh3::xxh3_128(&scratch[start..]);
    scratch.truncate(start);
    hash.to_le_bytes()
}

impl Id {
    pub fn accepted(&self, now: Now) -> Millis {
        now.to_wall(Millis::from(self.born) * 1000)
    }

    fn is_older(&self, seconds: u32, this_second: u32) -> bool {
        this_second.saturating_sub(self.born) > seconds
    }
}

/// The places that a checkpoint has yet to carry.
pub struct Places {
    named: Range<u64>,
    numbered: Range<u64>,
}

#[derive(Default)]
pub struct Ids {
    cap: usize,
    memory_cap: usize,
    horizon: u32,
    /// On the clock of ages, as of the last expiry.
    second: u32,
    /// Those that callers gave. None is forgotten before its time.
    named: Queue,
    /// Those that only keep the answer to a numbered update, whose resend its number gives away.
    numbered: Queue,
    has_shelf: bool,
    racks: Racks,
    /// The named ids before these places are on the shelf, and copied for it.
    shelved: u64,
    copied: u64,
    /// The account has refused it more, so a small bundle is better than none.
    pub(super) is_pressed: bool,
}

impl Ids {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (cap, memory_cap) = (settings.max_ids, settings.max_ids_in_memory);
        Self { cap, memory_cap, horizon: settings.id_horizon_seconds, ..Self::default() }
    }

    #[inline]
    fn in_memory(&self) -> usize {
        self.named.load() + self.numbered.load()
    }

    #[inline]
    pub(crate) fn journal_bytes(&self) -> u64 {
        (self.in_memory() * STORED_BYTES) as u64
    }

    pub(crate) fn get(&self, hash: &IdHash) -> Result<Option<(Id, Option<Note>)>> {
        if let Some((id, note)) = self.named.get(hash).or_else(|| self.numbered.get(hash)) {
            return Ok(Some((id, note.and_then(Noted::read))));
        }
        if self.racks.is_empty() {
            return Ok(None);
        }
        Ok(self.racks.find(hash)?.filter(|(id, _)| !id.is_older(self.horizon, self.second)))
    }

    pub(crate) fn reply(&self, hash: &IdHash) -> Option<Reply> {
        let Note::Reply(reply) = self.get(hash).ok()??.1? else { return None };
        Some(reply)
    }

    /// An id without a fingerprint stands for a producer's number.
    pub(crate) fn add(
        &mut self,
        hash: IdHash,
        fingerprint: Option<Fingerprint>,
        tail: &mut Tail,
        now: Now,
    ) {
        let id = Id::new(hash, second(now.age_clock()), fingerprint.unwrap_or_default());
        let (queue, entry) = match fingerprint {
            Some(it) => (&mut self.named, Entry::Id(hash, second(now.wall), it)),
            None => (&mut self.numbered, Entry::NumberedId(hash, second(now.wall))),
        };
        queue.push(id);
        tail.push(now.wall, &entry);
    }

    /// The queue in which an id's note may change. One that is bound for the shelf comes back.
    fn home(&mut self, hash: &IdHash, tail: &mut Tail, now: Now) -> Option<&mut Queue> {
        if self.numbered.place(hash).is_some() {
            return Some(&mut self.numbered);
        }
        if self.named.place(hash).is_none_or(|place| place < self.copied) {
            let (id, note) = self.get(hash).ok()??;
            carry(id, note.as_ref(), false, tail, now);
            self.named.push(id);
            note.iter().for_each(|note| self.named.set_note(*hash, note));
        }
        Some(&mut self.named)
    }

    /// Replaces what is noted with an id, if that is remembered.
    pub(crate) fn note(&mut self, hash: IdHash, note: Note, tail: &mut Tail, now: Now) {
        let Some(queue) = self.home(&hash, tail, now) else { return };
        tail.push(now.wall, &Entry::Note(hash, Cow::Borrowed(&note)));
        queue.set_note(hash, &note);
    }

    /// Adds to an id's reply, if the id is remembered.
    pub(crate) fn keep_reply(&mut self, hash: IdHash, reply: &Reply, tail: &mut Tail, now: Now) {
        if reply.refusal.is_some() {
            return self.note(hash, Note::Withdrawn, tail, now);
        }
        let Some(queue) = self.home(&hash, tail, now) else { return };
        tail.push(now.wall, &Entry::Reply(hash, Cow::Borrowed(reply)));
        absorb(queue, hash, reply.clone());
    }

    /// Forgets what is past the horizon or on the shelf. Says whether it ran out of steps.
    #[inline]
    pub(super) fn expire(&mut self, steps: usize, now: Now) -> bool {
        self.second = second(now.age_clock());
        self.in_memory() > 0 && (0..steps).all(|_| self.forget_one(self.horizon))
    }

    fn forget_one(&mut self, numbered_age: u32) -> bool {
        let (is_shelved, second) = (self.named.start() < self.shelved, self.second);
        self.named.forget_oldest_if(|id| is_shelved || id.is_older(self.horizon, second))
            || self.numbered.forget_oldest_if(|id| id.is_older(numbered_age, second))
    }

    pub(crate) fn make_room(&mut self, count: usize, now: Now) -> bool {
        self.second = second(now.age_clock());
        let room = self.memory_cap.min(self.cap.saturating_sub(self.racks.load()));
        while self.in_memory() + count > room {
            if !self.forget_spare() {
                return false;
            }
        }
        true
    }

    fn uses_shelf(&self) -> bool {
        self.has_shelf && self.cap > self.memory_cap
    }

    /// The rest of the memory takes those that come while a bundle is written.
    fn bundle_load(&self) -> usize {
        (self.memory_cap * 3 / 8).max(1)
    }

    /// More would wait for room that the shelf does not make.
    pub(crate) fn most_at_once(&self) -> usize {
        self.memory_cap.saturating_sub(if self.uses_shelf() { self.bundle_load() } else { 0 })
    }

    /// With the two copies that writing a bundle makes.
    #[inline]
    pub(crate) fn weight(&self) -> u64 {
        let drafted = if self.uses_shelf() { self.named.load().min(self.bundle_load()) } else { 0 };
        let queues = self.named.weight() + self.numbered.weight();
        (queues + 2 * STORED_BYTES * drafted + self.racks.weight()) as u64
    }

    /// The most that so many more add to that.
    pub(super) fn growth(count: usize) -> u64 {
        (count * (HELD_BYTES + 2 * STORED_BYTES)) as u64
    }

    pub(super) fn shrink(&mut self) {
        self.named.shrink();
        self.numbered.shrink();
    }

    /// Forgets an answer that is past its protection, if there is one.
    pub(super) fn forget_spare(&mut self) -> bool {
        self.forget_one(PROTECTED_SECONDS.min(self.horizon))
    }

    /// Takes those that a replay has left in the log.
    pub(crate) fn absorb(&mut self, mut older: Self, tail: &mut Tail, now: Now) {
        for (queue, is_numbered) in [(&mut older.named, false), (&mut older.numbered, true)] {
            let own = if is_numbered { &mut self.numbered } else { &mut self.named };
            queue.sort();
            for (id, note) in (queue.start()..queue.end()).filter_map(|place| queue.at(place)) {
                let note = note.and_then(Noted::read);
                if own.place(&id.hash).is_none() {
                    carry(id, note.as_ref(), is_numbered, tail, now);
                    own.push(id);
                    note.iter().for_each(|note| own.set_note(id.hash, note));
                }
            }
        }
    }

    /// The load of the bundle that is due. There are few sizes, so that filters can share a rack.
    #[inline]
    fn due_load(&self) -> Option<usize> {
        let sizes = [1, 4, 16].into_iter().take(if self.is_pressed { 3 } else { 1 });
        sizes.map(|part| self.bundle_load().div_ceil(part)).find(|&load| load <= self.named.load())
    }

    /// Whether a bundle is due.
    #[inline]
    pub fn wants_shelving(&self) -> bool {
        self.due_load().is_some() && self.named.start() >= self.shelved && self.uses_shelf()
    }

    /// Whether one is due, or may have expired.
    pub fn has_shelf_work(&self) -> bool {
        self.wants_shelving() || !self.racks.is_empty()
    }

    /// Copies some of the oldest, and says whether the draft wants more.
    pub fn copy_for_shelf(&mut self, draft: &mut Draft) -> bool {
        self.copied = self.copied.max(self.named.start());
        if draft.planned == 0 {
            draft.planned = self.due_load().unwrap_or(self.bundle_load());
        }
        for _ in 0..COPIED_AT_ONCE {
            if draft.load() >= draft.planned || self.copied == self.named.end() {
                return false;
            }
            self.named.at(self.copied).into_iter().for_each(|(id, note)| draft.add(id, note));
            self.copied += 1;
        }
        true
    }

    /// Takes the bundle of all that was copied.
    pub fn shelved(&mut self, bundle: Bundle) {
        (self.shelved, self.is_pressed) = (self.copied, false);
        self.racks.add(bundle);
    }

    /// The bundles that are past the horizon.
    pub fn take_expired(&mut self) -> Vec<Bundle> {
        self.racks.take_older(self.second.saturating_sub(self.horizon))
    }

    pub(crate) fn places(&self) -> Places {
        let (named, numbered) = (&self.named, &self.numbered);
        Places { named: named.start()..named.end(), numbered: numbered.start()..numbered.end() }
    }

    /// Stages the next id of a checkpoint, and says whether any was left.
    pub(crate) fn carry_next(&self, left: &mut Places, tail: &mut Tail, now: Now) -> bool {
        left.named.start = left.named.start.max(self.named.start()).max(self.shelved);
        left.numbered.start = left.numbered.start.max(self.numbered.start());
        let named = left.named.next().map(|place| (self.named.at(place), false));
        let next = named.or_else(|| Some((self.numbered.at(left.numbered.next()?), true)));
        if let Some((Some((id, note)), is_numbered)) = next {
            carry(id, note.and_then(Noted::read).as_ref(), is_numbered, tail, now);
        }
        next.is_some()
    }

    pub(crate) fn replay(&mut self, entry: Entry<'_>, now: Now) {
        let id = |hash, wall: u32, fingerprint| {
            Id::new(hash, second(now.to_age_clock(Millis::from(wall) * 1000 + 999)), fingerprint)
        };
        match entry {
            Entry::Id(hash, wall, fingerprint) => self.named.push(id(hash, wall, fingerprint)),
            Entry::OldId(hash, wall) => self.named.push(id(hash, wall, [0; 2])),
            Entry::NumberedId(hash, wall) => self.numbered.push(id(hash, wall, [0; 2])),
            Entry::Reply(hash, reply) if let Some(queue) = self.queue_of(&hash) => {
                absorb(queue, hash, reply.into_owned())
            }
            Entry::Note(hash, note) if let Some(queue) = self.queue_of(&hash) => {
                queue.set_note(hash, &note)
            }
            _ => {}
        }
    }

    fn queue_of(&mut self, hash: &IdHash) -> Option<&mut Queue> {
        [&mut self.named, &mut self.numbered].into_iter().find(|queue| queue.place(hash).is_some())
    }

    /// Ends a replay.
    pub(crate) fn restore(&mut self, shelf: Option<&dyn Shelf>, now: Now) -> Result<()> {
        self.named.sort();
        self.numbered.sort();
        self.has_shelf = shelf.is_some();
        for file in shelf.map(Shelf::all).transpose()?.unwrap_or_default() {
            self.shelved(Bundle::open(file, now)?);
        }
        Ok(())
    }
}

fn absorb(queue: &mut Queue, hash: IdHash, more: Reply) {
    let mut reply = if let Some(Note::Reply(it)) = queue.take_note(&hash).and_then(|it| it.read()) {
        it
    } else {
        Reply::default()
    };
    reply.absorb(more);
    queue.set_note(hash, &Note::Reply(reply));
}

fn carry(id: Id, note: Option<&Note>, is_numbered: bool, tail: &mut Tail, now: Now) {
    let wall = second(id.accepted(now) + 999);
    let entry = if is_numbered {
        Entry::NumberedId(id.hash, wall)
    } else {
        Entry::Id(id.hash, wall, id.fingerprint)
    };
    tail.push(now.wall, &entry);
    note.into_iter()
        .for_each(|note| tail.push(now.wall, &Entry::Note(id.hash, Cow::Borrowed(note))));
}
