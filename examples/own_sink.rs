//! A sink of one's own, here over a map in memory, and the suite that checks it.

use std::{collections::HashMap, time::Duration};

use coalescer::{
    Coalescer, Record, RecordId, Result, Timestamp, Update,
    sink::{Fence, Flush, Outcome, Sink, Snapshot, async_trait},
};
use tokio::sync::Mutex;

/// The records and the fence change under one lock. In a real store, that is a transaction.
#[derive(Default)]
struct MapSink(Mutex<(HashMap<RecordId, Record>, Fence)>);

#[async_trait]
impl Sink for MapSink {
    fn name(&self) -> String {
        "a map in memory".into()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let (records, fence) = &mut *self.0.lock().await;
        let write = |flush: &Flush| {
            if let Some(outcome) = fence.check(flush) {
                return outcome;
            }
            let record = records.entry(flush.record().clone()).or_default();
            match flush.apply(record, Timestamp::now()) {
                Ok(answer) => fence.insert(flush, answer),
                Err(why) => Outcome::Rejected(why),
            }
        };
        flushes.iter().map(write).collect()
    }

    async fn read(&self, record: &RecordId, _writers: &[u64]) -> Result<Snapshot> {
        let (records, fence) = &*self.0.lock().await;
        Ok(Snapshot::new(records.get(record).cloned().unwrap_or_default(), fence.clone()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    #[cfg(feature = "conformance")]
    coalescer::conformance::check(&MapSink::default()).await;

    let data = tempfile::tempdir()?;
    let coalescer = Coalescer::builder(data.path()).sink(MapSink::default()).open().await?;
    coalescer.write_atomic((1..=100).map(|n| Update::new("sum").incr("total", n))).await?;
    coalescer.flush().await?;
    println!("total: {:?}", coalescer.get("sum").await?.and_then(|sum| sum.int("total")));
    Ok(coalescer.shutdown(Duration::from_secs(5)).await?)
}
