//! A flush's life: its seal, then what each of the sink's answers leads to.

use std::borrow::Cow;

use super::{
    Buffer, Micros, Now,
    pending::{Slot, Underway},
};
use crate::{
    config::OnReject,
    journal::Entry,
    model::{Flush, Millis, Outcome, Patch, Rejection},
    sink::FENCE_HORIZON,
};

const FIRST_BACKOFF: Micros = 20_000;
const LONGEST_BACKOFF: Micros = 2_000_000;

/// What the scheduler knows of a flush that it sends.
pub struct Sending {
    pub slot: Slot,
    pub weight: u64,
    pub since: Micros,
    pub updates: u32,
}

impl Buffer {
    /// The weight of what [`seal`](Self::seal) would give.
    pub fn flush_weight(&self, slot: Slot) -> u64 {
        let pending = &self.records[slot];
        pending.underway().map_or(pending.open_weight, |underway| underway.weight)
    }

    /// The flush to send for a due record. Send it only once the journal's tail is durable.
    pub fn seal(&mut self, slot: Slot, now: Now) -> Option<(Flush, Sending)> {
        if self.records[slot].underway().is_none() {
            self.seal_open(slot, now);
        }
        let underway = self.records[slot].underway_mut()?;
        let horizon = FENCE_HORIZON.as_millis() as Millis;
        if underway.doubt_since.is_some_and(|since| now.wall - since > horizon) {
            let why =
                "in doubt for longer than fences are kept, so it may have been stored already";
            let flush = underway.original().clone();
            self.bury(slot, flush.patch().clone(), &Rejection::new(why), true, now);
            self.advance(slot, true, now);
            return None;
        }
        let Underway { weight, since, updates, .. } = *underway;
        Some((underway.flush.clone(), Sending { slot, weight, since, updates }))
    }

    fn seal_open(&mut self, slot: Slot, now: Now) {
        let record = self.records[slot].id.clone();
        let id = self.next_flush_id(&record);
        self.tail.push(now.wall, &Entry::Seal(Cow::Borrowed(&record), id));
        self.tail.seals += 1;
        let pending = &mut self.records[slot];
        pending.due = now.steady + self.settings.rules(&record.table).widened(pending.widened);
        let overhead = Underway::overhead(&record);
        self.weight += overhead;
        let ticket = pending.rare.as_mut().and_then(|rare| rare.open_ticket.take());
        if let Some(ticket) = &ticket {
            let _ = ticket.sealed_as.set(id);
        }
        let underway = Underway {
            updates: std::mem::take(&mut pending.open_updates),
            weight: overhead + std::mem::take(&mut pending.open_weight),
            ticket,
            ..Underway::new(
                Flush::new(id, record, std::mem::take(&mut pending.open)),
                pending.since,
            )
        };
        pending.set_underway(underway);
    }

    /// Takes the sink's answer for the flush that was sent at `sent_at`.
    pub fn settle(&mut self, slot: Slot, outcome: Outcome, sent_at: Millis, now: Now) {
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let is_cancel = underway.rejected.is_some();
        match outcome {
            Outcome::Applied if is_cancel => self.divide(slot, now),
            Outcome::Applied | Outcome::TooLate => {
                self.stats.store_writes += 1;
                let widened = self.records[slot].widened;
                self.set_widened(slot, widened.saturating_sub(1));
                self.advance(slot, is_cancel, now);
            }
            Outcome::Rejected(why) if !is_cancel => {
                self.stats.rejected += 1;
                self.cancel(slot, why, now);
            }
            // A store that cannot take even the fence, as for a record at its size limit, can
            // still be left alone if no copy of the flush is at large.
            Outcome::Rejected(_) if underway.doubt_since.is_none() => self.divide(slot, now),
            Outcome::Rejected(_) | Outcome::Unavailable(_) => {
                self.stats.unavailable += 1;
                self.back_off(slot, 0, now);
            }
            Outcome::InDoubt(_) => {
                self.stats.in_doubt += 1;
                underway.doubt_since.get_or_insert(sent_at);
                // A quick retry behind a write that timed out makes the record busier still.
                let wait = self.widen(slot);
                self.back_off(slot, wait, now);
            }
            Outcome::Busy => {
                self.stats.busy += 1;
                let wait = self.widen(slot).max(1000);
                let until = now.steady + self.jitter(wait);
                self.timers.back_off(&mut self.records[slot], slot, until);
            }
        }
    }

    fn jitter(&mut self, wait: Micros) -> Micros {
        self.rng.u64(wait / 2..=wait)
    }

    fn back_off(&mut self, slot: Slot, at_least: Micros, now: Now) {
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let wait = (FIRST_BACKOFF << underway.failures.min(10)).min(LONGEST_BACKOFF);
        underway.failures = underway.failures.saturating_add(1);
        let until = now.steady + self.jitter(wait.max(at_least));
        self.timers.back_off(&mut self.records[slot], slot, until);
    }

    /// Doubles the record's window up to its cap, and gives the new one.
    fn widen(&mut self, slot: Slot) -> Micros {
        let pending = &self.records[slot];
        let (rules, steps) = (self.settings.rules(&pending.id.table), pending.widened);
        let steps = steps + u8::from(steps == 0 || rules.widened(steps) < rules.max_window);
        self.set_widened(slot, steps);
        rules.widened(steps)
    }

    fn set_widened(&mut self, slot: Slot, steps: u8) {
        let before = std::mem::replace(&mut self.records[slot].widened, steps);
        self.stats.widened_records += u64::from(steps > 0);
        self.stats.widened_records -= u64::from(before > 0);
    }

    /// A late copy of a rejected flush could still apply, so its id is fenced first.
    fn cancel(&mut self, slot: Slot, why: Rejection, now: Now) {
        let id = self.next_flush_id(&self.records[slot].id.clone());
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let cancelling = Flush::cancelling(id, &underway.flush);
        underway.rejected = Some((std::mem::replace(&mut underway.flush, cancelling), why));
        self.revised(slot, now);
    }

    /// The rejected flush can no longer apply. The table decides how much of it is lost.
    fn divide(&mut self, slot: Slot, now: Now) {
        let pending = &mut self.records[slot];
        let on_reject = self.settings.rules(&pending.id.table).on_reject;
        let Some(underway) = pending.underway_mut() else { return };
        let Some((flush, why)) = underway.rejected.clone() else { return };
        let (dead, parts) = match on_reject {
            OnReject::Record => (Some(flush.patch().clone()), Vec::new()),
            OnReject::Field => flush.patch().divide(why.field()),
        };
        underway.parts.extend(parts.into_iter().rev());
        if let Some(dead) = dead {
            let everything = on_reject == OnReject::Record || dead.delete;
            self.bury(slot, dead, &why, everything, now);
        }
        self.advance(slot, true, now);
    }

    fn bury(&mut self, slot: Slot, patch: Patch, why: &Rejection, everything: bool, now: Now) {
        let letter = self.make_letter(&self.records[slot].id.clone(), patch, why, now);
        if let Some(ticket) = self.records[slot].underway().and_then(|u| u.ticket.as_ref()) {
            ticket.lose(&letter, everything);
        }
    }

    /// The current flush is over. Goes on to the next part, or to the open patch.
    fn advance(&mut self, slot: Slot, is_irregular: bool, now: Now) {
        let pending = &mut self.records[slot];
        if let Some(part) = pending.underway_mut().and_then(|underway| underway.parts.pop()) {
            let record = pending.id.clone();
            let flush = Flush::new(self.next_flush_id(&record), record, part);
            if let Some(underway) = self.records[slot].underway_mut() {
                (underway.flush, underway.rejected) = (flush, None);
                (underway.doubt_since, underway.updates) = (None, 0);
            }
            return self.revised(slot, now);
        }
        let Some(underway) = pending.take_underway() else { return };
        self.tail
            .push(now.wall, &Entry::Settled(Cow::Borrowed(&pending.id), underway.original().id()));
        self.weight -= underway.weight;
        self.timers.unstamp(underway.since);
        if let Some(ticket) = &underway.ticket {
            if is_irregular {
                ticket.revise();
            }
            ticket.end(self.tail.position());
        }
        let rules = self.settings.rules(&pending.id.table);
        self.stats.pending_records -= u64::from(!pending.has_open());
        if pending.widened > 0 {
            pending.due = pending.due.max(now.steady + rules.widened(pending.widened));
        } else if !pending.has_open() && !rules.eager {
            return self.forget(slot);
        }
        self.timers.gather(pending, slot);
    }

    /// Journals a rejection's step as the record's whole state, and sends what is next at once.
    fn revised(&mut self, slot: Slot, now: Now) {
        let pending = &mut self.records[slot];
        let Some(underway) = pending.underway_mut() else { return };
        let weight = underway.weigh();
        self.weight = self.weight + weight - std::mem::replace(&mut underway.weight, weight);
        underway.ticket.iter().for_each(|ticket| ticket.revise());
        self.timers.back_off(pending, slot, 0);
        self.carry(slot, now);
        self.tail.seals += 1;
        self.tail.mark(now.wall);
    }
}
