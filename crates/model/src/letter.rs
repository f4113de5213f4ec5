//! What the store refused for good.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Patch, RecordId, Text, value::stored_time};

/// The table of the dead letters that hold an event or a row that could not be read.
pub const UNREADABLE: &str = "(source)";

/// What the store refused for good, or has lost. It is kept until retried or dropped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Names it within its data directory.
    pub id: u64,
    /// When it was refused.
    #[serde(with = "stored_time")]
    pub time: Timestamp,
    /// Its record.
    pub record: RecordId,
    /// The field at fault, if that is known.
    pub field: Option<Text>,
    /// What was not stored.
    pub patch: Patch,
    /// Why the store refused it.
    pub reason: String,
}

impl DeadLetter {
    #[doc(hidden)]
    pub fn new(
        id: u64,
        time: Timestamp,
        record: RecordId,
        field: Option<Text>,
        patch: Patch,
        reason: String,
    ) -> Self {
        Self { id, time, record, field, patch, reason }
    }

    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        2 * (size_of::<Self>() + self.record.weight()) + self.patch.weight() + self.reason.len()
    }
}
