//! Reads that share one trip to the store, and hot records kept between trips.
//!
//! What is kept is the store's side alone. Each flush that lands is applied to it, unless its
//! fence shows that flush already, so this instance's own writes are never hidden or doubled.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::watch;

use super::{Buffer, Capture, Micros, Now, Settings, micros};
use crate::{
    Result,
    config::OnMissing,
    model::{Flush, Record, RecordId},
    sink::Snapshot,
};

/// The end of a shared read: the record, or `None` if the read must start over.
type Shared = Option<Result<Option<Arc<Record>>>>;

pub enum Lookup {
    /// Read the store, and lay this over it.
    Alone(Capture),
    /// Lay the capture over the snapshot.
    Held(Arc<Snapshot>, Capture),
    /// Wait for the shared read. With a lead, start it first.
    Wait(watch::Receiver<Shared>, Option<Lead>),
}

/// A store read that others wait for. End it with [`Buffer::finish_read`].
pub struct Lead {
    pub record: RecordId,
    pub writers: Vec<u64>,
    pub result: watch::Sender<Shared>,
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
    result: watch::Receiver<Shared>,
    started: Micros,
    /// The flushes that have landed meanwhile, or `None` once a rejection has got in between.
    landed: Option<Vec<Flush>>,
}

#[derive(Default)]
pub struct Cache {
    entries: HashMap<RecordId, Entry, foldhash::fast::RandomState>,
    weight: u64,
}

/// Says whether the snapshot still stands for the store.
fn catch_up(snapshot: &mut Snapshot, flush: &Flush, settings: &Settings, now: Now) -> bool {
    let creates = settings.rules(&flush.record().table).on_missing == OnMissing::Create;
    snapshot.fence.covers(flush.id())
        || snapshot.is_missing() && !creates
        || (creates || !flush.patch().delete) && snapshot.apply(flush.patch(), now.wall).is_ok()
}

impl Cache {
    pub fn weight(&self) -> u64 {
        self.weight
    }

    #[inline]
    pub fn landed(&mut self, flush: &Flush, settings: &Settings, now: Now) {
        let Some(entry) = self.entries.get_mut(flush.record()) else { return };
        if let Some(Reading { landed: Some(landed), .. }) = &mut entry.reading {
            landed.push(flush.clone());
        }
        let Some(held) = &mut entry.held else { return };
        // Weighing the record anew would take as long as it is large. The next refresh does.
        let growth = flush.patch().weight() as u64;
        (held.weight, self.weight) = (held.weight + growth, self.weight + growth);
        if self.weight > settings.reads.cache
            || !catch_up(Arc::make_mut(&mut held.snapshot), flush, settings, now)
        {
            self.spoil(flush.record());
        }
    }

    pub fn spoil(&mut self, record: &RecordId) {
        let Some(entry) = self.entries.get_mut(record) else { return };
        self.weight -= entry.held.take().map_or(0, |held| held.weight);
        match &mut entry.reading {
            Some(reading) => reading.landed = None,
            None => drop(self.entries.remove(record)),
        }
    }
}

impl Buffer {
    pub fn look_up(&mut self, record: &RecordId, is_fresh: bool, now: Now) -> Lookup {
        let (rate, reads) = (self.detector.read(record, now.steady), &self.settings.reads);
        self.stats.reads += 1;
        if is_fresh || !reads.share && reads.cache == 0 {
            self.stats.store_reads += 1;
            return Lookup::Alone(self.capture(record));
        }
        let entry = self.cache.entries.entry(record.clone()).or_default();
        entry.reads = entry.reads.saturating_add(1);
        entry.is_hot |= reads.cache > 0 && rate >= reads.cache_rate;
        let oldest = now.steady.saturating_sub(2 * micros(reads.refresh));
        if let Some(held) = entry.held.as_ref().filter(|held| held.read_at >= oldest) {
            return Lookup::Held(held.snapshot.clone(), self.capture(record));
        }
        if let Some(reading) = &entry.reading {
            return Lookup::Wait(reading.result.clone(), None);
        }
        let lead = self.lead(record.clone(), now);
        Lookup::Wait(lead.result.subscribe(), Some(lead))
    }

    fn lead(&mut self, record: RecordId, now: Now) -> Lead {
        self.stats.store_reads += 1;
        let (sender, result) = watch::channel(None);
        let reading = Reading { result, started: now.steady, landed: Some(Vec::new()) };
        self.cache.entries.entry(record.clone()).or_default().reading = Some(reading);
        Lead { writers: self.writers(&record), record, result: sender }
    }

    /// Takes what the store gave, with its weight. Returns what to lay over what, unless the read
    /// failed or must start over.
    pub fn finish_read(
        &mut self,
        record: &RecordId,
        read: Option<(Snapshot, u64)>,
        now: Now,
    ) -> Option<(Arc<Snapshot>, Capture)> {
        let Cache { entries, weight: total } = &mut self.cache;
        let mut entry = entries.remove(record)?;
        let Reading { started, landed, .. } = entry.reading.take()?;
        let current = read.zip(landed).and_then(|((mut snapshot, weight), landed)| {
            let is_whole =
                landed.iter().all(|flush| catch_up(&mut snapshot, flush, &self.settings, now));
            is_whole.then(|| (Arc::new(snapshot), weight + 256 + record.weight() as u64))
        });
        if let Some((snapshot, weight)) = &current {
            *total -= entry.held.take().map_or(0, |held| held.weight);
            if entry.is_hot && *total + weight <= self.settings.reads.cache {
                *total += weight;
                entry.held =
                    Some(Held { snapshot: snapshot.clone(), read_at: started, weight: *weight });
            }
        }
        if entry.held.is_some() {
            entries.insert(record.clone(), entry);
        }
        Some((current?.0, self.capture(record)))
    }

    /// Lets go of the records that have cooled, and starts a read of the others that are due.
    pub fn refreshes(&mut self, now: Now) -> Vec<Lead> {
        let reads = &self.settings.reads;
        let (period, enough) =
            (micros(reads.refresh), reads.cache_rate * reads.refresh.as_secs_f64() / 2.0);
        let (mut due, mut cooled) = (Vec::new(), Vec::new());
        for (record, entry) in self.cache.entries.iter_mut().filter(|(_, it)| it.reading.is_none())
        {
            if entry.held.as_ref().is_some_and(|held| held.read_at + period <= now.steady) {
                let is_wanted = f64::from(std::mem::take(&mut entry.reads)) >= enough.max(1.0);
                (if is_wanted { &mut due } else { &mut cooled }).push(record.clone());
            }
        }
        cooled.iter().for_each(|record| self.cache.spoil(record));
        due.into_iter().map(|record| self.lead(record, now)).collect()
    }
}
