//! Rebuilds the core from the journal, without the store.
//!
//! The oldest segment may start in the middle of a record's history. What that leaves is always
//! settled or superseded by the time its checkpoint ends.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Core, Earlier, Now, Settings,
    records::{Open, Pending, Phase, RecordHash, Slot, Underway},
};
use crate::{
    Error, ErrorKind, Result,
    journal::{Carried, Entry, IdHash, Log, Scan, Store},
    model::{Flush, FlushId, Millis, Patch, RecordId, Rejection, Reply},
    sink::Sink,
};

/// Where the dead letters have no room for this much, a rejected flush is held without a try.
const SMALL_LETTER: u64 = 64 << 10;

pub struct Recovered {
    pub core: Core,
    pub scan: Scan,
    /// Where the journal says that its updates go.
    pub store: Option<Store>,
}

struct Replay {
    core: Core,
    store: Option<Store>,
    clock: Millis,
    /// Each with its second, and the number of replies before it.
    ids: Vec<(IdHash, u32, usize)>,
    replies: Vec<(IdHash, Reply)>,
    follows_gap: bool,
    has_gap: bool,
    /// Patches that were open before a gap which swallowed seals, so may be stored already.
    suspects: BTreeMap<RecordId, Vec<Patch>>,
    /// Suspects that a seal after the gap has taken, if none before did.
    resealed: BTreeMap<FlushId, RecordId>,
}

pub fn recover(
    log: &mut dyn Log,
    settings: Settings,
    sink: Arc<dyn Sink>,
    seed: u64,
    now: Now,
) -> Result<Recovered> {
    let mut replay = Replay {
        core: Core::new(settings, sink, seed),
        store: None,
        clock: 0,
        ids: Vec::new(),
        replies: Vec::new(),
        follows_gap: false,
        has_gap: false,
        suspects: BTreeMap::new(),
        resealed: BTreeMap::new(),
    };
    let scan = log.replay(&mut |event| match event {
        Some(entry) => replay.entry(entry),
        None => (replay.follows_gap, replay.has_gap) = (true, true),
    })?;
    if replay.follows_gap {
        replay.suspect_all();
    }
    let Replay { mut core, store, ids, replies, suspects, .. } = replay;
    core.duplicates.ids.restore(ids, replies);
    core.duplicates.expire(usize::MAX, now);
    core.budgets.set_letters(core.letters.weight());
    core.staging.written(&Ok(false), scan.bytes);
    (0..core.records.end()).for_each(|slot| core.resume(slot, now));
    let why = Rejection::new("a gap in the journal hides whether this was stored already");
    for (record, patches) in suspects {
        patches.into_iter().for_each(|patch| core.make_letter(&record, patch, &why, now));
    }
    // With nothing pending there is nothing to repeat, and a gap hides how far the writers came.
    if core.totals.pending_records == 0 || !scan.gaps.is_empty() {
        core.writers.earlier = Earlier::default();
    }
    Ok(Recovered { core, scan, store })
}

impl Recovered {
    /// The core, unless the journal is damaged or its updates are meant for somewhere else.
    pub fn checked(self, change_store: bool) -> Result<Core> {
        if let Some(gap) = self.scan.gaps.first() {
            let advice = "restore it, or run `coalescer journal salvage` to save what can be read";
            return Err(Error::new(
                ErrorKind::Corrupt,
                format_args!("the journal is damaged: {gap}; {advice}"),
            ));
        }
        let (core, Some(old), false) = (&self.core, &self.store, change_store) else {
            return Ok(self.core);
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
            mapping.map(|table: crate::config::Table| table.split).unwrap_or_default()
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
            None => return Ok(self.core),
        };
        Err(Error::config(format_args!(
            "the journal holds updates or dead letters {conflict}; give the same sink and \
             configuration as before, or --change-store if the change is meant"
        )))
    }
}

impl Replay {
    fn slot(&mut self, record: RecordId) -> Slot {
        let records = &mut self.core.records;
        let hash = RecordHash::of(&record);
        // Its share is found once it is known to stay.
        records
            .find_hashed(hash, &record)
            .unwrap_or_else(|| records.insert(Pending::new(record, hash, 0)))
    }

    fn entry(&mut self, entry: Entry<'static>) {
        match entry {
            Entry::Clock { now, seals } => {
                if std::mem::take(&mut self.follows_gap) && seals != self.core.staging.tail.seals {
                    self.suspect_all();
                }
                (self.clock, self.core.staging.tail.seals) = (now, seals);
            }
            Entry::Update(record, patch) => {
                let slot = self.slot(record.into_owned());
                let pending = &mut self.core.records[slot];
                // Only with part of the history missing can an accepted update fail to merge.
                let open = pending.open.patch();
                let is_held_back = self.has_gap && open.holds_back(&patch, self.clock);
                if !is_held_back && open.accepts(&patch, self.clock).is_ok() {
                    pending.merge(patch.into_owned(), 1, self.clock);
                } else {
                    self.suspects.entry(pending.id.clone()).or_default().push(patch.into_owned());
                }
            }
            Entry::Seal(record, id) => {
                self.core.staging.tail.seals += 1;
                if self.suspects.contains_key(&*record) {
                    self.resealed.insert(id, record.clone().into_owned());
                }
                let slot = self.slot(record.into_owned());
                let pending = &mut self.core.records[slot];
                pending.seal(|record, patch| Flush::new(id, record, patch));
                if let Some(underway) = pending.underway_mut() {
                    underway.doubt_since = Some(self.clock);
                }
                self.core.writers.earlier.note(id);
            }
            Entry::Settled(record, id) => {
                if let Some(record) = self.resealed.remove(&id) {
                    self.suspects.remove(&record);
                }
                let Some(slot) = self.core.records.find(&record) else { return };
                let pending = &mut self.core.records[slot];
                pending.take_underway();
                if pending.is_idle() {
                    self.core.records.remove(slot);
                }
            }
            Entry::Carry(carried) => self.carry(*carried),
            Entry::Id(hash, second) => self.ids.push((hash, second, self.replies.len())),
            Entry::Reply(hash, reply) => self.replies.push((hash, reply.into_owned())),
            Entry::Letter(letter) => self.core.letters.insert(letter.into_owned()),
            Entry::LetterGone(id) => drop(self.core.letters.remove(id)),
            Entry::Sequences { producer, floor, accepted, seen } => {
                self.core.duplicates.producers.add(&producer, floor, &accepted, seen);
            }
            Entry::CheckpointBegin { store, last_letter } => {
                self.store = Some(store.into_owned());
                self.core.letters.skip_ids_to(last_letter);
            }
            Entry::Runs(runs) => self.core.writers.earlier = Earlier::new(runs),
            Entry::Replies(producer, replies) => {
                self.core.duplicates.producers.keep_replies(&producer, &replies)
            }
            Entry::Position(producer, position) => {
                self.core.duplicates.producers.keep_position(&producer, position)
            }
            Entry::CheckpointEnd => {}
        }
    }

    fn carry(&mut self, carried: Carried<'static>) {
        self.suspects.remove(&*carried.record);
        let slot = self.slot(carried.record.into_owned());
        let pending = &mut self.core.records[slot];
        pending.open = carried.open.into_owned().into();
        pending.open_updates = pending.has_open().into();
        pending.take_underway();
        let Some(carried) = carried.flush else { return };
        let flush = Flush::new(carried.id, pending.id.clone(), carried.patch.into_owned());
        let (flush, rejected) = match carried.rejected {
            Some((why, id)) => (Flush::cancelling(id, &flush), Some((flush, why))),
            None => (flush, None),
        };
        self.core.writers.earlier.note(flush.id());
        let (parts, doubt_since) = (carried.parts.into_owned(), Some(carried.doubt_since));
        pending.set_underway(Underway { rejected, parts, doubt_since, ..Underway::new(flush, 0) });
    }

    fn suspect_all(&mut self) {
        self.resealed.clear();
        for slot in 0..self.core.records.end() {
            if self.core.records.get(slot).is_none() {
                continue;
            }
            let pending = &mut self.core.records[slot];
            let parts = pending.underway_mut().map(|underway| std::mem::take(&mut underway.parts));
            pending.open_updates = 0;
            let open =
                pending.has_open().then(|| std::mem::take(&mut pending.open)).map(Open::into_patch);
            for patch in parts.into_iter().flatten().rev().chain(open) {
                self.suspects.entry(pending.id.clone()).or_default().push(patch);
            }
        }
    }
}

impl Core {
    /// Counts a replayed record, and makes it due.
    fn resume(&mut self, slot: Slot, now: Now) {
        let Some(pending) = self.records.get(slot) else { return };
        if pending.is_idle() {
            return drop(self.records.remove(slot));
        }
        let share = self.share_of(&pending.id.clone());
        let since = self.schedule.ages.stamp(now.steady);
        self.totals.pending_records += 1;
        self.schedule.ages.add(share, since);
        let pending = &mut self.records[slot];
        pending.share = share;
        pending.since = since;
        pending.open_weight = pending.open.weight().try_into().unwrap_or(u32::MAX);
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
            self.hold_for_letters(slot);
        } else {
            self.schedule.resend(pending, slot);
        }
    }

    /// Up to `count` pending records, from all over the table.
    pub fn some_records(&self, count: usize) -> Vec<RecordId> {
        let step = (self.totals.pending_records as usize / count).max(1);
        self.records.iter().step_by(step).take(count).map(|pending| pending.id.clone()).collect()
    }

    pub fn any_pending(&self, is_it: impl Fn(&RecordId) -> bool) -> bool {
        self.records.iter().any(|pending| is_it(&pending.id))
    }

    /// All that was recovered has a stamp below this, as of the end of recovery.
    pub fn next_stamp(&self) -> super::Micros {
        self.schedule.ages.next()
    }
}
