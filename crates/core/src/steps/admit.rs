//! Admission: an update is accepted whole, skipped as a duplicate, refused, or held back by a cap.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use coalescer_model::{ErrorKind, Patch, Rejection, Result, Update, sink::Sink};

use super::{
    caps::Caps,
    letter::{Lettering, letter},
    local::{Judged, is_settled},
    merge::Merging,
    pass::{Pass, Refusal, Wait},
    read::Reading,
    resend::{Resends, find_duplicate},
};
use crate::{
    budgets::{Budgets, Cap},
    copies::Copies,
    division::Makeup,
    duplicates::Duplicates,
    fences::Fences,
    journal::Updates,
    letters::{Letters, at_cap},
    receipt::Receipt,
    records::{self, RecordHash, Records, WARMED, warm_open},
    schedule::Schedule,
    settings::Settings,
    shares::Shares,
    staging::Staging,
    stats::Stats,
    submission::{Item, Submission},
    time::Now,
    writers::Writers,
};

pub struct Admission<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) writers: &'a Writers,
    pub(crate) fences: &'a Fences,
    pub(crate) records: &'a mut Records,
    pub(crate) shares: &'a mut Shares,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) copies: &'a mut Copies,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) letters: &'a mut Letters,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Admission<'_> {
    /// `open` says whether anything new may be accepted.
    pub fn begin(&mut self, submission: &mut Submission, open: Result<()>, now: Now) -> Pass {
        let origin = submission.terms.origin.as_ref();
        let has_new_numbers = origin.is_none_or(|origin| self.duplicates.producers.are_new(origin));
        let is_retried =
            self.settings.log.can_be_taken_over || origin.is_some_and(|it| it.position.is_some());
        let key = self.resends().check_key(submission);
        let rest = open
            .map_err(Refusal::from)
            .and_then(|()| self.caps().check_producer(origin))
            .and_then(|()| match key.clone()? {
                None if submission.terms.key.is_some() => self.caps().check_ids(2, now),
                _ => Ok(()),
            })
            .err();
        let key_lacks = key.ok().flatten();
        self.staging.tail.set_caller(&submission.terms.caller);
        if !has_new_numbers || key_lacks.is_some() {
            submission.unfold(now.wall);
        }
        Pass {
            now,
            is_called: false,
            has_new_numbers,
            key_lacks,
            has_room: false,
            is_retried,
            accepted: 0,
            told: Vec::new(),
            wait: None,
            rest,
            records: BTreeMap::new(),
        }
    }

    pub fn admit_each(&mut self, submission: &mut Submission, pass: &mut Pass) {
        let mut items = std::mem::take(&mut submission.waiting);
        let mut must_unfold = false;
        let are_cold = items.len() > 1 && self.records.outgrows_cache();
        let hashes = Vec::from_iter(items.iter().take_while(|_| are_cold).map(|item| item.hash));
        let (mut ahead, mut place) = (hashes.chunks(WARMED), 0);
        let is_at_ease = self.is_at_ease(submission, pass);
        items.retain_mut(|item| {
            if place % WARMED == 0
                && let Some(hashes) = ahead.next()
            {
                warm_open(hashes.iter().copied(), |number| &self.records.partitions[number]);
            }
            place += 1;
            if is_at_ease && self.admit_at_ease(item, submission, pass) {
                return false;
            }
            let verdict = self
                .admit(item, submission, pass)
                .map_err(|refusal| self.hold(item, refusal, pass));
            let wait = verdict.as_ref().err().and_then(|refusal| refusal.wait);
            must_unfold |= wait == Some(Wait::ForUnfolding);
            submission.results[item.index] = verdict.map_err(|refusal| refusal.error);
            wait.is_some()
        });
        submission.waiting = items;
        if must_unfold {
            submission.copy_results();
            submission.unfold(pass.now.wall);
            pass.rest.take_if(|refusal| refusal.wait.is_some());
            (pass.wait, pass.records) = Default::default();
            self.admit_each(submission, pass);
        }
    }

    #[inline(never)]
    fn admit(
        &mut self,
        item: &mut Item,
        submission: &mut Submission,
        pass: &mut Pass,
    ) -> Result<Receipt, Refusal> {
        // A refusal says "not accepted", so an update that was accepted before must not get one.
        if let Some(duplicate) =
            find_duplicate((self.duplicates, self.records), item, submission, pass)?
        {
            return Ok(self.resends().skip(item, duplicate, submission, pass.now)?);
        }
        if let Some(refusal) = pass.rest.as_ref().or_else(|| pass.records.get(&item.hash)) {
            return Err(refusal.clone());
        }
        if submission.terms.are_letters {
            return self.accept_letter(&item.update, pass).map(|()| Receipt::default());
        }
        let Some(question) = item.local_question() else {
            return self.accept(item, submission, pass).map(|()| Receipt::default());
        };
        let is_settled = is_settled(item, &self.duplicates.ids)?;
        let copy = self.reading().copy_for(item, question, submission, pass.now)?;
        let Judged { reply, first, patch } =
            Judged::new(copy, (question, &item.update.patch), is_settled, pass.now)?;
        if reply.is_denial() {
            self.caps().check_room(std::iter::empty(), item.ids().count(), pass)?;
            self.resends().note_accepted(item, pass);
        } else {
            if let Some(first) = first {
                self.accept_first(item, first, pass)?;
            }
            match patch {
                Some(patch) => {
                    self.accept(&mut submission.recast(item, patch), submission, pass)?
                }
                None => self.accept(item, submission, pass)?,
            }
        }
        Ok(self.resends().tell(item, reply, pass).answered()?)
    }

    /// Checks the caps, and then stages and merges all of the item.
    #[inline(always)]
    fn accept(
        &mut self,
        item: &mut Item,
        submission: &mut Submission,
        pass: &mut Pass,
    ) -> Result<(), Refusal> {
        let Update { record, patch, parts, .. } = &item.update;
        let target = self.caps().check_record(record, item.hash, patch, item.weight, pass)?;
        let mut targets = Vec::new();
        for Update { record, patch, .. } in parts.iter().flat_map(|parts| parts.iter()) {
            targets.push(self.caps().check_record(
                record,
                RecordHash::of(record),
                patch,
                patch.weight() as u64,
                pass,
            )?);
        }
        self.caps().check_room(targets.iter().chain([&target]), item.ids().count(), pass)?;

        self.staging.tail.extend(pass.now.wall, submission.entries(item));
        self.resends().note_accepted(item, pass);
        let tag = item.tag();
        for (part, target) in
            item.update.parts.iter_mut().flat_map(|parts| parts.iter_mut()).zip(targets)
        {
            let fields = submission.terms.wants_stored.then(|| records::fields(&part.patch));
            let (makeup, patch) = (Makeup::of(&part.patch, 1), std::mem::take(&mut part.patch));
            let slot = self.merging().merge(&target, &part.record, patch, makeup, pass.now);
            submission.claims.extend(self.records.claim(slot, item.index, fields, tag, None));
        }
        let asker = item.identity.as_ref().and_then(|identity| identity.asker);
        // Its parts would stay.
        if item.update.parts.is_some() && asker.is_some() {
            submission.terms.answer_wait = None;
        }
        let Update { record, patch, .. } = &mut item.update;
        let fields =
            (submission.terms.wants_stored || asker.is_some()).then(|| records::fields(patch));
        let makeup = Makeup::of_new(patch, item.updates, tag);
        let slot = self.merging().merge(&target, record, std::mem::take(patch), makeup, pass.now);
        submission.claims.extend(self.records.claim(slot, item.index, fields, tag, asker));
        Ok(())
    }

    /// Decides which later updates of the call a refusal holds back too.
    fn hold(&self, item: &Item, mut refusal: Refusal, pass: &mut Pass) -> Refusal {
        // One of the folded increments may fit where their sum does not.
        if item.updates > 1 && refusal.error.kind() == ErrorKind::Invalid {
            refusal.wait = Some(Wait::ForUnfolding);
        }
        let holds_all = match refusal.wait {
            None if pass.is_retried && refusal.error.kind() == ErrorKind::Unavailable => false,
            None => return refusal,
            Some(
                Wait::ForUnfolding | Wait::ForCopy | Wait::InLine(Cap::Record(_) | Cap::Unread, _),
            ) => false,
            // The call keeps its order, unless that would have it wait for a table that is stuck.
            Some(Wait::InLine(Cap::Memory { share, .. }, _)) => {
                !self.schedule.is_stalled(share, pass.now.steady)
            }
            Some(Wait::InLine(Cap::Journal, _) | Wait::ForTime) => true,
        };
        pass.wait = pass.wait.or(refusal.wait);
        if holds_all {
            pass.rest.get_or_insert_with(|| refusal.clone());
        } else if pass.rest.is_none() {
            pass.records.entry(item.hash).or_insert_with(|| refusal.clone());
        }
        refusal
    }

    /// Accepts what [comes first](Judged::first).
    fn accept_first(&mut self, item: &Item, first: Patch, pass: &Pass) -> Result<(), Refusal> {
        let record = &item.update.record;
        let target = self.caps().check_record(record, item.hash, &first, 0, pass)?;
        self.caps().check_room([&target].into_iter(), 0, pass)?;
        self.merging().accept(&target, record, Updates::One(Cow::Owned(first), None), pass.now);
        Ok(())
    }

    /// Makes a dead letter of an update with a mistake, whose sender cannot be refused.
    fn accept_letter(&mut self, update: &Update, pass: &mut Pass) -> Result<(), Refusal> {
        let (Update { record, patch, .. }, now) = (update, pass.now);
        let why = update.mistake.clone().unwrap_or_else(|| Rejection::new("it cannot be read"));
        let bytes = letter(0, record, patch.clone(), &why, now).weight() as u64;
        if !self.letters.has_room(&record.table, bytes) {
            return Err(at_cap(format_args!("a topic has more to add")).into());
        }
        self.caps().check_journal(bytes, pass.is_called)?;
        self.lettering().make(record, patch.clone(), &why, now);
        pass.accepted += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn caps(&mut self) -> Caps<'_> {
        lend!(self => Caps: settings, sink, records, letters, writers, fences;
            mut shares, budgets, duplicates, schedule, staging)
    }

    #[inline]
    pub fn merging(&mut self) -> Merging<'_> {
        lend!(self => Merging: settings; mut records, budgets, copies, schedule, staging, totals)
    }

    #[inline]
    pub fn resends(&mut self) -> Resends<'_> {
        lend!(self => Resends: letters; mut records, duplicates, staging, totals)
    }

    #[inline]
    pub(super) fn reading(&mut self) -> Reading<'_> {
        lend!(self => Reading: settings, sink, writers; mut records, copies, totals)
    }

    #[inline]
    pub fn lettering(&mut self) -> Lettering<'_> {
        lend!(self => Lettering: ; mut letters, budgets, staging, totals)
    }
}
