//! The stored record, plus what its fence lacks.
//!
//! A read, a local copy and the read cache all start from the record and the fence as the store had
//! them at one moment. Over that go the patches that the fence does not cover, so each counts once.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::{Ending, Fence, Flush, FlushId, Millis, Patch, Rejection, sink::Snapshot};

use crate::{
    division::{Division, Kind},
    records::{Open, Pending, Ticket},
};

/// Updates that the store may have applied or not.
pub(crate) enum Layer {
    Sealed {
        flush: Flush,
        /// The flush that cancels it, if it was rejected.
        cancel: Option<FlushId>,
        is_single: bool,
        division: Option<Division>,
    },
    Open {
        open: Open,
        ending: Option<Box<Ending>>,
        is_single: bool,
        /// It tells under which id the patch is sealed later.
        ticket: Option<Arc<Ticket>>,
    },
}

impl Layer {
    pub fn landed(flush: Flush) -> Self {
        Self::Sealed { flush, cancel: None, is_single: false, division: None }
    }

    /// All that the record has pending, oldest first. It copies no patch.
    pub fn all_of(pending: &Pending, ticket: Option<Arc<Ticket>>) -> Vec<Self> {
        let sealed = pending.underway().map(|underway| Self::Sealed {
            flush: underway.original().clone(),
            cancel: underway.rejected.is_some().then(|| underway.flush.id()),
            is_single: underway.makeup.updates() == 1,
            division: underway.division.as_deref().cloned(),
        });
        let is_single = pending.open_makeup.updates() == 1;
        let ending = pending.ending().cloned().map(Box::new);
        let open = || Self::Open { open: pending.open.clone(), ending, is_single, ticket };
        sealed.into_iter().chain(pending.has_open().then(open)).collect()
    }

    /// Its patches, but for those that a record which was read with this fence has already. Each
    /// comes with whether it is one update. `is_gone` is whether the record is absent without them.
    pub fn beyond(&self, fence: &Fence, is_gone: bool, now: Millis) -> Vec<(Cow<'_, Patch>, bool)> {
        let covers = |id: Option<&FlushId>| id.is_some_and(|&id| fence.covers(id));
        match self {
            Self::Sealed { flush, cancel, is_single, division } => {
                // Cancelling puts the rejected flush's id in the fence, without its patch.
                let lacks_it = !fence.covers(flush.id()) || covers(cancel.as_ref());
                let Some(division) = division else {
                    return Vec::from_iter(
                        lacks_it
                            .then(|| (Cow::Borrowed(flush.patch_for(is_gone, now)), *is_single)),
                    );
                };
                let pieces = if lacks_it { division.left() } else { division.unsent() };
                let pieces = pieces.iter();
                pieces
                    .map(|it| (Cow::Borrowed(&it.patch), matches!(it.kind, Kind::Update(_))))
                    .collect()
            }
            Self::Open { open, ending, is_single, ticket } => {
                let lacks_it = !covers(ticket.as_ref().and_then(|it| it.sealed_as.get()));
                let ending = ending.as_ref().filter(|it| is_gone && it.deadline <= now);
                let patch = || ending.map_or_else(|| open.patch(), |it| Cow::Borrowed(&it.after));
                Vec::from_iter(lacks_it.then(|| (patch(), *is_single)))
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
