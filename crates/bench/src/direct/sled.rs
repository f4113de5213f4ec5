//! Read, add and write in one batch, synced as the sink syncs.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use coalescer_model::{
    Config, RecordId, Result, Text,
    sink::{Sink, async_trait},
};
use coalescer_sled::{
    FENCES, SledSink, TREE,
    durable::{LOCK, Syncer},
    naming::unavailable,
    record_key,
};
use coalescer_support::blocking;
use sled::{Batch, Tree};

use super::store::{Direct, FIELD, Writer};

#[derive(Clone)]
pub struct Records {
    sink: SledSink,
    tree: Tree,
    syncer: Arc<Syncer>,
    table: Text,
}

impl Records {
    pub fn new(path: &str, run: u64) -> Result<Self> {
        let db = coalescer_sled::open(path.as_ref())?;
        Ok(Self {
            sink: SledSink::new(db.clone())?,
            tree: db.open_tree(TREE).map_err(unavailable)?,
            syncer: Syncer::new(db).map_err(unavailable)?.into(),
            table: format!("bench{run:x}").into(),
        })
    }

    fn count(&self, key: &str) -> Result<i64> {
        let Some(bytes) = self.tree.get(key).map_err(unavailable)? else { return Ok(0) };
        Ok(serde_json::from_slice::<BTreeMap<&str, i64>>(&bytes)
            .map_err(unavailable)?
            .into_values()
            .sum())
    }
}

#[async_trait]
impl Direct for Records {
    // Only one handle can have the directory open.
    async fn create(&self, _: &mut Config) -> Result<Arc<dyn Sink>> {
        Ok(Arc::new(self.sink.clone()))
    }

    fn record(&self, number: u32) -> RecordId {
        RecordId::new(self.table.clone(), number)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.clone()))
    }

    async fn total(&self, numbers: Range<u32>) -> Result<i64> {
        let this = self.clone();
        blocking(move || numbers.map(|number| this.count(&record_key(&this.record(number)))).sum())
            .await
    }

    async fn remove(&self, numbers: Range<u32>, fences: &[(u16, u64)]) -> Result<()> {
        let (this, fences) = (
            self.clone(),
            Vec::from_iter(fences.iter().map(|(_, writer)| format!("{FENCES}{writer}"))),
        );
        blocking(move || {
            let mut keys = numbers.map(|number| record_key(&this.record(number))).chain(fences);
            keys.try_for_each(|key| this.tree.remove(key).map(drop)).map_err(unavailable)?;
            this.syncer.sync().map_err(unavailable)
        })
        .await
    }
}

#[async_trait]
impl Writer for Records {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let (this, mut numbers) = (self.clone(), numbers.to_vec());
        blocking(move || {
            numbers.sort_unstable();
            let (guard, mut batch) = (LOCK.write(), Batch::default());
            for same in numbers.chunk_by(|a, b| a == b) {
                let key = record_key(&this.record(same[0]));
                batch.insert(
                    &*key,
                    &*format!("{{\"{FIELD}\":{}}}", this.count(&key)? + same.len() as i64),
                );
            }
            this.tree.apply_batch(batch).map_err(unavailable)?;
            drop(guard);
            this.syncer.sync().map(|()| numbers.len()).map_err(unavailable)
        })
        .await
    }
}
