//! Reads a record with its pending updates, each counted once.
//!
//! The patches are captured first, and the store is read after. Whatever landed in between shows
//! in the fence that was read with the record, and is not laid over it again.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::{
    Error, ErrorKind, Fence, Millis, Name, Question, Record, RecordId, Rejection, Result,
    copy::RecordCopy,
    sink::{Sink, Snapshot},
};

use super::pass::{Refusal, Wait};
use crate::{
    cache::Read,
    copies::{Copies, Lack},
    overlay::{Layer, lay},
    records::{Open, Records, Ticket},
    settings::{Rules, Settings},
    stats::Stats,
    submission::{Item, Submission},
    time::Now,
    writers::Writers,
};

/// A record's pending patches at one moment.
pub struct Capture {
    /// The writers whose flushes of the record can land from now on.
    pub writers: Vec<u64>,
    /// Leaves out the updates that the store has yet to say yes to.
    pub skips_questions: bool,
    layers: Vec<Layer>,
    versions: Vec<(Arc<Ticket>, u32)>,
    rules: Rules,
}

/// Why the record cannot be told from a capture.
pub enum Unsure {
    /// A rejection got in between, so the read must start over.
    Revised,
    /// Only the flush finds out which of the merged updates fit the record, or what a settle undoes.
    Misfit(Rejection),
}

impl Capture {
    /// Copies the open patch, which writers would otherwise have to do under the lock.
    pub fn detach(&mut self) {
        if let Some(Layer::Open { open: Open::Patch(patch), .. }) = self.layers.last_mut() {
            Arc::make_mut(patch);
        }
    }

    /// The record as it will be.
    pub fn overlay(self, mut snapshot: Snapshot, now: Millis) -> Result<Record, Unsure> {
        if self.versions.iter().any(|(ticket, version)| ticket.version() != *version) {
            return Err(Unsure::Revised);
        }
        snapshot.record.expire(now);
        let creates = self.rules.on_missing.may_create();
        for layer in &self.layers {
            let is_gone = snapshot.record.is_empty() && snapshot.record.deadline.is_none();
            for (mut patch, is_single) in layer.beyond(&snapshot.fence, is_gone, now) {
                if patch.needs_case() {
                    let unsure = || Unsure::Misfit(Rejection::new("it has holds"));
                    patch = Cow::Owned(patch.into_owned().without_holds().ok_or_else(unsure)?);
                }
                if self.skips_questions {
                    patch = Cow::Owned(patch.into_owned().unasked().unwrap_or_default());
                }
                // An update that does not fit will be a dead letter, so it is left out here too.
                match lay(&mut snapshot, &patch, creates, now) {
                    Err(why) if !is_single => return Err(Unsure::Misfit(why)),
                    _ => {}
                }
            }
        }
        Ok(snapshot.record)
    }
}

pub struct Reading<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) writers: &'a Writers,
    pub(crate) records: &'a mut Records,
    pub(crate) copies: &'a mut Copies,
    pub(crate) totals: &'a mut Stats,
}

impl<'a> Reading<'a> {
    pub fn capture(&mut self, record: &RecordId) -> Result<Capture> {
        self.records.unread.check(record)?;
        let slot = self.records.find(record);
        let underway = slot.and_then(|slot| self.records[slot].underway());
        let writers = self.writers.that_reach(self.sink.shard(record), underway);
        let (mut layers, mut versions) = Default::default();
        if let Some(pending) = slot.map(|slot| &mut self.records[slot]) {
            let tickets = [pending.underway_ticket(), pending.open_ticket()];
            versions =
                Vec::from_iter(tickets.iter().flatten().map(|it| (it.clone(), it.version())));
            let [_, open_ticket] = tickets;
            layers = Layer::all_of(pending, open_ticket);
        }
        let rules = self.settings.rules(&record.table);
        Ok(Capture { writers, skips_questions: false, layers, versions, rules })
    }

    /// The copy of an item's record. Without one, a read begins.
    #[inline]
    pub(crate) fn copy_for(
        self,
        item: &Item,
        question: &Question,
        submission: &mut Submission,
        now: Now,
    ) -> Result<&'a RecordCopy, Refusal> {
        let (record, Self { copies, records, writers, sink, .. }) = (&item.update.record, self);
        if records.unread.holds(record) {
            return Err(Refusal::unread(ErrorKind::BufferFull, "the record's earlier updates"));
        }
        let read = || {
            let underway = records.find(record).and_then(|slot| records[slot].underway());
            submission
                .to_read
                .push((record.clone(), writers.that_reach(sink.shard(record), underway)));
        };
        copies.look_up(record, item.hash, question, now, read).map_err(|lack| {
            match lack {
                Lack::Failed(cause) => {
                    return cause
                        .clone()
                        .context("no local copy of the record")
                        .caused_by(cause)
                        .into();
                }
                Lack::Reading(end) => submission.reads.push(end),
                Lack::TooManyReads => {}
            }
            let why = "the record is being read for its local copy; retry later";
            Refusal { error: Error::new(ErrorKind::RecordFull, why), wait: Some(Wait::ForCopy) }
        })
    }

    /// Takes the end of a read for a copy. Gives a field that somebody else has changed.
    pub fn copy_was_read(
        &mut self,
        record: &RecordId,
        read: Result<(RecordCopy, Fence)>,
        now: Now,
    ) -> Option<Name> {
        let Read { started, landed, .. } = self.copies.cache.end_read(record)?;
        let mut layers = Vec::from_iter(landed?.into_iter().map(Layer::landed));
        let (mut copy, fence) =
            read.map_err(|error| self.copies.fail(record, error, now.steady)).ok()?;
        if let Some(slot) = self.records.find(record) {
            layers.extend(Layer::all_of(&self.records[slot], None));
        }
        for layer in &layers {
            let patches = layer.beyond(&fence, copy.is_gone(now.wall), now.wall);
            patches.iter().for_each(|(patch, _)| copy.apply(patch, now.wall));
        }
        let changed = self.copies.install(record, copy, started, now);
        self.totals.outside_changes += u64::from(changed.is_some());
        changed
    }

    /// For a record that was changed in the store itself.
    pub fn discard_copy(&mut self, record: &RecordId) {
        self.copies.cache.discard(record);
    }

    pub fn discard_copies(&mut self) {
        self.copies.cache.discard_all();
    }
}
