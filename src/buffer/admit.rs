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
    model::{Asker, Name, Patch, Ranges, RecordId, Update},
};

impl Buffer {
    /// Admits what it can. Updates that a cap holds back stay waiting, with the cap as their result.
    pub fn submit(&mut self, submission: &mut Submission, now: Now) {
        self.detector.advance(now.steady);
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
        self.skip_known(submission, now);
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
        let (mut waiting, mut outcome) = (std::mem::take(&mut submission.waiting), Ok(()));
        let mut run = None;
        waiting.retain_mut(|&mut (index, ref mut update)| {
            let is_plain = held.is_empty() && outcome.is_ok() && !submission.wants_stored;
            if is_plain
                && matches!(self.is_duplicate(None, index, submission), Ok(false))
                && self.count(update, &mut run, now)
            {
                self.note(None, index, submission, accepted, now);
                submission.results[index] = Ok(Receipt::default());
                return false;
            }
            self.end_run(&mut run, now);
            let verdict = match held.get(&update.record) {
                _ if outcome.is_err() => return true,
                Some(error) => Err(error.clone()),
                None => self.judge(update, index, submission, now),
            };
            let result = match verdict {
                Ok(Verdict::Duplicate(id)) => self.skip(update, id, index, submission, now),
                Ok(Verdict::New(slot, id)) => {
                    self.note(id, index, submission, accepted, now);
                    for part in update.parts.iter_mut().flat_map(|parts| parts.iter_mut()) {
                        self.enter(
                            self.records.find(&part.record),
                            part,
                            None,
                            index,
                            submission,
                            now,
                        );
                    }
                    self.enter(slot, update, id, index, submission, now);
                    Ok(Receipt::default())
                }
                Err(error) => Err(error),
            };
            let cap = result.as_ref().err().filter(|error| error.is_full());
            match cap {
                Some(cap) if cap.kind() == ErrorKind::RecordFull => {
                    _ = held.insert(update.record.clone(), cap.clone())
                }
                Some(cap) => outcome = Err(cap.clone()),
                None => {}
            }
            let waits = cap.is_some();
            submission.results[index] = result;
            waits
        });
        self.end_run(&mut run, now);
        submission.waiting = waiting;
        outcome
    }

    #[inline]
    fn judge(
        &mut self,
        update: &mut Update,
        index: usize,
        submission: &Submission,
        now: Now,
    ) -> Result<Verdict> {
        let id = submission.id_of(update, index);
        if self.is_duplicate(id, index, submission)? {
            return Ok(Verdict::Duplicate(id));
        }
        update.resolve(now.wall);
        let slot = self.records.find(&update.record);
        let mut weight = self.check_record(slot, &update.record, &update.patch, now)?;
        for Update { record, patch, .. } in update.pieces().skip(1) {
            weight += self.check_record(self.records.find(record), record, patch, now)?;
        }
        self.check_room(weight, id.iter().len(), now)?;
        Ok(Verdict::New(slot, id))
    }

    /// Commits an update that has passed every check, and follows it if its caller waits for the store.
    #[inline]
    fn enter(
        &mut self,
        slot: Option<Slot>,
        update: &mut Update,
        id: Option<IdHash>,
        index: usize,
        submission: &mut Submission,
        now: Now,
    ) {
        let Update { record, patch, .. } = update;
        let asker = patch.asks().then(|| id.unwrap_or_else(|| self.rng.u128(..).to_le_bytes()));
        if let Some(asker) = asker {
            patch.each_question(|question| question.asker = asker);
        }
        let fields = (submission.wants_stored || asker.is_some()).then(|| ticket::fields(patch));
        self.detector.write(record, patch, patch.weight() as u64);
        if let (Some(slot), Some(fields)) =
            (self.commit(slot, record, std::mem::take(patch), 1, now), fields)
        {
            submission.claims.extend(self.claim(slot, index, fields, asker));
        }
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
            if update.patch.asks() {
                return Err(blame(*index)(Error::invalid(
                    "take and returning cannot be part of an atomic batch",
                )));
            }
            let id = update.id.as_ref().map(|id| ids::hash(&update.record, id));
            if self.is_duplicate(id, *index, submission)?
                || id.is_some_and(|id| !new_ids.insert(id))
            {
                verdicts.push(Verdict::Duplicate(id));
                continue;
            }
            verdicts.push(Verdict::New(None, id));
            update.resolve(now.wall);
            for piece in update.pieces() {
                let (patch, count, _) =
                    patches.entry(piece.record.clone()).or_insert((Patch::default(), 0, *index));
                patch
                    .accepts(&piece.patch, now.wall)
                    .map_err(Error::from)
                    .map_err(blame(*index))?;
                patch.merge(piece.patch.clone(), now.wall);
                *count += 1;
            }
        }
        let mut weight = 0;
        for (record, (patch, _, first)) in &patches {
            weight += self
                .check_record(self.records.find(record), record, patch, now)
                .map_err(blame(*first))?;
        }
        self.check_room(weight, new_ids.len(), now)?;

        for (record, (patch, count, _)) in patches {
            self.commit(self.records.find(&record), &record, patch, count, now);
        }
        for ((index, update), verdict) in
            std::mem::take(&mut submission.waiting).into_iter().zip(verdicts)
        {
            submission.results[index] = match verdict {
                Verdict::Duplicate(id) => self.skip(&update, id, index, submission, now),
                Verdict::New(_, id) => {
                    self.note(id, index, submission, accepted, now);
                    for Update { record, patch, .. } in update.pieces() {
                        self.detector.write(record, patch, patch.weight() as u64);
                        if let Some(slot) =
                            self.records.find(record).filter(|_| submission.wants_stored)
                        {
                            submission.claims.extend(self.claim(
                                slot,
                                index,
                                ticket::fields(patch),
                                None,
                            ));
                        }
                    }
                    Ok(Receipt::default())
                }
            };
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_duplicate(
        &self,
        id: Option<IdHash>,
        index: usize,
        submission: &Submission,
    ) -> Result<bool> {
        let has_id = id.is_some_and(|id| self.ids.contains(&id));
        match &submission.origin {
            Some(origin) if !has_id => self.producers.has(origin, index, &self.settings),
            _ => Ok(has_id),
        }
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
            accepted.insert(origin.sequences[index], origin.sequences[index]);
        }
    }

    fn claim(
        &mut self,
        slot: Slot,
        index: usize,
        fields: Vec<Name>,
        asker: Option<Asker>,
    ) -> Option<Claim> {
        Some(Claim { index, ticket: self.records[slot].open_ticket()?, fields, asker })
    }

    /// Journals and merges a patch that has passed every check.
    #[inline]
    pub(super) fn commit(
        &mut self,
        slot: Option<Slot>,
        record: &RecordId,
        patch: Patch,
        updates: u32,
        now: Now,
    ) -> Option<Slot> {
        if patch.is_empty() {
            return None;
        }
        self.tail.push(now.wall, &Entry::Update(Cow::Borrowed(record), Cow::Borrowed(&patch)));
        let mut needs_timer = slot.is_none();
        let slot = slot.unwrap_or_else(|| {
            self.weight += Pending::overhead(record);
            self.records.insert(record.clone())
        });
        let pending = &mut self.records[slot];
        let due = pending.due;
        if !pending.has_open() {
            self.stats.pending_records += u64::from(pending.is_idle());
            pending.since = self.timers.stamp(now);
            let rules = self.settings.rules(&pending.id.table).hurried_if(patch.asks());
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
        // Someone waits for an answer, so questions gather only while a flush is under way.
        let is_urgent = pending.open_weight >= self.settings.flush_size || pending.open.asks();
        if is_urgent && pending.widened == 0 {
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
    Duplicate(Option<IdHash>),
    /// With the record's slot, if it has one, and the update's id.
    New(Option<Slot>, Option<IdHash>),
}
