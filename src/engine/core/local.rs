//! Local answers: an update is judged against a copy of its record, and then journaled as a plain one.

use std::borrow::Cow;

use super::{
    Core, LocalCopy, Now, Receipt, Submission,
    admit::Pass,
    copies::Lack,
    room::{Refusal, Wait},
    submission::Item,
};
use crate::{
    Error, ErrorKind, Result,
    journal::Entry,
    model::{Expiry, Fence, Flush, Name, Patch, Question, RecordId, Reply},
};

pub struct Judged {
    pub reply: Reply,
    /// To be accepted ahead of it, so that it counts in the lifetime that it was judged in.
    pub first: Option<Patch>,
}

impl Judged {
    #[inline]
    pub fn new(copy: &LocalCopy, question: &Question, patch: &Patch, now: Now) -> Result<Self> {
        let first = match (copy.deadline(), patch.expiry) {
            // What is still pending of the last rate window must not count in the next.
            // Nor must the old value, where the store's clock is behind.
            (Some(deadline), expiry)
                if deadline <= now.wall
                    && (matches!(expiry, Expiry::IfNone(_)) || !question.expects.is_empty()) =>
            {
                Some(Patch::deletion())
            }
            // A flush that comes after the expiry must not make a record that never expires.
            (Some(deadline), Expiry::Keep | Expiry::IfNone(_)) if !question.expects.is_empty() => {
                Some(Patch { expiry: Expiry::IfNone(deadline), ..Patch::default() })
            }
            _ => None,
        };
        Ok(Self { reply: copy.judge(question, patch, now.wall)?, first })
    }
}

impl Core {
    /// The copy of an item's record. Without one, a read begins.
    #[inline]
    pub(super) fn copy_for(
        &mut self,
        item: &Item,
        question: &Question,
        submission: &mut Submission,
        now: Now,
    ) -> Result<&LocalCopy, Refusal> {
        let (record, Self { copies, records, writers, sink, .. }) = (&item.update.record, self);
        let read = || {
            let underway = records.find(record).and_then(|slot| records[slot].underway());
            submission
                .to_read
                .push((record.clone(), writers.that_reach(sink.shard(record), underway)));
        };
        copies.look_up(record, item.hash, question, now.steady, read).map_err(|lack| {
            match lack {
                Lack::Failed(cause) => {
                    return cause
                        .clone()
                        .context("no local copy of the record")
                        .caused_by(cause)
                        .into();
                }
                Lack::Reading(end) => submission.reads.push(end),
                Lack::TooManyReads => {}
            }
            let why = "the record is being read for its local copy; retry later";
            Refusal { error: Error::new(ErrorKind::RecordFull, why), wait: Some(Wait::ForCopy) }
        })
    }

    /// Takes the end of a read for a copy. Gives a field that somebody else has changed.
    pub fn copy_was_read(
        &mut self,
        record: &RecordId,
        read: Result<(LocalCopy, Fence)>,
        now: Now,
    ) -> Option<Name> {
        let (started, landed) = self.copies.end_read(record)?;
        let (mut copy, fence) =
            read.map_err(|error| self.copies.fail(record, error, now.steady)).ok()?;
        let is_missing = |flush: &&Flush| !fence.covers(flush.id());
        landed.iter().filter(is_missing).for_each(|flush| copy.apply(flush.patch(), now.wall));
        let pending = self.records.find(record).map(|slot| &self.records[slot]);
        if let Some(underway) = pending.and_then(|pending| pending.underway()) {
            let is_cancelled = underway.rejected.is_some() && fence.covers(underway.flush.id());
            if is_cancelled || is_missing(&underway.original()) {
                copy.apply(underway.original().patch(), now.wall);
            }
            underway.parts.iter().rev().for_each(|part| copy.apply(part, now.wall));
        }
        if let Some(pending) = pending.filter(|pending| pending.has_open()) {
            copy.apply(&pending.open.patch(), now.wall);
        }
        let changed = self.copies.install(record, copy, started, now);
        self.totals.outside_changes += u64::from(changed.is_some());
        changed
    }

    /// Accepts what [comes first](Judged::first).
    pub(super) fn accept_first(
        &mut self,
        item: &Item,
        first: Patch,
        pass: &Pass,
    ) -> Result<(), Refusal> {
        let record = &item.update.record;
        let target = self.check_record(record, item.hash, &first, 0, pass)?;
        self.check_room([&target].into_iter(), 0, pass)?;
        let entry = Entry::Update(Cow::Borrowed(record), Cow::Borrowed(&first));
        self.staging.tail.push(pass.now.wall, &entry);
        self.merge(&target, record, first, 0, pass.now);
        Ok(())
    }

    /// Counts the reply to an update that was just accepted, and keeps it for a resend.
    #[inline]
    pub(super) fn tell(&mut self, item: &Item, reply: Reply, pass: &mut Pass) -> Receipt {
        if item.local_question().is_some_and(|question| question.expects.is_empty()) {
            self.totals.count_reply(&reply);
        }
        self.totals.missing_rows += u64::from(reply.is_missing);
        for id in item.ids() {
            self.duplicates.ids.keep_reply(id, &reply);
            self.staging.tail.push(pass.now.wall, &Entry::Reply(id, Cow::Borrowed(&reply)));
        }
        pass.told.push(item.index);
        Receipt { duplicate: false, reply: Some(Box::new(reply)) }
    }
}
