//! Increments sent straight at a store, as an application would without the coalescer.
//!
//! The benchmark's two sides write the same layout, and this reads the totals of both.

#[cfg(feature = "aerospike")]
mod aerospike;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sled")]
mod sled;
mod sqlite;

use std::{ops::Range, sync::Arc};

use coalescer_model::{
    Config, Error, RecordId, Result,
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

/// `run` makes the names unlike any others.
pub fn connect(config: &Config, run: u64) -> Result<Arc<dyn Direct>> {
    let url = config.sink.as_ref().and_then(|url| url.expose().split_once("://"));
    Ok(match url.unwrap_or_default() {
        ("sqlite", path) => Arc::new(sqlite::Table::new(path, run)),
        #[cfg(feature = "aerospike")]
        ("aerospike", rest) => Arc::new(aerospike::Set::new(rest, config, run)?),
        #[cfg(feature = "mysql")]
        ("mysql" | "mariadb", rest) => Arc::new(mysql::Table::new(rest, config, run)?),
        #[cfg(feature = "postgres")]
        ("postgres" | "postgresql", rest) => Arc::new(postgres::Table::new(rest, config, run)?),
        #[cfg(feature = "redis")]
        (scheme, rest) if scheme.starts_with("redis") => {
            Arc::new(redis::Keys::new(scheme, rest, config, run)?)
        }
        #[cfg(feature = "sled")]
        ("sled", path) => Arc::new(sled::Records::new(path, run)?),
        _ => return Err(Error::config("bench: --sink names no store that this build knows")),
    })
}

/// The numbers, a batch at a time.
pub fn chunks(numbers: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    numbers.clone().step_by(1000).map(move |first| first..numbers.end.min(first + 1000))
}
