//! Listing, retrying and dropping dead letters.

use std::time::Duration;

use super::Coalescer;
use crate::{
    DeadLetter, Result,
    buffer::{Buffer, Now},
};

impl Coalescer {
    /// Up to `limit` dead letters with an id above `after`, oldest first. Ids start at 1.
    pub fn dead_letters(&self, after: u64, limit: usize) -> Vec<DeadLetter> {
        self.shared().with(|core, _| core.buffer.dead_letters(after, limit))
    }

    /// Sends each of these dead letters again, as a new update. If the store still refuses it, it
    /// comes back under a new id. One that fails stops no other, and the first error is returned.
    pub async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
        self.each_letter(ids, Buffer::retry_letter).await
    }

    /// Discards these dead letters. One that fails stops no other, and the first error is returned.
    pub async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
        self.each_letter(ids, Buffer::drop_letter).await
    }

    async fn each_letter(
        &self,
        ids: &[u64],
        act: fn(&mut Buffer, u64, Now) -> Result<()>,
    ) -> Result<()> {
        let (shared, mut outcome) = (self.shared(), Ok(()));
        for &id in ids {
            outcome = outcome.and(loop {
                match shared.with(|core, now| act(&mut core.buffer, id, now)) {
                    Err(error) if error.is_full() => {
                        tokio::time::sleep(Duration::from_millis(10)).await
                    }
                    done => break done,
                }
            });
        }
        shared.changed.notify_waiters();
        shared.durable(shared.with(|core, _| core.buffer.tail.position())).await.and(outcome)
    }
}
