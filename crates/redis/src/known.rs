//! What this instance knows of the copies of hot keys.

use std::{collections::HashMap, time::Instant};

use coalescer_model::Fence;
use parking_lot::Mutex;

use crate::replicas::MOST_LAG;

/// What this instance knows of the copies of records that it has used lately, by key.
#[derive(Default)]
pub struct Copies(pub Mutex<Known>);

#[derive(Default)]
pub struct Known {
    pub entries: HashMap<Vec<u8>, Entry>,
    /// How many were left when the old ones were last removed.
    pub kept: usize,
    pub last_ticket: u64,
}

pub struct Entry {
    pub state: State,
    pub since: Instant,
    /// Shows whether the entry was replaced during a call to Redis.
    pub ticket: u64,
}

pub enum State {
    /// A flush may land at any time.
    Writing,
    /// It was read once. A record that is not read again soon is not worth a dump.
    Seen,
    /// A read is renewing the copies, or has failed to.
    Unusable,
    Renewed {
        dump: Dump,
        turn: u16,
    },
}

#[derive(Clone)]
pub struct Dump {
    pub stamp: u64,
    pub writer: u64,
    pub fence: Fence,
}

impl Known {
    /// Gives the new entry's ticket.
    pub fn set(&mut self, key: &[u8], state: State) -> u64 {
        if self.entries.len() > 2 * self.kept.max(1000) {
            let is_needed =
                |it: &Entry| matches!(it.state, State::Writing) || it.since.elapsed() < MOST_LAG;
            self.entries.retain(|_, entry| is_needed(entry));
            self.kept = self.entries.len();
        }
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        self.entries.insert(key.into(), Entry { state, since: Instant::now(), ticket });
        ticket
    }

    /// The entry, unless it has been replaced.
    pub fn find(&mut self, key: &[u8], ticket: u64) -> Option<&mut Entry> {
        self.entries.get_mut(key).filter(|entry| entry.ticket == ticket)
    }

    pub fn way(&mut self, key: &[u8], writer: u64, copies: u16) -> Way {
        let next = match self.entries.get_mut(key) {
            None => State::Seen,
            Some(Entry { state, since, ticket }) => match (state, since.elapsed() < MOST_LAG) {
                (State::Writing, _) | (State::Unusable, true) => return Way::Record,
                (State::Renewed { dump, turn }, true) if dump.writer == writer => {
                    *turn = (*turn + 1) % copies;
                    return if *turn == 0 {
                        Way::Record
                    } else {
                        Way::Copy(*turn, dump.clone(), *ticket)
                    };
                }
                (_, true) => return Way::Renew(self.set(key, State::Unusable)),
                (_, false) => State::Seen,
            },
        };
        self.set(key, next);
        Way::Record
    }
}

/// What a read is to do.
pub enum Way {
    Record,
    Renew(u64),
    Copy(u16, Dump, u64),
}
