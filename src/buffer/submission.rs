//! One call's updates, on their way into the buffer.

use std::collections::VecDeque;

use super::Claim;
use crate::{
    Error, Result,
    journal::Position,
    model::{Millis, Text, Update, limits},
    sink::Sink,
};

/// What became of an update that was not refused.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Receipt {
    /// It had been accepted before, so it was skipped.
    pub duplicate: bool,
}

/// Numbers a submission's updates, so that resending it is safe without ids.
#[derive(Clone, Debug)]
pub struct Origin {
    pub producer: Text,
    /// The number of the first update. The others follow on.
    pub first: u64,
    /// The producer will never resend a number below this.
    pub floor: u64,
}

pub struct Submission {
    /// The updates not yet judged or held back by a cap, with their places.
    pub(super) waiting: VecDeque<(usize, Update)>,
    pub results: Vec<Result<Receipt>>,
    pub is_atomic: bool,
    pub wants_stored: bool,
    pub origin: Option<Origin>,
    pub claims: Vec<Claim>,
    /// Where the journal must be for the results to hold.
    pub position: Position,
}

impl Submission {
    /// Makes every check that needs no lock.
    pub fn new(
        updates: impl IntoIterator<Item = Result<Update>>,
        sink: &dyn Sink,
        now: Millis,
    ) -> Self {
        let updates = updates.into_iter();
        let mut results = Vec::with_capacity(updates.size_hint().0);
        let mut waiting = VecDeque::with_capacity(results.capacity());
        for (index, update) in updates.enumerate() {
            results.push(update.and_then(|mut update| {
                check(&mut update, sink, now)?;
                waiting.push_back((index, update));
                Ok(Receipt::default())
            }));
        }
        Self {
            waiting,
            results,
            is_atomic: false,
            wants_stored: false,
            origin: None,
            claims: Vec::new(),
            position: 0,
        }
    }

    pub fn is_held_back(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Gives every waiting update this answer.
    pub(super) fn answer_waiting(&mut self, error: &Error) {
        self.waiting.iter().for_each(|&(index, _)| self.results[index] = Err(error.clone()));
    }
}

#[inline]
fn check(update: &mut Update, sink: &dyn Sink, now: Millis) -> Result<()> {
    update.validate()?;
    // Weight is never below encoded size, so only a heavy update needs measuring.
    if update.patch.weight() > limits::UPDATE_BYTES {
        let size =
            postcard::serialize_with_flavor(&update.patch, postcard::ser_flavors::Size::default());
        if !size.is_ok_and(|size: usize| size <= limits::UPDATE_BYTES) {
            return Err(Error::invalid("the update is over the limit of 16 MiB"));
        }
    }
    // The sink sees the expiry as it is about now. Acceptance fixes it anew.
    update.resolve(now);
    Ok(sink.prepare(&mut update.record, &mut update.patch)?)
}
