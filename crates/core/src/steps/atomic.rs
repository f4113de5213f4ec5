//! Admission of a batch whole or not at all. It is merged by itself first, so that all is checked
//! before anything is changed.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashSet},
};

use coalescer_model::{Error, Patch, RecordId, Reply, Result, Update, copy::RecordCopy};

use super::{
    admit::Admission,
    local::{Judged, is_settled},
    pass::{Pass, Refusal},
    resend::{Duplicate, find_duplicate},
};
use crate::{
    division::Tag,
    journal::Updates,
    receipt::Receipt,
    records::{self, RecordHash},
    submission::{Item, Submission},
    time::Now,
};

/// A batch's updates to one record.
struct Merged {
    patch: Patch,
    updates: Vec<(Cow<'static, Patch>, Option<Tag>)>,
    first_index: usize,
}

/// What the batch would do.
#[derive(Default)]
struct Plan {
    records: BTreeMap<RecordId, Merged>,
    /// One for each item.
    duplicates: Vec<Option<Duplicate>>,
    new_ids: usize,
    /// The copies of the records that are judged, with the batch so far in them.
    copies: BTreeMap<RecordId, RecordCopy>,
    /// By their updates' places.
    replies: BTreeMap<usize, Reply>,
    /// A limit has failed, so nothing applies.
    is_denied: bool,
}

fn blame(index: usize, refusal: impl Into<Refusal>) -> Refusal {
    let Refusal { error, wait } = refusal.into();
    Refusal { error: error.of_update(index), wait }
}

impl Admission<'_> {
    /// Checks the caps for all of a call's updates together. A call that could never fit at once
    /// is left to go in pieces.
    pub fn check_whole(&mut self, submission: &Submission, pass: &mut Pass) -> Result<(), Refusal> {
        if submission.waiting.len() < 2 {
            return Ok(());
        }
        let (mut targets, mut ids) = (Vec::with_capacity(submission.waiting.len()), 0);
        for item in &submission.waiting {
            match find_duplicate((self.duplicates, self.records), item, submission, pass) {
                Err(refusal) if refusal.wait.is_some() => return Err(refusal),
                Ok(None) => {}
                _ => continue,
            }
            ids += item.ids().count();
            let Update { record, patch, parts, .. } = &item.update;
            let parts = parts.iter().flat_map(|parts| parts.iter()).map(|it| {
                (&it.record, RecordHash::of(&it.record), &it.patch, it.patch.weight() as u64)
            });
            for (record, hash, patch, weight) in
                parts.chain([(record, item.hash, patch, item.weight)])
            {
                match self.caps().check_record(record, hash, patch, weight, pass) {
                    Ok(target) => targets.push(target),
                    Err(refusal) if refusal.wait.is_some() => return Err(refusal),
                    Err(_) => {}
                }
            }
        }
        let bytes = targets.iter().map(|target| target.bytes).sum::<u64>();
        if bytes <= self.settings.max_memory / 2 && ids <= self.duplicates.ids.most_at_once() {
            self.caps().check_room(targets.iter(), ids, pass)?;
            pass.has_room = true;
        }
        Ok(())
    }

    /// On an error, nothing has changed and every item still waits.
    pub fn admit_all(
        &mut self,
        submission: &mut Submission,
        pass: &mut Pass,
    ) -> Result<(), Refusal> {
        let mut plan = self.find_duplicates(submission, pass)?;
        let items = std::mem::take(&mut submission.waiting);
        let planned = self.plan(&items, &mut plan, submission, pass);
        submission.waiting = items;
        planned?;
        let mut targets = Vec::new();
        for (record, Merged { patch, first_index, .. }) in &plan.records {
            let target = self.caps().check_record(
                record,
                RecordHash::of(record),
                patch,
                patch.weight() as u64,
                pass,
            );
            targets.push(target.map_err(|refusal| blame(*first_index, refusal))?);
        }
        self.caps().check_room(targets.iter(), plan.new_ids, pass)?;

        for ((record, Merged { updates, .. }), target) in plan.records.into_iter().zip(targets) {
            self.merging().accept(&target, &record, Updates::Atomic(updates), pass.now);
        }
        for (item, duplicate) in
            std::mem::take(&mut submission.waiting).into_iter().zip(plan.duplicates)
        {
            if let Some(duplicate) = duplicate {
                submission.results[item.index] =
                    self.resends().skip(&item, duplicate, submission, pass.now);
                continue;
            }
            self.resends().note_accepted(&item, pass);
            let reply = match plan.replies.remove(&item.index) {
                reply if plan.is_denied => {
                    reply.filter(Reply::is_denial).or(Some(Reply::verdict(false)))
                }
                reply => reply,
            };
            let receipt = reply.map(|reply| self.resends().tell(&item, reply, pass));
            submission.results[item.index] = Ok(receipt.unwrap_or_default());
            let waits_for_store = submission.terms.wants_stored && !plan.is_denied;
            for Update { record, patch, .. } in item.update.pieces().filter(|_| waits_for_store) {
                let slot = self.records.find(record);
                submission.claims.extend(self.records.claim(
                    slot,
                    item.index,
                    Some(records::fields(patch)),
                    item.tag(),
                    None,
                ));
            }
        }
        Ok(())
    }

    fn find_duplicates(&mut self, submission: &Submission, pass: &Pass) -> Result<Plan, Refusal> {
        let is_held = |index| submission.waiting.iter().any(|item| item.index == index);
        for (index, result) in submission.results.iter().enumerate() {
            if let Some(error) = result.as_ref().err().filter(|it| !it.is_full() && !is_held(index))
            {
                return Err(blame(index, error.clone()));
            }
        }
        let mut plan = Plan::default();
        let mut ids = HashSet::new();
        for item in &submission.waiting {
            if item.update.patch.asks() {
                return Err(blame(
                    item.index,
                    Error::invalid("this atomic batch needs answers = \"local\" on its tables"),
                ));
            }
            let repeated = || item.ids().find(|id| ids.contains(id)).map(Duplicate::Id);
            let duplicate = find_duplicate((self.duplicates, self.records), item, submission, pass);
            let duplicate = duplicate.map_err(|error| blame(item.index, error))?.or_else(repeated);
            plan.duplicates.push(duplicate);
            match duplicate {
                None => ids.extend(item.ids()),
                // The rest of a batch that was denied must not apply when it comes again.
                Some(duplicate) => {
                    let told = self.resends().earlier_reply(item, duplicate, submission);
                    plan.is_denied |= told.is_some_and(|reply| reply.is_denial());
                }
            }
        }
        plan.new_ids = ids.len();
        Ok(plan)
    }

    fn plan(
        &mut self,
        items: &[Item],
        plan: &mut Plan,
        submission: &mut Submission,
        pass: &Pass,
    ) -> Result<(), Refusal> {
        if plan.is_denied {
            return Ok(());
        }
        let new = items.iter().zip(&plan.duplicates).filter(|(_, duplicate)| duplicate.is_none());
        let new = Vec::from_iter(new.map(|(item, _)| item));
        let judged = || new.iter().filter_map(|item| Some((item, item.local_question()?)));
        let mut holds = BTreeMap::<_, Vec<_>>::new();
        for (item, step) in judged().filter_map(|(item, it)| Some((item, it.hold.as_ref()?))) {
            holds.entry(item.hash).or_default().extend(step.id());
        }
        // All are looked up, so that those which are missing are read side by side.
        let mut lack = Ok(());
        for (item, question) in judged() {
            let copy = self.reading().copy_for(item, question, submission, pass.now);
            let keep = |copy: &RecordCopy| {
                let own = holds.get(&item.hash).into_iter().flatten().copied();
                let excerpt = || copy.excerpt(own, pass.now.wall);
                _ = plan.copies.entry(item.update.record.clone()).or_insert_with(excerpt)
            };
            lack = lack.and(copy.map(keep).map_err(|refusal| blame(item.index, refusal)));
        }
        let count = BTreeSet::from_iter(judged().map(|(item, _)| item.hash)).len();
        if !self.copies.could_hold(count, plan.copies.values()) {
            let why =
                "an atomic batch can judge 2,048 records, whose copies fit half of max_copies";
            return Err(Error::invalid(why).into());
        }
        lack?;
        // Where its holds show that the batch has been here before, so have its other updates.
        let mut steps = items.iter().zip(&plan.duplicates).filter_map(|(item, duplicate)| {
            let id = item.local_question()?.hold.as_ref()?.id()?;
            let copy = plan.copies.get(&item.update.record);
            let is_open = copy.is_some_and(|it| it.book.get(id, pass.now.wall).is_some());
            let is_taken = item.identity.as_ref().is_some_and(|it| it.settle.is_some());
            let is_over = is_settled(item, &self.duplicates.ids).unwrap_or(false);
            Some(duplicate.is_some() || is_taken && (is_open || is_over))
        });
        let is_repeat = steps.next().is_some_and(|first| first && steps.all(|it| it));
        for item in new {
            if is_repeat && item.local_question().is_none_or(|it| it.hold.is_none()) {
                let granted = item.local_question().and_then(|it| it.limits.first().map(|_| true));
                plan.replies.insert(item.index, Reply { granted, is_repeat, ..Reply::default() });
                continue;
            }
            let is_settled = is_settled(item, &self.duplicates.ids)?;
            plan.add(item, is_settled, pass.now).map_err(|error| blame(item.index, error))?;
            if plan.is_denied {
                plan.records.clear();
                break;
            }
        }
        Ok(())
    }
}

impl Plan {
    fn add(&mut self, item: &Item, is_settled: bool, now: Now) -> Result<()> {
        let Update { record, patch, .. } = &item.update;
        if let Some((question, copy)) = item.local_question().zip(self.copies.get(record)) {
            let Judged { mut reply, first, patch } =
                Judged::new(copy, (question, patch), is_settled, now)?;
            if reply.refusal.is_some() {
                return Receipt::new(false, Some(reply)).answered().map(drop);
            }
            self.is_denied = reply.is_denial();
            // Its values would include the batch's earlier updates, which do not apply either.
            reply.values.retain(|_| !self.is_denied);
            self.replies.insert(item.index, reply);
            if self.is_denied {
                return Ok(());
            }
            if let Some(first) = first {
                self.merge(record, &first, (item.index, None), now)?;
            }
            match patch {
                Some(patch) if patch.is_empty() => return Ok(()),
                Some(patch) => return self.merge(record, &patch, (item.index, item.tag()), now),
                None => {}
            }
        }
        let mut pieces = item.update.pieces().filter(|it| !it.patch.is_empty());
        pieces.try_for_each(|piece| {
            self.merge(&piece.record, &piece.patch, (item.index, item.tag()), now)
        })
    }

    fn merge(
        &mut self,
        record: &RecordId,
        patch: &Patch,
        (index, tag): (usize, Option<Tag>),
        now: Now,
    ) -> Result<()> {
        let empty = Merged { patch: Patch::default(), updates: Vec::new(), first_index: index };
        let merged = self.records.entry(record.clone()).or_insert(empty);
        merged.patch.accepts(patch, now.wall)?;
        merged.patch.merge(patch.clone(), now.wall);
        merged.updates.push((Cow::Owned(patch.clone()), tag));
        self.copies.get_mut(record).into_iter().for_each(|copy| copy.apply(patch, now.wall));
        Ok(())
    }
}
