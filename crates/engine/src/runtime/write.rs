//! Offers a call's updates to the core, and waits for room and for the acknowledgement.

use std::{sync::Arc, time::Duration};

use coalescer_core::{Claim, Receipt, Submission, Terms, Waiter};
use coalescer_model::{Error, ErrorKind, Result};
use tokio::time::{Instant, timeout};

use super::{Engine, read::read_copy};

/// Some caps ease with time alone, and a batch can wait for several. Those look again this often.
const RECHECK: Duration = Duration::from_millis(250);

/// A call with fewer merges takes less time under the lock than the partitions' locks would.
const WIDE: usize = 32;

/// How soon an impatient caller learns that the store is failing.
pub const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// A store that is well answers in this time, however short the caller's wait.
const SHORTEST_ANSWER_WAIT: Duration = Duration::from_millis(250);

/// Gives up a place in the line if its writer is dropped.
struct InLine<'a>(&'a Engine, Option<Waiter>);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        if let Some(waiter) = &self.1 {
            self.0.locked(|core| core.leave_line(waiter));
        }
    }
}

impl Engine {
    /// One try. If it `will_wait` and is held back, go on with [`wait_for_room`](Self::wait_for_room) at once.
    #[inline]
    pub fn offer(self: &Arc<Self>, submission: &mut Submission, will_wait: bool) {
        let now = self.host.clock.now();
        submission.encode(now.wall);
        if submission.items() >= WIDE && self.pass(submission, now) {
            return;
        }
        self.locked(|core| {
            self.host.remapping.refuse_outdated(submission);
            core.submit(submission, will_wait, now);
            if submission.is_held_back() && core.ids().wants_shelving() {
                self.wake_shelf.notify_one();
            }
        });
        for (record, writers) in submission.to_read.drain(..) {
            self.host.runtime.spawn(read_copy(self.clone(), record, writers));
        }
    }

    /// Ends when every update is judged, or `max_wait` is over.
    pub async fn wait_for_room(self: &Arc<Self>, submission: &mut Submission, max_wait: Duration) {
        let started = Instant::now();
        loop {
            let paused = Instant::now();
            let left = max_wait.saturating_sub(paused - started);
            let mut place = InLine(self, submission.waiter.clone());
            match &place.1 {
                _ if left.is_zero() => {}
                _ if !submission.reads.is_empty() => {
                    let ends = submission.reads.iter().map(|read| read.opened());
                    _ = timeout(left.min(RECHECK), futures::future::join_all(ends)).await
                }
                Some(waiter) if submission.waits_for_one() => {
                    _ = timeout(left, waiter.called()).await
                }
                Some(waiter) => _ = timeout(left.min(RECHECK), waiter.called()).await,
                None => tokio::time::sleep(left.min(RECHECK)).await,
            }
            place.1 = None;
            let (on_records, waited) = (submission.waits_on_records(), paused.elapsed());
            self.locked(|core| core.count_wait(on_records, waited));
            let will_wait = started.elapsed() < max_wait;
            self.offer(submission, will_wait);
            if !will_wait || !submission.is_held_back() {
                return;
            }
        }
    }

    /// Waits for the journal, and for the store where the submission asks for that.
    pub async fn acknowledge(
        &self,
        submission: Submission,
        started: std::time::Instant,
    ) -> Vec<Result<Receipt>> {
        let Submission { mut results, claims, position, terms, .. } = submission;
        // Even a buffered duplicate vouches for an original that may have asked for more.
        let needs_sync = |receipt: &Receipt| !terms.is_buffered || receipt.duplicate;
        if results.iter().flatten().any(needs_sync)
            && let Err(error) = self.durable(position).await
        {
            let unsynced =
                results.iter_mut().filter(|result| result.as_ref().is_ok_and(needs_sync));
            unsynced.for_each(|result| *result = Err(error.clone()));
            return results;
        }
        let has_given_up = !claims.is_empty() && self.outwaits(&claims, &terms, started).await;
        let mut told_at = 0;
        for claim in &claims {
            let (stored, position) = tokio::select! {
                biased;
                stored = claim.stored() => stored,
                withdrawn = claim.withdrawn(), if has_given_up => withdrawn,
                () = self.stopped() => if claim.withdrawn_at().is_some() {
                    claim.withdrawn().await
                } else {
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
            && let Err(error) = self.durable(told_at).await
        {
            claims.iter().for_each(|claim| results[claim.index] = Err(error.clone()));
        }
        results
    }

    /// Waits for the answers as long as the caller does. Says whether it has asked for any to be withdrawn.
    async fn outwaits(&self, claims: &[Claim], terms: &Terms, started: std::time::Instant) -> bool {
        let Some(wait) = terms.answer_wait else { return false };
        let mut has_given_up = false;
        for claim in claims.iter().filter(|claim| claim.asker.is_some()) {
            loop {
                let left = wait.max(SHORTEST_ANSWER_WAIT).saturating_sub(started.elapsed());
                let step = if terms.is_impatient { left.min(LOOK_AGAIN) } else { left };
                tokio::select! {
                    biased;
                    () = claim.ticket.ended() => break,
                    _ = claim.withdrawn(), if has_given_up => break,
                    () = self.stopped() => return has_given_up,
                    () = tokio::time::sleep(step) => {}
                }
                self.with(|core, now| core.withdraw(claims, step == left, now));
                has_given_up = true;
                if step == left {
                    return true;
                }
            }
        }
        has_given_up
    }
}
