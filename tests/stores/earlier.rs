//! Leaves in a store what the first release would have.

use std::sync::Arc;

use coalescer::{
    Ack, Builder, Coalescer, RecordId, Result,
    sink::{Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait},
};
use tempfile::TempDir;

use crate::shared::config;

/// A store that passes for a sink of the user's own, so that its keys are stored as they come.
struct Plain(Arc<dyn Sink>);

#[async_trait]
impl Sink for Plain {
    fn name(&self) -> String {
        self.0.name()
    }

    /// That release had no list of layouts.
    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        match flushes {
            [flush] if *flush.record() == RecordId::new("coalescer_layout", "layouts") => {
                vec![Outcome::Applied]
            }
            _ => self.0.write(flushes).await,
        }
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.0.read(record, writers).await
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.0.prepare(record, patch)
    }

    fn shard(&self, record: &RecordId) -> u16 {
        self.0.shard(record)
    }
}

pub fn connect(url: &str, toml: &str) -> Arc<dyn Sink> {
    coalescer::sink::connect(&config(url, toml).0).unwrap()
}

/// An instance of that release, or else of this one. Its writes wait for the store.
pub async fn open(store: &Arc<dyn Sink>, toml: &str, is_earlier: bool) -> (Coalescer, TempDir) {
    let (config, data) = config("", toml);
    (open_at(store, config.into(), is_earlier).await, data)
}

pub async fn open_at(store: &Arc<dyn Sink>, builder: Builder, is_earlier: bool) -> Coalescer {
    let sink = if is_earlier { Arc::new(Plain(store.clone())) } else { store.clone() };
    builder.shared_sink(sink).open().await.unwrap().with_ack(Ack::Stored)
}
