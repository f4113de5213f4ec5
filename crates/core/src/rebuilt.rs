//! What the journal's entries leave pending, as far as there is room for it.
//!
//! The oldest segment may start in the middle of a record's history. What that leaves is always
//! settled or superseded by the time its checkpoint ends.

use std::{borrow::Cow, collections::BTreeMap};

use coalescer_model::{Flush, FlushId, Millis, Patch, RecordId, Text, Timing};

use crate::{
    division::{Division, Makeup, Piece, Stretch, Whole},
    journal::{Carried, CarriedFlush, Content, Entry, Offset, OldFlush, Part, Slice, Updates},
    records::{Open, PARTITIONS, Pending, RecordHash, Records, Slot, Underway},
};

pub struct Rebuilt {
    pub records: Records,
    pub weight: u64,
    /// Only these records are followed, if any are named.
    pub wanted: Option<Slice>,
    /// These are followed no further.
    pub left: Vec<Slice>,
    /// The stretches of the log in which other replays have left something.
    stretches: Vec<(Offset, Offset)>,
    /// Each slot that was used, in the order of its first use.
    pub arrivals: Vec<Slot>,
    /// By partition, the lowest slot that is not among those.
    unused: [Slot; PARTITIONS],
    pub clock: Millis,
    pub has_gap: bool,
    /// Patches that were open before a gap which swallowed seals, so may be stored already.
    pub suspects: BTreeMap<RecordId, Vec<Patch>>,
    /// Suspects that a seal after the gap has taken, if none before did.
    resealed: BTreeMap<FlushId, RecordId>,
}

impl Rebuilt {
    pub fn new(records: Records, wanted: Option<Slice>) -> Self {
        let (left, stretches, suspects, resealed) = Default::default();
        Self {
            records,
            weight: 0,
            wanted,
            left,
            stretches,
            arrivals: Vec::new(),
            unused: [0; PARTITIONS],
            clock: 0,
            has_gap: false,
            suspects,
            resealed,
        }
    }

    /// Takes an entry that [names a record](Entry::record).
    #[inline(always)]
    pub fn take(&mut self, entry: Entry<'static>) {
        let is_followed = |record: &&RecordId| {
            self.wanted.as_ref().is_none_or(|it| it.holds(record))
                && !self.left.iter().any(|it| it.holds(record))
        };
        let Some(record) = entry.record().filter(is_followed) else { return };
        let hash = RecordHash::of(record);
        let slot = match self.records.find_hashed(hash, record) {
            Some(slot) => slot,
            None => {
                self.weight += Pending::overhead(record);
                // Its share is found once it is known to stay.
                let slot = self.records.insert(Pending::new(record.clone(), hash, 0));
                if slot >= self.unused[hash.partition()] {
                    self.unused[hash.partition()] = slot + 1;
                    self.arrivals.push(slot);
                }
                slot
            }
        };
        self.weight -= self.records[slot].weight();
        self.change(slot, entry);
        match self.records[slot].is_idle() {
            true => drop(self.records.remove(slot)),
            false => self.weight += self.records[slot].weight(),
        }
    }

    #[inline(always)]
    fn change(&mut self, slot: Slot, entry: Entry<'static>) {
        let pending = &mut self.records[slot];
        match entry {
            Entry::Update(_, patch) => self.merge(slot, Updates::One(patch, None)),
            Entry::Updates(_, updates) => self.merge(slot, updates),
            Entry::Seal(record, id) => {
                if self.suspects.contains_key(&*record) {
                    self.resealed.insert(id, record.into_owned());
                }
                pending.seal(|record, patch, timing| {
                    Flush::sealed(id, record, patch, [].into(), timing)
                });
                pending.underway_mut().into_iter().for_each(|it| it.doubt_since = Some(self.clock));
            }
            Entry::Settled(_, id) => {
                if let Some(record) = self.resealed.remove(&id) {
                    self.suspects.remove(&record);
                }
                pending.take_underway();
            }
            Entry::Carry(carried) => self.carry(slot, carried.0, carried.1),
            Entry::OldCarry(record, rest) => {
                self.carry(slot, from_old(record, rest.0, rest.1), Default::default())
            }
            Entry::Step(_, flush, progress) => {
                let (makeup, mut division) = pending
                    .take_underway()
                    .map_or_else(Default::default, |it| (it.makeup, it.division));
                division.iter_mut().zip(progress).for_each(|(it, now)| it.progress = now);
                set_flush(pending, *flush, makeup, division);
            }
            Entry::Ending(_, ending) if pending.has_open() => _ = pending.set_ending(ending),
            Entry::Withdrawn(_, asker) => _ = pending.withdraw(asker),
            _ => {}
        }
    }

    #[inline(always)]
    fn merge(&mut self, slot: Slot, updates: Updates<'_>) {
        let (pending, (patch, makeup)) = (&mut self.records[slot], updates.merged(self.clock));
        // Only with part of the history missing can an accepted update fail to merge.
        let fits = |open: &Patch| {
            !(self.has_gap && open.holds_back(&patch, self.clock))
                && open.accepts(&patch, self.clock).is_ok()
        };
        if !pending.has_open() && patch.only_changes_fields() || fits(&pending.open.patch()) {
            pending.merge(patch, makeup, self.clock);
        } else {
            self.suspects.entry(pending.id.clone()).or_default().push(patch);
        }
    }

    fn carry(&mut self, slot: Slot, carried: Carried<'static>, timings: (Timing, Option<Timing>)) {
        let (Carried { record, open, open_makeup, flush, division }, (timing, sealed)) =
            (carried, timings);
        self.suspects.remove(&*record);
        let pending = &mut self.records[slot];
        (pending.open, pending.open_makeup) = (open.into_owned().into(), open_makeup);
        pending.accepted = timing.accepted;
        pending.set_ending(timing.ending);
        pending.weigh_open();
        pending.take_underway();
        if let Some((flush, makeup)) = flush {
            set_flush(pending, (flush, sealed.unwrap_or_default()), makeup, division.map(Box::new));
        }
    }

    pub fn suspect_all(&mut self) {
        self.resealed.clear();
        for slot in 0..self.records.end() {
            if self.records.get(slot).is_none() {
                continue;
            }
            let pending = &mut self.records[slot];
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
        self.weight = self.records.iter().map(Pending::weight).sum();
    }

    /// The lightest first.
    pub fn tables(&self) -> Vec<(Text, u64)> {
        let mut tables = BTreeMap::<&Text, u64>::new();
        self.records.iter().for_each(|it| *tables.entry(&it.id.table).or_default() += it.weight());
        let mut tables = Vec::from_iter(tables.into_iter().map(|(it, bytes)| (it.clone(), bytes)));
        tables.sort_by_key(|(_, bytes)| *bytes);
        tables
    }

    /// The records of one table or of all, each with its [hash](Slice::hash), the lowest first.
    pub fn by_hash(&self, table: Option<&Text>) -> Vec<(u64, Slot)> {
        let hashed = |slot| {
            let id = &self.records.get(slot)?.id;
            table.is_none_or(|table| *table == id.table).then(|| (Slice::hash(id), slot))
        };
        let mut all = Vec::from_iter((0..self.records.end()).filter_map(hashed));
        all.sort_unstable();
        all
    }

    /// The hash below which a table's records weigh at most this, unless all do.
    pub fn cut(&self, table: Option<&Text>, mut most: u64) -> Option<u64> {
        let mut fits = |&(_, slot): &(u64, Slot)| {
            most.checked_sub(self.records[slot].weight()).map(|left| most = left).is_some()
        };
        self.by_hash(table).into_iter().find(|it| !fits(it)).map(|(hash, _)| hash)
    }

    /// Lets go of a table's records from a hash on.
    pub fn leave(&mut self, table: Option<Text>, mut from: u64) {
        // No two overlap, or a record would be read twice.
        let overlaps = |it: &mut Slice| table.is_none() || it.table == table;
        from = self.left.extract_if(.., overlaps).fold(from, |from, it| from.min(it.from));
        let slice = Slice { table, from, to: Slice::END };
        self.remove(&slice);
        self.left.push(slice);
    }

    /// Takes what another replay has left. Where this one began before that, it has those records
    /// too, and they must be read only once.
    pub fn follow(&mut self, parts: &[Part]) {
        let known = self.stretches.len();
        for Part { log, content } in parts {
            if let (Content::Records(slice), false) =
                (content, self.stretches[..known].contains(log))
            {
                self.remove(slice);
                self.stretches.push(*log);
            }
        }
    }

    fn remove(&mut self, slice: &Slice) {
        for slot in 0..self.records.end() {
            if self.records.get(slot).is_some_and(|it| slice.holds(&it.id)) {
                self.weight -= self.records.remove(slot).weight();
            }
        }
        self.suspects.retain(|record, _| !slice.holds(record));
    }
}

fn set_flush(
    pending: &mut Pending,
    (carried, timing): (CarriedFlush<'_>, Timing),
    makeup: Makeup,
    division: Option<Box<Division>>,
) {
    let patch = carried.patch.into_owned();
    let flush = Flush::sealed(carried.id, pending.id.clone(), patch, [].into(), timing);
    let (flush, rejected) = match carried.rejected {
        Some((why, id)) => (Flush::cancelling(id, &flush), Some((flush, why))),
        None => (flush, None),
    };
    let (doubt_since, new) = (Some(carried.doubt_since), Underway::new(flush, 0));
    let underway = Underway { rejected, makeup, division, doubt_since, ..new };
    pending.set_underway(Underway { weight: underway.weigh(), ..underway });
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
