//! When each record is due, and how old the pending patches are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, btree_map::Entry},
};

use super::{
    Buffer, Micros, Now,
    pending::{Pending, Phase, Slot},
};

type Timer = Reverse<(Micros, Slot)>;

#[derive(Default)]
pub struct Timers {
    /// An entry counts only while its record is gathering toward that very time.
    windows: BinaryHeap<Timer>,
    /// Windows cut short, handed out a few at a time.
    hurried: Vec<Timer>,
    /// Never cut short: the store asked for the wait.
    backoffs: BinaryHeap<Timer>,
    /// Unstored patches, counted by their stamp.
    stamps: BTreeMap<Micros, u32>,
    /// Patches stamped before this were hurried, and later ones get no earlier stamp.
    barrier: Micros,
}

impl Timers {
    /// Counts a new patch. Its stamp is its time of birth, coarse enough for many to share it.
    #[inline]
    pub fn stamp(&mut self, now: Now) -> Micros {
        let stamp = self.barrier.max(now.steady - now.steady % 1000);
        *self.stamps.entry(stamp).or_default() += 1;
        stamp
    }

    pub fn unstamp(&mut self, stamp: Micros) {
        if let Entry::Occupied(mut count) = self.stamps.entry(stamp) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub fn oldest(&self) -> Option<Micros> {
        self.stamps.keys().next().copied()
    }

    pub fn gather(&mut self, pending: &mut Pending, slot: Slot) {
        pending.phase = Phase::Gathering;
        if pending.has_open() && pending.since < self.barrier {
            pending.due = 0;
        }
        self.windows.push(Reverse((pending.due, slot)));
    }

    pub fn back_off(&mut self, pending: &mut Pending, slot: Slot, until: Micros) {
        pending.phase = Phase::BackingOff;
        self.backoffs.push(Reverse((until, slot)));
    }
}

/// A record whose turn has come.
pub struct Due {
    pub slot: Slot,
    /// Its place in line: its age, or the end of its backoff, lest one that keeps failing be
    /// first for ever.
    pub turn: Micros,
    pub node: u64,
    /// It has been busy of late, so it must not share a batch with those that have not.
    pub is_contended: bool,
}

fn pop_due(heap: &mut BinaryHeap<Timer>, now: Now) -> Option<(Micros, Slot)> {
    heap.peek().filter(|timer| timer.0.0 <= now.steady)?;
    let timer = heap.pop()?.0;
    if heap.is_empty() {
        heap.shrink_to(1 << 12);
    }
    Some(timer)
}

impl Buffer {
    /// Ends every window now. Everything accepted so far has a stamp below the one returned.
    pub fn hurry(&mut self) -> Micros {
        let timers = &mut self.timers;
        let newest = timers.stamps.keys().next_back();
        timers.barrier = timers.barrier.max(newest.map_or(0, |stamp| stamp + 1));
        // A heap is roughly oldest first, and the list is taken from its end.
        let mut windows = std::mem::take(&mut timers.windows).into_vec();
        windows.reverse();
        if timers.hurried.is_empty() {
            timers.hurried = windows;
        } else {
            timers.hurried.append(&mut windows);
        }
        timers.barrier
    }

    /// Whether all that was accepted before [`hurry`](Self::hurry) gave this stamp is settled.
    pub fn is_settled_before(&self, stamp: Micros) -> bool {
        self.timers.oldest().is_none_or(|oldest| oldest >= stamp)
    }

    pub fn next_due(&self) -> Option<Micros> {
        let Timers { windows, hurried, backoffs, .. } = &self.timers;
        let first = windows.peek().into_iter().chain(backoffs.peek()).map(|timer| timer.0.0).min();
        if hurried.is_empty() { first } else { Some(0) }
    }

    /// Handles up to `limit` timers, and hands over the records that are to be sent.
    pub fn take_due(&mut self, now: Now, limit: usize, mut take: impl FnMut(Due)) {
        for _ in 0..limit {
            let Timers { windows, hurried, backoffs, .. } = &mut self.timers;
            let (not_before, slot) = if let Some(backoff) = pop_due(backoffs, now) {
                backoff
            } else if let Some((due, slot)) =
                pop_due(windows, now).or_else(|| Some(hurried.pop()?.0))
            {
                match self.records.get(slot) {
                    Some(pending) if pending.phase == Phase::Gathering && pending.due == due => {
                        (0, slot)
                    }
                    _ => continue,
                }
            } else {
                return;
            };
            let pending = &mut self.records[slot];
            if pending.is_idle() {
                self.forget(slot);
                continue;
            }
            pending.phase = Phase::Scheduled;
            take(Due {
                slot,
                turn: pending.unstored_since().max(not_before),
                node: self.sink.node(&pending.id),
                is_contended: pending.widened > 0,
            });
        }
    }

    pub fn unstored_since(&self, slot: Slot) -> Micros {
        self.records[slot].unstored_since()
    }

    pub(super) fn forget(&mut self, slot: Slot) {
        let pending = self.records.remove(slot);
        self.weight -= Pending::overhead(&pending.id);
        self.stats.widened_records -= u64::from(pending.widened > 0);
    }
}
