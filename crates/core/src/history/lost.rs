//! Makes the flushes that a store has lost again from the history.

use std::{
    collections::{BTreeSet, HashMap},
    ops::ControlFlow,
};

use coalescer_model::{Asker, Flush, FlushId, Millis, Patch, RecordId, Result, Timing};

use crate::{
    division::can_follow,
    fences::{Flushes, LONGEST_REPAIR, Loss},
    journal::{CarriedFlush, Entry, Fate, History, Offset, Updates},
    records::{Pending, RecordHash},
};

/// A loss, and where its flushes lie.
#[derive(Clone, Debug)]
pub struct Trace {
    pub loss: Loss,
    /// At a checkpoint that ends before the first of them.
    from: Offset,
    /// When the first and the last that the history has were stored.
    pub span: Option<(Millis, Millis)>,
    is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Repeat,
    /// A repeat could be wrong, for this reason.
    Letters(&'static str),
    /// Somebody has emptied the store, or removed the fence.
    Nothing,
}

fn contains(flushes: &Flushes, id: FlushId) -> bool {
    flushes.get(&id.writer).is_some_and(|it| it.contains(id.sequence))
}

impl Trace {
    /// Searches from the newest span back. `starts` are the spans' offsets, in order. It blocks.
    pub fn find(loss: Loss, starts: &[Offset], history: &dyn History) -> Result<Self> {
        let mut left = loss.flushes.clone();
        let mut trace = Self { loss, from: 0, span: None, is_complete: false };
        let mut end = Offset::MAX;
        for (place, &start) in starts.iter().enumerate().rev() {
            if left.is_empty() || trace.remedy() == Remedy::Nothing {
                break;
            }
            history.read(start, &mut |offset, group| {
                if offset >= end {
                    return ControlFlow::Break(());
                }
                for entry in Entry::all_in(group) {
                    let Entry::Fenced(confirmed) = entry else { continue };
                    for it in confirmed {
                        let Some(lost) = left.get_mut(&it.writer) else { continue };
                        let rest = lost.without(&it.sequences);
                        if rest != *lost {
                            let (first, last) = trace.span.unwrap_or((it.last, it.last));
                            trace.span = Some((first.min(it.last), last.max(it.last)));
                            *lost = rest;
                        }
                    }
                }
                ControlFlow::Continue(())
            })?;
            left.retain(|_, lost| !lost.is_empty());
            (end, trace.from) = (start, starts[place.saturating_sub(1)]);
        }
        trace.is_complete = left.is_empty();
        Ok(trace)
    }

    pub fn remedy(&self) -> Remedy {
        let Loss { server, is_same_server, is_wiped, whole_until, .. } = self.loss;
        let is_short = self.span.is_some_and(|(first, _)| whole_until - first < LONGEST_REPAIR);
        Remedy::Letters(match () {
            () if is_same_server && is_wiped => return Remedy::Nothing,
            () if is_same_server => "its server is the same, so somebody may have restored it",
            () if !server.is_known => "its server does not tell whether it has restarted",
            () if server.may_evict => "it may have evicted the fence and kept the data",
            () if !self.is_complete => "the history does not reach back to the first of them",
            () if !is_short => "it has gone back over five minutes, which somebody may have meant",
            () => return Remedy::Repeat,
        })
    }

    /// Gives each lost flush in the order in which they ended, as the store applied it: without
    /// questions, and empty if it changed nothing. It blocks.
    pub fn flushes(
        &self,
        history: &dyn History,
        visit: &mut dyn FnMut(Flush) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut reader = Reader {
            lost: &self.loss.flushes,
            records: HashMap::default(),
            time: 0,
            seals: None,
            has_begun_checkpoint: false,
            is_whole: false,
        };
        history.read(self.from, &mut |_, group| {
            Entry::all_in(group).filter_map(|entry| reader.entry(entry)).try_for_each(&mut *visit)
        })
    }
}

struct Sealed {
    id: FlushId,
    patch: Patch,
    timing: Timing,
    cancel: Option<FlushId>,
    denied: BTreeSet<Asker>,
    is_missing: bool,
}

impl Sealed {
    fn new(id: FlushId, patch: Patch, timing: Timing, cancel: Option<FlushId>) -> Self {
        Self { id, patch, timing, cancel, denied: BTreeSet::new(), is_missing: false }
    }

    fn carried((flush, timing): (CarriedFlush<'_>, Timing)) -> Self {
        Self::new(flush.id, flush.patch.into_owned(), timing, flush.rejected.map(|(_, id)| id))
    }
}

/// Follows what each record had pending, as a replay does.
struct Reader<'a> {
    lost: &'a Flushes,
    records: HashMap<RecordId, (Pending, Option<Sealed>), foldhash::fast::RandomState>,
    time: Millis,
    seals: Option<u64>,
    has_begun_checkpoint: bool,
    /// A whole checkpoint has been read, and no hole since.
    is_whole: bool,
}

impl Reader<'_> {
    fn entry(&mut self, entry: Entry<'static>) -> Option<Flush> {
        match entry {
            Entry::Clock { now, seals } => {
                if self.seals.replace(seals) != Some(seals) {
                    self.records.clear();
                    (self.has_begun_checkpoint, self.is_whole) = (false, false);
                }
                self.time = now;
            }
            Entry::CheckpointBegin { .. } => self.has_begun_checkpoint = true,
            Entry::CheckpointEnd => self.is_whole = self.has_begun_checkpoint,
            Entry::Update(record, patch) => {
                self.merge(record.into_owned(), Updates::One(patch, None))
            }
            Entry::Updates(record, updates) => self.merge(record.into_owned(), updates),
            Entry::Carry(carried) => {
                let (it, (timing, of_flush)) = *carried;
                let (pending, sealed) = self.state(it.record.into_owned());
                (pending.open, pending.accepted) = (it.open.into_owned().into(), timing.accepted);
                pending.set_ending(timing.ending);
                *sealed = it.flush.map(|(flush, _)| flush).zip(of_flush).map(Sealed::carried);
            }
            Entry::Ending(record, ending) => {
                self.records.get_mut(&*record)?.0.set_ending(ending);
            }
            Entry::Withdrawn(record, asker) => {
                let (pending, sealed) = self.records.get_mut(&*record)?;
                if !sealed.as_mut().is_some_and(|it| it.patch.withdraw(asker)) {
                    pending.withdraw(asker);
                }
            }
            Entry::Seal(record, id) => {
                self.seals = self.seals.map(|seals| seals + 1);
                let (pending, sealed) = self.state(record.into_owned());
                let (patch, timing) = pending.take_open();
                *sealed = Some(Sealed::new(id, patch, timing, None));
            }
            Entry::Denied(record, askers) => self.sealed(&record)?.denied.extend(askers),
            Entry::Unstored(record, _, Fate::Missing) => self.sealed(&record)?.is_missing = true,
            Entry::Step(record, flush, _) => {
                self.seals = self.seals.map(|seals| seals + 1);
                let (id, state) = (flush.0.id, self.state(record.clone().into_owned()));
                let ended = state.1.replace(Sealed::carried(*flush)).filter(|it| it.id != id);
                return self.ended(record.into_owned(), ended?);
            }
            Entry::Settled(record, _) => {
                let (pending, sealed) = self.records.get_mut(&*record)?;
                let ended = sealed.take();
                if !pending.has_open() {
                    self.records.remove(&*record);
                }
                return self.ended(record.into_owned(), ended?);
            }
            _ => {}
        }
        None
    }

    fn state(&mut self, record: RecordId) -> &mut (Pending, Option<Sealed>) {
        let new = |id: &RecordId| (Pending::new(id.clone(), RecordHash::of(id), 0), None);
        self.records.entry(record).or_insert_with_key(new)
    }

    fn sealed(&mut self, record: &RecordId) -> Option<&mut Sealed> {
        self.records.get_mut(record)?.1.as_mut()
    }

    fn merge(&mut self, record: RecordId, updates: Updates<'_>) {
        let time = self.time;
        let ((pending, _), (patch, makeup)) = (self.state(record), updates.merged(time));
        if can_follow(&pending.open.patch(), &patch, time) {
            pending.merge(patch, makeup, time);
        }
    }

    fn ended(&self, record: RecordId, sealed: Sealed) -> Option<Flush> {
        let Sealed { id, patch, timing, cancel, denied, is_missing } = sealed;
        if !self.is_whole || !contains(self.lost, id) {
            return None;
        }
        if let Some(cancel) = cancel.filter(|&cancel| contains(self.lost, cancel)) {
            return Some(Flush::cancelling(cancel, &Flush::new(id, record, patch)));
        }
        let applied = patch.granting(|question| !denied.contains(&question.asker)).ok()?;
        let applied = match is_missing {
            true if applied.delete => Patch::deletion(),
            true => Patch::default(),
            false => applied,
        };
        Some(Flush::sealed(id, record, applied, [].into(), timing))
    }
}
