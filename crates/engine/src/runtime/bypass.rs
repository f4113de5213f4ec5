//! For a caller who goes to the store itself: stores what is pending first, and forgets afterwards.

use coalescer_model::{Flush, RecordId, Result};

use super::{Engine, write::LOOK_AGAIN};

/// Gives the other records that the store takes for the same as one.
pub type Twins = Box<dyn Fn(&RecordId) -> Vec<RecordId> + Send + Sync>;

impl Engine {
    pub fn set_twins(&self, twins: Twins) {
        let _ = self.twins.set(twins);
    }

    pub fn forget_all(&self) {
        self.locked(|core| core.reading().discard_copies());
        self.reads.cache().into_iter().for_each(|mut cache| cache.cache.discard_all());
    }

    /// Whether the cache would serve the record. Until it does, each call counts as a read.
    pub fn is_read_often(&self, record: &RecordId) -> bool {
        let (settings, now) = (&self.host.config.reads, || self.host.clock.now().steady);
        settings.cache > 0
            && (self.reads.cache().is_some_and(|mut it| it.cache.get(record).is_some())
                || self.detection.lock().read(record, now()) >= settings.cache_rate)
    }

    /// Waits until what these records have pending is stored.
    pub async fn settle(&self, records: &[RecordId]) -> Result<()> {
        self.settle_pending(records).await?;
        // Only its journal can tell that the engine still owns these records.
        if self.log.can_be_taken_over { self.journaled().await } else { Ok(()) }
    }

    pub(crate) async fn settle_pending(&self, records: &[RecordId]) -> Result<()> {
        let tickets = self.locked(|core| {
            records.iter().try_for_each(|record| core.view().check_read(record)).map(|()| {
                Vec::from_iter(records.iter().filter_map(|it| Some((it, core.hurry_record(it)?))))
            })
        })?;
        for (record, ticket) in &tickets {
            loop {
                tokio::select! {
                    biased;
                    () = ticket.ended() => break,
                    () = self.stopped() => return Err(self.closed()),
                    () = tokio::time::sleep(LOOK_AGAIN) => {}
                }
                // All that it waits for may have been withdrawn.
                if !self.locked(|core| core.view().has_pending(record)) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Drops what local answers and the cache hold of these records.
    pub fn forget(&self, records: &[RecordId]) {
        self.locked(|core| records.iter().for_each(|record| core.reading().discard_copy(record)));
        if let Some(mut cache) = self.reads.cache() {
            records.iter().for_each(|record| cache.cache.discard(record));
        }
    }

    /// For flushes that may have landed, and have changed other records than their own.
    pub(super) fn forget_others(&self, flushes: &[Flush]) {
        if let Some(mut cache) = self.reads.cache() {
            let members = flushes.iter().flat_map(|flush| flush.patch().members());
            members.for_each(|member| cache.cache.discard(&member.record));
        }
        if let Some(twins) = self.twins.get() {
            self.forget(&Vec::from_iter(flushes.iter().flat_map(|flush| twins(flush.record()))));
        }
    }
}
