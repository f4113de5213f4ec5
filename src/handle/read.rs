//! Reading records, with this instance's pending updates laid over them.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::Coalescer;
use crate::{
    Error, Record, RecordId, Result, Text,
    buffer::{Lead, Lookup},
    clock::wall_clock,
    flush::Shared,
    model::Patch,
    sink::Snapshot,
};

/// Store reads that one call, or one round of refreshes, has under way.
const AT_ONCE: usize = 16;

/// How to read.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Read {
    pub(crate) is_fresh: bool,
    pub(crate) fields: Option<Vec<Text>>,
}

impl Read {
    /// Makes a store read of its own: not from the cache, and not one that began earlier.
    pub fn fresh(self) -> Self {
        Self { is_fresh: true, ..self }
    }

    /// Gives these fields alone.
    pub fn fields<F: Into<Text>>(self, fields: impl IntoIterator<Item = F>) -> Self {
        Self { fields: Some(fields.into_iter().map(Into::into).collect()), ..self }
    }
}

impl Coalescer {
    /// The record with this instance's pending updates laid over it, or `None` if it has no fields.
    pub async fn get(&self, record: impl Into<RecordId>) -> Result<Option<Record>> {
        self.get_with(record, &Read::default()).await
    }

    /// Like [`get`](Self::get), but fresh, or of some fields only.
    pub async fn get_with(
        &self,
        record: impl Into<RecordId>,
        how: &Read,
    ) -> Result<Option<Record>> {
        let (mut id, layouts) = (record.into(), &self.running.layouts);
        id.validate()?;
        self.shared().sink.prepare(&mut id, &mut Patch::default())?;
        let id = self.shared().sink.respell(&id, &mut Patch::default()).unwrap_or(id);
        let own = self.read_one(&id, how.is_fresh).await?;
        let read_part = |mut part: RecordId| async move {
            self.shared().sink.prepare(&mut part, &mut Patch::default())?;
            self.read_one(&part, how.is_fresh).await
        };
        let parts = stream::iter(layouts.parts(&id, how.fields.as_deref())).map(read_part);
        let parts = parts.buffered(AT_ONCE).try_collect().await?;
        let mut record = layouts.assemble(&id.table, own, parts)?;
        if let Some(wanted) = &how.fields {
            record.fields.retain(|name, _| wanted.contains(&name.to_text()));
        }
        Ok(Some(record).filter(|record| !record.is_empty()))
    }

    /// Reads several records at once, each as of its own moment, and gives them in order.
    pub async fn get_many<R: Into<RecordId>>(
        &self,
        records: impl IntoIterator<Item = R>,
        how: &Read,
    ) -> Result<Vec<Option<Record>>> {
        let records: Vec<RecordId> = records.into_iter().map(Into::into).collect();
        stream::iter(records).map(|id| self.get_with(id, how)).buffered(AT_ONCE).try_collect().await
    }

    async fn read_one(&self, id: &RecordId, is_fresh: bool) -> Result<Record> {
        let shared = &self.running.shared;
        loop {
            let lookup = shared.with(|core, now| {
                (!core.is_stopping).then(|| core.buffer.look_up(id, is_fresh, now))
            });
            let record = match lookup.ok_or_else(Error::closed)? {
                Lookup::Alone(capture) => {
                    let snapshot = from_store(shared, id, &capture.writers).await?;
                    capture.overlay(snapshot, wall_clock())
                }
                Lookup::Held(snapshot, capture) => {
                    // A reader that is always served from memory must still let others run.
                    let record = capture.overlay(Arc::unwrap_or_clone(snapshot), wall_clock());
                    tokio::task::consume_budget().await;
                    record
                }
                Lookup::Wait(mut result, lead) => {
                    // In a task of its own, so that a caller who gives up fails no other.
                    lead.map(|lead| tokio::spawn(read_for_all(shared.clone(), lead)));
                    let result = result
                        .wait_for(Option::is_some)
                        .await
                        .map_err(|_| Error::closed())?
                        .clone();
                    result.transpose()?.flatten().map(Arc::unwrap_or_clone)
                }
            };
            if let Some(record) = record {
                return Ok(record);
            }
        }
    }
}

async fn from_store(shared: &Shared, id: &RecordId, writers: &[u64]) -> Result<Snapshot> {
    let read = AssertUnwindSafe(shared.sink.read(id, writers)).catch_unwind();
    let read = tokio::time::timeout(shared.store_timeout, read).await;
    let read =
        read.map_err(|_| Error::unavailable("the store did not answer within store_timeout"))?;
    read.map_err(|_| Error::unavailable("the sink panicked"))?
}

async fn read_for_all(shared: Arc<Shared>, Lead { record, writers, result }: Lead) {
    let read = from_store(&shared, &record, &writers).await;
    let failure = read.as_ref().err().cloned();
    let weighed = read.ok().map(|snapshot| (snapshot.record.weight() as u64, snapshot));
    let weighed = weighed.map(|(weight, snapshot)| (snapshot, weight));
    let view = shared.with(|core, now| core.buffer.finish_read(&record, weighed, now));
    let view = view.filter(|_| !result.is_closed());
    let record = view.and_then(|(snapshot, capture)| {
        capture.overlay(Arc::unwrap_or_clone(snapshot), wall_clock())
    });
    result.send_replace(Some(failure.map_or(Ok(record.map(Arc::new)), Err)));
}

/// Keeps the cached records fresh, until it is aborted.
pub(super) async fn refresh(shared: Arc<Shared>, period: Duration) {
    loop {
        tokio::time::sleep(period / 8).await;
        let due = shared.with(|core, now| core.buffer.refreshes(now));
        let shared = shared.clone();
        // Apart, so that one slow record does not keep the others from their next turn.
        tokio::spawn(
            stream::iter(due)
                .for_each_concurrent(AT_ONCE, move |lead| read_for_all(shared.clone(), lead)),
        );
    }
}
