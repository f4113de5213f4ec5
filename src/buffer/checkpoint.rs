//! Hands the journal its groups, and weaves checkpoints into them.
//!
//! A checkpoint carries everything pending into a new segment, a chunk with each group, so that
//! no record pins an old segment and no writer waits for more than a chunk.

use std::borrow::Cow;

use super::{Buffer, Now, ids, pending::Slot};
use crate::{
    Error,
    journal::{Carried, CarriedFlush, Entry, Group, Opens},
    model::Text,
};

const CHUNK_BYTES: u64 = 64 << 10;
const CHUNK_STEPS: usize = 1 << 14;

#[derive(Default)]
pub struct Checkpoints {
    pub journal_bytes: u64,
    /// Why the log is not known to be good. Only a new base clears it.
    pub fault: Option<Error>,
    pub needs_base: bool,
    /// Asked for ahead of its time.
    is_wanted: bool,
    cursor: Option<Cursor>,
    /// What the last checkpoint took, or the running one so far.
    carried_bytes: u64,
}

/// What is left to carry. Whatever came after the checkpoint began is in its segment already.
struct Cursor {
    slots: std::ops::Range<Slot>,
    ids: std::ops::Range<u64>,
    after_letter: u64,
    after_producer: Option<Text>,
}

impl Buffer {
    /// No less than a checkpoint would take.
    #[inline]
    fn live_bytes(&self) -> u64 {
        self.memory() + self.ids.len() as u64 * ids::JOURNAL_BYTES + self.producers.weight()
    }

    /// Garbage below this size is not worth a checkpoint.
    fn slack(&self) -> u64 {
        (self.settings.max_journal / 32).min(16 << 20)
    }

    /// Keeps room for one checkpoint, and for as much again written alongside it.
    #[inline]
    pub(super) fn journal_has_room(&mut self, weight: u64) -> bool {
        let used = self.checkpoints.journal_bytes + self.tail.len() as u64;
        let has_room = used + 2 * self.live_bytes() + 3 * weight <= self.settings.max_journal;
        if !has_room && used > self.checkpoints.carried_bytes + self.slack() {
            self.checkpoints.is_wanted = true;
        }
        has_room
    }

    /// Asks for a checkpoint if it would be quick, so that little is left on disk.
    pub fn tidy(&mut self) {
        let live = self.live_bytes();
        self.checkpoints.is_wanted |= live < 4 << 20 && live < self.checkpoints.journal_bytes;
    }

    fn needs_checkpoint(&self) -> bool {
        let Checkpoints { journal_bytes, carried_bytes, needs_base, is_wanted, .. } =
            self.checkpoints;
        let worth_keeping = (self.live_bytes() / 4 * 7).min(2 * carried_bytes);
        needs_base || is_wanted || journal_bytes > self.slack() + worth_keeping
    }

    pub fn has_group(&self) -> bool {
        !self.tail.is_empty() || self.checkpoints.cursor.is_some() || self.needs_checkpoint()
    }

    /// The next group to write. Report on it with [`written`](Self::written) before taking another.
    pub fn take_group(&mut self, spare: Vec<u8>, now: Now) -> Option<Group> {
        let mut opens = None;
        if self.checkpoints.cursor.is_none() && self.needs_checkpoint() {
            opens = Some(if self.checkpoints.needs_base { Opens::Base } else { Opens::Next });
            self.begin_checkpoint(now);
        }
        let ends_checkpoint = self.continue_checkpoint(now);
        if self.checkpoints.cursor.is_some() && self.tail.is_empty() {
            self.tail.mark(now.wall);
        }
        let group = (!self.tail.is_empty()).then(|| self.tail.take(spare))?;
        self.checkpoints.journal_bytes += group.bytes.len() as u64;
        Some(Group { opens, ends_checkpoint, ..group })
    }

    /// Takes the log's word on the last group, and its size on disk.
    pub fn written(&mut self, outcome: &Result<bool, Error>, journal_bytes: u64) {
        let checkpoints = &mut self.checkpoints;
        checkpoints.journal_bytes = journal_bytes;
        match outcome {
            Ok(true) => (checkpoints.fault, checkpoints.needs_base) = (None, false),
            Ok(false) => {}
            // A retried sync proves nothing, so memory is written out anew to a fresh file.
            Err(error) => {
                (checkpoints.fault, checkpoints.needs_base) = (Some(error.clone()), true);
                checkpoints.cursor = None;
            }
        }
    }

    fn begin_checkpoint(&mut self, now: Now) {
        self.ids.expire(&self.settings, now);
        self.producers.expire(&self.settings, now);
        let store = Cow::Borrowed(&self.settings.store);
        self.tail
            .push(now.wall, &Entry::CheckpointBegin { store, last_letter: self.letters.last_id });
        self.checkpoints.carried_bytes = 0;
        self.checkpoints.cursor = Some(Cursor {
            slots: 0..self.records.end(),
            ids: 0..self.ids.end(),
            after_letter: 0,
            after_producer: None,
        });
    }

    /// Stages the next chunk, and says whether it was the last.
    fn continue_checkpoint(&mut self, now: Now) -> bool {
        let Some(mut cursor) = self.checkpoints.cursor.take() else { return false };
        let start = self.tail.len();
        // At least as much as was staged otherwise, or a checkpoint might never catch up.
        let end = start + start.max(CHUNK_BYTES.min(self.slack()) as usize);
        let mut steps = 0..CHUNK_STEPS.max(start);
        let mut has_more = true;
        while has_more && self.tail.len() < end && steps.next().is_some() {
            has_more = self.carry_next(&mut cursor, now);
        }
        self.checkpoints.carried_bytes += (self.tail.len() - start) as u64;
        if has_more {
            self.checkpoints.cursor = Some(cursor);
        } else {
            self.checkpoints.is_wanted = false;
            self.tail.push(now.wall, &Entry::CheckpointEnd);
        }
        !has_more
    }

    fn carry_next(&mut self, cursor: &mut Cursor, now: Now) -> bool {
        if let Some(slot) = cursor.slots.next() {
            self.carry(slot, now);
        } else if let Some((place, hash, second)) =
            self.ids.from(cursor.ids.start).filter(|id| id.0 < cursor.ids.end)
        {
            cursor.ids.start = place + 1;
            self.tail.push(now.wall, &Entry::Id(hash, second));
            if let Some(reply) = self.ids.reply(&hash) {
                self.tail.push(now.wall, &Entry::Reply(hash, Cow::Borrowed(reply)));
            }
        } else if let Some((name, entry)) = self.producers.after(cursor.after_producer.as_ref()) {
            cursor.after_producer = Some(name);
            self.tail.push(now.wall, &entry);
        } else if let Some(letter) = self.letters.after(cursor.after_letter).next() {
            cursor.after_letter = letter.id;
            self.tail.push(now.wall, &Entry::Letter(Cow::Borrowed(letter)));
        } else {
            return false;
        }
        true
    }

    pub(super) fn carry(&mut self, slot: Slot, now: Now) {
        let Some(pending) = self.records.get(slot).filter(|pending| !pending.is_idle()) else {
            return;
        };
        let flush = pending.underway().map(|underway| CarriedFlush {
            id: underway.original().id(),
            patch: Cow::Borrowed(underway.original().patch()),
            doubt_since: underway.doubt_since.unwrap_or(now.wall),
            rejected: underway.rejected.as_ref().map(|(_, why)| (why.clone(), underway.flush.id())),
            parts: Cow::Borrowed(&underway.parts),
        });
        let carried = Carried {
            record: Cow::Borrowed(&pending.id),
            open: Cow::Borrowed(&pending.open),
            flush,
        };
        self.tail.push(now.wall, &Entry::Carry(Box::new(carried)));
    }
}
