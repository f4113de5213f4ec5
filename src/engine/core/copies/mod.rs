//! The copies that local answers are given from.
//!
//! A copy takes every update of its record as that is accepted. It is read again when it is used
//! at half of `refresh`, and those that are not used make room for others.

mod copy;
mod reads;

use std::collections::VecDeque;

pub use copy::LocalCopy;
use hashbrown::HashTable;
use reads::{Read, Reads};
use tokio::sync::watch::Receiver;

use super::{Micros, Now, Settings, records::RecordHash};
use crate::{
    Error,
    model::{Flush, Millis, Name, Patch, Question, RecordId},
};

/// How long callers wait for the store before a copy that is past `refresh` has to do.
const PATIENCE: Micros = 200_000;
/// An entry, its place in the order, and the first node of its values.
const ENTRY_BYTES: u64 = 900;
const WATCHED_FIELDS: usize = 8;

struct Entry {
    record: RecordId,
    hash: RecordHash,
    /// `None` once it is known to be wrong.
    copy: Option<LocalCopy>,
    /// When the read began that it is from.
    read_at: Micros,
    /// Since the search for room last came by.
    is_used: bool,
    /// The last read failed, so nobody waits for the next.
    is_failing: bool,
    /// The first few fields that were limited or returned.
    watched: Vec<Name>,
}

impl Entry {
    fn weight(&self) -> u64 {
        ENTRY_BYTES
            + 2 * self.record.weight() as u64
            + self.copy.as_ref().map_or(0, LocalCopy::weight)
    }
}

/// Why there is no copy to answer from.
pub enum Lack {
    /// Until this is closed.
    Reading(Receiver<()>),
    TooManyReads,
    Failed(Error),
}

pub struct Copies {
    entries: HashTable<Entry>,
    /// Each entry once, the next to go first.
    order: VecDeque<(RecordHash, RecordId)>,
    reads: Reads,
    weight: u64,
    cap: u64,
    refresh: Micros,
}

impl Copies {
    pub fn new(settings: &Settings) -> Self {
        Self {
            entries: HashTable::new(),
            order: VecDeque::new(),
            reads: Reads::default(),
            weight: 0,
            cap: settings.max_copies,
            refresh: settings.refresh,
        }
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    #[inline]
    fn find<'a>(
        entries: &'a mut HashTable<Entry>,
        hash: RecordHash,
        record: &RecordId,
    ) -> Option<&'a mut Entry> {
        entries.find_mut(hash.spread(), |entry| entry.record == *record)
    }

    /// The copy to answer a question from. It calls `read` where a read is to begin.
    #[inline]
    pub fn look_up(
        &mut self,
        record: &RecordId,
        hash: RecordHash,
        question: &Question,
        now: Micros,
        read: impl FnOnce(),
    ) -> Result<&LocalCopy, Lack> {
        let entry = Self::find(&mut self.entries, hash, record).filter(|it| it.copy.is_some());
        let age = entry.as_ref().map_or(Micros::MAX, |entry| now.saturating_sub(entry.read_at));
        let (mut lack, mut has_patience) = (Lack::TooManyReads, false);
        if age >= self.refresh / 2 {
            self.reads.sweep(now);
            // The cap on copies bounds their refreshes.
            let may_read = entry.is_some() || self.reads.has_room(record);
            if may_read && self.reads.get_mut(record).is_none() {
                self.reads.begin(record, now);
                read();
            }
            match self.reads.get_mut(record) {
                Some(Read::Running { started, end, .. }) => {
                    (lack, has_patience) =
                        (Lack::Reading(end.subscribe()), now < *started + PATIENCE)
                }
                Some(Read::Failed(error, _)) => lack = Lack::Failed(error.clone()),
                None => {}
            }
        }
        let will_do = |entry: &&mut Entry| age < self.refresh || entry.is_failing || !has_patience;
        let Some(Entry { copy: Some(copy), is_used, watched, .. }) = entry.filter(will_do) else {
            return Err(lack);
        };
        *is_used = true;
        // A store may round fractions in its own way.
        let expected = question.expects.iter().filter(|it| it.is_whole()).map(|it| &it.field);
        let limited = question.limits.iter().map(|limit| &limit.field);
        for field in limited.chain(&question.shows).chain(expected) {
            if watched.len() < WATCHED_FIELDS && !watched.contains(field) {
                watched.push(field.clone());
            }
        }
        Ok(copy)
    }

    /// Takes an update that is being accepted.
    #[inline]
    pub fn apply(&mut self, record: &RecordId, hash: RecordHash, patch: &Patch, now: Millis) {
        if self.entries.is_empty() {
            return;
        }
        if let Some(Entry { copy: Some(copy), .. }) = Self::find(&mut self.entries, hash, record) {
            self.weight -= copy.weight();
            copy.apply(patch, now);
            self.weight += copy.weight();
            self.make_room();
        }
    }

    /// Takes a flush that has been stored.
    #[inline]
    pub fn landed(&mut self, flush: &Flush) {
        if let Some(Read::Running { landed: Some(landed), .. }) = self.reads.get_mut(flush.record())
        {
            landed.push(flush.clone());
        }
    }

    /// For a record that has lost updates to a dead letter, or was changed in the store itself.
    pub fn discard(&mut self, record: &RecordId, hash: RecordHash) {
        let copy = Self::find(&mut self.entries, hash, record).and_then(|entry| entry.copy.take());
        self.weight -= copy.map_or(0, |copy| copy.weight());
        if let Some(Read::Running { landed, .. }) = self.reads.get_mut(record) {
            *landed = None;
        }
    }

    #[cfg(feature = "resp")]
    pub fn discard_all(&mut self) {
        (self.entries, self.order, self.weight) = Default::default();
        self.reads.start_over();
    }

    /// Ends a read. Gives when it began and what has been stored since, unless it must start over.
    pub fn end_read(&mut self, record: &RecordId) -> Option<(Micros, Vec<Flush>)> {
        let Read::Running { started, landed, .. } = self.reads.remove(record)? else { return None };
        Some((started, landed?))
    }

    pub fn fail(&mut self, record: &RecordId, error: Error, now: Micros) {
        self.reads.insert(record, Read::Failed(error, now));
        if let Some(entry) = Self::find(&mut self.entries, RecordHash::of(record), record) {
            entry.is_failing = true;
        }
    }

    /// Keeps a new copy. Gives a limited or returned field that somebody else has changed.
    pub fn install(
        &mut self,
        record: &RecordId,
        copy: LocalCopy,
        read_at: Micros,
        now: Now,
    ) -> Option<Name> {
        // However slow the read, those who waited for it can use it.
        let read_at = read_at.max(now.steady.saturating_sub(self.refresh / 2));
        let hash = RecordHash::of(record);
        let new = Entry {
            record: record.clone(),
            hash,
            copy: None,
            read_at,
            is_used: true,
            is_failing: false,
            watched: Vec::new(),
        };
        if new.weight() + copy.weight() > self.cap / 2 {
            self.discard(record, hash);
            let why =
                "its fields take over half of max_copies; raise that, or set answers = \"store\"";
            self.fail(record, Error::invalid(why), now.steady);
            return None;
        }
        let entry =
            self.entries.entry(hash.spread(), |it| it.record == *record, |it| it.hash.spread());
        let entry = entry.or_insert_with(|| {
            self.weight += new.weight();
            self.order.push_back((hash, record.clone()));
            new
        });
        let entry = entry.into_mut();
        let differs = |field: &&Name| {
            entry.copy.as_ref().is_some_and(|it| it.differs(&copy, field, now.wall))
        };
        let changed = entry.watched.iter().find(differs).cloned();
        self.weight += copy.weight();
        self.weight -= entry.copy.replace(copy).map_or(0, |old| old.weight());
        (entry.read_at, entry.is_used, entry.is_failing) = (read_at, true, false);
        self.make_room();
        changed
    }

    /// A copy that was used since the last round gets one more.
    #[inline]
    fn make_room(&mut self) {
        while self.weight > self.cap
            && let Some((hash, record)) = self.order.pop_front()
            && let Ok(mut entry) = self.entries.find_entry(hash.spread(), |it| it.record == record)
        {
            if std::mem::take(&mut entry.get_mut().is_used) {
                self.order.push_back((hash, record));
            } else {
                self.weight -= entry.remove().0.weight();
            }
        }
    }

    /// Whether one batch may wait for so many copies. `found` are those of them that are here.
    pub fn could_hold<'a>(
        &self,
        count: usize,
        found: impl ExactSizeIterator<Item = &'a LocalCopy>,
    ) -> bool {
        let known = found.len().max(1) as u64;
        let each = ENTRY_BYTES + found.map(LocalCopy::weight).sum::<u64>() / known;
        count <= reads::READS_A_TABLE && count as u64 * each <= self.cap / 2
    }
}
