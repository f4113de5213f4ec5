//! A sealed patch on its way to the store, and what can become of it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use serde::{Deserialize, Serialize};

use crate::{Answer, Patch, RecordId, Rejection, Text};

/// Names a flush for good: every resend carries the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlushId {
    /// New with each start of an instance, and below 2⁶³.
    pub writer: u64,
    /// Counts the writer's flushes from 1, without gaps. A record's next flush gets its number only
    /// once the store has answered for its last.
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
    /// The writer's earlier flushes whose answers the fence need not keep any longer.
    releases: Box<[u64]>,
    /// What the sink said of the record's size, plus one.
    bytes: AtomicU64,
    members: AtomicU64,
}

impl Flush {
    /// Its allocation, without what its record and patch own.
    #[doc(hidden)]
    pub const BYTES: usize = size_of::<Sealed>() + 2 * size_of::<usize>();

    /// A flush of this patch. The coalescer makes its own; this is for testing a sink.
    pub fn new(id: FlushId, record: RecordId, patch: Patch) -> Self {
        Self::releasing(id, record, patch, None, Box::default())
    }

    #[doc(hidden)]
    pub fn releasing(
        id: FlushId,
        record: RecordId,
        patch: Patch,
        cancels: Option<FlushId>,
        releases: Box<[u64]>,
    ) -> Self {
        let (bytes, members) = Default::default();
        Self(Arc::new(Sealed { id, record, patch, cancels, releases, bytes, members }))
    }

    /// An empty flush that [cancels](Self::cancels) another.
    pub fn cancelling(id: FlushId, rejected: &Self) -> Self {
        let (record, cancels) = (rejected.record().clone(), Some(rejected.id()));
        let releases = if rejected.id().writer == id.writer { rejected.releases() } else { &[] };
        Self::releasing(id, record, Patch::default(), cancels, releases.into())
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

    /// Tells the detection of large records how big the record now is: its bytes, and the
    /// members of its largest list, set or map. Call it where that is cheap, with 0 for unknown.
    pub fn report_size(&self, bytes: u64, members: u64) {
        self.0.bytes.store(bytes.saturating_add(1), Ordering::Relaxed);
        self.0.members.store(members, Ordering::Relaxed);
    }

    #[doc(hidden)]
    pub fn reported_size(&self) -> Option<(u64, u64)> {
        let bytes = self.0.bytes.load(Ordering::Relaxed).checked_sub(1)?;
        Some((bytes, self.0.members.load(Ordering::Relaxed)))
    }

    #[doc(hidden)]
    pub fn releases(&self) -> &[u64] {
        &self.0.releases
    }
}

/// A sink's answer for one flush.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is durable in the store, now or from an earlier send.
    Applied,
    /// It is applied, and it held takes. [`Fence`](super::Fence) gives this where it is due.
    Answered(Answer),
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
    /// The store refuses it for what other records hold, as a foreign key does. Nothing was
    /// changed. It is sent again after the updates that were accepted earlier, and counts as
    /// rejected once those no longer help.
    Conflict(Conflict),
}

impl Outcome {
    /// Whether it says that the store has the flush, or the one that it was to cancel.
    #[doc(hidden)]
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Applied | Self::Answered(_) | Self::TooLate)
    }
}

/// Why the store refused a flush for what other records hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Conflict {
    #[doc(hidden)]
    pub why: Rejection,
    #[doc(hidden)]
    pub tables: Arc<[Text]>,
}

impl Conflict {
    /// `tables` are those whose pending updates may lift the conflict, besides the flush's own.
    pub fn new(why: Rejection, tables: Arc<[Text]>) -> Self {
        Self { why, tables }
    }
}
