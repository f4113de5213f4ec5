//! What admission has found so far, and why it holds an update back.

use std::collections::BTreeMap;

use coalescer_model::{Error, ErrorKind, Ranges};

use crate::{
    budgets::Cap,
    records::{RecordHash, Slot},
    shares::Share,
    time::Now,
    unread::still_unread,
};

/// One pass over a submission.
pub struct Pass {
    pub now: Now,
    /// It has waited for its turn, so its next update may pass those who still wait.
    pub is_called: bool,
    /// None of its sequence numbers can be a duplicate.
    pub has_new_numbers: bool,
    /// If its idempotency key is known, the places of the updates that are not accepted.
    pub key_lacks: Option<Ranges>,
    /// The caps have been checked for all of its updates together.
    pub has_room: bool,
    /// Its caller resends what is unavailable, so a record's later updates must not pass that.
    pub is_retried: bool,
    pub accepted: u64,
    /// The places of the updates that got their replies in it.
    pub told: Vec<usize>,
    /// What the first update that was held back waits for.
    pub wait: Option<Wait>,
    /// Holds back, or refuses, all updates from here on.
    pub rest: Option<Refusal>,
    /// A record that is held back holds back its own later updates, which keeps their order.
    pub records: BTreeMap<RecordHash, Refusal>,
}

#[derive(Clone)]
pub struct Refusal {
    pub error: Error,
    /// What would lift it, if waiting does.
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For this many bytes.
    InLine(Cap, u64),
    ForTime,
    ForCopy,
    ForUnfolding,
}

impl Refusal {
    pub fn unread(kind: ErrorKind, what: &str) -> Self {
        Self { error: still_unread(kind, what), wait: Some(Wait::InLine(Cap::Unread, 0)) }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, wait: None }
    }
}

/// Where a patch that fits its record goes.
pub struct Target {
    pub slot: Option<Slot>,
    pub hash: RecordHash,
    pub share: Share,
    /// About the most that it adds to memory.
    pub bytes: u64,
}
