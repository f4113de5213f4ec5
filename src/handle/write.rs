//! The ways to write, and when a write is acknowledged.

use std::{future::IntoFuture, time::Duration};

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::Coalescer;
use crate::{
    Error, ErrorKind, Receipt, RecordId, Result, Update, Value, buffer::Submission,
    clock::wall_clock,
};

/// When a write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Ack {
    /// Once it is in memory. A crash within the next sync loses it.
    Buffered,
    /// Once the journal has synced it. It survives `kill -9` and power loss.
    #[default]
    Durable,
    /// Once the store has it, which takes up to a window. It survives the loss of the local disk.
    Stored,
}

/// Some caps ease with time alone, so a waiting writer looks again this often.
const RECHECK: Duration = Duration::from_millis(250);

impl Coalescer {
    /// A handle whose writes are acknowledged at this level.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        Self { ack, ..self.clone() }
    }

    /// A handle whose writes wait at most this long for room, and then get `RecordFull` or
    /// `BufferFull`. Without it they wait as long as it takes.
    #[must_use]
    pub fn with_max_wait(&self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self.clone() }
    }

    /// Writes one update. If the future is dropped, the update is accepted whole or not at all.
    pub async fn write(&self, update: Update) -> Result<Receipt> {
        only(self.run(self.submission([Ok(update)])).await)
    }

    /// Writes updates in order, and gives a result for each. One that is refused stops no other.
    pub async fn write_batch(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        self.run(self.submission(updates.into_iter().map(Ok))).await
    }

    /// Subtracts `amount` from a field if at least that much is left, and says whether it did.
    ///
    /// The store decides. To make a retry safe, [`write`](Self::write) an [`Update::take`] with an id.
    pub async fn take(
        &self,
        record: impl Into<RecordId>,
        field: &str,
        amount: impl Into<Value>,
    ) -> Result<bool> {
        Ok(self.write(Update::new(record).take(field, amount)).await?.granted() == Some(true))
    }

    /// Accepts all of the updates or none. Their records still reach the store one by one.
    pub async fn write_atomic(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<Vec<Receipt>> {
        let mut submission = self.submission(updates.into_iter().map(Ok));
        submission.is_atomic = true;
        self.run(submission).await.into_iter().collect()
    }

    /// Accepts an update now or refuses it now, without waiting for room.
    ///
    /// Await the [`Accepted`] for the acknowledgement, or drop it.
    pub fn try_write(&self, update: Update) -> Result<Accepted> {
        let mut submission = self.submission([Ok(update)]);
        self.offer(&mut submission, true);
        submission
            .results
            .iter()
            .try_for_each(|result| result.as_ref().map(drop).map_err(Error::clone))?;
        Ok(Accepted { coalescer: self.clone(), submission, at: Instant::now() })
    }

    pub(crate) fn submission(
        &self,
        updates: impl IntoIterator<Item = Result<Update>>,
    ) -> Submission {
        let mut submission =
            Submission::new(updates, &*self.shared().sink, &self.running.layouts, wall_clock());
        submission.wants_stored = self.ack == Ack::Stored;
        submission
    }

    async fn run(&self, mut submission: Submission) -> Vec<Result<Receipt>> {
        let started = Instant::now();
        self.admit(&mut submission, self.max_wait).await;
        self.acknowledge(submission, started).await
    }

    fn offer(&self, submission: &mut Submission, is_last_try: bool) {
        self.shared().with(|core, now| {
            core.buffer.submit(submission, now);
            if is_last_try || !submission.is_held_back() {
                core.callers += usize::from(self.ack == Ack::Durable);
                core.buffer.count_refused(
                    submission.results.iter().filter(|result| result.is_err()).count(),
                );
            }
        });
    }

    /// Ends when every update is judged, or the wait for room is over.
    pub(crate) async fn admit(&self, submission: &mut Submission, max_wait: Option<Duration>) {
        let mut waiting_since = None;
        loop {
            let changed = self.shared().changed.notified();
            let waited = waiting_since.map_or(Duration::ZERO, |since: Instant| since.elapsed());
            let left = max_wait.map_or(RECHECK, |max_wait| max_wait.saturating_sub(waited));
            self.offer(submission, left.is_zero());
            if left.is_zero() || !submission.is_held_back() {
                return submission.stop_waiting();
            }
            let (paused, on_records) = (Instant::now(), submission.waits_on_records());
            waiting_since.get_or_insert(paused);
            let _ = tokio::time::timeout(left.min(RECHECK), changed).await;
            self.shared().with(|core, _| core.buffer.count_wait(on_records, paused.elapsed()));
        }
    }

    pub(crate) async fn acknowledge(
        &self,
        submission: Submission,
        started: Instant,
    ) -> Vec<Result<Receipt>> {
        let Submission { mut results, claims, position, .. } = submission;
        let shared = self.shared();
        // Even for `Buffered`, a duplicate vouches for an original that may have asked for more.
        let needs_sync = |receipt: &Receipt| self.ack > Ack::Buffered || receipt.duplicate;
        if results.iter().flatten().any(needs_sync)
            && let Err(error) = shared.durable(position).await
        {
            let unsynced =
                results.iter_mut().filter(|result| result.as_ref().is_ok_and(needs_sync));
            unsynced.for_each(|result| *result = Err(error.clone()));
            return results;
        }
        let mut told_at = 0;
        for claim in &claims {
            let (stored, position) = tokio::select! {
                biased;
                stored = claim.stored() => stored,
                () = shared.stopped() => {
                    let why = "shut down before the update was stored; it stays in the journal";
                    (Err(Error::new(ErrorKind::TimedOut, why)), 0)
                }
            };
            told_at = told_at.max(position);
            results[claim.index] = results[claim.index].clone().and_then(|mut receipt| {
                if let Some(reply) = stored? {
                    receipt.reply.get_or_insert_default().absorb(reply);
                }
                if claim.asker.is_some() { receipt.answered() } else { Ok(receipt) }
            });
        }
        // Answers and rejections are journaled before they are given.
        if told_at > 0
            && let Err(error) = shared.durable(told_at).await
        {
            claims.iter().for_each(|claim| results[claim.index] = Err(error.clone()));
        }
        shared.meters.acks[self.ack as usize].record(started.elapsed());
        results
    }
}

pub(crate) fn only(mut results: Vec<Result<Receipt>>) -> Result<Receipt> {
    results.pop().unwrap_or_else(|| Err(Error::closed()))
}

/// An update that [`Coalescer::try_write`] accepted. Awaiting it gives the acknowledgement.
pub struct Accepted {
    coalescer: Coalescer,
    submission: Submission,
    at: Instant,
}

impl std::fmt::Debug for Accepted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Accepted").finish_non_exhaustive()
    }
}

impl IntoFuture for Accepted {
    type Output = Result<Receipt>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { only(self.coalescer.acknowledge(self.submission, self.at).await) })
    }
}
