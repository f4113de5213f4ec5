//! What each of the store's answers to a flush leads to.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, Hash, Hasher},
    mem::discriminant,
};

use coalescer_model::{
    Answer, Change, Conflict, Expiry, Flush, FlushId, Millis, Outcome, Patch, Ranges, Rejection,
    config::OnMissing, no_other,
};

use super::{advance::Settling, common::note_deadline};
use crate::{
    batch::{Batch, HUGE_BYTES},
    journal::{Confirmed, Entry, Fate},
    records::{Conflicted, Loss, RecordHash, Slot, WARMED},
    schedule::{Aside, Parked, Tally, Track},
    time::{Micros, Now},
};

const FIRST_BACKOFF: Micros = 20_000;
const LONGEST_BACKOFF: Micros = 2_000_000;
const SHORTEST_BUSY_PAUSE: Micros = 1000;
/// A record with a list, set or map of this many members travels apart from small ones.
const HUGE_MEMBERS: u64 = 10_000;

/// A flood of rejections with more shapes than this may have any.
const MOST_SHAPES: usize = 8;

/// Patches have one shape if they change the same fields in the same ways, whatever their values.
fn shape(patch: &Patch) -> u64 {
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    for (name, change) in patch.pieces().flat_map(|piece| piece.fields.iter()) {
        let is_lowering = matches!(change, Change::Add(..0))
            || matches!(change, Change::Number(it) if it.get().add.is_some_and(|by| by.negated().is_positive()));
        (name, discriminant(change), is_lowering).hash(&mut hasher);
    }
    hasher.finish()
}

fn tally(batch: &Batch, outcomes: &[Outcome]) -> Vec<Tally> {
    let mut tallies = vec![Tally::default(); batch.call.lanes.len()];
    for (sending, outcome) in batch.sendings.iter().zip(outcomes) {
        let tally = &mut tallies[sending.lane];
        tally.all += 1;
        match outcome {
            Outcome::Applied | Outcome::Answered(_) => tally.applied += 1,
            Outcome::Rejected(_) => tally.rejected += 1,
            Outcome::Unavailable(why) | Outcome::InDoubt(why) => {
                tally.failed += 1;
                tally.error.get_or_insert_with(|| why.clone());
            }
            _ => {}
        }
    }
    tallies
}

impl Settling<'_> {
    /// Takes one answer for each of the batch's flushes.
    pub fn settle(&mut self, batch: &Batch, outcomes: Vec<Outcome>, latency: Micros, now: Now) {
        let since = |slot| self.records[slot].unstored_since();
        let answered = batch.flushes.iter().zip(&outcomes);
        let rejected = answered.filter(|(_, outcome)| matches!(outcome, Outcome::Rejected(_)));
        let shapes = BTreeSet::from_iter(rejected.map(|(flush, _)| shape(flush.patch())));
        let is_like_rejected = |slot| {
            shapes.len() > MOST_SHAPES || shapes.contains(&shape(&self.records[slot].open.patch()))
        };
        self.schedule.lanes.finish(
            &batch.call,
            tally(batch, &outcomes),
            latency,
            (since, is_like_rejected),
            now.steady,
        );
        if self.sink.is_witnessed() {
            self.note_fenced(&batch.flushes, &outcomes, now);
        }
        let answers = batch.sendings.iter().zip(&batch.flushes).zip(outcomes);
        for (place, ((sending, flush), outcome)) in answers.enumerate() {
            if place % WARMED == 0 {
                self.records.warm(batch.sendings[place..].iter().map(|sending| sending.slot));
            }
            self.note_size(flush, batch.call.lanes[sending.lane].0.track);
            self.settle_one(sending.slot, outcome, batch.sealed_at, now);
        }
        self.schedule.lanes.tidy(&batch.call, |share| self.budgets.sealed(share) > 0);
    }

    /// Remembers what the store's fences hold from now on.
    fn note_fenced(&mut self, flushes: &[Flush], outcomes: &[Outcome], now: Now) {
        let mut all = BTreeMap::new();
        for (flush, outcome) in flushes.iter().zip(outcomes).filter(|(_, it)| it.is_stored()) {
            let own = (*outcome != Outcome::TooLate).then(|| flush.id());
            for FlushId { writer, sequence } in flush.cancels().into_iter().chain(own) {
                let shard = || self.sink.shard(flush.record());
                let new = || Confirmed {
                    writer,
                    shard: shard(),
                    sequences: Ranges::default(),
                    last: now.wall,
                };
                all.entry(writer).or_insert_with(new).sequences.insert(sequence, sequence);
            }
        }
        if !all.is_empty() {
            let all = Vec::from_iter(all.into_values());
            self.fences.confirm(&all);
            self.staging.tail.push(now.wall, &Entry::Fenced(all));
        }
    }

    #[inline]
    fn note_size(&mut self, flush: &Flush, track: Track) {
        let Some((bytes, members)) = flush.reported_size() else { return };
        let is_huge = bytes >= HUGE_BYTES || members >= HUGE_MEMBERS;
        if is_huge || track == Track::Huge && flush.patch().delete {
            self.schedule.lanes.set_huge(RecordHash::of(flush.record()), is_huge);
        }
    }

    #[inline]
    #[deny(clippy::wildcard_enum_match_arm)]
    fn settle_one(&mut self, slot: Slot, outcome: Outcome, sent_at: Millis, now: Now) {
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let is_cancel = underway.rejected.is_some();
        underway.is_in_flight = false;
        match outcome {
            Outcome::Applied if is_cancel => self.divide(slot, now),
            // A late copy applied after all. Sending it once more fetches its answer.
            Outcome::TooLate if underway.original().patch().asks() => {
                if let Some((original, _)) = underway.rejected.take() {
                    underway.flush = original;
                }
                self.revised(slot, now);
            }
            Outcome::Applied | Outcome::TooLate => self.stored(slot, None, is_cancel, now),
            Outcome::Answered(answer) if answer.is_missing() => self.missed(slot, answer, now),
            Outcome::Answered(answer) => self.stored(slot, Some(answer), is_cancel, now),
            Outcome::Conflict(conflict)
                if !is_cancel && underway.conflict != Conflicted::ForGood =>
            {
                self.park(slot, &conflict);
                self.withdraw_wanted(slot, now);
            }
            Outcome::Rejected(why) | Outcome::Conflict(Conflict { why, .. }) if !is_cancel => {
                self.cancel(slot, why, now)
            }
            // A store that cannot take even the fence, as for a record at its size limit, can
            // still be left alone if no copy of the flush is at large, or none has come in minutes.
            Outcome::Rejected(_) | Outcome::Conflict(_)
                if underway.doubt_since.is_none() || underway.failures == u8::MAX =>
            {
                self.divide(slot, now)
            }
            Outcome::Rejected(_) | Outcome::Conflict(_) | Outcome::Unavailable(_) => {
                self.totals.unavailable += 1;
                self.fail(slot, 0, now);
                self.withdraw_wanted(slot, now);
            }
            Outcome::Busy => {
                self.totals.busy += 1;
                let wait = self.widen(slot).max(SHORTEST_BUSY_PAUSE);
                self.schedule.back_off(slot, wait, now.steady);
                self.withdraw_wanted(slot, now);
            }
            Outcome::InDoubt(_) => {
                self.totals.in_doubt += 1;
                underway.doubt_since.get_or_insert(sent_at);
                // A quick retry behind a write that timed out makes the record busier still.
                let wait = self.widen(slot);
                self.fail(slot, wait, now);
            }
            _ => no_other(),
        }
    }

    /// The record is missing. Those who asked are told no, and the table decides on the rest.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn missed(&mut self, slot: Slot, answer: Answer, now: Now) {
        let Some(underway) = self.records[slot].underway() else { return };
        let (flush, stretch) = (underway.original().clone(), underway.stretch());
        let why_not_made = match self.settings.rules(&flush.record().table).on_missing {
            OnMissing::Skip => None,
            OnMissing::DeadLetter => Some(""),
            OnMissing::Create => Some(", and only the store may generate its key"),
            OnMissing::Unset => Some(", and the table is no plain tally; set on_missing"),
            _ => no_other(),
        };
        if let Some(why) = why_not_made {
            let why = Rejection::new(format_args!("{}{why}", Answer::NO_ROW));
            // The fence gives the same answer when the flush is sent again.
            if !self.keep_letters(slot, flush.patch().unanswered(), &why, Loss::Fields, now) {
                return self.hold_for_letters(slot);
            }
        }
        // Local answers must grant no more from a row that is gone.
        self.copies.cache.discard(flush.record());
        let ticket = self.records[slot].underway().and_then(|it| it.ticket.as_ref());
        ticket.into_iter().for_each(|ticket| ticket.miss());
        if !flush.patch().is_withdrawn() {
            self.totals.missing_rows += u64::from(stretch.updates.max(1));
        }
        self.note_unstored(slot, stretch, Fate::Missing, now);
        self.stored(slot, Some(answer), false, now);
    }

    #[inline]
    fn stored(&mut self, slot: Slot, answer: Option<Answer>, was_rejected: bool, now: Now) {
        if let Some((answer, underway)) = answer.zip(self.records[slot].underway()) {
            let flush = underway.original().clone();
            self.reply(slot, flush.patch().replies(&answer), now);
            self.writers.answered(flush.id(), self.sink.shard(flush.record()));
        }
        if let Some(underway) = self.records[slot].underway_mut() {
            self.totals.updates_stored += u64::from(underway.stretch().updates.max(1));
            let flush = underway.rejected.as_ref().map_or(&underway.flush, |(flush, _)| flush);
            self.copies.cache.landed(flush);
            underway.division.iter_mut().for_each(|division| division.stored(flush.patch()));
            let was_guessed = matches!(flush.patch().expiry, Expiry::IfNone(_));
            if let Some(deadline) = flush.reported_deadline().or(was_guessed.then_some(None)) {
                self.learn_deadline(slot, deadline, now);
            }
        }
        self.totals.store_writes += 1;
        self.set_widened(slot, self.records[slot].widened.saturating_sub(1));
        self.advance(slot, was_rejected, now);
    }

    #[inline]
    pub(super) fn learn_deadline(&mut self, slot: Slot, deadline: Option<Millis>, now: Now) {
        self.records.set_deadline(slot, deadline);
        if deadline.is_some() || self.records[slot].ending().is_some() {
            note_deadline(slot, self.records, self.budgets, self.staging, now);
        }
    }

    fn fail(&mut self, slot: Slot, at_least: Micros, now: Now) {
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let wait = (FIRST_BACKOFF << underway.failures.min(10)).min(LONGEST_BACKOFF);
        underway.failures = underway.failures.saturating_add(1);
        self.schedule.back_off(slot, wait.max(at_least), now.steady);
    }

    /// Sets the flush aside until the updates that were accepted before it are settled.
    fn park(&mut self, slot: Slot, conflict: &Conflict) {
        let share = self.records[slot].share;
        let Some(underway) = self.records[slot].underway_mut() else { return };
        let first =
            if let Conflicted::Since(stamp) = underway.conflict { Some(stamp) } else { None };
        let waits_for = first.unwrap_or(self.schedule.ages.next());
        underway.conflict = Conflicted::Since(waits_for);
        underway.failures = 0;
        self.schedule.ages.set_aside(share, underway.since, Aside::Conflict);
        let parked = Parked { slot, since: underway.since, waits_for };
        self.schedule.conflicts.park(
            &underway.flush.record().table,
            &conflict.tables,
            parked,
            first.is_none(),
        );
    }

    /// Doubles the record's window up to its cap, and gives the new one.
    fn widen(&mut self, slot: Slot) -> Micros {
        let pending = &self.records[slot];
        let asks = pending.underway().is_some_and(|it| it.original().patch().is_awaited());
        let rules = self.settings.rules(&pending.id.table).hurried_if(asks);
        let steps = pending.widened
            + u8::from(pending.widened == 0 || rules.widened(pending.widened) < rules.max_window);
        self.set_widened(slot, steps);
        rules.widened(steps)
    }

    #[inline]
    fn set_widened(&mut self, slot: Slot, steps: u8) {
        let before = std::mem::replace(&mut self.records[slot].widened, steps);
        self.totals.widened_records += u64::from(steps > 0);
        self.totals.widened_records -= u64::from(before > 0);
    }
}
