//! From the end of a window to a batch of flushes.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use coalescer_model::{Flush, Millis, Timing, sink::Sink};

use super::common::forget;
use crate::{
    account::Holder,
    batch::{Batch, COPIES, HUGE_BYTES, Sending},
    budgets::Budgets,
    journal::Entry,
    pauses::Pauses,
    records::{Conflicted, Pending, Phase, Records, Slot, Underway, WARMED},
    schedule::{Aside, Call, LaneId, Load, Ruling, Schedule, Track, sort_by_key},
    settings::Settings,
    shares::{Share, Shares},
    staging::Staging,
    stats::Stats,
    time::{Micros, Now},
    writers::Writers,
};

/// Timers handled in one call, which bounds how long writers wait for the lock.
const TIMERS_AT_ONCE: usize = 2048;

/// An expired record is kept this long for other instances' pending updates.
const SWEEP_GRACE: Millis = 10_000;
/// A table that is stuck for longer no longer keeps all expired records.
const LONGEST_SWEEP_PAUSE: Millis = 86_400_000;

fn load(pending: &Pending) -> Load {
    match pending.underway() {
        Some(underway) => Load { weight: underway.weight, failures: underway.failures },
        None => Load { weight: pending.open_weight.into(), failures: 0 },
    }
}

fn may_send(budgets: &Budgets, shares: &Shares, pauses: &Pauses) -> impl Fn(LaneId) -> bool {
    move |LaneId { share, track, .. }| {
        (track >= Track::Again || budgets.may_seal(share)) && !pauses.hold(shares.table(share))
    }
}

pub struct Sealing<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) shares: &'a Shares,
    pub(crate) records: &'a mut Records,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) writers: &'a mut Writers,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Sealing<'_> {
    /// The records that are to go to the store now, if any are.
    pub fn next_call(&mut self, now: Now) -> Option<Call> {
        self.review_conflicts();
        self.queue_due(now);
        self.schedule.lanes.sort_backlogs(
            |share| self.shares.table(share).is_some_and(|it| self.sink.likes_key_order(it)),
            |slots| sort_by_key(slots, |slot| &self.records[slot].id.key),
        );
        // Half of the room, so that a call which hangs leaves some to the others.
        let account = &self.settings.account;
        let room = account.room(Holder::Batches).saturating_sub(account.held(Holder::Batches));
        self.schedule.lanes.call_bytes = room / 2 / COPIES;
        let may_send = may_send(self.budgets, self.shares, &self.schedule.pauses);
        self.schedule.lanes.start(may_send, |slot| load(&self.records[slot]), now.steady)
    }

    /// When there may be another call, unless something happens before.
    pub fn next_alarm(&mut self, now: Now) -> Micros {
        let may_send = may_send(self.budgets, self.shares, &self.schedule.pauses);
        let opening = self.schedule.lanes.next_opening(may_send, now.steady);
        opening.into_iter().chain(self.schedule.timers.next()).min().unwrap_or(Micros::MAX)
    }

    /// Seals what is not sealed yet. It leaves out the records that were `given_up`.
    pub fn batch(&mut self, call: Call, given_up: &BTreeSet<Slot>, now: Now) -> Batch {
        let count = call.lanes.iter().map(|(_, slots)| slots.len()).sum();
        let mut flushes = Vec::with_capacity(count);
        let mut sendings = Vec::with_capacity(count);
        let sweeps_before = self.sweeps_before(now);
        for (lane, (_, slots)) in call.lanes.iter().enumerate() {
            for (place, &slot) in slots.iter().enumerate() {
                if place % WARMED == 0 {
                    self.records.warm_patches(slots[place..].iter().copied());
                }
                if given_up.contains(&slot) {
                    continue;
                }
                if self.records[slot].underway().is_none() {
                    self.seal(slot, sweeps_before, now);
                }
                let Some(underway) = self.records[slot].underway_mut() else { continue };
                underway.is_in_flight = true;
                let Underway { since, weight, .. } = *underway;
                let updates = underway.stretch().updates;
                flushes.push(underway.flush.clone());
                sendings.push(Sending { slot, lane, since, updates, weight });
            }
        }
        let position = self.staging.tail.position();
        let content =
            |(flush, it): (&Flush, &Sending)| it.weight - Underway::overhead(flush.record());
        let mut _room = self.settings.account.open(Holder::Batches);
        _room.resize(COPIES * flushes.iter().zip(&sendings).map(content).sum::<u64>());
        Batch { flushes, sendings, position, call, sealed_at: now.wall, _room }
    }

    fn sweeps_before(&self, now: Now) -> Millis {
        let ages = &self.schedule.ages;
        let age = match ages.oldest_of_all() {
            // Its stamp is that of the start.
            Some(oldest) if oldest < ages.recovered_before => LONGEST_SWEEP_PAUSE,
            oldest => (now.steady.saturating_sub(oldest.unwrap_or(Micros::MAX)) / 1000) as Millis,
        };
        now.wall - age.min(LONGEST_SWEEP_PAUSE) - SWEEP_GRACE
    }

    fn review_conflicts(&mut self) {
        let (ages, records) = (&self.schedule.ages, &self.records);
        // A share that cannot seal more until its parked flushes are gone must not be waited for.
        let moves = |&share: &Share| {
            self.budgets.may_seal(share) || self.budgets.sealed(share) > ages.aside_of(share)
        };
        let rulings = self.schedule.conflicts.review(
            |tables| {
                self.shares
                    .of_tables(|table| tables.contains(table))
                    .filter(moves)
                    .filter_map(|it| ages.oldest_of(it))
                    .min()
            },
            |slot| {
                Some(&records[slot])
                    .filter(|pending| pending.has_open())
                    .map(|pending| pending.since)
            },
        );
        for (slot, ruling) in rulings {
            if let (Some(underway), Ruling::LastTime) = (self.records[slot].underway_mut(), ruling)
            {
                underway.conflict = Conflicted::ForGood;
            }
            self.schedule.bring_back(&mut self.records[slot], slot, Aside::Conflict);
        }
    }

    /// Moves the records whose time has come into their lanes.
    fn queue_due(&mut self, now: Now) {
        let due = std::iter::from_fn(|| self.schedule.timers.pop(now.steady));
        let due = Vec::from_iter(due.take(TIMERS_AT_ONCE));
        for (place, timer) in due.iter().enumerate() {
            if place % WARMED == 0 {
                self.records.warm_slots(due[place..].iter().map(|timer| timer.slot));
            }
            let is_current = |pending: &&Pending| {
                timer
                    .window_end
                    .is_none_or(|end| pending.phase == Phase::Gathering && pending.due == end)
            };
            let Some(pending) = self.records.get(timer.slot).filter(is_current) else { continue };
            if pending.is_idle() {
                forget(timer.slot, self.records, self.budgets, self.totals);
                continue;
            }
            let (lanes, Load { weight, failures }) = (&mut self.schedule.lanes, load(pending));
            let track = if failures > 0 {
                Track::Failed
            } else if pending.widened > 0 {
                Track::Busy
            } else if pending.underway().is_some() {
                Track::Again
            } else if weight >= HUGE_BYTES || lanes.is_huge(pending.hash) {
                Track::Huge
            } else {
                Track::Fresh
            };
            lanes.push(
                LaneId { node: self.sink.node(&pending.id), share: pending.share, track },
                timer.slot,
                failures,
            );
            self.records[timer.slot].phase = Phase::Flushing;
        }
    }

    /// Turns the record's open patch into a flush.
    #[inline]
    fn seal(&mut self, slot: Slot, sweeps_before: Millis, now: Now) {
        let pending = &mut self.records[slot];
        let id = self.writers.next_id(self.sink.shard(&pending.id));
        self.staging.tail.push(now.wall, &Entry::Seal(Cow::Borrowed(&pending.id), id));
        self.staging.tail.seals += 1;
        let window = self
            .settings
            .rules(&pending.id.table)
            .hurried_if(pending.open.is_awaited())
            .widened(pending.widened);
        pending.due = (now.steady + window).next_multiple_of((window / 64).max(1));
        let releases = self.writers.take_answered(id.writer);
        let growth = pending.seal(|record, patch, timing| {
            Flush::sealed(id, record, patch, releases, Timing { sweeps_before, ..timing })
        });
        self.budgets.seal(pending.share, growth);
        self.records.expect_deadline(slot);
    }
}
