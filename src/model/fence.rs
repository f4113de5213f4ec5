//! What a store keeps in order to recognise a flush that it has applied.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Flush, FlushId, Outcome, Ranges};

/// The flushes that a store has applied.
///
/// A writer numbers its flushes without gaps, and each number is in the end applied or
/// cancelled. So the fence holds one range per writer, plus one for each flush still under way.
/// Store it in the same atomic step as the records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    pub(crate) writers: BTreeMap<u64, Ranges>,
}

impl Fence {
    /// Whether this flush was applied or cancelled.
    pub fn covers(&self, id: FlushId) -> bool {
        self.writers.get(&id.writer).is_some_and(|ranges| ranges.contains(id.sequence))
    }

    /// The answer for a flush that must not be applied, or `None` for one that is new.
    pub fn check(&self, flush: &Flush) -> Option<Outcome> {
        if self.covers(flush.id()) {
            return Some(Outcome::Applied);
        }
        flush.cancels().filter(|&id| self.covers(id)).map(|_| Outcome::TooLate)
    }

    /// Notes that a flush is applied.
    pub fn insert(&mut self, flush: &Flush) {
        for id in [flush.id()].into_iter().chain(flush.cancels()) {
            self.writers.entry(id.writer).or_default().insert(id.sequence, id.sequence);
        }
    }
}
