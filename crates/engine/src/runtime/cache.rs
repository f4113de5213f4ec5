//! Reads that share one trip to the store, and hot records kept between trips.
//!
//! What is kept is the store's side alone. Each flush that lands is applied to it and added to its
//! fence before the core hears of it. So to a reader it is just as a read of the store would be.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use coalescer_core::{
    Now, RecordHash, Settings, Stats,
    account::{Holder, Reserved},
    cache::{Cache, Held, Read},
    micros,
    overlay::lay,
};
use coalescer_model::{Answer, Flush, Outcome, RecordId, Result, config, sink::Snapshot};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

/// An entry and its fence, besides the record.
const ENTRY_BYTES: u64 = 256;
/// What one more flush adds to a fence.
const RANGE_BYTES: u64 = 16;

/// The end of a shared read: the snapshot, or `None` if the read must start over.
pub type Ended = Option<Result<Option<Arc<Snapshot>>>>;

pub enum Lookup {
    Held(Arc<Snapshot>),
    /// Wait for the shared read. With a sender, make it first, and end it with [`SharedReads::finish`].
    Wait(watch::Receiver<Ended>, Option<watch::Sender<Ended>>),
}

/// Those who wait for one read.
pub struct Readers {
    result: watch::Receiver<Ended>,
    count: u32,
    is_hot: bool,
}

pub struct SharedReads {
    settings: config::Reads,
    held: Reserved,
    pub cache: Cache<Arc<Snapshot>, Readers>,
}

/// Says whether the snapshot still stands for the store.
fn catch_up(snapshot: &mut Snapshot, flush: &Flush, settings: &Settings, now: Now) -> bool {
    if snapshot.fence.covers(flush.id()) {
        return true;
    }
    snapshot.fence.insert(flush, Answer::default());
    let creates = settings.rules(&flush.record().table).on_missing.may_create();
    // Only the application can bring such a row back, and no flush would tell of that.
    let is_gone = !creates && flush.patch().delete && !snapshot.is_missing();
    flush.patch().is_empty() || !is_gone && lay(snapshot, flush.patch(), creates, now.wall).is_ok()
}

impl SharedReads {
    pub fn new(reads: &config::Reads, settings: &Settings) -> Self {
        let held = settings.account.open(Holder::Cache);
        Self { settings: reads.clone(), held, cache: Cache::default() }
    }

    /// `rate` is the record's reads a second.
    pub fn look_up(&mut self, record: &RecordId, rate: f64, now: Now) -> Lookup {
        let oldest = now.steady.saturating_sub(2 * micros(self.settings.refresh));
        if let Some(held) = self.cache.get(record).filter(|held| held.read_at >= oldest) {
            held.uses = held.uses.saturating_add(1);
            return Lookup::Held(held.value.clone());
        }
        let is_hot = self.settings.cache > 0 && rate >= self.settings.cache_rate;
        if let Some(Read { end: readers, .. }) = self.cache.read(record) {
            readers.count = readers.count.saturating_add(1);
            readers.is_hot |= is_hot;
            return Lookup::Wait(readers.result.clone(), None);
        }
        let sender = self.begin_read(record, 1, is_hot, now);
        Lookup::Wait(sender.subscribe(), Some(sender))
    }

    fn begin_read(
        &mut self,
        record: &RecordId,
        count: u32,
        is_hot: bool,
        now: Now,
    ) -> watch::Sender<Ended> {
        let (sender, result) = watch::channel(None);
        self.cache.begin_read(record, Readers { result, count, is_hot }, now.steady);
        sender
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
        let Read { started, landed, end: readers } = self.cache.end_read(record)?;
        let (mut snapshot, weight) = read?;
        if !landed?.iter().all(|flush| catch_up(&mut snapshot, flush, settings, now)) {
            return None;
        }
        let (snapshot, old) = (Arc::new(snapshot), self.cache.remove(record));
        let weight = weight + ENTRY_BYTES + record.weight() as u64;
        if (readers.is_hot || old.is_some()) && self.held.try_resize(self.cache.weight() + weight) {
            let uses = readers.count.saturating_add(old.map_or(0, |old| old.uses));
            self.cache
                .insert(record, Held { value: snapshot.clone(), read_at: started, uses, weight });
        }
        Some(snapshot)
    }

    #[inline]
    pub fn answered(&mut self, flush: &Flush, outcome: &Outcome, settings: &Settings, now: Now) {
        match outcome {
            // The store may deny what this side of it would grant.
            Outcome::Answered(answer) if flush.patch().was_unexpected(answer) => {
                self.cache.discard(flush.record())
            }
            Outcome::Applied | Outcome::Answered(_) => self.landed(flush, settings, now),
            Outcome::Rejected(_) | Outcome::Conflict(_) | Outcome::TooLate => {
                self.cache.discard(flush.record())
            }
            _ => {}
        }
    }

    fn landed(&mut self, flush: &Flush, settings: &Settings, now: Now) {
        let (cache, record) = (&mut self.cache, flush.record());
        cache.landed(flush);
        let Some(index) = cache.find(record, RecordHash::of(record)) else { return };
        // Weighing the record anew would take as long as it is large. The next refresh does.
        cache.grow(index, flush.patch().weight() as i64 + RANGE_BYTES as i64);
        if !self.held.try_resize(cache.weight())
            || !catch_up(Arc::make_mut(&mut cache.at(index).value), flush, settings, now)
        {
            cache.discard(record);
        }
    }

    /// Lets go of the records that have cooled, and begins a read of the others that are due.
    pub fn refreshes(&mut self, now: Now) -> Vec<(RecordId, watch::Sender<Ended>)> {
        let period = micros(self.settings.refresh);
        let enough =
            (self.settings.cache_rate * self.settings.refresh.as_secs_f64() / 2.0).max(1.0);
        let due = self.cache.iter().filter(|(_, held)| held.read_at + period <= now.steady);
        let mut reads = Vec::new();
        for record in Vec::from_iter(due.map(|(record, _)| record.clone())) {
            if self.cache.read(&record).is_some() {
                continue;
            }
            let uses = self.cache.get(&record).map_or(0, |held| std::mem::take(&mut held.uses));
            if f64::from(uses) >= enough {
                reads.push((record.clone(), self.begin_read(&record, 0, true, now)));
            } else {
                self.cache.remove(&record);
            }
        }
        self.held.resize(self.cache.weight());
        reads
    }
}

pub struct Reads {
    /// There is none unless reads are shared or cached.
    pub(super) cache: Option<Mutex<SharedReads>>,
    pub(super) reads: AtomicU64,
    pub(super) store_reads: AtomicU64,
    /// In which period an outside change was last warned of.
    pub(super) warned: AtomicU64,
}

impl Reads {
    pub fn new(reads: &config::Reads, settings: &Settings) -> Self {
        let is_used = reads.share || reads.cache > 0;
        let cache = is_used.then(|| Mutex::new(SharedReads::new(reads, settings)));
        Self { cache, reads: 0.into(), store_reads: 0.into(), warned: 0.into() }
    }

    pub fn cache(&self) -> Option<MutexGuard<'_, SharedReads>> {
        self.cache.as_ref().map(Mutex::lock)
    }

    pub fn answered(&self, flushes: &[Flush], outcomes: &[Outcome], settings: &Settings, now: Now) {
        if let Some(mut cache) = self.cache() {
            flushes
                .iter()
                .zip(outcomes)
                .for_each(|(flush, outcome)| cache.answered(flush, outcome, settings, now));
        }
    }

    pub fn report(&self, stats: &mut Stats) {
        stats.reads = self.reads.load(Relaxed);
        stats.store_reads = self.store_reads.load(Relaxed);
        stats.cache_bytes = self.cache.as_ref().map_or(0, |cache| cache.lock().cache.weight());
    }
}
