//! The writers that wait for room: first come, first served, in a queue for each cap.

use std::{collections::BTreeMap, sync::Arc};

use crate::{Micros, latch::Latch, records::Slot, shares::Share};

/// One who was called loses its room once two ticks, at least this far apart, have found it absent.
const PATIENCE: Micros = 500_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cap {
    /// One too large for the reserve queues apart, or it would stop small ones that fit there.
    Memory {
        share: Share,
        is_large: bool,
    },
    Record(Slot),
    Journal,
    /// What it needs is still in the log.
    Unread,
}

/// A place in the line. Whoever holds it must leave the line.
#[derive(Clone)]
pub struct Waiter {
    pub cap: Cap,
    number: u64,
    signal: Arc<Latch>,
}

impl Waiter {
    /// Ends when its turn has come and it fits.
    pub async fn called(&self) {
        self.signal.opened().await;
    }
}

struct Called {
    /// The memory that is kept for it.
    bytes: u64,
    missed_since: Option<Micros>,
}

#[derive(Default)]
pub struct Line {
    /// By number, the bytes that each needs. None is empty.
    queues: BTreeMap<Cap, BTreeMap<u64, (u64, Arc<Latch>)>>,
    /// By number, those who have not come yet.
    called: BTreeMap<u64, Called>,
    promised: u64,
    last_number: u64,
    /// Something has eased since the last call.
    may_move: bool,
}

impl Line {
    /// A waiter that was called in vain keeps the place that it had.
    pub fn join(&mut self, cap: Cap, bytes: u64, before: Option<Waiter>) -> Waiter {
        self.last_number += 1;
        let number = before.map_or(self.last_number, |waiter| waiter.number);
        let signal = Arc::new(Latch::default());
        self.queues.entry(cap).or_default().insert(number, (bytes, signal.clone()));
        Waiter { cap, number, signal }
    }

    /// Says whether it had been called.
    pub fn leave(&mut self, waiter: &Waiter) -> bool {
        let kept = self.called.remove(&waiter.number);
        self.promised -= kept.as_ref().map_or(0, |it| it.bytes);
        if let Some(queue) = self.queues.get_mut(&waiter.cap) {
            queue.remove(&waiter.number);
            if queue.is_empty() {
                self.queues.remove(&waiter.cap);
            }
        }
        self.may_move |= kept.is_none() || self.called.is_empty();
        kept.is_some()
    }

    /// Passes on the turns of writers that are polled no more. One that does come is judged anew.
    pub fn expire(&mut self, now: Micros) {
        let is_late =
            |_: &_, it: &mut Called| *it.missed_since.get_or_insert(now) + PATIENCE <= now;
        for (_, Called { bytes, .. }) in self.called.extract_if(.., is_late) {
            self.promised -= bytes;
            self.may_move = true;
        }
    }

    #[inline]
    pub fn has_queue(&self, cap: Cap) -> bool {
        !self.queues.is_empty() && self.queues.contains_key(&cap)
    }

    #[inline]
    pub fn awaits_memory(&self) -> bool {
        matches!(self.queues.keys().next(), Some(Cap::Memory { .. }))
    }

    pub fn waiting(&self) -> usize {
        self.queues.values().map(BTreeMap::len).sum()
    }

    /// The memory that a newcomer must leave for those before it.
    #[inline]
    pub fn memory_ahead(&self) -> u64 {
        if self.queues.is_empty() {
            return self.promised;
        }
        let queues = self.queues.range(..Cap::Record(0));
        self.promised + queues.filter_map(|(_, queue)| Some(queue.values().next()?.0)).sum::<u64>()
    }

    #[inline]
    pub fn ease(&mut self) {
        self.may_move = true;
    }

    /// Whether [`call`](Self::call) has anything to look at.
    #[inline]
    pub fn take_may_move(&mut self) -> bool {
        std::mem::take(&mut self.may_move) && !self.queues.is_empty()
    }

    /// Calls the head of each queue for as long as it fits, the oldest head first.
    ///
    /// `fits` gets the cap, the bytes of the waiter with those of its queue that were just called,
    /// and the memory to leave for others.
    pub fn call(&mut self, mut fits: impl FnMut(Cap, u64, u64) -> bool) {
        let mut queues = Vec::from_iter(&mut self.queues);
        queues.sort_by_key(|(_, queue)| queue.keys().next().copied());
        let mut ahead = self.promised;
        for (&cap, queue) in queues {
            let memory = |bytes| if matches!(cap, Cap::Memory { .. }) { bytes } else { 0 };
            let mut together = 0u64;
            while let Some(head) = queue.first_entry() {
                let bytes = head.get().0;
                together = together.saturating_add(bytes);
                if !fits(cap, together, ahead) {
                    break;
                }
                self.called
                    .insert(*head.key(), Called { bytes: memory(bytes), missed_since: None });
                self.promised += memory(bytes);
                head.remove().1.open();
            }
            ahead += memory(together);
        }
        self.queues.retain(|_, queue| !queue.is_empty());
    }

    pub fn call_all(&mut self) {
        self.call(|_, _, _| true);
    }
}
