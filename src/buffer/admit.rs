//! Admission: an update is accepted whole, skipped as a duplicate, refused, or held back by a cap.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use super::{
    Buffer, Claim, Now, Receipt, Submission, ids,
    pending::{Pending, Phase, Slot},
    ticket,
};
use crate::{
    Error, ErrorKind, Result,
    journal::{Entry, IdHash},
    model::{Name, Patch, Ranges, RecordId, Update},
};

fn full(what: &str) -> Error {
    Error::new(ErrorKind::BufferFull, format_args!("the buffer is full: {what}; retry later"))
}

fn record_full(why: &str) -> Error {
    Error::new(ErrorKind::RecordFull, format_args!("the record is full: {why}"))
}

impl Buffer {
    /// Admits what it can. Updates that a cap holds back stay waiting, with the cap as their result.
    pub fn submit(&mut self, submission: &mut Submission, now: Now) {
        self.ids.expire(&self.settings, now);
        self.producers.expire(&self.settings, now);
        let mut accepted = Ranges::default();
        let outcome =
            self.check_open().and_then(|()| self.check_producer(submission)).and_then(|()| {
                if submission.is_atomic {
                    self.admit_all(submission, &mut accepted, now)
                } else {
                    self.admit_each(submission, &mut accepted, now)
                }
            });
        match outcome {
            Err(error) if error.is_full() => submission.answer_waiting(&error),
            Err(error) => {
                submission.answer_waiting(&error);
                submission.waiting.clear();
            }
            Ok(()) => {}
        }
        if let Some(origin) = &submission.origin
            && (!accepted.as_slice().is_empty() || self.producers.get(&origin.producer).is_some())
            && self.check_open().is_ok()
        {
            self.producers.add(&origin.producer, origin.floor, &accepted, now.wall);
            if !accepted.as_slice().is_empty() {
                let (producer, accepted) = (origin.producer.clone(), Cow::Owned(accepted));
                let entry =
                    Entry::Sequences { producer, floor: origin.floor, accepted, seen: now.wall };
                self.tail.push(now.wall, &entry);
            }
        }
        submission.position = self.tail.position();
        if self.is_short_of_memory() {
            self.hurry();
        }
    }

    fn admit_each(
        &mut self,
        submission: &mut Submission,
        accepted: &mut Ranges,
        now: Now,
    ) -> Result<()> {
        // A full record holds back its own later updates, which keeps their order, and no others.
        let mut held = BTreeMap::<RecordId, Error>::new();
        for turn in (0..submission.waiting.len()).rev() {
            let Some((index, mut update)) = submission.waiting.pop_front() else { break };
            let verdict = match held.get(&update.record) {
                Some(error) => Err(error.clone()),
                None => self.judge(&mut update, index, submission, now),
            };
            submission.results[index] = match verdict {
                Ok(Verdict::Duplicate) => self.skip(&update, index, submission),
                Ok(Verdict::New(slot, id)) => {
                    self.note(id, index, submission, accepted, now);
                    let fields = submission.wants_stored.then(|| ticket::fields(&update.patch));
                    let slot = self.commit(slot, update.record, update.patch, 1, now);
                    submission
                        .claims
                        .extend(fields.and_then(|fields| self.claim(slot?, index, fields)));
                    Ok(Receipt::default())
                }
                Err(error) if error.kind() == ErrorKind::RecordFull => {
                    held.insert(update.record.clone(), error.clone());
                    submission.waiting.push_back((index, update));
                    Err(error)
                }
                Err(error) if error.is_full() => {
                    submission.waiting.push_back((index, update));
                    submission.waiting.rotate_left(turn);
                    return Err(error);
                }
                Err(error) => Err(error),
            };
        }
        Ok(())
    }

    #[inline]
    fn judge(
        &mut self,
        update: &mut Update,
        index: usize,
        submission: &Submission,
        now: Now,
    ) -> Result<Verdict> {
        let id = update.id.as_ref().map(|id| ids::hash(&update.record, id));
        if self.is_duplicate(id, index, submission)? {
            return Ok(Verdict::Duplicate);
        }
        update.resolve(now.wall);
        let slot = self.records.find(&update.record);
        let weight = self.check_record(slot, &update.record, &update.patch, now)?;
        self.check_room(weight, id.iter().len(), now)?;
        Ok(Verdict::New(slot, id))
    }

    /// Merges the batch by itself first, so that all is checked before anything is changed.
    fn admit_all(
        &mut self,
        submission: &mut Submission,
        accepted: &mut Ranges,
        now: Now,
    ) -> Result<()> {
        let blame = |index: usize| {
            move |error: Error| error.context(format_args!("update {index} of the batch"))
        };
        if let Some((index, Err(error))) = submission
            .results
            .iter()
            .enumerate()
            .find(|(_, result)| result.as_ref().is_err_and(|error| !error.is_full()))
        {
            return Err(blame(index)(error.clone()));
        }
        let mut patches = BTreeMap::<RecordId, (Patch, u32, usize)>::new();
        let (mut new_ids, mut verdicts) = (HashSet::new(), Vec::new());
        for (index, update) in &mut submission.waiting.clone() {
            let id = update.id.as_ref().map(|id| ids::hash(&update.record, id));
            if self.is_duplicate(id, *index, submission)?
                || id.is_some_and(|id| !new_ids.insert(id))
            {
                verdicts.push(Verdict::Duplicate);
                continue;
            }
            verdicts.push(Verdict::New(None, id));
            update.resolve(now.wall);
            let (patch, count, _) =
                patches.entry(update.record.clone()).or_insert((Patch::default(), 0, *index));
            patch.accepts(&update.patch, now.wall).map_err(Error::from).map_err(blame(*index))?;
            patch.merge(std::mem::take(&mut update.patch), now.wall);
            *count += 1;
        }
        let mut weight = 0;
        for (record, (patch, _, first)) in &patches {
            weight += self
                .check_record(self.records.find(record), record, patch, now)
                .map_err(blame(*first))?;
        }
        self.check_room(weight, new_ids.len(), now)?;

        for (record, (patch, count, _)) in patches {
            self.commit(self.records.find(&record), record, patch, count, now);
        }
        for ((index, update), verdict) in
            std::mem::take(&mut submission.waiting).into_iter().zip(verdicts)
        {
            submission.results[index] =
                match verdict {
                    Verdict::Duplicate => self.skip(&update, index, submission),
                    Verdict::New(_, id) => {
                        self.note(id, index, submission, accepted, now);
                        let slot =
                            self.records.find(&update.record).filter(|_| submission.wants_stored);
                        submission.claims.extend(slot.and_then(|slot| {
                            self.claim(slot, index, ticket::fields(&update.patch))
                        }));
                        Ok(Receipt::default())
                    }
                };
        }
        Ok(())
    }

    #[inline]
    fn is_duplicate(
        &self,
        id: Option<IdHash>,
        index: usize,
        submission: &Submission,
    ) -> Result<bool> {
        if let Some(origin) = &submission.origin
            && let Some(producer) = self.producers.get(&origin.producer)
            && producer.has(origin.first + index as u64)?
        {
            return Ok(true);
        }
        Ok(id.is_some_and(|id| self.ids.contains(&id)))
    }

    /// Remembers an accepted update's id and sequence number.
    #[inline]
    fn note(
        &mut self,
        id: Option<IdHash>,
        index: usize,
        submission: &Submission,
        accepted: &mut Ranges,
        now: Now,
    ) {
        self.stats.accepted += 1;
        if let Some(id) = id {
            self.ids.insert(id, ids::second(now));
            self.tail.push(now.wall, &Entry::Id(id, ids::second(now)));
        }
        if let Some(origin) = &submission.origin {
            accepted.insert(origin.first + index as u64, origin.first + index as u64);
        }
    }

    /// A duplicate is `stored` only once all that may hold its original is.
    fn skip(
        &mut self,
        update: &Update,
        index: usize,
        submission: &mut Submission,
    ) -> Result<Receipt> {
        self.stats.duplicates += 1;
        if submission.wants_stored {
            let fields = ticket::fields(&update.patch);
            let may_hold_it =
                |patch: &Patch| fields.iter().any(|name| patch.fields.get(name).is_some());
            if let Some(letter) =
                self.letters.of(&update.record).find(|letter| may_hold_it(&letter.patch))
            {
                return Err(ticket::rejected(letter));
            }
            if let Some(slot) = self.records.find(&update.record) {
                let pending = &mut self.records[slot];
                let tickets =
                    [pending.underway_ticket(), pending.open_ticket()].into_iter().flatten();
                submission.claims.extend(tickets.map(|ticket| Claim {
                    index,
                    ticket,
                    fields: fields.clone(),
                }));
            }
        }
        Ok(Receipt { duplicate: true })
    }

    fn claim(&mut self, slot: Slot, index: usize, fields: Vec<Name>) -> Option<Claim> {
        Some(Claim { index, ticket: self.records[slot].open_ticket()?, fields })
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.closed.as_ref().or(self.checkpoints.fault.as_ref()).map_or(Ok(()), |e| Err(e.clone()))
    }

    fn check_producer(&self, submission: &Submission) -> Result<()> {
        match &submission.origin {
            Some(origin)
                if self.producers.weight() > self.settings.max_producer_bytes
                    && self.producers.get(&origin.producer).is_none() =>
            {
                Err(full("too many producers are remembered"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn check_merge(&self, slot: Option<Slot>, patch: &Patch, now: Now) -> Result<()> {
        Ok(slot.map_or(Ok(()), |slot| self.records[slot].open.accepts(patch, now.wall))?)
    }

    /// Checks a patch against its record, and gives the most that it can add to memory.
    #[inline]
    fn check_record(
        &self,
        slot: Option<Slot>,
        record: &RecordId,
        patch: &Patch,
        now: Now,
    ) -> Result<u64> {
        self.check_merge(slot, patch, now)?;
        if self.letters.weight() > self.settings.max_letters
            && self.letters.of(record).next().is_some()
        {
            let message =
                "the dead letters are at their cap, and this record holds one; retry or drop them";
            return Err(Error::unavailable(message));
        }
        let weight = patch.weight() as u64;
        if let Some(pending) =
            slot.map(|slot| &self.records[slot]).filter(|pending| pending.has_open())
        {
            // When memory runs short, the writers of a busy record are the first to wait.
            let is_culprit = pending.widened > 0 && self.memory() > self.settings.max_memory / 2;
            let cap = self.settings.max_record / if is_culprit { 16 } else { 1 };
            if pending.open_weight > 0 && pending.open_weight + weight > cap {
                return Err(record_full("its pending updates are at their cap; retry later"));
            }
        }
        Ok(weight + Pending::overhead(record))
    }

    #[inline]
    fn check_room(&mut self, weight: u64, new_ids: usize, now: Now) -> Result<()> {
        if self.memory() + weight > self.settings.max_memory {
            if weight > self.settings.max_memory {
                return Err(Error::invalid(format_args!(
                    "this needs {weight} bytes of memory, and the cap is {}; raise max_memory, and \
                     max_journal to four times that",
                    self.settings.max_memory
                )));
            }
            self.hurry();
            return Err(full("pending updates are at max_memory"));
        }
        self.check_journal(weight)?;
        if new_ids > self.settings.max_ids {
            return Err(Error::invalid("the batch has more ids than max_ids"));
        }
        if new_ids > 0 && !self.ids.make_room(new_ids, &self.settings, now) {
            return Err(full("the update ids of the last 30 seconds are at max_ids"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_journal(&mut self, weight: u64) -> Result<()> {
        if self.tail.len() as u64 > self.settings.max_staged {
            return Err(full("the disk is behind"));
        }
        if !self.journal_has_room(weight) {
            self.hurry();
            return Err(full("the journal is at max_journal"));
        }
        Ok(())
    }

    fn is_short_of_memory(&self) -> bool {
        self.memory() > self.settings.max_memory / 4 * 3
    }

    /// Journals and merges a patch that has passed every check.
    #[inline]
    pub(super) fn commit(
        &mut self,
        slot: Option<Slot>,
        record: RecordId,
        patch: Patch,
        updates: u32,
        now: Now,
    ) -> Option<Slot> {
        if patch.is_empty() {
            return None;
        }
        self.tail.push(now.wall, &Entry::Update(Cow::Borrowed(&record), Cow::Borrowed(&patch)));
        let mut needs_timer = slot.is_none();
        let slot = slot.unwrap_or_else(|| {
            self.weight += Pending::overhead(&record);
            self.records.insert(record)
        });
        let pending = &mut self.records[slot];
        let due = pending.due;
        if !pending.has_open() {
            self.stats.pending_records += u64::from(pending.is_idle());
            pending.since = self.timers.stamp(now);
            let rules = self.settings.rules(&pending.id.table);
            if !rules.eager {
                // Rounding lets records that arrive close together share a batch.
                let window = rules.widened(pending.widened);
                let end = now.steady + window;
                pending.due = end - end % (window / 8).clamp(1, 50_000);
            }
        }
        let growth = pending.open.merge(patch, now.wall) as i64;
        pending.open_weight = pending.open_weight.saturating_add_signed(growth);
        pending.open_updates = pending.open_updates.saturating_add(updates);
        self.weight = self.weight.saturating_add_signed(growth);
        if pending.open_weight >= self.settings.flush_size && pending.widened == 0 {
            pending.due = 0;
        }
        needs_timer |= pending.due != due && pending.phase == Phase::Gathering;
        if needs_timer {
            self.timers.gather(pending, slot);
        }
        Some(slot)
    }
}

enum Verdict {
    Duplicate,
    /// With the record's slot, if it has one, and the update's id.
    New(Option<Slot>, Option<IdHash>),
}
