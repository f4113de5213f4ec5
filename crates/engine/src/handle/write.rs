//! The ways to write, which all take the same three steps: check, admit and acknowledge.

use std::{
    future::IntoFuture,
    iter::once,
    time::{Duration, Instant},
};

use coalescer_core::{
    Receipt, Submission, Terms,
    account::{Holder, Reserved},
};
use coalescer_model::{Error, RecordId, Result, Update, Value, layouts};
use coalescer_support::clock::wall_clock;
use futures::{FutureExt, future::BoxFuture};

use super::{Coalescer, Feed, intake::Unsure};
use crate::hotkeys::Sampler;

/// When a write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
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

/// A buffered call spends one unit of its task's budget for each this many updates.
const UPDATES_PER_UNIT: usize = 8;

/// A call whose updates are checked.
pub struct Checked {
    submission: Submission,
    sampler: Sampler,
    unsure: Option<Unsure>,
    started: Instant,
    /// A service's. An embedded call's memory is its caller's.
    room: Option<Reserved>,
    batch: Batch,
}

/// The updates of an atomic batch that the store is to judge. They are checked when it is run.
type Batch = Option<Vec<Result<Update>>>;

impl Checked {
    /// What a call keeps once it is judged, and for each update's result and claim.
    const KEPT: (u64, u64) = (1024, 192);

    /// The call lets go of what it no longer needs, and waits only where waiting calls have room.
    #[inline]
    pub fn holding(self, room: Reserved) -> Self {
        Self { room: Some(room), ..self }
    }

    pub fn kept_bytes(updates: usize) -> u64 {
        Self::KEPT.0 + Self::KEPT.1 * updates as u64
    }
}

/// A call whose updates are all judged.
pub struct Admitted {
    pub(super) submission: Submission,
    pub(super) started: Instant,
    /// To be held until the results have been passed on.
    pub room: Option<Reserved>,
    batch: Batch,
}

impl Coalescer {
    /// A handle whose writes are acknowledged at this level.
    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        self.on_terms(ack, self.max_wait)
    }

    /// A handle whose writes wait at most this long for room, and then get `RecordFull` or
    /// `BufferFull`. Without it they wait as long as it takes.
    ///
    /// Unless it is zero, it also bounds the wait for the store's answer to a limit. That update is
    /// then withdrawn and gets `Unavailable`, once the store is certain not to have applied it.
    #[must_use]
    pub fn with_max_wait(&self, max_wait: Duration) -> Self {
        Self { max_wait, ..self.clone() }
    }

    #[doc(hidden)]
    pub fn on_terms(&self, ack: Ack, max_wait: Duration) -> Self {
        Self { ack: ack.max(self.least_ack), max_wait, ..self.clone() }
    }

    fn terms(&self) -> Terms {
        let answer_wait =
            Some(self.max_wait).filter(|it| ![Duration::ZERO, Duration::MAX].contains(it));
        Terms { answer_wait, ..Terms::default() }
    }

    /// Writes one update. If the future is dropped, the update is accepted whole or not at all.
    pub async fn write(&self, update: Update) -> Result<Receipt> {
        only(self.run(self.check(once(Ok(update)), self.terms())).await)
    }

    /// Writes updates in order, and gives a result for each. One that is refused stops no other.
    pub async fn write_batch(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        self.run(self.check(updates.into_iter().map(Ok), self.terms())).await
    }

    /// Subtracts `amount` from a field if at least that much is left, and says whether it did.
    ///
    /// To make a retry safe, [`write`](Self::write) an [`Update::take`] with an id.
    pub async fn take(
        &self,
        record: impl Into<RecordId>,
        field: &str,
        amount: impl Into<Value>,
    ) -> Result<bool> {
        Ok(self.write(Update::new(record).take(field, amount)).await?.granted() == Some(true))
    }

    /// Accepts all of the updates or none. If a limit of one fails, none is granted.
    ///
    /// Where the store judges them, it also writes them in one step. Other batches' records reach it one by one.
    pub async fn write_atomic(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Result<Vec<Receipt>> {
        let terms = Terms { is_atomic: true, ..self.terms() };
        self.run(self.check(updates.into_iter().map(Ok), terms)).await.into_iter().collect()
    }

    /// Accepts an update now or refuses it now, without waiting for room.
    ///
    /// Await the [`Accepted`] for the acknowledgement, or drop it.
    pub fn try_write(&self, update: Update) -> Result<Accepted> {
        let intake = self.intake();
        let Checked { mut submission, mut sampler, unsure, started, .. } =
            self.check(once(Ok(update)), Terms::default());
        if let Some(unsure) = unsure {
            // It cannot wait for the store, but the next try may find the schema learned.
            let (learner, table) = (intake.clone(), unsure.table().unwrap_or_default());
            self.engine().host.runtime.spawn(async move { learner.relearn(&table).await });
            intake
                .take_rest(unsure, false, &mut submission, &mut sampler, wall_clock)
                .now_or_never();
        }
        self.engine().offer(&mut submission, false);
        let admitted = self.judged(submission, sampler, started);
        admitted
            .submission
            .results
            .iter()
            .try_for_each(|result| result.as_ref().map(drop).map_err(Error::clone))?;
        Ok(Accepted { coalescer: self.clone(), admitted })
    }

    #[doc(hidden)]
    pub async fn run(&self, checked: Checked) -> Vec<Result<Receipt>> {
        self.acknowledge(self.admit(checked).await).await
    }

    /// The one way in, for every front end. The handle decides the terms of the acknowledgement.
    #[inline]
    #[doc(hidden)]
    pub fn check(&self, updates: impl Feed, terms: Terms) -> Checked {
        let started = Instant::now();
        let terms = Terms {
            is_buffered: self.ack == Ack::Buffered,
            wants_stored: self.ack == Ack::Stored,
            ..terms
        };
        let mut submission = Submission::new(terms, updates.least());
        let mut sampler = self.engine().detection.sampler();
        let remapping = &self.host().remapping;
        submission.remappings = (!submission.terms.are_letters).then(|| remapping.count());
        let (intake, mut batch) = (self.intake(), None);
        let unsure = if submission.terms.are_letters {
            updates
                .rest()
                .flatten()
                .for_each(|mut letter| _ = submission.push(&mut letter, None, false));
            None
        } else if submission.terms.is_atomic {
            let mut updates = Vec::from_iter(updates.rest());
            // One update is atomic by itself, on any store.
            if updates.iter().flatten().any(|update| intake.is_for_store(update)) {
                submission.terms.is_atomic = false;
                batch = (updates.len() > 1).then(|| std::mem::take(&mut updates));
            }
            match remapping.is_under_way() {
                true => Some(Unsure::unchecked(updates.into_iter())),
                false => {
                    intake.take(updates.into_iter(), &mut submission, &mut sampler, wall_clock)
                }
            }
        } else if remapping.is_under_way() {
            Some(Unsure::unchecked(updates.rest()))
        } else {
            intake.take(updates, &mut submission, &mut sampler, wall_clock)
        };
        Checked { submission, sampler, unsure, started, room: None, batch }
    }

    /// Offers the updates to the engine, and waits for room.
    #[doc(hidden)]
    pub async fn admit(&self, checked: Checked) -> Admitted {
        let Checked { mut submission, mut sampler, unsure, started, mut room, batch } = checked;
        if let Some(updates) = &batch {
            // It waits for the store, with its updates and a copy of them.
            let weight = |it: &Update| 4 * (size_of::<Update>() + it.patch.weight()) as u64;
            let bytes = Checked::kept_bytes(updates.len())
                + updates.iter().flatten().map(weight).sum::<u64>();
            room.iter_mut().for_each(|room| _ = room.try_move(Holder::Waiting, bytes));
            return Admitted { submission, started, room, batch };
        }
        if let Some(unsure) = unsure {
            let remapping = &self.host().remapping;
            if remapping.is_under_way() {
                Box::pin(remapping.ended()).await;
            }
            if unsure.is_unchecked() {
                submission.remappings = Some(remapping.count());
            }
            let intake = self.intake().clone();
            Box::pin(intake.take_rest(unsure, true, &mut submission, &mut sampler, wall_clock))
                .await;
        }
        let will_wait = !self.max_wait.is_zero();
        let kept = Checked::kept_bytes(submission.results.len());
        self.engine().offer(&mut submission, will_wait);
        if will_wait && submission.is_held_back() {
            let bytes = kept + submission.waiting_weight() as u64;
            let has_seat = room.as_mut().is_none_or(|room| room.try_move(Holder::Waiting, bytes));
            let max_wait = if has_seat { self.max_wait } else { Duration::ZERO };
            Box::pin(self.engine().wait_for_room(&mut submission, max_wait)).await;
        }
        if let Some(room) = &mut room
            && (submission.claims.is_empty() || !room.try_move(Holder::Waiting, kept))
        {
            room.resize(kept.min(room.bytes()));
        }
        Admitted { room, ..self.judged(submission, sampler, started) }
    }

    #[inline]
    fn judged(&self, mut submission: Submission, sampler: Sampler, started: Instant) -> Admitted {
        submission.stop_waiting();
        let is_accepted =
            |index: usize| submission.results[index].as_ref().is_ok_and(|it| !it.duplicate);
        self.engine()
            .detection
            .count(sampler, is_accepted, || self.engine().host.clock.now().steady);
        Admitted { submission, started, room: None, batch: None }
    }

    #[doc(hidden)]
    pub async fn acknowledge(
        &self,
        Admitted { submission, started, room: _room, batch }: Admitted,
    ) -> Vec<Result<Receipt>> {
        let results = match batch {
            Some(updates) => Box::pin(self.run_batch(updates, submission.terms)).await,
            None => self.engine().acknowledge(submission, started).await,
        };
        self.engine().host.meters.acks[self.ack as usize].record(started.elapsed());
        // A writer that never has to wait must still let others run.
        if self.ack == Ack::Buffered || results.iter().all(Result::is_err) {
            for _ in 0..results.len().div_ceil(UPDATES_PER_UNIT).max(1) {
                tokio::task::consume_budget().await;
            }
        }
        results
    }
}

pub fn only(mut results: Vec<Result<Receipt>>) -> Result<Receipt> {
    results.pop().unwrap_or_else(|| Err(Error::closed()))
}

/// An update that [`Coalescer::try_write`] accepted. Awaiting it gives the acknowledgement.
pub struct Accepted {
    coalescer: Coalescer,
    admitted: Admitted,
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
        Box::pin(async move { only(self.coalescer.acknowledge(self.admitted).await) })
    }
}

// As it travels between instances.
layouts! {
    enum Ack { 0 => Buffered, 1 => Durable, 2 => Stored, }
}
