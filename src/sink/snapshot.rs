//! What a read of the store gives.

use crate::{
    Record,
    model::{Fence, Millis, Patch, Rejection, timestamp},
};

/// A record and the fence, as of one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The record, or `Record::default()` if there is none.
    pub record: Record,
    /// The flushes that the record reflects.
    pub fence: Fence,
}

impl Snapshot {
    /// A snapshot of these two.
    pub fn new(record: Record, fence: Fence) -> Self {
        Self { record, fence }
    }

    /// Whether the store has no such record.
    pub(crate) fn is_missing(&self) -> bool {
        self.record.is_empty()
    }

    /// Changes the record as the store will when it gets this patch, whole or not at all.
    pub(crate) fn apply(&mut self, patch: &Patch, now: Millis) -> Result<(), Rejection> {
        patch.apply(&mut self.record, timestamp(now)).map(drop)
    }
}
