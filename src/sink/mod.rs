//! Adapters that write flushes to one kind of store.
//!
//! To write your own, implement [`Sink`]. `examples/own_sink.rs` is a whole one.

#[cfg(any(feature = "aerospike", feature = "mysql", feature = "redis"))]
mod address;
#[cfg(feature = "aerospike")]
mod aerospike;
mod connect;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sled", feature = "sqlite"))]
mod document;
mod finding;
mod inventory;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
// Which of their helpers are used depends on the features.
#[allow(dead_code)]
pub(crate) mod names;
pub(crate) mod notes;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "sled")]
pub(crate) mod sled;
mod snapshot;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
#[allow(dead_code)]
pub(crate) mod support;

use std::time::Duration;

pub use async_trait::async_trait;
pub use connect::{connect, register};
pub use finding::{Finding, Severity};
pub(crate) use inventory::Inventory;
pub use snapshot::Snapshot;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteSink;

#[cfg(feature = "aerospike")]
pub(crate) use self::aerospike::AerospikeSink;
#[cfg(feature = "redis")]
pub(crate) use self::redis::RedisSink;
#[cfg(feature = "sled")]
pub use self::sled::SledSink;
pub use crate::model::{
    Amount, Answer, Conflict, ExpiryChange, Fence, Flush, FlushId, Operation, Outcome, Patch,
    Rejection,
};
use crate::{RecordId, Result};

/// A flush in doubt for longer than this is never sent again. A sink may forget a writer that
/// has been silent for longer, with a margin for clocks that differ.
pub const FENCE_HORIZON: Duration = Duration::from_secs(7 * 24 * 3600);

/// Writes flushes to a store, each exactly once.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Names the store, without secrets. A journal with updates pending refuses another name.
    fn name(&self) -> String;

    /// Answers for each flush, in order. No two are for the same record.
    ///
    /// Skip a flush that the [`Fence`] covers. Otherwise apply its patch and add it to the fence
    /// in one atomic step, and answer [`Outcome::Applied`] only once that is durable. Do not
    /// retry: the coalescer does. Calls may overlap, and may be dropped at any await.
    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome>;

    /// Reads a record and the fence of at least these writers, as of one moment.
    ///
    /// Only a set may be newer than the fence, since adding and removing its members again changes nothing.
    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot>;

    /// Like [`read`](Self::read), for a caller who can do with other writers' changes showing a
    /// little later, so that a replica may answer. It must reflect every flush that was answered
    /// for before the call, and all that was stored before these writers began.
    async fn read_any(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.read(record, writers).await
    }

    /// Checks the settings against the store, at start.
    ///
    /// An error of kind `Unavailable` is logged and the start goes on. Any other stops it.
    async fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Tries the settings against the store for `coalescer check`, and changes no data: whether it
    /// answers, its version, the login's rights, the tables, and settings that put data at risk.
    async fn inspect(&self) -> Vec<Finding> {
        let message = "this sink has no inspection, so nothing was tried";
        vec![Finding::new(Severity::Risk, "store", message)]
    }

    /// Refuses an update that the store can never hold, before it is accepted. It also gives
    /// keys and names that the store takes for the same one spelling, so that they merge.
    fn prepare(&self, _record: &mut RecordId, _patch: &mut Patch) -> Result<(), Rejection> {
        Ok(())
    }

    /// Asks the store again for what [`prepare`](Self::prepare) goes by, after that has refused an
    /// update of this table. On `true`, the update is prepared once more, as `prepare` left it.
    ///
    /// A stream of bad updates calls it for each, so ask the store a few times a second at most.
    async fn relearn(&self, _table: &str) -> bool {
        false
    }

    /// The one spelling that the store's schema gives a key that was [prepared](Self::prepare),
    /// where that is another, as for a uuid in upper case. The update goes to that record.
    ///
    /// Unlike `prepare`, it may answer otherwise once the store has been reached.
    fn respell(&self, _record: &RecordId, _patch: &mut Patch) -> Option<RecordId> {
        None
    }

    /// The key under which the store has this record, where that is spelled otherwise.
    #[doc(hidden)]
    fn as_stored(&self, _record: &RecordId) -> Option<RecordId> {
        None
    }

    /// Only the built-in stores have one.
    #[doc(hidden)]
    fn inventory(&self) -> Option<&dyn Inventory> {
        None
    }

    /// Whether a new record of this table starts with values of the store's own, such as the
    /// defaults of SQL columns. Changes that follow a delete then stay as they were given.
    fn has_defaults(&self, _table: &str) -> bool {
        false
    }

    /// Which part of the store a record lives in now. Each part has its own batches and breaker,
    /// so a sick one delays no other. It must be quick.
    fn node(&self, _record: &RecordId) -> u64 {
        0
    }

    /// Which fence a record's flushes enter, where no one fence can be written atomically with
    /// every record. Each shard gets a writer of its own. It must be quick, and never change.
    fn shard(&self, _record: &RecordId) -> u16 {
        0
    }
}
