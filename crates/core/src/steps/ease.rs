//! The short way in, for the usual call at the usual time.
//!
//! Its updates only change fields, nobody follows them, and all of them together come near no cap.
//! So that is checked once. An update then merges where it is, if its record has a window open.
//! Any other goes the long way, which gives the same result.

use super::{admit::Admission, common::live_bytes, pass::Pass};
use crate::submission::{Item, Submission};

impl Admission<'_> {
    /// It holds for a call's first try at most.
    pub(super) fn is_at_ease(&mut self, submission: &mut Submission, pass: &Pass) -> bool {
        let is_new = pass.has_new_numbers && pass.key_lacks.is_none();
        let is_at_ease = is_new && self.has_ample_room(submission, 0);
        submission.plain_bytes = None;
        is_at_ease
    }

    /// `unstaged` are the bytes of entries that are to be staged ahead of the call's.
    pub(super) fn has_ample_room(&self, submission: &Submission, unstaged: u64) -> bool {
        let Some(bytes) = submission.plain_bytes else { return false };
        let live = live_bytes(self.budgets, self.duplicates, self.writers, self.fences);
        let bytes = bytes + self.budgets.promised();
        !submission.terms.are_letters
            && self.budgets.is_far_from_cap(bytes)
            && self.staging.is_far_from_cap(bytes, unstaged + submission.encoded_bytes(), live)
            && self.letters.refuse_none()
            && self.records.unread.is_empty()
    }

    /// Whether more than its record's open patch must hear of the item.
    #[inline(always)]
    pub(super) fn is_followed(&self, Item { update, hash, .. }: &Item) -> bool {
        self.records.deadlines.of(&update.record, *hash).is_some()
            || self.copies.holds(&update.record, *hash)
    }

    /// Says whether it has admitted the item.
    #[inline(always)]
    pub(super) fn admit_at_ease(
        &mut self,
        item: &mut Item,
        submission: &Submission,
        pass: &mut Pass,
    ) -> bool {
        let (record, now) = (&item.update.record, pass.now.wall);
        if pass.rest.is_some() || !pass.records.is_empty() || self.is_followed(item) {
            return false;
        }
        let Some(slot) = self.records.find_hashed(item.hash, record) else { return false };
        let pending = &mut self.records[slot];
        let Some(growth) = item.merge_into(pending, self.settings.large_patch(), now) else {
            return false;
        };
        if growth != 0 {
            self.budgets.charge(pending.share, growth);
        }
        self.staging.tail.extend(now, submission.entries(item));
        self.resends().note_accepted(item, pass);
        true
    }
}
