//! Dead letters. Checkpoints carry them along until they are retried or dropped.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use super::{Buffer, Now};
use crate::{
    Error, Result,
    journal::Entry,
    model::{DeadLetter, Patch, RecordId, Rejection, timestamp},
};

#[derive(Default)]
pub struct Letters {
    by_id: BTreeMap<u64, DeadLetter>,
    by_record: BTreeSet<(RecordId, u64)>,
    /// Ids are never used twice, so that a stale command cannot hit another letter.
    pub last_id: u64,
    weight: u64,
}

impl Letters {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    #[inline]
    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn insert(&mut self, letter: DeadLetter) {
        self.remove(letter.id);
        self.last_id = self.last_id.max(letter.id);
        self.weight += letter.weight() as u64;
        self.by_record.insert((letter.record.clone(), letter.id));
        self.by_id.insert(letter.id, letter);
    }

    pub fn remove(&mut self, id: u64) -> Option<DeadLetter> {
        let letter = self.by_id.remove(&id)?;
        self.weight -= letter.weight() as u64;
        self.by_record.remove(&(letter.record.clone(), id));
        Some(letter)
    }

    pub fn after(&self, id: u64) -> impl Iterator<Item = &DeadLetter> {
        self.by_id.range(id.saturating_add(1)..).map(|(_, letter)| letter)
    }

    pub fn of(&self, record: &RecordId) -> impl Iterator<Item = &DeadLetter> {
        let ids = self.by_record.range((record.clone(), 0)..=(record.clone(), u64::MAX));
        ids.filter_map(|(_, id)| self.by_id.get(id))
    }
}

impl Buffer {
    /// Up to `limit` letters with an id above `after`, in order.
    pub fn dead_letters(&self, after: u64, limit: usize) -> Vec<DeadLetter> {
        self.letters.after(after).take(limit).cloned().collect()
    }

    #[cfg(feature = "server")]
    pub fn newest_dead_letters(&self) -> impl Iterator<Item = &DeadLetter> {
        self.letters.by_id.values().rev()
    }

    pub(super) fn make_letter(
        &mut self,
        record: &RecordId,
        patch: Patch,
        why: &Rejection,
        now: Now,
    ) -> DeadLetter {
        let letter = DeadLetter {
            id: self.letters.last_id + 1,
            time: timestamp(now.wall),
            record: record.clone(),
            field: why.field().or_else(|| patch.sole_field()),
            patch: Patch { lapsed: None, ..patch },
            reason: why.to_string(),
        };
        self.tail.push(now.wall, &Entry::Letter(Cow::Borrowed(&letter)));
        self.letters.insert(letter.clone());
        self.stats.dead_letters_made += 1;
        letter
    }

    pub fn drop_letter(&mut self, id: u64, now: Now) -> Result<()> {
        self.check_open()?;
        self.letters.remove(id).ok_or_else(|| no_such_letter(id))?;
        self.tail.push(now.wall, &Entry::LetterGone(id));
        Ok(())
    }

    /// Turns a letter into a new update, in the same journal group that removes it. Its takes are
    /// left out: their callers were told that they failed.
    pub fn retry_letter(&mut self, id: u64, now: Now) -> Result<()> {
        self.check_open()?;
        let letter = self.letters.by_id.get(&id).ok_or_else(|| no_such_letter(id))?;
        let (mut record, mut patch) = (letter.record.clone(), letter.patch.clone().unasked());
        self.sink.prepare(&mut record, &mut patch)?;
        let slot = self.records.find(&record);
        // The patch only moves within memory, so the caps on memory do not apply.
        self.check_journal(patch.weight() as u64)?;
        self.check_merge(slot, &patch, now)?;
        self.drop_letter(id, now)?;
        self.commit(slot, &record, patch, 1, now);
        Ok(())
    }
}

fn no_such_letter(id: u64) -> Error {
    Error::invalid(format_args!("there is no dead letter {id}"))
}
