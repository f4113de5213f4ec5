//! A record's holds, as its store keeps them.
//!
//! A flush reads the head, the holds that it names, and those that are due. So its cost does not
//! grow with the number that are open.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Error, Millis, Name, Number, Result, Text,
    bytes::{Input, Stored},
    layouts,
};

const FORMAT: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub id: Text,
    /// When it is undone, or once it is settled, forgotten.
    pub until: Millis,
    /// `None` once it is settled.
    pub charge: Option<Charge>,
}

/// What a hold has added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charge {
    pub amounts: Vec<(Name, Number)>,
    /// Those that a reset takes away.
    pub periodic: Vec<(Name, Number)>,
    /// The field of the last reset, and its time then.
    pub since: Option<(Name, Millis)>,
    /// The record's expiry then, which takes all of it away.
    pub ends: Option<Millis>,
}

/// A store keeps it only while some hold is open.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    pub open: u64,
    /// No open hold is due before this.
    pub due: Millis,
    /// Rises with each change.
    pub version: u64,
}

/// All of a record's holds, or the part that a flush needs.
#[derive(Clone, Debug, Default)]
pub struct Book {
    pub head: Head,
    /// More are due than one flush undoes.
    pub is_behind: bool,
    holds: BTreeMap<Text, Hold>,
    deadlines: BTreeSet<(Millis, Text)>,
    was_cleared: bool,
    weight: usize,
}

/// What a store is to change in a book, in this order.
#[derive(Debug, Default)]
pub struct Edits {
    /// All open holds go, also those that were not read.
    pub clears: bool,
    pub removed: Vec<Hold>,
    pub added: Vec<Hold>,
    /// The old and the new, unless nothing changes.
    pub heads: Option<[Head; 2]>,
}

impl Hold {
    fn weight(&self) -> usize {
        let amounts = self.charge.iter().flat_map(|it| it.amounts.iter().chain(&it.periodic));
        256 + 2 * self.id.len() + amounts.map(|(name, _)| 64 + name.weight()).sum::<usize>()
    }
}

impl Charge {
    pub fn fields(&self) -> impl Iterator<Item = &Name> {
        let amounts = self.amounts.iter().chain(&self.periodic).map(|(name, _)| name);
        amounts.chain(self.since.iter().map(|(name, _)| name))
    }
}

impl Head {
    pub fn is_due(&self, now: Millis) -> bool {
        self.open > 0 && self.due <= now
    }
}

impl Edits {
    /// When the record is next to be looked at, if that has changed.
    pub fn new_due(&self) -> Option<Millis> {
        let [old, new] = self.heads?;
        (new.open > 0 && (old.open == 0 || old.due != new.due)).then_some(new.due)
    }
}

impl Book {
    /// How many due holds of a record one flush reads.
    pub const PAGE: usize = 5000;

    pub fn of(head: Head) -> Self {
        Self { head, ..Self::default() }
    }

    /// Takes a hold that the store has.
    pub fn load(&mut self, hold: Hold) {
        self.forget(&hold.id.clone());
        if hold.charge.is_some() {
            self.deadlines.insert((hold.until, hold.id.clone()));
        }
        self.weight += hold.weight();
        self.holds.insert(hold.id.clone(), hold);
    }

    /// Takes the earliest open holds: up to a page of those that are due, and the first that is not.
    pub fn load_earliest(&mut self, earliest: Vec<Hold>, now: Millis) {
        let times = || earliest.iter().map(|hold| hold.until);
        self.is_behind = times().filter(|&until| until <= now).count() >= Self::PAGE;
        let next = match self.is_behind {
            true => times().filter(|&until| until <= now).max(),
            false => times().filter(|&until| until > now).min(),
        };
        self.head.due = next.unwrap_or(Millis::MAX);
        earliest.into_iter().for_each(|hold| self.load(hold));
    }

    /// A hold that is open, or was settled not long ago.
    pub fn get(&self, id: &Text, now: Millis) -> Option<&Hold> {
        self.holds.get(id).filter(|hold| hold.until > now)
    }

    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.values()
    }

    pub fn weight(&self) -> usize {
        self.weight
    }

    fn forget(&mut self, id: &Text) -> Option<Hold> {
        let hold = self.holds.remove(id)?;
        self.deadlines.remove(&(hold.until, id.clone()));
        self.weight -= hold.weight();
        Some(hold)
    }

    pub(crate) fn remove(&mut self, id: &Text) -> Option<Charge> {
        let charge = self.forget(id)?.charge?;
        self.head.open = self.head.open.saturating_sub(1);
        Some(charge)
    }

    pub(crate) fn put(&mut self, hold: Hold) {
        self.remove(&hold.id);
        if hold.charge.is_some() {
            let due = if self.head.open == 0 { Millis::MAX } else { self.head.due };
            (self.head.open, self.head.due) = (self.head.open + 1, due.min(hold.until));
        }
        self.load(hold);
    }

    #[inline]
    pub(crate) fn take_due(&mut self, now: Millis) -> Option<Charge> {
        let (_, id) = self.deadlines.first().filter(|(until, _)| *until <= now)?.clone();
        self.remove(&id)
    }

    /// For a record that is gone, and with it what was held.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.head.open > 0 {
            while self.take_due(Millis::MAX).is_some() {}
            (self.head.open, self.was_cleared, self.is_behind) = (0, true, false);
        }
    }

    /// What has changed since it was read as `old`, under the head that the store had.
    pub(crate) fn edits(self, old: &Self, stored: Head) -> Edits {
        let differs = |hold: &Hold, other: &Self| other.holds.get(&hold.id) != Some(hold);
        // A clear also takes those that were made again just as they were.
        let is_lost = |hold: &Hold| self.was_cleared && hold.charge.is_some();
        let removed = old.holds().filter(|it| differs(it, &self) || is_lost(it));
        let added = self.holds().filter(|it| differs(it, old) || is_lost(it));
        let (removed, added) = (Vec::from_iter(removed.cloned()), Vec::from_iter(added.cloned()));
        let has_changed = self.head != stored || !removed.is_empty() || !added.is_empty();
        let head = Head { version: stored.version + 1, ..self.head };
        let heads = (has_changed && stored.open + head.open > 0).then_some([stored, head]);
        Edits { clears: self.was_cleared, removed, added, heads }
    }
}

/// The bytes of a hold or a head in a store.
pub fn pack(it: &impl Stored) -> Vec<u8> {
    let mut bytes = vec![FORMAT];
    it.put(&mut bytes);
    bytes
}

pub fn unpack<T: Stored>(bytes: &[u8]) -> Result<T> {
    let unpacked = bytes.strip_prefix(&[FORMAT]).and_then(|it| T::take(&mut Input::new(it)).ok());
    unpacked.ok_or_else(|| Error::unavailable("a stored hold is damaged, or of a later release"))
}

layouts! {
    struct Hold { id, until, charge }
    struct Charge { amounts, periodic, since, ends }
    struct Head { open, due, version }
}
