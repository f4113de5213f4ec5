//! Takes the updates of rejected flushes back from the history.
//!
//! A flush holds its record's updates from one seal to the next. History can have holes, so they
//! count only if they merge into the very patch that was sealed.

use std::{collections::HashMap, ops::ControlFlow};

use coalescer_model::{Asker, FlushId, Millis, Patch, RecordId, Result};

use crate::{
    division::{Kind, Piece, Stretch, Tag, Whole, can_follow, digest},
    journal::{Entry, History, Offset, Updates},
    records::{Open, Slot},
};

pub(crate) struct Wanted {
    pub slot: Slot,
    pub record: RecordId,
    pub whole: Whole,
    /// How many updates the whole has.
    pub updates: u32,
    pub stretch: Stretch,
}

/// One pass over the history, for all the records that wait.
pub struct Recall {
    pub(crate) from: Offset,
    pub(crate) wanted: Vec<Wanted>,
    /// A record's updates come one by one up to this weight, and the rest in two halves.
    pub(crate) most_weight: u64,
}

/// For each record in turn, its pieces, unless its history is gone.
pub struct Recalled(pub(crate) Vec<Option<Vec<Piece>>>);

/// What one record has gathered since its last seal.
#[derive(Default)]
struct Gathered {
    merged: Open,
    updates: u32,
    is_broken: bool,
    pieces: Vec<Piece>,
    weight: u64,
    /// How many updates a piece takes, once single ones weigh too much.
    half: Option<u32>,
    /// It is the wanted flush, of which questions may yet be withdrawn.
    is_sealed: bool,
}

struct Search<'a> {
    recall: &'a Recall,
    /// With their places among the wanted.
    open: HashMap<&'a RecordId, (usize, Gathered), foldhash::fast::RandomState>,
    found: Vec<Option<Vec<Piece>>>,
}

impl Recall {
    /// It blocks, and needs no lock.
    pub fn run(&self, history: &dyn History) -> Result<Recalled> {
        let open = self.wanted.iter().enumerate();
        let open = open.map(|(place, it)| (&it.record, (place, Gathered::default()))).collect();
        let mut search = Search { recall: self, open, found: vec![None; self.wanted.len()] };
        history.read(self.from, &mut |_, group| search.group(group))?;
        self.wanted.iter().for_each(|it| search.compare(&it.record));
        Ok(Recalled(search.found))
    }
}

impl Search<'_> {
    fn group(&mut self, group: &[u8]) -> ControlFlow<()> {
        let mut time = 0;
        for entry in Entry::all_in(group) {
            match entry {
                Entry::Clock { now, .. } => time = now,
                Entry::Update(record, patch) => self.add(&record, Updates::One(patch, None), time),
                Entry::Updates(record, updates) => self.add(&record, updates, time),
                Entry::Seal(record, id) => self.seal(&record, id),
                Entry::Withdrawn(record, asker) => self.withdraw(&record, asker),
                Entry::Step(record, ..) => self.compare(&record),
                _ => {}
            }
        }
        if self.open.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    #[inline]
    fn add(&mut self, record: &RecordId, updates: Updates<'_>, time: Millis) {
        let Some((place, gathered)) = self.open.get_mut(record).filter(|it| !it.1.is_sealed) else {
            return;
        };
        let wanted = &self.recall.wanted[*place];
        let end = wanted.updates.saturating_sub(wanted.stretch.later);
        let range = end.saturating_sub(wanted.stretch.updates)..end;
        let mut index = gathered.updates;
        gathered.updates = index.saturating_add(updates.count());
        if gathered.is_broken || gathered.updates > wanted.updates {
            return;
        }
        if index < range.end && gathered.updates > range.start {
            updates.each(|patch, tag| {
                if range.contains(&index) {
                    if gathered.weight >= self.recall.most_weight {
                        gathered.half.get_or_insert((range.end - index).div_ceil(2));
                    }
                    gathered.keep(patch, tag, wanted.updates - index - 1, time);
                }
                index += 1;
            });
        }
        let (patch, _) = updates.merged(time);
        gathered.is_broken = !gathered.merged.has_counter_of(&patch)
            && !can_follow(&gathered.merged.patch(), &patch, time);
        if !gathered.is_broken {
            gathered.merged.merge(patch, time);
        }
    }

    fn seal(&mut self, record: &RecordId, id: FlushId) {
        let Some((place, gathered)) = self.open.get_mut(record) else { return };
        let wanted = &self.recall.wanted[*place];
        if id != wanted.whole.id {
            return *gathered = Gathered::default();
        }
        gathered.is_sealed = true;
        gathered.is_broken |= gathered.updates != wanted.updates;
        self.compare(record);
    }

    fn withdraw(&mut self, record: &RecordId, asker: Asker) {
        let Some((_, gathered)) = self.open.get_mut(record) else { return };
        if gathered.merged.withdraw(asker) {
            gathered.pieces.iter_mut().any(|piece| piece.patch.withdraw(asker));
        }
    }

    /// Ends the search for a sealed record, unless a withdrawal may still explain a difference.
    fn compare(&mut self, record: &RecordId) {
        let Some((place, gathered)) = self.open.get_mut(record).filter(|it| it.1.is_sealed) else {
            return;
        };
        let wanted = self.recall.wanted[*place].whole.digest;
        if !gathered.is_broken && digest(&gathered.merged.patch()) == wanted {
            self.found[*place] =
                Some(std::mem::take(&mut gathered.pieces)).filter(|it| !it.is_empty());
        } else if !gathered.is_broken && gathered.merged.asks() {
            return;
        }
        self.open.remove(record);
    }
}

impl Gathered {
    /// `later` is how many updates of the flush follow this one.
    fn keep(&mut self, patch: &Patch, tag: Option<Tag>, later: u32, time: Millis) {
        let merged = self.merged.patch();
        let has_room = |last: &&mut Piece| {
            // What comes after an expiry starts anew, whatever the store makes of the rest.
            let has_expired = |at| merged.is_expired(at) || merged.has_lapsed(at);
            self.half.is_some_and(|half| last.stretch.updates < half)
                && has_expired(last.time) == has_expired(time)
                && can_follow(&last.patch, patch, time)
        };
        if let Some(last) = self.pieces.last_mut().filter(has_room) {
            last.patch.merge(patch.clone(), time);
            last.stretch = Stretch { later, updates: last.stretch.updates + 1 };
            last.kind = Kind::Merged;
            return;
        }
        let stretch = Stretch { later, updates: 1 };
        let piece = Piece { patch: patch.clone(), time, stretch, kind: Kind::Update(tag) };
        self.weight += piece.weight();
        self.pieces.push(piece);
    }
}
