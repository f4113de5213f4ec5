//! How much history the log keeps, and where in it the pending updates lie.
//!
//! History gives way to everything. Only its age spares what a rejection may still need, and only
//! what a replay has left unread always stays.

use std::collections::VecDeque;

use coalescer_model::Millis;

use crate::{
    Micros, Now, Settings,
    journal::{Offset, Span, Usage},
    records::Slot,
};

const MOST_SPANS: usize = 128;
/// What a span takes in a checkpoint at most.
const SPAN_BYTES: u64 = 24;
const MOST_MARKS: usize = 4096;
const MARK_PAUSE: Micros = 10_000;
/// A quiet journal gets a checkpoint no more often than this, only so that its updates can age.
const SHORTEST_SPAN: Millis = 60_000;

pub struct Kept {
    age: Millis,
    max_journal: u64,
    shards: u64,
    /// Oldest first.
    spans: VecDeque<Span>,
    bytes: u64,
    /// All before this is to go.
    discarded: Offset,
    /// All from here on holds what a replay has left. The second is as of the group being written.
    pinned: [Offset; 2],
    /// What the running checkpoint replaces, and whether that tells of updates.
    replaced: (Span, bool),
    checkpoint_began: Micros,
    /// A patch with this stamp or a later one lies after this offset.
    marks: VecDeque<(Micros, Offset)>,
    end: Offset,
    free: u64,
    /// The records whose rejected flush waits for its updates.
    pub wanted: VecDeque<Slot>,
    pub is_recalling: bool,
}

impl Kept {
    pub fn new(settings: &Settings) -> Self {
        Self {
            age: settings.history,
            max_journal: settings.max_journal,
            shards: settings.log.shards.into(),
            spans: VecDeque::new(),
            bytes: 0,
            discarded: 0,
            pinned: [Offset::MAX; 2],
            replaced: Default::default(),
            checkpoint_began: 0,
            marks: VecDeque::new(),
            end: 0,
            free: u64::MAX,
            wanted: VecDeque::new(),
            is_recalling: false,
        }
    }

    pub fn restore(&mut self, spans: Vec<Span>) {
        self.bytes = spans.iter().map(|span| span.bytes).sum();
        self.spans = spans.into();
    }

    pub fn pin(&mut self, from: Offset) {
        self.pinned = [from; 2];
    }

    pub fn stage_pin(&mut self, from: Offset) {
        self.pinned[1] = from;
    }

    pub fn pin_staged(&mut self) {
        self.pinned[0] = self.pinned[1];
    }

    pub fn read(&mut self, usage: Usage) {
        (self.end, self.free) = (usage.end, usage.free);
    }

    /// No stamp so far is as high as `next`. `oldest` gives that of the oldest pending patch.
    pub fn written(&mut self, usage: Usage, next: Micros, oldest: impl Fn() -> Option<Micros>) {
        self.read(usage);
        if self.marks.back().is_some_and(|&(last, _)| next < last + MARK_PAUSE) {
            return;
        }
        let oldest = oldest().unwrap_or(next.saturating_sub(MARK_PAUSE));
        self.marks.drain(..self.marks.partition_point(|mark| mark.0 <= oldest).saturating_sub(1));
        if self.marks.len() == MOST_MARKS {
            self.marks = self.marks.iter().copied().step_by(2).collect();
        }
        self.marks.push_back((next, usage.end));
    }

    /// Before all updates of a patch with this stamp.
    pub fn offset_of(&self, stamp: Micros) -> Offset {
        let after = self.marks.partition_point(|mark| mark.0 <= stamp);
        after.checked_sub(1).map_or(0, |place| self.marks[place].1)
    }

    /// Before all that was accepted at this time or later.
    pub fn offset_at(&self, time: Millis) -> Offset {
        self.spans.iter().take_while(|span| span.until < time).last().map_or(0, |span| span.end)
    }

    /// Where each span begins, and then the journal itself.
    pub fn starts(&self) -> Vec<Offset> {
        [0].into_iter().chain(self.spans.iter().map(|span| span.end)).collect()
    }

    pub fn begin_checkpoint(&mut self, journal_bytes: u64, has_events: bool, now: Now) {
        let span = Span { end: self.end, until: now.wall, bytes: journal_bytes };
        self.replaced = (span, self.replaced.1 || has_events);
        self.checkpoint_began = now.steady;
    }

    /// Gives all spans, and whether the new one tells of updates.
    pub fn end_checkpoint(&mut self) -> (Vec<Span>, bool) {
        let (span, has_events) = self.replaced;
        let most = ((self.max_journal / 256 / SPAN_BYTES) as usize).clamp(2, MOST_SPANS);
        while self.spans.len() >= most {
            self.join_two();
        }
        self.bytes += span.bytes;
        self.spans.push_back(span);
        (self.spans.clone().into(), has_events)
    }

    /// Until the log has taken the checkpoint, another may have to replace the same.
    pub fn checkpoint_written(&mut self) {
        self.replaced.1 = false;
    }

    /// The two neighbours that lie closest in time.
    fn join_two(&mut self) {
        let apart = |&first: &usize| self.spans[first + 1].until.abs_diff(self.spans[first].until);
        let first = (0..self.spans.len() - 1).min_by_key(apart).unwrap_or(0);
        self.spans[first + 1].bytes += self.spans[first].bytes;
        self.spans.remove(first);
    }

    /// Whether updates could outstay their time in the journal itself.
    pub fn wants_checkpoint(&self, now: Now) -> bool {
        (now.steady.saturating_sub(self.checkpoint_began) / 1000) as Millis
            > self.age.max(SHORTEST_SPAN)
    }

    /// Lets go of what is too old, or in the way of a journal and its reserve. Says whether any went.
    pub fn trim(
        &mut self,
        (bytes, set_aside): (u64, u64),
        oldest: impl Fn() -> Option<Micros>,
        now: Now,
    ) -> bool {
        let in_journal = (self.max_journal / 8 * 7).saturating_sub(bytes + set_aside) / self.shards;
        let reserve = (self.max_journal / 8).min(128 << 20) + 2 * bytes;
        let room = in_journal.min(self.bytes.saturating_add(self.free).saturating_sub(reserve));
        let before = self.spans.len();
        while let Some(&span) = self.spans.front() {
            let is_needed = || oldest().is_some_and(|stamp| self.offset_of(stamp) < span.end);
            let is_young = now.wall < span.until.saturating_add(self.age);
            if span.end > self.pinned[0] || self.bytes <= room && (is_young || is_needed()) {
                break;
            }
            self.spans.pop_front();
            self.bytes -= span.bytes;
            self.free = self.free.saturating_add(span.bytes);
            self.discarded = self.discarded.max(span.end);
        }
        self.spans.len() < before
    }

    pub fn discarded(&self) -> Offset {
        self.discarded
    }
}
