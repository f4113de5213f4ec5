//! What the benchmark needs of each store.

use std::{ops::Range, sync::Arc};

use coalescer_model::{
    Config, RecordId, Result,
    sink::{Sink, async_trait},
};

/// The one field of each record.
pub const FIELD: &str = "n";
/// Numbered records that belong to one run alone.
#[async_trait]
pub trait Direct: Send + Sync {
    /// Creates what the records need, and gives a sink that reaches them under `config`.
    async fn create(&self, config: &mut Config) -> Result<Arc<dyn Sink>> {
        coalescer_engine::connect(config)
    }

    fn record(&self, number: u32) -> RecordId;

    /// A writer with a connection of its own.
    async fn writer(&self) -> Result<Box<dyn Writer>>;

    async fn total(&self, numbers: Range<u32>) -> Result<i64>;

    /// Removes the records, and the fences of these writers where they lie apart.
    async fn remove(&self, numbers: Range<u32>, fences: &[(u16, u64)]) -> Result<()>;
}

#[async_trait]
pub trait Writer: Send {
    /// Adds 1 to each, in the store's own way of batching, and says how many were applied.
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize>;
}

/// The numbers, a batch at a time.
pub fn chunks(numbers: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    numbers.clone().step_by(1000).map(move |first| first..numbers.end.min(first + 1000))
}
