//! Reads that share one trip to the store, and hot records kept between trips.
//!
//! What is kept is the store's side alone. Each flush that lands is applied to it and added to its
//! fence before the core hears of it. So to a reader it is just as a read of the store would be.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::watch;

use crate::{
    Result,
    config::Reads,
    engine::core::{Micros, Now, Settings, micros},
    model::{Answer, Flush, Outcome, RecordId},
    sink::Snapshot,
};

/// An entry and its fence, besides the record.
const ENTRY_BYTES: u64 = 256;
/// What one more flush adds to a fence.
const RANGE_BYTES: u64 = 16;

/// The end of a shared read: the snapshot, or `None` if the read must start over.
pub type Ended = Option<Result<Option<Arc<Snapshot>>>>;

pub enum Lookup {
    Held(Arc<Snapshot>),
    /// Wait for the shared read. With a sender, make it first, and end it with [`Cache::finish`].
    Wait(watch::Receiver<Ended>, Option<watch::Sender<Ended>>),
}

#[derive(Default)]
struct Entry {
    held: Option<Held>,
    reading: Option<Reading>,
    is_hot: bool,
    /// Since the last refresh.
    reads: u32,
}

struct Held {
    snapshot: Arc<Snapshot>,
    read_at: Micros,
    weight: u64,
}

struct Reading {
    result: watch::Receiver<Ended>,
    started: Micros,
    /// The flushes that have landed meanwhile, or `None` once a rejection has got in between.
    landed: Option<Vec<Flush>>,
}

pub struct Cache {
    settings: Reads,
    entries: HashMap<RecordId, Entry, foldhash::fast::RandomState>,
    weight: u64,
}

/// Says whether the snapshot still stands for the store.
fn catch_up(snapshot: &mut Snapshot, flush: &Flush, settings: &Settings, now: Now) -> bool {
    if snapshot.fence.covers(flush.id()) {
        return true;
    }
    snapshot.fence.insert(flush, Answer::default());
    let creates = settings.rules(&flush.record().table).on_missing.may_create();
    flush.patch().is_empty()
        || snapshot.is_missing() && !creates
        || (creates || !flush.patch().delete) && snapshot.apply(flush.patch(), now.wall).is_ok()
}

impl Entry {
    fn begin_reading(&mut self, now: Now) -> watch::Sender<Ended> {
        let (sender, result) = watch::channel(None);
        self.reading = Some(Reading { result, started: now.steady, landed: Some(Vec::new()) });
        sender
    }
}

impl Cache {
    pub fn new(settings: &Reads) -> Self {
        Self { settings: settings.clone(), entries: HashMap::default(), weight: 0 }
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// `rate` is the record's reads a second.
    pub fn look_up(&mut self, record: &RecordId, rate: f64, now: Now) -> Lookup {
        let entry = self.entries.entry(record.clone()).or_default();
        entry.reads = entry.reads.saturating_add(1);
        entry.is_hot |= self.settings.cache > 0 && rate >= self.settings.cache_rate;
        let oldest = now.steady.saturating_sub(2 * micros(self.settings.refresh));
        if let Some(held) = entry.held.as_ref().filter(|held| held.read_at >= oldest) {
            return Lookup::Held(held.snapshot.clone());
        }
        if let Some(reading) = &entry.reading {
            return Lookup::Wait(reading.result.clone(), None);
        }
        let sender = entry.begin_reading(now);
        Lookup::Wait(sender.subscribe(), Some(sender))
    }

    /// Takes what the store gave, with its weight, and brings it up to date. `None` is for a read
    /// that failed or must start over.
    pub fn finish(
        &mut self,
        record: &RecordId,
        read: Option<(Snapshot, u64)>,
        settings: &Settings,
        now: Now,
    ) -> Option<Arc<Snapshot>> {
        let mut entry = self.entries.remove(record)?;
        let Reading { started, landed, .. } = entry.reading.take()?;
        let current = read.zip(landed).and_then(|((mut snapshot, weight), landed)| {
            let is_whole = landed.iter().all(|flush| catch_up(&mut snapshot, flush, settings, now));
            is_whole.then(|| (Arc::new(snapshot), weight + ENTRY_BYTES + record.weight() as u64))
        });
        if let Some((snapshot, weight)) = &current {
            self.weight -= entry.held.take().map_or(0, |held| held.weight);
            if entry.is_hot && self.weight + weight <= self.settings.cache {
                self.weight += weight;
                entry.held =
                    Some(Held { snapshot: snapshot.clone(), read_at: started, weight: *weight });
            }
        }
        if entry.held.is_some() {
            self.entries.insert(record.clone(), entry);
        }
        Some(current?.0)
    }

    #[inline]
    pub fn answered(&mut self, flush: &Flush, outcome: &Outcome, settings: &Settings, now: Now) {
        match outcome {
            // The store may deny what this side of it would grant.
            Outcome::Answered(answer)
                if self.entries.contains_key(flush.record())
                    && flush.patch().was_unexpected(answer) =>
            {
                self.discard(flush.record())
            }
            Outcome::Applied | Outcome::Answered(_) => self.landed(flush, settings, now),
            Outcome::Rejected(_) | Outcome::Conflict(_) | Outcome::TooLate => {
                self.discard(flush.record())
            }
            _ => {}
        }
    }

    fn landed(&mut self, flush: &Flush, settings: &Settings, now: Now) {
        let Some(entry) = self.entries.get_mut(flush.record()) else { return };
        if let Some(Reading { landed: Some(landed), .. }) = &mut entry.reading {
            landed.push(flush.clone());
        }
        let Some(held) = &mut entry.held else { return };
        // Weighing the record anew would take as long as it is large. The next refresh does.
        let growth = flush.patch().weight() as u64 + RANGE_BYTES;
        held.weight += growth;
        self.weight += growth;
        if self.weight > self.settings.cache
            || !catch_up(Arc::make_mut(&mut held.snapshot), flush, settings, now)
        {
            self.discard(flush.record());
        }
    }

    #[cfg(feature = "resp")]
    pub fn holds(&self, record: &RecordId) -> bool {
        self.entries.get(record).is_some_and(|entry| entry.held.is_some())
    }

    #[cfg(feature = "resp")]
    pub fn discard_all(&mut self) {
        Vec::from_iter(self.entries.keys().cloned()).iter().for_each(|record| self.discard(record));
    }

    pub fn discard(&mut self, record: &RecordId) {
        let Some(entry) = self.entries.get_mut(record) else { return };
        self.weight -= entry.held.take().map_or(0, |held| held.weight);
        match &mut entry.reading {
            Some(reading) => reading.landed = None,
            None => drop(self.entries.remove(record)),
        }
    }

    /// Lets go of the records that have cooled, and begins a read of the others that are due.
    pub fn refreshes(&mut self, now: Now) -> Vec<(RecordId, watch::Sender<Ended>)> {
        let period = micros(self.settings.refresh);
        let enough =
            (self.settings.cache_rate * self.settings.refresh.as_secs_f64() / 2.0).max(1.0);
        let mut due = Vec::new();
        self.entries.retain(|record, entry| {
            let is_due =
                |held: &&Held| held.read_at + period <= now.steady && entry.reading.is_none();
            let Some(weight) = entry.held.as_ref().filter(is_due).map(|held| held.weight) else {
                return true;
            };
            let is_wanted = f64::from(std::mem::take(&mut entry.reads)) >= enough;
            if is_wanted {
                due.push((record.clone(), entry.begin_reading(now)));
            } else {
                self.weight -= weight;
            }
            is_wanted
        });
        due
    }
}
