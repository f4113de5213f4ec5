//! Lets calls merge their updates side by side, without the core's lock.
//!
//! The core lends its records out, each partition under a lock of its own. A call enters at the
//! first while it holds the core's lock, and then visits them all in order. It takes the next lock
//! before it lets go of the last, so no call overtakes another. So every record sees the calls in
//! the order of their entry, and they leave in that order too.
//!
//! Every other step first has the core *join*: take the partitions back in the same order, which
//! waits for the calls under way, and stage what they have left behind. The journal's thread does
//! too, so a call is in the group that was open at its entry, and journal order is merge order.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use coalescer_model::{Error, ErrorKind, Ranges, Text};

use crate::{
    Now, Origin,
    division::Makeup,
    duplicates::MAX_RANGES,
    records::{PARTITIONS, Partition, Pending, RecordHash, Slot, WARMED, warm_open},
    shares::Share,
    submission::{Item, Submission},
};

/// That of a new record, until the core has joined.
pub const NO_SHARE: Share = Share::MAX;

/// Its lock has a cache line to itself, and is the standard library's, which tells of a panic.
#[derive(Default)]
#[repr(align(128))]
struct Guarded(Mutex<Partition>);

#[derive(Default)]
pub struct Partitions {
    all: [Guarded; PARTITIONS],
    passed: parking_lot::Mutex<Vec<Passed>>,
}

/// What a call can work out before it enters.
pub struct Route {
    /// The places of its items, by partition.
    places: Vec<u32>,
    starts: [usize; PARTITIONS + 1],
    pub(crate) passed: Passed,
}

/// What a call leaves for the core to stage.
#[derive(Default)]
pub struct Passed {
    pub now: Now,
    pub caller: Text,
    /// Its producer, and the numbers that are accepted.
    pub numbers: Option<(Arc<Origin>, Ranges)>,
    pub entries: Vec<u8>,
    pub updates: u64,
    /// By item, the record whose window it has opened.
    pub opened: Vec<Option<Slot>>,
    /// What the records that have a share have grown by.
    pub growth: Vec<(Share, i64)>,
}

/// A call that has entered. No other gets past it until it has [run](Self::run).
#[must_use]
pub struct Passage<'a> {
    partitions: &'a Partitions,
    partition: MutexGuard<'a, Partition>,
    route: Route,
    /// A record that would weigh this much is left to the core.
    large: u64,
}

impl Partitions {
    /// After a panic in a merge, the next join stops the engine.
    fn lock(&self, number: usize) -> MutexGuard<'_, Partition> {
        self.all[number].0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Trades the core's partitions for those that are here, and takes what calls have left.
    pub(crate) fn trade(&self, own: &mut [Partition; PARTITIONS]) -> Vec<Passed> {
        for (number, own) in own.iter_mut().enumerate() {
            std::mem::swap(own, &mut self.lock(number));
        }
        assert!(!self.all.iter().any(|it| it.0.is_poisoned()), "a panic broke off a merge");
        std::mem::take(&mut self.passed.lock())
    }

    pub(crate) fn enter(&self, route: Route, large: u64) -> Passage<'_> {
        Passage { partitions: self, partition: self.lock(0), route, large }
    }

    /// Whether some thread holds each at this instant.
    pub fn are_locked(&self) -> impl Iterator<Item = bool> {
        self.all.iter().map(|it| it.0.try_lock().is_err())
    }
}

impl Route {
    /// `None` unless all of the call's updates only change fields, and each can fare by itself.
    pub fn of(submission: &Submission, now: Now) -> Option<Self> {
        let Submission { terms, waiting: items, .. } = submission;
        let is_whole = terms.is_atomic || terms.waits_whole || terms.key.is_some();
        // Each update that is left leaves a gap in the numbers, and only so many gaps are kept.
        let is_long = terms.origin.is_some() && submission.results.len() > MAX_RANGES;
        let is_sound = !items.is_empty() && submission.results.iter().all(Result::is_ok);
        submission.plain_bytes.filter(|_| !is_whole && !is_long && is_sound)?;
        let mut starts = [0; PARTITIONS + 1];
        items.iter().for_each(|item| starts[item.hash.partition()] += 1);
        (0..PARTITIONS).for_each(|number| starts[number + 1] += starts[number]);
        let mut places = vec![0; items.len()];
        for (place, item) in items.iter().enumerate().rev() {
            let start = &mut starts[item.hash.partition()];
            *start -= 1;
            places[*start] = place as u32;
        }
        let numbers =
            terms.origin.as_ref().map(|it| (it.without_numbers().into(), submission.numbers()));
        let passed = Passed {
            now,
            caller: terms.caller.clone(),
            numbers,
            updates: submission.results.len() as u64,
            opened: vec![None; items.len()],
            growth: Vec::with_capacity(1),
            ..Passed::default()
        };
        Some(Self { places, starts, passed })
    }

    fn span(&self, partition: usize) -> Range<usize> {
        self.starts[partition]..self.starts[partition + 1]
    }
}

impl Passage<'_> {
    /// Updates that need a closer look stay in the submission, as if a cap had held them back.
    pub fn run(self, submission: &mut Submission) {
        let Self { partitions, mut partition, mut route, large } = self;
        let (items, mut left) = (&mut submission.waiting, Left::default());
        for number in 0..PARTITIONS {
            if number > 0 {
                partition = partitions.lock(number);
            }
            let span = route.span(number);
            for places in route.places[span].chunks(WARMED) {
                if partition.outgrows_cache() {
                    let hashes = places.iter().map(|&place| items[place as usize].hash);
                    warm_open(hashes, |_| &partition);
                }
                for &place in places {
                    let (item, passed) = (&mut items[place as usize], &mut route.passed);
                    match left.lacks(item).and_then(|()| merge(&mut partition, item, large, passed))
                    {
                        Some(opened) => passed.opened[place as usize] = opened,
                        None => left.add(item, place),
                    }
                }
            }
        }
        let mut passed = route.passed;
        let is_whole = left.places.is_empty();
        match is_whole {
            true => passed.entries = submission.take_entries(),
            false => left.hold_back(submission, &mut passed),
        }
        partitions.passed.lock().push(passed);
        drop(partition);
        if is_whole {
            submission.waiting.clear();
        }
    }
}

/// Gives `None` where it has changed nothing, and else the slot if it has opened a window.
#[inline]
fn merge(
    partition: &mut Partition,
    item: &mut Item,
    large: u64,
    passed: &mut Passed,
) -> Option<Option<Slot>> {
    let (record, now) = (&item.update.record, passed.now.wall);
    item.is_slight(0, large).then_some(())?;
    let slot = partition
        .find(item.hash, record)
        .unwrap_or_else(|| partition.insert(Pending::new(record.clone(), item.hash, NO_SHARE)));
    let pending = partition.get_mut(slot)?;
    let (growth, opened) = if pending.has_open() {
        (item.merge_into(pending, large, now)?, None)
    } else {
        let patch = &mut item.update.patch;
        let makeup = Makeup::of_new(patch, item.updates, None);
        (pending.merge(std::mem::take(patch), makeup, now), Some(slot))
    };
    if growth != 0 && pending.share != NO_SHARE {
        match passed.growth.last_mut() {
            Some((share, sum)) if *share == pending.share => *sum += growth,
            _ => passed.growth.push((pending.share, growth)),
        }
    }
    Some(opened)
}

/// The items that have not merged. A record's later ones stay behind them, which keeps their order.
#[derive(Default)]
struct Left {
    places: Vec<u32>,
    records: BTreeSet<RecordHash>,
}

impl Left {
    #[inline]
    fn lacks(&self, item: &Item) -> Option<()> {
        (self.places.is_empty() || !self.records.contains(&item.hash)).then_some(())
    }

    fn add(&mut self, item: &Item, place: u32) {
        self.places.push(place);
        self.records.insert(item.hash);
    }

    /// Takes them out of what the call leaves for the journal, and all others out of the call.
    fn hold_back(mut self, submission: &mut Submission, passed: &mut Passed) {
        self.places.sort_unstable();
        let error = Error::new(ErrorKind::BufferFull, "the update is yet to be judged");
        for (place, item) in (0..).zip(std::mem::take(&mut submission.waiting)) {
            if self.places.binary_search(&place).is_ok() {
                passed.updates -= u64::from(item.updates);
                submission.results[item.index] = Err(error.clone());
                submission.waiting.push(item);
            } else {
                passed.entries.extend_from_slice(submission.entries(&item));
            }
        }
        submission.copy_results();
        passed.numbers.iter_mut().for_each(|(_, accepted)| *accepted = submission.numbers());
    }
}
