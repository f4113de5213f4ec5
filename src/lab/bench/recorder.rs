//! Notes which fences a run makes, so that it can remove them.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    RecordId, Result,
    sink::{Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait},
};

pub struct Recorder {
    sink: Arc<dyn Sink>,
    shards: Mutex<HashMap<u64, u16>>,
}

impl Recorder {
    pub fn new(sink: Arc<dyn Sink>) -> Self {
        Self { sink, shards: Mutex::default() }
    }

    /// Each shard with its writer.
    pub fn fences(&self) -> Vec<(u16, u64)> {
        self.shards.lock().iter().map(|(&writer, &shard)| (shard, writer)).collect()
    }
}

#[async_trait]
impl Sink for Recorder {
    fn name(&self) -> String {
        self.sink.name()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        for same in flushes.chunk_by(|a, b| a.id().writer == b.id().writer) {
            self.shards
                .lock()
                .entry(same[0].id().writer)
                .or_insert_with(|| self.sink.shard(same[0].record()));
        }
        self.sink.write(flushes).await
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.sink.read(record, writers).await
    }

    async fn check(&self) -> Result<()> {
        self.sink.check().await
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.sink.prepare(record, patch)
    }

    async fn relearn(&self, table: &str) -> bool {
        self.sink.relearn(table).await
    }

    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        self.sink.respell(record, patch)
    }

    fn has_defaults(&self, table: &str) -> bool {
        self.sink.has_defaults(table)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.sink.node(record)
    }

    fn shard(&self, record: &RecordId) -> u16 {
        self.sink.shard(record)
    }
}
