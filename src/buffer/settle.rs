//! A flush's life: its seal, then what each of the sink's answers leads to.

use std::{borrow::Cow, collections::BTreeMap};

use super::{
    Buffer, Micros, Now,
    pending::{Slot, Underway},
    ticket,
};
use crate::{
    config::OnReject,
    journal::Entry,
    model::{Asker, Flush, Millis, Outcome, Patch, Rejection, Reply},
    sink::FENCE_HORIZON,
};

const FIRST_BACKOFF: Micros = 20_000;
const LONGEST_BACKOFF: Micros = 2_000_000;

/// What the scheduler knows of a flush that it sends.
pub struct Sending {
    pub slot: Slot,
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
        let Underway { since, updates, .. } = *underway;
        Some((underway.flush.clone(), Sending { slot, since, updates }))
    }

    fn seal_open(&mut self, slot: Slot, now: Now) {
        let record = self.records[slot].id.clone();
        let id = self.next_flush_id(&record);
        self.tail.push(now.wall, &Entry::Seal(Cow::Borrowed(&record), id));
        self.tail.seals += 1;
        let releases = self.answered.remove(&id.writer).unwrap_or_default().into();
        let pending = &mut self.records[slot];
        let rules = self.settings.rules(&record.table).hurried_if(pending.open.asks());
        pending.due = now.steady + rules.widened(pending.widened);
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
                Flush::releasing(id, record, std::mem::take(&mut pending.open), None, releases),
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
            Outcome::Conflict(conflict) => {
                self.settle(slot, Outcome::Rejected(conflict.why), sent_at, now)
            }
            Outcome::Applied if is_cancel => self.divide(slot, now),
            // A late copy applied after all. Sending it once more fetches its answer.
            Outcome::TooLate if underway.original().patch().asks() => {
                if let Some((original, _)) = underway.rejected.take() {
                    underway.flush = original;
                }
                self.revised(slot, now);
            }
            Outcome::Applied | Outcome::Answered(_) | Outcome::TooLate => {
                let (flush, weight) = (underway.original().clone(), underway.weight);
                if let Outcome::Answered(answer) = outcome {
                    self.reply(slot, flush.patch().replies(&answer), now);
                    // The next seal follows these replies in the journal, and frees the answer.
                    if flush.id().writer == self.writer_for(self.sink.shard(flush.record())) {
                        self.answered
                            .entry(flush.id().writer)
                            .or_default()
                            .push(flush.id().sequence);
                    }
                }
                self.detector.flushed(&flush, weight);
                self.cache.landed(&flush, &self.settings, now);
                self.stats.store_writes += 1;
                let widened = self.records[slot].widened;
                self.set_widened(slot, widened.saturating_sub(1));
                self.advance(slot, is_cancel, now);
            }
            Outcome::Rejected(why) if !is_cancel => {
                self.stats.rejected += 1;
                self.detector.flushed(&underway.flush, underway.weight);
                self.cancel(slot, why, now);
            }
            // A store that cannot take even the fence, as for a record at its size limit, can
            // still be left alone if no copy of the flush is at large, or none has come in minutes.
            Outcome::Rejected(_)
                if underway.doubt_since.is_none() || underway.failures == u8::MAX =>
            {
                self.divide(slot, now)
            }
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
                self.detector.busy(underway.flush.record(), now.steady);
                let wait = self.widen(slot).max(1000);
                let until = now.steady + self.jitter(wait);
                self.timers.back_off(&mut self.records[slot], slot, until);
            }
        }
    }

    /// Journals what the callers who asked are to be told.
    fn reply(&mut self, slot: Slot, replies: BTreeMap<Asker, Reply>, now: Now) {
        for (&asker, reply) in &replies {
            self.stats.takes_granted += u64::from(reply.granted == Some(true));
            self.stats.takes_denied += u64::from(reply.granted == Some(false));
            if self.ids.keep_reply(asker, reply) {
                self.tail.push(now.wall, &Entry::Reply(asker, Cow::Borrowed(reply)));
            }
        }
        if let Some(ticket) = self.records[slot].underway().and_then(|it| it.ticket.as_ref()) {
            ticket.reply(replies);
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
        let asks = pending.underway().is_some_and(|underway| underway.original().patch().asks());
        let (rules, steps) =
            (self.settings.rules(&pending.id.table).hurried_if(asks), pending.widened);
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
        underway.failures = 0;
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
        let refusal =
            Reply { rejection: Some(ticket::rejected(&letter).to_string()), ..Reply::default() };
        self.reply(
            slot,
            letter.patch.askers().map(|asker| (asker, refusal.clone())).collect(),
            now,
        );
    }

    /// The current flush is over. Goes on to the next part, or to the open patch.
    fn advance(&mut self, slot: Slot, is_irregular: bool, now: Now) {
        let pending = &mut self.records[slot];
        if is_irregular {
            self.cache.spoil(&pending.id);
        }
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
        let asks = underway.original().patch().asks() || pending.open.asks();
        let rules = self.settings.rules(&pending.id.table).hurried_if(asks);
        self.stats.pending_records -= u64::from(!pending.has_open());
        if pending.widened > 0 {
            let paced = now.steady + rules.widened(pending.widened);
            pending.due = if asks { paced } else { pending.due.max(paced) };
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
