//! Rebuilds the core from the journal, without the store.
//!
//! The oldest segment may start in the middle of a record's history. What that leaves is always
//! settled or superseded by the time its checkpoint ends.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use coalescer_model::{
    Error, ErrorKind, Flush, FlushId, Millis, Patch, RecordId, Rejection, Result, Timing,
    sink::Sink,
};

use super::{common::share_of, letter::Lettering, view::View};
use crate::{
    budgets::Budgets,
    division::{Division, Makeup, Piece, Stretch, Whole},
    duplicates::Duplicates,
    fences::Fences,
    history::Kept,
    journal::{Carried, CarriedFlush, Entry, Log, OldFlush, Scan, Store, Updates},
    letters::Letters,
    records::{Open, Pending, Phase, RecordHash, Records, Slot, Underway},
    schedule::{Aside, Schedule},
    settings::Settings,
    shares::Shares,
    staging::Staging,
    stats::Stats,
    time::Now,
    writers::{Earlier, Writers},
};

/// Where the dead letters have no room for this much, a rejected flush is held without a try.
const SMALL_LETTER: u64 = 64 << 10;

/// What a replay has found, besides what is pending.
pub struct Replayed {
    pub scan: Scan,
    /// Where the journal says that its updates go.
    pub store: Option<Store>,
}

impl Replayed {
    /// Refuses a journal that is damaged, or whose updates are meant for somewhere else.
    pub fn check(&self, core: &View<'_>, change_store: bool) -> Result<()> {
        if let Some(gap) = self.scan.gaps.first() {
            let advice = "restore it, or run `coalescer journal salvage` to save what can be read";
            return Err(Error::new(
                ErrorKind::Corrupt,
                format_args!("the journal is damaged: {gap}; {advice}"),
            ));
        }
        let (Some(old), false) = (&self.store, change_store) else {
            return Ok(());
        };
        let new = &core.settings.store;
        let records = core.records.iter().map(|pending| &pending.id);
        let letters = core.letters.after(0).map(|letter| &letter.record);
        let tables: BTreeSet<&str> = records.chain(letters).map(|record| &*record.table).collect();
        let remapped =
            tables.iter().find(|&&table| old.mappings.get(table) != new.mappings.get(table));
        let split = |store: &Store, table: &str| {
            let mapping =
                store.mappings.get(table).and_then(|text| serde_json::from_str(text).ok());
            mapping.map(|table: coalescer_model::config::Table| table.split).unwrap_or_default()
        };
        let unsplit = |table: &&String| {
            split(old, table).keys().any(|field| !split(new, table).contains_key(field))
        };
        if let Some(table) = old.mappings.keys().find(unsplit).filter(|_| old.name == new.name) {
            return Err(Error::config(format_args!(
                "tables.{table}: a field was split, and without that setting its members would be \
                 missed; restore it, or give --change-store if the change is meant"
            )));
        }
        let conflict = match remapped {
            _ if !tables.is_empty() && old.name != new.name => {
                format!("for {}, not {}", old.name, new.name)
            }
            Some(table) => format!("for another mapping of table {table:?}"),
            None => return Ok(()),
        };
        Err(Error::config(format_args!(
            "the journal holds updates or dead letters {conflict}; give the same sink and \
             configuration as before, or --change-store if the change is meant"
        )))
    }
}

pub struct Replay<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) records: &'a mut Records,
    pub(crate) shares: &'a mut Shares,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) letters: &'a mut Letters,
    pub(crate) history: &'a mut Kept,
    pub(crate) fences: &'a mut Fences,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) writers: &'a mut Writers,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

struct Reader<'a, 'b> {
    parts: &'a mut Replay<'b>,
    store: Option<Store>,
    clock: Millis,
    now: Now,
    follows_gap: bool,
    has_gap: bool,
    /// Patches that were open before a gap which swallowed seals, so may be stored already.
    suspects: BTreeMap<RecordId, Vec<Patch>>,
    /// Suspects that a seal after the gap has taken, if none before did.
    resealed: BTreeMap<FlushId, RecordId>,
}

impl Replay<'_> {
    pub fn run(&mut self, log: &mut dyn Log, now: Now) -> Result<Replayed> {
        let mut reader = Reader {
            parts: self,
            store: None,
            clock: 0,
            now,
            follows_gap: false,
            has_gap: false,
            suspects: BTreeMap::new(),
            resealed: BTreeMap::new(),
        };
        let scan = log.replay(&mut |event| match event {
            Some(entry) => reader.entry(entry),
            None => (reader.follows_gap, reader.has_gap) = (true, true),
        })?;
        if reader.follows_gap {
            reader.suspect_all();
        }
        let Reader { store, suspects, .. } = reader;
        self.duplicates.ids.restore(log.shelf().as_deref(), now)?;
        self.budgets.set_ids(self.duplicates.ids.shelf_weight());
        self.duplicates.expire(usize::MAX, now);
        self.budgets.set_letters(self.letters.weight());
        self.staging.written(&Ok(false), scan.bytes);
        self.history.read(log.usage());
        self.fences.expire(now);
        (0..self.records.end()).for_each(|slot| self.resume(slot, now));
        self.schedule.ages.recovered_before = self.schedule.ages.next();
        let why = Rejection::new("a gap in the journal hides whether this was stored already");
        for (record, patches) in suspects {
            patches.into_iter().for_each(|patch| self.lettering().make(&record, patch, &why, now));
        }
        // With nothing pending there is nothing to repeat, and a gap hides how far the writers came.
        if self.totals.pending_records == 0 || !scan.gaps.is_empty() {
            self.writers.earlier = Earlier::default();
        }
        // Another store has none of the flushes, and has lost none.
        if !scan.gaps.is_empty() || store.as_ref().is_none_or(|it| *it != self.settings.store) {
            *self.fences = Fences::new(self.settings, now);
        }
        Ok(Replayed { scan, store })
    }

    /// Counts a replayed record, and makes it due.
    fn resume(&mut self, slot: Slot, now: Now) {
        let Some(pending) = self.records.get(slot) else { return };
        if pending.is_idle() {
            return drop(self.records.remove(slot));
        }
        let share = share_of(&pending.id, &**self.sink, self.budgets, self.shares);
        let since = self.schedule.ages.stamp(now.steady);
        self.totals.pending_records += 1;
        self.schedule.ages.add(share, since);
        let pending = &mut self.records[slot];
        pending.share = share;
        pending.since = since;
        let weight = pending.open.weight() + pending.ending().map_or(0, |it| it.weight());
        pending.open_weight = weight.try_into().unwrap_or(u32::MAX);
        self.budgets
            .charge(share, Pending::overhead(&pending.id) as i64 + i64::from(pending.open_weight));
        let Some(underway) = pending.underway_mut() else {
            return self.schedule.gather(pending, slot);
        };
        underway.weight = underway.weigh();
        underway.since = since;
        let growth = Underway::overhead(underway.flush.record());
        self.budgets.seal(share, growth);
        self.budgets.charge(share, (underway.weight - growth) as i64);
        let has_no_room = |(flush, _): &(Flush, _)| {
            !self
                .letters
                .has_room(&flush.record().table, (flush.patch().weight() as u64).min(SMALL_LETTER))
        };
        if underway.rejected.as_ref().is_some_and(has_no_room) {
            pending.phase = Phase::Flushing;
            self.schedule.set_aside(pending, Aside::Letters);
            self.letters.hold(&pending.id.table, slot);
        } else {
            self.schedule.resend(pending, slot);
        }
    }

    #[inline]
    fn lettering(&mut self) -> Lettering<'_> {
        lend!(self => Lettering: ; mut letters, budgets, staging, totals)
    }
}

impl Reader<'_, '_> {
    fn slot(&mut self, record: RecordId) -> Slot {
        let records = &mut self.parts.records;
        let hash = RecordHash::of(&record);
        // Its share is found once it is known to stay.
        records
            .find_hashed(hash, &record)
            .unwrap_or_else(|| records.insert(Pending::new(record, hash, 0)))
    }

    fn entry(&mut self, entry: Entry<'static>) {
        self.parts.staging.tail.has_events |= entry.is_event();
        match entry {
            Entry::Clock { now, seals } => {
                if std::mem::take(&mut self.follows_gap) && seals != self.parts.staging.tail.seals {
                    self.suspect_all();
                }
                (self.clock, self.parts.staging.tail.seals) = (now, seals);
            }
            Entry::Update(record, patch) => {
                self.merge(record.into_owned(), Updates::One(patch, None))
            }
            Entry::Updates(record, updates) => self.merge(record.into_owned(), updates),
            Entry::Seal(record, id) => {
                self.parts.staging.tail.seals += 1;
                if self.suspects.contains_key(&*record) {
                    self.resealed.insert(id, record.clone().into_owned());
                }
                let slot = self.slot(record.into_owned());
                let pending = &mut self.parts.records[slot];
                pending.seal(|record, patch, timing| {
                    Flush::sealed(id, record, patch, [].into(), timing)
                });
                if let Some(underway) = pending.underway_mut() {
                    underway.doubt_since = Some(self.clock);
                }
                self.parts.writers.earlier.note(id);
            }
            Entry::Settled(record, id) => {
                if let Some(record) = self.resealed.remove(&id) {
                    self.suspects.remove(&record);
                }
                let Some(slot) = self.parts.records.find(&record) else { return };
                let pending = &mut self.parts.records[slot];
                pending.take_underway();
                if pending.is_idle() {
                    self.parts.records.remove(slot);
                }
            }
            Entry::Carry(carried) => self.carry(carried.0, carried.1),
            Entry::OldCarry(record, rest) => {
                self.carry(from_old(record, rest.0, rest.1), Default::default())
            }
            Entry::Step(record, flush, progress) => {
                let slot = self.slot(record.into_owned());
                let (makeup, mut division) = self.parts.records[slot]
                    .take_underway()
                    .map_or_else(Default::default, |it| (it.makeup, it.division));
                division.iter_mut().zip(progress).for_each(|(it, now)| it.progress = now);
                self.set_flush(slot, *flush, makeup, division);
            }
            Entry::Ending(record, ending) => {
                let Some(slot) = self.parts.records.find(&record) else { return };
                if self.parts.records[slot].has_open() {
                    self.parts.records[slot].set_ending(ending);
                }
            }
            Entry::Withdrawn(record, asker) => {
                let Some(slot) = self.parts.records.find(&record) else { return };
                self.parts.records[slot].withdraw(asker);
            }
            Entry::Sender(letter, tag) => self.parts.letters.set_sender(letter, tag),
            Entry::Fenced(confirmed) => self.parts.fences.confirm(&confirmed),
            Entry::Expected(confirmed, servers) => self.parts.fences.restore(confirmed, servers),
            Entry::Unfenced(lost) => self.parts.fences.forget(&lost),
            Entry::Vetted(server) => self.parts.fences.restore_server(server),
            Entry::Spans(spans) => self.parts.history.restore(spans),
            Entry::Id(..)
            | Entry::OldId(..)
            | Entry::NumberedId(..)
            | Entry::Reply(..)
            | Entry::Note(..) => self.parts.duplicates.ids.replay(entry, self.now),
            Entry::Letter(letter) => self.parts.letters.insert(letter.into_owned()),
            Entry::LetterGone(id) => drop(self.parts.letters.remove(id)),
            Entry::Sequences { producer, floor, accepted, seen } => {
                let seen = self.now.to_age_clock(seen);
                self.parts.duplicates.producers.add(&producer, floor, &accepted, seen);
            }
            Entry::CheckpointBegin { store, last_letter } => {
                self.store = Some(store.into_owned());
                self.parts.fences.restore(Vec::new(), Vec::new());
                self.parts.letters.skip_ids_to(last_letter);
            }
            Entry::Runs(runs) => self.parts.writers.earlier = Earlier::new(runs),
            Entry::Replies(producer, replies) => {
                self.parts.duplicates.producers.keep_replies(&producer, &replies)
            }
            Entry::Position(producer, position) => {
                self.parts.duplicates.producers.keep_position(&producer, position)
            }
            Entry::CheckpointEnd | Entry::Caller(_) | Entry::Unstored(..) | Entry::Denied(..) => {}
        }
    }

    #[inline]
    fn merge(&mut self, record: RecordId, updates: Updates<'_>) {
        let (slot, (patch, makeup)) = (self.slot(record), updates.merged(self.clock));
        let pending = &mut self.parts.records[slot];
        // Only with part of the history missing can an accepted update fail to merge.
        let open = pending.open.patch();
        let is_held_back = self.has_gap && open.holds_back(&patch, self.clock);
        if !is_held_back && open.accepts(&patch, self.clock).is_ok() {
            pending.merge(patch, makeup, self.clock);
        } else {
            self.suspects.entry(pending.id.clone()).or_default().push(patch);
        }
    }

    fn carry(&mut self, carried: Carried<'static>, (timing, sealed): (Timing, Option<Timing>)) {
        let Carried { record, open, open_makeup, flush, division } = carried;
        self.suspects.remove(&*record);
        let slot = self.slot(record.into_owned());
        let pending = &mut self.parts.records[slot];
        (pending.open, pending.open_makeup) = (open.into_owned().into(), open_makeup);
        pending.accepted = timing.accepted;
        pending.set_ending(timing.ending);
        pending.take_underway();
        if let Some((flush, makeup)) = flush {
            self.set_flush(
                slot,
                (flush, sealed.unwrap_or_default()),
                makeup,
                division.map(Box::new),
            );
        }
    }

    fn set_flush(
        &mut self,
        slot: Slot,
        (carried, timing): (CarriedFlush<'_>, Timing),
        makeup: Makeup,
        division: Option<Box<Division>>,
    ) {
        let pending = &mut self.parts.records[slot];
        let flush = Flush::sealed(
            carried.id,
            pending.id.clone(),
            carried.patch.into_owned(),
            [].into(),
            timing,
        );
        let (flush, rejected) = match carried.rejected {
            Some((why, id)) => (Flush::cancelling(id, &flush), Some((flush, why))),
            None => (flush, None),
        };
        self.parts.writers.earlier.note(flush.id());
        let (doubt_since, new) = (Some(carried.doubt_since), Underway::new(flush, 0));
        pending.set_underway(Underway { rejected, makeup, division, doubt_since, ..new });
    }

    fn suspect_all(&mut self) {
        self.resealed.clear();
        for slot in 0..self.parts.records.end() {
            if self.parts.records.get(slot).is_none() {
                continue;
            }
            let pending = &mut self.parts.records[slot];
            let division = pending.underway_mut().and_then(|underway| underway.division.take());
            let unsent = division.iter().flat_map(|it| it.unsent()).map(|it| it.patch.clone());
            pending.open_makeup = Makeup::default();
            pending.set_ending(None);
            let open =
                pending.has_open().then(|| std::mem::take(&mut pending.open)).map(Open::into_patch);
            for patch in unsent.chain(open) {
                self.suspects.entry(pending.id.clone()).or_default().push(patch);
            }
        }
    }
}

fn from_old(
    record: RecordId,
    open: Patch,
    underway: Option<OldFlush<'static>>,
) -> Carried<'static> {
    let divide = |(flush, parts): &OldFlush<'_>| {
        let patches = [&*flush.patch].into_iter().chain(parts.iter().rev());
        let pieces =
            patches.map(|it| Piece::untraced(it.clone(), Stretch { later: 0, updates: 0 }));
        Division::new(Whole { id: flush.id, digest: 0 }, pieces.collect(), 1)
    };
    Carried {
        record: Cow::Owned(record),
        open_makeup: Makeup::uncounted(&open),
        open: Cow::Owned(open),
        division: underway.as_ref().filter(|(_, parts)| !parts.is_empty()).map(divide),
        flush: underway.map(|(flush, _)| {
            let makeup = Makeup::uncounted(&flush.patch);
            (flush, makeup)
        }),
    }
}
