//! What several steps do to a few parts at once.

use coalescer_model::{RecordId, sink::Sink};

use crate::{
    budgets::Budgets,
    duplicates::Duplicates,
    fences::Fences,
    records::{Pending, Records, Slot},
    schedule::Schedule,
    shares::{Share, Shares},
    stats::Stats,
    time::Micros,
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
