//! The core's side of the [partitions](crate::partitions): which calls may enter them, and the
//! staging of what those have merged.

use std::sync::Arc;

use super::{admit::Admission, common::share_of};
use crate::{
    Origin,
    partitions::{NO_SHARE, Passed},
    submission::Submission,
};

/// What is checked at each entry must stay short.
const MOST_CALLS: usize = 64;

/// The calls that have entered since the last join.
#[derive(Default)]
pub struct Entered {
    calls: usize,
    /// Of their journal entries.
    bytes: u64,
    producers: Vec<Numbers>,
}

struct Numbers {
    origin: Arc<Origin>,
    first: u64,
    last: u64,
}

fn span(origin: &Origin) -> (u64, u64) {
    let ends = origin.sequences.first().zip(origin.sequences.last());
    ends.map_or((0, 0), |(&first, &last)| (first, last))
}

impl Entered {
    pub fn is_empty(&self) -> bool {
        self.calls == 0
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the call would be judged the same once these are staged.
    pub fn can_be_followed_by(&self, submission: &Submission) -> bool {
        let is_apart = |next: &Origin| {
            let (first, last) = span(next);
            let mut own = self.producers.iter().filter(|it| it.origin.producer == next.producer);
            own.all(|it| {
                (it.last < first || last < it.first)
                    && it.origin.floor <= first
                    && it.origin.position.is_none()
            })
        };
        self.calls < MOST_CALLS && submission.terms.origin.as_ref().is_none_or(is_apart)
    }

    pub fn add(&mut self, submission: &Submission, passed: &Passed) {
        self.calls += 1;
        self.bytes += submission.encoded_bytes();
        if let (Some(numbered), Some((origin, _))) = (&submission.terms.origin, &passed.numbers) {
            let (first, last) = span(numbered);
            self.producers.push(Numbers { origin: origin.clone(), first, last });
        }
    }
}

impl Admission<'_> {
    /// Whether nothing but its own records can keep any of the call's updates from being accepted.
    pub fn may_enter(&self, submission: &Submission, unstaged: u64) -> bool {
        let producers = &self.duplicates.producers;
        let is_new = |origin: &Origin| {
            producers.knows(&origin.producer)
                && producers.are_new(origin)
                && (origin.position.is_none() || producers.check_position(origin).is_ok())
        };
        let follows_none = self.records.deadlines.weight() == 0 && self.copies.cache.weight() == 0;
        submission.terms.origin.as_ref().is_none_or(is_new)
            && self.has_ample_room(submission, unstaged)
            && (follows_none || !submission.waiting.iter().any(|item| self.is_followed(item)))
    }

    /// Does what admission would have done beside the merging.
    pub fn stage(&mut self, passed: Passed) {
        let Passed { now, caller, numbers, entries, updates, opened, growth } = passed;
        if updates == 0 {
            return;
        }
        self.staging.tail.set_caller(&caller);
        self.staging.tail.extend(now.wall, &entries);
        self.totals.accepted += updates;
        if let Some((origin, accepted)) = numbers {
            self.resends().note_numbers(&origin, &accepted, now);
        }
        growth.into_iter().for_each(|(share, bytes)| self.budgets.charge(share, bytes));
        for slot in opened.into_iter().flatten() {
            let pending = &mut self.records[slot];
            let is_new = pending.share == NO_SHARE;
            if is_new {
                pending.share = share_of(&pending.id, &**self.sink, self.budgets, self.shares);
                self.budgets.charge(pending.share, pending.weight() as i64);
            }
            self.merging().opened(slot, is_new, now);
        }
    }
}
