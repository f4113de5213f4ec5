//! Reading a record with its pending updates, each counted once.
//!
//! The patches are captured first, and the store is read after. Whatever landed in between shows
//! in the fence that was read with the record, and is not laid over it again.

use std::sync::Arc;

use super::{
    Core,
    records::{Open, Ticket},
    settings::Rules,
};
use crate::{
    config::OnReject,
    model::{Flush, FlushId, Millis, Patch, Record, RecordId},
    sink::Snapshot,
};

/// A record's pending patches. Taking it copies none but the parts of a rejected one.
pub struct Capture {
    /// The writers whose flushes of the record can land from now on.
    pub writers: Vec<u64>,
    /// Leaves out the updates that the store has yet to say yes to.
    pub skips_questions: bool,
    /// With the flush that cancels it, and the parts that follow it, last first.
    sealed: Option<(Flush, Option<FlushId>, Vec<Patch>)>,
    open: Option<(Open, Arc<Ticket>)>,
    versions: Vec<(Arc<Ticket>, u32)>,
    rules: Rules,
}

impl Core {
    pub fn capture(&mut self, record: &RecordId) -> Capture {
        let slot = self.records.find(record);
        let underway = slot.and_then(|slot| self.records[slot].underway());
        let mut capture = Capture {
            writers: self.writers.that_reach(self.sink.shard(record), underway),
            skips_questions: false,
            sealed: None,
            open: None,
            versions: Vec::new(),
            rules: self.settings.rules(&record.table),
        };
        let Some(slot) = slot else { return capture };
        let pending = &mut self.records[slot];
        let tickets = [pending.underway_ticket(), pending.open_ticket()];
        capture
            .versions
            .extend(tickets.iter().flatten().map(|ticket| (ticket.clone(), ticket.version())));
        if let Some(underway) = pending.underway() {
            let cancel = underway.rejected.is_some().then(|| underway.flush.id());
            capture.sealed = Some((underway.original().clone(), cancel, underway.parts.clone()));
        }
        let [_, open_ticket] = tickets;
        capture.open = open_ticket.map(|ticket| (pending.open.clone(), ticket));
        capture
    }
}

impl Capture {
    /// Copies the open patch, which writers would otherwise have to do under the lock.
    pub fn detach(&mut self) {
        if let Some((Open::Patch(patch), _)) = &mut self.open {
            Arc::make_mut(patch);
        }
    }

    /// The record as it will be, or `None` if a rejection got in between and the read must start over.
    pub fn overlay(self, mut snapshot: Snapshot, now: Millis) -> Option<Record> {
        if self.versions.iter().any(|(ticket, version)| ticket.version() != *version) {
            return None;
        }
        snapshot.record.expire(now);
        let creates = self.rules.on_missing.may_create();
        if snapshot.is_missing() && !creates {
            return Some(snapshot.record);
        }
        let covers = |id: Option<FlushId>| id.is_some_and(|id| snapshot.fence.covers(id));
        // Last first.
        let mut patches = Vec::new();
        if let Some((open, _)) =
            self.open.filter(|(_, ticket)| !covers(ticket.sealed_as.get().copied()))
        {
            patches.push(open.into_patch());
        }
        if let Some((flush, cancel, parts)) = self.sealed {
            patches.extend(parts);
            patches.extend(
                (!covers(Some(flush.id())) || covers(cancel)).then(|| flush.patch().clone()),
            );
        }
        while let Some(patch) = patches.pop() {
            let patch =
                if self.skips_questions { patch.unasked().unwrap_or_default() } else { patch };
            if patch.delete && !creates {
                return Some(Record::default());
            }
            // What does not fit will be a dead letter, so it is left out here too.
            if let (Err(mut why), OnReject::Field) =
                (snapshot.apply(&patch, now), self.rules.on_reject)
            {
                patch.find_other_faults(&snapshot.record, &mut why);
                patches.extend(patch.divide(why).parts.into_iter().rev());
            }
        }
        Some(snapshot.record)
    }
}
