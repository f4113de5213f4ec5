//! A rejected flush: it is cancelled, then divided into dead letters and parts to send again.

use coalescer_model::{
    Division, Flush, Millis, Patch, Rejection, Reply, config::OnReject, no_other,
    sink::FENCE_HORIZON,
};

use super::{
    advance::Settling,
    letter::{Lettering, letter},
};
use crate::{
    records::{self, Slot, Underway},
    schedule::Aside,
    time::Now,
};

impl Settling<'_> {
    /// A late copy of a rejected flush could still apply, so its id is fenced first.
    pub fn cancel(&mut self, slot: Slot, why: Rejection, now: Now) {
        self.totals.rejected += 1;
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let id = self.writers.next_id(self.sink.shard(underway.flush.record()));
        let cancelling = Flush::cancelling(id, &underway.flush);
        underway.failures = 0;
        underway.rejected = Some((std::mem::replace(&mut underway.flush, cancelling), why));
        self.revised(slot, now);
    }

    /// The rejected flush can no longer apply. The table decides how much of it is lost.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn divide(&mut self, slot: Slot, now: Now) {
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
            _ => no_other(),
        };
        self.bury(slot, division, on_reject == OnReject::Record, now);
    }

    /// Stores forget silent writers, so a flush that is long in doubt cannot be sent again safely.
    pub fn give_up_if_too_old(&mut self, slot: Slot, now: Now) -> bool {
        let horizon = FENCE_HORIZON.as_millis() as Millis;
        let is_too_old =
            |it: &&Underway| it.doubt_since.is_some_and(|since| now.wall - since > horizon);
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
    pub fn keep_letters(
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
            self.copies.cache.discard(&record);
            if let Some(ticket) = self.records[slot].underway().and_then(|it| it.ticket.as_ref()) {
                ticket.lose(&letter, takes_everything || letter.patch.delete);
            }
            let refusal = Reply {
                rejection: Some(records::rejected(&letter).to_string()),
                ..Reply::default()
            };
            let replies = letter.patch.askers().map(|asker| (asker, refusal.clone())).collect();
            self.lettering().keep(letter, now);
            self.reply(slot, replies, now);
        }
        true
    }

    pub fn hold_for_letters(&mut self, slot: Slot) {
        let pending = &self.records[slot];
        self.schedule.set_aside(pending, Aside::Letters);
        self.letters.hold(&pending.id.table, slot);
    }

    #[inline]
    fn lettering(&mut self) -> Lettering<'_> {
        lend!(self => Lettering: ; mut letters, budgets, staging, totals)
    }
}
