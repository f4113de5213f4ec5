//! For a caller who goes to the store itself: what it must wait for, and what it makes stale.

use std::sync::Arc;

use super::{
    Core, Now,
    records::{Phase, RecordHash, Ticket},
};
use crate::model::RecordId;

impl Core {
    pub fn has_pending(&self, record: &RecordId) -> bool {
        self.records.find(record).is_some_and(|slot| !self.records[slot].is_idle())
    }

    /// Ends the record's window. The ticket ends once all that it has pending now is stored.
    pub fn hurry_record(&mut self, record: &RecordId) -> Option<Arc<Ticket>> {
        let slot = self.records.find(record)?;
        let pending = &mut self.records[slot];
        if pending.has_open() && pending.widened == 0 && pending.due != 0 {
            pending.due = 0;
            if pending.phase == Phase::Gathering {
                self.schedule.gather(pending, slot);
            }
        }
        pending.open_ticket().or_else(|| pending.underway_ticket())
    }

    /// Whether the record's table has updates that the store keeps failing to take.
    pub fn is_failing(&mut self, record: &RecordId, now: Now) -> bool {
        let share = self.share_of(record);
        let oldest = self.schedule.ages.oldest_of(share);
        oldest.is_some() && self.schedule.lanes.is_stalled(share, oldest, now.steady)
    }

    pub fn discard_copy(&mut self, record: &RecordId) {
        self.copies.discard(record, RecordHash::of(record));
    }

    pub fn discard_copies(&mut self) {
        self.copies.discard_all();
    }
}
