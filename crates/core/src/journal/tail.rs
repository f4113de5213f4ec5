//! The entries that wait for the next write.

use coalescer_model::{Millis, Text, bytes::Stored};

use super::{Entry, Offset};

/// Counts groups. An entry is durable once the log has synced its position.
pub type GroupNumber = u64;

/// How a group starts a new segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opens {
    /// After the current one, which is whole and synced.
    Next,
    /// In place of all others, which may not be whole. It counts only once its checkpoint ends.
    Base,
}

#[derive(Debug, Default)]
pub struct Group {
    /// [`HEADER`](Self::HEADER) bytes that the log may fill, then entries.
    pub bytes: Vec<u8>,
    pub position: GroupNumber,
    pub opens: Option<Opens>,
    pub ends_checkpoint: bool,
    /// Whether what the checkpoint replaces tells of updates.
    pub replaces_events: bool,
    /// The history before this is to go first.
    pub discards: Offset,
}

impl Group {
    pub const HEADER: usize = 24;
}

#[derive(Default)]
pub struct Tail {
    bytes: Vec<u8>,
    taken: GroupNumber,
    clock: Millis,
    pub seals: u64,
    /// Who is being admitted, and whom this group has named last.
    caller: Text,
    named: Text,
    is_unnamed: bool,
    /// Whether the log tells of updates since its last checkpoint began.
    pub has_events: bool,
}

impl Tail {
    #[inline]
    pub fn push(&mut self, now: Millis, entry: &Entry<'_>) {
        self.keep_time(now);
        self.has_events |= entry.is_event();
        entry.put(&mut self.bytes);
    }

    /// Says whose updates are staged from here on.
    #[inline]
    pub fn set_caller(&mut self, caller: &Text) {
        if self.caller != *caller {
            self.caller = caller.clone();
        }
        self.is_unnamed = self.named != *caller;
    }

    /// Stages updates that are encoded already.
    #[inline]
    pub fn extend(&mut self, now: Millis, entries: &[u8]) {
        self.keep_time(now);
        if std::mem::take(&mut self.is_unnamed) {
            self.named = self.caller.clone();
            Entry::Caller(self.caller.clone()).put(&mut self.bytes);
        }
        self.has_events = true;
        self.bytes.extend_from_slice(entries);
    }

    #[inline]
    fn keep_time(&mut self, now: Millis) {
        if self.bytes.is_empty() || self.clock != now {
            self.mark(now);
        }
    }

    /// Stages the time alone, which is enough to make a group.
    pub fn mark(&mut self, now: Millis) {
        self.bytes.resize(self.bytes.len().max(Group::HEADER), 0);
        self.clock = now;
        Entry::Clock { now, seals: self.seals }.put(&mut self.bytes);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The position at which everything staged so far is durable.
    pub fn position(&self) -> GroupNumber {
        self.taken + u64::from(!self.is_empty())
    }

    /// Takes the staged entries, and goes on in `spare`, which is empty.
    pub fn take(&mut self, spare: Vec<u8>) -> Group {
        self.taken += 1;
        let bytes = std::mem::replace(&mut self.bytes, spare);
        self.named = Text::default();
        Group { bytes, position: self.taken, ..Group::default() }
    }
}
