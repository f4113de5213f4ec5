//! A hold as a value, which is released if it is dropped.

use std::time::Duration;

use coalescer_core::Receipt;
use coalescer_model::{RecordId, Result, Text, Update};

use super::Api;

/// A hold on one record, or on several together. Dropping it unsettled releases it.
///
/// ```
/// # mod coalescer { pub use coalescer_engine::*; pub use coalescer_model::*; }
/// use std::time::Duration;
///
/// use coalescer::{Coalescer, Hold, Update};
///
/// async fn serve(coalescer: &Coalescer) -> coalescer::Result<bool> {
///     let most = Update::new("k1").incr("spend", 10).at_most("spend", 100);
///     let hold = Hold::take(coalescer, "req-7", Duration::from_secs(300), [most]).await?;
///     if !hold.granted() {
///         return Ok(false);
///     }
///     hold.settle([Update::new("k1").incr("spend", 4)]).await?;
///     Ok(true)
/// }
/// ```
#[must_use = "a hold is released when it is dropped"]
pub struct Hold<A: Api + Clone> {
    api: A,
    id: Text,
    /// Those on which it may stand.
    records: Vec<RecordId>,
    receipts: Vec<Receipt>,
}

impl<A: Api + Clone> std::fmt::Debug for Hold<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hold").field("id", &self.id).field("receipts", &self.receipts).finish()
    }
}

impl<A: Api + Clone> Hold<A> {
    /// Writes the updates as one atomic batch, each as a [hold](Update::hold) with this id.
    ///
    /// After an error it may stand all the same, until it is taken again or its `ttl` has passed.
    pub async fn take(
        api: &A,
        id: impl Into<Text>,
        ttl: Duration,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<Self> {
        let id = id.into();
        let updates = Vec::from_iter(updates.into_iter().map(|it| it.hold(id.clone(), ttl)));
        let mut records = Vec::from_iter(updates.iter().map(|it| it.record().clone()));
        let receipts = api.write_atomic(updates).await?;
        records.retain(|_| receipts.iter().all(|it| it.granted() == Some(true)));
        Ok(Self { api: api.clone(), id, records, receipts })
    }

    /// Whether all of its limits held. If not, nothing is held.
    pub fn granted(&self) -> bool {
        self.receipts.iter().all(|it| it.granted() == Some(true))
    }

    /// One for each of its updates.
    pub fn receipts(&self) -> &[Receipt] {
        &self.receipts
    }

    /// Writes the updates in its place, as one atomic batch. On its other records it is released.
    ///
    /// After an error it is not released, so that you can send each [settle](Update::settle) again.
    pub async fn settle(
        mut self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<Vec<Receipt>> {
        let settles = self.settles(updates.into_iter().collect());
        self.api.write_atomic(settles).await
    }

    fn settles(&mut self, mut updates: Vec<Update>) -> Vec<Update> {
        let mut rest = std::mem::take(&mut self.records);
        rest.retain(|record| updates.iter().all(|update| update.record() != record));
        updates.extend(rest.into_iter().map(Update::new));
        updates.into_iter().map(|update| update.settle(self.id.clone())).collect()
    }
}

impl<A: Api + Clone> Drop for Hold<A> {
    /// Where this fails, its `ttl` releases it.
    fn drop(&mut self) {
        let releases = self.settles(Vec::new());
        if let (false, Ok(runtime)) = (releases.is_empty(), tokio::runtime::Handle::try_current()) {
            let api = self.api.clone();
            runtime.spawn(async move { api.write_atomic(releases).await });
        }
    }
}
