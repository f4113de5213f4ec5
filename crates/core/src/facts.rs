//! All that a diagnosis goes by.

use std::time::Duration;

use coalescer_model::{RecordId, Text};

use crate::Stats;

/// One process at one moment, with all of its shards.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub stats: Stats,
    pub uptime: Duration,
    /// Why the store has failed its check, if it has not answered anything since the start.
    pub unreached: Option<String>,
    /// When the store last applied a flush.
    pub stored_ago: Option<Duration>,
    pub comeback: Option<Comeback>,
    pub backlogs: Vec<Backlog>,
    pub obstacles: Vec<Obstacle>,
    /// How long a batch has waited for its journal to sync.
    pub sync_wait: Duration,
    pub has_rate_cap: bool,
    pub waiting_writers: u64,
    /// Updates that may be sent again.
    pub held_back: Option<Refused>,
    pub invalid: Option<Refused>,
    pub oldest_letter: Duration,
    /// Why rejected flushes wait, if the dead letters have no room for them.
    pub letters_blockage: Option<String>,
    pub stoppages: Vec<Stoppage>,
}

/// Work beside the engine that stands still, such as serving shards or reading a source.
#[derive(Clone, Debug)]
pub struct Stoppage {
    pub condition: &'static str,
    pub why: String,
    /// Waiting will not mend it.
    pub needs_person: bool,
    pub lasted: Duration,
}

/// What one table has pending.
#[derive(Clone, Debug)]
pub struct Backlog {
    /// `None` for the tables that are too many to tell apart.
    pub table: Option<Text>,
    /// Of its oldest update.
    pub age: Duration,
    pub window: Duration,
    /// That update is from before the start, so it is older than `age`.
    pub is_recovered: bool,
}

/// The end of the last outage, or of a long lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comeback {
    pub ago: Duration,
    pub outage: Duration,
}

/// What stands between some of a table's flushes and the store.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    /// The oldest record that has met it.
    pub record: RecordId,
    pub cause: Cause,
    pub reach: Reach,
    pub lasted: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// A call with this many flushes has had no answer yet.
    Silence(usize),
    /// A call has failed after a long wait.
    Timeout(String),
    Error(String),
    /// One flush gets nothing but *busy*.
    Busy,
    /// Others of its table get that too.
    Crowd,
    /// Flushes often get *busy*, and are stored in the end.
    Contention,
}

/// The most that an obstacle can be in the way of, given what has got through beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Record,
    /// The table's records on one node of the store.
    Node,
    Table,
    Store,
}

/// A run of refusals without a long pause.
#[derive(Clone, Debug)]
pub struct Refused {
    pub count: u64,
    /// From the first to the last.
    pub lasted: Duration,
    /// The last one's.
    pub reason: String,
}

impl Refused {
    /// Adds another shard's.
    pub fn add(all: &mut Option<Self>, more: Option<Self>) {
        match (all.as_mut(), more) {
            (Some(all), Some(more)) => {
                all.count += more.count;
                all.lasted = all.lasted.max(more.lasted);
            }
            (None, more) => *all = more,
            (_, None) => {}
        }
    }
}
