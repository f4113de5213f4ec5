//! Tells a journal that is an old copy, whose pending updates may have been stored since.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use coalescer_core::{Batch, Core, Earlier, Micros};
use coalescer_model::{Error, ErrorKind, RecordId, Result};
use futures::future::join_all;

use super::{Host, host::from_store};

pub struct Restored {
    earlier: Earlier,
    /// What was recovered has a stamp below this.
    pub recovered_before: Micros,
    is_checked: AtomicBool,
}

impl Restored {
    /// How many records are read. Some stores keep a fence for each record or shard.
    pub const SAMPLE: usize = 16;

    pub fn new(core: &Core, is_allowed: bool) -> Self {
        let earlier = core.view().earlier_writers().clone();
        Self {
            is_checked: (is_allowed || earlier.is_empty()).into(),
            earlier,
            recovered_before: core.view().next_stamp(),
        }
    }

    /// The batch's recovered records, as far as the store must still be asked about them.
    pub fn unchecked(&self, batch: &Batch) -> Vec<RecordId> {
        if self.is_checked.load(Relaxed) {
            return Vec::new();
        }
        let recovered = batch
            .flushes
            .iter()
            .zip(&batch.sendings)
            .filter(|(_, it)| it.since < self.recovered_before);
        let step = batch.flushes.len().div_ceil(Self::SAMPLE);
        recovered.step_by(step).map(|(flush, _)| flush.record().clone()).collect()
    }

    /// The error is `Config` for an old copy, and `Unavailable` if the store told nothing.
    pub async fn check(&self, host: &Host, records: &[RecordId]) -> Result<()> {
        if self.is_checked.load(Relaxed) || records.is_empty() {
            return Ok(());
        }
        let is_behind = async |record| {
            let shard = host.sink.shard(record);
            let snapshot = from_store(host, record, &self.earlier.writers(shard), true).await?;
            Ok(self.earlier.are_behind(&snapshot.fence, shard))
        };
        let found: Vec<Result<bool>> = join_all(records.iter().map(is_behind)).await;
        if found.contains(&Ok(true)) {
            return Err(Error::config(
                "the store holds flushes that this journal never sent, so the data directory is a copy \
                 or was restored, and its pending updates may be stored already; remove it to drop them, \
                 or give --allow-restored to store them regardless",
            ));
        }
        let is_silent = |it: &Result<bool>| {
            it.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable)
        };
        if found.iter().all(is_silent) {
            return found.into_iter().try_for_each(|it| it.map(drop));
        }
        self.is_checked.store(true, Relaxed);
        Ok(())
    }

    pub fn forget_if_checked(&self, core: &mut Core) {
        if self.is_checked.load(Relaxed) {
            core.forget_earlier_writers();
        }
    }
}
