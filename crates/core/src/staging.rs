//! The entries on their way to the journal, its size, and when a checkpoint is due.
//!
//! Where a method takes `live`, that is no less than a checkpoint would take now.

use coalescer_model::{Error, Result};

use crate::{
    Settings,
    journal::{Group, Opens, Tail, Usage},
};

/// The least that a checkpoint adds to one group.
const CHUNK_BYTES: u64 = 64 << 10;
/// A checkpoint below this size is quick enough to make at a stop.
const QUICK_BYTES: u64 = 4 << 20;

pub struct Staging {
    pub tail: Tail,
    max_journal: u64,
    max_staged: u64,
    slack: u64,
    journal_bytes: u64,
    /// What the log has set aside and what its disk has left, together.
    disk: u64,
    /// What it is to set aside. There is none without a disk of its own.
    reserve: Option<u64>,
    /// Why the log is not known to be good. Only a new base clears it.
    fault: Option<Error>,
    needs_base: bool,
    /// Nothing more may be written.
    pub is_spoiled: bool,
    /// A checkpoint was asked for ahead of its time.
    is_wanted: bool,
    /// How far the running checkpoint has come.
    cursor: Option<Cursor>,
    /// What the last checkpoint took, or the running one so far.
    carried_bytes: u64,
    /// The most that was live since that one began.
    peak_live: u64,
}

/// What is left to carry. Whatever came after the checkpoint began is in its segment already.
pub struct Cursor {
    pub slots: std::ops::Range<crate::records::Slot>,
    pub ids: crate::duplicates::Places,
    pub after_letter: u64,
    pub after_producer: Option<coalescer_model::Text>,
}

impl Staging {
    pub fn new(settings: &Settings) -> Self {
        Self {
            tail: Tail::default(),
            max_journal: settings.max_journal,
            max_staged: settings.max_staged,
            // A replay holds the ids in it, which are forgotten or shelved by now.
            slack: (settings.max_journal / 32).min(settings.max_memory.max(16 << 20) / 16),
            journal_bytes: 0,
            disk: u64::MAX,
            reserve: (!settings.log.can_be_taken_over).then_some(0),
            fault: None,
            needs_base: true,
            is_spoiled: false,
            is_wanted: false,
            cursor: None,
            carried_bytes: 0,
            peak_live: 0,
        }
    }

    pub fn journal_bytes(&self) -> u64 {
        self.journal_bytes
    }

    #[inline]
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    /// Garbage below this size is not worth a checkpoint.
    fn slack(&self) -> u64 {
        self.slack.min(16 << 20)
    }

    /// What it takes to store all that is pending and to start again: a checkpoint, and as much for
    /// the entries beside it.
    #[inline]
    fn needed_disk(&self, live: u64) -> u64 {
        2 * live + (self.max_journal / 64).min(1 << 20)
    }

    #[inline]
    pub fn has_disk(&self, bytes: u64, live: u64) -> bool {
        self.needed_disk(live + bytes) + bytes + self.tail.len() as u64 <= self.disk
    }

    pub fn check_disk(&self, bytes: u64, live: u64) -> Result<()> {
        let why = "the journal's disk is full; what is pending is still stored";
        if self.has_disk(bytes, live) { Ok(()) } else { Err(Error::unavailable(why)) }
    }

    pub fn reserve(&self) -> u64 {
        self.reserve.unwrap_or(0)
    }

    /// It grows in steps and shrinks slowly, since each change is a call to the file system.
    pub fn plan_reserve(&mut self, live: u64, may_shrink: bool) -> u64 {
        let (needed, least) = (self.needed_disk(live), self.needed_disk(0).max(1));
        let ample = (needed + live / 4).next_multiple_of(least);
        let room = self.max_journal.saturating_sub(self.journal_bytes + self.tail.len() as u64);
        let Some(reserve) = &mut self.reserve else { return 0 };
        if *reserve < needed {
            *reserve = ample;
        } else if may_shrink {
            *reserve = ample.max(*reserve / 2).min(*reserve);
        }
        *reserve = room.min(*reserve);
        *reserve
    }

    pub fn looked(&mut self, usage: Usage) {
        self.disk = usage.free.saturating_add(usage.reserved);
        // Garbage must not use up what is set aside.
        let garbage = self.journal_bytes.saturating_sub(2 * self.carried_bytes);
        self.is_wanted |= usage.reserved < self.reserve()
            && usage.free < self.reserve()
            && garbage > self.needed_disk(0) / 4
            && self.cursor.is_none();
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.tail.len() as u64 > self.max_staged
    }

    /// Keeps room for one checkpoint, and for as much again written alongside it. Where there is
    /// none, it asks for a checkpoint that would make some.
    #[inline]
    pub fn make_room(&mut self, bytes: u64, live: u64) -> bool {
        let used = self.journal_bytes + self.tail.len() as u64;
        let has_room = used + 2 * live + 3 * bytes <= self.max_journal;
        if !has_room && used > self.carried_bytes.min(live) + self.slack() {
            self.is_wanted = true;
        }
        has_room
    }

    /// Whether updates that take so much memory and have so many bytes of entries would meet no cap,
    /// however they were divided.
    pub fn is_far_from_cap(&self, memory: u64, entries: u64, live: u64) -> bool {
        let (used, bytes) = (self.journal_bytes + self.tail.len() as u64, memory + entries);
        self.tail.len() as u64 + entries <= self.max_staged / 2
            && self.has_disk(2 * bytes, live)
            && used + 2 * live + 6 * bytes <= self.max_journal
    }

    pub fn want_checkpoint(&mut self) {
        self.is_wanted = true;
    }

    /// Asks for a checkpoint if it would be quick, so that little is left on disk.
    pub fn tidy(&mut self, live: u64) {
        self.is_wanted |= live < QUICK_BYTES && live < self.journal_bytes;
    }

    /// How the checkpoint that is due to begin opens its segment.
    #[inline]
    pub fn due_checkpoint(&self, live: u64) -> Option<Opens> {
        let worth_keeping = (live / 4 * 7).min(2 * self.carried_bytes);
        // While a backlog drains, a later checkpoint has less to copy. What a replay then has to
        // hold more is no more than the drain has freed.
        let has_room = self.journal_bytes + 2 * live < self.max_journal / 2;
        let drained = if has_room { self.peak_live.saturating_sub(live) } else { 0 };
        let worth_keeping = worth_keeping + worth_keeping.min(drained);
        let is_due =
            self.needs_base || self.is_wanted || self.journal_bytes > self.slack() + worth_keeping;
        (is_due && self.cursor.is_none()).then_some(if self.needs_base {
            Opens::Base
        } else {
            Opens::Next
        })
    }

    #[inline]
    pub fn has_group(&self, live: u64) -> bool {
        !self.tail.is_empty() || self.cursor.is_some() || self.due_checkpoint(live).is_some()
    }

    pub fn begin_checkpoint(&mut self, cursor: Cursor) {
        (self.carried_bytes, self.peak_live) = (0, 0);
        self.cursor = Some(cursor);
    }

    /// The running checkpoint, and how much it is to add now: at least what is staged otherwise,
    /// or it might never catch up.
    pub fn take_cursor(&mut self) -> Option<(Cursor, usize)> {
        let chunk = self.tail.len().max(CHUNK_BYTES.min(self.slack()) as usize);
        Some((self.cursor.take()?, chunk))
    }

    /// Takes back the cursor, or `None` if the checkpoint is complete.
    pub fn carried(&mut self, bytes: usize, cursor: Option<Cursor>) {
        self.carried_bytes += bytes as u64;
        self.is_wanted &= cursor.is_some();
        self.cursor = cursor;
    }

    pub fn note_live(&mut self, live: u64) {
        self.peak_live = self.peak_live.max(live);
    }

    pub fn take(&mut self, mut spare: Vec<u8>) -> Option<Group> {
        spare.clear();
        spare.shrink_to(self.max_staged.min(4 << 20) as usize / 4);
        let group = (!self.tail.is_empty() && !self.is_spoiled).then(|| self.tail.take(spare))?;
        self.journal_bytes += group.bytes.len() as u64;
        Some(group)
    }

    pub fn written(&mut self, outcome: &Result<bool>, journal_bytes: u64) {
        self.journal_bytes = journal_bytes;
        match outcome {
            Ok(true) => {
                self.fault = None;
                self.needs_base = false;
            }
            Ok(false) => {}
            // A retried sync proves nothing, so memory is written out anew to a fresh file.
            Err(error) => {
                self.fault = Some(error.clone());
                self.needs_base = true;
                self.cursor = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use coalescer_model::Config;

    use super::*;

    #[test]
    fn a_checkpoint_waits_for_a_backlog_that_drains_but_not_for_good_or_without_room() {
        let is_due = |peak: u64, live: u64, journal: u64| {
            let mut staging = Staging::new(&Settings::new(&Config::default(), String::new()));
            staging.carried(50 << 20, None);
            staging.note_live(peak << 20);
            staging.written(&Ok(true), journal << 20);
            staging.due_checkpoint(live << 20).is_some()
        };
        assert!(!is_due(150, 150, 110) && is_due(150, 150, 120));
        assert!(!is_due(150, 120, 140) && is_due(150, 120, 150));
        assert!(is_due(150, 0, 17), "nothing is left to wait for");
        assert!(is_due(250, 200, 120), "the journal has no room to spare");
    }
}
