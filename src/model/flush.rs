//! A sealed patch on its way to the store, and what can become of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Patch, RecordId, Rejection};

/// Names a flush for good: every resend carries the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlushId {
    /// New with each start of an instance, and below 2⁶³.
    pub writer: u64,
    /// Counts the writer's flushes from 1, without gaps. A record's flushes come in its order.
    pub sequence: u64,
}

/// A sealed patch with an id. It never changes, and cloning it is cheap.
#[derive(Clone, Debug)]
pub struct Flush(Arc<Sealed>);

#[derive(Debug)]
struct Sealed {
    id: FlushId,
    record: RecordId,
    patch: Patch,
    cancels: Option<FlushId>,
}

impl Flush {
    /// A flush of this patch. The coalescer makes its own; this is for testing a sink.
    pub fn new(id: FlushId, record: RecordId, patch: Patch) -> Self {
        Self(Arc::new(Sealed { id, record, patch, cancels: None }))
    }

    /// An empty flush that [cancels](Self::cancels) another.
    pub fn cancelling(id: FlushId, rejected: &Self) -> Self {
        let (record, cancels) = (rejected.record().clone(), Some(rejected.id()));
        Self(Arc::new(Sealed { id, record, patch: Patch::default(), cancels }))
    }

    /// Its id.
    pub fn id(&self) -> FlushId {
        self.0.id
    }

    /// The record to change.
    pub fn record(&self) -> &RecordId {
        &self.0.record
    }

    /// The change to make.
    pub fn patch(&self) -> &Patch {
        &self.0.patch
    }

    /// A rejected flush whose id must enter the fence with this one's, so that no late copy of it
    /// can apply. A flush that cancels has an empty patch. [`Fence`](super::Fence) handles this.
    pub fn cancels(&self) -> Option<FlushId> {
        self.0.cancels
    }
}

/// A sink's answer for one flush.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is durable in the store, now or from an earlier send.
    Applied,
    /// It [cancels](Flush::cancels) a flush that the fence covers already: a late copy applied.
    TooLate,
    /// This record is contended. Nothing was changed.
    Busy,
    /// The store or node cannot take it now, and nothing was changed. Bad credentials, a missing
    /// table and a full store belong here: an operator can mend them.
    Unavailable(String),
    /// It may or may not have been applied.
    InDoubt(String),
    /// The store will never take this patch. Nothing was changed.
    Rejected(Rejection),
}
