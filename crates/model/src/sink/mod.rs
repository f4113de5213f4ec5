//! What a store has to offer, and what its adapter can build on.

#[doc(hidden)]
pub mod case;
pub mod cells;
pub mod document;
mod finding;
#[doc(hidden)]
pub mod holds;
pub mod inventory;
pub mod names;
#[doc(hidden)]
pub mod outbox;
mod server;
pub mod snapshot;

use std::time::Duration;

pub use async_trait::async_trait;

pub use self::{
    finding::{Finding, Severity},
    inventory::Inventory,
    server::Server,
    snapshot::Snapshot,
};
use crate::{Error, ErrorKind, Flush, Outcome, Patch, RecordId, Rejection, Result};

/// A flush in doubt for longer than this is never sent again. A sink may forget a writer that
/// has been silent for longer, with a margin for clocks that differ.
pub const FENCE_HORIZON: Duration = Duration::from_secs(7 * 24 * 3600);

/// How long a silent writer's fence is kept: the horizon, and a day for clocks that differ.
pub const FENCE_KEPT_SECONDS: i64 = FENCE_HORIZON.as_secs() as i64 + 24 * 3600;

/// Writes flushes to a store, each exactly once.
#[async_trait]
pub trait Sink: Send + Sync + 'static {
    /// Names the store, without secrets. A journal with updates pending refuses another name.
    fn name(&self) -> String;

    /// Answers for each flush, in order. No two are for the same record.
    ///
    /// Skip a flush that the [`Fence`](crate::Fence) covers. Otherwise apply its patch and add it to the fence
    /// in one atomic step, and answer [`Outcome::Applied`] only once that is durable. Do not
    /// retry: the coalescer does. Calls may overlap, and may be dropped at any await.
    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome>;

    /// Reads a record and the fence of at least these writers, as of one moment.
    ///
    /// Only a set may be newer than the fence, since adding and removing its members again changes nothing.
    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot>;

    /// The sink that this one is laid around, if it is. Each documented method below then goes to
    /// that sink unless this one has its own, but for [`read_any`](Self::read_any), which goes to `read`.
    fn inner(&self) -> Option<&dyn Sink> {
        None
    }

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
        let Some(inner) = self.inner() else { return Ok(()) };
        inner.check().await
    }

    /// Tries the settings against the store for `coalescer check`, and changes no data: whether it
    /// answers, its version, the login's rights, the tables, and settings that put data at risk.
    async fn inspect(&self) -> Vec<Finding> {
        if let Some(inner) = self.inner() {
            return inner.inspect().await;
        }
        let message = "this sink has no inspection, so nothing was tried";
        vec![Finding::new(Severity::Risk, "store", message)]
    }

    /// Refuses an update that the store can never hold, before it is accepted. It also gives
    /// keys and names that the store takes for the same one spelling, so that they merge.
    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.inner().map_or(Ok(()), |inner| inner.prepare(record, patch))
    }

    /// Asks the store again for what [`prepare`](Self::prepare) goes by, after that has refused an
    /// update of this table. On `true`, the update is prepared once more, as `prepare` left it.
    ///
    /// A stream of bad updates calls it for each, so ask the store a few times a second at most.
    async fn relearn(&self, table: &str) -> bool {
        let Some(inner) = self.inner() else { return false };
        inner.relearn(table).await
    }

    /// The one spelling that the store's schema gives a key that was [prepared](Self::prepare),
    /// where that is another, as for a uuid in upper case. The update goes to that record.
    ///
    /// Unlike `prepare`, it may answer otherwise once the store has been reached.
    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        self.inner()?.respell(record, patch)
    }

    /// The key under which the store has this record, where that is spelled otherwise.
    #[doc(hidden)]
    fn as_stored(&self, record: &RecordId) -> Option<RecordId> {
        self.inner()?.as_stored(record)
    }

    /// Only the built-in stores have one, and a sink around them must offer it by itself.
    #[doc(hidden)]
    fn inventory(&self) -> Option<&dyn Inventory> {
        None
    }

    /// Only the SQL stores have one.
    #[doc(hidden)]
    fn outbox(&self) -> Option<Box<dyn outbox::Outbox + '_>> {
        self.inner()?.outbox()
    }

    /// Only the built-in stores have them.
    #[doc(hidden)]
    fn holds(&self) -> Option<&dyn holds::Holds> {
        self.inner()?.holds()
    }

    /// Whether it shows each server to the engine's witness before it uses that.
    #[doc(hidden)]
    fn is_witnessed(&self) -> bool {
        self.inner().is_some_and(Sink::is_witnessed)
    }

    /// Shows the witness each server that takes writes, and does nothing else.
    #[doc(hidden)]
    async fn show_servers(&self) {
        if let Some(inner) = self.inner() {
            inner.show_servers().await;
        }
    }

    /// Whether the table's records depend on no others, and are written faster beside their keys' neighbours.
    #[doc(hidden)]
    fn likes_key_order(&self, table: &str) -> bool {
        self.inner().is_some_and(|inner| inner.likes_key_order(table))
    }

    /// Whether a new record of this table starts with values of the store's own, such as the
    /// defaults of SQL columns. Changes that follow a delete then stay as they were given.
    fn has_defaults(&self, table: &str) -> bool {
        self.inner().is_some_and(|inner| inner.has_defaults(table))
    }

    /// Which part of the store a record lives in now. Each part has its own batches and breaker,
    /// so a sick one delays no other. It must be quick.
    fn node(&self, record: &RecordId) -> u64 {
        self.inner().map_or(0, |inner| inner.node(record))
    }

    /// Which fence a record's flushes enter, where no one fence can be written atomically with
    /// every record. Each shard gets a writer of its own. It must be quick, and never change.
    fn shard(&self, record: &RecordId) -> u16 {
        self.inner().map_or(0, |inner| inner.shard(record))
    }
}

/// The writers whose fences a batch needs, in order.
pub fn writers(flushes: &[Flush]) -> Vec<u64> {
    let flushes = flushes.iter().filter(|flush| !flush.is_unfenced());
    let ids = flushes.flat_map(|flush| [Some(flush.id()), flush.cancels()]).flatten();
    let mut writers: Vec<_> = ids.map(|id| id.writer).collect();
    writers.dedup();
    writers.sort_unstable();
    writers.dedup();
    writers
}

/// The same answer for every flush of a call that failed as a whole.
pub fn failed(error: &Error, flushes: &[Flush]) -> Vec<Outcome> {
    let outcome =
        if error.kind() == ErrorKind::InDoubt { Outcome::InDoubt } else { Outcome::Unavailable };
    vec![outcome(error.to_string()); flushes.len()]
}
