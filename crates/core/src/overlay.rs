//! The stored record, plus what its fence lacks.
//!
//! A read, a local copy and the read cache all start from the record and the fence as the store had
//! them at one moment. Over that go the patches that the fence does not cover, so each counts once.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::{Fence, Flush, FlushId, Millis, Patch, Rejection, sink::Snapshot};

use crate::records::{Open, Pending, Ticket};

/// A patch that the store may have applied or not.
pub enum Layer {
    /// With the flush that cancels it, if it was rejected.
    Sealed(Flush, Option<FlushId>),
    /// What is left of a rejected flush, and has not been sent yet.
    Part(Patch),
    /// With the ticket that tells under which id it is sealed later.
    Open(Open, Option<Arc<Ticket>>),
}

impl Layer {
    /// All that the record has pending, oldest first. It copies none but the parts.
    pub(crate) fn all_of(pending: &Pending, ticket: Option<Arc<Ticket>>) -> Vec<Self> {
        let mut layers = Vec::new();
        if let Some(underway) = pending.underway() {
            let cancel = underway.rejected.is_some().then(|| underway.flush.id());
            layers.push(Self::Sealed(underway.original().clone(), cancel));
            layers.extend(underway.parts.iter().rev().cloned().map(Self::Part));
        }
        layers.extend(pending.has_open().then(|| Self::Open(pending.open.clone(), ticket)));
        layers
    }

    /// Its patch, unless a record that was read with this fence has it already.
    pub fn beyond(&self, fence: &Fence) -> Option<Cow<'_, Patch>> {
        let covers = |id: Option<&FlushId>| id.is_some_and(|&id| fence.covers(id));
        match self {
            // Cancelling puts the rejected flush's id in the fence, without its patch.
            Self::Sealed(flush, cancel) => (!fence.covers(flush.id()) || covers(cancel.as_ref()))
                .then(|| Cow::Borrowed(flush.patch())),
            Self::Part(patch) => Some(Cow::Borrowed(patch)),
            Self::Open(open, ticket) => {
                (!covers(ticket.as_ref().and_then(|it| it.sealed_as.get()))).then(|| open.patch())
            }
        }
    }
}

/// Changes the record as the store will. `creates` is whether an update may make a record.
pub fn lay(
    snapshot: &mut Snapshot,
    patch: &Patch,
    creates: bool,
    now: Millis,
) -> Result<(), Rejection> {
    if creates || !patch.delete && !snapshot.is_missing() {
        return snapshot.apply(patch, now);
    }
    if patch.delete {
        snapshot.remove();
    }
    Ok(())
}
