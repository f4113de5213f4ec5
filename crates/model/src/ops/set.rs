//! `add` and `remove`. Its bytes are those of a map, and its JSON is two arrays of names.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Name, Value,
    value::{Growth, SET_BYTES, member_weight},
};

/// Each member is to be added (`true`) or removed.
pub type Members = BTreeMap<Name, bool>;

pub fn weight(members: &Members) -> usize {
    SET_BYTES + members.keys().map(member_weight).sum::<usize>()
}

pub fn merge(members: &mut Members, later: Members) -> Growth {
    let insert = |(member, added)| {
        let weight = member_weight(&member) as Growth;
        members.insert(member, added).map_or(weight, |_| 0)
    };
    later.into_iter().map(insert).sum()
}

pub fn apply(members: &Members, set: &mut BTreeSet<Name>) -> Growth {
    let mut growth = 0;
    for (member, &added) in members {
        if added && set.insert(member.clone()) {
            growth += member_weight(member) as Growth;
        } else if !added && set.remove(member) {
            growth -= member_weight(member) as Growth;
        }
    }
    growth
}

/// Those that are added, or those that are removed.
pub fn chosen(members: &Members, are_added: bool) -> Vec<&Name> {
    members.iter().filter(|&(_, &added)| added == are_added).map(|(member, _)| member).collect()
}

/// Many stores hold a set as an array, so a list passes for one where that drops no item.
pub fn from_list(items: &[Value]) -> Option<BTreeSet<Name>> {
    let members: BTreeSet<_> = items.iter().map_while(Value::to_member).collect();
    (members.len() == items.len()).then_some(members)
}
