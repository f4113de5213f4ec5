//! Reads a record from the store or the cache, and lays what is pending over it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use coalescer_core::{Micros, Unsure, journal::Properties};
use coalescer_model::{
    Error, Millis, Record, RecordId, Rejection, Result, copy::RecordCopy, sink::Snapshot,
};
use coalescer_support::{blocking, clock::wall_clock, fetch};
use futures::{StreamExt, stream};
use tokio::sync::watch::Sender;

use super::{
    Engine,
    cache::{Ended, Lookup},
};
use crate::history::{PAGE_BYTES, Page, Query};

/// Store reads that one round of refreshes has under way.
const REFRESHES_AT_ONCE: usize = 16;
const WARNING_PAUSE: Micros = 10_000_000;

impl Engine {
    /// The record as it will be. A fresh read passes by the cache.
    pub async fn read(self: &Arc<Self>, id: &RecordId, is_fresh: bool) -> Result<Record> {
        self.read_with(id, is_fresh, false).await
    }

    pub async fn read_with(
        self: &Arc<Self>,
        id: &RecordId,
        is_fresh: bool,
        skips_questions: bool,
    ) -> Result<Record> {
        let mut record = self.read_overlaid(id, is_fresh, skips_questions).await?;
        self.host.intake().periods.show(&id.table, &mut record, wall_clock());
        Ok(record)
    }

    async fn read_overlaid(
        self: &Arc<Self>,
        id: &RecordId,
        is_fresh: bool,
        skips_questions: bool,
    ) -> Result<Record> {
        loop {
            let capture =
                self.locked(|core| (!core.is_stopping()).then(|| core.reading().capture(id)));
            let mut capture = capture.ok_or_else(|| self.closed())??;
            capture.skips_questions = skips_questions;
            capture.detach();
            // A shared read may not ask for the fence of a flush from an earlier start.
            let is_fresh = is_fresh || capture.writers.len() > 1;
            let writers = &capture.writers;
            let snapshot = match self.log.can_be_taken_over {
                false => self.snapshot(id, writers, is_fresh).await?,
                true => {
                    let read = || self.snapshot_as_owner(id, writers, is_fresh);
                    Box::pin(super::fetch::read(&self.host, read)).await?
                }
            };
            match snapshot.map(|snapshot| capture.overlay(snapshot, wall_clock())) {
                Some(Ok(record)) => return Ok(record),
                Some(Err(Unsure::Misfit(why))) => {
                    return Box::pin(self.read_settled(id, why)).await;
                }
                Some(Err(Unsure::Revised)) | None => {}
            }
        }
    }

    /// The stored record, once the store has judged all that is pending for it now.
    async fn read_settled(self: &Arc<Self>, id: &RecordId, misfit: Rejection) -> Result<Record> {
        let settled = self.settle(std::slice::from_ref(id));
        tokio::time::timeout(self.host.config.store_timeout, settled).await.map_err(|_| {
            Error::unavailable(format_args!(
                "the store has yet to tell which pending updates fit the record: {misfit}"
            ))
        })??;
        self.reads.store_reads.fetch_add(1, Relaxed);
        let mut record = self.read_in_task(id, &[], true).await?.record;
        record.expire(wall_clock());
        Ok(record)
    }

    /// A page of the history, which holds all that was acknowledged before the call.
    pub async fn history_page(&self, query: Query) -> Result<Page> {
        // What became of the latest updates may still be on its way to the log.
        let _ = self.journaled().await;
        let start = self.locked(|core| core.view().offset_at(query.since.unwrap_or(Millis::MIN)));
        let (history, Properties { shard, shards, .. }) = (self.history.clone(), self.log);
        let (place, bytes) = ((shard.unwrap_or(0), start), PAGE_BYTES / usize::from(shards));
        blocking(move || query.page(&*history, place, bytes)).await
    }

    /// The next owner may have acknowledged more by now, or stored what is pending here. Only an
    /// append shows that there is none, and meanwhile the record takes its room.
    async fn snapshot_as_owner(
        self: &Arc<Self>,
        id: &RecordId,
        writers: &[u64],
        is_fresh: bool,
    ) -> Result<Option<Snapshot>> {
        fetch::clear();
        let snapshot = self.snapshot(id, writers, is_fresh).await?;
        fetch::clear();
        if !fetch::keeps(snapshot.as_ref().map_or(0, |it| it.record.weight() as u64)) {
            return Err(fetch::no_room());
        }
        self.journaled().await.map(|_| snapshot)
    }

    /// `None` if the read must start over.
    async fn snapshot(
        self: &Arc<Self>,
        id: &RecordId,
        writers: &[u64],
        is_fresh: bool,
    ) -> Result<Option<Snapshot>> {
        let now = self.host.clock.now();
        let rate = self.detection.lock().read(id, now.steady);
        let lookup = self
            .reads
            .cache
            .as_ref()
            .filter(|_| !is_fresh)
            .map(|cache| cache.lock().look_up(id, rate, now));
        self.reads.reads.fetch_add(1, Relaxed);
        match lookup {
            None => {
                self.reads.store_reads.fetch_add(1, Relaxed);
                self.read_in_task(id, writers, is_fresh).await.map(Some)
            }
            Some(Lookup::Held(snapshot)) => {
                let snapshot = Arc::unwrap_or_clone(snapshot);
                // A reader that is always served from memory must still let others run.
                tokio::task::consume_budget().await;
                Ok(Some(snapshot))
            }
            Some(Lookup::Wait(mut result, sender)) => {
                // In a task of its own, so that a caller who gives up fails no other.
                sender.map(|sender| {
                    self.host.runtime.spawn(read_for_all(self.clone(), id.clone(), sender))
                });
                let ended =
                    result.wait_for(Option::is_some).await.map_err(|_| self.closed())?.clone();
                Ok(ended.transpose()?.flatten().map(Arc::unwrap_or_clone))
            }
        }
    }
}

async fn read_for_all(engine: Arc<Engine>, record: RecordId, result: Sender<Ended>) {
    let (host, Some(cache)) = (&engine.host, &engine.reads.cache) else { return };
    engine.reads.store_reads.fetch_add(1, Relaxed);
    let capture = engine.locked(|core| core.reading().capture(&record));
    let read = async { engine.read_witnessed(&record, &capture?.writers, false).await }.await;
    let failure = read.as_ref().err().cloned();
    let weighed = read.ok().map(|snapshot| (snapshot.record.weight() as u64, snapshot));
    let weighed = weighed.map(|(weight, snapshot)| (snapshot, weight));
    let snapshot = cache.lock().finish(&record, weighed, &host.settings, host.clock.now());
    result.send_replace(Some(failure.map_or(Ok(snapshot), Err)));
}

/// Reads a record for local answers.
pub async fn read_copy(engine: Arc<Engine>, record: RecordId, writers: Vec<u64>) {
    let host = &engine.host;
    engine.reads.store_reads.fetch_add(1, Relaxed);
    let creates = host.settings.rules(&record.table).on_missing.may_create();
    let read = engine.read_with_holds(&record, &writers).await.map(|(snapshot, book)| {
        let mut copy = RecordCopy::new(&snapshot, creates);
        copy.book = book;
        (copy, snapshot.fence)
    });
    let changed = engine.with(|core, now| core.reading().copy_was_read(&record, read, now));
    let period = 1 + host.clock.now().steady / WARNING_PAUSE;
    if let Some(field) = changed.filter(|_| engine.reads.warned.swap(period, Relaxed) != period) {
        tracing::warn!(
            table = ?record.table, key = ?host.logged(&record.key), %field,
            "another writer has changed a field that local answers judge, so its limit may be passed; \
             send all its updates to this instance, or set answers = \"store\""
        );
    }
}

/// Keeps the cached records fresh, until it is aborted.
pub async fn refresh(engine: Arc<Engine>) {
    let Some(cache) = &engine.reads.cache else { return };
    loop {
        tokio::time::sleep(engine.host.config.reads.refresh / 8).await;
        let due = cache.lock().refreshes(engine.host.clock.now());
        let engine = engine.clone();
        let read = move |(record, result)| read_for_all(engine.clone(), record, result);
        // Apart, so that one slow record does not keep the others from their next turn.
        tokio::spawn(stream::iter(due).for_each_concurrent(REFRESHES_AT_ONCE, read));
    }
}
