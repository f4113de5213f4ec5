//! Hands the journal its groups, and weaves checkpoints into them.
//!
//! A checkpoint carries everything pending into a new segment, a chunk with each group, so that
//! no record pins an old segment and no writer waits for more than a chunk.

use std::borrow::Cow;

use coalescer_model::Result;

use super::{common::live_bytes, lend::Entered};
use crate::{
    budgets::{Budgets, Cap},
    duplicates::Duplicates,
    fences::Fences,
    history::Kept,
    journal::{Entry, Group, GroupNumber, Log, Usage},
    letters::Letters,
    records::{Records, WARMED},
    schedule::Schedule,
    settings::Settings,
    sleepers::Sleepers,
    staging::{Cursor, Staging},
    time::Now,
    writers::Writers,
};

/// Empty slots take no bytes, so a chunk is limited in steps too.
const CHUNK_STEPS: usize = 1 << 14;

pub struct Journaling<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) records: &'a Records,
    pub(crate) entered: &'a Entered,
    pub(crate) duplicates: &'a Duplicates,
    pub(crate) letters: &'a Letters,
    pub(crate) writers: &'a Writers,
    pub(crate) fences: &'a Fences,
    pub(crate) schedule: &'a Schedule,
    pub(crate) history: &'a mut Kept,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) staging: &'a mut Staging,
    pub(crate) sleepers: &'a mut Sleepers,
}

impl Journaling<'_> {
    #[inline]
    fn live_bytes(&self) -> u64 {
        live_bytes(self.budgets, self.duplicates, self.writers, self.fences)
    }

    #[inline]
    pub fn has_group(&self) -> bool {
        self.staging.has_group(self.live_bytes())
    }

    /// How many updates wait for the staged group.
    pub fn callers(&self) -> usize {
        self.sleepers.callers
    }

    /// The same, counted anew from here on.
    pub fn take_callers(&mut self) -> usize {
        std::mem::take(&mut self.sleepers.callers)
    }

    /// Says for how many callers the journal's thread sleeps, or that it is awake.
    pub fn set_awaited(&mut self, callers: Option<usize>) {
        self.sleepers.set_journal_awaits(callers);
    }

    /// Makes sure that there is a group, if only an empty one.
    pub fn mark(&mut self, now: Now) {
        self.staging.tail.mark(now.wall);
    }

    /// Has the journal's thread end once it has written what is staged.
    pub(crate) fn stop(&mut self) {
        self.staging.tidy(self.live_bytes());
        self.sleepers.is_stopping = true;
    }

    /// Whether the journal's thread, waiting for this many callers, should go on.
    #[inline]
    pub fn is_group_ready(&self, callers: usize) -> bool {
        self.sleepers.is_stopping
            || self.staging.tail.len() + self.entered.bytes() as usize
                > self.settings.log.large_group
            || self.sleepers.callers >= callers && self.has_group()
    }

    /// Where the journal must be before anyone is told what holds now. Where it can be taken over,
    /// something has to be written for that, since only a write shows that it has not been.
    #[inline]
    pub fn position_for_answer(&mut self, now: Now) -> GroupNumber {
        if self.settings.log.can_be_taken_over && self.staging.tail.is_empty() {
            self.staging.tail.mark(now.wall);
        }
        self.staging.tail.position()
    }

    /// The next group to write. Report on it with [`written`](Self::written) before taking another.
    pub fn take_group(&mut self, spare: Vec<u8>, now: Now) -> Option<Group> {
        assert!(self.entered.is_empty(), "a group must hold the calls that have entered");
        let opens = self.staging.due_checkpoint(self.live_bytes());
        if opens.is_some() {
            self.begin_checkpoint(now);
        }
        let ends_checkpoint = self.continue_checkpoint(now);
        self.trim_history(now);
        let mut replaces_events = false;
        if ends_checkpoint {
            let spans;
            (spans, replaces_events) = self.history.end_checkpoint();
            self.staging.tail.push(now.wall, &Entry::Spans(spans));
        }
        self.ease_journal();
        self.history.stage_pin(self.records.unread.start());
        self.staging.note_live(self.live_bytes());
        let (group, discards) = (self.staging.take(spare)?, self.history.discarded());
        Some(Group { opens, ends_checkpoint, replaces_events, discards, ..group })
    }

    /// The log discards with its next group, so this makes sure of one.
    pub(crate) fn trim_history(&mut self, now: Now) {
        let bytes = self.staging.journal_bytes() + self.staging.tail.len() as u64;
        let taken = (bytes, self.staging.reserve());
        let has_trimmed = self.history.trim(taken, || self.schedule.ages.oldest_of_all(), now);
        if has_trimmed && self.staging.tail.is_empty() {
            self.mark(now);
        }
    }

    /// How much of its disk the log is to set aside. Only with `may_shrink` is that less than before.
    pub fn reserve(&mut self, may_shrink: bool) -> u64 {
        self.staging.plan_reserve(self.live_bytes(), may_shrink)
    }

    /// Takes the log's word on its disk, between writes.
    pub fn looked(&mut self, usage: Usage) {
        self.staging.looked(usage);
        self.history.read(usage);
        self.ease_journal();
    }

    /// Takes the log's word on the last group.
    pub fn written(&mut self, group: &Group, outcome: &Result<bool>, usage: Usage) {
        self.staging.written(outcome, usage.bytes);
        self.staging.looked(usage);
        if *outcome == Ok(true) {
            self.history.pin_staged();
        }
        let ages = &self.schedule.ages;
        self.history.written(usage, ages.next(), || ages.oldest_of_all());
        if group.ends_checkpoint && outcome.is_ok() {
            self.history.checkpoint_written();
        }
        self.ease_journal();
        if outcome.is_err() {
            self.budgets.line.call_all();
        }
    }

    fn ease_journal(&mut self) {
        if self.budgets.line.has_queue(Cap::Journal) {
            self.budgets.line.ease();
        }
    }

    /// Writes a recovered core out as the journal's new base.
    ///
    /// What recovery read may have been in the page cache alone. After this it is on disk.
    pub fn write_base(&mut self, log: &mut dyn Log, now: Now) -> Result<()> {
        while let Some(mut group) = self.take_group(Vec::new(), now) {
            if log.write(&mut group)? {
                if group.ends_checkpoint {
                    log.reclaim(group.replaces_events)?;
                }
                log.reserve(self.reserve(false));
                self.written(&group, &Ok(true), log.usage());
                break;
            }
        }
        Ok(())
    }

    fn begin_checkpoint(&mut self, now: Now) {
        // What is staged goes into the new segment.
        let tail = &mut self.staging.tail;
        let has_staged = tail.has_events && !tail.is_empty();
        let has_events = std::mem::replace(&mut tail.has_events, has_staged);
        self.history.begin_checkpoint(self.staging.journal_bytes(), has_events, now);
        let store = Cow::Borrowed(&self.settings.store);
        self.staging
            .tail
            .push(now.wall, &Entry::CheckpointBegin { store, last_letter: self.letters.last_id() });
        self.staging.tail.push(now.wall, &Entry::Runs(self.writers.runs()));
        if let Some((expected, servers)) = self.fences.carried() {
            self.staging.tail.push(now.wall, &Entry::Expected(expected, servers));
        }
        if !self.records.unread.is_empty() {
            self.staging.tail.push(now.wall, &Entry::Unread(self.records.unread.list()));
        }
        if !self.schedule.pauses.is_empty() {
            self.staging.tail.push(now.wall, &Entry::Paused(self.schedule.pauses.clone()));
        }
        self.staging.begin_checkpoint(Cursor {
            slots: 0..self.records.end(),
            ids: self.duplicates.ids.places(),
            after_letter: 0,
            after_producer: None,
        });
    }

    /// Stages the next chunk, and says whether it was the last.
    fn continue_checkpoint(&mut self, now: Now) -> bool {
        let Some((mut cursor, chunk)) = self.staging.take_cursor() else { return false };
        let start = self.staging.tail.len();
        let mut steps = 0..CHUNK_STEPS.max(start);
        let mut has_more = true;
        while has_more && self.staging.tail.len() < start + chunk && steps.next().is_some() {
            has_more = self.carry_next(&mut cursor, now);
        }
        self.staging.carried(self.staging.tail.len() - start, has_more.then_some(cursor));
        if !has_more {
            self.staging.tail.push(now.wall, &Entry::CheckpointEnd);
        } else if self.staging.tail.is_empty() {
            self.staging.tail.mark(now.wall);
        }
        !has_more
    }

    fn carry_next(&mut self, cursor: &mut Cursor, now: Now) -> bool {
        if let Some(slot) = cursor.slots.next() {
            if (slot as usize).is_multiple_of(WARMED) {
                self.records.warm_patches(slot..cursor.slots.end);
            }
            if let Some(pending) = self.records.get(slot).filter(|pending| !pending.is_idle()) {
                self.staging.tail.push(now.wall, &pending.carried(now.wall));
            }
            return true;
        }
        let tail = &mut self.staging.tail;
        if self.duplicates.ids.carry_next(&mut cursor.ids, tail, now) {
            return true;
        }
        if let Some((name, entries)) =
            self.duplicates.producers.after(cursor.after_producer.as_ref(), now)
        {
            cursor.after_producer = Some(name);
            entries.iter().for_each(|entry| tail.push(now.wall, entry));
        } else if let Some((id, entries)) = self.letters.carried(cursor.after_letter) {
            cursor.after_letter = id;
            entries.iter().for_each(|entry| tail.push(now.wall, entry));
        } else {
            return false;
        }
        true
    }
}
