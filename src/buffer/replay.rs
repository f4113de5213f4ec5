//! Rebuilds the buffer from the journal, without the store.
//!
//! The oldest segment may start in the middle of a record's history. What that leaves is always
//! settled or superseded by the time its checkpoint ends.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Buffer, Now, Settings,
    ids::Ids,
    pending::{Pending, Slot, Underway},
};
use crate::{
    Error, ErrorKind, Result,
    journal::{self, Carried, Disk, Entry, IdHash, Scan, Store},
    model::{Flush, FlushId, Millis, Patch, RecordId, Rejection, Reply},
    sink::Sink,
};

pub struct Recovered {
    pub buffer: Buffer,
    pub scan: Scan,
    /// Where the journal says that its updates go.
    pub store: Option<Store>,
}

struct Replay {
    buffer: Buffer,
    store: Option<Store>,
    clock: Millis,
    ids: Vec<(IdHash, u32)>,
    /// Each with the time at which it was journaled.
    replies: Vec<(IdHash, Millis, Reply)>,
    follows_gap: bool,
    /// Patches that were open before a gap which swallowed seals, so may be stored already.
    suspects: BTreeMap<RecordId, Vec<Patch>>,
    /// Suspects that a seal after the gap has taken, if none before did.
    resealed: BTreeMap<FlushId, RecordId>,
}

pub fn recover(
    disk: &dyn Disk,
    settings: Settings,
    sink: Arc<dyn Sink>,
    seed: u64,
    now: Now,
) -> Result<Recovered> {
    let mut replay = Replay {
        buffer: Buffer::new(settings, sink, seed),
        store: None,
        clock: 0,
        ids: Vec::new(),
        replies: Vec::new(),
        follows_gap: false,
        suspects: BTreeMap::new(),
        resealed: BTreeMap::new(),
    };
    let scan = journal::scan(disk, &mut |event| match event {
        Some(entry) => replay.entry(entry),
        None => replay.follows_gap = true,
    })?;
    if replay.follows_gap {
        replay.suspect_all();
    }
    let Replay { mut buffer, store, ids, replies, suspects, .. } = replay;
    buffer.ids = Ids::restore(ids, replies);
    buffer.checkpoints.needs_base = true;
    buffer.checkpoints.journal_bytes = scan.bytes;
    (0..buffer.records.end()).for_each(|slot| buffer.resume(slot, now));
    let why = Rejection::new("a gap in the journal hides whether this was stored already");
    for (record, patches) in suspects {
        patches.into_iter().for_each(|patch| drop(buffer.make_letter(&record, patch, &why, now)));
    }
    Ok(Recovered { buffer, scan, store })
}

impl Recovered {
    /// The buffer, unless the journal is damaged or its updates are meant for somewhere else.
    pub fn checked(self, change_store: bool) -> Result<Buffer> {
        if let Some(gap) = self.scan.gaps.first() {
            let advice = "restore it, or run `coalescer journal salvage` to save what can be read";
            return Err(Error::new(
                ErrorKind::Corrupt,
                format_args!("the journal is damaged: {gap}; {advice}"),
            ));
        }
        let (buffer, Some(old), false) = (&self.buffer, &self.store, change_store) else {
            return Ok(self.buffer);
        };
        let new = &buffer.settings.store;
        let records = buffer.records.iter().map(|pending| &pending.id);
        let letters = buffer.letters.after(0).map(|letter| &letter.record);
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
            None => return Ok(self.buffer),
        };
        Err(Error::config(format_args!(
            "the journal holds updates or dead letters {conflict}; give the same sink and \
             configuration as before, or --change-store if the change is meant"
        )))
    }
}

impl Replay {
    fn slot(&mut self, record: RecordId) -> Slot {
        let records = &mut self.buffer.records;
        records.find(&record).unwrap_or_else(|| records.insert(record))
    }

    fn entry(&mut self, entry: Entry<'static>) {
        match entry {
            Entry::Clock { now, seals } => {
                if std::mem::take(&mut self.follows_gap) && seals != self.buffer.tail.seals {
                    self.suspect_all();
                }
                (self.clock, self.buffer.tail.seals) = (now, seals);
            }
            Entry::Update(record, patch) => {
                let slot = self.slot(record.into_owned());
                let pending = &mut self.buffer.records[slot];
                // Only with part of the history missing can an accepted update fail to merge.
                if !pending.open.holds_back(&patch, self.clock)
                    && pending.open.accepts(&patch, self.clock).is_ok()
                {
                    pending.open.merge(patch.into_owned(), self.clock);
                    pending.open_updates = pending.open_updates.saturating_add(1);
                } else {
                    self.suspects.entry(pending.id.clone()).or_default().push(patch.into_owned());
                }
            }
            Entry::Seal(record, id) => {
                self.buffer.tail.seals += 1;
                if self.suspects.contains_key(&*record) {
                    self.resealed.insert(id, record.clone().into_owned());
                }
                let slot = self.slot(record.into_owned());
                let pending = &mut self.buffer.records[slot];
                let flush = Flush::new(id, pending.id.clone(), std::mem::take(&mut pending.open));
                let updates = std::mem::take(&mut pending.open_updates);
                pending.set_underway(Underway {
                    updates,
                    doubt_since: Some(self.clock),
                    ..Underway::new(flush, 0)
                });
            }
            Entry::Settled(record, id) => {
                if let Some(record) = self.resealed.remove(&id) {
                    self.suspects.remove(&record);
                }
                let Some(slot) = self.buffer.records.find(&record) else { return };
                let pending = &mut self.buffer.records[slot];
                pending.take_underway();
                if pending.is_idle() {
                    self.buffer.records.remove(slot);
                }
            }
            Entry::Carry(carried) => self.carry(*carried),
            Entry::Id(hash, second) => self.ids.push((hash, second)),
            Entry::Reply(hash, reply) => self.replies.push((hash, self.clock, reply.into_owned())),
            Entry::Letter(letter) => self.buffer.letters.insert(letter.into_owned()),
            Entry::LetterGone(id) => drop(self.buffer.letters.remove(id)),
            Entry::Sequences { producer, floor, accepted, seen } => {
                self.buffer.producers.add(&producer, floor, &accepted, seen);
            }
            Entry::CheckpointBegin { store, last_letter } => {
                self.store = Some(store.into_owned());
                self.buffer.letters.last_id = self.buffer.letters.last_id.max(last_letter);
            }
            Entry::CheckpointEnd => {}
        }
    }

    fn carry(&mut self, carried: Carried<'static>) {
        self.suspects.remove(&*carried.record);
        let slot = self.slot(carried.record.into_owned());
        let pending = &mut self.buffer.records[slot];
        pending.open = carried.open.into_owned();
        pending.open_updates = u32::from(!pending.open.is_empty());
        pending.rare = None;
        let Some(carried) = carried.flush else { return };
        let flush = Flush::new(carried.id, pending.id.clone(), carried.patch.into_owned());
        let (flush, rejected) = match carried.rejected {
            Some((why, id)) => (Flush::cancelling(id, &flush), Some((flush, why))),
            None => (flush, None),
        };
        let (parts, doubt_since) = (carried.parts.into_owned(), Some(carried.doubt_since));
        pending.set_underway(Underway { rejected, parts, doubt_since, ..Underway::new(flush, 0) });
    }

    fn suspect_all(&mut self) {
        self.resealed.clear();
        for slot in 0..self.buffer.records.end() {
            if self.buffer.records.get(slot).is_none() {
                continue;
            }
            let pending = &mut self.buffer.records[slot];
            let parts = pending.underway_mut().map(|underway| std::mem::take(&mut underway.parts));
            let open = (std::mem::take(&mut pending.open_updates) > 0)
                .then(|| std::mem::take(&mut pending.open));
            for patch in parts.into_iter().flatten().rev().chain(open) {
                self.suspects.entry(pending.id.clone()).or_default().push(patch);
            }
        }
    }
}

impl Buffer {
    /// Counts a replayed record, and makes it due.
    fn resume(&mut self, slot: Slot, now: Now) {
        match self.records.get(slot).map(Pending::is_idle) {
            None => return,
            Some(true) => return drop(self.records.remove(slot)),
            Some(false) => self.stats.pending_records += 1,
        }
        let pending = &mut self.records[slot];
        pending.open_weight = pending.open.weight() as u64;
        self.weight += Pending::overhead(&pending.id) + pending.open_weight;
        if let Some(underway) = pending.underway_mut() {
            (underway.weight, underway.since) = (underway.weigh(), self.timers.stamp(now));
            self.weight += underway.weight;
        }
        if pending.has_open() {
            pending.since = self.timers.stamp(now);
        }
        // A new update's window must not put off a flush that is sealed already.
        match pending.underway() {
            Some(_) => self.timers.back_off(pending, slot, 0),
            None => self.timers.gather(pending, slot),
        }
    }
}
