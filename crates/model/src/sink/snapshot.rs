//! What a read of the store gives.

use std::{fmt::Debug, panic::RefUnwindSafe, sync::Arc};

use crate::{Fence, Millis, Patch, Record, Rejection, timestamp};

/// A record and the fence, as of one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// The record, or `Record::default()` if there is none.
    pub record: Record,
    /// The flushes that the record reflects.
    pub fence: Fence,
    row: Option<Row>,
}

/// A record that is a row of typed columns. It can exist with no value in any of them.
#[derive(Clone, Debug)]
struct Row {
    exists: bool,
    columns: Arc<dyn Columns>,
}

/// What a table's defaults and types make of a patch.
pub trait Columns: Debug + Send + Sync + RefUnwindSafe {
    /// Changes the row, whole or not at all, and says whether it exists afterwards.
    fn apply(&self, row: &mut Record, exists: bool, patch: &Patch) -> Result<bool, Rejection>;

    /// What a new row starts with, or `None` if none may be made.
    fn blank(&self) -> Option<Record>;
}

impl Snapshot {
    /// A snapshot of these two.
    pub fn new(record: Record, fence: Fence) -> Self {
        Self { record, fence, row: None }
    }

    #[doc(hidden)]
    pub fn of_row(stored: Option<Record>, columns: Arc<dyn Columns>, fence: Fence) -> Self {
        let row = Some(Row { exists: stored.is_some(), columns });
        Self { record: stored.unwrap_or_default(), fence, row }
    }

    /// Whether the store has no such record.
    #[doc(hidden)]
    pub fn is_missing(&self) -> bool {
        self.row.as_ref().map_or(self.record.is_empty(), |row| !row.exists)
    }

    /// What a new record starts with, or `None` if the store would make none.
    #[doc(hidden)]
    pub fn blank(&self) -> Option<Record> {
        self.row.as_ref().map_or(Some(Record::default()), |row| row.columns.blank())
    }

    #[doc(hidden)]
    pub fn remove(&mut self) {
        self.record = Record::default();
        self.row.iter_mut().for_each(|row| row.exists = false);
    }

    /// Changes the record as the store will when it gets this patch, whole or not at all.
    #[doc(hidden)]
    pub fn apply(&mut self, patch: &Patch, now: Millis) -> Result<(), Rejection> {
        match &mut self.row {
            // Its caller has had no reply, and another instance's update may yet come first.
            _ if patch.has_premises() => {}
            Some(row) => row.exists = row.columns.apply(&mut self.record, row.exists, patch)?,
            None => drop(patch.apply(&mut self.record, timestamp(now))?),
        }
        Ok(())
    }
}
