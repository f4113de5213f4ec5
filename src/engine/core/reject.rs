//! A rejected flush: it is cancelled, then divided into dead letters and parts to send again.

use std::borrow::Cow;

use super::{
    Core, Now,
    admit::Pass,
    letters::at_cap,
    records::{self, Conflicted, RecordHash, Slot},
    room::Refusal,
    schedule::Aside,
};
use crate::{
    Result,
    config::OnReject,
    journal::Entry,
    model::{
        DeadLetter, Division, Flush, Millis, Patch, RecordId, Rejection, Reply, Update, timestamp,
    },
    sink::FENCE_HORIZON,
};

fn letter(id: u64, record: &RecordId, patch: Patch, why: &Rejection, now: Now) -> DeadLetter {
    DeadLetter {
        id,
        time: timestamp(now.wall),
        record: record.clone(),
        field: why.field().or_else(|| patch.sole_field()),
        patch: Patch { lapsed: None, ..patch },
        reason: why.to_string(),
    }
}

impl Core {
    /// A late copy of a rejected flush could still apply, so its id is fenced first.
    pub(super) fn cancel(&mut self, slot: Slot, why: Rejection, now: Now) {
        self.totals.rejected += 1;
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let id = self.writers.next_id(self.sink.shard(underway.flush.record()));
        let cancelling = Flush::cancelling(id, &underway.flush);
        underway.failures = 0;
        underway.rejected = Some((std::mem::replace(&mut underway.flush, cancelling), why));
        self.revised(slot, now);
    }

    /// The rejected flush can no longer apply. The table decides how much of it is lost.
    pub(super) fn divide(&mut self, slot: Slot, now: Now) {
        let Some((flush, why)) = self.records[slot].underway().and_then(|it| it.rejected.clone())
        else {
            return;
        };
        let on_reject = self.settings.rules(&flush.record().table).on_reject;
        let division = match on_reject {
            OnReject::Record => {
                Division { dead: vec![(flush.patch().clone(), why)], parts: Vec::new() }
            }
            OnReject::Field => flush.patch().divide(why),
        };
        self.bury(slot, division, on_reject == OnReject::Record, now);
    }

    /// Stores forget silent writers, so a flush that is long in doubt cannot be sent again safely.
    pub(super) fn give_up_if_too_old(&mut self, slot: Slot, now: Now) -> bool {
        let horizon = FENCE_HORIZON.as_millis() as Millis;
        let is_too_old = |it: &&records::Underway| {
            it.doubt_since.is_some_and(|since| now.wall - since > horizon)
        };
        let Some(underway) = self.records[slot].underway().filter(is_too_old) else { return false };
        let why = Rejection::new(
            "in doubt for longer than fences are kept, so it may have been stored already",
        );
        let dead = vec![(underway.original().patch().clone(), why)];
        self.bury(slot, Division { dead, parts: Vec::new() }, true, now);
        true
    }

    /// Makes the dead letters and goes on, or holds the flush until they have room.
    fn bury(&mut self, slot: Slot, division: Division, takes_everything: bool, now: Now) {
        if !self.keep_letters(slot, division.dead, takes_everything, now) {
            return self.hold_for_letters(slot);
        }
        if let Some(underway) = self.records[slot].underway_mut() {
            underway.parts.extend(division.parts.into_iter().rev());
        }
        self.advance(slot, true, now);
    }

    /// Makes dead letters of parts of a flush and tells their callers, unless there is no room.
    pub(super) fn keep_letters(
        &mut self,
        slot: Slot,
        dead: Vec<(Patch, Rejection)>,
        takes_everything: bool,
        now: Now,
    ) -> bool {
        let record = self.records[slot].id.clone();
        let numbered = self.letters.new_ids().zip(dead);
        let letters = Vec::from_iter(
            numbered.map(|(id, (patch, why))| letter(id, &record, patch, &why, now)),
        );
        let bytes = letters.iter().map(|letter| letter.weight() as u64).sum();
        if bytes > 0 && !self.letters.has_room(&record.table, bytes) {
            return false;
        }
        for letter in letters {
            self.copies.discard(&record, self.records[slot].hash);
            if let Some(ticket) = self.records[slot].underway().and_then(|it| it.ticket.as_ref()) {
                ticket.lose(&letter, takes_everything || letter.patch.delete);
            }
            let refusal = Reply {
                rejection: Some(records::rejected(&letter).to_string()),
                ..Reply::default()
            };
            let replies = letter.patch.askers().map(|asker| (asker, refusal.clone())).collect();
            self.keep_letter(letter, now);
            self.reply(slot, replies, now);
        }
        true
    }

    pub(super) fn hold_for_letters(&mut self, slot: Slot) {
        let pending = &self.records[slot];
        self.schedule.ages.set_aside(pending.share, pending.unstored_since(), Aside::Letters);
        self.letters.hold(&pending.id.table, slot);
    }

    fn keep_letter(&mut self, letter: DeadLetter, now: Now) {
        self.staging.tail.push(now.wall, &Entry::Letter(Cow::Borrowed(&letter)));
        self.letters.insert(letter);
        self.budgets.set_letters(self.letters.weight());
        self.totals.dead_letters_made += 1;
    }

    /// For a patch that belongs to no flush, and has nowhere else to wait.
    pub(super) fn make_letter(
        &mut self,
        record: &RecordId,
        patch: Patch,
        why: &Rejection,
        now: Now,
    ) {
        let id = self.letters.new_ids().next().unwrap_or_default();
        self.keep_letter(letter(id, record, patch, why, now), now);
    }

    /// Makes a dead letter of an update with a mistake, whose sender cannot be refused.
    pub(super) fn accept_letter(
        &mut self,
        update: &Update,
        pass: &mut Pass,
    ) -> Result<(), Refusal> {
        let (Update { record, patch, .. }, now) = (update, pass.now);
        let why = update.mistake.clone().unwrap_or_else(|| Rejection::new("it cannot be read"));
        let bytes = letter(0, record, patch.clone(), &why, now).weight() as u64;
        if !self.letters.has_room(&record.table, bytes) {
            return Err(at_cap(format_args!("a topic has more to add")).into());
        }
        self.check_journal(bytes, pass.is_called)?;
        self.make_letter(record, patch.clone(), &why, now);
        pass.accepted += 1;
        Ok(())
    }

    /// Seals the next part of a divided patch, and says whether there was one.
    #[inline]
    pub(super) fn send_next_part(&mut self, slot: Slot, now: Now) -> bool {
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
    pub(super) fn revised(&mut self, slot: Slot, now: Now) {
        let pending = &mut self.records[slot];
        let share = pending.share;
        let Some(underway) = pending.underway_mut() else { return };
        let weight = underway.weigh();
        self.budgets
            .charge(share, weight as i64 - std::mem::replace(&mut underway.weight, weight) as i64);
        underway.ticket.iter().for_each(|ticket| ticket.revise());
        self.schedule.resend(pending, slot);
        self.carry(slot, now);
        self.staging.tail.seals += 1;
        self.staging.tail.mark(now.wall);
    }

    pub fn drop_letter(&mut self, id: u64, now: Now) -> Result<()> {
        self.check_open()?;
        self.letters.get(id)?;
        self.letters.remove(id);
        self.staging.tail.push(now.wall, &Entry::LetterGone(id));
        self.budgets.set_letters(self.letters.weight());
        self.letters.release().for_each(|slot| self.bring_back(slot, Aside::Letters));
        Ok(())
    }

    /// Replaces a letter with its patch as a new update, in one journal group.
    pub fn retry_letter(
        &mut self,
        id: u64,
        record: &RecordId,
        patch: Patch,
        now: Now,
    ) -> Result<()> {
        self.check_open()?;
        let weight = patch.weight() as u64;
        // The patch only moves within memory, so the caps on memory do not apply.
        self.check_journal(weight, false).map_err(|refusal| refusal.error)?;
        let target = self
            .check_merge(record, RecordHash::of(record), &patch, weight, now)
            .map_err(|refusal| refusal.error)?;
        self.drop_letter(id, now)?;
        if !patch.is_empty() {
            self.staging
                .tail
                .push(now.wall, &Entry::Update(Cow::Borrowed(record), Cow::Borrowed(&patch)));
        }
        self.merge(&target, record, patch, 1, now);
        Ok(())
    }
}
