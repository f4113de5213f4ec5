//! Stands in for the sink in `coalescer check`.

use std::path::PathBuf;

use coalescer_model::{
    Flush, Outcome, RecordId, Result,
    sink::{Finding, Sink, Snapshot, async_trait, failed},
};

use crate::{
    absolute,
    inspect::findings,
    naming::{name, unavailable},
};

/// A database that is looked at from outside: sled writes when it opens one, and lets one opener in.
pub struct Unopened(PathBuf);

impl Unopened {
    pub fn new(path: &str) -> Result<Self> {
        absolute(path.as_ref()).map(Self)
    }
}

#[async_trait]
impl Sink for Unopened {
    fn name(&self) -> String {
        name(&self.0)
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        failed(&unavailable("the database is not open"), flushes)
    }

    async fn read(&self, _: &RecordId, _: &[u64]) -> Result<Snapshot> {
        Err(unavailable("the database is not open"))
    }

    async fn inspect(&self) -> Vec<Finding> {
        findings(self.0.clone()).await
    }
}
