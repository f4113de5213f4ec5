//! Reading a record with its pending updates, each counted once.
//!
//! The patches are captured first, and the store is read after. Whatever landed in between shows
//! in the fence that was read with the record, and is not laid over it again.

use std::sync::Arc;

use super::{Buffer, settings::Rules, ticket::Ticket};
use crate::{
    config::{OnMissing, OnReject},
    model::{FlushId, Millis, Patch, Record, RecordId},
    sink::Snapshot,
};

struct Layer {
    patch: Patch,
    /// The flush that carries it, if it is sealed.
    id: Option<FlushId>,
    /// The flush that cancels that one.
    cancel: Option<FlushId>,
}

pub struct Capture {
    /// The writers whose fences the read needs.
    pub writers: Vec<u64>,
    sealed: Vec<Layer>,
    open: Option<(Patch, Arc<Ticket>)>,
    versions: Vec<(Arc<Ticket>, u32)>,
    rules: Rules,
}

impl Buffer {
    /// The writers whose flushes of this record can land from now on.
    pub(super) fn writers(&self, record: &RecordId) -> Vec<u64> {
        let underway = self.records.find(record).and_then(|slot| self.records[slot].underway());
        let sealed =
            underway.into_iter().flat_map(|it| [it.original().id().writer, it.flush.id().writer]);
        let mut writers = Vec::from_iter(sealed.chain([self.writer_for(self.sink.shard(record))]));
        writers.sort_unstable();
        writers.dedup();
        writers
    }

    pub fn capture(&mut self, record: &RecordId) -> Capture {
        let rules = self.settings.rules(&record.table);
        let mut capture = Capture {
            writers: Vec::new(),
            sealed: Vec::new(),
            open: None,
            versions: Vec::new(),
            rules,
        };
        let Some(slot) = self.records.find(record) else { return capture };
        capture.writers = self.writers(record);
        let pending = &mut self.records[slot];
        let tickets = [pending.underway_ticket(), pending.open_ticket()];
        capture
            .versions
            .extend(tickets.iter().flatten().map(|ticket| (ticket.clone(), ticket.version())));
        if let Some(underway) = pending.underway() {
            let original = underway.original();

            let cancel = underway.rejected.is_some().then(|| underway.flush.id());
            capture.sealed.push(Layer {
                patch: original.patch().clone(),
                id: Some(original.id()),
                cancel,
            });
            let part = |patch: &Patch| Layer { patch: patch.clone(), id: None, cancel: None };
            capture.sealed.extend(underway.parts.iter().rev().map(part));
        }
        let [_, open_ticket] = tickets;
        capture.open = open_ticket.map(|ticket| (pending.open.clone(), ticket));

        capture
    }
}

impl Capture {
    /// The record as it will be, or `None` if a rejection got in between and the read must start over.
    pub fn overlay(self, mut snapshot: Snapshot, now: Millis) -> Option<Record> {
        if self.versions.iter().any(|(ticket, version)| ticket.version() != *version) {
            return None;
        }
        let fence = std::mem::take(&mut snapshot.fence);
        snapshot.record.expire(now);
        if snapshot.is_missing() && self.rules.on_missing != OnMissing::Create {
            return Some(snapshot.record);
        }
        let covers = |id: Option<FlushId>| id.is_some_and(|id| fence.covers(id));
        let open = self.open.map(|(patch, ticket)| Layer {
            patch,
            id: ticket.sealed_as.get().copied(),
            cancel: None,
        });
        for layer in self
            .sealed
            .into_iter()
            .chain(open)
            .filter(|layer| !covers(layer.id) || covers(layer.cancel))
        {
            if layer.patch.delete && self.rules.on_missing != OnMissing::Create {
                return Some(Record::default());
            }
            // What does not fit will be a dead letter, so it is left out here too.
            let mut parts = vec![layer.patch];
            while let Some(part) = parts.pop() {
                if let (Err(why), OnReject::Field) =
                    (snapshot.apply(&part, now), self.rules.on_reject)
                {
                    parts.extend(part.divide(why.field()).1.into_iter().rev());
                }
            }
        }
        Some(snapshot.record)
    }
}
