//! What the embedded handle and the service's client have in common.

use std::time::Duration;

use async_trait::async_trait;

use super::{Ack, Coalescer, Read};
use crate::{DeadLetter, Receipt, Record, RecordId, Result, Stats, Update, hotkeys::Top};

pub(crate) mod sealed {
    /// Only this crate implements [`Api`](super::Api), so that it can gain methods.
    pub trait Sealed {}
}

/// The calls of a [`Coalescer`] and of the service's `Client`, for code that works with either.
///
/// ```
/// use coalescer::{Api, Update};
///
/// async fn like(likes: &dyn Api, post: i64) -> coalescer::Result<()> {
///     likes.write(Update::new(post).incr("likes", 1)).await.map(drop)
/// }
/// ```
///
/// Each method is as [`Coalescer`] describes it.
#[async_trait]
pub trait Api: sealed::Sealed + Send + Sync + 'static {
    /// A handle whose writes are acknowledged at this level.
    #[must_use]
    fn with_ack(&self, ack: Ack) -> Self
    where
        Self: Sized;
    /// A handle whose writes wait at most this long for room.
    #[must_use]
    fn with_max_wait(&self, max_wait: Duration) -> Self
    where
        Self: Sized;
    /// Writes one update.
    async fn write(&self, update: Update) -> Result<Receipt>;
    /// Writes updates in order, and gives a result for each.
    async fn write_batch(&self, updates: Vec<Update>) -> Vec<Result<Receipt>>;
    /// Accepts all of the updates or none.
    async fn write_atomic(&self, updates: Vec<Update>) -> Result<Vec<Receipt>>;
    /// The record with the pending updates laid over it.
    async fn get(&self, record: RecordId) -> Result<Option<Record>>;
    /// Reads several records, and gives them in order.
    async fn get_many(&self, records: Vec<RecordId>, how: &Read) -> Result<Vec<Option<Record>>>;
    /// Ends when everything accepted so far is stored or a dead letter.
    async fn flush(&self) -> Result<()>;
    /// Refuses new writes, and stores what is pending.
    async fn shutdown(&self, deadline: Duration) -> Result<()>;
    /// Totals since the start, and the present state.
    async fn stats(&self) -> Result<Stats>;
    /// The hottest and the largest records.
    async fn top(&self) -> Result<Top>;
    /// Up to `limit` dead letters with an id above `after`, oldest first.
    async fn dead_letters(&self, after: u64, limit: usize) -> Result<Vec<DeadLetter>>;
    /// Sends each of these dead letters again, as a new update.
    async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()>;
    /// Discards these dead letters.
    async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()>;
}

/// Implements [`Api`] by the type's own methods. `$remote` turns the result of one that a
/// `Coalescer` answers at once into a future of a `Result`.
macro_rules! implement_api {
    ($type:ty, $remote:expr) => {
        const _: () = {
            use std::time::Duration;

            use $crate::{
                Ack, Api, DeadLetter, Read, Receipt, Record, RecordId, Result, Stats, Update,
                hotkeys::Top,
            };

            impl $crate::handle::sealed::Sealed for $type {}

            #[async_trait::async_trait]
            impl Api for $type {
                fn with_ack(&self, ack: Ack) -> Self {
                    self.with_ack(ack)
                }
                fn with_max_wait(&self, max_wait: Duration) -> Self {
                    self.with_max_wait(max_wait)
                }
                async fn write(&self, update: Update) -> Result<Receipt> {
                    self.write(update).await
                }
                async fn write_batch(&self, updates: Vec<Update>) -> Vec<Result<Receipt>> {
                    self.write_batch(updates).await
                }
                async fn write_atomic(&self, updates: Vec<Update>) -> Result<Vec<Receipt>> {
                    self.write_atomic(updates).await
                }
                async fn get(&self, record: RecordId) -> Result<Option<Record>> {
                    self.get(record).await
                }
                async fn get_many(
                    &self,
                    records: Vec<RecordId>,
                    how: &Read,
                ) -> Result<Vec<Option<Record>>> {
                    self.get_many(records, how).await
                }
                async fn flush(&self) -> Result<()> {
                    self.flush().await
                }
                async fn shutdown(&self, deadline: Duration) -> Result<()> {
                    self.shutdown(deadline).await
                }
                async fn stats(&self) -> Result<Stats> {
                    $remote(self.stats()).await
                }
                async fn top(&self) -> Result<Top> {
                    $remote(self.top()).await
                }
                async fn dead_letters(&self, after: u64, limit: usize) -> Result<Vec<DeadLetter>> {
                    $remote(self.dead_letters(after, limit)).await
                }
                async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
                    self.retry_dead_letters(ids).await
                }
                async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
                    self.drop_dead_letters(ids).await
                }
            }
        };
    };
}
#[cfg(feature = "client")]
pub(crate) use implement_api;

implement_api!(Coalescer, futures::future::ok);
