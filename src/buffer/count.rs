//! The short way in, for an increment of a counter that is pending already.
//!
//! It takes no memory and cannot misfit, so most checks fall away. Neighbours in a batch that
//! increment the same counter share one journal entry.

use std::borrow::Cow;

use super::{Buffer, Now, Slot};
use crate::{
    journal::Entry,
    model::{Change, Entries, Expiry, Name, Patch, Update},
};

/// Increments that are merged but not yet journaled: their record, their field and their sum.
pub type Run = Option<(Slot, Name, i64)>;

impl Buffer {
    /// Says whether it took the update. Call [`end_run`](Self::end_run) before any other change.
    #[inline]
    pub(super) fn count(&mut self, update: &Update, run: &mut Run, now: Now) -> bool {
        let Update { record, id: None, parts: None, lifetime: None, patch, .. } = update else {
            return false;
        };
        let Patch { delete: false, fields: Entries::One(field, Change::Add(by)), .. } = patch
        else {
            return false;
        };
        let continued = run
            .as_ref()
            .filter(|(slot, name, _)| self.records[*slot].id == *record && name == field);
        let (slot, sum) =
            match continued.and_then(|(slot, _, sum)| Some((*slot, sum.checked_add(*by)?))) {
                Some((slot, sum)) => (slot, Some(sum)),
                None => {
                    self.end_run(run, now);
                    let has_room = self.letters.weight() <= self.settings.max_letters
                        && self.check_journal(field.weight() as u64).is_ok();
                    let Some(slot) = self.records.find(record).filter(|_| has_room) else {
                        return false;
                    };
                    (slot, None)
                }
            };
        let pending = &mut self.records[slot];
        let Patch { fields, expiry: Expiry::Keep, questions: 0, .. } = &mut pending.open else {
            return false;
        };
        let Some(Change::Add(total)) = fields.get_mut(field) else { return false };
        let Some(new_total) = total.checked_add(*by) else { return false };
        (*total, pending.open_updates) = (new_total, pending.open_updates.saturating_add(1));
        match (run.as_mut(), sum) {
            (Some((.., so_far)), Some(sum)) => *so_far = sum,
            _ => *run = Some((slot, field.clone(), *by)),
        }
        self.detector.write(record, patch, 0);
        true
    }

    #[inline]
    pub(super) fn end_run(&mut self, run: &mut Run, now: Now) {
        if let Some((slot, field, sum)) = run.take() {
            let patch = Patch { fields: Entries::One(field, Change::Add(sum)), ..Patch::default() };
            self.tail.push(
                now.wall,
                &Entry::Update(Cow::Borrowed(&self.records[slot].id), Cow::Borrowed(&patch)),
            );
        }
    }
}
