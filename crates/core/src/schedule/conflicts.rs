//! Flushes that the store refused for what other records hold, such as a child without its parent.
//!
//! They wait until all that was accepted earlier for the linked tables is settled, and are then
//! sent again together, round after round. Only a round in which none of them gets through makes
//! the refusals final.

use std::collections::BTreeSet;

use coalescer_model::Text;

use crate::{Micros, records::Slot};

pub struct Parked {
    pub slot: Slot,
    /// Its own stamp.
    pub since: Micros,
    /// All that was accepted before its first conflict has a stamp below this.
    pub waits_for: Micros,
}

/// The parked flushes of tables that are linked.
struct Group {
    tables: BTreeSet<Text>,
    parked: Vec<Parked>,
    /// The rounds under way are among the records stamped before this.
    before: Micros,
    /// How many the last round sent, unless another has joined since.
    sent: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Again,
    /// If it conflicts once more, it is rejected.
    LastTime,
}

#[derive(Default)]
pub struct Conflicts(Vec<Group>);

impl Conflicts {
    pub fn park(&mut self, own: &Text, linked: &[Text], parked: Parked, is_first_time: bool) {
        let tables = || linked.iter().chain([own]);
        let is_linked = |group: &mut Group| tables().any(|table| group.tables.contains(table));
        // A table can be the link between groups that began apart.
        let known = self.0.extract_if(.., is_linked).reduce(Group::join);
        let mut group = known.unwrap_or_else(|| Group {
            tables: BTreeSet::new(),
            parked: Vec::new(),
            before: parked.waits_for,
            sent: None,
        });
        group.tables.extend(tables().cloned());
        if is_first_time && parked.since < group.before {
            group.sent = None;
        }
        group.parked.push(parked);
        self.0.push(group);
    }

    /// The flushes to send now.
    ///
    /// `oldest` gives the oldest stamp in some tables, without the parked. `next_since` gives the
    /// stamp of the patch that waits behind a parked flush.
    pub fn review(
        &mut self,
        oldest: impl Fn(&BTreeSet<Text>) -> Option<Micros>,
        next_since: impl Fn(Slot) -> Option<Micros>,
    ) -> Vec<(Slot, Ruling)> {
        let mut rulings = Vec::new();
        self.0.retain_mut(|group| {
            let oldest = oldest(&group.tables).unwrap_or(Micros::MAX);
            if oldest >= group.before && group.parked.iter().all(|it| it.waits_for > group.before) {
                let Some(newest) = group.parked.iter().map(|it| it.waits_for).max() else {
                    return false;
                };
                group.before = newest;
                group.sent = None;
            }
            if oldest >= group.before {
                group.round(&next_since, &mut rulings);
            }
            true
        });
        rulings
    }
}

impl Group {
    fn join(mut self, mut other: Self) -> Self {
        self.tables.append(&mut other.tables);
        self.parked.append(&mut other.parked);
        Self { before: self.before.max(other.before), sent: None, ..self }
    }

    fn round(
        &mut self,
        next_since: impl Fn(Slot) -> Option<Micros>,
        rulings: &mut Vec<(Slot, Ruling)>,
    ) {
        let before = self.before;
        let mut members = Vec::from_iter(self.parked.extract_if(.., |it| it.since < before));
        members.sort_by_key(|it| it.since);
        if self.sent.replace(members.len()) != Some(members.len()) {
            return rulings.extend(members.iter().map(|it| (it.slot, Ruling::Again)));
        }
        self.sent = None;
        let is_ripe = |it: &Parked| it.waits_for <= before;
        // What waits behind a parked flush may be the very parent that the others lack.
        let blocks =
            |it: &Parked| is_ripe(it) && next_since(it.slot).is_some_and(|since| since < before);
        let any_blocks = members.iter().any(blocks);
        let judged = members.extract_if(.., |it| if any_blocks { blocks(it) } else { is_ripe(it) });
        rulings.extend(judged.map(|it| (it.slot, Ruling::LastTime)));
        self.parked.append(&mut members);
    }
}
