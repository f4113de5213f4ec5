//! Merges an accepted patch into its record.

use std::borrow::Cow;

use coalescer_model::{Millis, Patch, RecordId, bytes::Stored};

use super::{common::note_deadline, pass::Target};
use crate::{
    budgets::Budgets,
    copies::Copies,
    division::Makeup,
    journal::{Entry, Updates},
    records::{Pending, Phase, Records, Slot},
    schedule::Schedule,
    settings::Settings,
    staging::Staging,
    stats::Stats,
    time::Now,
};

/// Records that arrive within this share of a window, up to the limit, are due together.
const WINDOW_GRAINS: u64 = 8;
const LARGEST_GRAIN: u64 = 50_000;
/// Some stores remove a record when it expires, so a renewal leaves at least this long before.
const RENEWAL_LEAD: Millis = 250;

pub struct Merging<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) records: &'a mut Records,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) copies: &'a mut Copies,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Merging<'_> {
    /// Stages updates that have passed every check, and merges them.
    pub fn accept(&mut self, target: &Target, record: &RecordId, updates: Updates<'_>, now: Now) {
        let (entry, mut bytes) = (Entry::Updates(Cow::Borrowed(record), updates), Vec::new());
        entry.put(&mut bytes);
        self.staging.tail.extend(now.wall, &bytes);
        if let Entry::Updates(_, updates) = entry {
            let (patch, makeup) = updates.merged(now.wall);
            self.merge(target, record, patch, makeup, now);
        }
    }

    /// Merges a patch that has passed every check and is staged, and sets its record's timer.
    #[inline]
    pub fn merge(
        &mut self,
        target: &Target,
        record: &RecordId,
        patch: Patch,
        makeup: Makeup,
        now: Now,
    ) -> Option<Slot> {
        if patch.is_empty() {
            return None;
        }
        self.copies.apply(record, target.hash, &patch, now.wall);
        let slot = target.slot.unwrap_or_else(|| {
            self.budgets.charge(target.share, Pending::overhead(record) as i64);
            self.records.insert(Pending::new(record.clone(), target.hash, target.share))
        });
        let deadline = self.records.deadlines.of(record, target.hash);
        let left =
            deadline.filter(|_| patch.replaces_expiry() && !patch.delete).map(|it| it - now.wall);
        let due = self.records[slot].due;
        if !self.records[slot].has_open() {
            self.open_window(slot, patch.is_awaited(), now);
        }
        let pending = &mut self.records[slot];
        let growth = pending.merge(patch, makeup, now.wall);
        if growth != 0 {
            self.budgets.charge(pending.share, growth);
        }
        // Someone waits for an answer, so questions gather only while a flush is under way.
        let is_urgent =
            u64::from(pending.open_weight) >= self.settings.flush_size || pending.open.is_awaited();
        if is_urgent && pending.widened == 0 {
            pending.due = 0;
        }
        if let Some(left) = left.filter(|&left| left > 0 && pending.widened == 0) {
            let wait = (left / 2).min(left - RENEWAL_LEAD).max(0) as u64;
            pending.due = pending.due.min(now.steady.saturating_add(wait.saturating_mul(1000)));
        }
        if target.slot.is_none() || pending.due != due && pending.phase == Phase::Gathering {
            self.schedule.gather(pending, slot);
        }
        if deadline.is_some() {
            note_deadline(slot, self.records, self.budgets, self.staging, now);
        }
        Some(slot)
    }

    /// Sets the timer of a record that has got its first updates in a partition.
    #[inline]
    pub fn opened(&mut self, slot: Slot, is_new: bool, now: Now) {
        let due = self.records[slot].due;
        self.open_window(slot, false, now);
        let pending = &mut self.records[slot];
        if is_new || pending.due != due && pending.phase == Phase::Gathering {
            self.schedule.gather(pending, slot);
        }
    }

    #[inline]
    fn open_window(&mut self, slot: Slot, is_awaited: bool, now: Now) {
        let pending = &mut self.records[slot];
        pending.since = self.schedule.ages.stamp(now.steady);
        if pending.underway().is_none() {
            self.totals.pending_records += 1;
            self.schedule.ages.add(pending.share, pending.since);
        }
        let rules = self.settings.rules(&pending.id.table).hurried_if(is_awaited);
        if !rules.eager {
            let window = rules.widened(pending.widened);
            let end = now.steady + window;
            pending.due = end - end % (window / WINDOW_GRAINS).clamp(1, LARGEST_GRAIN);
        }
    }
}
