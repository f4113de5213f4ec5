//! What the journal's thread and the driver wait for, so that they are woken only when it has come.

use crate::Micros;

#[derive(Default)]
pub struct Sleepers {
    /// Updates that wait for the staged group to be durable. Calls would be a poor count, since a
    /// client packs its callers anew each time.
    pub callers: usize,
    /// The journal's thread is to write what is staged, and end.
    pub is_stopping: bool,
    /// While the journal's thread sleeps: how many such updates it waits for.
    journal_awaits: Option<usize>,
    /// When the driver wakes by itself.
    alarm: Micros,
}

impl Sleepers {
    #[inline]
    pub fn journal_awaits(&self) -> Option<usize> {
        self.journal_awaits
    }

    pub fn set_journal_awaits(&mut self, callers: Option<usize>) {
        self.journal_awaits = callers;
    }

    pub fn set_alarm(&mut self, alarm: Micros) {
        self.alarm = alarm;
    }

    #[inline]
    pub fn is_before_alarm(&self, time: Micros) -> bool {
        time < self.alarm
    }

    #[inline]
    pub fn wake(&mut self, journal: bool, driver: bool) {
        if journal {
            self.journal_awaits = None;
        }
        if driver {
            self.alarm = 0;
        }
    }
}
