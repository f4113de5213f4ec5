//! Makes dead letters, and lets go of them.

use std::borrow::Cow;

use coalescer_model::{DeadLetter, Patch, RecordId, Rejection, Result, timestamp};

use crate::{
    budgets::Budgets, division::Tag, journal::Entry, letters::Letters, staging::Staging,
    stats::Stats, time::Now,
};

pub fn letter(id: u64, record: &RecordId, patch: Patch, why: &Rejection, now: Now) -> DeadLetter {
    let field = why.field().or_else(|| patch.sole_field());
    let patch = Patch { lapsed: None, ..patch };
    DeadLetter::new(id, timestamp(now.wall), record.clone(), field, patch, why.to_string())
}

pub struct Lettering<'a> {
    pub(crate) letters: &'a mut Letters,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Lettering<'_> {
    pub fn keep(&mut self, letter: DeadLetter, now: Now) {
        self.staging.tail.push(now.wall, &Entry::Letter(Cow::Borrowed(&letter)));
        self.letters.insert(letter);
        self.budgets.set_letters(self.letters.weight());
        self.totals.dead_letters_made += 1;
    }

    pub fn note_sender(&mut self, id: u64, tag: Option<Tag>, now: Now) {
        self.staging.tail.push(now.wall, &Entry::Sender(id, tag));
        self.letters.set_sender(id, tag);
    }

    /// For a patch that belongs to no flush, and has nowhere else to wait.
    pub fn make(&mut self, record: &RecordId, patch: Patch, why: &Rejection, now: Now) {
        let id = self.letters.new_ids().next().unwrap_or_default();
        self.keep(letter(id, record, patch, why, now), now);
    }

    pub fn remove(&mut self, id: u64, now: Now) -> Result<()> {
        self.letters.remove(id)?;
        self.staging.tail.push(now.wall, &Entry::LetterGone(id));
        self.budgets.set_letters(self.letters.weight());
        Ok(())
    }
}
