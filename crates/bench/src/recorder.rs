//! Notes which fences a run makes, so that it can remove them.

use std::{collections::HashMap, sync::Arc};

use coalescer_model::{
    Flush, Outcome, RecordId, Result,
    sink::{Sink, Snapshot, async_trait},
};
use parking_lot::Mutex;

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

    fn inner(&self) -> Option<&dyn Sink> {
        Some(&*self.sink)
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
}
