//! Moves a record on once its flush is over or has changed.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coalescer_model::{Asker, Flush, Question, Reply, Timing, sink::Sink};

use super::common::forget;
use crate::{
    budgets::Budgets,
    copies::Copies,
    division::Stretch,
    duplicates::Duplicates,
    fences::Fences,
    history::Kept,
    journal::{Entry, Fate},
    letters::Letters,
    records::{Records, Slot, Underway},
    schedule::Schedule,
    settings::Settings,
    staging::Staging,
    stats::Stats,
    time::Now,
    writers::Writers,
};

pub struct Settling<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) records: &'a mut Records,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) copies: &'a mut Copies,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) letters: &'a mut Letters,
    pub(crate) history: &'a mut Kept,
    pub(crate) fences: &'a mut Fences,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) writers: &'a mut Writers,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Settling<'_> {
    /// The current flush is over. Goes on to the next pieces of its patch, or to the open one.
    #[inline]
    pub fn advance(&mut self, slot: Slot, was_rejected: bool, now: Now) {
        if self.send_next_pieces(slot, now) {
            return;
        }
        let pending = &mut self.records[slot];
        let Some(underway) = pending.take_underway() else { return };
        let tail = &mut self.staging.tail;
        tail.push(now.wall, &Entry::Settled(Cow::Borrowed(&pending.id), underway.original().id()));
        if let Some(ticket) = &underway.ticket {
            if was_rejected {
                ticket.revise();
            }
            ticket.end(tail.position());
        }
        self.budgets.unseal(pending.share, Underway::overhead(&pending.id), underway.weight);
        self.schedule.ages.remove(pending.share, underway.since);
        if pending.has_open() {
            self.schedule.ages.add(pending.share, pending.since);
        } else {
            self.totals.pending_records -= 1;
        }
        let asks = underway.original().patch().is_awaited() || pending.open.is_awaited();
        let rules = self.settings.rules(&pending.id.table).hurried_if(asks);
        if pending.widened > 0 {
            let paced = now.steady + rules.widened(pending.widened);
            pending.due = if asks { paced } else { pending.due.max(paced) };
        } else if !pending.has_open() && !rules.eager {
            return forget(slot, self.records, self.budgets, self.totals);
        }
        self.schedule.gather(pending, slot);
    }

    /// Journals what the callers who asked are to be told.
    pub fn reply(&mut self, slot: Slot, replies: BTreeMap<Asker, Reply>, now: Now) {
        let questions = self.records[slot].underway().map(|it| it.original().patch().questions());
        let askers = |is_wanted: fn(&Question) -> bool| {
            let all = questions.into_iter().flatten().filter(|it| is_wanted(it));
            BTreeSet::from_iter(all.map(|question| question.asker))
        };
        let (expecting, settling) = (askers(Question::presumes), askers(Question::only_settles));
        for (&asker, reply) in &replies {
            if !expecting.contains(&asker) && reply.refusal.is_none() && !reply.is_repeat {
                self.totals.count_reply(reply);
            }
            self.duplicates.ids.keep_reply(asker, reply, &mut self.staging.tail, now);
        }
        let denied = replies.iter().filter(|(asker, it)| {
            it.is_denial() && !it.is_missing || it.is_repeat && settling.contains(*asker)
        });
        let denied = Vec::from_iter(denied.map(|(&asker, _)| asker));
        if !denied.is_empty() {
            let record = Cow::Borrowed(&self.records[slot].id);
            self.staging.tail.push(now.wall, &Entry::Denied(record, denied));
        }
        if let Some(ticket) = self.records[slot].underway().and_then(|it| it.ticket.as_ref()) {
            ticket.reply(replies);
        }
    }

    /// Tells the history.
    pub fn note_unstored(&mut self, slot: Slot, stretch: Stretch, fate: Fate, now: Now) {
        let record = Cow::Borrowed(&self.records[slot].id);
        self.staging.tail.push(now.wall, &Entry::Unstored(record, stretch, fate));
    }

    /// Seals the next pieces of a divided patch, and says whether there were any.
    #[inline]
    fn send_next_pieces(&mut self, slot: Slot, now: Now) -> bool {
        let Some(underway) = self.records[slot].underway_mut() else { return false };
        let next =
            underway.division.as_mut().and_then(|it| it.next_patch(self.settings.flush_size));
        let Some(patch) = next else { return false };
        let record = underway.flush.record().clone();
        let id = self.writers.next_id(self.sink.shard(&record));
        let releases = self.writers.take_answered(id.writer);
        let accepted = underway.division.as_ref().and_then(|it| it.accepted());
        let timing = Timing::at(accepted.unwrap_or(underway.original().timing().accepted));
        underway.flush = Flush::sealed(id, record, patch, releases, timing);
        (underway.rejected, underway.doubt_since, underway.failures) = (None, None, 0);
        self.revised(slot, now);
        true
    }

    /// Journals the flush that a rejection has led to, and sends it at once.
    pub fn revised(&mut self, slot: Slot, now: Now) {
        self.weigh_again(slot);
        let pending = &mut self.records[slot];
        self.schedule.resend(pending, slot);
        let Some(underway) = pending.underway() else { return };
        underway.ticket.iter().for_each(|ticket| ticket.revise());
        let flush = (underway.carried(now.wall), underway.original().timing().clone());
        let (record, flush) = (Cow::Borrowed(&pending.id), flush.into());
        let progress = underway.division.as_ref().map(|it| it.progress);
        self.staging.tail.push(now.wall, &Entry::Step(record, flush, progress));
        self.staging.tail.seals += 1;
        self.staging.tail.mark(now.wall);
    }

    pub fn weigh_again(&mut self, slot: Slot) {
        let share = self.records[slot].share;
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let weight = underway.weigh();
        let before = std::mem::replace(&mut underway.weight, weight);
        self.budgets.charge(share, weight as i64 - before as i64);
    }
}
