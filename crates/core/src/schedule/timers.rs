//! When each record is due. Records that are due together share a list.

use std::collections::{BTreeMap, VecDeque};

use crate::{Micros, records::Slot};

type Lists = BTreeMap<Micros, VecDeque<Slot>>;

#[derive(Default)]
pub struct Timers {
    windows: Lists,
    /// Windows cut short, handed out a few at a time.
    hurried: VecDeque<(Micros, VecDeque<Slot>)>,
    /// Never cut short: the store asked for the wait.
    backoffs: Lists,
}

pub struct Timer {
    pub slot: Slot,
    /// Set for a window, which counts only while its record is gathering toward that very time.
    pub window_end: Option<Micros>,
}

fn pop_due(lists: &mut Lists, now: Micros) -> Option<(Micros, Slot)> {
    let mut first = lists.first_entry().filter(|first| *first.key() <= now)?;
    let timer = (*first.key(), first.get_mut().pop_front()?);
    if first.get().is_empty() {
        first.remove();
    }
    Some(timer)
}

impl Timers {
    #[inline]
    pub fn set_window(&mut self, end: Micros, slot: Slot) {
        self.windows.entry(end).or_default().push_back(slot);
    }

    pub fn set_backoff(&mut self, end: Micros, slot: Slot) {
        self.backoffs.entry(end).or_default().push_back(slot);
    }

    pub fn hurry(&mut self) {
        self.hurried.extend(std::mem::take(&mut self.windows));
    }

    #[inline]
    pub fn next(&self) -> Option<Micros> {
        let first = |lists: &Lists| lists.first_key_value().map(|(end, _)| *end);
        let hurried = (!self.hurried.is_empty()).then_some(0);
        [hurried, first(&self.windows), first(&self.backoffs)].into_iter().flatten().min()
    }

    #[inline]
    pub fn pop(&mut self, now: Micros) -> Option<Timer> {
        if let Some((_, slot)) = pop_due(&mut self.backoffs, now) {
            return Some(Timer { slot, window_end: None });
        }
        let (end, slot) = self.pop_hurried().or_else(|| pop_due(&mut self.windows, now))?;
        Some(Timer { slot, window_end: Some(end) })
    }

    fn pop_hurried(&mut self) -> Option<(Micros, Slot)> {
        let (end, slots) = self.hurried.front_mut()?;
        let timer = (*end, slots.pop_front()?);
        if slots.is_empty() {
            self.hurried.pop_front();
        }
        Some(timer)
    }
}
