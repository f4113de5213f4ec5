//! What several steps do to a few parts at once.

use std::borrow::Cow;

use coalescer_model::{Ending, Patch, RecordId, sink::Sink};

use crate::{
    budgets::Budgets,
    duplicates::Duplicates,
    fences::Fences,
    journal::Entry,
    records::{Pending, Records, Slot},
    schedule::Schedule,
    shares::{Share, Shares},
    staging::Staging,
    stats::Stats,
    time::{Micros, Now},
    writers::Writers,
};

/// Ends every window now. Everything accepted so far has a stamp below the one returned.
pub fn hurry(budgets: &mut Budgets, schedule: &mut Schedule) -> Micros {
    budgets.hurried();
    schedule.hurry()
}

/// No less than a checkpoint would take.
#[inline]
pub fn live_bytes(
    budgets: &Budgets,
    duplicates: &Duplicates,
    writers: &Writers,
    fences: &Fences,
) -> u64 {
    budgets.memory() + duplicates.journal_bytes() + writers.journal_bytes() + fences.journal_bytes()
}

#[inline]
pub fn share_of(
    record: &RecordId,
    sink: &dyn Sink,
    budgets: &Budgets,
    shares: &mut Shares,
) -> Share {
    shares.find(&record.table, sink.node(record), |share| budgets.is_unused(share))
}

/// Removes a record that has nothing pending.
#[inline]
pub fn forget(slot: Slot, records: &mut Records, budgets: &mut Budgets, totals: &mut Stats) {
    let pending = records.remove(slot);
    budgets.charge(pending.share, -(Pending::overhead(&pending.id) as i64));
    totals.widened_records -= u64::from(pending.widened > 0);
}

/// Makes the ending of the record's open patch agree with what is known of its expiry.
pub fn note_deadline(
    slot: Slot,
    records: &mut Records,
    budgets: &mut Budgets,
    staging: &mut Staging,
    now: Now,
) {
    let deadline = records.deadlines.of(&records[slot].id, records[slot].hash);
    let pending = &mut records[slot];
    if pending.ending().map(|it| it.deadline) == deadline {
        return;
    }
    let is_plain = pending.has_open() && !pending.open.asks() && !pending.open.replaces_expiry();
    let deadline = deadline.filter(|&deadline| is_plain && pending.accepted < deadline);
    let ending = deadline.map(|deadline| Box::new(Ending { deadline, after: Patch::default() }));
    if ending.is_some() || pending.ending().is_some() {
        staging.tail.push(now.wall, &Entry::Ending(Cow::Borrowed(&pending.id), ending.clone()));
        budgets.charge(pending.share, pending.set_ending(ending));
    }
}
