//! What the embedded handle and the service's client have in common.

use std::time::Duration;

use async_trait::async_trait;
use coalescer_core::{Receipt, Stats};
use coalescer_model::{DeadLetter, Record, RecordId, Result, Update};

use super::{Ack, Coalescer, Outbox, Read, Request, Respond, Response, ask, count_distinct, only};
use crate::hotkeys::Top;

/// About how much a page of dead letters weighs at most.
const PAGE_BYTES: usize = 1 << 20;

/// The calls of a [`Coalescer`] and of the service's `Client`, for code that works with either.
///
/// ```
/// # mod coalescer { pub use coalescer_engine::*; pub use coalescer_model::*; }
/// use coalescer::{Api, Update};
///
/// async fn like(likes: &dyn Api, post: i64) -> coalescer::Result<()> {
///     likes.write(Update::new(post).incr("likes", 1)).await.map(drop)
/// }
/// ```
///
/// Each method is as [`Coalescer`] describes it.
#[async_trait]
pub trait Api: Respond {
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
    async fn write(&self, update: Update) -> Result<Receipt> {
        only(self.write_batch(vec![update]).await)
    }
    /// Writes updates in order, and gives a result for each.
    async fn write_batch(&self, updates: Vec<Update>) -> Vec<Result<Receipt>>;
    /// Accepts all of the updates or none.
    async fn write_atomic(&self, updates: Vec<Update>) -> Result<Vec<Receipt>>;
    /// The record with the pending updates laid over it.
    async fn get(&self, record: RecordId) -> Result<Option<Record>> {
        ask(self, Request::Get(record, Read::default())).await
    }
    /// Reads several records, and gives them in order.
    async fn get_many(&self, records: Vec<RecordId>, how: &Read) -> Result<Vec<Option<Record>>>;
    /// Estimates the members that a distinct count has in any of these records.
    async fn count_distinct(&self, records: Vec<RecordId>, field: &str) -> Result<u64> {
        let read = |ids: &[RecordId], how| {
            let ids = ids.to_vec();
            async move { self.get_many(ids, &how).await }
        };
        count_distinct(&records, field, read).await
    }
    /// Ends when everything accepted so far is stored or a dead letter.
    async fn flush(&self) -> Result<()> {
        ask(self, Request::Flush).await
    }
    /// Refuses new writes, and stores what is pending.
    async fn shutdown(&self, deadline: Duration) -> Result<()>;
    /// Totals since the start, and the present state.
    async fn stats(&self) -> Result<Stats> {
        ask(self, Request::Stats).await
    }
    /// The hottest and the largest records.
    async fn top(&self) -> Result<Top> {
        ask(self, Request::Top).await
    }
    /// Up to `limit` dead letters with an id above `after`, oldest first.
    async fn dead_letters(&self, mut after: u64, limit: usize) -> Result<Vec<DeadLetter>> {
        let mut letters = Vec::new();
        while letters.len() < limit {
            let limit = (limit - letters.len()).try_into().unwrap_or(u32::MAX);
            let page: Vec<DeadLetter> = ask(self, Request::Letters { after, limit }).await?;
            let Some(last) = page.last() else { break };
            after = last.id;
            letters.extend(page);
        }
        Ok(letters)
    }
    /// Sends each of these dead letters again, as a new update.
    async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
        ask(self, Request::RetryLetters(ids.into())).await
    }
    /// Discards these dead letters.
    async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
        ask(self, Request::DropLetters(ids.into())).await
    }
}

#[async_trait]
impl Respond for Coalescer {
    async fn respond(&self, request: Request) -> Result<Response> {
        match self.inner.draining.as_ref().and_then(|_| Outbox::new(self.host())) {
            Some(outbox) => outbox.respond(request, |it| self.respond_alone(it)).await,
            None => self.respond_alone(request).await,
        }
    }
}

impl Coalescer {
    async fn respond_alone(&self, request: Request) -> Result<Response> {
        Ok(match request {
            Request::Get(record, how) => self.get_with(record, &how).await?.into(),
            Request::Flush => self.engine().flush().await?.into(),
            Request::Stats => self.stats().into(),
            Request::Top => self.top().into(),
            Request::Letters { after, limit } => {
                self.dead_letters_within(after, limit as usize, PAGE_BYTES).into()
            }
            Request::RetryLetters(ids) => self.retry_own_letters(&ids).await?.into(),
            Request::MendLetters(ids, mend) => self.mend_dead_letters(&ids, &mend).await?.into(),
            Request::DropLetters(ids) => self.drop_own_letters(&ids).await?.into(),
            Request::Position(producer) => self.engine().position(&producer).await?.into(),
            Request::Settle(mut records) => {
                let spell = |record| _ = self.intake().spell(record, &mut Default::default());
                records.iter_mut().for_each(spell);
                self.engine().settle(&records).await?.into()
            }
            Request::History(query) => self.engine().history_page(query).await?.into(),
            Request::Pause(table) => {
                table.iter().try_for_each(|table| self.intake().check_table(table))?;
                self.engine().set_paused(table, true).await?.into()
            }
            Request::Resume(table) => self.engine().set_paused(table, false).await?.into(),
        })
    }
}

#[async_trait]
impl Api for Coalescer {
    fn with_ack(&self, ack: Ack) -> Self {
        self.with_ack(ack)
    }
    fn with_max_wait(&self, max_wait: Duration) -> Self {
        self.with_max_wait(max_wait)
    }
    async fn write_batch(&self, updates: Vec<Update>) -> Vec<Result<Receipt>> {
        self.write_batch(updates).await
    }
    async fn write_atomic(&self, updates: Vec<Update>) -> Result<Vec<Receipt>> {
        self.write_atomic(updates).await
    }
    async fn get_many(&self, records: Vec<RecordId>, how: &Read) -> Result<Vec<Option<Record>>> {
        self.get_many(records, how).await
    }
    async fn shutdown(&self, deadline: Duration) -> Result<()> {
        self.shutdown(deadline).await
    }
}
