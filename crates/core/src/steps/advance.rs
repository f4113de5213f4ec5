//! Moves a record on once its flush is over or has changed.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coalescer_model::{Asker, Flush, Reply, sink::Sink};

use super::common::forget;
use crate::{
    budgets::Budgets,
    copies::Copies,
    duplicates::Duplicates,
    journal::Entry,
    letters::Letters,
    records::{Conflicted, Records, Slot, Underway},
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
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) writers: &'a mut Writers,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Settling<'_> {
    /// The current flush is over. Goes on to the next part of its patch, or to the open one.
    #[inline]
    pub fn advance(&mut self, slot: Slot, was_rejected: bool, now: Now) {
        if self.send_next_part(slot, now) {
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
        let asks = underway.original().patch().asks() || pending.open.asks();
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
        let expecting = questions.into_iter().flatten().filter(|it| it.presumes());
        let expecting = BTreeSet::from_iter(expecting.map(|question| question.asker));
        for (&asker, reply) in &replies {
            if !expecting.contains(&asker) {
                self.totals.count_reply(reply);
            }
            if self.duplicates.ids.keep_reply(asker, reply) {
                self.staging.tail.push(now.wall, &Entry::Reply(asker, Cow::Borrowed(reply)));
            }
        }
        if let Some(ticket) = self.records[slot].underway().and_then(|it| it.ticket.as_ref()) {
            ticket.reply(replies);
        }
    }

    /// Seals the next part of a divided patch, and says whether there was one.
    #[inline]
    fn send_next_part(&mut self, slot: Slot, now: Now) -> bool {
        let Some(underway) = self.records[slot].underway_mut() else { return false };
        let Some(part) = underway.parts.pop() else { return false };
        let record = underway.flush.record().clone();
        underway.flush = Flush::new(self.writers.next_id(self.sink.shard(&record)), record, part);
        underway.rejected = None;
        underway.doubt_since = None;
        underway.conflict = Conflicted::No;
        underway.updates = 0;
        self.revised(slot, now);
        true
    }

    /// Journals a rejection's step as the record's whole state, and sends what is next at once.
    pub fn revised(&mut self, slot: Slot, now: Now) {
        let pending = &mut self.records[slot];
        let share = pending.share;
        let Some(underway) = pending.underway_mut() else { return };
        let weight = underway.weigh();
        self.budgets
            .charge(share, weight as i64 - std::mem::replace(&mut underway.weight, weight) as i64);
        underway.ticket.iter().for_each(|ticket| ticket.revise());
        self.schedule.resend(pending, slot);
        self.staging.tail.push(now.wall, &pending.carried(now.wall));
        self.staging.tail.seals += 1;
        self.staging.tail.mark(now.wall);
    }
}
